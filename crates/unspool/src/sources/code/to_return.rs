//! The search from an instruction to a return, for code whose start is not known. The epilogue shows the layout of
//! the frame that it pops.

use super::Program;
use super::analysis::Query;
use super::pass::{Frame, Goal, Pass, State, Symbol, Value};
use crate::rule::{Cfa, Recover};

/// The most instructions run in one search, so that it leaves budget for others.
const MAX_STEPS: u32 = 100_000;

impl Query<'_> {
    /// The rule at the instruction, if the returns agree on it, and whether it needs no assumption about a jump or a system
    /// call. Without `past_calls`, each path ends at its first call.
    #[inline(never)]
    pub fn by_returning(&mut self, past_calls: bool) -> Option<(Frame, bool)> {
        let steps = MAX_STEPS.min(self.budget);
        let mut pass = Pass::new(self.program, self.arena, 0..0, steps);
        let seen = pass.run(self.running, Goal::Return { past_calls });
        self.budget -= steps - pass.steps;
        let frame = pass.returned?.1.filter(|_| !seen.contradicted)?;
        Some((frame, !seen.is_unsure))
    }
}

/// The rule at the instruction where a search began, from the state in which it returns
/// to `target`, with sp at `cfa`.
pub(super) fn frame(
    program: Program<'_>,
    state: &State,
    target: Value,
    mut cfa: Symbol,
) -> Option<Frame> {
    let (target, sp) = (target.symbol()?, cfa);
    let is_on_stack = |it: Symbol| it.base == sp.base || it.base == program.first_sp().base;
    // V8's `CEntry` takes its return address from its frame record, and pops its arguments by another register.
    let is_in_frame_record = |slot: Symbol| {
        let saved_fp = state.get(program.facts.fp).symbol();
        program.image.is_generated()
            && slot.base.register() == Some(program.facts.fp)
            && (saved_fp.and_then(Symbol::loaded_from))
                .is_some_and(|record| slot.above(record) == Some(program.facts.word.into()))
    };
    if program.facts.call_pushes() {
        match target.loaded_from() {
            // The call put it just below the CFA, wherever the code has moved it since.
            Some(slot) if is_on_stack(slot) || is_in_frame_record(slot) => {
                cfa = slot.plus(program.facts.word.into())
            }
            // The return address and sp are both loaded from a saved context, as in `swapcontext`.
            Some(_) => {}
            // The return address was popped into a register before the origin. Otherwise this `ret` is really a jump.
            None if cfa.above(program.first_sp())? <= 0 => {}
            None => return None,
        }
    }
    let cfa_rule = match cfa.base.source() {
        None => Cfa::Register {
            register: cfa.base.register()?,
            offset: cfa.offset,
        },
        Some(slot) => Cfa::Deref {
            register: slot.base.register()?,
            offset: slot.offset,
            add: cfa.offset,
        },
    };
    let locate = |value: Symbol| {
        let Some(slot) = value.loaded_from() else {
            let (register, offset) = (value.base.register()?, value.offset);
            return Some(Recover::Register { register, offset });
        };
        // A slot below the initial sp holds nothing of the caller's: the path itself stored an unknown value there.
        (slot.above(program.first_sp()).unwrap_or(0) >= 0).then_some(())?;
        slot.above(cfa).map(Recover::AtCfa).or_else(|| {
            let (register, offset) = (slot.base.register()?, slot.offset);
            Some(Recover::AtRegister { register, offset })
        })
    };
    let return_address = locate(target).filter(|_| target.offset == 0)?;
    Some(Frame::new(program, cfa_rule, return_address, |register| {
        let value = state.get(register).symbol();
        value.and_then(locate).unwrap_or(Recover::Undefined)
    }))
}
