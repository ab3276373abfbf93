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

impl Walk<'_, '_> {
    /// Whether a rule with this `cfa` led to another stack, where it found the `caller` or failed to.
    ///
    /// It takes both the distance and the instruction that made the switch. A large `alloca` has only
    /// the first, and a false rule or a garbage frame pointer can give any distance.
    pub(super) fn has_left_stack(
        &self,
        place: Place<'_>,
        cfa: Cfa,
        caller: &Result<Registers, Fault>,
    ) -> bool {
        let reached = match caller {
            Ok(caller) => caller.sp(),
            &Err(Fault::Unreadable(address)) => address,
            Err(_) => return false,
        };
        let Some(site) = place
            .site()
            .filter(|_| is_far(self.registers.sp(), reached))
        else {
            return false;
        };
        // The lookup has asked for the debug part, unless the main part has an entry here.
        let (main, address) = (site.main.image(), site.instruction());
        let image = match main.table_entry(address) {
            Some(_) => main,
            None if main.is_in_hole(address) => main,
            None => site.whole_image().unwrap_or(main),
        };
        cfa.offset_from(main.arch().facts().sp).is_none() && leaves_stack(image, address)
    }

    /// Goes on from the last of the `frames`, which is known to switch stacks, if its runtime has kept
    /// the caller in memory that can be read.
    pub(super) fn cross(&mut self, frames: &[Frame]) -> Option<Method> {
        if self.exact || !self.has_all_memory {
            return None;
        }
        let (arch, address) = (self.registers.arch(), self.address());
        let site = Place::of(self.space, arch, address).ok()?.site()?;
        let switch = go::Switch {
            table: site.main.image().go_table()?,
            call: site.instruction(),
            bias: address.address().wrapping_sub(site.address.address()),
            registers: &self.registers,
            memory: self.memory,
            frames,
        };
        let caller = switch.caller()?;
        self.space.lookup(caller.pc())?;
        self.registers = caller;
        Some(Method::Cfi)
    }
}
