//! An index of address ranges that may nest or overlap.

use std::cmp::Reverse;

use gimli::Range;

/// The ranges in one index. Many DIEs can refer to one long range list, so the size of a file is no bound.
const MAX_RANGES: usize = 1 << 22;

/// The functions or sequences of lines at one address, among which one is chosen.
pub(super) const MAX_RIVALS: usize = 1024;

/// Ranges by rising start, each with a value.
pub(super) struct Ranges<T> {
    starts: Box<[u64]>,
    entries: Box<[Entry<T>]>,
}

struct Entry<T> {
    end: u64,
    /// How many entries are left to search for an address at or past `end`. Those in between end no later.
    skip_to: u32,
    value: T,
}

impl<T: Copy + Ord> Ranges<T> {
    /// Without `has_code_at_zero`, a range that starts there is dropped. GNU ld gives that address to the functions that
    /// it discards, and in a position-independent binary a long one would cover real code.
    pub fn new(ranges: impl Iterator<Item = (Range, T)>, has_code_at_zero: bool) -> Self {
        let is_live =
            |range: &Range| range.begin < range.end && (range.begin != 0 || has_code_at_zero);
        let mut sorted: Vec<_> = ranges
            .take(MAX_RANGES)
            .filter(|it| is_live(&it.0))
            .collect();
        sorted.sort_unstable_by_key(|&(range, value)| (range.begin, Reverse((range.end, value))));
        let mut entries = Vec::<Entry<T>>::with_capacity(sorted.len());
        for &(Range { end, .. }, value) in &sorted {
            let mut skip_to = entries.len() as u32;
            while let Some(earlier) = entries[..skip_to as usize]
                .last()
                .filter(|it| it.end <= end)
            {
                skip_to = earlier.skip_to;
            }
            entries.push(Entry {
                end,
                skip_to,
                value,
            });
        }
        Self {
            starts: sorted.iter().map(|it| it.0.begin).collect(),
            entries: entries.into(),
        }
    }

    /// Each range that holds an address, with its value, innermost first. Equal ranges come by rising value.
    pub fn holding(&self, address: u64) -> impl Iterator<Item = (Range, T)> {
        let mut count = self.starts.partition_point(|&start| start <= address);
        std::iter::from_fn(move || {
            loop {
                let entry = self.entries[..count].last()?;
                if address < entry.end {
                    count -= 1;
                    let (begin, end) = (self.starts[count], entry.end);
                    return Some((Range { begin, end }, entry.value));
                }
                count = entry.skip_to as usize;
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::text::testing::seeded())]

        #[test]
        fn a_search_finds_what_a_scan_does(pairs in prop::collection::vec((0..40u64, 0..40u64), 0..60)) {
            let ranges = || pairs.iter().map(|&(begin, end)| Range { begin, end }).zip(0..);
            let index = Ranges::new(ranges(), false);
            for address in 0..41 {
                let mut expected: Vec<_> = ranges().filter(|(it, _)| it.begin != 0 && (it.begin..it.end).contains(&address)).collect();
                expected.sort_by_key(|&(it, value)| (Reverse(it.begin), it.end, value));
                prop_assert!(index.holding(address).eq(expected));
            }
        }
    }
}
