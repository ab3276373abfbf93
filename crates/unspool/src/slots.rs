//! Fixed tables, which the caches are made of.

use alloc::boxed::Box;
use alloc::vec;

/// 2^64 over the golden ratio.
const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// A table of `N` copies, made on the heap without passing over the stack.
pub(crate) fn filled<T: Clone, const N: usize>(value: T) -> Box<[T; N]> {
    vec![value; N]
        .try_into()
        .unwrap_or_else(|_| unreachable!("the vector has N elements"))
}

/// Spreads keys over a table of `N` slots, a power of two, by Fibonacci hashing.
#[inline]
pub(crate) fn index<const N: usize>(key: u64) -> usize {
    (key.wrapping_mul(GOLDEN) >> (64 - N.ilog2())) as usize
}

/// Sixteen bits of a key's hash that no [`index`] uses.
#[inline]
pub(crate) fn check(key: u64) -> u16 {
    (key.wrapping_mul(GOLDEN) >> 32) as u16
}

/// A table that allocates its `N` slots at once, but spreads over no more of them than its use needs. A few hundred
/// entries then share a few pages, and a lookup seldom misses the processor's caches.
pub(crate) struct Growing<T, const N: usize> {
    slots: Box<[T; N]>,
    /// One less than the number of slots in use, which is a power of two.
    mask: usize,
    /// How many keys have been added.
    added: usize,
}

impl<T: Copy, const N: usize> Growing<T, N> {
    pub fn new(empty: T) -> Self {
        const FIRST_SIZE: usize = 512;
        const { assert!(N.is_power_of_two() && N >= FIRST_SIZE) };
        Self {
            slots: filled(empty),
            mask: FIRST_SIZE - 1,
            added: 0,
        }
    }

    #[inline(always)]
    pub fn get(&self, key: u64) -> &T {
        &self.slots[index::<N>(key) & self.mask]
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: u64) -> &mut T {
        &mut self.slots[index::<N>(key) & self.mask]
    }

    /// Notes that `keys` new ones are coming, and doubles the table if they would be more than a third of its slots.
    /// Both halves then hold every old entry.
    #[inline]
    pub fn reserve(&mut self, keys: usize) {
        let size = self.mask + 1;
        self.added = self.added.saturating_add(keys);
        if self.added > size / 3 && size < N {
            self.slots.copy_within(..size, size);
            self.mask = 2 * size - 1;
        }
    }
}
