//! The bounded caches. A full one is emptied, and fills again with what is still in use.

use std::hash::Hash;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::demangle;

/// The tables of one kind that are kept.
const MAX_TABLES: usize = 4096;
/// The bytes of text that are kept, each string counting as [`OVERHEAD`] more than its length.
const MAX_BYTES: usize = 8 << 20;
const OVERHEAD: usize = 64;

pub(super) struct Tables<K, T>(HashMap<K, T>);

impl<K, T> Default for Tables<K, T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Hash + Eq, T> Tables<K, T> {
    pub fn get(&mut self, key: K, load: impl FnOnce() -> T) -> &mut T {
        if self.0.len() >= MAX_TABLES && !self.0.contains_key(&key) {
            self.0.clear();
        }
        self.0.entry(key).or_insert_with(load)
    }

    pub fn forget(&mut self, key: &K) {
        self.0.remove(key);
    }
}

/// Names and paths as shared text, so that handing one out again costs no allocation.
pub(super) struct Strings {
    demangles: bool,
    /// By the name as it is stored.
    demangled: HashMap<Box<[u8]>, Arc<str>>,
    plain: HashSet<Arc<str>>,
    bytes: usize,
}

impl Strings {
    pub fn new(demangles: bool) -> Self {
        Self {
            demangles,
            demangled: HashMap::default(),
            plain: HashSet::default(),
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
        // `from_utf8` is several times as fast.
        let text =
            str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Into::into);
        if let Some(kept) = self.plain.get(&*text) {
            return kept.clone();
        }
        let text = Arc::<str>::from(text);
        self.make_room(text.len());
        self.plain.insert(text.clone());
        text
    }

    fn make_room(&mut self, bytes: usize) {
        if self.bytes >= MAX_BYTES {
            self.demangled.clear();
            self.plain.clear();
            self.bytes = 0;
        }
        self.bytes += OVERHEAD + bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_past_the_limit_are_dropped_and_read_again() {
        let mut tables = Tables::default();
        (0..4096).for_each(|key| assert_eq!(*tables.get(key, || "first"), "first"));
        assert_eq!(*tables.get(0, || "second"), "first");
        tables.get(4096, || "another");
        assert_eq!(*tables.get(0, || "second"), "second");
    }

    #[test]
    fn text_is_shared_until_the_limit_and_then_made_again() {
        let mut strings = Strings::new(true);
        let first = strings.name(b"_ZN1a1bEv");
        assert!(Arc::ptr_eq(&first, &strings.name(b"_ZN1a1bEv")));
        for letter in b'a'..=b'i' {
            strings.path(&vec![letter; 1 << 20]);
        }
        let again = strings.name(b"_ZN1a1bEv");
        assert_eq!(&*again, "a::b");
        assert!(!Arc::ptr_eq(&first, &again));
    }
}
