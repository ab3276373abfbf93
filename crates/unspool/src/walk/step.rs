//! One step of the plain walk: each strategy in turn, until one gives a caller that can be true.

use super::apply::{Callee, Fault};
use super::find::{Finding, Strategy};
use super::screen::{self, Landing};
use super::site::{Place, Wanted};
use super::{Stop, Walk};
use crate::arch::{Stack, follows_trampoline, thread};
use crate::rule::Rule;
use crate::{CodeAddress, End, Method, Part, Registers};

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
        let arch = self.registers.arch();
        let place = Place::of(self.space, arch, self.address());
        let may_be_trampoline = match &place {
            Ok(Place::Module(site)) => {
                self.exact
                    && arch.facts().lr.is_some()
                    && follows_trampoline(site.main_image(), site.plain())
            }
            Ok(Place::Generated) => true,
            Err(stop) => stop.end == End::ModuleMissing && stop.wanted.is_none(),
        };
        if may_be_trampoline && let Some(result) = self.by_signal_frame() {
            return result;
        }
        let place = place?;
        if let Place::Module(site) = &place
            && self.exact
            && thread::follows_clone(site.main_image(), site.plain())
            && thread::is_child(&self.registers)
        {
            return Err(self.stop(End::Root));
        }
        let mut reason = None;
        for strategy in Strategy::ORDER {
            let here = self.stop(End::BadUnwindInfo);
            let rule = match self.finder.find(arch, place, strategy) {
                Ok(Finding::Rule(rule)) => rule,
                Ok(&Finding::End(end)) => return Err(self.stop(end)),
                Ok(Finding::Nothing) => continue,
                Ok(Finding::Damaged) => {
                    reason = Some(here);
                    continue;
                }
                Err(wanted) => return Err(self.want(wanted)),
            };
            let method = strategy.method(rule);
            let caller = Callee {
                registers: &self.registers,
                memory: self.memory,
                place,
            }
            .caller(rule);
            if let Some(observer) = &mut self.observer {
                observer.tried(place, method, rule);
            }
            match caller
                .map_err(|fault| self.failure(fault))
                .and_then(|to| self.enter(to, method))
            {
                Ok(()) => return Ok(method),
                // A frame pointer that leads nowhere was probably none, and its fault means nothing.
                Err(Failure::Impossible(_)) if method == Method::FramePointer => {}
                Err(Failure::Impossible(stop)) => reason = reason.or(Some(stop)),
                Err(Failure::Final(stop)) => return Err(stop),
            }
        }
        Err(reason.unwrap_or(self.stop(End::NoUnwindInfo)))
    }

    /// Crosses a signal frame whose trampoline has no code to know it by, as when the vdso is missing.
    fn by_signal_frame(&mut self) -> Option<Result<Method, Stop<'a>>> {
        /// A trampoline's length, with a landing pad.
        const TRAMPOLINE: u64 = 12;
        let (registers, memory) = (&self.registers, self.memory);
        let facts = registers.arch().facts();
        let rule = self.signal_rule(registers)?;
        // A handler that has no frame has the same sp, but has not yet gone where its link register points.
        if let Some(link) = facts
            .lr
            .and_then(|lr| registers.slot(lr))
            .filter(|_| self.exact)
        {
            let link = link & registers.address_bits() & !facts.state_bits;
            (registers.pc().wrapping_sub(link) <= TRAMPOLINE).then_some(())?;
        }
        let place = Place::Generated;
        if let Some(observer) = &mut self.observer {
            observer.tried(place, Method::Signal, &rule);
        }
        let caller = Callee {
            registers,
            memory,
            place,
        }
        .caller(&rule)
        .ok()?;
        self.space.lookup(caller.pc())?;
        self.enter(caller, Method::Signal)
            .ok()
            .map(|()| Ok(Method::Signal))
    }

    fn signal_rule(&self, registers: &Registers) -> Option<Rule> {
        let facts = registers.arch().facts();
        facts.signal_frame?(&Stack {
            memory: self.memory,
            sp: registers.sp(),
            word_size: facts.word,
        })
    }

    /// Makes `caller` the current frame, if it can be true.
    fn enter(&mut self, mut caller: Registers, method: Method) -> Result<(), Failure<'a>> {
        let (arch, sp) = (caller.arch(), self.registers.sp());
        let exact = if method == Method::Signal {
            self.switched |= caller.sp().wrapping_sub(sp) > MAX_SIGNAL_FRAME;
            true
        } else {
            // A function that keeps its return address in a register may have no frame.
            let frameless = caller.sp() == sp && (self.exact || caller.pc() != self.registers.pc());
            if caller.sp() <= sp && !frameless {
                return Err(Failure::Impossible(self.stop(End::NoProgress)));
            }
            if method == Method::FramePointer && self.passes_over_frames(caller.sp()) {
                return Err(Failure::Impossible(self.stop(End::NoUnwindInfo)));
            }
            match Place::of(self.space, arch, CodeAddress::Return(caller.pc())) {
                Ok(Place::Module(site))
                    if method == Method::FramePointer
                        && self.finder.closed_calls.contains(&site) =>
                {
                    return Err(Failure::Impossible(self.stop(End::NoUnwindInfo)));
                }
                Ok(Place::Module(site)) => match screen::landing(self.finder, &site) {
                    Ok(Landing::Impossible) => {
                        return Err(Failure::Impossible(self.stop(End::BadUnwindInfo)));
                    }
                    Ok(landing) => landing == Landing::Trampoline,
                    Err(wanted) => return Err(Failure::Final(self.want(wanted))),
                },
                // No call ends at a mapping's first byte, but a page of trampolines may begin with one.
                Err(stop)
                    if stop.end == End::Unmapped
                        && self.space.lookup(caller.pc()).is_some()
                        && self.signal_rule(&caller).is_some() =>
                {
                    true
                }
                Err(stop) if stop.end == End::Unmapped => return Err(Failure::Impossible(stop)),
                // With no code to check it by, the rule's word stands.
                Ok(Place::Generated) | Err(_) => false,
            }
        };
        if exact {
            caller.set_pc(caller.pc() & !arch.facts().state_bits);
        }
        (self.registers, self.exact) = (caller, exact);
        Ok(())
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

    fn want(&self, Wanted(handle): Wanted<'a>) -> Stop<'a> {
        Stop {
            wanted: Some((handle, Part::Debug)),
            ..self.stop(End::ModuleMissing)
        }
    }
}
