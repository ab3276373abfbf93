//! The kernel's symbols, in the form of `/proc/kallsyms`.

#[cfg(feature = "perf")]
pub mod search;
#[cfg(test)]
mod tests;

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use unspool::Bytes;
use unspool::internal::Check;
use unspool_elf::internal::hex_field;
use unspool_elf::{Search, Symbol};

use crate::text;

/// How many evenly spaced lines must be in order for the file to be taken as the kernel wrote it.
const PROBES: usize = 64;
/// A file this small is parsed whole, which costs less than a millisecond.
const SMALL: usize = 128 << 10;
/// A search in place first finds the block of this many bytes that holds the address.
const BLOCK: usize = 512;
/// A search in place reads this many lines, at most, to find the next symbol.
const MAX_SKIPPED: usize = 64;
/// The size of the file. A kernel with all its modules has about 20 MiB.
const MAX_TEXT: u64 = 64 << 20;
/// How far the last symbol of the kernel or of a module reaches, as in perf's `symbols__fixup_end`.
const PAGE: u64 = 4096;

/// The kernel's symbols.
///
/// The kernel lists its own in the order of their addresses, so they are searched in the text, and
/// nothing is parsed ahead. Those of modules follow in no order, and are indexed on first use.
pub struct Kallsyms {
    text: Bytes,
    /// The length of the part that is in order.
    ordered: usize,
    /// For each block of that part, the address of its first line, or 0 until a search has read it.
    blocks: Box<[AtomicU64]>,
    /// The address and position of each line after that part.
    rest: OnceLock<Vec<(u64, usize)>>,
    /// What to add to an address in the text to get the one in the recorded boot.
    slide: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelSymbol<'a> {
    pub symbol: Symbol<'a>,
    /// For a symbol of a module, the module's name in brackets, such as `[ext4]`.
    pub module: Option<&'a [u8]>,
}

#[derive(Clone, Copy)]
struct Line<'a> {
    address: u64,
    kind: u8,
    name: &'a [u8],
    module: Option<&'a [u8]>,
}

impl<'a> Line<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let (address, rest) = hex_field(line)?;
        let [kind, b' ' | b'\t', name @ ..] = rest else {
            return None;
        };
        let bracket = name
            .ends_with(b"]")
            .then(|| memchr::memrchr(b'[', name))
            .flatten();
        let (name, module) = match bracket.map(|at| name.split_at(at)) {
            Some((name @ [.., b' ' | b'\t'], module)) => (name, Some(module)),
            _ => (name, None),
        };
        Some(Self {
            address,
            kind: kind.to_ascii_lowercase(),
            name: name.trim_ascii(),
            module,
        })
    }

    /// ARM's mapping symbols begin with `$`, and a hidden address reads as zero.
    fn is_symbol(&self) -> bool {
        self.address != 0 && self.kind != b'a' && !self.name.starts_with(b"$")
    }

    fn is_code(&self) -> bool {
        matches!(self.kind, b't' | b'w')
    }
}

impl Kallsyms {
    /// Reads `/proc/kallsyms`, or a copy of it. With a `search`, a copy may be mapped.
    pub fn open(path: &Path, search: Option<&Search>) -> io::Result<Self> {
        text::load(path, MAX_TEXT, search).map(Self::parse)
    }

    /// Takes the contents of such a file. Lines of any other form are skipped.
    pub fn parse(text: impl Into<Bytes>) -> Self {
        let mut symbols = Self {
            text: text::with_line_feeds(text.into()),
            ordered: 0,
            blocks: Box::default(),
            rest: OnceLock::new(),
            slide: 0,
        };
        if symbols.text.len() > SMALL {
            let ordered = symbols.partition(0..symbols.text.len(), |line| line.module.is_none());
            let probes = (0..PROBES).map(|probe| {
                let line = symbols.line_at(ordered / PROBES * probe);
                line.filter(|line| line.module.is_none())
                    .map(|line| line.address)
            });
            if probes
                .collect::<Option<Vec<_>>>()
                .is_some_and(|addresses| addresses.is_sorted())
            {
                symbols.ordered = ordered;
                symbols.blocks = (0..ordered.div_ceil(BLOCK))
                    .map(|_| AtomicU64::new(0))
                    .collect();
            }
        }
        symbols
    }

    /// Undoes KASLR: moves the kernel's symbols so that `symbol` lies at `address`. If that moves
    /// them, they come from another boot, and the modules' symbols are no longer used.
    ///
    /// Returns false, and changes nothing, if there is no such symbol or its address is hidden.
    #[must_use]
    #[cfg(any(feature = "perf", test))]
    pub fn relocate(&mut self, symbol: &str, address: u64) -> bool {
        /// How many mentions of the symbol are read. Its own line is among the first.
        const MAX_MENTIONS: usize = 4096;
        let mut lines = memchr::memmem::find_iter(&self.text, symbol)
            .take(MAX_MENTIONS)
            .filter_map(|at| self.line_at(at));
        let found = lines.find(|line| line.name == symbol.as_bytes() && line.module.is_none());
        let Some(line) = found.filter(|line| line.address != 0) else {
            return false;
        };
        self.slide = address.wrapping_sub(line.address);
        true
    }

