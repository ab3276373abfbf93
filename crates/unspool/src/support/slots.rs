//! Fixed tables, which the caches are made of.

use alloc::boxed::Box;
use alloc::vec;

/// How many entries fit in `bytes`, rounded down to a power of two. It is two at least.
pub(crate) fn count<T>(bytes: usize) -> usize {
    1 << (bytes / size_of::<T>()).max(2).ilog2()
}

/// A table of [`count`] copies.
pub(crate) fn within<T: Clone>(bytes: usize, value: T) -> Box<[T]> {
    vec![value; count::<T>(bytes)].into()
}

/// Spreads keys over a table whose `length` is a power of two, up to 2^24.
#[inline(always)]
pub(crate) fn index(key: u64, length: usize) -> usize {
    /// 2^64 over the golden ratio.
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    (key.wrapping_mul(GOLDEN) >> 40) as usize & length.wrapping_sub(1)
}
