//! Fixed tables, which the caches are made of.

use alloc::boxed::Box;
use alloc::vec;

/// A table of `N` copies, made on the heap without passing over the stack.
pub(crate) fn filled<T: Clone, const N: usize>(value: T) -> Box<[T; N]> {
    vec![value; N]
        .try_into()
        .unwrap_or_else(|_| unreachable!("the vector has N elements"))
}

/// Spreads keys over a table of `N` slots, a power of two, by Fibonacci hashing.
#[inline]
pub(crate) fn index<const N: usize>(key: u64) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - N.ilog2())) as usize
}

/// As [`index`], with 16 more bits of the hash.
#[inline]
pub(crate) fn index_and_check<const N: usize>(key: u64) -> (usize, u16) {
    let hash = key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (48 - N.ilog2());
    ((hash >> 16) as usize, hash as u16)
}
