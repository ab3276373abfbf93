//! The memory that is copied while a thread is stopped, and what to copy the next time.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use unspool::{AddressSpace, End, Frame, Memory, Registers, Snapshot, Trace};

use super::procfs::Maps;
use super::witness::Witness;
use crate::python::{Calls, Python};
use crate::remote::{self, clock};

/// How much of a stack is copied at first. Its mapping may be a whole heap, as a goroutine's is.
const FIRST_STACK: u64 = 256 << 10;
/// How much is copied at first around another address that a walk wanted.
const FIRST_OTHER: u64 = 32 << 10;
/// A part that proves too short grows by this factor, up to the limit.
const GROWTH: u64 = 16;
const MAX_PART: u64 = 256 << 20;
/// x86-64's red zone, and room for the other fields of a struct.
const LEAD: u64 = 256;
/// The failed reads of one walk that are acted on.
const MAX_MISSES: usize = 16;
/// The stretches between unreadable pages that are kept of one part.
const MAX_RUNS: usize = 64;

/// What to copy of one thread.
#[derive(Clone)]
pub(super) struct Plan {
    /// From sp, wherever that will be.
    stack_size: u64,
    others: Vec<Range<u64>>,
    python: Option<Arc<Python>>,
    /// Whether Python frames were missing from the last copy.
    pub lacked_python: bool,
    /// Whether to read the mappings with the copy, as an earlier list did not fit the last one.
    pub reads_maps: bool,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            stack_size: FIRST_STACK,
            others: Vec::new(),
            python: None,
            lacked_python: false,
            reads_maps: false,
        }
    }
}

/// From a little before an address to `size` bytes after it, within its mapping.
fn around(address: u64, size: u64, maps: &Maps) -> Range<u64> {
    // A stack that has grown since the mappings were read is in none.
    let mapping = maps.range_at(address).unwrap_or(address..u64::MAX);
    address.saturating_sub(LEAD).max(mapping.start)..address.saturating_add(size).min(mapping.end)
}

impl Plan {
    pub fn with_python(python: Option<Arc<Python>>) -> Self {
        Self {
            python,
            ..Self::default()
        }
    }

    /// Makes later copies read this interpreter. Returns whether the last one read another, or none.
    pub fn switch_python(&mut self, python: &Arc<Python>) -> bool {
        let old = self.python.replace(python.clone());
        old.is_none_or(|old| !Arc::ptr_eq(&old, python))
    }

    /// What reads a thread's extras, given its sp, if any are planned.
    pub fn extras_reader(&self, tid: u32) -> Option<impl FnOnce(u64) -> Extras + Send> {
        let read = move |sp| Extras {
            calls: (self.python.as_ref()).map(|it| it.read(tid, sp, self.lacked_python)),
            maps: (self.reads_maps.then(|| Maps::read(tid, &[tid]))).and_then(Result::ok),
        };
        (self.python.is_some() || self.reads_maps).then_some(read)
    }

    /// Copies what is planned. The thread is stopped meanwhile.
    pub fn carry_out(&self, tid: u32, registers: Registers, maps: &Maps) -> Copied {
        let (mut room, began) = (self.make_room(maps), clock::now());
        self.fill(&mut room, tid, &registers, maps);
        let extras = self.extras_reader(tid).map(|read| read(registers.sp()));
        Copied::new(registers, room, extras, began)
    }

    /// The buffers for [`fill`](Self::fill).
    pub fn make_room(&self, maps: &Maps) -> Room {
        let others = self.others.iter().map(|range| range.end - range.start);
        let sizes = [LEAD + self.stack_size].into_iter().chain(others);
        let parts = sizes.map(|size| Part {
            start: 0,
            bytes: vec![0; size as usize],
            runs: Vec::with_capacity(MAX_RUNS),
        });
        Room {
            parts: parts.collect(),
            witness: Witness::new(maps),
        }
    }

    /// It does not allocate.
    pub fn fill(&self, room: &mut Room, tid: u32, registers: &Registers, maps: &Maps) {
        let Room { parts, witness } = room;
        let stack = around(registers.sp(), self.stack_size, maps);
        let ranges = [stack].into_iter().chain(self.others.iter().cloned());
        for (index, (Part { start, bytes, runs }, range)) in
            parts.iter_mut().zip(ranges).enumerate()
        {
            *start = range.start;
            bytes.truncate((range.end - range.start) as usize);
            // What cannot be read is missed by the walk, which then says so.
            if index == 0 && self.stack_size == FIRST_STACK {
                // A thread's stack is mostly followed by the guard page and the stack of another.
                let size = remote::read_into(tid, range.start, bytes).unwrap_or(0);
                bytes.truncate(size);
                runs.push(0..bytes.len());
                continue;
            }
            let _ = remote::read_around_holes(tid, range.start, bytes, |run| {
                if runs.len() < MAX_RUNS {
                    runs.push(run);
                }
            });
        }
        if !self.reads_maps {
            witness.ask_about(tid, registers, parts.iter().map(|part| &part.bytes[..]));
        }
    }

