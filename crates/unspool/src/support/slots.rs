//! Fixed tables, which the caches are made of.

use alloc::boxed::Box;
use alloc::vec;
use alloc::vec::Vec;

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

/// A table that allocates room for `N` slots at once, but touches no more of it than its use needs. A short run then
/// takes few page faults, and little resident memory.
pub(crate) struct Growing<T, const N: usize> {
    /// A power of two of them.
    slots: Vec<T>,
    /// How many keys have been added.
    added: usize,
}

impl<T: Copy, const N: usize> Growing<T, N> {
    pub fn new(empty: T) -> Self {
        const FIRST_SIZE: usize = 512;
        const { assert!(N.is_power_of_two() && N >= FIRST_SIZE) };
        let mut slots = Vec::with_capacity(N);
        slots.resize(FIRST_SIZE, empty);
        Self { slots, added: 0 }
    }

    #[inline(always)]
    pub fn get(&self, key: u64) -> &T {
        &self.slots[index::<N>(key) & (self.slots.len() - 1)]
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: u64) -> &mut T {
        let mask = self.slots.len() - 1;
        &mut self.slots[index::<N>(key) & mask]
    }

    /// Counts new keys, and doubles the table once they are more than a third of its slots. Both halves then hold
    /// every old entry.
    #[inline]
    pub fn count(&mut self, keys: usize) {
        self.added = self.added.saturating_add(keys);
        if self.added > self.slots.len() / 3 && self.slots.len() < N {
            self.slots.extend_from_within(..);
        }
    }
}
