//! Where the CFI of x86 code is not to be taken at its word.
//!
//! A stale rule mostly gives an impossible caller, but it may find an old return address on the
//! stack. The two common cases show in the row and a byte or two of code.

use core::ops::Range;

use super::site::Site;
use crate::cfi::Found;
use crate::rule::Cfa;

/// Whether the row that covers a site may have missed a change of sp.
#[inline]
pub(crate) fn is_stale(site: &Site<'_>, found: &Found<'_>, row: &Range<u64>, cfa: Cfa) -> bool {
    let (facts, function) = (site.main.arch().facts(), &found.fde.range);
    if facts.lr.is_some() || row.end < function.end {
        return false;
    }
    match cfa {
        // Assembly with nothing between `.cfi_startproc` and `.cfi_endproc`, which still builds a frame.
        Cfa::Register { register, offset }
            if (register, offset) == (facts.sp, facts.word.into()) =>
        {
            row.start == function.start && {
                let has_endbr = matches!(opcode(site, row.start), [0xf3, 0x0f, 0x1e, ..]);
                let first = row.start.wrapping_add(if has_endbr { 4 } else { 0 });
                matches!(
                    opcode(site, first),
                    [0x50..=0x57, ..] | [0x81 | 0x83, 0xec, ..]
                )
            }
        }
        // An epilogue with no rows of its own, as older compilers and much assembly have.
        Cfa::Register { .. } => is_in_epilogue(site),
        _ => false,
    }
}

/// Whether an x86 pc would be at a pop, or at a return or a jump just after the frame has shrunk.
/// Any other `ret` may be a jump in disguise, for which the CFI is right.
#[inline]
pub(crate) fn is_in_epilogue(site: &Site<'_>) -> bool {
    site.address.is_exact()
        && match opcode(site, site.plain()) {
            [0x58..=0x5f, ..] => true,
            [0xc2 | 0xc3 | 0xe9 | 0xeb, ..] => matches!(
                site.main_image().code_before(site.plain()),
                // `pop`, `leave`, or `add` to sp.
                [.., 0x58..=0x5f | 0xc9] | [.., 0x83, 0xc4, _] | [.., 0x81, 0xc4, _, _, _, _]
            ),
            _ => false,
        }
}

/// The code at an address, past the prefix that pushes, pops and `sub` may have in 64-bit code.
#[inline]
fn opcode<'a>(site: &Site<'a>, address: u64) -> &'a [u8] {
    match site.main_image().code(address) {
        [0x41 | 0x48, rest @ ..] if site.main.arch().facts().word == 8 => rest,
        code => code,
    }
}
