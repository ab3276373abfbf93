//! The assembly in glibc whose CFI is false or says too little.

use core::ops::Range;

use crate::Arch;
use crate::arch::bits::word_before;
use crate::arch::x86_encoding::skip_endbr;
use crate::rule::{Cfa, CodeAddress, EnteredBy, Recover, Rule, ShortRule};
use crate::sources::{Image, Row, Scratch};

/// Whether the address is in `__start_context`, to which `makecontext` has a fiber's function return.
///
/// ```text
///     mov %rbx, %rsp      # where `makecontext` left the next context
///     mov (%rsp), %rdi    # `pop %rdi` in old versions
///     test %rdi, %rdi
/// ```
///
/// Nothing called it, yet its CFI gives it a caller, which is whatever lies above the fiber's stack.
/// The first instruction alone is no evidence: clang frees a variable-length array with it. Tests:
/// `a_fiber_ends_at_its_entry` and `restoring_sp_from_rbx_is_no_root`.
#[inline(always)]
pub(super) fn is_start_context(
    image: Image<'_>,
    address: CodeAddress,
    function: Option<&Range<u64>>,
) -> bool {
    const MAX_SIZE: u64 = 96;
    let start = match (function, address) {
        (Some(function), _) if function.end - function.start <= MAX_SIZE => function.start,
        (None, CodeAddress::Exact(pc)) => pc,
        _ => return false,
    };
    let beginnings: &[&[u8]] = match image.arch() {
        Arch::X86_64 => &[
            b"\x48\x89\xdc\x48\x8b\x3c\x24\x48\x85\xff\x74",
            b"\x48\x89\xdc\x5f\x48\x85\xff\x74",
        ],
        // `lea (%esp,%ebx,4), %esp`, then `cmpl $0, (%esp)`, or in old versions a call that reads the pc.
        Arch::X86 => &[
            b"\x8d\x24\x9c\x83\x3c\x24\0\x74",
            b"\x8d\x24\x9c\xe8\0\0\0\0\x5b",
        ],
        // Perhaps a `nop` or a `bti`, then `mov x0, x19; cbnz x0, setcontext; b exit`.
        Arch::Aarch64 => {
            let (words, _) = image.code(start).as_chunks();
            let mut words = words.iter().take(4).map(|&word| u32::from_le_bytes(word));
            return words.find(|word| word & !0xfe0 != 0xd503_201f) == Some(0xaa13_03e0)
                && words
                    .next()
                    .is_some_and(|word| word & 0xff00_001f == 0xb500_0000)
                && words.next().is_some_and(|word| word >> 26 == 0b000101)
                && function.is_some_and(|function| function.end - function.start <= 16);
        }
        _ => return false,
    };
    let code = skip_endbr(image.code(start));
    beginnings
        .iter()
        .any(|beginning| code.starts_with(beginning))
}

/// Whether the pc is in one of the two little functions at the end of `_start`:
///
/// ```text
///     bl abort                    hlt
/// __wrap_main:  // aarch64    1:  mov (%esp), %ebx    # x86
///     nop                         ret
///     b main
/// ```
///
/// They are called like any function, yet lie inside the root's FDE, so a sample there would pass for a whole
/// stack of one frame. Tests: `x86_programs_unwind`, and the static aarch64 runs in `emulated`.
#[inline(always)]
pub(super) fn is_called_part_of_start(
    image: Image<'_>,
    address: CodeAddress,
    function: &Range<u64>,
) -> bool {
    const BL: u32 = 0b100101;
    const B: u32 = 0b000101;
    if image.entry_point() != Some(function.start) || !address.is_exact() {
        return false;
    }
    let (code, left) = (
        image.code_before(function.end),
        function.end - address.address(),
    );
    let opcode = |from_end: usize| word_before(code, 4 * from_end).map(|word| word >> 26);
    match image.arch() {
        Arch::Aarch64 => left <= 8 && (opcode(2), opcode(0)) == (Some(BL), Some(B)),
        Arch::X86 => left <= 4 && code.ends_with(b"\xf4\x8b\x1c\x24\xc3"),
        _ => false,
    }
}

/// Whether a rule is that of a stub such as `_L_lock_12`, which x86 glibc had until 2.19.
///
/// A function *jumps* to it when a lock is contended, and it jumps back. Its CFI computes that place from the pc
/// and calls it the return address, so no call precedes it. Test: `a_computed_return_address_needs_no_call`.
pub(crate) fn is_lock_stub(rule: &Rule) -> bool {
    matches!(rule.return_address, Recover::Expression(_))
}

/// Whether `rule`, which is that of the `row`, is from aarch64's `_dl_runtime_resolve`.
///
/// The first PLT entry pushes x16 and lr and jumps there. The resolver's CFI leaves that pair out of
/// its frame, and so has the return address *above* the CFA, as no other function's does. The caller's
/// sp would be 16 bytes short. Test: `the_lazy_resolver_owns_the_pair_that_the_plt_pushed`.
pub(super) fn is_lazy_resolver<R>(
    image: Image<'_>,
    scratch: &mut Scratch,
    row: &Row<R>,
    rule: &ShortRule,
) -> bool {
    let sp = image.arch().facts().sp;
    let is_above = |rule: &ShortRule| {
        rule.cfa.offset_from(sp).is_some()
            && rule.return_address == Recover::AtCfa(8)
            && rule.entered_by == EnteredBy::Call
    };
    // Two rows do not show it themselves: that of a leading `bti` or `nop`, and that after the pair is popped.
    let second = row.function.start.wrapping_add(4);
    let may_hide =
        row.range.end == second || rule.cfa.offset_from(sp).is_some_and(|offset| offset < 0);
    let mut at_second = || {
        image
            .row(scratch, CodeAddress::Return(second.wrapping_add(4)))?
            .rule
            .ok()
    };
    image.arch() == Arch::Aarch64
        && (is_above(rule) || may_hide && at_second().as_ref().is_some_and(is_above))
}

/// The resolver's true rule, from the one that its CFI gives. It saves no register that a call preserves.
pub(super) fn mend_lazy_resolver(rule: &ShortRule) -> Rule {
    const PUSHED_BY_PLT: i32 = 16;
    let mut mended = Rule::at_entry(Arch::Aarch64.facts());
    // Below zero, it has popped the pair.
    if let Cfa::Register {
        register,
        offset: offset @ 0..,
    } = rule.cfa
    {
        let offset = offset.saturating_add(PUSHED_BY_PLT);
        (mended.cfa, mended.return_address) =
            (Cfa::Register { register, offset }, Recover::AtCfa(-8));
    }
    mended
}
