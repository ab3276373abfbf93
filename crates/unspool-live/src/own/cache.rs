//! The answers that all threads share, by runtime address.
//!
//! An entry is two words, and is written with no lock and in no particular order:
//!
//! ```text
//! value
//! check = value + key * K + code_id
//! ```
//!
//! A reader solves that for the [`CodeId`], which says what code the value is valid for. Another key's entry gives noise
//! there, and so does one that a race, a `fork` or a `siglongjmp` has left half written. So nothing is ever invalidated.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::system;

/// 2^64 over the golden ratio.
pub(super) const K: u64 = 0x9e37_79b9_7f4a_7c15;
/// The slots that a key has beside its primary one. They share a cache line.
const WAYS: usize = 4;

static CACHE: Cache = Cache {
    calls: [const { Entry::new() }; CALLS],
    others: [const { Entry::new() }; CALLS / 2],
};
const CALLS: usize = 1 << 15;

#[repr(C, align(64))]
struct Cache {
    /// For return addresses, and for all else: sampled pcs are many more, and must not evict them.
    calls: [Entry; CALLS],
    others: [Entry; CALLS / 2],
}

/// The code that an entry is valid for: a kind in the top byte, and a hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CodeId(pub u64);

/// What a code id is the hash of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// An object's serial number, or else its address and build id.
    Build = 0xb5,
    /// The address and the program headers of an object that has no build id. A rebuild may keep those.
    Layout,
    /// That code id, and the FDE of one function in the object.
    Function,
    /// The address and the bytes of some generated code.
    Generated,
}

impl CodeId {
    /// For objects that are never unloaded. No other code id has zeros in its low four bits.
    pub const PERMANENT: Self = Self(0xb55e_c0de_71ab_93d0);

    #[inline(always)]
    pub fn new(kind: Kind, hash: u64) -> Self {
        Self((kind as u64) << 56 | hash >> 8 | u64::from(hash >> 8 & 15 == 0))
    }

    /// `None` for nearly all noise.
    #[inline(always)]
    pub fn kind(self) -> Option<Kind> {
        let kinds = [Kind::Build, Kind::Layout, Kind::Function, Kind::Generated];
        kinds.into_iter().find(|&kind| kind as u64 == self.0 >> 56)
    }
}

/// The check and the value.
struct Entry(AtomicU64, AtomicU64);

