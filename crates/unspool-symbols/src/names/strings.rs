//! A bounded cache of shared text and of answers. What a full one drops is made again if it is still in use.

use std::borrow::Borrow;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::Names;
use crate::demangle;

/// The bytes of text and answers that are kept, each counting as [`OVERHEAD`] more than its size.
const MAX_BYTES: usize = 32 << 20;
const OVERHEAD: usize = 64;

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
