//! `perf-PID.map`, in which a JIT compiler names its code.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use unspool::Bytes;

use crate::{Symbol, text};

/// The size of the file. A JVM that has run for weeks writes some hundreds of MiB.
const MAX_TEXT: u64 = 512 << 20;
/// The starts and ends of code that are kept. The largest code caches hold some 100,000 functions.
const MAX_BOUNDS: usize = 4 << 20;

/// The names in a `perf-PID.map`: lines of `START SIZE name`, the numbers in hexadecimal.
///
/// The file has no times. Where a compiler has reused an address, the last line for it counts.
///
/// ```
/// let map = unspool_symbols::JitMap::parse(b"7f00 40 LazyCompile:*fib app.js:3\n".to_vec());
/// assert_eq!(map.lookup(0x7f10).unwrap().name(), b"LazyCompile:*fib app.js:3");
/// ```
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
        text::load(path.as_ref(), MAX_TEXT, false).map(Self::parse)
    }

    /// Where a running process would have its map. In a container that is under another root, and
    /// named for the process's id there.
    pub fn path_of_process(pid: u32) -> Option<PathBuf> {
        unspool_elf::perf_map_of_process(pid)
    }

    /// Takes the contents of a map file. Lines of any other form are skipped.
    pub fn parse(text: impl Into<Bytes>) -> Self {
        Self::index(text::with_line_feeds(text.into()), MAX_BOUNDS)
    }

    fn index(text: Bytes, max_bounds: usize) -> Self {
        let mut lines = BTreeMap::new();
        for (at, line) in text::lines(&text) {
            let Some((start, size, _)) = fields(line) else {
                continue;
            };
            let end = start.saturating_add(size);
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
        let (start, _, name) = fields(text::first_line(
            &self.text[line_at(&self.lines, address)?..],
        ))?;
        Some(Symbol::new(name, address - start))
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

impl fmt::Debug for JitMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JitMap")
            .field("bytes", &self.text.len())
            .finish_non_exhaustive()
    }
}

fn line_at(lines: &BTreeMap<u64, Option<usize>>, address: u64) -> Option<usize> {
    *lines.range(..=address).next_back()?.1
}

fn fields(line: &[u8]) -> Option<(u64, u64, &[u8])> {
    let (start, rest) = text::hex_field(line)?;
    let (size, name) = text::hex_field(rest)?;
    Some((start, size, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_the_lowest_code_loses_its_names() {
        let map = JitMap::index(b"30 8 old\n20 8 b\n10 8 a\n30 8 new\n".to_vec().into(), 4);
        let names =
            [0x10, 0x20, 0x30].map(|address| map.lookup(address).map(|symbol| symbol.name()));
        assert_eq!(names, [None, Some(&b"b"[..]), Some(b"new")]);
    }
}
