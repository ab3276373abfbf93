//! `perf-PID.map`, in which a JIT compiler names its code.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::Path;

use unspool::Bytes;
use unspool_elf::Symbol;
use unspool_elf::internal::PerfMapEntry;

use crate::text;

/// The size of the file. A JVM that has run for weeks writes some hundreds of MiB.
const MAX_TEXT: u64 = 512 << 20;
/// The starts and ends of code that are kept. The largest code caches hold some 100,000 functions.
const MAX_BOUNDS: usize = 4 << 20;

/// The names in a `perf-PID.map`: lines of `START SIZE name`, the numbers in hexadecimal.
///
/// The file has no times. Where a compiler has reused an address, the last line for it counts.
pub struct JitMap {
    text: Bytes,
    /// From each address up to the next, the position of the line that names it.
    lines: BTreeMap<u64, Option<usize>>,
}

impl JitMap {
    /// Reads a map file into memory.
    ///
    /// # Errors
    ///
    /// If it cannot be read, is not a regular file, is UTF-16 or is over the size limit.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        text::load(path.as_ref(), MAX_TEXT, None).map(Self::parse)
    }

    /// Takes the contents of a map file. Lines of any other form are skipped.
    pub fn parse(text: impl Into<Bytes>) -> Self {
        Self::index(text::with_line_feeds(text.into()), MAX_BOUNDS)
    }

    fn index(text: Bytes, max_bounds: usize) -> Self {
        let mut lines = BTreeMap::new();
        for (at, line) in text::lines(&text) {
            let Some(Range { start, end }) = PerfMapEntry::parse(line).map(|it| it.range()) else {
                continue;
            };
            let after = line_at(&lines, end);
            while let Some((&covered, _)) = lines.range(start..end).next() {
                lines.remove(&covered);
            }
            lines.extend([(start, Some(at)), (end, after)]);
            // Leaving out later lines would give old names to reused addresses. This gives none.
            while lines.len() > max_bounds {
                lines.pop_first();
            }
        }
        Self { text, lines }
    }

    /// The code at a runtime address.
    pub fn lookup(&self, address: u64) -> Option<Symbol<'_>> {
        let line = text::first_line(&self.text[line_at(&self.lines, address)?..]);
        let entry = PerfMapEntry::parse(line)?;
        Some(Symbol::new(entry.name(), address - entry.range().start))
    }

    /// About the memory that it takes. The nodes of the tree are often half empty.
    pub(crate) fn bytes(&self) -> usize {
        self.text.len() + 48 * self.lines.len()
    }

    /// Whether no line named any code.
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }
}

fn line_at(lines: &BTreeMap<u64, Option<usize>>, address: u64) -> Option<usize> {
    *lines.range(..=address).next_back()?.1
}

#[cfg(test)]
mod tests;
