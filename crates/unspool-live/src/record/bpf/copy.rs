//! One record of the program's: what it copied at a sample.

use std::ops::Range;

use unspool::register::aarch64;
use unspool::{Memory, Registers, Snapshot};

use super::layout::{Area, CHUNK, Excerpt, HAS_HOLES, Header, NO_STACK, THROTTLED};

/// As [`Memory`] it is all the areas, without their holes, and with the return addresses that uprobes replaced.
#[derive(Clone, Copy)]
pub struct StackCopy<'a> {
    pub(super) header: &'a Header,
    /// What follows the header.
    pub(super) body: &'a [u8],
}

impl<'a> StackCopy<'a> {
    /// The stack that the thread was on, up to its first gap. A page that could not be read is zeros.
    pub fn snapshot(&self) -> Snapshot<'a> {
        let first = self.snapshots().next();
        first.map_or(Snapshot::new(0, &[]), |(snapshot, _)| snapshot)
    }

    /// Whether there is memory beyond the snapshot: more of the stack, or another.
    pub fn has_more(&self) -> bool {
        self.header.area_count > 1
    }

    /// Whether the thread is in `execve` or `exit`, and its stack is gone.
    pub fn has_no_stack(&self) -> bool {
        self.has(NO_STACK)
    }

    /// Whether a stack was cut short to save the thread's time, or room in the ring.
    pub fn is_throttled(&self) -> bool {
        self.has(THROTTLED)
    }

    /// How many samples it stands for. A deep stack is sampled less often, to save the thread's time.
    pub fn weight(&self) -> u64 {
        self.header.weight
    }

    pub fn has_holes(&self) -> bool {
        self.has(HAS_HOLES)
    }

    /// Whether any of these addresses of the snapshot could not be read.
    pub fn has_hole_in(&self, range: Range<u64>) -> bool {
        self.has_hole(self.snapshot(), 0, range)
    }

    /// Adds aarch64's VG, which the CFI of a frame with SVE vectors needs. perf gives it only with a hardware event.
    pub fn add_vector_length(&self, registers: &mut Registers) {
        if self.header.vector_granules != 0 && registers.arch() == unspool::Arch::Aarch64 {
            registers.set(aarch64::VG, self.header.vector_granules.into());
        }
    }

    pub fn excerpts(&self) -> &'a [Excerpt] {
        let start: u64 = self.areas().iter().map(|area| area.size).sum();
        let bytes = self.body.get(start as usize..).unwrap_or_default();
        // SAFETY: an excerpt is integers without padding.
        let (before, excerpts, _) = unsafe { bytes.align_to::<Excerpt>() };
        let taken = excerpts.get(..self.header.excerpt_count as usize);
        taken.filter(|_| before.is_empty()).unwrap_or_default()
    }

    pub(super) fn has(&self, flag: u32) -> bool {
        self.header.flags & flag != 0
    }

    pub(super) fn areas(&self) -> &'a [Area] {
        let count = self.header.area_count as usize;
        self.header.areas.get(..count).unwrap_or_default()
    }

    /// Each area's bytes, and the number of its first chunk.
    fn snapshots(&self) -> impl Iterator<Item = (Snapshot<'a>, u64)> + use<'a> {
        let (mut bytes, mut chunks) = (self.body, 0);
        self.areas().iter().map_while(move |area| {
            let first = chunks;
            chunks += (area.address % CHUNK + area.size).div_ceil(CHUNK);
            let bytes = bytes.split_off(..area.size as usize)?;
            Some((Snapshot::new(area.address, bytes), first))
        })
    }

    fn has_hole(&self, area: Snapshot<'_>, first_chunk: u64, range: Range<u64>) -> bool {
        let start = area.address();
        let end = start.saturating_add(area.bytes().len() as u64);
        let is_hole = |chunk: u64| {
            let number = first_chunk + chunk - start / CHUNK;
            let word = self.header.holes.get(number as usize / 64);
            word.is_none_or(|word| word >> (number % 64) & 1 != 0)
        };
        self.has_holes()
            && (range.start.max(start) / CHUNK..range.end.min(end).div_ceil(CHUNK)).any(is_hole)
    }
}

impl Memory for StackCopy<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        let range = address..address.saturating_add(buffer.len() as u64);
        let is_read = self.snapshots().any(|(area, first_chunk)| {
            area.read(address, buffer) && !self.has_hole(area, first_chunk, range.clone())
        });
        if is_read {
            self.restore_return_address(address, buffer);
        }
        is_read
    }
}
