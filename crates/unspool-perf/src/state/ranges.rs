//! Values by range of addresses, where the latest range wins.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

/// A clone shares its entries until either side changes them.
#[derive(Debug)]
pub struct Ranges<T>(Arc<BTreeMap<u64, (u64, Arc<T>)>>);

impl<T> Ranges<T> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn get(&self, address: u64) -> Option<(Range<u64>, &T)> {
        let (&start, (end, value)) = self.0.range(..=address).next_back()?;
        (address < *end).then_some((start..*end, value))
    }

    /// The entries that overlap a range, from the highest down.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &T)> {
        let below = self
            .0
            .range(..range.end)
            .rev()
            .map(|(&start, (end, value))| (start..*end, &**value));
        below.take_while(move |(entry, _)| !range.is_empty() && entry.end > range.start)
    }

    pub fn insert(&mut self, range: Range<u64>, value: T) {
        if !range.is_empty() {
            self.remove(range.clone());
            Arc::make_mut(&mut self.0).insert(range.start, (range.end, Arc::new(value)));
        }
    }

    /// What survives of an entry on either side keeps its value.
    pub fn remove(&mut self, range: Range<u64>) {
        let starts: Vec<u64> = self
            .within(range.clone())
            .map(|(entry, _)| entry.start)
            .collect();
        for start in starts {
            let entries = Arc::make_mut(&mut self.0);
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
        Self(self.0.clone())
    }
}

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}
