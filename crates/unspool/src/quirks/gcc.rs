//! Where the CFI of GCC and libgcc is false on ARM and RISC-V. Tests: the runs of those two in `emulated`.

use crate::Arch;
use crate::arch::bits::word;
use crate::rule::CodeAddress;
use crate::sources::{Image, Row};

/// Whether the pc is in one of the routines that `-msave-restore` has RISC-V functions call with
/// `jal t0, __riscv_save_N`. They build their caller's frame and leave it in place, so their CFI, which
/// has the return address in t0, gives no true sp.
pub(super) fn is_millicode<R>(image: Image<'_>, address: CodeAddress, row: &Row<R>) -> bool {
    const T0: u16 = 5;
    image.arch() == Arch::Riscv64 && address.is_exact() && row.return_column == Some(T0)
}

/// Whether the row at `pc` may be out of step with the epilogue.
pub(super) fn may_lag<R>(image: Image<'_>, pc: u64, row: &Row<R>) -> bool {
    match image.arch() {
        // A large frame is taken down by several `add sp, sp, #n`, and only the last has a row.
        Arch::Arm => {
            const REACH: u64 = 32;
            let (code, length) = (
                image.code_before(pc),
                pc.saturating_sub(row.range.start).min(REACH),
            );
            let recent = &code[code.len().saturating_sub(length as usize)..];
            recent.windows(4).step_by(2).any(adds_to_sp)
        }
        // A function that begins `jal t0` or `auipc t0` leaves by a jump to `__riscv_restore_N`. Its row
        // at that jump describes the registers as restored already.
        Arch::Riscv64 => word(image.code(row.function.start))
            .is_some_and(|word| matches!(word & 0xfff, 0x2ef | 0x297)),
        _ => false,
    }
}

/// `add sp, sp, #n` in ARM code, or `add.w` or `addw` in Thumb.
fn adds_to_sp(bytes: &[u8]) -> bool {
    matches!(bytes, [_, 0xd0..=0xdf, 0x8d, 0xe2])
        || matches!(bytes, [0x0d, 0xf1 | 0xf2 | 0xf5 | 0xf6, _, last] if last & 0x8f == 0x0d)
}
