//! The entry to a walk, and the owner of all that one needs.

use alloc::boxed::Box;
use alloc::vec;
use alloc::vec::Vec;
use core::fmt;

use crate::module::Wanted;
use crate::support::storage::Storage;
use crate::walk::explain::{Log, Watched};
use crate::walk::fast::{FastPath, Origin, Reached};
use crate::walk::memo::Memo;
use crate::walk::{Counters, Stop, Walk, without_signature};
use crate::{
    AddressSpace, CodeAddress, Frame, Memory, Method, ModuleHandle, Options, Part, Registers,
    Snapshot, Step, Trace,
};

/// Walks stacks. It owns every cache and buffer, so keep one for each thread that unwinds, and use
/// it for every process and architecture.
pub struct Unwinder {
    memo: Memo,
    fast: Option<FastPath>,
    /// As long as the depth limit of the options.
    frames: Box<[Frame]>,
    /// How many of them the next walk may fill.
    depth: usize,
}

impl Unwinder {
    /// An unwinder with the default [`Options`].
    pub fn new() -> Self {
        Self::with_options(Options::new())
    }

    /// An unwinder with these options. It allocates here all that it will ever use.
    pub fn with_options(options: Options) -> Self {
        let frames = vec![Frame::new(CodeAddress::Exact(0), Method::Sampled); options.max_depth];
        Self {
            memo: Memo::new(&options, &mut Storage::Heap),
            fast: options.shortcuts.then(|| FastPath::new(options.cache_size)),
            depth: frames.len(),
            frames: frames.into(),
        }
    }

    /// Lowers the most frames in a trace, or raises it again as far as the [options](Options::max_depth) gave.
    #[inline]
    pub fn set_max_depth(&mut self, frames: usize) {
        self.depth = frames.clamp(1, self.frames.len());
    }

    /// The most frames in a trace.
    pub fn max_depth(&self) -> usize {
        self.depth
    }

    /// How often its caches have hit and missed.
    pub fn counters(&self) -> Counters {
        self.memo.counters
    }

