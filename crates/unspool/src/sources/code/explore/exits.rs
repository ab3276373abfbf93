//! The ways in which a path leaves its function, and what each says of the frame.

use super::calls::Correction;
use super::{Explorer, Goal, Restart, STEPS_AFTER_ANSWER};
use crate::rule::{Cfa, Recover, Rule};
use crate::sources::code::ir::Position;
use crate::sources::code::state::State;
use crate::sources::code::value::{Base, Symbol, Value};
use crate::sources::code::{derive, isa::riscv64, registers_in};
use crate::{Arch, Role};

impl Explorer<'_> {
    /// Whether a jump from a function's start leaves for another function, which need not be read.
    pub(super) fn is_tail_call(&self, state: &State, target: Position) -> bool {
        let program = self.program;
        let Goal::Reach { address, .. } = self.goal else {
            return false;
        };
        let holder = |address| program.image.function(address);
        let is_millicode = program.image.arch() == Arch::Riscv64
            && matches!(state.get(riscv64::ALTERNATE_LINK), Value::Address(_));
        state.sp(program) == Some(program.first_sp())
            && !is_millicode
            && program
                .role_at(target.address)
                .is_some_and(|role| role != Role::Fragment)
            && holder(target.address) != holder(address.lookup_address())
            && holder(target.address) != holder(self.origin.address)
    }

    /// The return address and the CFA, if the next instruction is a function's first.
    fn as_at_start(&self, state: &State) -> Option<(Value, Symbol)> {
        let facts = self.program.facts;
        let sp = state.sp(self.program)?;
        Some(match facts.lr {
            Some(lr) => (state.get(lr), sp),
            None => (
                state.load(self.program, (facts.sp, 0), facts.word, false),
                sp.base.plus(sp.offset.wrapping_add(facts.word.into())),
            ),
        })
    }

    pub(super) fn tail_call(&mut self, state: &State, at: Position) -> Result<(), Restart> {
        self.as_at_start(state)
            .map_or(Ok(()), |(target, cfa)| self.leave(state, at, target, cfa))
    }

    pub(super) fn returns(
        &mut self,
        state: &State,
        at: Position,
        target: Value,
    ) -> Result<(), Restart> {
        state
            .sp(self.program)
            .map_or(Ok(()), |cfa| self.leave(state, at, target, cfa))
    }

    /// Takes down the frame as a rule for this instruction says to.
    pub(super) fn returns_by(
        &mut self,
        state: &mut State,
        at: Position,
        rule: &Rule,
    ) -> Result<(), Restart> {
        let (program, before) = (self.program, state.clone());
        let Cfa::Register {
            register: base,
            offset,
        } = rule.cfa
        else {
            return Ok(());
        };
        let saved = |recover| match recover {
            Recover::AtCfa(slot) => Some(before.load(
                program,
                (base, offset.wrapping_add(slot)),
                program.facts.word,
                false,
            )),
            _ => None,
        };
        for register in registers_in(program.isa.preserved.into()) {
            if let Some(value) = saved(rule.registers[usize::from(register)]) {
                state.set(register, value);
            }
        }
        state.set(program.facts.sp, before.get(base).plus(offset.into()));
        saved(rule.return_address).map_or(Ok(()), |target| self.returns(state, at, target))
    }

    /// A jump to an unknown place is a switch as often as a tail call. It shows itself to be a tail
    /// call when the frame has just been taken down.
    pub(super) fn computed_jump(
        &mut self,
        state: &State,
        at: Position,
        target: Value,
    ) -> Result<(), Restart> {
        let program = self.program;
        let Some((return_address, cfa)) = self.as_at_start(state) else {
            return Ok(());
        };
        let saved = u64::from(program.isa.preserved) | program.facts.lr.map_or(0, |lr| 1 << lr);
        let popped = |slot: Symbol| {
            state
                .sp(program)
                .and_then(|sp| slot.above(sp))
                .is_some_and(|height| height < 0)
        };
        match self.goal {
            _ if target == Base::RETURN_ADDRESS.value() => self.returns(state, at, target),
            Goal::Reach { .. } => {
                let restored =
                    |value| registers_in(saved).any(|register| state.get(register) == value);
                let had_frame = state.circumstances.suspect.is_some()
                    || state
                        .slots()
                        .iter()
                        .any(|slot| popped(slot.address) && restored(slot.value));
                if had_frame
                    && cfa == program.first_cfa()
                    && return_address == Base::RETURN_ADDRESS.value()
                {
                    return self.leave(state, at, return_address, cfa);
                }
                self.note_dispatch(state);
                Ok(())
            }
            Goal::Return { .. } => {
                let mut sources = registers_in(saved)
                    .filter_map(|register| state.get(register).symbol()?.loaded_from());
                if self.space.seen.returned.is_some() || !sources.any(popped) {
                    return Ok(());
                }
                self.space.seen.is_unsure = true;
                self.leave(state, at, return_address, cfa)
            }
        }
    }

    fn leave(
        &mut self,
        state: &State,
        at: Position,
        target: Value,
        cfa: Symbol,
    ) -> Result<(), Restart> {
        match self.goal {
            Goal::Reach { .. } => self.check_balance(state, target, cfa),
            Goal::Return { .. } => self.take_rule(state, at, target, cfa),
        }
    }

    /// From a true start, every return gives back the return address.
    fn check_balance(&mut self, state: &State, target: Value, cfa: Symbol) -> Result<(), Restart> {
        let program = self.program;
        let height = cfa.above(program.first_cfa());
        // A link register survives a wrong sp, whereas only the right sp finds a pushed address.
        if target == Base::RETURN_ADDRESS.value()
            && (program.facts.call_pushes() || height.is_none_or(|height| height == 0))
        {
            self.space.seen.balanced = true;
            if let Some(assumption) = &mut self.assumption {
                assumption.intact = true;
            }
            self.space.seen.balanced_and_aligned |= !state.circumstances.misaligned;
            return Ok(());
        }
        let Some(height) = height else {
            // A function that restores sp from a frame pointer must have set that up.
            self.space.seen.contradicted |= cfa.base.register().is_some();
            self.space.seen.unexplained = true;
            return Ok(());
        };
        self.blame_unseen_pop(height, state.circumstances.suspect, None)?;
        self.blame_fall_into_next_function(state, cfa)?;
        self.space.seen.contradicted = true;
        Ok(())
    }

    /// A path that falls from a call into the next function returns with the sp of that call.
    fn blame_fall_into_next_function(&mut self, state: &State, cfa: Symbol) -> Result<(), Restart> {
        match state.circumstances.suspect {
            Some(suspect) if cfa.above(suspect.sp) == Some(self.program.first_cfa().offset) => {
                self.correct(suspect.call, Correction::Never)
            }
            _ => Ok(()),
        }
    }

    fn take_rule(
        &mut self,
        state: &State,
        at: Position,
        target: Value,
        cfa: Symbol,
    ) -> Result<(), Restart> {
        let error = self.misalignment(cfa);
        if error != 0 || state.circumstances.misaligned {
            return self.blame_misalignment(state, error);
        }
        let rule = derive::from_return(self.program, state, target, cfa);
        let seen = &mut self.space.seen;
        match (&seen.returned, &rule) {
            // A second visit has seen more paths than the first.
            (Some((first, _)), _) if *first == at.address => {
                seen.returned = Some((at.address, rule))
            }
            (Some((_, Some(first))), Some(rule)) => seen.contradicted |= disagree(first, rule),
            (_, Some(_)) => {
                seen.returned = Some((at.address, rule));
                self.steps = STEPS_AFTER_ANSWER;
            }
            (_, None) => {}
        }
        Ok(())
    }
}

/// Rules that start from different registers cannot be compared.
fn disagree(one: &Rule, other: &Rule) -> bool {
    match (one.cfa, other.cfa) {
        (Cfa::Register { register: a, .. }, Cfa::Register { register: b, .. }) => {
            a == b && one.cfa != other.cfa
        }
        _ => false,
    }
}
