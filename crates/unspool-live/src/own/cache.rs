//! The answers that all threads share, by runtime address.
//!
//! An entry is two words, and is written with no lock and no order:
//!
//! ```text
//! value
//! check = (value * K + key) * K + salt
//! ```
//!
//! A reader solves that for the salt, which says what the value holds for. Another key's entry gives noise there, and
//! so does one that a race, a `fork` or a `siglongjmp` has left half written. So nothing is ever invalidated.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::system;

/// 2^64 over the golden ratio.
const K: u64 = 0x9e37_79b9_7f4a_7c15;
/// The places that a key has beside its first. They share a cache line.
const WAYS: usize = 4;

/// For return addresses, and for all else: sampled pcs are many more, and must not take their room.
pub(super) static CALLS: Table<{ 1 << 15 }> = Table::new();
pub(super) static OTHERS: Table<{ 1 << 14 }> = Table::new();

/// What an entry holds for: a kind in the top byte, and a hash. The low four bits are zero only in the constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Salt(pub u64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// The value holds wherever the salt is that of the object.
    Answer,
    /// The value says which bytes the answer depends on. That is under a key made of their hash.
    Witness,
}

impl Salt {
    /// For objects that are never unloaded, and for answers whose key says all.
    pub const PERMANENT: Self = Self(0xb5 << 56 | 0x5e_c0de_71ab_93d0);
    /// For code that is no object's.
    pub const GENERATED: Self = Self(0xb6 << 56 | 0x2f_8a41_c6d7_05b0);

    /// For an object with a build id, from a hash of that and its address.
    #[inline(always)]
    pub fn of_build(hash: u64) -> Self {
        Self(0xb5 << 56 | hash >> 8 | u64::from(hash >> 8 & 15 == 0))
    }

    /// For an object without one, from a hash of its address and its program headers. A rebuild may keep those.
    #[inline(always)]
    pub fn of_layout(hash: u64) -> Self {
        Self(Self::of_build(hash).0 + (1 << 56))
    }

    /// `None` for nearly all noise.
    #[inline(always)]
    pub fn kind(self) -> Option<Kind> {
        match self.0 >> 56 {
            0xb5 => Some(Kind::Answer),
            0xb6 => Some(Kind::Witness),
            _ => None,
        }
    }
}

pub(super) struct Entry {
    check: AtomicU64,
    value: AtomicU64,
}

impl Entry {
    #[inline(always)]
    pub fn read(&self, key: u64) -> (Salt, u64) {
        let value = self.value.load(Relaxed);
        (
            Salt(self.check.load(Relaxed).wrapping_sub(scramble(key, value))),
            value,
        )
    }
}

#[inline(always)]
fn scramble(key: u64, value: u64) -> u64 {
    value.wrapping_mul(K).wrapping_add(key).wrapping_mul(K)
}

#[repr(align(64))]
pub(super) struct Table<const N: usize>([Entry; N]);

impl<const N: usize> Table<N> {
    const fn new() -> Self {
        Self(
            [const {
                Entry {
                    check: AtomicU64::new(0),
                    value: AtomicU64::new(0),
                }
            }; N],
        )
    }

    /// As in a processor's cache, a key's low bits pick its first place, one to every 16 bytes of code: the next frame
    /// would have to wait for a hash.
    #[inline(always)]
    pub fn first(&self, key: u64) -> &Entry {
        &self.0[(key >> 4) as usize % N]
    }

    /// A key's places, the best first. All lie in one page, so a process that makes few walks touches few.
    #[inline(always)]
    pub fn place(&self, key: u64, way: usize) -> &Entry {
        const IN_PAGE: usize = 256;
        let line = ((key >> 4) as usize & !(IN_PAGE - 1))
            | ((key.wrapping_mul(K) >> 56) as usize & !(WAYS - 1));
        match way {
            0 => self.first(key),
            _ => &self.0[(line + (way - 1) % WAYS) % N],
        }
    }