    /// Adds what the walk of a copy could not read, and says whether there was anything.
    pub fn extend(&mut self, copy: &Copied, maps: &Maps) -> bool {
        let before = (self.stack_size, self.others.clone());
        let sp = copy.registers.sp();
        for address in copy.misses.take() {
            let Some(mapping) = maps.range_at(address) else {
                continue;
            };
            let grown = |size: u64| size.saturating_mul(GROWTH).min(MAX_PART);
            let continues = |start: u64, size| {
                mapping.contains(&start) && address.wrapping_sub(start) < grown(size)
            };
            if continues(sp, before.0) {
                self.stack_size = grown(before.0);
            } else if let Some(index) = before
                .1
                .iter()
                .position(|part| continues(part.start, part.end - part.start))
            {
                let part = &before.1[index];
                self.others[index].end = part
                    .start
                    .saturating_add(grown(part.end - part.start))
                    .min(mapping.end);
            } else if !self.others.iter().any(|part| part.contains(&address)) {
                self.others.push(around(address, FIRST_OTHER, maps));
            }
        }
        (self.stack_size, &self.others) != (before.0, &before.1)
    }
}

/// What is filled while a thread is stopped.
pub(super) struct Room {
    parts: Vec<Part>,
    witness: Witness,
}

/// What is read with a copy, and cannot be read without allocating.
#[derive(Default)]
pub(super) struct Extras {
    calls: Option<Calls>,
    maps: Option<Maps>,
}

/// One range of memory.
struct Part {
    start: u64,
    bytes: Vec<u8>,
    /// Which of the bytes could be read.
    runs: Vec<Range<usize>>,
}

impl Part {
    fn snapshots(&self) -> impl Iterator<Item = Snapshot<'_>> {
        let runs = self.runs.iter().cloned();
        runs.map(|run| Snapshot::new(self.start + run.start as u64, &self.bytes[run]))
    }
}

/// A thread at one instant.
pub(super) struct Copied {
    pub registers: Registers,
    parts: Vec<Part>,
    pub calls: Calls,
    /// The mappings at that instant, if they were planned.
    pub maps: Option<Maps>,
    witness: Witness,
    misses: RefCell<Vec<u64>>,
    /// Its state, if it did not stop and was read as it slept.
    pub asleep_in: Option<char>,
    /// Two times between which it was made.
    pub moment: Range<u64>,
}

impl Copied {
    pub fn new(registers: Registers, room: Room, extras: Option<Extras>, began: u64) -> Self {
        let (Room { mut parts, witness }, Extras { calls, maps }) =
            (room, extras.unwrap_or_default());
        // The copies of all threads are held at once. Shrinking in place would leave gaps too small for the next.
        for part in &mut parts {
            if part.bytes.len() < part.bytes.capacity() / 2 {
                part.bytes = part.bytes.clone();
            }
        }
        Self {
            registers,
            parts,
            calls: calls.unwrap_or_default(),
            maps,
            witness,
            misses: RefCell::default(),
            asleep_in: None,
            moment: began..clock::now(),
        }
    }

    /// Whether the mappings with which it was walked may not be those of its instant.
    pub fn is_out_of_step(&self, trace: Trace<'_>, space: &AddressSpace) -> bool {
        let mut addresses = trace.frames().iter().map(Frame::lookup_address);
        self.maps.is_none()
            && (trace.end() == End::Unmapped
                || space.lookup(self.registers.pc()).is_none()
                || addresses.any(|address| self.witness.doubts(address)))
    }

    pub fn forget_misses(&self) {
        self.misses.take();
    }
}

impl Memory for Copied {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        let mut parts = self.parts.iter().flat_map(Part::snapshots);
        let is_read = parts.any(|part| part.read(address, buffer));
        let mut misses = self.misses.borrow_mut();
        if !is_read && misses.len() < MAX_MISSES {
            misses.push(address);
        }
        is_read
    }
}

#[cfg(test)]
mod tests {
    use unspool::Arch;

    use super::*;

    #[test]
    fn the_first_copy_of_a_stack_holds_nothing_beyond_the_next_guard_page() {
        const STACK: usize = 64 << 10;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: only the new mapping is touched.
        let start = unsafe {
            let start = libc::mmap(
                std::ptr::null_mut(),
                8 * STACK,
                libc::PROT_READ,
                flags,
                -1,
                0,
            );
            assert_eq!(
                libc::mprotect(start.byte_add(STACK), STACK, libc::PROT_NONE),
                0
            );
            start as u64
        };
        let pid = std::process::id();
        let maps = Maps::read(pid, &[pid]).unwrap();
        let registers = Registers::new(Arch::X86_64, 0, start + STACK as u64 - 1024);
        let copy = Plan::default().carry_out(pid, registers, &maps);
        assert!(copy.parts[0].bytes.capacity() <= 1024 + LEAD as usize);
    }
}
