//! A cache of a process's JIT code, and its validation against each sample.
//!
//! Code is read in aligned 16 KiB *cells*. An *excerpt* is the 192 bytes around a pc or a return address that the
//! BPF program copies at the moment of a sample.
//!
//! The read comes some milliseconds after the sample, and the code may have been rewritten since. There are
//! two kinds of evidence that it has not been:
//!
//! - The BPF program's excerpt of the code around a frame, taken at the sample, equals what was read, apart from
//!   embedded pointers.
//! - Without an excerpt, that code has been the same in many reads, before the sample and after it.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::mem;
use std::time::{Duration, Instant};

use unspool::{AddressSpace, Arch, Bytes, GeneratedCode};

use super::bpf::{EXCERPT_LEAD, EXCERPT_SIZE, Excerpt};
use super::growth::Growth;
use super::prefetch::Prefetched;
use crate::remote::{Window, cell_of};

/// The unit in which changes are noted.
const BLOCK: usize = 64;
const FAR_BLOCKS: usize = 2;
/// Code that flips between two versions must be unlikely to look the same in so many reads, even if one
/// version is there most of the time.
const STABLE_READS: u16 = 24;
/// Excerpts show only the code near a frame, so the rest of a cell in use is read again this often.
const FRESH: Duration = Duration::from_millis(250);
const IDLE: Duration = Duration::from_secs(10);

/// The sample for which code is read.
#[derive(Clone, Copy)]
pub struct SampleContext<'a> {
    /// As the records describe it, without the cells.
    pub space: &'a AddressSpace,
    pub arch: Arch,
    /// The thread through which memory is read. The main thread may have exited.
    pub tid: u32,
    /// When the sample was drained. A read after that is after the sample.
    pub drained: Instant,
    pub pid: u32,
    /// For code that can no longer be read.
    pub prefetched: &'a Prefetched,
}

#[derive(Default)]
pub struct JitCode {
    cells: HashMap<u64, Cell>,
    /// The process's address space with some of the cells in it.
    space: Option<AddressSpace>,
    /// Whether we may not read this process, as under Yama.
    pub is_forbidden: bool,
    /// Whether it has been sampled in this round. Code that stays the same while nothing runs proves nothing.
    pub has_run: bool,
    pub growth: Growth,
}

struct Cell {
    window: Window,
    /// Empty until it has been read.
    bytes: Bytes,
    module: Option<GeneratedCode>,
    /// The module that also has what the code jumps to, for the blocks where a walk has ended without that.
    far_module: Option<GeneratedCode>,
    is_in_space: bool,
    read: Instant,
    blocks: Vec<Block>,
    /// For how many more rounds to poll it, and through which thread.
    watch: (u16, u32),
    /// Failed walks minus successful ones, among those whose innermost JIT frame is in this cell.
    failures: i64,
}

#[derive(Clone, Copy, Default)]
struct Block {
    /// How many reads in a row have found it unchanged.
    reads: u16,
    /// How many found something new. The first read does, and so does the one after code is put there.
    changes: u8,
    /// A hash of what it held before its last change.
    former: u32,
    /// Whether it has gone back to what it held. Then it may do so between any two reads, unseen.
    flips: bool,
    /// Whether its cell's `far_module` serves it.
    needs_far: bool,
}

impl Block {
    /// `old` is `None` at the first read.
    fn note(&mut self, old: Option<&[u8]>, new: &[u8]) {
        let hash = |bytes| {
            let mut hasher = DefaultHasher::new();
            hasher.write(bytes);
            hasher.finish() as u32
        };
        if old == Some(new) {
            self.reads = self.reads.saturating_add(1);
            return;
        }
        (self.reads, self.changes) = (0, self.changes.saturating_add(1));
        if let Some(old) = old {
            self.flips |= self.former == hash(new);
            self.former = hash(old);
        }
    }

    /// Each further change doubles the wait.
    fn is_stable(&self) -> bool {
        !self.flips && self.reads >= STABLE_READS << self.changes.saturating_sub(2).min(11)
    }
}

impl JitCode {
    pub fn cell_count(&self) -> usize {
        self.cells.len()
    }

    /// The records have changed the process's mappings.
    pub fn forget_space(&mut self) {
        self.space = None;
        self.cells
            .values_mut()
            .for_each(|cell| cell.is_in_space = false);
    }

    /// The address space to walk in.
    pub fn space<'a>(&'a self, recorded: &'a AddressSpace) -> &'a AddressSpace {
        self.space.as_ref().unwrap_or(recorded)
    }