    pub(crate) fn is_moved(&self) -> bool {
        self.slide != 0
    }

    /// The function at a runtime address. Of several names for it the last counts, as in perf.
    pub fn lookup(&self, address: u64) -> Option<KernelSymbol<'_>> {
        let address = address.wrapping_sub(self.slide);
        let (mut line, mut next) = self.around_in_order(address);
        if line.is_none() || next.is_none() {
            let rest = self.rest();
            let after = rest.partition_point(|&(start, _)| start <= address);
            let read = |index: usize| self.line_at(rest.get(index)?.1);
            line = line
                .into_iter()
                .chain(read(after.wrapping_sub(1)))
                .max_by_key(|line| line.address);
            next = next
                .into_iter()
                .chain(read(after))
                .min_by_key(|line| line.address);
        }
        let line =
            line.filter(|line| line.is_code() && !(self.is_moved() && line.module.is_some()))?;
        if self.text.has_changed(Check::Memory) {
            return None;
        }
        let is_last = next.is_none_or(|next| next.module != line.module);
        let offset = address.checked_sub(line.address)?;
        (!is_last || offset < 2 * PAGE - line.address % PAGE).then_some(KernelSymbol {
            symbol: Symbol::new(line.name, offset),
            module: line.module,
        })
    }

    /// The runtime address and name of each function, in the file's order.
    pub fn functions(&self) -> impl Iterator<Item = (u64, &[u8])> {
        text::lines(&self.text)
            .filter_map(|(_, line)| Line::parse(line))
            .filter(|line| {
                line.is_symbol() && line.is_code() && !(self.is_moved() && line.module.is_some())
            })
            .map(|line| (line.address.wrapping_add(self.slide), line.name))
    }

    /// In the ordered part, the last symbol at or below an address and the first above it.
    fn around_in_order(&self, address: u64) -> (Option<Line<'_>>, Option<Line<'_>>) {
        let (before, after) = self.text[..self.ordered]
            .split_at(self.partition(self.block_of(address), |line| line.address <= address));
        let mut end = before.len();
        let before = memchr::memrchr_iter(b'\n', before)
            .map(|at| at + 1)
            .chain([0])
            .map(|start| &before[start..std::mem::replace(&mut end, start)])
            .take(MAX_SKIPPED)
            .filter_map(Line::parse)
            .find(Line::is_symbol);
        let after = text::lines(after)
            .map(|(_, line)| line)
            .take(MAX_SKIPPED)
            .filter_map(Line::parse)
            .find(Line::is_symbol);
        (before, after)
    }

    /// Whole lines, such that none before them is above an address and all after them are.
    fn block_of(&self, address: u64) -> Range<usize> {
        let (mut low, mut high) = (0, self.blocks.len());
        while high - low > 1 {
            let middle = low + (high - low) / 2;
            let mut first = self.blocks[middle].load(Relaxed);
            if first == 0 {
                first = self
                    .line_at(middle * BLOCK)
                    .map_or(u64::MAX, |line| line.address);
                self.blocks[middle].store(first, Relaxed);
            }
            *if first <= address {
                &mut low
            } else {
                &mut high
            } = middle;
        }
        let end = if high == self.blocks.len() {
            self.ordered
        } else {
            self.line_start(high * BLOCK)
        };
        self.line_start(low * BLOCK)..end
    }

    fn rest(&self) -> &[(u64, usize)] {
        self.rest.get_or_init(|| {
            let entry = |(at, line)| {
                Some((
                    Line::parse(line).filter(Line::is_symbol)?.address,
                    self.ordered + at,
                ))
            };
            let mut entries: Vec<_> = text::lines(&self.text[self.ordered..])
                .filter_map(entry)
                .collect();
            entries.sort();
            entries
        })
    }

    /// Among some lines, the position of the first that fails a test, by bisection.
    fn partition(&self, lines: Range<usize>, test: impl Fn(&Line<'_>) -> bool) -> usize {
        let (mut low, mut high) = (lines.start, lines.end);
        while low < high {
            let start = self.line_start(low + (high - low) / 2).max(low);
            let mut lines = text::lines(&self.text[start..high]).take(MAX_SKIPPED);
            match lines
                .find_map(|(at, line)| Some((start + at + line.len() + 1, Line::parse(line)?)))
            {
                Some((next, line)) if test(&line) => low = next.min(high),
                _ => high = start,
            }
        }
        low
    }

    fn line_start(&self, position: usize) -> usize {
        memchr::memrchr(b'\n', &self.text[..position]).map_or(0, |at| at + 1)
    }

    /// The line that holds `position`, or the next that can be read if one is near.
    fn line_at(&self, position: usize) -> Option<Line<'_>> {
        let mut lines = text::lines(&self.text[self.line_start(position)..]).take(MAX_SKIPPED);
        lines.find_map(|(_, line)| Line::parse(line))
    }
}
