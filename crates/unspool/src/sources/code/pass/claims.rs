//! Compares a table's rows with the states of a pass.
//!
//! A row claims to give the caller's CFA, return address and frame pointer, and a state knows where those are. Where it
//! has lost track of one, as after a call that may not return, a new row is believed. So the check can miss a fault,
//! but reports none on a guess.

use super::frame::{below_cfa, cfa_input, column_input};
use super::{Base, Frame, Pass, State, Step, Symbol, Value};
use crate::rule::{Cfa, Columns, Recover, Rule, ShortRule};
use crate::sources::code::Program;
use crate::sources::code::ir::{Position, Reg, UNTRACKED};
use crate::sources::code::rows::Mark;

impl State {
    /// Makes it know just what a table's row says.
    pub fn believe_row(&mut self, program: Program<'_>, index: u32, rule: &ShortRule) {
        let cloned = self.path.cloned;
        self.believe(program, &Frame::of_row(program, rule));
        // GCC begins a landing pad with a `nop` that never runs, and whose row is the CIE's.
        (self.path.is_believed, self.path.is_after_call) = (true, true);
        (self.path.claim, self.path.mark, self.path.cloned) = (index, Mark::Holds, cloned);
    }

    /// Whether a row is true of it. What it does not know, it takes from the row, unless the row says so only because
    /// it has outlived a register: that column is the same as in the row `before`.
    fn agrees(
        &mut self,
        program: Program<'_>,
        rule: &ShortRule,
        before: Option<&ShortRule>,
    ) -> bool {
        let is_news = |is_same: fn(&ShortRule, &ShortRule) -> bool| {
            before.is_none_or(|before| !is_same(before, rule))
        };
        // What was loaded through an sp that only this row explains may have been a saved register.
        let sp = self.sp(program);
        match (self.error_of(program, rule.cfa), rule.cfa) {
            (Some(0), _) => {}
            (Some(_), _) => return false,
            (None, Cfa::Register { register, offset }) => {
                let is_callers = self.get(register) == Base::first(register).value();
                if is_callers || !(self.path.is_after_call || is_news(|a, b| a.cfa == b.cfa)) {
                    return false;
                }
                self.set(register, below_cfa(program, offset));
            }
            (None, _) => {}
        }
        let is_new = is_news(|a, b| a.return_address == b.return_address);
        let has_return_address =
            self.has_column(program, rule.return_address, UNTRACKED, sp, is_new);
        let is_new = is_news(|a, b| a.fp == b.fp);
        has_return_address & self.has_column(program, rule.fp, program.facts.fp, sp, is_new)
    }

    #[inline]
    fn has_column(
        &mut self,
        program: Program<'_>,
        column: Recover,
        home: Reg,
        sp: Option<Symbol>,
        is_news: bool,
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
            // A realigning function finds its slots by the frame pointer, even after popping that.
            _ => return true,
        };
        if found == wanted {
            return true;
        }
        let mut copies = self.slots().iter().filter(|slot| slot.value == wanted);
        let is_believed = match column {
            // No code that runs overwrites a saved register. But a compiler that unrolls a loop over a short array on
            // the stack leaves such stores, on paths that are never taken.
            Recover::AtCfa(_) if !is_news && self.path.mark == Mark::Holds => true,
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
                        || is_news && !is_still_saved)
            }
        };
        if is_believed {
            let has_stored = self.path.has_stored;
            self.put(program, column, home, wanted);
            self.path.has_stored = has_stored;
        }
        is_believed
    }
}

impl Pass<'_> {
    /// Gives the state the mark of the table's row at an address, and gives the end of that row.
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
        let may_begin_anew = !claims.is_at_calls
            && (before.is_none() || state.path.is_after_call && before != Some(rule));
        if !state.agrees(program, rule, before) {
            if !may_begin_anew {
                self.seen.has_false_row = true;
                self.seen.has_doubt |= state.path.is_believed;
                self.derive(state);
                state.path.watched = u32::MAX;
                return end;
            }
            state.believe_row(program, index, rule);
        }
        let watched = cfa_input(rule.cfa)
            | column_input(rule.return_address, facts.sp)
            | column_input(rule.fp, facts.fp);
        state.set_mark(Mark::Holds, watched | 1 << facts.sp);
        end
    }

    /// Each edge is judged by itself, before a join has lost what only some paths know.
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

    /// At a return the frame is gone, whichever row the path began by believing. But code that returns to an address
    /// which it has stored itself is making a jump.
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
