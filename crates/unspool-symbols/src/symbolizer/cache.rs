//! The bounded caches. What a full one drops is made again if it is still in use.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::Names;
use crate::demangle;

/// The tables of one kind that are kept.
const MAX_TABLES: usize = 4096;
/// The memory that they take, not counting the largest few. A browser's DWARF is over any such limit
/// by itself, and reading it again for each address would take for ever.
const MAX_TABLE_BYTES: usize = 256 << 20;
/// The bytes of text and answers that are kept, each counting as [`OVERHEAD`] more than its size.
const MAX_BYTES: usize = 32 << 20;
const OVERHEAD: usize = 64;

/// Tables, of which the `LARGE` largest are outside the limit on their size.
pub(super) struct Tables<K, T, const LARGE: usize> {
    tables: HashMap<K, Kept<T>>,
    bytes: usize,
    uses: u64,
}

struct Kept<T> {
    table: T,
    bytes: usize,
    last_use: u64,
}

impl<K, T, const LARGE: usize> Default for Tables<K, T, LARGE> {
    fn default() -> Self {
        Self {
            tables: HashMap::default(),
            bytes: 0,
            uses: 0,
        }
    }
}

impl<K: Hash + Eq + Copy, T, const LARGE: usize> Tables<K, T, LARGE> {
    /// `load` gives a table, and about the memory that it takes or will come to take.
    pub fn get(&mut self, key: K, load: impl FnOnce() -> (T, usize)) -> &mut T {
        let is_full = self.tables.len() >= MAX_TABLES || self.bytes > MAX_TABLE_BYTES;
        if is_full && !self.tables.contains_key(&key) {
            self.make_room();
        }
        let kept = self.tables.entry(key).or_insert_with(|| {
            let (table, bytes) = load();
            self.bytes = self.bytes.saturating_add(bytes);
            Kept {
                table,
                bytes,
                last_use: 0,
            }
        });
        self.uses += 1;
        kept.last_use = self.uses;
        &mut kept.table
    }

    pub fn forget(&mut self, key: &K) {
        let bytes = self.tables.remove(key).map_or(0, |kept| kept.bytes);
        self.bytes = self.bytes.saturating_sub(bytes);
    }

    /// Keeps the tables that were used last, for as long as they fit.
    fn make_room(&mut self) {
        let mut by_use: Vec<_> = self
            .tables
            .iter()
            .map(|(&key, kept)| (kept.last_use, kept.bytes, key))
            .collect();
        by_use.sort_unstable_by_key(|&(last_use, ..)| Reverse(last_use));
        let (mut largest, mut counted) = ([0; LARGE], 0usize);
        for (index, (_, mut bytes, key)) in by_use.into_iter().enumerate() {
            for large in &mut largest {
                (*large, bytes) = (bytes.max(*large), bytes.min(*large));
            }
            counted = counted.saturating_add(bytes);
            if counted > MAX_TABLE_BYTES || index >= MAX_TABLES / 4 * 3 {
                self.forget(&key);
            }
        }
    }
}

/// Names and paths as shared text, so that handing one out again costs no allocation.
pub(crate) struct Strings {
    demangles: bool,
    /// By the name as it is stored.
    demangled: HashMap<Box<[u8]>, Arc<str>>,
    plain: HashSet<Text>,
    /// They keep their text alive, so they are dropped with it.
    answers: Vec<Names>,
    /// Their indices, by a binary's id and a file offset. Small entries make the map quick to grow.
    places: HashMap<(u64, u64), usize>,
    bytes: usize,
}

/// Text that is found by its bytes, which spares validating them again.
#[derive(PartialEq, Eq)]
struct Text(Arc<str>);

impl Borrow<[u8]> for Text {
    fn borrow(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl Hash for Text {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_bytes().hash(state);
    }
}

impl Strings {
    pub fn new(demangles: bool) -> Self {
        Self {
            demangles,
            demangled: HashMap::default(),
            plain: HashSet::default(),
            answers: Vec::new(),
            places: HashMap::default(),
            bytes: 0,
        }
    }

    /// A function's name. Every mangling scheme begins with `_`, or in MSVC's case with `?`.
    pub fn name(&mut self, stored: &[u8]) -> Arc<str> {
        if !self.demangles || !matches!(stored, [b'_' | b'?', ..]) {
            return self.path(stored);
        }
        if let Some(name) = self.demangled.get(stored) {
            return name.clone();
        }
        let name = Arc::<str>::from(demangle(stored));
        self.make_room(stored.len() + name.len());
        self.demangled.insert(stored.into(), name.clone());
        name
    }

    /// Any text that is taken as it is.
    pub fn path(&mut self, bytes: &[u8]) -> Arc<str> {
        if let Some(kept) = self.plain.get(bytes) {
            return kept.0.clone();
        }
        let Ok(text) = str::from_utf8(bytes) else {
            return self.path(String::from_utf8_lossy(bytes).as_bytes());
        };
        let text = Arc::<str>::from(text);
        self.make_room(text.len());
        self.plain.insert(Text(text.clone()));
        text
    }

    #[inline]
    pub fn answer(&self, key: (u64, u64)) -> Option<Names> {
        Some(self.answers[*self.places.get(&key)?].clone())
    }

    pub fn keep_answer(&mut self, key: (u64, u64), names: Names) {
        self.make_room(size_of::<Names>() + size_of_val(names.inlined()));
        self.places.insert(key, self.answers.len());
        self.answers.push(names);
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.demangles);
    }

    fn make_room(&mut self, bytes: usize) {
        if self.bytes >= MAX_BYTES {
            self.clear();
        }
        self.bytes += OVERHEAD + bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the table of this key had to be loaded.
    fn loads(tables: &mut Tables<usize, (), 2>, key: usize, mebibytes: usize) -> bool {
        let mut is_loaded = false;
        tables.get(key, || {
            is_loaded = true;
            ((), mebibytes << 20)
        });
        is_loaded
    }

    #[test]
    fn past_the_count_the_idlest_tables_are_dropped_and_read_again() {
        let tables = &mut Tables::default();
        assert!((0..4096).all(|key| loads(tables, key, 0)) && !loads(tables, 0, 0));
        assert!(loads(tables, 4096, 0) && loads(tables, 1, 0) && !loads(tables, 0, 0));
    }

    #[test]
    fn past_the_size_the_idlest_go_but_the_largest_few_do_not_count() {
        let tables = &mut Tables::default();
        let sizes = [1000, 1000, 100, 100, 50];
        for is_first in [true, false] {
            assert!((0..5).all(|key| loads(tables, key, sizes[key]) == is_first));
        }
        assert!((5..20).all(|key| loads(tables, key, 100)));
        assert!(tables.bytes <= 500 << 20 && loads(tables, 0, 1000) && !loads(tables, 19, 100));
    }

    #[test]
    fn text_is_shared_until_the_limit_and_then_made_again() {
        let mut strings = Strings::new(true);
        let first = strings.name(b"_ZN1a1bEv");
        assert!(Arc::ptr_eq(&first, &strings.name(b"_ZN1a1bEv")));
        for letter in b'a'..=b'i' {
            strings.path(&vec![letter; MAX_BYTES / 8]);
        }
        let again = strings.name(b"_ZN1a1bEv");
        assert_eq!(&*again, "a::b");
        assert!(!Arc::ptr_eq(&first, &again));
    }
}
