//! The ways in which a path leaves its function, and what each says of the frame.

use super::calls::Correction;
use super::state::{Slot, Suspect};
use super::value::{Base, Symbol, Value};
use super::{Frame, Goal, Pass, Start, State, Step};
use crate::rule::{Cfa, Recover, Rule};
use crate::sources::code::ir::{Flow, Instruction, Position};
use crate::sources::code::isa::riscv64;
use crate::sources::code::rows::Mark;
use crate::sources::code::{registers_in, to_return};
use crate::{Arch, Role};

/// The farthest that a jump is taken to stay in its function, with a frame and without one. Cold parts lie further away.
const MAX_SPAN: u64 = 16 << 10;
const MAX_FRAMELESS_SPAN: u64 = 4 << 10;
/// How many more instructions are executed once a return has given a rule, to find paths that disagree.
const STEPS_AFTER_ANSWER: u32 = 150;

impl Pass<'_> {
    /// Follows a direct jump, which may lead to another function, and leaves the state as it was.
    pub(super) fn jump(
        &mut self,
        state: &mut State,
        at: Position,
        target: Position,
        always: bool,
    ) -> Step {
        if !state.path.from_start || self.bounds.contains(&target.address) && !state.path.has_left {
            return self.edge(state, target, None);
        }
        let (program, had_left, suspect) = (self.program, state.path.has_left, state.path.suspect);
        let is_millicode = program.image.arch() == Arch::Riscv64
            && matches!(state.get(riscv64::ALTERNATE_LINK), Value::Address(_));
        self.seen.enters_millicode |= is_millicode;
        state.forget_popped(program);
        let (origin, to, call) = (self.origin.address, target.address, at.address as u32);
        let is_near = |span| (origin..at.address.saturating_add(span)).contains(&to);
        // GCC points an unreachable branch at an empty cold part, and so at any function that follows. With a frame it is
        // corrected like a call that never returns. After a tail call, that function's return would validate a false start.
        let is_far = to.abs_diff(at.address) > MAX_SPAN;
        let known = origin..=self.seen.extent.max(origin).saturating_add(MAX_SPAN);
        if self.bounds.contains(&to) {
            state.path.has_left = false;
        } else if !always && (is_far && had_left || self.is_past_function(target))
            || self.arena.corrections.contains(&(call, Correction::Never))
        {
            return Ok(());
        } else if state.sp(program) == Some(program.first_sp()) && !is_millicode {
            let is_cold = (program.image.function(to)).is_some_and(|it| it.role == Role::Fragment);
            if !is_cold && program.role_at(to).is_some() && target != self.origin {
                return if always {
                    self.tail_call(state, at)
                } else {
                    Ok(())
                };
            }
            let is_outside =
                !self.bounds.is_empty() || !self.has_rows && !is_near(MAX_FRAMELESS_SPAN);
            state.path.has_left |= is_outside && !is_cold;
        } else if is_far && !always {
            let height = self.height(state.sp(program));
            state.path.suspect = Some(Suspect { call, height });
        } else if is_near(MAX_SPAN) && known.contains(&at.address) && !had_left {
            self.seen.extent = self.seen.extent.max(to);
        }
        let result = self.edge(state, target, None);
        (state.path.has_left, state.path.suspect) = (had_left, suspect);
        result
    }

    /// Compilers point unreachable branches and switch cases at the first byte past the function.
    pub(super) fn is_past_function(&self, target: Position) -> bool {
        !self.bounds.is_empty()
            && target.address == self.bounds.end
            && self.program.role_at(target.address).is_none()
    }

    /// Records an indirect jump with unknown targets, such as an interpreter's dispatch to its next handler.
    pub(super) fn note_dispatch(&mut self, state: &State) {
        let program = self.program;
        let has_frame = state.sp(program) != Some(program.first_sp());
        match &self.arena.at_dispatch {
            _ if self.claims.is_some() => self.seen.dispatches = true,
            Some(first) if self.has_rows && !state.path.has_left => {
                let is_framed = first.has_frame_record(program) && state.has_frame_record(program);
                let is_intact = is_framed || state.sp(program) == first.sp(program);
                self.seen.intact |= is_intact;
                self.seen.contradicted |= !is_intact;
            }
            None if has_frame && !state.path.has_left => {
                (self.arena.at_dispatch, self.seen.dispatches) = (Some(state.clone()), true)
            }
            _ => self.seen.frameless_jump |= state.is_untouched(program),
        }
    }

    /// Records whether an instruction uses an existing frame, as an interpreter's handler does. A new function builds its
    /// own before it calls or writes a callee-saved register, and never computes with its caller's value of one.
    #[inline(never)]
    pub(super) fn note_ownership(&mut self, state: &State, instruction: &Instruction) {
        let (program, seen) = (self.program, &mut self.seen);
        let (preserved, written) = (u64::from(program.isa.preserved), instruction.writes());
        let inherited = (preserved & !seen.written) * u64::from(instruction.flow != Flow::Padding);
        seen.owns_frame = seen.owns_frame
            || instruction.has(|op| op.sources() & inherited != 0)
            || state.sp(program) == self.arena.seed.sp(program)
                && (written & preserved != 0 || instruction.is_call());
        seen.written |= written;
    }

    /// Whether a path has reached code that an earlier pass gave rows. Records whether its state agrees with them.
    pub(super) fn meets_rows(&mut self, state: &State, to: Position, called: Option<u64>) -> bool {
        let rows = &self.arena.rows;
        let error = match rows.at_last(to.address).0 {
            Mark::Unreached => return false,
            Mark::Frame(frame) => state.error_of(self.program, rows.frame(frame).cfa),
            Mark::Holds if state.path.mark == Mark::Holds => Some(0),
            Mark::Holds if called.is_none() => {
                self.note_false_row(to.address, state.frame(self.program));
                None
            }
            _ => None,
        };
        if called.is_none() {
            self.seen.intact |= error == Some(0);
            self.seen.owns_frame |= error == Some(0);
            self.seen.contradicted |= error.is_some_and(|error| error != 0);
        }
        true
    }

    /// The return address and the CFA, if the next instruction is a function's first.
    fn as_at_start(&self, state: &State) -> Option<(Value, Symbol)> {
        let (facts, sp) = (self.program.facts, state.sp(self.program)?);
        Some(match facts.lr {
            Some(lr) => (state.get(lr), sp),
            None => (state.contents(sp), sp.plus(facts.word.into())),
        })
    }

    pub(super) fn tail_call(&mut self, state: &State, at: Position) -> Step {
        self.as_at_start(state)
            .map_or(Ok(()), |(target, cfa)| self.leave(state, at, target, cfa))
    }

    pub(super) fn returns(
        &mut self,
        state: &State,
        at: Position,
        target: Value,
        pops: u16,
    ) -> Step {
        if pops == 0 && state.path.is_seeded {
            self.check_return(state, at, target);
        }
        (state.sp(self.program)).map_or(Ok(()), |cfa| self.leave(state, at, target, cfa))
    }

    /// Unwinds the state by a table's rule for this instruction, and then treats it as a return.
    pub(super) fn returns_by(&mut self, state: &mut State, at: Position, rule: &Rule) -> Step {
        let program = self.program;
        let Cfa::Register { register, offset } = rule.cfa else {
            return Ok(());
        };
        let cfa = state.get(register).plus(offset.into());
        let saved = |state: &State, recover| match recover {
            Recover::AtCfa(slot) => {
                let address = cfa.plus(slot.into()).symbol();
                Some(address.map_or(Value::Unknown, |it| state.contents(it)))
            }
            _ => None,
        };
        for register in registers_in(program.isa.preserved.into()) {
            if let Some(value) = saved(state, rule.registers[usize::from(register)]) {
                state.set(register, value);
            }
        }
        state.set(program.facts.sp, cfa);
        saved(state, rule.return_address)
            .map_or(Ok(()), |target| self.returns(state, at, target, 0))
    }

    /// An indirect jump may be a switch or a tail call. It is classed as a tail call only if an epilogue has just
    /// restored the callee-saved registers.
    pub(super) fn computed_jump(&mut self, state: &State, at: Position, target: Value) -> Step {
        let (program, sp) = (self.program, state.sp(self.program));
        let Some((return_address, cfa)) = self.as_at_start(state) else {
            return Ok(());
        };
        let saved = u64::from(program.isa.preserved) | program.link_mask();
        let is_link = |lr| !state.path.from_start && target == Base::first(lr).value();
        if target == Base::RETURN_ADDRESS.value() || program.facts.lr.is_some_and(is_link) {
            return self.returns(state, at, target, 0);
        }
        if state.path.from_start {
            let restored = |value| registers_in(saved).any(|register| state.get(register) == value);
            let was_popped = |slot: &Slot| slot.is_below(sp) && restored(slot.value);
            let had_frame = state.path.suspect.is_some()
                || state.path.has_popped
                || self.has_rows && self.arena.at_dispatch.is_some()
                || state.slots().iter().any(was_popped);
            let is_gone =
                cfa == program.first_cfa() && return_address == Base::RETURN_ADDRESS.value();
            if had_frame && is_gone {
                self.seen.frameless_jump = true;
                return self.leave(state, at, return_address, cfa);
            }
            self.note_dispatch(state);
            return Ok(());
        }
        let mut sources = registers_in(saved)
            .filter_map(|register| state.get(register).symbol()?.loaded_from()?.above(sp?));
        if self.returned.is_some() || !sources.any(|height| height < 0) {
            return Ok(());
        }
        self.seen.is_unsure = true;
        self.leave(state, at, return_address, cfa)
    }

    fn leave(&mut self, state: &State, at: Position, target: Value, cfa: Symbol) -> Step {
        match self.goal {
            Goal::Rows(_) => self.check_balance(state, target, cfa),
            Goal::Return { .. } => self.take_rule(state, at, target, cfa),
        }
    }

    /// If the origin is a function's start, every return goes to the original return address with sp at the CFA.
    fn check_balance(&mut self, state: &State, target: Value, cfa: Symbol) -> Step {
        let program = self.program;
        let height = cfa.above(program.first_cfa());
        // On x86, finding the return address proves sp right. With a link register, sp needs a check of its own.
        if target == Base::RETURN_ADDRESS.value()
            && (program.facts.call_pushes() || height.is_none_or(|height| height == 0))
        {
            (self.seen.balanced, self.seen.intact) = (true, true);
            let is_measured = program.facts.call_pushes() || height.is_some();
            self.seen.balanced_and_aligned |= is_measured && !state.path.misaligned;
            return Ok(());
        }
        let Some(height) = height else {
            // sp came from a register that the path never set, so the origin lies after the prologue.
            self.seen.contradicted |= cfa.base.register().is_some();
            self.seen.unexplained = true;
            return Ok(());
        };
        if self.claims.as_ref().is_none_or(|claims| claims.is_at_calls) {
            self.blame_unseen_pop(height.wrapping_neg(), &state.path)?;
            // A path that falls from a call into the next function returns with the sp of that call.
            let at_call = height.wrapping_sub(program.facts.entry_cfa());
            if let Some(suspect) = state.path.suspect.filter(|it| it.height == Some(at_call)) {
                self.correct(suspect.call, Correction::Never)?;
            }
        }
        if self.goal == Goal::Rows(Start::Guess) && state.path.suspect.is_none() {
            self.refute();
        }
        self.seen.contradicted = true;
        Ok(())
    }

    fn take_rule(&mut self, state: &State, at: Position, target: Value, cfa: Symbol) -> Step {
        let error = self.misalignment(Some(cfa));
        if error != 0 || state.path.misaligned {
            return self.blame_misalignment(state, error);
        }
        let frame = to_return::frame(self.program, state, target, cfa);
        match (&self.returned, &frame) {
            // The same return, after a join: the later state covers more paths.
            (&Some((first, _)), _) if first == at.address => self.returned = Some((first, frame)),
            (Some((_, Some(first))), Some(second)) => match difference(first, second) {
                0 => {}
                // A JIT compiler's stub may raise an exception by dropping its return address and returning for its caller.
                // If no call parts the two paths, both are real, and the nearer return is the stub's own.
                by if self.program.image.is_generated()
                    && state.path.suspect == self.call_before_return =>
                {
                    if by < 0 {
                        self.returned = Some((at.address, frame));
                    }
                }
                _ => self.seen.contradicted = true,
            },
            (_, Some(_)) => {
                self.returned = Some((at.address, frame));
                self.call_before_return = state.path.suspect;
                self.stop_after(STEPS_AFTER_ANSWER);
            }
            (_, None) => {}
        }
        Ok(())
    }
}

/// How much higher the second rule has the CFA. Zero if they start from different registers.
fn difference(first: &Frame, second: &Frame) -> i32 {
    let Cfa::Register { register, offset } = first.cfa else {
        return 0;
    };
    (second.cfa.offset_from(register)).map_or(0, |it| it.wrapping_sub(offset))
}
