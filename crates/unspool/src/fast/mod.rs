//! The hot loop: packed rules over a snapshot. It gives exactly what full steps would, and hands
//! over to them wherever it cannot be sure of that.

mod cache;
mod confirm;
mod history;
mod packed;
mod resolve;
mod rows;
mod rules;
mod run;
mod stack;
mod windows;

use alloc::boxed::Box;

pub(crate) use packed::{Kind, Packed};

use crate::walk::find::Finder;
use crate::{AddressSpace, CodeAddress, End, Frame, Method, Registers, Snapshot};
use history::History;
use rules::{Caches, Rules};
use windows::{Context, Spaces};

/// A walk that the fast path finished.
#[derive(Clone, Copy)]
pub(crate) struct Done {
    pub count: usize,
    pub end: End,
    pub address: u64,
}

/// The last frame that the fast path reached, whose caller a full step must find.
#[derive(Clone, Copy)]
pub(crate) struct Handover {
    pub count: usize,
    pc: u64,
    sp: u64,
    fp: Option<u64>,
}

impl Handover {
    /// The registers that the fast path tracked.
    pub fn registers(&self, start: &Registers) -> Registers {
        let mut registers = Registers::new(start.arch(), self.pc, self.sp);
        registers.set_pointer_auth_mask(!start.address_bits());
        registers.set_slot(start.arch().facts().fp, self.fp);
        registers
    }
}

pub(crate) struct FastPath {
    caches: Caches,
    spaces: Spaces,
    history: History,
}

impl FastPath {
    /// A fast path for an unwinder whose buffer is like `frames`.
    pub fn new(frames: &[Frame]) -> Self {
        Self {
            caches: Caches::new(),
            spaces: Spaces::new(),
            history: History::new(frames),
        }
    }

    /// Starts a walk, with the sampled frame in `frames`.
    #[inline]
    pub fn begin(
        &mut self,
        space: &AddressSpace,
        registers: &Registers,
        frames: &mut Box<[Frame]>,
    ) {
        let (arch, sp) = (registers.arch(), registers.sp());
        self.history.begin(
            Context::new(space, arch),
            registers.address_bits(),
            sp,
            frames,
        );
        let pc = registers.pc() & !arch.facts().state_bits;
        frames[0] = Frame::at(CodeAddress::Exact(pc), sp, Method::Sampled);
    }

    /// Adds to the first `count` frames, the last of which has these registers.
    #[inline]
    pub fn run(
        &mut self,
        finder: &mut Finder,
        space: &AddressSpace,
        registers: &Registers,
        snapshot: Snapshot<'_>,
        frames: &mut [Frame],
        count: usize,
    ) -> Result<Done, Handover> {
        let arch = registers.arch();
        let windows = self.spaces.get(Context::new(space, arch));
        let rules = &mut Rules {
            caches: &mut self.caches,
            windows,
            finder,
            space,
            arch,
        };
        let predicted = self.history.predicted();
        match arch.facts().word {
            8 => run::run::<8>(rules, predicted, registers, snapshot, frames, count),
            _ => run::run::<4>(rules, predicted, registers, snapshot, frames, count),
        }
    }

    /// Ends a walk that left `count` frames, and that the fast path took to a root if `complete`.
    #[inline]
    pub fn finish(&mut self, count: usize, complete: bool) {
        self.history.finish(count, complete);
    }
}