impl Entry {
    const fn new() -> Self {
        Self(AtomicU64::new(0), AtomicU64::new(0))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Key {
    table: &'static [Entry],
    word: u64,
}

impl Key {
    #[inline(always)]
    pub fn call(word: u64) -> Self {
        let table = &CACHE.calls;
        Self { table, word }
    }

    #[inline(always)]
    pub fn other(word: u64) -> Self {
        let table = &CACHE.others;
        Self { table, word }
    }

    /// The key of a second value that goes with this one's.
    #[inline(always)]
    pub fn companion(self) -> Self {
        Self::other(self.word ^ (1 << 62 | 8))
    }

    /// The code id and the value in the key's primary slot.
    #[inline(always)]
    pub fn first(self) -> (CodeId, u64) {
        self.read(self.place(0))
    }

    /// The first entry whose code id `is_valid`. It is promoted to the primary slot, whose occupant may be out of use.
    #[inline(always)]
    pub fn find(self, mut is_valid: impl FnMut(CodeId) -> bool) -> Option<(CodeId, u64)> {
        for way in 0..1 + WAYS {
            let (code_id, value) = self.read(self.place(way));
            if code_id.kind().is_some() && is_valid(code_id) {
                if way > 0 {
                    self.write(self.place(0), code_id, value);
                }
                return Some((code_id, value));
            }
        }
        None
    }

    /// Writes the key's existing slot, or a free one, or else a random one. It also takes the primary slot, which may be an
    /// unloaded library's. A key that is evicted from there and is still in use is inserted again, and then has two.
    pub fn insert(self, code_id: CodeId, value: u64) {
        static TURN: AtomicU64 = AtomicU64::new(0);
        let places = || (0..1 + WAYS).map(|way| self.place(way));
        let own = places().find(|entry| self.read(entry).0.kind().is_some());
        let free = || places().find(|entry| entry.0.load(Relaxed) == 0);
        let random = || (mix(self.word, TURN.fetch_add(1, Relaxed)) >> 32) as usize;
        let spare = (own.or_else(free)).unwrap_or_else(|| self.place(random() % (1 + WAYS)));
        self.write(spare, code_id, value);
        self.write(self.place(0), code_id, value);
    }

    /// The primary slot is direct-mapped, because hashing would add latency to each frame. There is one to every 8 bytes of
    /// code, so neighbouring calls seldom conflict. The other slots lie in the same page, so a process that makes few walks
    /// touches few pages.
    #[inline(always)]
    fn place(self, way: usize) -> &'static Entry {
        const IN_PAGE: usize = 256;
        let (first, hash) = (self.word >> 3, self.word.wrapping_mul(K) >> 56);
        let index = match way {
            0 => first as usize,
            _ => first as usize & !(IN_PAGE - 1) | hash as usize & !(WAYS - 1) | (way - 1),
        };
        &self.table[index & (self.table.len() - 1)]
    }

    #[inline(always)]
    fn read(self, entry: &Entry) -> (CodeId, u64) {
        let (value, check) = (entry.1.load(Relaxed), entry.0.load(Relaxed));
        (CodeId(check.wrapping_sub(self.scramble(value))), value)
    }

    #[inline(always)]
    fn write(self, entry: &Entry, code_id: CodeId, value: u64) {
        entry.1.store(value, Relaxed);
        entry
            .0
            .store(self.scramble(value).wrapping_add(code_id.0), Relaxed);
    }

    #[inline(always)]
    fn scramble(self, value: u64) -> u64 {
        value.wrapping_add(self.word.wrapping_mul(K))
    }
}

/// Both halves of a product, folded.
#[inline(always)]
fn fold(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    product as u64 ^ (product >> 64) as u64
}

/// Adds a word to a hash.
#[inline(always)]
pub(super) fn mix(hash: u64, word: u64) -> u64 {
    fold(hash ^ word ^ 0x2d35_8dcc_aa6c_78a5, K)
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
    // As in UMAC's NH, pairs of words are multiplied and summed, so no product waits for another. Each has its own key.
    let pair = |key: u64, a, b| fold(word(a) ^ key, word(b).wrapping_sub(key) ^ K);
    let (mut sum, mut key, mut at) = (seed, K << 1, range.start);
    while at + 16 < range.end {
        sum = sum.wrapping_add(pair(key, at, at + 8));
        (key, at) = (key.wrapping_add(K), at + 16);
    }
    // The last words overlap the others.
    let last = pair(key, at.min(range.end - 8), range.end - 8);
    mix(sum.wrapping_add(last), range.end - range.start)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys<const N: usize>(words: [u64; N]) -> [Key; N] {
        let table = &*Box::leak(Box::new([const { Entry::new() }; 256]));
        words.map(|word| Key { table, word })
    }

    #[test]
    fn half_an_entry_is_no_entry() {
        let [key, next] = keys([0x5555_0000_1234, 0x5555_0000_1235]);
        key.insert(CodeId::PERMANENT, 7);
        assert_eq!(key.first(), (CodeId::PERMANENT, 7));
        assert_ne!(next.first().0, CodeId::PERMANENT);
        for bit in 0..64 {
            key.place(0).1.store(7 ^ 1 << bit, Relaxed);
            assert_ne!(key.first().0, CodeId::PERMANENT);
        }
    }

    #[test]
    fn a_new_key_gets_its_first_place_and_rivals_then_both_stay() {
        let [old, new] = keys([0x5555_0000_1234, 0x7f00_0000_1234]);
        let has = |key: Key| key.find(|code_id| code_id == CodeId::PERMANENT).is_some();
        old.insert(CodeId::PERMANENT, 1);
        new.insert(CodeId::PERMANENT, 2);
        assert_eq!(new.first(), (CodeId::PERMANENT, 2));
        old.insert(CodeId::PERMANENT, 1);
        for key in [new, old, new] {
            assert!(has(key) && key.first().0 == CodeId::PERMANENT);
        }
    }

    #[test]
    fn every_byte_and_its_place_count_in_a_hash() {
        for length in 8..80 {
            let with_one_at = |place| {
                let bytes: Vec<u8> = (0..length).map(|index| u8::from(index == place)).collect();
                let start = bytes.as_ptr().expose_provenance() as u64;
                // SAFETY: they are the vector's.
                unsafe { hash(0, start..start + length) }
            };
            let hashes: std::collections::BTreeSet<_> = (0..=length).map(with_one_at).collect();
            assert_eq!(hashes.len() as u64, length + 1);
        }
    }
}
