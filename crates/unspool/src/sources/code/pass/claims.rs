//! Compares a table's rows with the states of a pass.
//!
//! A row says where the CFA, the return address and the caller's frame pointer are, and a state knows where the code
//! has put them. Where the state has lost track of one, as after a call that may not return, it adopts the row's. So
//! the check can miss a wrong row, but never reports one on a guess.

use super::frame::{below_cfa, cfa_input, column_input};
use super::{Base, Frame, Pass, State, Step, Symbol, Value};
use crate::rule::{Cfa, Columns, Recover, Rule, ShortRule};
use crate::sources::code::Program;
use crate::sources::code::ir::{Position, Reg, UNTRACKED};
use crate::sources::code::rows::Mark;

impl State {
    /// Resets the state to what a table's row describes.
    pub fn seed_from_row(&mut self, program: Program<'_>, index: u32, rule: &ShortRule) {
        let cloned = self.path.cloned;
        self.seed_from(program, &Frame::of_row(program, rule));
        // GCC begins a landing pad with a `nop` that never runs, and whose row is the CIE's.
        (self.path.is_seeded, self.path.is_after_call) = (true, true);
        (self.path.claim, self.path.mark, self.path.cloned) = (index, Mark::Holds, cloned);
    }

    /// Whether a row is consistent with the state. An unknown value is adopted from the row, unless its column is the
    /// same as in the row `before`: then the code has clobbered a register and the CFI has failed to say so.
    fn agrees(
        &mut self,
        program: Program<'_>,
        rule: &ShortRule,
        before: Option<&ShortRule>,
    ) -> bool {
        let is_changed = |is_same: fn(&ShortRule, &ShortRule) -> bool| {
            before.is_none_or(|before| !is_same(before, rule))
        };
        // sp as it was before the row is adopted: a load through an unknown sp may have restored a saved register.
        let sp = self.sp(program);
        match (self.error_of(program, rule.cfa), rule.cfa) {
            (Some(0), _) => {}
            (Some(_), _) => return false,
            (None, Cfa::Register { register, offset }) => {
                let is_callers = self.get(register) == Base::first(register).value();
                if is_callers || !(self.path.is_after_call || is_changed(|a, b| a.cfa == b.cfa)) {
                    return false;
                }
                self.set(register, below_cfa(program, offset));
            }
            (None, _) => {}
        }
        let has_changed = is_changed(|a, b| a.return_address == b.return_address);
        let has_return_address =
            self.has_column(program, rule.return_address, UNTRACKED, sp, has_changed);
        let has_changed = is_changed(|a, b| a.fp == b.fp);
        has_return_address & self.has_column(program, rule.fp, program.facts.fp, sp, has_changed)
    }

    #[inline]
    fn has_column(
        &mut self,
        program: Program<'_>,
        column: Recover,
        home: Reg,
        sp: Option<Symbol>,
        is_changed: bool,
    ) -> bool {
        let cfa = program.first_cfa();
        let wanted = match home {
            UNTRACKED => Base::RETURN_ADDRESS.value(),
            _ => Base::first(home).value(),
        };
        let found = match column {
            Recover::Same => self.get(home),
            Recover::Register { register, offset } => self.get(register).plus(offset.into()),
            Recover::AtCfa(offset) => self.contents(cfa.plus(offset)),
            // An expression, as in a function that realigns its stack. These are not checked.
            _ => return true,
        };
        if found == wanted {
            return true;
        }
        let mut copies = self.slots().iter().filter(|slot| slot.value == wanted);
        let is_adopted = match column {
            // An apparent store over a saved register is ignored. Compilers leave such stores on infeasible paths when they
            // unroll a loop over a short array on the stack.
            Recover::AtCfa(_) if !is_changed && self.path.mark == Mark::Holds => true,
            // It may have been stored through a pointer that was not followed.
            Recover::AtCfa(_) => {
                let is_nowhere = !self.has_slot_with(wanted) && self.holder_of(wanted).is_none();
                found == Value::Unknown
                    && (is_nowhere || copies.any(|slot| slot.address.above(cfa).is_none()))
            }
            // `__x86.get_pc_thunk.bp` is called to do just this.
            Recover::Same if found == Base::RETURN_ADDRESS.value() => return true,
            _ => {
                let is_above_sp = |address: Symbol| Some(address.above(sp?)? >= 0);
                let is_still_saved = copies.any(|slot| is_above_sp(slot.address) == Some(true));
                found == Value::Unknown
                    && (self.path.is_after_call && self.path.mark == Mark::Holds
                        || is_changed && !is_still_saved)
            }
        };
        if is_adopted {
            let has_stored = self.path.has_stored;
            self.put(program, column, home, wanted);
            self.path.has_stored = has_stored;
        }
        is_adopted
    }
}

