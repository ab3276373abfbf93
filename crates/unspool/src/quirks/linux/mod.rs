//! The two system calls after which a thread is not where its code says: `sigreturn` and `clone`.

pub(super) mod clone;
pub(super) mod signal;

use core::ops::Range;

use crate::Arch;
use crate::sources::Image;
use crate::support::overlap;

/// How far from a system call the quirks reach.
const NEAR: u64 = 16;

/// The part of `range` around `address` to which no quirk applies that looks for a system call.
pub(crate) fn without_system_calls(
    image: Image<'_>,
    address: u64,
    range: &Range<u64>,
) -> Range<u64> {
    /// How far from the address one is looked for.
    const SEARCH: u64 = 256;
    let range = overlap(
        range,
        &(address.saturating_sub(SEARCH)..address.saturating_add(SEARCH)),
    );
    if range.is_empty() || has_system_call(image, &range) {
        0..0
    } else {
        range
    }
}

/// Whether a system call that a quirk looks for lies in a range of module addresses, or near it.
pub(super) fn has_system_call(image: Image<'_>, range: &Range<u64>) -> bool {
    // The first and the last byte of each form of the instruction, and its length.
    let forms: &[(u8, u8, usize)] = match image.arch() {
        Arch::X86_64 => &[(0x0f, 0x05, 2)],
        Arch::X86 => &[(0xcd, 0x80, 2)],
        Arch::Aarch64 => &[(0x01, 0xd4, 4)],
        Arch::Riscv64 => &[(0x73, 0, 4)],
        Arch::Arm => &[
            (0, 0xdf, 2),
            (0x77, 0xdf, 2),
            (0xad, 0xdf, 2),
            (0, 0xef, 2),
            (0x90, 0xef, 2),
        ],
    };
    let start = range.start - (image.code_before(range.start).len() as u64).min(NEAR);
    let (code, wanted) = (image.code(start), range.end.saturating_add(NEAR) - start);
    let code = &code[..wanted.min(code.len() as u64) as usize];
    let is_special = |end: u64| {
        signal::ends_at(image, end)
            || clone::is_just_past(image, end)
            || super::wine::follows_system_call(image, end)
    };
    forms.iter().any(|&(first, last, length)| {
        let ends = code.iter().zip(code.get(length - 1..).unwrap_or_default());
        let found = ends.map(|(&a, &b)| (a == first) & (b == last));
        // With no early way out, the compiler can test many bytes at once.
        found.clone().fold(false, |any, one| any | one)
            && (found.zip(length as u64..))
                .any(|(is_call, end)| is_call && is_special(start.wrapping_add(end)))
    })
}
