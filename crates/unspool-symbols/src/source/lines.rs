//! A unit's line table (DWARF 5, 6.2), without the columns.

use std::cell::OnceCell;
use std::sync::Arc;

use gimli::Range;

use super::ranges::{MAX_RIVALS, Ranges};
use super::units::UnitRef;
use crate::names::Strings;

const STRIDE: usize = 16;
/// The padding between two functions of a section.
const MAX_PADDING: u64 = 64;

/// A file's index in the line table, and a line or zero.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Location {
    pub file: Option<u32>,
    pub line: u32,
}

#[derive(Clone, Copy)]
struct Row {
    /// From the start of its sequence.
    offset: u32,
    file: u32,
    line: u32,
}

pub(super) struct Lines {
    /// The first row of each sequence, and the one after its last.
    sequences: Ranges<(u32, u32)>,
    rows: Vec<Row>,
    /// The offset of every [`STRIDE`]th row. Searching these first saves most of a search's cache misses.
    samples: Vec<u32>,
    paths: Vec<OnceCell<Option<Arc<str>>>>,
    discarded_end: u64,
}

impl Lines {
    /// Runs the unit's line program. The sequences before any damage are kept.
    pub fn new(unit: UnitRef<'_, '_>, has_code_at_zero: bool) -> Option<Self> {
        let mut program = unit.line_program.clone()?.rows();
        let (mut rows, mut sequences) = (Vec::<Row>::new(), Vec::new());
        let (mut start, mut first) = (None, 0);
        while let Ok(Some((_, row))) = program.next_row() {
            let (begin, address) = (*start.get_or_insert(row.address()), row.address());
            if row.end_sequence() {
                let end = u32::try_from(rows.len()).ok()?;
                sequences.push((
                    Range {
                        begin,
                        end: address,
                    },
                    (first as u32, end),
                ));
                (start, first) = (None, rows.len());
                continue;
            }
            let Ok(offset) = u32::try_from(address.wrapping_sub(begin)) else {
                break;
            };
            // Of several rows at one address, the last describes the instruction. A sequence's first is kept for `opening`.
            if matches!(rows[first..], [_, .., last] if last.offset == offset) {
                rows.pop();
            }
            let (file, line) = (
                narrow(row.file_index()),
                row.line().map_or(0, |it| it.get() as u32),
            );
            if rows[first..]
                .last()
                .is_none_or(|it| (it.file, it.line) != (file, line))
            {
                rows.push(Row { offset, file, line });
            }
        }
        rows.shrink_to_fit();
        Some(Self {
            discarded_end: if has_code_at_zero {
                0
            } else {
                end_of_run_from_zero(&mut sequences)
            },
            sequences: Ranges::new(sequences.into_iter(), has_code_at_zero),
            samples: rows.iter().step_by(STRIDE).map(|it| it.offset).collect(),
            rows,
            // Before DWARF 5 they count from one.
            paths: vec![OnceCell::new(); program.header().file_names().len() + 1],
        })
    }

    /// The location of an address, in the first real sequence that holds it.
    pub fn at(&self, address: u64, is_real: impl Fn(Range) -> bool) -> Option<Location> {
        let mut rivals = self.sequences.holding(address).take(MAX_RIVALS);
        let (range, (first, end)) = rivals.find(|it| is_real(it.0))?;
        let (first, end) = (first as usize, end as usize);
        let is_passed = |offset: u32| u64::from(offset) <= address - range.begin;
        let samples = &self.samples[first.div_ceil(STRIDE)..end.div_ceil(STRIDE)];
        let next = (first.div_ceil(STRIDE) + samples.partition_point(|&it| is_passed(it))) * STRIDE;
        let rows = &self.rows[next.saturating_sub(STRIDE).max(first)..next.min(end)];
        let &Row { file, line, .. } = rows.iter().rfind(|it| is_passed(it.offset))?;
        let file = Some(file);
        Some(Location { file, line })
    }

    /// The line on which the function at this address opens, or one in its body.
    pub fn opening(&self, entry: u64) -> Option<u32> {
        let (range, (first, _)) = self.sequences.holding(entry).next()?;
        if range.begin == entry {
            return Some(self.rows.get(first as usize)?.line);
        }
        Some(self.at(entry, |_| true)?.line)
    }

    /// Whether discarded code may seem to lie at an address. gold leaves each function of a discarded section at its
    /// offset in that section, where a position-independent binary has real code.
    pub fn may_be_discarded(&self, address: u64) -> bool {
        address < self.discarded_end
    }

    /// The whole path of one of the `unit`'s files.
    pub fn path(
        &self,
        unit: UnitRef<'_, '_>,
        index: u32,
        strings: &mut Strings,
    ) -> Option<Arc<str>> {
        let build = || {
            let header = unit.line_program.as_ref()?.header();
            let file = header
                .file(index.into())
                .filter(|_| index != 0 || header.version() >= 5)?;
            // Directory 0 is the unit's own.
            let directory = file
                .directory(header)
                .filter(|_| file.directory_index() != 0);
            let mut path = unit.comp_dir.map_or(Vec::new(), |it| it.to_vec());
            for part in directory.into_iter().chain([file.path_name()]) {
                append(&mut path, &unit.attr_string(part).ok()?);
            }
            Some(strings.path(super::cut(&path)))
        };
        self.paths.get(index as usize)?.get_or_init(build).clone()
    }
}

/// How far the sequences reach that follow one another from address zero. clang starts a new one each time that it
/// returns to a section.
fn end_of_run_from_zero<T>(sequences: &mut [(Range, T)]) -> u64 {
    sequences.sort_unstable_by_key(|it| it.0.begin);
    let mut end = 0u64;
    for (range, _) in sequences {
        if range.begin <= end.saturating_add(MAX_PADDING) {
            end = end.max(range.end);
        }
    }
    end
}

/// The addresses of each sequence in a unit's line table.
pub(super) fn sequences<'a>(unit: UnitRef<'_, 'a>) -> impl Iterator<Item = Range> + use<'a> {
    let all = (unit.line_program.clone()).and_then(|program| program.sequences().ok());
    let all = all.into_iter().flat_map(|(_, sequences)| sequences);
    all.map(|it| Range {
        begin: it.start,
        end: it.end,
    })
}

/// A file's index. One that is too large stays out of range.
pub(super) fn narrow(index: u64) -> u32 {
    index.try_into().unwrap_or(u32::MAX)
}

/// Joins paths as the compiler's system would, which need not be this one.
fn append(path: &mut Vec<u8>, part: &[u8]) {
    let root = |path: &[u8]| match *path {
        [separator @ (b'/' | b'\\'), ..] | [_, b':', separator @ (b'/' | b'\\'), ..] => {
            Some(separator)
        }
        _ => None,
    };
    let separator = root(path).unwrap_or(b'/');
    if root(part).is_some() {
        path.clear();
    } else if path.last().is_some_and(|&last| last != separator) {
        path.push(separator);
    }
    path.extend(part);
}

#[cfg(test)]
mod tests {
    #[test]
    fn paths_are_joined_in_the_style_of_their_root() {
        for [folder, part, expected] in [
            ["/src", "a.c", "/src/a.c"],
            ["/src/", "../a.c", "/src/../a.c"],
            ["/src", "/usr/a.h", "/usr/a.h"],
            ["", "a.c", "a.c"],
            [r"C:\src", "a.c", r"C:\src\a.c"],
            ["/src", "D:/a.c", "D:/a.c"],
        ] {
            let mut path = folder.as_bytes().to_vec();
            super::append(&mut path, part.as_bytes());
            assert_eq!(path, expected.as_bytes());
        }
    }
}
