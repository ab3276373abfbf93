//! Packed rules by key: a handle's id and a file offset, as a [`Window`](super::windows::Window) makes it.

use alloc::vec::Vec;
use core::ops::Range;

use crate::rule::Packed;
use crate::support::slots;

/// A table that has its memory from the start, but spreads over no more of it than its entries need. A small
/// program's rules then stay in the processor's nearest cache.
struct Growing<T> {
    /// A power of two of them.
    slots: Vec<T>,
    most: usize,
    added: usize,
}

impl<T: Copy> Growing<T> {
    fn new(bytes: usize, empty: T) -> Self {
        const FIRST_SIZE: usize = 512;
        let most = slots::count::<T>(bytes);
        let mut slots = Vec::with_capacity(most);
        slots.resize(FIRST_SIZE.min(most), empty);
        Self {
            slots,
            most,
            added: 0,
        }
    }

    #[inline(always)]
    fn index(&self, key: u64) -> usize {
        slots::index(key, self.slots.len())
    }

    /// Counts a new entry, and doubles the table once it is a quarter full. Both halves then hold every old one.
    #[inline]
    fn make_room(&mut self) {
        self.added = self.added.saturating_add(1);
        if self.added > self.slots.len() / 4 && self.slots.len() < self.most {
            self.slots.extend_from_within(..);
        }
    }
}

/// The bit that marks the key of a sampled pc. The rule at a return address is another.
pub(super) const LEAF: u64 = 1 << 63;

/// Rules for single addresses. Each has its own place, and may use its neighbour's.
pub(super) struct Cache(Growing<(u64, Packed)>);

impl Cache {
    pub fn new(bytes: usize) -> Self {
        // No key is zero.
        Self(Growing::new(bytes, (0, Packed::FULL)))
    }

    #[inline(always)]
    pub fn table(&self) -> Table<'_> {
        Table(&self.0.slots)
    }

    /// Puts a rule in the place of the least useful of its two. A sampled pc is seldom seen again, so it evicts
    /// a return address only now and then, lest those of programs that have ended stay for good.
    #[inline]
    pub fn insert(&mut self, key: u64, rule: Packed) {
        self.0.make_room();
        let index = self.0.index(key);
        let worth = |place: usize| match self.0.slots[place].0 {
            old if old == key => 0,
            // What is not near its own place was left behind when the table grew.
            old if (old == 0) | (self.0.index(old) | 1 != index | 1) => 1,
            old => 3 - (old >> 63),
        };
        let (own, beside) = (worth(index), worth(index ^ 1));
        if own.min(beside) < 3 || key & LEAF == 0 || self.0.added.is_multiple_of(8) {
            // The newest rule is the one that is found first.
            if beside < own || beside == own && own > 1 {
                self.0.slots[index ^ 1] = self.0.slots[index];
            }
            self.0.slots[index] = (key, rule);
        }
    }
}

/// A [`Cache`] as it is at one moment.
#[derive(Clone, Copy)]
pub(super) struct Table<'a>(&'a [(u64, Packed)]);

impl Table<'_> {
    #[inline(always)]
    pub fn get(self, key: u64) -> Option<Packed> {
        let index = slots::index(key, self.0.len());
        // Branches, so that the next frame need not wait for the comparison.
        match *self.0.get(index)? {
            (found, rule) if found == key => Some(rule),
            _ => self.get_beside(index, key),
        }
    }

    #[cold]
    #[inline(always)]
    fn get_beside(self, index: usize, key: u64) -> Option<Packed> {
        let &(found, rule) = self.0.get(index ^ 1)?;
        (found == key).then_some(rule)
    }
}

/// Rules for ranges of addresses. A row of CFI mostly spans a function's whole body, which has many calls and
/// is sampled at hundreds of addresses.
pub(super) struct Rows(Growing<Row>);

#[derive(Clone, Copy)]
struct Row {
    start: u64,
    length: u64,
    rule: Packed,
}

impl Rows {
    /// A row is filed under the block of this many bytes in which it was met.
    const BLOCK: u64 = 512;
    /// A prologue's rows are no longer than this, and must not displace the body's.
    const SHORT: u64 = 16;

    pub fn new(bytes: usize) -> Self {
        Self(Growing::new(
            bytes,
            Row {
                start: 0,
                length: 0,
                rule: Packed::FULL,
            },
        ))
    }

    #[inline]
    pub fn get(&self, key: u64) -> Option<Packed> {
        let row = &self.0.slots[self.0.index(key / Self::BLOCK)];
        (key.wrapping_sub(row.start) < row.length).then_some(row.rule)
    }

    /// How many bytes before `key` and from it on have the same rule, as far as is known.
    pub fn around(&self, key: u64) -> (u64, u64) {
        let row = &self.0.slots[self.0.index(key / Self::BLOCK)];
        let before = key.wrapping_sub(row.start);
        if before < row.length {
            (before, row.length - before)
        } else {
            (0, 0)
        }
    }

    /// Keeps a rule that was found for `key` and holds at all of `keys`.
    #[inline]
    pub fn insert(&mut self, key: u64, keys: Range<u64>, rule: Packed) {
        let (start, length) = (keys.start, keys.end.saturating_sub(keys.start));
        if length > Self::SHORT {
            self.0.make_room();
            let index = self.0.index(key / Self::BLOCK);
            self.0.slots[index] = Row {
                start,
                length,
                rule,
            };
        }
    }
}
