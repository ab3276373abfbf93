//! For code whose start is not known: a search from an instruction to a return, whose epilogue shows the frame's layout.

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

/// The rule at the origin of a search, from the state in which it returns to `target` with sp at `cfa`.
pub(super) fn frame(
    program: Program<'_>,
    state: &State,
    target: Value,
    mut cfa: Symbol,
) -> Option<Frame> {
    let (target, sp) = (target.symbol()?, cfa);
    let (fp, word) = (program.facts.fp, i32::from(program.facts.word));
    // V8's `CEntry` takes its return address from its frame record, and pops its arguments by another register.
    let record = (state.get(fp).symbol().and_then(Symbol::loaded_from))
        .filter(|it| program.image.is_generated() && it.base.register() == Some(fp));
    let is_on_stack = |it: Symbol| it.base == sp.base || it.base == program.first_sp().base;
    if program.facts.call_pushes() {
        match target.loaded_from() {
            // The call put it just below the CFA, wherever the code has moved it since.
            Some(at) if is_on_stack(at) || record == Some(at.plus(-word)) => cfa = at.plus(word),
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
