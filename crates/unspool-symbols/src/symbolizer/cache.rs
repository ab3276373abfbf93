//! A bounded cache of tables. What a full one drops is read again if it is still in use.

use std::cmp::Reverse;
use std::hash::Hash;

use foldhash::HashMap;

/// The tables of one kind that are kept.
const MAX_TABLES: usize = 4096;
/// The memory that they take, not counting the largest few. A browser's DWARF is over any such limit
/// by itself, and reading it again for each address would take for ever.
const MAX_TABLE_BYTES: usize = 256 << 20;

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

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.tables.values().map(|kept| &kept.table)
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
}
