//! Values by range of addresses, where the latest range wins.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

/// A clone shares its entries until either side changes them.
#[derive(Debug)]
pub struct Ranges<T> {
    tree: Arc<BTreeMap<u64, Entry<T>>>,
    /// The same by rising start, which is faster to search. A change drops it.
    flat: Option<Arc<Flat<T>>>,
    uses_since_change: usize,
}

/// The end of a range, and its value.
type Entry<T> = (u64, Arc<T>);
type Flat<T> = [(u64, Entry<T>)];

impl<T> Ranges<T> {
    pub fn len(&self) -> usize {
        self.tree.len()
    }

    #[inline]
    pub fn get(&self, address: u64) -> Option<(Range<u64>, &T)> {
        let (&start, (end, value)) = match &self.flat {
            Some(flat) => {
                let below = &flat[..flat.partition_point(|(start, _)| *start <= address)];
                below.last().map(|(start, entry)| (start, entry))?
            }
            None => self.tree.range(..=address).next_back()?,
        };
        (address < *end).then_some((start..*end, value))
    }

    /// Announces some lookups. The flat copy waits until they would have paid for it, so that a
    /// process that keeps mapping does not keep copying.
    #[inline]
    pub fn note_use(&mut self) {
        if self.flat.is_none() {
            self.uses_since_change += 1;
            if self.uses_since_change > self.len() / 4 {
                self.flat = Some(
                    self.tree
                        .iter()
                        .map(|(&start, entry)| (start, entry.clone()))
                        .collect(),
                );
            }
        }
    }

    fn edit(&mut self) -> &mut BTreeMap<u64, Entry<T>> {
        (self.flat, self.uses_since_change) = (None, 0);
        Arc::make_mut(&mut self.tree)
    }

    /// The entries that overlap a range, from the highest down.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &T)> {
        let below = self
            .tree
            .range(..range.end)
            .rev()
            .map(|(&start, (end, value))| (start..*end, &**value));
        below.take_while(move |(entry, _)| !range.is_empty() && entry.end > range.start)
    }

    pub fn insert(&mut self, range: Range<u64>, value: T) {
        if !range.is_empty() {
            self.remove(range.clone());
            self.edit()
                .insert(range.start, (range.end, Arc::new(value)));
        }
    }

    /// What survives of an entry on either side keeps its value.
    pub fn remove(&mut self, range: Range<u64>) {
        let starts: Vec<u64> = self
            .within(range.clone())
            .map(|(entry, _)| entry.start)
            .collect();
        for start in starts {
            let entries = self.edit();
            let Some((end, value)) = entries.remove(&start) else {
                continue;
            };
            if range.end < end {
                entries.insert(range.end, (end, value.clone()));
            }
            if start < range.start {
                entries.insert(start, (range.start, value));
            }
        }
    }
}

impl<T> Clone for Ranges<T> {
    fn clone(&self) -> Self {
        Self {
            tree: self.tree.clone(),
            flat: self.flat.clone(),
            uses_since_change: 0,
        }
    }
}

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self {
            tree: Arc::default(),
            flat: None,
            uses_since_change: 0,
        }
    }
}
