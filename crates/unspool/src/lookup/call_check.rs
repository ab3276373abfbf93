//! Whether the call before a return address can have led to the frame below it.
//!
//! A rule can give a true return address that is not this frame's: CFI is false at a call, a precise event's registers
//! are later than its pc, libgcc is halfway through installing a handler's registers, or generated code has left an
//! outer function's frame pointer in place. Most such addresses follow a direct call of some other function, which has
//! no jump that leads to this one. Tests: `call_check`.

use core::ops::Range;

use super::{Answer, CrossCheck, Lookup};
use crate::module::{Place, Site, Wanted};
use crate::rule::{CodeAddress, FunctionTag, Packed};
use crate::sources::code;

/// The most jump targets that are followed from one call.
pub(super) const MAX_JUMPS: usize = 256;

impl<R> Answer<R> {
    /// The function that holds the place that this is the answer for.
    #[inline(always)]
    pub fn function_at(&self, place: Place<'_>) -> FunctionTag {
        let start = match (
            place.site().filter(|site| !site.main.is_generated),
            self.entry,
        ) {
            (Some(site), None) => start_of(&site),
            (site, entry) => site.and(entry),
        };
        start.map_or(FunctionTag::UNBOUNDED, FunctionTag::of)
    }

    /// Its packed `rule`, with what the checks need.
    #[inline(always)]
    pub fn mark(&self, rule: Packed, place: Place<'_>) -> Packed {
        let pending = if self.needs_cross_check {
            CrossCheck::ALL_BITS
        } else {
            0
        };
        rule.with_function(self.function_at(place))
            .with_pending(pending)
    }
}

#[inline(never)]
fn start_of(site: &Site<'_>) -> Option<u64> {
    Some(site.walked_image().extent(site.instruction())?.start)
}

/// The target of the direct call before a return address, with its state bits. A stub may lead anywhere, and a JIT
/// compiler patches its calls.
#[inline]
fn target_of(site: &Site<'_>) -> Option<u64> {
    let (image, address) = (site.main.image(), site.address.address());
    let target = match image.arch().facts().call_target {
        _ if site.main.is_generated => None,
        Some(target) => target(image.code_before(address), address),
        None => code::direct_call(image, address),
    };
    target.filter(|&target| !image.is_in_stub(target))
}

impl Lookup {
    /// The target of the call before a return address, if that call is checked.
    #[inline]
    pub fn call_target(&self, site: &Site<'_>) -> Option<u64> {
        self.scratch.code.as_ref().and_then(|_| target_of(site))
    }

    /// The function that the call before a return address entered.
    #[inline]
    pub fn called_at(&self, site: &Site<'_>) -> FunctionTag {
        FunctionTag::of_call(self.call_target(site), site.main.arch())
    }

    /// For a call whose `target` is another function than the `callee`: the callee, if jumps lead there, or
    /// [`OPEN`](FunctionTag::OPEN), if they may lead anywhere. Else it is what [`called_at`](Self::called_at) gives.
    #[cold]
    pub fn follow_call<'a>(
        &mut self,
        site: &Site<'a>,
        target: u64,
        callee: FunctionTag,
    ) -> Result<FunctionTag, Wanted<'a>> {
        let (main, state_bits) = (site.main.image(), site.main.arch().facts().state_bits);
        if main.code(target).is_empty() {
            return Ok(FunctionTag::OPEN);
        }
        let (start, is_unbounded) = (target & !state_bits, callee == FunctionTag::UNBOUNDED);
        let is_callee = |piece: &Range<u64>| FunctionTag::of(piece.start) == callee;
        let mut search = |image| {
            code::quick_reach(
                &mut self.scratch,
                &mut self.worklist,
                image,
                target,
                &is_callee,
            )
        };
        let (mut image, mut reach) = (main, search(main));
        let unbounded = reach.map_or(main.extent(start).is_none().then_some(start), |it| {
            it.unbounded
        });
        // Symbols may bound what the table does not. A small hole in a large table is no reason to load them.
        if let Some(address) = unbounded.filter(|&address| !main.is_in_hole(address)) {
            // Nor is a callee whose rule may not have needed them.
            if is_unbounded {
                return Ok(callee);
            }
            image = Site {
                address: CodeAddress::Exact(address),
                ..*site
            }
            .whole_image()?;
            reach = search(image);
        }
        Ok(match reach.filter(|_| !image.is_generated()) {
            Some(reach) if reach.found.is_some() => callee,
            Some(reach) if !reach.open && !reach.imports => {
                match reach.has_switch && is_unbounded {
                    // An interpreter may enter generated code by a computed jump, and keep its frame.
                    true => callee,
                    false => FunctionTag::of(start),
                }
            }
            _ => FunctionTag::OPEN,
        })
    }

    /// Whether a site lies in a cold part of a function, to which no jump need lead that can be followed.
    pub fn is_in_cold_part(&mut self, site: &Site<'_>) -> bool {
        !site.main.is_generated
            && code::is_cold_part(&mut self.scratch, site.walked_image(), site.instruction())
    }
}
