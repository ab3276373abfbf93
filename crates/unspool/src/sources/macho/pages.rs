//! Finds an address's entry in `__unwind_info`, whose layout is in Apple's `compact_unwind_encoding.h`.
//!
//! An index names the pages, and each page lists where its entries begin. Addresses are offsets
//! from the Mach-O header.

use core::ops::Range;

use crate::arch::bits::word;

/// The encoding of one function, or of several neighbours that have the same.
pub(super) struct Entry {
    pub range: Range<u32>,
    pub encoding: u32,
}

/// What there is at an offset.
pub(super) enum Search {
    Found(Entry),
    /// It lies before the first entry or after the last.
    Outside,
}

/// `None` if the section is damaged.
pub(super) fn search(section: &[u8], offset: u32) -> Option<Search> {
    const VERSION: u32 = 1;
    let field = |index: usize| word(section.get(4 * index..)?);
    (field(0)? == VERSION).then_some(())?;
    let common = array::<4>(section, field(1)?, field(2)?)?;
    let index = array::<12>(section, field(5)?, field(6)?)?;

    // The last of the index is no page. It marks the end.
    let start = |page: &[u8; 12]| word(page).unwrap_or(0);
    let (before, after) = index.split_at(index.partition_point(|page| start(page) <= offset));
    let (Some(page), Some(next)) = (before.last(), after.first()) else {
        return Some(Search::Outside);
    };
    let bytes = section.get(word(&page[4..])? as usize..)?;
    search_page(bytes, start(page)..start(next), common, offset).map(Search::Found)
}

fn search_page(page: &[u8], range: Range<u32>, common: &[[u8; 4]], offset: u32) -> Option<Entry> {
    const REGULAR: u32 = 2;
    const COMPRESSED: u32 = 3;
    // A list's offset in the page and its length are the halves of a word.
    let list = |at: usize| word(page.get(at..)?).map(|bits| (bits & 0xffff, bits >> 16));
    let (entries, count) = list(4)?;
    let (range, encoding) = match word(page)? {
        REGULAR => {
            let start = |entry: &[u8; 8]| word(entry).unwrap_or(0);
            let (entry, range) = covering(array(page, entries, count)?, start, range.end, offset)?;
            (range, word(&entry[4..])?)
        }
        // An entry is 24 bits of offset and a byte that picks a common encoding or one of the page's.
        COMPRESSED => {
            let start = |entry: &[u8; 4]| {
                let distance = u32::from_le_bytes(*entry) & 0xff_ffff;
                range.start.saturating_add(distance)
            };
            let (entry, range) = covering(array(page, entries, count)?, start, range.end, offset)?;
            let (own, count) = list(8)?;
            let mut encodings = common.iter().chain(array(page, own, count)?);
            (range, u32::from_le_bytes(*encodings.nth(entry[3].into())?))
        }
        _ => return None,
    };
    range.contains(&offset).then_some(Entry { range, encoding })
}

/// The last entry to begin at or before `offset`, and its range.
fn covering<T>(
    entries: &[T],
    start: impl Fn(&T) -> u32,
    end: u32,
    offset: u32,
) -> Option<(&T, Range<u32>)> {
    let after = entries.partition_point(|entry| start(entry) <= offset);
    let entry = entries[..after].last()?;
    Some((entry, start(entry)..entries.get(after).map_or(end, start)))
}

fn array<const SIZE: usize>(bytes: &[u8], offset: u32, count: u32) -> Option<&[[u8; SIZE]]> {
    let (items, _) = bytes.get(offset as usize..)?.as_chunks();
    items.get(..count as usize)
}