    /// Finds the call chain of one sample.
    ///
    /// It cannot fail or panic. It takes no lock, makes no system call and allocates nothing, so
    /// it may run in a signal handler.
    #[inline]
    pub fn unwind<'a>(
        &'a mut self,
        space: &'a AddressSpace,
        registers: &Registers,
        snapshot: Snapshot<'_>,
    ) -> Trace<'a> {
        let walked = self.walk(space, registers, snapshot);
        self.trace(walked)
    }

    /// Starts loading into the processor's cache the parts of a snapshot that its walk is likely to read. A profiler
    /// that has a queue of samples gains by calling this for the next one before it unwinds the current.
    #[inline]
    pub fn prefetch(&mut self, snapshot: Snapshot<'_>) {
        if let Some(fast) = &mut self.fast {
            fast.prefetch(snapshot, &self.frames);
        }
    }

    /// As [`unwind`](Self::unwind), but calls `load` to [fill](ModuleHandle::fill) each part that
    /// is [wanted](Trace::wanted), and walks again. It stops if `load` leaves the part empty.
    #[inline]
    pub fn unwind_loading<'a>(
        &'a mut self,
        space: &'a AddressSpace,
        registers: &Registers,
        snapshot: Snapshot<'_>,
        load: impl FnMut(&ModuleHandle, Part),
    ) -> Trace<'a> {
        let walked = loading(|| self.walk(space, registers, snapshot), load);
        self.trace(walked)
    }

    /// As [`unwind_loading`](Self::unwind_loading), over all of a process's memory, so that the
    /// walk can follow a signal frame to another stack.
    pub fn unwind_memory<'a>(
        &'a mut self,
        space: &'a AddressSpace,
        registers: &Registers,
        memory: &dyn Memory,
        load: impl FnMut(&ModuleHandle, Part),
    ) -> Trace<'a> {
        let walked = loading(|| self.walk_memory(space, registers, memory), load);
        self.trace(walked)
    }

    fn walk_memory<'a>(
        &mut self,
        space: &'a AddressSpace,
        registers: &Registers,
        memory: &dyn Memory,
    ) -> (usize, Stop<'a>) {
        let registers = &without_signature(space, registers, &self.memo);
        let origin = &Origin {
            space,
            registers,
            snapshot: Snapshot::new(registers.sp(), &[]),
            memory: Some(memory),
        };
        let frames = &mut self.frames[..self.depth];
        frames[0] = Frame::at(
            CodeAddress::Exact(registers.pc()),
            registers.sp(),
            Method::Sampled,
        );
        match (self.fast.as_mut()).map(|fast| fast.resume(&mut self.memo, origin, frames)) {
            Some(Reached {
                count,
                end: Some(end),
                address,
            }) => (count, Stop::new(end, address)),
            reached => self.walk_on(space, origin, reached),
        }
    }

    /// What a cursor borrows: the lookup, the caches of packed rules, and the room for frames.
    #[inline]
    pub(crate) fn parts(&mut self) -> (&mut Memo, Option<&mut FastPath>, &mut [Frame]) {
        let frames = &mut self.frames[..self.depth];
        (&mut self.memo, self.fast.as_mut(), frames)
    }

    /// Walks, and tells each rule that was applied and what it read. Unlike the other walks, this
    /// one allocates.
    pub fn explain<'a>(
        &'a mut self,
        space: &'a AddressSpace,
        registers: &Registers,
        memory: &dyn Memory,
    ) -> (Trace<'a>, Vec<Step>) {
        let memory = Watched::new(memory);
        let mut log = Log {
            arch: registers.arch(),
            memory: &memory,
            frame: None,
            steps: Vec::new(),
        };
        let mut walk = Walk::new(space, registers, &memory, &mut self.memo);
        walk.observer = Some(&mut log);
        let walked = walk.plain(&mut self.frames[..self.depth]);
        (self.trace(walked), log.steps)
    }

    #[inline(always)]
    fn walk<'a>(
        &mut self,
        space: &'a AddressSpace,
        registers: &Registers,
        snapshot: Snapshot<'_>,
    ) -> (usize, Stop<'a>) {
        let (start, length) = snapshot.raw();
        // SAFETY: they are the parts of a snapshot that outlives the call.
        unsafe { self.walk_raw(space, registers, snapshot.address(), start, length) }
    }

    /// The snapshot comes in parts: a copy of the struct would wait for the caller's stores to reach the cache.
    ///
    /// # Safety
    ///
    /// `length` bytes from `start` must be readable.
    #[inline(never)]
    unsafe fn walk_raw<'a>(
        &mut self,
        space: &'a AddressSpace,
        registers: &Registers,
        address: u64,
        start: *const u8,
        length: usize,
    ) -> (usize, Stop<'a>) {
        // SAFETY: the caller's promise.
        let snapshot = unsafe { Snapshot::from_raw(address, start, length) };
        let unsigned;
        let registers = if registers.signing().0 {
            unsigned = without_signature(space, registers, &self.memo);
            &unsigned
        } else {
            registers
        };
        let origin = &Origin {
            space,
            registers,
            snapshot,
            memory: None,
        };
        let Some(fast) = &mut self.fast else {
            return self.walk_on(space, origin, None);
        };
        let reached = fast.start(&mut self.memo, origin, &mut self.frames[..self.depth]);
        match reached.end {
            Some(end) => (reached.count, Stop::new(end, reached.address)),
            None => self.walk_on(space, origin, Some(reached)),
        }
    }

    /// The part of a walk that needs full steps.
    #[inline(never)]
    fn walk_on<'a>(
        &mut self,
        space: &'a AddressSpace,
        origin: &Origin<'_>,
        reached: Option<Reached>,
    ) -> (usize, Stop<'a>) {
        let memory = origin.memory.unwrap_or(&origin.snapshot);
        let mut walk = Walk::new(space, origin.registers, memory, &mut self.memo);
        walk.has_all_memory = origin.memory.is_some();
        let frames = &mut self.frames[..self.depth];
        match self.fast.as_mut().zip(reached) {
            Some((fast, reached)) => walk.resume(fast, *origin, frames, reached),
            None => walk.plain(frames),
        }
    }

    #[inline]
    fn trace<'a>(&'a self, (count, stop): (usize, Stop<'a>)) -> Trace<'a> {
        let Stop {
            end,
            address,
            wanted,
        } = stop;
        Trace {
            frames: &self.frames[..count],
            end,
            end_address: address,
            wanted: wanted.map(|Wanted(handle, part)| (handle, part)),
        }
    }
}

/// Walks until nothing is wanted that `load` gives.
#[inline]
fn loading<'a>(
    mut walk: impl FnMut() -> (usize, Stop<'a>),
    mut load: impl FnMut(&ModuleHandle, Part),
) -> (usize, Stop<'a>) {
    loop {
        let walked = walk();
        let Some(Wanted(handle, part)) = walked.1.wanted else {
            return walked;
        };
        load(handle, part);
        if !handle.is_filled(part) {
            return walked;
        }
    }
}

impl Default for Unwinder {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Unwinder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unwinder")
            .field("max_depth", &self.frames.len())
            .finish_non_exhaustive()
    }
}