    pub const PLACES: usize = 1 + WAYS;

    /// Takes the key's own place, or a free one, or else any; and its first place too, which a library that is long gone
    /// may hold. A key that loses its only place that way and is still in use comes back, and then has two.
    pub fn insert(&self, key: u64, salt: Salt, value: u64) {
        static TURN: AtomicU64 = AtomicU64::new(0);
        let places = || (0..Self::PLACES).map(|way| self.place(key, way));
        let is_own = |entry: &&Entry| entry.read(key).0.kind().is_some();
        let free = || places().find(|entry| entry.check.load(Relaxed) == 0);
        let any = || {
            self.place(
                key,
                (mix(key, TURN.fetch_add(1, Relaxed)) >> 32) as usize % Self::PLACES,
            )
        };
        let spare = places().find(is_own).or_else(free).unwrap_or_else(any);
        for entry in [spare, self.first(key)] {
            entry.value.store(value, Relaxed);
            entry
                .check
                .store(scramble(key, value).wrapping_add(salt.0), Relaxed);
        }
    }
}

/// Folds a word into a hash.
#[inline(always)]
pub(super) fn mix(hash: u64, word: u64) -> u64 {
    let product = u128::from(hash ^ word ^ 0x2d35_8dcc_aa6c_78a5) * u128::from(K);
    product as u64 ^ (product >> 64) as u64
}

/// A hash of the bytes at these addresses.
///
/// # Safety
///
/// They are readable, and at least eight.
#[inline(always)]
pub(super) unsafe fn hash(seed: u64, range: Range<u64>) -> u64 {
    // SAFETY: each word lies within the range.
    let word = |at: u64| unsafe { system::read::<u64>(at) };
    // Two chains keep the multiplier busy. The last words overlap the others.
    let (mut even, mut odd, mut at) = (seed, range.end - range.start, range.start);
    while at + 16 < range.end {
        (even, odd, at) = (mix(even, word(at)), mix(odd, word(at + 8)), at + 16);
    }
    mix(
        mix(even, word(at.min(range.end - 8))),
        mix(odd, word(range.end - 8)).rotate_left(32),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_an_entry_is_no_entry() {
        let (table, key) = (Box::new(Table::<256>::new()), 0x5555_0000_1234);
        table.insert(key, Salt::PERMANENT, 7);
        assert_eq!(table.first(key).read(key), (Salt::PERMANENT, 7));
        assert_ne!(table.first(key).read(key + 1).0, Salt::PERMANENT);
        for bit in 0..64 {
            table.first(key).value.store(7 ^ 1 << bit, Relaxed);
            assert_ne!(table.first(key).read(key).0, Salt::PERMANENT);
        }
    }

    #[test]
    fn a_new_key_gets_its_first_place_and_rivals_then_both_stay() {
        let table = Box::new(Table::<256>::new());
        let (old, new) = (0x5555_0000_1234, 0x7f00_0000_1234);
        let has = |key| {
            (0..Table::<0>::PLACES).any(|way| table.place(key, way).read(key).0 == Salt::PERMANENT)
        };
        table.insert(old, Salt::PERMANENT, 1);
        table.insert(new, Salt::PERMANENT, 2);
        assert_eq!(table.first(new).read(new), (Salt::PERMANENT, 2));
        table.insert(old, Salt::PERMANENT, 1);
        assert!(has(old) && has(new));
    }

    #[test]
    fn every_byte_counts_in_a_hash() {
        for length in 8..80 {
            let with_one_at = |place| {
                let bytes: Vec<u8> = (0..length).map(|index| u8::from(index == place)).collect();
                let start = bytes.as_ptr().expose_provenance() as u64;
                // SAFETY: they are the vector's.
                unsafe { hash(0, start..start + length) }
            };
            for place in 0..length {
                assert_ne!(
                    with_one_at(place),
                    with_one_at(length),
                    "{place} of {length}"
                );
            }
        }
    }
}
