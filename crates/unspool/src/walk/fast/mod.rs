//! The hot loop: packed rules over a snapshot. It gives exactly what full steps would, and hands
//! over to them wherever it cannot be sure of that.

mod cache;
mod confirm;
mod history;
mod rows;
mod rules;
mod run;
mod stack;
mod windows;

pub(crate) use run::Reached;

use crate::rule::Packed;
use crate::walk::memo::Memo;
use crate::{AddressSpace, Arch, CodeAddress, End, Frame, Method, Registers, Snapshot};
use history::History;
use rules::{Caches, Rules};
use stack::Stack;
use windows::{Context, Spaces};

/// What packed rules start from.
#[derive(Clone, Copy)]
pub(crate) struct Origin<'a> {
    pub space: &'a AddressSpace,
    pub registers: &'a Registers,
    pub snapshot: Snapshot<'a>,
}

impl Origin<'_> {
    /// The registers that packed rules tracked, from the first of these frames to the last, which is at `pc`.
    pub fn registers_at(self, frames: &[Frame], pc: u64) -> Registers {
        let (start, arch) = (self.registers, self.registers.arch());
        let fp = match arch.facts().word {
            8 => Stack::<8>::new(self.snapshot, start).fp(frames),
            _ => Stack::<4>::new(self.snapshot, start).fp(frames),
        };
        let mut registers = Registers::new(arch, pc, frames[frames.len() - 1].sp);
        registers.set_pointer_auth_mask(!start.address_bits());
        registers.set_slot(arch.facts().fp, fp);
        registers
    }
}

pub(crate) struct FastPath {
    caches: Caches,
    spaces: Spaces,
    history: History,
    /// How many snapshots have been prefetched and not yet walked.
    ahead: u8,
}

impl FastPath {
    pub fn new() -> Self {
        Self {
            caches: Caches::new(),
            spaces: Spaces::new(),
            history: History::new(),
            ahead: 0,
        }
    }

    /// Starts loading what a walk of this snapshot is likely to read.
    #[inline]
    pub fn prefetch(&mut self, snapshot: Snapshot<'_>) {
        self.ahead = self.ahead.saturating_add(1);
        self.history.prefetch(snapshot);
    }

    /// Walks from the sampled frame, for as long as packed rules last.
    #[inline(always)]
    pub fn start(&mut self, memo: &mut Memo, origin: Origin<'_>, frames: &mut [Frame]) -> Reached {
        match self.ahead.checked_sub(1) {
            Some(ahead) => self.ahead = ahead,
            None => self.history.prefetch(origin.snapshot),
        }
        let (registers, arch) = (origin.registers, origin.registers.arch());
        let (pc, sp) = (registers.pc() & !arch.facts().state_bits, registers.sp());
        frames[0] = Frame::at(CodeAddress::Exact(pc), sp, Method::Sampled);
        let reached = match arch.facts().word {
            8 => self.run::<8>(memo, origin, frames, CodeAddress::Exact(pc)),
            _ => self.resume(memo, origin, frames),
        };
        match reached.foretold {
            _ if reached.end.is_none() => {}
            Some(position) => self.history.note(sp, position),
            None => self.remember(origin.space, arch, &frames[..reached.count], reached.end),
        }
        reached
    }

    /// Adds to the first of the `frames`, which has the origin's registers.
    #[inline(never)]
    pub fn resume(&mut self, memo: &mut Memo, origin: Origin<'_>, frames: &mut [Frame]) -> Reached {
        let pc = match frames[0].code_address() {
            CodeAddress::Return(_) => CodeAddress::Return(origin.registers.pc()),
            exact => exact,
        };
        match origin.registers.arch().facts().word {
            8 => self.run::<8>(memo, origin, frames, pc),
            _ => self.run::<4>(memo, origin, frames, pc),
        }
    }

    /// Lets a finished walk predict later ones. An `end` is given if a packed rule led to it.
    #[inline(never)]
    pub fn remember(
        &mut self,
        space: &AddressSpace,
        arch: Arch,
        frames: &[Frame],
        end: Option<End>,
    ) {
        let ending = end.map_or(Packed::FULL, Packed::ending);
        let callers = &frames[1..];
        let position = self.history.add(Context::new(space, arch), callers, ending);
        // A frame's callers depend on the pieces of generated code if it or any of them lies in such code.
        if space.code_version() != 0 {
            let depends = |frame: &Frame| space.depends_on_pieces(frame.lookup_address());
            let outer = callers.iter().rev().take_while(|frame| !depends(frame));
            let context = Context::with_pieces(space, arch);
            self.history.narrow(position, outer.count(), context);
        }
        self.history.note(frames[0].sp, position);
    }

    #[inline(always)]
    fn run<const WORD: usize>(
        &mut self,
        memo: &mut Memo,
        Origin {
            space,
            registers,
            snapshot,
        }: Origin<'_>,
        frames: &mut [Frame],
        pc: CodeAddress,
    ) -> Reached {
        let top = snapshot
            .address()
            .saturating_add(snapshot.bytes().len() as u64);
        if !run::is_clear_of_wrap(frames[0].sp) || !run::is_clear_of_wrap(top) {
            return Reached {
                count: 1,
                end: None,
                address: pc.address(),
                foretold: None,
            };
        }
        let arch = registers.arch();
        let rules = &mut Rules {
            caches: &mut self.caches,
            windows: self.spaces.get(space, arch),
            memo,
            space,
            arch,
        };
        run::run(
            rules,
            &self.history,
            &Stack::<WORD>::new(snapshot, registers),
            frames,
            pc,
        )
    }
}
