//! Frames whose caller is on another stack, because their own code moved sp there.

use super::Walk;
use super::apply::Fault;
use crate::module::Place;
use crate::quirks::go;
use crate::rule::Cfa;
use crate::sources::code::leaves_stack;
use crate::{Frame, Method, Registers};

/// Whether an address is too far from sp to be in an ordinary frame there.
#[inline]
pub(super) fn is_far(sp: u64, address: u64) -> bool {
    address.abs_diff(sp) > 1 << 16
}

/// The most searches for a repeated frame in one walk. Each switch of stacks takes one or two.
const MAX_SEARCHES: u32 = 4096;

/// Detects cycles: a frame with the address and sp of an earlier one. There can be none while sp only rises.
pub(crate) struct Cycles {
    /// The lowest sp of an earlier frame that lies above the current one.
    ceiling: u64,
    searches: u32,
}

impl Cycles {
    pub const NONE: Self = Self {
        ceiling: u64::MAX,
        searches: 0,
    };

    /// Whether sp has ever moved down, so that a cycle is possible.
    pub fn has_fallen(&self) -> bool {
        self.searches > 0
    }

    /// Whether `frame`, which is to follow the `earlier` ones, may be one of them.
    #[inline]
    pub fn is_closed_by(&mut self, frame: &Frame, earlier: &[Frame]) -> bool {
        if earlier
            .last()
            .is_none_or(|last| (last.sp..self.ceiling).contains(&frame.sp))
        {
            return false;
        }
        self.searches += 1;
        let above = earlier.iter().map(|old| old.sp).filter(|&sp| sp > frame.sp);
        self.ceiling = above.min().unwrap_or(u64::MAX);
        self.searches > MAX_SEARCHES
            || earlier
                .iter()
                .any(|old| (old.address, old.sp) == (frame.address, frame.sp))
    }
}

impl Walk<'_, '_> {
    /// Whether a rule with this `cfa` led to another stack, where it found the `caller` or failed to.
    ///
    /// Two signs are required: the caller's sp is distant or lower, and the function has an instruction that loads sp from
    /// elsewhere. A large `alloca`, a wrong rule or a garbage frame pointer shows only the first.
    pub(super) fn has_left_stack(
        &self,
        place: Place<'_>,
        cfa: Cfa,
        caller: &Result<Registers, Fault>,
    ) -> bool {
        let sp = self.registers.sp();
        let reached = match caller {
            Ok(caller) => caller.sp(),
            &Err(Fault::Unreadable(address)) => address,
            Err(_) => return false,
        };
        let Some(site) = place.site().filter(|_| is_far(sp, reached) || reached < sp) else {
            return false;
        };
        cfa.offset_from(site.main.arch().facts().sp).is_none()
            && leaves_stack(site.walked_image(), site.instruction())
    }

    /// Goes on from the last of the `frames`, which is known to switch stacks, if its runtime has kept
    /// the caller in memory that can be read.
    pub(super) fn cross(&mut self, frames: &[Frame]) -> Option<Method> {
        if !self.has_all_memory {
            return None;
        }
        let (arch, address) = (self.registers.arch(), self.address());
        let site = self.space.place(arch, address).ok()?.site()?;
        let switch = go::Switch {
            table: site.main.image().go_table()?,
            call: site.instruction(),
            bias: address.address().wrapping_sub(site.address.address()),
            registers: &self.registers,
            memory: self.memory,
            frames,
        };
        let caller = switch.caller()?;
        self.space.is_code(caller.pc()).then_some(())?;
        (self.registers, self.exact) = (caller, false);
        Some(Method::Cfi)
    }
}
