//! The assembly in glibc whose CFI is false or says too little.

use core::ops::Range;

use crate::Arch;
use crate::arch::bits::word_before;
use crate::arch::x86_encoding::skip_endbr;
use crate::rule::{Cfa, CodeAddress, Recover, Rule, ShortRule};
use crate::sources::{Image, Row, Scratch};

/// Whether the address is in `__start_context`, to which `makecontext` has a fiber's function return.
///
/// Nothing called it, yet on x86 its CFI gives it a caller, which is whatever lies above the fiber's
/// stack. It begins as no function can: by taking sp from the register in which `makecontext` left it.
/// Test: `a_fiber_ends_at_its_entry`.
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
    let first: &[u8] = match image.arch() {
        Arch::X86_64 => &[0x48, 0x89, 0xdc], // mov %rbx, %rsp
        Arch::X86 => &[0x8d, 0x24, 0x9c],    // lea (%esp,%ebx,4), %esp
        _ => return false,
    };
    skip_endbr(image.code(start)).starts_with(first)
}

/// Whether the pc is in `__wrap_main`, at the end of a static program's `_start` on aarch64:
///
/// ```text
///     bl abort
/// __wrap_main:
///     nop
///     b main
/// ```
///
/// It is called like any function, yet lies inside the root's FDE, so a sample there would pass for
/// a whole stack of one frame. Test: the static aarch64 runs in `emulated`.
#[inline(always)]
pub(super) fn is_wrap_main(image: Image<'_>, address: CodeAddress, function: &Range<u64>) -> bool {
    const BL: u32 = 0b100101;
    const B: u32 = 0b000101;
    let opcode = |from_end: usize| {
        word_before(image.code_before(function.end), 4 * from_end).map(|word| word >> 26)
    };
    image.arch() == Arch::Aarch64
        && image.entry_point() == Some(function.start)
        && address.is_exact()
        && function.end - address.address() <= 8
        && (opcode(2), opcode(0)) == (Some(BL), Some(B))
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
        rule.cfa.offset_from(sp).is_some() && rule.return_address == Recover::AtCfa(8)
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
