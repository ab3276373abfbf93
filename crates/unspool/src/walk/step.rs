//! One full step: it tries each of the lookup's answers in turn, until one gives a caller that passes validation.

use super::apply::{Callee, Fault};
use super::other_stack::is_far;
use super::{Stop, Walk};
use crate::lookup::{CrossCheck, Evidence, Fit, Outcome, ReturnSite};
use crate::module::{Place, Wanted};
use crate::quirks::{self, Question};
use crate::rule::{Columns, EnteredBy, FunctionTag, Recover, ShortRule};
use crate::{CodeAddress, End, Method, Registers};

/// The bytes under sp that the x86-64 ABI keeps for a function. No snapshot has them.
const RED_ZONE: u64 = 128;
/// The usual limit on a whole stack. A CFA that is farther from sp came from a register with garbage in it.
const MAX_FRAME: u64 = 8 << 20;

/// Why a rule gave no caller.
struct Refusal<'a> {
    /// How the walk ends if no other rule does better.
    stop: Option<Stop<'a>>,
    /// The walk ends here, and no other rule is tried.
    is_final: bool,
    why: &'static str,
}

impl<'a> Refusal<'a> {
    fn new(stop: Stop<'a>, why: &'static str) -> Self {
        Self {
            stop: Some(stop),
            is_final: false,
            why,
        }
    }

    fn last(stop: Stop<'a>, why: &'static str) -> Self {
        Self {
            is_final: true,
            ..Self::new(stop, why)
        }
    }

    /// For a speculative rule, whose failure does not affect how the walk ends.
    fn silent(why: &'static str) -> Self {
        Self {
            stop: None,
            is_final: false,
            why,
        }
    }
}

/// A rule that has been applied, with what is needed to validate its result.
struct Trial<'a> {
    place: Place<'a>,
    rule: ShortRule,
    method: Method,
    /// The test of the thread's state that chose the rule, if any did.
    question: Option<Question>,
    function: FunctionTag,
    needs_cross_check: bool,
    /// The caller jumped here, so no call precedes its address.
    is_jumped_to: bool,
}