    /// Puts the excerpt's cell into the address space, and says whether the two agree.
    pub fn compare(&mut self, excerpt: &Excerpt, at: SampleContext<'_>) -> bool {
        let start = cell_of(excerpt.address).start;
        let agrees = |cell: &Cell| cell.holds(excerpt, at.arch);
        let is_good = self
            .cells
            .get(&start)
            .is_some_and(|cell| cell.read + FRESH > at.drained && agrees(cell));
        self.load(start, !is_good, at);
        is_good || self.cells.get(&start).is_some_and(agrees)
    }

    /// Puts the cell of an address that has no excerpt into the address space, as it is now. Returns whether
    /// that changed the address space.
    pub fn load_now(&mut self, address: u64, at: SampleContext<'_>) -> bool {
        self.load(cell_of(address).start, true, at)
    }

    /// A walk has ended at this address, so lets the analysis there follow jumps out of the window. Returns
    /// whether that changed the address space.
    pub fn reach_further(&mut self, address: u64, at: SampleContext<'_>) -> bool {
        let start = cell_of(address).start;
        let Some(cell) = self.cells.get_mut(&start) else {
            return false;
        };
        let block = cell
            .window
            .place(address, 1)
            .map(|place| place.start / BLOCK);
        if block.is_none_or(|block| mem::replace(&mut cell.blocks[block].needs_far, true)) {
            return false;
        }
        // An analysis that fails is slow, and where a few blocks need more code, all of a cell's do.
        if cell.blocks.iter().filter(|block| block.needs_far).count() >= FAR_BLOCKS {
            cell.blocks
                .iter_mut()
                .for_each(|block| block.needs_far = true);
        }
        cell.is_in_space = false;
        self.load(start, false, at)
    }

    /// Notes how a walk went whose innermost generated frame is at this address.
    pub fn note_walk(&mut self, address: u64, has_failed: bool) {
        if let Some(cell) = self.cells.get_mut(&cell_of(address).start) {
            cell.failures += if has_failed { 1 } else { -1 };
        }
    }

    pub fn mostly_fails(&self, address: u64) -> bool {
        let cell = self.cells.get(&cell_of(address).start);
        cell.is_some_and(|cell| cell.failures > 1)
    }

    /// Whether the code around an address has been unchanged for enough reads. If not, it is polled until it has.
    pub fn is_stable(&mut self, address: u64, at: SampleContext<'_>) -> bool {
        let Some(cell) = self.cells.get_mut(&cell_of(address).start) else {
            return false;
        };
        let first = address.wrapping_sub(EXCERPT_LEAD);
        let Some(place) = cell.window.place(first, EXCERPT_SIZE) else {
            return false;
        };
        let blocks = &cell.blocks[place.start / BLOCK..place.end.div_ceil(BLOCK)];
        let is_stable = cell.read >= at.drained && blocks.iter().all(Block::is_stable);
        if !is_stable {
            cell.watch = (STABLE_READS, at.tid);
        }
        is_stable
    }

    /// Reads the cells that are watched, and drops those that no sample has used for long.
    pub fn end_round(&mut self, drained: Instant) {
        let (count, has_run) = (self.cells.len(), mem::take(&mut self.has_run));
        self.cells.retain(|_, cell| {
            if has_run && cell.watch.0 > 0 {
                cell.watch.0 -= 1;
                let _ = cell.refresh(cell.watch.1, drained);
            }
            cell.read + IDLE > drained
        });
        if self.cells.len() < count {
            self.forget_space();
        }
    }

    /// The address space with nothing but the excerpts as the code of these cells. They are exact, and are enough
    /// for a short function that has been overwritten since, or whose process is gone.
    pub fn with_only(
        &self,
        excerpts: &[&Excerpt],
        cells: &[u64],
        at: SampleContext<'_>,
    ) -> AddressSpace {
        let mut space = self.space(at.space).clone();
        for &start in cells {
            let (window, mut bytes) = (Window::around(start, at.space), vec![0; Window::SIZE]);
            for excerpt in excerpts {
                if let Some(place) = window.place(excerpt.start, EXCERPT_SIZE) {
                    bytes[place].copy_from_slice(&excerpt.bytes);
                }
            }
            window.add(
                &window.module(at.arch, bytes.into()),
                cell_of(start),
                &mut space,
            );
        }
        space
    }