impl Pass<'_> {
    /// Compares the state with the table's row at an address, and marks it with the result. Gives the end of that row.
    pub(super) fn judge(&mut self, state: &mut State, address: u64) -> u64 {
        let (program, facts) = (self.program, self.program.facts);
        let Some(claims) = self.claims.as_deref() else {
            return u64::MAX;
        };
        let index = claims.find(address, state.path.claim);
        let end = (claims.rows.get(index as usize)).map_or(u64::MAX, |row| row.0);
        if index == state.path.claim && !state.is_stale() {
            return end;
        }
        let before = claims.rule(core::mem::replace(&mut state.path.claim, index));
        let Some(rule) = claims.rule(index) else {
            state.set_mark(Mark::Holds, 1 << facts.sp);
            return end;
        };
        // After a call that does not return comes another part of the function, with its own row.
        let may_reseed = !claims.is_at_calls
            && (before.is_none() || state.path.is_after_call && before != Some(rule));
        if !state.agrees(program, rule, before) {
            if !may_reseed {
                self.seen.has_false_row = true;
                self.seen.has_doubt |= state.path.is_seeded;
                self.derive(state);
                state.path.watched = u32::MAX;
                return end;
            }
            state.seed_from_row(program, index, rule);
        }
        let watched = cfa_input(rule.cfa)
            | column_input(rule.return_address, facts.sp)
            | column_input(rule.fp, facts.fp);
        state.set_mark(Mark::Holds, watched | 1 << facts.sp);
        end
    }

    /// Checks each incoming edge separately, before the join discards what only some paths know.
    pub(super) fn checked_edge(
        &mut self,
        state: &mut State,
        to: Position,
        called: Option<u64>,
    ) -> Step {
        let Some(claims) = self.claims.as_deref().filter(|claims| {
            self.bounds.contains(&to.address) && claims.data.binary_search(&to.address).is_err()
        }) else {
            return Ok(());
        };
        let (own, index) = (state.path.claim, claims.find(to.address, state.path.claim));
        if state.is_stale() || index != own && claims.rule(index) != claims.rule(own) {
            return self.edge_to_other_row(state, to, called);
        }
        state.path.claim = index;
        let result = self.arrive(state, to, called);
        state.path.claim = own;
        result
    }

    #[inline(never)]
    fn edge_to_other_row(&mut self, state: &State, to: Position, called: Option<u64>) -> Step {
        let mut state = state.clone();
        self.judge(&mut state, to.address);
        self.arrive(&mut state, to, called)
    }

    /// Whether the code after a call may have sp anywhere under the same row. That is so on x86 where the CFA is in
    /// another register: arguments were pushed for a callee that may pop them, or may not return.
    pub(super) fn claims_leave_sp_open(&self, state: &State) -> bool {
        let facts = self.program.facts;
        let rule = || self.claims.as_ref()?.rule(state.path.claim);
        facts.call_pushes()
            && state.path.mark == Mark::Holds
            && rule().is_some_and(|rule| rule.cfa.offset_from(facts.sp).is_none())
    }

    /// At a return, sp must be back at the CFA, whichever row the path was seeded from. The exception is code that
    /// returns to an address that it has stored itself, which is a jump.
    pub(super) fn check_return(&mut self, state: &State, at: Position, target: Value) {
        let program = self.program;
        let is_callers = match program.facts.call_pushes() {
            true => !state.path.has_stored,
            false => target == Base::RETURN_ADDRESS.value(),
        };
        if is_callers && self.height(state.sp(program)).is_some_and(|left| left != 0) {
            let entry = Rule::at_entry(program.facts).short(program.facts);
            self.note_false_row(at.address, Some(Frame::of_row(program, &entry)));
        }
    }

    pub(super) fn note_false_row(&mut self, address: u64, frame: Option<Frame>) {
        if let Some(claims) = &mut self.claims {
            let code = frame.map(|frame| frame.rule(self.program));
            claims.conflicts.push((address, code));
            self.seen.contradicted = true;
        }
    }
}
