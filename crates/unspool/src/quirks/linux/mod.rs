//! The two system calls after which a thread is not where its code says: `sigreturn` and `clone`.

pub(super) mod clone;
pub(super) mod signal;

use core::ops::Range;

use crate::Arch;
use crate::sources::Image;
use crate::support::overlap;

/// The part of `range` around `address` to which neither file applies, because no system call is near.
pub(crate) fn without_system_calls(
    image: Image<'_>,
    address: u64,
    range: &Range<u64>,
) -> Range<u64> {
    /// How far from a system call the quirks reach, and how far from the address one is looked for.
    const NEAR: u64 = 16;
    const SEARCH: u64 = 256;
    // The first and the last byte of the instruction, and its length.
    let (first, last, length) = match image.arch() {
        Arch::X86_64 => (0x0f, 0x05, 2),
        Arch::X86 => (0xcd, 0x80, 2),
        Arch::Aarch64 => (0x01, 0xd4, 4),
        Arch::Riscv64 => (0x73, 0, 4),
        Arch::Arm => return 0..0,
    };
    let range = overlap(
        range,
        &(address.saturating_sub(SEARCH)..address.saturating_add(SEARCH)),
    );
    let (before, after) = (image.code_before(address), image.code(address));
    let back = before
        .len()
        .min((address.saturating_sub(range.start) + NEAR) as usize);
    let ahead = after
        .len()
        .min((range.end.saturating_sub(address) + NEAR) as usize);
    let code = image.code(address - back as u64).get(..back + ahead);
    // With no early way out, the compiler can test many bytes at once.
    let has_call = |code: &[u8]| {
        let ends = code.iter().zip(code.get(length - 1..).unwrap_or_default());
        ends.fold(false, |found, (&a, &b)| found | (a == first) & (b == last))
    };
    if code.is_none_or(has_call) {
        0..0
    } else {
        range
    }
}