impl<'a> Walk<'a, '_> {
    /// Moves to the caller, and says how it was found.
    pub(super) fn step(&mut self) -> Result<Method, Stop<'a>> {
        let (arch, here) = (self.registers.arch(), self.stop(End::NoUnwindInfo));
        let want = |wanted| Stop::wanting(wanted, here.address);
        let place = self.space.place(arch, self.address()).map_err(want)?;
        let (mut from, mut reason) = (Evidence::FIRST, None);
        self.memo.counters.full_steps += 1;
        loop {
            if self.observer.is_some() && from <= Evidence::Tables {
                self.report_overridden_row(place, from);
            }
            let answer = self.memo.at(arch, place, from).map_err(want)?;
            from = answer.evidence.next();
            if answer.is_damaged {
                reason = Some(Stop::new(End::BadUnwindInfo, here.address));
            }
            let settled;
            let (rule, question) = match answer.outcome {
                Outcome::Rule(ref rule) => (rule, None),
                Outcome::End(End::NoUnwindInfo) => return Err(reason.unwrap_or(here)),
                Outcome::End(end) => return Err(Stop { end, ..here }),
                // The test may need a register that the fast path did not track.
                Outcome::Ask(_) if self.partial && self.exact => {
                    return Err(self.stop(End::RegisterMissing));
                }
                Outcome::Ask(question) => {
                    settled = question.settle(&self.registers, self.exact, self.memory);
                    match &settled {
                        Some(Ok(rule)) => (rule, Some(question)),
                        &Some(Err(end)) => return Err(Stop { end, ..here }),
                        None => continue,
                    }
                }
            };
            let evidence = answer.evidence;
            let mut trial = Trial {
                place,
                rule: rule.short(arch.facts()),
                method: evidence.method(rule.entered_by),
                question,
                function: answer.function_at(place),
                needs_cross_check: answer.needs_cross_check && self.exact,
                is_jumped_to: quirks::is_lock_stub(rule),
            };
            let (registers, memory) = (&self.registers, self.memory);
            let caller = Callee {
                registers,
                memory,
                place,
            }
            .caller(rule);
            if let Some(observer) = &mut self.observer {
                observer.tried(place, trial.method, rule);
            }
            // OCaml marks its switches as signal frames, so that gdb lets sp fall.
            if question.is_none() && self.has_left_stack(place, trial.rule.cfa, &caller) {
                (trial.rule.entered_by, self.switched) = (EnteredBy::StackSwitch, true);
                trial.method = evidence.method(EnteredBy::StackSwitch);
            }
            let refusal = match caller
                .map_err(|fault| self.refusal(&trial, fault))
                .and_then(|to| self.enter(&trial, to))
            {
                Ok(()) => return Ok(trial.method),
                Err(refusal) => refusal,
            };
            if let Some(observer) = &mut self.observer {
                observer.refused(refusal.why);
            }
            match refusal.stop {
                Some(stop) if refusal.is_final => return Err(stop),
                // A failed frame pointer or speculative rule is no evidence of bad unwind information.
                _ if trial.method == Method::FramePointer || question.is_some() => {}
                stop => reason = reason.or(stop),
            }
        }
    }

    /// Reports to the observer a table's row that code analysis has overridden.
    #[cold]
    fn report_overridden_row(&mut self, place: Place<'a>, from: Evidence) {
        let answer = self.memo.at(self.registers.arch(), place, from);
        if answer.is_ok_and(|answer| answer.evidence > Evidence::Tables)
            && let Some(rule) = place
                .site()
                .and_then(|site| self.memo.lookup.table_rule(&site))
            && let Some(observer) = &mut self.observer
        {
            observer.tried(place, Method::Cfi, &rule);
            observer.refused("the code shows that the row does not hold at this instruction");
        }
    }

    /// Makes `caller` the current frame, if it passes validation.
    fn enter(&mut self, trial: &Trial<'a>, mut caller: Registers) -> Result<(), Refusal<'a>> {
        let (sp, state_bits) = (self.registers.sp(), caller.arch().facts().state_bits);
        let exact = if trial.rule.entered_by == EnteredBy::Signal {
            if trial.question.is_some() && !self.space.is_code(caller.pc()) {
                return Err(Refusal::silent(
                    "what looks like a signal frame leads to no code",
                ));
            }
            // A signal frame is smaller than this distance, so the handler had a stack of its own.
            self.switched |= caller.sp() < sp || is_far(sp, caller.sp());
            true
        } else {
            // A function that keeps its return address in a register may have no frame.
            let is_frameless =
                caller.sp() == sp && (self.exact || caller.pc() != self.registers.pc());
            let may_fall = trial.rule.entered_by == EnteredBy::StackSwitch
                && (self.switched || self.has_all_memory);
            if caller.sp() <= sp && !is_frameless && !may_fall {
                return Err(Refusal::new(
                    self.stop(End::NoProgress),
                    "the caller's frame would not lie above this one",
                ));
            }
            if trial.method == Method::FramePointer && self.passes_over_frames(&caller) {
                return Err(Refusal::silent(
                    "other frames seem to lie between sp and the frame pointer",
                ));
            }
            self.check_return_address(trial, &caller)? == ReturnSite::Trampoline
        };
        if exact {
            caller.set_pc(caller.pc() & !state_bits);
        }
        (self.registers, self.exact) = (caller, exact);
        Ok(())
    }

    /// What lies at the return address in `caller`. It is an error if no function can return there.
    fn check_return_address(
        &mut self,
        trial: &Trial<'a>,
        caller: &Registers,
    ) -> Result<ReturnSite, Refusal<'a>> {
        let (arch, here) = (caller.arch(), self.stop(End::BadUnwindInfo));
        let want = |wanted| {
            Refusal::last(
                Stop::wanting(wanted, here.address),
                "a part of a binary is not loaded",
            )
        };
        let is_wild = trial.question == Some(Question::WildCall);
        let place = self.space.place(arch, CodeAddress::Return(caller.pc()));
        let found = match place {
            Err(wanted) if is_wild => return Err(want(wanted)),
            Ok(Place::Module(site)) if is_wild && self.was_called_from(&site, caller) => {
                self.memo.lookup.return_site(&site).map_err(want)?
            }
            _ if is_wild => {
                return Err(Refusal::silent("nothing shows that a call led to this pc"));
            }
            Ok(Place::Module(_)) if trial.is_jumped_to => ReturnSite::AfterCall,
            Ok(Place::Module(site)) => self.memo.lookup.return_site(&site).map_err(want)?,
            // No call ends at a mapping's first byte, but a page of trampolines may begin with one.
            Ok(Place::Unmapped)
                if self.space.is_code(caller.pc())
                    && Question::SignalFrame
                        .settle(caller, false, self.memory)
                        .is_some() =>
            {
                ReturnSite::Trampoline
            }
            Ok(Place::Unmapped) => {
                if let (0, Place::Module(site)) = (caller.pc(), trial.place)
                    && trial.method != Method::FramePointer
                    && self.memo.lookup.is_root_at_zero(&site).map_err(want)?
                {
                    return Err(Refusal::last(
                        Stop {
                            end: End::Root,
                            ..here
                        },
                        "a thread began here, with no return address",
                    ));
                }
                let address = caller.pc() & !arch.facts().state_bits;
                return Err(Refusal::new(
                    Stop::new(End::Unmapped, address),
                    "the return address is not in executable memory",
                ));
            }
            // There is no code to validate the address against, so the rule is trusted.
            Ok(Place::Generated | Place::Missing) | Err(Wanted(..)) => ReturnSite::AfterCall,
        };
        if found == ReturnSite::Impossible {
            return Err(Refusal::new(here, "no call precedes the return address"));
        }
        let mut called = FunctionTag::ANY;
        if let Ok(Place::Module(site)) = place
            && found == ReturnSite::AfterCall
            && trial.rule.entered_by == EnteredBy::Call
            && !(is_wild || trial.is_jumped_to)
        {
            called = self.memo.called(&site, trial.function).map_err(want)?;
            let lookup = &mut self.memo.lookup;
            if !called.admits(trial.function)
                && !trial
                    .place
                    .site()
                    .is_some_and(|own| lookup.is_in_cold_part(&own))
            {
                // A trampoline may happen to follow a function that ends in a call.
                return match lookup.return_site_without_call(&site).map_err(want)? {
                    ReturnSite::Trampoline => Ok(ReturnSite::Trampoline),
                    _ => Err(Refusal::new(
                        here,
                        "the call before the return address cannot have led here",
                    )),
                };
            }
        }
        match self.is_row_false(trial, called).map_err(want)? {
            true => Err(match place {
                // How far the row is cross-checked depends on the caller's call instruction, so its binary is needed first.
                Err(wanted) => want(wanted),
                Ok(_) => Refusal::new(
                    here,
                    "the code moves sp in a way that the CFI does not describe",
                ),
            }),
            false => Ok(found),
        }
    }

    /// Whether the code contradicts the CFI row at a pc. `called` is the target of the call that the row led to.
    fn is_row_false(&mut self, trial: &Trial<'a>, called: FunctionTag) -> Result<bool, Wanted<'a>> {
        let (arch, rule) = (self.registers.arch(), &trial.rule);
        let (true, Some(site), Some(offset)) = (
            trial.needs_cross_check,
            trial.place.site(),
            rule.cfa.offset_from(arch.facts().sp),
        ) else {
            return Ok(false);
        };
        let in_register = matches!(rule.return_address, Recover::Register { .. });
        let check = CrossCheck::needed(trial.function, in_register, called);
        let fit = check.map_or(Fit::Good, |check| {
            self.memo.lookup.cross_check(&site, offset, 0..0, check)
        });
        if fit == Fit::Good {
            return Ok(false);
        }
        let answer = self.memo.at(arch, trial.place, Evidence::Code)?;
        Ok(match (&answer.outcome, answer.evidence) {
            (Outcome::Rule(code), Evidence::Code) => code.cfa != rule.cfa,
            _ => fit == Fit::Bad,
        })
    }

    fn refusal(&self, trial: &Trial<'a>, fault: Fault) -> Refusal<'a> {
        let (sp, facts) = (self.registers.sp(), self.registers.arch().facts());
        let at = match fault {
            _ if trial.question.is_some() => {
                return Refusal::silent("the stack does not hold such a frame");
            }
            Fault::Unreadable(at) => at,
            // The fast path may just not have tracked the register. In that case the walk restarts with full steps.
            Fault::RegisterMissing => {
                let refusal = Refusal::new(
                    self.stop(End::RegisterMissing),
                    "it needs a register whose value is not known",
                );
                return Refusal {
                    is_final: self.partial,
                    ..refusal
                };
            }
            Fault::Damaged => {
                return Refusal::new(self.stop(End::BadUnwindInfo), "its expression is damaged");
            }
        };
        // `snapshot_exhausted` promises that a larger snapshot would have gone on.
        let (other_stack, is_off_stack) =
            (Stop::new(End::StackSwitch, at), at < sp || is_far(sp, at));
        let is_garbage = match trial.method {
            Method::FramePointer => is_off_stack || !at.is_multiple_of(facts.word.into()),
            _ => trial.rule.cfa.offset_from(facts.sp).is_none() && at.abs_diff(sp) > MAX_FRAME,
        };
        if self.switched {
            Refusal::last(other_stack, "it reads a stack that is not at hand")
        } else if trial.rule.entered_by == EnteredBy::StackSwitch && is_off_stack {
            Refusal::new(other_stack, "it reads a stack that is not at hand")
        } else if is_garbage {
            Refusal::new(
                self.stop(End::BadUnwindInfo),
                "its register does not point into this stack",
            )
        } else if at >= sp {
            Refusal::last(
                Stop::new(End::SnapshotExhausted, at),
                "it reads beyond the snapshot",
            )
        } else if sp - at <= RED_ZONE {
            Refusal::new(
                self.stop(End::RegisterMissing),
                "the value is in the red zone, which the snapshot lacks",
            )
        } else {
            Refusal::new(self.stop(End::NoProgress), "it reads below sp")
        }
    }
}
