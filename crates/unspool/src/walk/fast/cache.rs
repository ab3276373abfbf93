//! Packed rules by key: a handle's id and a file offset, as a [`Window`](super::windows::Window) makes it.

use alloc::boxed::Box;
use core::ops::Range;

use crate::rule::{FunctionTag, Packed};
use crate::support::slots;

type Entry = (u64, Packed);

/// A key's top two bits are zero. They mark the other things that are cached for its address.
const AFTER_JUMPS: u64 = 1 << 63;
const SAVED: u64 = 1 << 62;

/// The key of a return address's rule for a `callee` that its call leads to by jumps. The first such callee needs none:
/// it is named in the address's own rule.
#[inline(always)]
pub(super) fn key_after_jumps(key: u64, callee: FunctionTag) -> u64 {
    key ^ callee.bits() << 4 | AFTER_JUMPS
}

/// The key of an address's [`Saved`](crate::rule::Saved) registers, which only a cursor asks for. They lie next to the
/// rule of a call, and apart from it among the [`Rows`].
#[inline(always)]
pub(super) fn key_of_saved(key: u64) -> u64 {
    key + (SAVED | 1 << 20 | 16)
}

/// Rules for single addresses. A key's primary slot is direct-mapped, one to every `STEP` bytes of code, because
/// hashing would add latency to each frame. On a conflict, the key has a secondary slot that is chosen by a hash.
pub(super) struct Cache<const STEP: usize>(Box<[Entry]>);

impl<const STEP: usize> Cache<STEP> {
    pub fn new(bytes: usize) -> Self {
        // No key is zero.
        Self(slots::within(bytes, (0, Packed::FULL)))
    }

    #[inline(always)]
    pub fn table(&self) -> Table<'_, STEP> {
        Table(&self.0)
    }

    /// The earlier rule keeps the primary slot, as the outer frames of a stack are met first and most often.
    /// If both of the new key's slots are taken, the occupant of the primary moves to its own secondary slot.
    #[inline]
    pub fn insert(&mut self, key: u64, rule: Packed) {
        let length = self.0.len();
        let first = (key as usize / STEP) & (length - 1);
        let fits = |place: usize| [0, key].contains(&self.0[place].0);
        let place = match slots::index(key, length) {
            _ if fits(first) => first,
            second if fits(second) => second,
            _ => {
                self.0[slots::index(self.0[first].0, length)] = self.0[first];
                first
            }
        };
        self.0[place] = (key, rule);
    }
}

/// A [`Cache`] to be read. Its length is a power of two.
#[derive(Clone, Copy)]
pub(super) struct Table<'a, const STEP: usize>(&'a [Entry]);

impl<'a, const STEP: usize> Table<'a, STEP> {
    #[inline(always)]
    pub fn get(self, key: u64) -> Option<Packed> {
        self.in_first_place(key).copied().or_else(|| {
            let &(found, rule) = self.0.get(slots::index(key, self.0.len()))?;
            (found == key).then_some(rule)
        })
    }

    /// The rule under [`key_after_jumps`].
    #[inline(always)]
    pub fn after_jumps(self, key: u64, callee: FunctionTag) -> Option<Packed> {
        let rule = self.get(key_after_jumps(key, callee));
        rule.filter(|rule| rule.called() == callee)
    }

    #[inline(always)]
    pub fn in_first_place(self, key: u64) -> Option<&'a Packed> {
        const SIZE: usize = size_of::<Entry>();
        let offset = (key as usize).wrapping_mul(SIZE / STEP) & (size_of_val(self.0) - SIZE);
        // SAFETY: the offset is a multiple of an entry's size, and less than the table's.
        let first = unsafe { &*self.0.as_ptr().byte_add(offset) };
        (first.0 == key).then_some(&first.1)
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
    /// A row is indexed by the aligned block of this many bytes that holds the address that was looked up.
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
    fn place(&self, key: u64) -> usize {
        slots::index(key / Self::BLOCK, self.0.len())
    }

    #[inline]
    pub fn get(&self, key: u64) -> Option<Packed> {
        let row = &self.0[self.place(key)];
        (key.wrapping_sub(row.start) < row.length).then_some(row.rule)
    }

    /// How many bytes before `key` and from it on have the same rule, as far as is known.
    pub fn around(&self, key: u64) -> (u64, u64) {
        let row = &self.0[self.place(key)];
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
            self.0[self.place(key)] = Row {
                start,
                length,
                rule,
            };
        }
    }
}
