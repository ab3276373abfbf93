//! The hot loop: packed rules over a snapshot. It gives exactly what full steps would, and hands
//! over to them wherever it cannot be sure of that.

mod cache;
mod cached;
mod cursor;
mod rules;
mod run;
mod stack;
mod windows;

pub(crate) use run::Reached;

use crate::support::prefetch;
use crate::walk::memo::Memo;
use crate::{AddressSpace, CodeAddress, Frame, Memory, Method, Registers, Snapshot};
use rules::{Caches, Rules};
use stack::Stack;
use windows::Context;

/// What packed rules start from.
#[derive(Clone, Copy)]
pub(crate) struct Origin<'a> {
    pub space: &'a AddressSpace,
    pub registers: &'a Registers,
    pub snapshot: Snapshot<'a>,
    /// All of the process's memory, for a walk that has that and an empty snapshot.
    pub memory: Option<&'a dyn Memory>,
}

impl Origin<'_> {
    /// The registers that packed rules tracked, from the first of these frames to the last, which is at `pc`.
    pub fn registers_at(self, frames: &[Frame], pc: u64) -> Registers {
        let (start, arch) = (self.registers, self.registers.arch());
        let fp = match arch.facts().word {
            8 => Stack::<8>::new(self.snapshot, self.memory, start).fp(frames),
            _ => Stack::<4>::new(self.snapshot, self.memory, start).fp(frames),
        };
        let mut registers = Registers::new(arch, pc, frames[frames.len() - 1].sp);
        registers.set_pointer_auth_mask(!start.address_bits());
        registers.set_slot(arch.facts().fp, fp);
        registers
    }
}

pub(crate) struct FastPath {
    caches: Caches,
    /// How many frames the last run from a sampled one gave.
    last_count: usize,
    /// How many snapshots have been prefetched and not yet walked.
    ahead: u8,
}

impl FastPath {
    /// Takes about `bytes` of memory.
    pub fn new(bytes: usize) -> Self {
        Self {
            caches: Caches::new(bytes),
            last_count: 0,
            ahead: 0,
        }
    }

    /// Starts loading what a walk of this snapshot is likely to read. `frames` still holds the last trace.
    #[inline]
    pub fn prefetch(&mut self, snapshot: Snapshot<'_>, frames: &[Frame]) {
        self.ahead = self.ahead.saturating_add(1);
        self.prefetch_lines(snapshot, frames);
    }

    /// A snapshot is new to the processor's cache. Its top is fetched here, and the inner loop fetches ahead from there.
    /// That fails among large frames, but a sample mostly shares its outer frames with the one before.
    #[inline(always)]
    fn prefetch_lines(&self, snapshot: Snapshot<'_>, frames: &[Frame]) {
        const TOP_LINES: usize = 16;
        const LARGE_FRAME: u64 = 160;
        let ((bytes, length), last) =
            (snapshot.raw(), &frames[..self.last_count.min(frames.len())]);
        prefetch::lines::<TOP_LINES>(bytes);
        if let [first, .., root] = last
            && root.sp.wrapping_sub(first.sp) > LARGE_FRAME * last.len() as u64
        {
            for frame in last {
                // The byte under a frame's sp is in the return address, or near it.
                let offset = frame.sp.wrapping_add(!snapshot.address()) as usize;
                prefetch::line(bytes.wrapping_add(offset.min(length)));
            }
        }
    }

    /// Walks from the sampled frame, for as long as packed rules last.
    #[inline(always)]
    pub fn start(&mut self, memo: &mut Memo, origin: &Origin<'_>, frames: &mut [Frame]) -> Reached {
        match self.ahead.checked_sub(1) {
            Some(ahead) => self.ahead = ahead,
            None => self.prefetch_lines(origin.snapshot, frames),
        }
        let (registers, facts) = (origin.registers, origin.registers.arch().facts());
        let pc = CodeAddress::Exact(registers.pc() & !facts.state_bits);
        frames[0] = Frame::at(pc, registers.sp(), Method::Sampled);
        let reached = self.resume(memo, origin, frames);
        self.last_count = reached.count;
        reached
    }

    /// Adds to the first of the `frames`, which has the origin's registers.
    #[inline(always)]
    pub fn resume(
        &mut self,
        memo: &mut Memo,
        origin: &Origin<'_>,
        frames: &mut [Frame],
    ) -> Reached {
        let pc = match frames[0].code_address() {
            CodeAddress::Return(_) => CodeAddress::Return(origin.registers.pc()),
            exact => exact,
        };
        match origin.registers.arch().facts().word {
            8 => self.run::<8>(memo, origin, frames, pc),
            _ => self.run::<4>(memo, origin, frames, pc),
        }
    }

    #[inline(never)]
    fn run<const WORD: usize>(
        &mut self,
        memo: &mut Memo,
        origin: &Origin<'_>,
        frames: &mut [Frame],
        pc: CodeAddress,
    ) -> Reached {
        let &Origin {
            space,
            registers,
            snapshot,
            memory,
        } = origin;
        let (sp, top) = (
            frames[0].sp,
            snapshot.address().saturating_add(snapshot.raw().1 as u64),
        );
        if ![sp, snapshot.address(), top]
            .into_iter()
            .all(stack::is_clear_of_wrap)
        {
            return Reached::nothing(pc);
        }
        let (arch, caches) = (registers.arch(), &mut self.caches);
        caches.windows.enter(Context::new(space, arch));
        let rules = &mut Rules {
            caches,
            memo,
            space,
            arch,
        };
        run::run(
            rules,
            &Stack::<WORD>::new(snapshot, memory, registers),
            frames,
            pc,
        )
    }
}
