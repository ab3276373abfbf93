//! Whether a file is laid out as the one that was mapped.
//!
//! A build id does not settle that. `patchelf` moves segments and keeps the id, and some builds
//! give every program the same one. But a loader maps each segment at the pages that hold it, so
//! the offset and size of a mapping of code say where the mapped file had its code.

use std::ops::Range;

use object::elf;

use crate::ElfFile;
use crate::files::elf::layout::Segment;

/// The page sizes of the architectures that can be unwound. A recording does not state its own.
const PAGE_SIZES: [u64; 3] = [4 << 10, 16 << 10, 64 << 10];

/// One mapping of a file.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    /// The runtime address of the first byte.
    pub address: u64,
    pub offsets: Range<u64>,
}

/// How well a file that may be the mapped one agrees with the mapping, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    /// The mapping is a piece of a segment, or several segments. `mprotect` makes such mappings,
    /// but so does a file with more or less code.
    Doubtful,
    /// It holds every segment, as when a program maps a library without the loader.
    Covered,
    /// It is what a loader makes of this file.
    Exact,
}

impl Placement {
    /// Whether `other`, a mapping of the same file, must be of the same ELF image: a piece of this
    /// one, or in the same place and grown by `mprotect`.
    pub fn is_same_image(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.offsets, &other.offsets);
        let overlaps = ours.start < theirs.end && theirs.start < ours.end;
        ours.start <= theirs.start && theirs.end <= ours.end
            || overlaps && self.bias() == other.bias()
    }

    fn bias(&self) -> u64 {
        self.address.wrapping_sub(self.offsets.start)
    }

    /// How well `file` fits, or why it cannot be the mapped file.
    pub fn fit(&self, file: &ElfFile) -> Result<Fit, String> {
        let layout = file.layout();
        let loads: Vec<_> = layout.segments_of(elf::PT_LOAD).collect();
        let is_of_pages = |page: u64| (self.offsets.start | self.offsets.end).is_multiple_of(page);
        // Records that tools make up, such as those of `perf inject --jit`, follow no loader.
        let Some(first) = loads.first().filter(|_| is_of_pages(PAGE_SIZES[0])) else {
            return Ok(Fit::Exact);
        };
        let is_moved = |code: &&Segment| code.executable && self.moves(code);
        if layout.kind == elf::ET_EXEC && loads.iter().any(is_moved) {
            return Err(self.misfit(file));
        }
        let pages = PAGE_SIZES.into_iter().filter(|&page| is_of_pages(page));
        let fit = pages.filter_map(|page| self.fit_of_pages(file, &loads, page));
        let covers_all = loads.iter().all(|load| load.end() <= self.offsets.end);
        let from_header = (self.offsets.start == layout.extent.start).then_some(
            // Where the code comes first, a loader too maps from the header on.
            if covers_all && !first.executable {
                Fit::Covered
            } else {
                Fit::Doubtful
            },
        );
        fit.chain(from_header)
            .max()
            .ok_or_else(|| self.misfit(file))
    }

    /// Whether the mapping lies at the addresses of a segment, and takes them from other offsets.
    fn moves(&self, segment: &Segment) -> bool {
        let size = self.offsets.end - self.offsets.start;
        segment.address < self.address.saturating_add(size)
            && self.address < segment.address.saturating_add(segment.file_size)
            && segment.address.wrapping_sub(segment.offset) != self.bias()
    }

    fn fit_of_pages(&self, file: &ElfFile, loads: &[&Segment], page: u64) -> Option<Fit> {
        let floor = |at: u64| at & !(page - 1);
        let ceil = |at: u64| floor(at.saturating_add(page - 1));
        let Range { start, end } = self.offsets;
        let image = &file.layout().extent;
        let memory_end = |load: &Segment| ceil(load.address.saturating_add(load.memory_size));
        let is_loaded_so = |(index, code): (usize, &&Segment)| {
            let end_address = floor(code.address).wrapping_add(end - start);
            code.executable
                && start == floor(code.offset)
                && (end == ceil(code.end())
                    // The first segment is mapped with room for all, and then overlaid.
                    || index == 0 && loads.last().is_some_and(|last| memory_end(last) == end_address)
                    // Android's linker extends a segment up to the next.
                    || loads.get(index + 1).is_some_and(|next| floor(next.address) == end_address))
        };
        if loads.iter().enumerate().any(is_loaded_so)
            || (start, end) == (image.start, ceil(image.end))
        {
            return Some(Fit::Exact);
        }
        let any = |test: &dyn Fn(Range<u64>) -> bool| {
            let mut pages = loads
                .iter()
                .map(|load| floor(load.offset)..ceil(load.end()));
            pages.any(test)
        };
        let is_piece = any(&|pages| pages.start <= start && end <= pages.end);
        let is_run = any(&|pages| pages.start == start) && any(&|pages| pages.end == end);
        (is_piece || is_run).then_some(Fit::Doubtful)
    }

    /// Says how the file and the mapping differ.
    pub fn misfit(&self, file: &ElfFile) -> String {
        let mut loads = file.layout().segments_of(elf::PT_LOAD);
        let has = match loads.find(|load| load.executable) {
            Some(code) => format!("its code is at offsets {:#x?}", code.offset..code.end()),
            None => "it has no code".to_owned(),
        };
        format!(
            "it does not fit the mapping: {has}, and {:#x?} was mapped",
            self.offsets
        )
    }
}
