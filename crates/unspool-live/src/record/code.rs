//! A process's generated code: reading it, and knowing whether it is what a sample ran.
//!
//! Nothing says where a JIT compiler's functions start, so code is read in fixed cells, each with its
//! neighbours for the analysis to run into. The read comes some milliseconds after the sample, and the
//! code may have been rewritten since. There are two kinds of evidence that it has not been:
//!
//! - The BPF program's excerpt of the code around a frame, taken at the sample, equals what was read.
//! - Without an excerpt, that code has been the same in several reads, before the sample and after it.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use unspool::{AddressSpace, Arch, Bytes, GeneratedCode, Module};

use super::bpf::{EXCERPT_LEAD, EXCERPT_SIZE, Excerpt};
use super::system::read_memory;

const CELL: u64 = 16 << 10;
const PAGE: u64 = 4096;
/// The unit in which changes are noted.
const LINE: usize = 64;
/// Code that flips between two versions must be unlikely to look the same in so many reads, even if one
/// version is there most of the time.
const STEADY_READS: u16 = 24;
/// Excerpts show only the code near a frame, so the rest of a cell in use is read again this often.
const FRESH: Duration = Duration::from_millis(250);
const IDLE: Duration = Duration::from_secs(10);

pub fn cell_of(address: u64) -> Range<u64> {
    let start = address & !(CELL - 1);
    start..start.saturating_add(CELL)
}

/// Whether an address is in executable memory that no binary is mapped to. What a jitdump file says of it
/// may be out of date, as the compiler is still writing that.
pub fn is_generated(space: &AddressSpace, address: u64) -> bool {
    space.code_at(address).is_some()
        || space
            .lookup(address)
            .is_some_and(|mapping| mapping.module().is_none())
}

/// Where and when code is wanted.
#[derive(Clone, Copy)]
pub struct Occasion<'a> {
    /// As the records describe it, without the cells.
    pub space: &'a AddressSpace,
    pub arch: Arch,
    /// A thread to read by. The process's first may have exited.
    pub tid: u32,
    /// When the sample was drained. A read after that is after the sample.
    pub drained: Instant,
}

#[derive(Default)]
pub struct Code {
    cells: HashMap<u64, Cell>,
    /// The process's address space with some of the cells in it.
    space: Option<AddressSpace>,
    /// Whether we may not read this process, as under Yama.
    pub is_forbidden: bool,
    /// Whether it has been sampled in this round. Code that stays the same while nothing runs proves nothing.
    pub has_run: bool,
}

struct Cell {
    /// The cell, with one more on each side. What could not be read is zeros.
    bytes: Bytes,
    /// The pages among those that are generated code.
    pages: Vec<u64>,
    module: Option<GeneratedCode>,
    is_in_space: bool,
    read: Instant,
    lines: Vec<Line>,
    /// The rounds for which to go on reading it unasked, and the thread to read by.
    watch: (u16, u32),
}

#[derive(Clone, Copy, Default)]
struct Line {
    /// How many reads in a row have found it unchanged.
    reads: u16,
    /// How many found something new. The first read does, and so does the one after code is put there.
    changes: u8,
}

impl Line {
    /// Each further change doubles the wait.
    fn is_steady(&self) -> bool {
        self.reads >= STEADY_READS << self.changes.saturating_sub(2).min(11)
    }
}

impl Code {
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
    pub fn compare(&mut self, excerpt: &Excerpt, at: Occasion<'_>) -> bool {
        let start = cell_of(excerpt.address).start;
        let agrees = |cell: &Cell| cell.holds(start, excerpt);
        let is_good = self
            .cells
            .get(&start)
            .is_some_and(|cell| cell.read + FRESH > at.drained && agrees(cell));
        self.load(start, !is_good, at);
        is_good || self.cells.get(&start).is_some_and(agrees)
    }

    /// Puts the cell of an address that has no excerpt into the address space, as it is now. Returns whether
    /// that changed the address space.
    pub fn load_now(&mut self, address: u64, at: Occasion<'_>) -> bool {
        self.load(cell_of(address).start, true, at)
    }

    /// Whether the code around an address has long been the same. If not, it is watched until it has.
    pub fn is_steady(&mut self, address: u64, at: Occasion<'_>) -> bool {
        let start = cell_of(address).start;
        let Some(cell) = self.cells.get_mut(&start) else {
            return false;
        };
        let first = (address - start + CELL) as usize - EXCERPT_LEAD as usize;
        let lines = &cell.lines[first / LINE..(first + EXCERPT_SIZE).div_ceil(LINE)];
        let is_steady = cell.read >= at.drained && lines.iter().all(Line::is_steady);
        if !is_steady {
            cell.watch = (STEADY_READS, at.tid);
        }
        is_steady
    }

