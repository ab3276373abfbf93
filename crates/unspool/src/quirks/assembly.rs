//! x86 assembly, and old compilers, whose CFI leaves out changes of sp.
//!
//! ```text
//! f:  .cfi_startproc                g:  push %rbx
//!     push %rbx   # no row              .cfi_adjust_cfa_offset 8
//!     ...                               ...
//!     .cfi_endproc                      pop %rbx    # no row
//!                                       ret
//! ```
//!
//! Such a row mostly gives a caller that cannot be, and the walk then asks the code anyway. But the
//! wrong slot may hold an old return address, and that would pass. Test: `stale_cfi_gives_way_to_the_code`.

use crate::arch::x86_encoding::skip_endbr;
use crate::rule::{Cfa, CodeAddress, ShortRule};
use crate::sources::{Image, Row, Validity};

/// Whether the row looks like one of the two above.
#[inline(always)]
pub(super) fn misses_stack_change<R>(
    image: Image<'_>,
    address: CodeAddress,
    row: &Row<R>,
    rule: &ShortRule,
) -> bool {
    let facts = image.arch().facts();
    if row.range == row.function && rule.cfa.offset_from(facts.sp) == Some(facts.entry_cfa()) {
        // `push`, or `sub` from sp.
        let first = without_rex(image, skip_endbr(image.code(row.function.start)));
        return matches!(first, [0x50..=0x57, ..] | [0x81 | 0x83, 0xec, ..]);
    }
    row.validity == Validity::NoEpilogue
        && address.is_exact()
        && matches!(rule.cfa, Cfa::Register { .. })
        && is_in_epilogue(image, address.address())
}

/// Whether the pc is at a pop, or at a return or a jump just after the frame has shrunk. Any other
/// `ret` may be a jump in disguise, for which the CFI is right.
fn is_in_epilogue(image: Image<'_>, pc: u64) -> bool {
    match without_rex(image, image.code(pc)) {
        [0x58..=0x5f, ..] => true,
        [0xc2 | 0xc3 | 0xe9 | 0xeb, ..] => matches!(
            image.code_before(pc),
            // `pop`, `leave`, or `add` to sp.
            [.., 0x58..=0x5f | 0xc9] | [.., 0x83, 0xc4, _] | [.., 0x81, 0xc4, _, _, _, _]
        ),
        _ => false,
    }
}

/// The code past the prefix that pushes, pops and `sub` may have in 64-bit mode.
#[inline]
fn without_rex<'a>(image: Image<'_>, code: &'a [u8]) -> &'a [u8] {
    match code {
        [0x41 | 0x48, rest @ ..] if image.arch().facts().word == 8 => rest,
        _ => code,
    }
}

/// Whether the entry has its return address in another register than the link register.
///
/// ```text
/// rawmemchr:  .cfi_return_column x15
///             cbz w1, ...
///             mov x15, x30
/// ```
///
/// That directive holds from the first instruction, before the copy is made. The register then still has the return
/// address of an earlier call. Test: `a_return_column_holds_only_once_it_is_filled`.
pub(crate) fn has_own_return_column<R>(image: Image<'_>, row: &Row<R>) -> bool {
    let lr = image.arch().facts().lr;
    row.return_column
        .zip(lr)
        .is_some_and(|(column, lr)| column != lr.into())
}
