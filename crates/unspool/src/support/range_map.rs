//! Values by range of addresses, where a new range trims or splits those that it covers, as `mmap` does.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use core::ops::Range;

/// A value in a [`RangeMap`].
pub trait Trim: Clone {
    /// Tells it that only this part of its range is left.
    fn trim(&mut self, _left: Range<u64>) {}
}

impl<T: ?Sized> Trim for Arc<T> {}

/// Ranges that are not empty and do not overlap. A clone shares them until either side changes.
#[derive(Clone, Debug)]
pub struct RangeMap<T>(Arc<BTreeMap<u64, (u64, T)>>);

impl<T: Trim> RangeMap<T> {
    /// The entry that holds an address.
    #[inline]
    pub fn get(&self, address: u64) -> Option<(Range<u64>, &T)> {
        let (&start, (end, value)) = self.0.range(..=address).next_back()?;
        (address < *end).then_some((start..*end, value))
    }

    /// Every entry, by rising address.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Range<u64>, &T)> {
        self.0
            .iter()
            .map(|(&start, (end, value))| (start..*end, value))
    }

    /// The entries that overlap a range, from the highest down.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, &T)> {
        let below = self.0.range(..range.end).rev();
        below
            .map(|(&start, (end, value))| (start..*end, value))
            .take_while(move |(entry, _)| !range.is_empty() && entry.end > range.start)
    }

    /// Replaces whatever lies in `range`.
    pub fn insert(&mut self, range: Range<u64>, value: T) {
        if !range.is_empty() {
            self.remove(range.clone());
            Arc::make_mut(&mut self.0).insert(range.start, (range.end, value));
        }
    }

    /// Empties `range`, and says whether anything lay there.
    pub fn remove(&mut self, range: Range<u64>) -> bool {
        let highest = |map: &Self| Some(map.within(range.clone()).next()?.0.start);
        let is_changed = highest(self).is_some();
        while let Some(start) = highest(self) {
            let entries = Arc::make_mut(&mut self.0);
            let Some((end, value)) = entries.remove(&start) else {
                break;
            };
            for left in [start..range.start, range.end..end] {
                if !left.is_empty() {
                    let mut part = value.clone();
                    part.trim(left.clone());
                    entries.insert(left.start, (left.end, part));
                }
            }
        }
        is_changed
    }
}

impl<T> Default for RangeMap<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}