    fn load(&mut self, start: u64, wants_read: bool, at: SampleContext<'_>) -> bool {
        let cell = self.cells.entry(start).or_insert_with(|| Cell {
            window: Window::around(start, at.space),
            bytes: Vec::new().into(),
            module: None,
            far_module: None,
            is_in_space: false,
            read: at.drained - Duration::from_nanos(1),
            blocks: vec![Block::default(); Window::SIZE / BLOCK],
            watch: (0, 0),
            failures: 0,
        });
        if !cell.is_in_space {
            cell.window = Window::around(start, at.space);
        }
        if wants_read && let Err(error) = cell.refresh(at.tid, at.drained) {
            self.is_forbidden = error.kind() == std::io::ErrorKind::PermissionDenied;
            if let Some(bytes) = at.prefetched.take(at.pid, start) {
                // It is one read at an unknown time, so only an excerpt can validate it.
                cell.blocks.iter_mut().for_each(|block| block.reads = 0);
                cell.replace(bytes);
            }
        }
        if cell.is_in_space || cell.bytes.is_empty() {
            return false;
        }
        cell.add(
            start,
            at,
            self.space.get_or_insert_with(|| at.space.clone()),
        );
        cell.is_in_space = true;
        true
    }
}

impl Cell {
    fn add(&mut self, start: u64, at: SampleContext<'_>, space: &mut AddressSpace) {
        let (window, bytes) = (&self.window, || self.bytes.clone());
        let own = &self.blocks[self.blocks.len() / 3..][..self.blocks.len() / 3];
        let mut from = start;
        for blocks in own.chunk_by(|low, high| low.needs_far == high.needs_far) {
            let module = match blocks[0].needs_far {
                true => (self.far_module)
                    .get_or_insert_with(|| window.far_module(at.arch, bytes(), at.space, at.tid)),
                false => (self.module).get_or_insert_with(|| window.module(at.arch, bytes())),
            };
            let to = from.saturating_add((blocks.len() * BLOCK) as u64);
            window.add(module, from..to, space);
            from = to;
        }
    }

    fn holds(&self, excerpt: &Excerpt, arch: Arch) -> bool {
        let place = self.window.place(excerpt.start, EXCERPT_SIZE);
        let Some((start, bytes)) = place.and_then(|it| Some((it.start, self.bytes.get(it)?)))
        else {
            return false;
        };
        // V8 embeds the addresses of heap objects as `movabs $imm64, %reg`, and its collector patches those
        // whenever it moves an object. The function and its frame stay the same.
        let is_immediate = |offset: usize| {
            let before = &self.bytes[(start + offset).saturating_sub(9)..start + offset];
            arch == Arch::X86_64
                && before
                    .windows(2)
                    .any(|it| matches!(it, [0x48 | 0x49, 0xb8..=0xbf]))
        };
        // An excerpt may reach over the edge of the code, where nothing is read. But its own page may be newer than the read.
        let is_code = |offset| self.window.is_code(excerpt.start + offset as u64);
        bytes == excerpt.bytes
            || self.window.is_code(excerpt.address)
                && (0..EXCERPT_SIZE)
                    .all(|at| bytes[at] == excerpt.bytes[at] || !is_code(at) || is_immediate(at))
    }

    /// Reads it, unless that was done since the sample was drained.
    fn refresh(&mut self, tid: u32, drained: Instant) -> std::io::Result<()> {
        if self.read >= drained {
            return Ok(());
        }
        let bytes = self.window.read(tid)?;
        self.read = Instant::now();
        let mut old = self.bytes.chunks(BLOCK);
        for (block, new) in self.blocks.iter_mut().zip(bytes.chunks(BLOCK)) {
            block.note(old.next(), new);
        }
        if self.blocks.iter().any(|block| block.reads == 0) {
            self.replace(bytes);
        }
        Ok(())
    }

    fn replace(&mut self, bytes: Vec<u8>) {
        (self.bytes, self.is_in_space) = (bytes.into(), false);
        (self.module, self.far_module) = (None, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a block is stable after it has held each of these bytes for so many reads.
    fn is_stable_after(history: &[(u8, usize)]) -> bool {
        let (mut block, mut old) = (Block::default(), None);
        for &(byte, reads) in history {
            for _ in 0..reads {
                block.note(old.replace([byte]).as_ref().map(|it| &it[..]), &[byte]);
            }
        }
        block.is_stable()
    }

    #[test]
    fn code_is_stable_after_enough_reads_unless_it_has_ever_changed_back() {
        assert!(!is_stable_after(&[(1, 24)]) && is_stable_after(&[(1, 25)]));
        assert!(!is_stable_after(&[(1, 99), (2, 1), (3, 25)]));
        assert!(is_stable_after(&[(1, 99), (2, 1), (3, 49)]));
        assert!(!is_stable_after(&[(1, 99), (2, 1), (1, 100_000)]));
    }
}
