//! One step of the plain walk: each answer of the lookup in turn, until one gives a caller that can be true.

use super::apply::{Callee, Fault};
use super::{Stop, Walk};
use crate::lookup::{Evidence, Outcome, ReturnSite};
use crate::module::{Place, Wanted};
use crate::quirks::Question;
use crate::rule::EnteredBy;
use crate::{CodeAddress, End, Method, Registers};

/// A signal frame is smaller than this, so an interrupted sp that is farther is on another stack.
const MAX_SIGNAL_FRAME: u64 = 1 << 16;

/// Why a rule gave no caller.
enum Failure<'a> {
    /// Nothing can go further.
    Final(Stop<'a>),
    /// The rule cannot be right, or cannot be followed. Another may do better.
    Impossible(Stop<'a>),
}

impl<'a> Walk<'a, '_> {
    /// Moves to the caller, and says how it was found.
    pub(super) fn step(&mut self) -> Result<Method, Stop<'a>> {
        let (arch, here) = (self.registers.arch(), self.stop(End::NoUnwindInfo));
        let want = |wanted| Stop::wanting(wanted, here.address);
        let place = Place::of(self.space, arch, self.address()).map_err(want)?;
        let (mut from, mut reason) = (Evidence::FIRST, None);
        loop {
            let answer = self.memo.at(arch, place, from).map_err(want)?;
            let evidence = answer.evidence;
            from = evidence.next();
            if answer.is_damaged {
                reason = Some(Stop::new(End::BadUnwindInfo, here.address));
            }
            let settled;
            let rule = match answer.outcome {
                Outcome::Rule(ref rule) => rule,
                Outcome::End(End::NoUnwindInfo) => return Err(reason.unwrap_or(here)),
                Outcome::End(end) => return Err(Stop { end, ..here }),
                // The answer may lie in a register that packed rules have skipped.
                Outcome::Ask(_) if self.partial && self.exact => {
                    return Err(self.stop(End::RegisterMissing));
                }
                Outcome::Ask(question) => {
                    settled = question.settle(&self.registers, self.exact, self.memory);
                    match &settled {
                        Some(Ok(rule)) => rule,
                        &Some(Err(end)) => return Err(Stop { end, ..here }),
                        None => continue,
                    }
                }
            };
            let (mut method, cfa) = (evidence.method(rule.entered_by), rule.cfa);
            let (registers, memory) = (&self.registers, self.memory);
            let caller = Callee {
                registers,
                memory,
                place,
            }
            .caller(rule);
            if let Some(observer) = &mut self.observer {
                observer.tried(place, method, rule);
            }
            // What only looked like a signal frame is none, unless it leads to code.
            let leads_to_code = |caller: &Registers| self.space.lookup(caller.pc()).is_some();
            if evidence == Evidence::Thread && !caller.as_ref().is_ok_and(leads_to_code) {
                continue;
            }
            let is_switch = self.has_left_stack(place, cfa, &caller);
            if is_switch {
                // OCaml marks its switches as signal frames, so that gdb lets sp fall.
                method = evidence.method(EnteredBy::StackSwitch);
                self.switched = true;
            }
            match caller
                .map_err(|fault| self.failure(fault))
                .and_then(|to| self.enter(to, method, is_switch))
            {
                Ok(()) => return Ok(method),
                // A frame pointer that leads nowhere was probably none, and its fault means nothing.
                Err(Failure::Impossible(_)) if method == Method::FramePointer => {}
                Err(Failure::Impossible(stop)) => reason = reason.or(Some(stop)),
                Err(Failure::Final(stop)) => return Err(stop),
            }
        }
    }

    /// Makes `caller` the current frame, if it can be true.
    fn enter(
        &mut self,
        mut caller: Registers,
        method: Method,
        is_switch: bool,
    ) -> Result<(), Failure<'a>> {
        let (arch, sp) = (caller.arch(), self.registers.sp());
        let exact = if method == Method::Signal {
            self.switched |= caller.sp().wrapping_sub(sp) > MAX_SIGNAL_FRAME;
            true
        } else {
            // A function that keeps its return address in a register may have no frame.
            let frameless = caller.sp() == sp && (self.exact || caller.pc() != self.registers.pc());
            if caller.sp() <= sp && !frameless && !is_switch {
                return Err(Failure::Impossible(self.stop(End::NoProgress)));
            }
            if method == Method::FramePointer && self.passes_over_frames(&caller) {
                return Err(Failure::Impossible(self.stop(End::NoUnwindInfo)));
            }
            self.is_trampoline(&caller, method)?
        };
        if exact {
            caller.set_pc(caller.pc() & !arch.facts().state_bits);
        }
        (self.registers, self.exact) = (caller, exact);
        Ok(())
    }

    /// Whether the return address in `caller` is the start of a trampoline, and not the end of a call. It
    /// is an error if it can be neither.
    fn is_trampoline(&mut self, caller: &Registers, method: Method) -> Result<bool, Failure<'a>> {
        let (arch, here) = (caller.arch(), self.stop(End::NoUnwindInfo));
        match Place::of(self.space, arch, CodeAddress::Return(caller.pc())) {
            Ok(Place::Module(site))
                if method == Method::FramePointer && self.memo.call_stays_in_module(&site) =>
            {
                Err(Failure::Impossible(here))
            }
            Ok(Place::Module(site)) => match self.memo.lookup.return_site(&site) {
                Ok(ReturnSite::Impossible) => {
                    Err(Failure::Impossible(self.stop(End::BadUnwindInfo)))
                }
                Ok(site) => Ok(site == ReturnSite::Trampoline),
                Err(wanted) => Err(Failure::Final(Stop::wanting(wanted, here.address))),
            },
            // No call ends at a mapping's first byte, but a page of trampolines may begin with one.
            Ok(Place::Unmapped)
                if self.space.lookup(caller.pc()).is_some()
                    && Question::SignalFrame
                        .settle(caller, false, self.memory)
                        .is_some() =>
            {
                Ok(true)
            }
            Ok(Place::Unmapped) => {
                let address = caller.pc() & !arch.facts().state_bits;
                Err(Failure::Impossible(Stop::new(End::Unmapped, address)))
            }
            // With no code to check it by, the rule's word stands.
            Ok(Place::Generated | Place::Missing) | Err(Wanted(..)) => Ok(false),
        }
    }

    fn failure(&self, fault: Fault) -> Failure<'a> {
        match fault {
            Fault::Unreadable(at) if self.switched => {
                Failure::Final(Stop::new(End::StackSwitch, at))
            }
            Fault::Unreadable(at) if at < self.registers.sp() => {
                Failure::Impossible(Stop::new(End::SnapshotExhausted, at))
            }
            Fault::Unreadable(at) => Failure::Final(Stop::new(End::SnapshotExhausted, at)),
            // The register may only have been skipped, in which case the walk starts again.
            Fault::RegisterMissing if self.partial => {
                Failure::Final(self.stop(End::RegisterMissing))
            }
            Fault::RegisterMissing => Failure::Impossible(self.stop(End::RegisterMissing)),
            Fault::Damaged => Failure::Impossible(self.stop(End::BadUnwindInfo)),
        }
    }
}
