//! Packed rules by key.

use crate::rule::Packed;
use crate::support::slots::Growing;

#[derive(Clone, Copy)]
struct Entry {
    /// Zero while the entry is empty.
    key: u64,
    rule: Packed,
}

/// Two entries in one cache line, the newer first.
#[derive(Clone, Copy)]
#[repr(align(32))]
struct Pair([Entry; 2]);

/// A cache of `2 * PAIRS` rules.
pub(super) struct Cache<const PAIRS: usize>(Growing<Pair, PAIRS>);

impl<const PAIRS: usize> Cache<PAIRS> {
    pub fn new() -> Self {
        Self(Growing::new(Pair(
            [Entry {
                key: 0,
                rule: Packed::FULL,
            }; 2],
        )))
    }

    #[inline]
    pub fn get(&self, key: u64) -> Option<Packed> {
        let Pair([newer, older]) = self.0.get(key);
        // Which of the two it is cannot be predicted.
        let entry = core::hint::select_unpredictable(newer.key == key, newer, older);
        (entry.key == key).then_some(entry.rule)
    }

    #[inline]
    pub fn insert(&mut self, key: u64, rule: Packed) {
        self.0.count(1);
        let Pair(pair) = self.0.get_mut(key);
        *pair = [Entry { key, rule }, pair[0]];
    }
}