    /// Reads the cells that are watched, and drops those that no sample has used for long.
    pub fn end_round(&mut self, drained: Instant) {
        let (count, has_run) = (self.cells.len(), std::mem::take(&mut self.has_run));
        self.cells.retain(|&start, cell| {
            if has_run && cell.watch.0 > 0 {
                cell.watch.0 -= 1;
                let _ = cell.refresh(start, cell.watch.1, drained);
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
        at: Occasion<'_>,
    ) -> AddressSpace {
        let mut space = self.space(at.space).clone();
        for &start in cells {
            let mut bytes = vec![0; 3 * CELL as usize];
            for excerpt in excerpts {
                if let Some(place) = place_in(start, excerpt).and_then(|place| bytes.get_mut(place))
                {
                    place.copy_from_slice(&excerpt.bytes);
                }
            }
            let module = module(at.arch, start, bytes.into());
            add(
                &mut space,
                start,
                &generated_pages(at.space, start),
                &module,
            );
        }
        space
    }

    fn load(&mut self, start: u64, wants_read: bool, at: Occasion<'_>) -> bool {
        let cell = self.cells.entry(start).or_insert_with(|| Cell {
            bytes: Vec::new().into(),
            pages: Vec::new(),
            module: None,
            is_in_space: false,
            read: at.drained - Duration::from_nanos(1),
            lines: vec![Line::default(); 3 * CELL as usize / LINE],
            watch: (0, 0),
        });
        if !cell.is_in_space {
            cell.pages = generated_pages(at.space, start);
        }
        if wants_read && let Err(error) = cell.refresh(start, at.tid, at.drained) {
            self.is_forbidden = error.kind() == std::io::ErrorKind::PermissionDenied;
        }
        if cell.is_in_space || cell.bytes.is_empty() {
            return false;
        }
        let module = cell
            .module
            .get_or_insert_with(|| module(at.arch, start, cell.bytes.clone()));
        add(
            self.space.get_or_insert_with(|| at.space.clone()),
            start,
            &cell.pages,
            module,
        );
        cell.is_in_space = true;
        true
    }
}

impl Cell {
    fn holds(&self, start: u64, excerpt: &Excerpt) -> bool {
        let Some(bytes) = place_in(start, excerpt).and_then(|place| self.bytes.get(place)) else {
            return false;
        };
        // An excerpt may reach over the edge of the code, where nothing is read.
        let is_code = |offset| {
            self.pages
                .contains(&((excerpt.start + offset as u64) & !(PAGE - 1)))
        };
        bytes == excerpt.bytes
            || (0..EXCERPT_SIZE).all(|at| bytes[at] == excerpt.bytes[at] || !is_code(at))
    }

    /// Reads it, unless that was done since the sample was drained.
    fn refresh(&mut self, start: u64, tid: u32, drained: Instant) -> std::io::Result<()> {
        if self.read >= drained {
            return Ok(());
        }
        let mut bytes = vec![0; 3 * CELL as usize];
        for run in runs(&self.pages) {
            let place = (run.start + CELL - start) as usize..(run.end + CELL - start) as usize;
            read_memory(tid, run.start, &mut bytes[place])?;
        }
        self.read = Instant::now();
        let mut old = self.bytes.chunks(LINE);
        for (line, new) in self.lines.iter_mut().zip(bytes.chunks(LINE)) {
            (line.reads, line.changes) = match old.next() == Some(new) {
                true => (line.reads.saturating_add(1), line.changes),
                false => (0, line.changes.saturating_add(1)),
            };
        }
        if self.lines.iter().any(|line| line.reads == 0) {
            (self.bytes, self.module, self.is_in_space) = (bytes.into(), None, false);
        }
        Ok(())
    }
}

/// Where an excerpt lies in the bytes of the cell that starts here.
fn place_in(start: u64, excerpt: &Excerpt) -> Option<Range<usize>> {
    let offset = usize::try_from(excerpt.start.checked_add(CELL)?.checked_sub(start)?).ok()?;
    Some(offset..offset.checked_add(EXCERPT_SIZE)?)
}

fn generated_pages(space: &AddressSpace, start: u64) -> Vec<u64> {
    let pages = (start.saturating_sub(CELL)..start.saturating_add(2 * CELL)).step_by(PAGE as usize);
    pages.filter(|&page| is_generated(space, page)).collect()
}

fn runs(pages: &[u64]) -> impl Iterator<Item = Range<u64>> {
    let runs = pages.chunk_by(|low, high| low + PAGE == *high);
    runs.map(|run| run[0]..run[0] + run.len() as u64 * PAGE)
}

fn module(arch: Arch, start: u64, bytes: Bytes) -> GeneratedCode {
    let first = start.wrapping_sub(CELL);
    let range = first..first.saturating_add(bytes.len() as u64);
    GeneratedCode::new(range).with_module(Module::generated(arch, first, bytes).build().into())
}

/// Adds the cell's own part of a module, where that is generated code.
fn add(space: &mut AddressSpace, start: u64, pages: &[u64], module: &GeneratedCode) {
    for run in runs(pages) {
        space.add_code(module.part(run.start.max(start)..run.end.min(start + CELL)));
    }
}
