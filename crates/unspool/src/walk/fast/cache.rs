//! Packed rules by key: a handle's id and a file offset, as a [`Window`](super::windows::Window) makes it.

use alloc::boxed::Box;
use core::ops::Range;

use crate::rule::Packed;
use crate::support::slots;

/// Rules for single addresses. Each has its own place, and may use its neighbour's.
pub(super) struct Cache(Box<[(u64, Packed)]>);

impl Cache {
    pub fn new(bytes: usize) -> Self {
        // No key is zero.
        Self(slots::within(bytes, (0, Packed::FULL)))
    }

    #[inline(always)]
    pub fn get(&self, key: u64) -> Option<Packed> {
        let index = slots::index(key, self.0.len());
        // Branches, so that the next frame need not wait for the comparison.
        match *self.0.get(index)? {
            (found, rule) if found == key => Some(rule),
            _ => self.get_beside(index, key),
        }
    }

    #[cold]
    #[inline(always)]
    fn get_beside(&self, index: usize, key: u64) -> Option<Packed> {
        let &(found, rule) = self.0.get(index ^ 1)?;
        (found == key).then_some(rule)
    }

    /// The newest rule takes its own place. The one that it displaces moves aside, unless that would displace
    /// a rule from its own.
    #[inline]
    pub fn insert(&mut self, key: u64, rule: Packed) {
        let (length, index) = (self.0.len(), slots::index(key, self.0.len()));
        let (old, beside) = (
            core::mem::replace(&mut self.0[index], (key, rule)),
            &mut self.0[index ^ 1],
        );
        let is_free = (beside.0 == 0) | (slots::index(beside.0, length) == index);
        *beside =
            core::hint::select_unpredictable(is_free & (old.0 != key) & (old.0 != 0), old, *beside);
    }
}

/// Rules for ranges of addresses. A row of CFI mostly spans a function's whole body, which has many calls and
/// is sampled at hundreds of addresses.
pub(super) struct Rows(Box<[Row]>);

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
        Self(slots::within(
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
        let row = &self.0[slots::index(key / Self::BLOCK, self.0.len())];
        (key.wrapping_sub(row.start) < row.length).then_some(row.rule)
    }

    /// Keeps a rule that was found for `key` and holds at all of `keys`.
    #[inline]
    pub fn insert(&mut self, key: u64, keys: Range<u64>, rule: Packed) {
        let (start, length) = (keys.start, keys.end.saturating_sub(keys.start));
        if length > Self::SHORT {
            self.0[slots::index(key / Self::BLOCK, self.0.len())] = Row {
                start,
                length,
                rule,
            };
        }
    }
}
