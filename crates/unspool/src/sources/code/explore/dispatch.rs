//! Reaches the code that only a computed jump leads to, such as an interpreter's handlers.
//!
//! All of a function's handlers run in the frame that it has at such a jump. Assume that frame at
//! the address, and accept it if the code then comes to another such jump, or a return, intact.

use super::{Explorer, Goal, Restart, Start};
use crate::Arch;
use crate::sources::code::derive;
use crate::sources::code::ir::{Flow, Op, Position};
use crate::sources::code::state::State;

/// The most bytes of arguments that a handler is taken to have pushed.
const MAX_PUSHED: i32 = 256;

/// The farthest that a jump is taken to stay in its function.
const MAX_SPAN: u64 = 16 << 10;

/// What has come of assuming the frame.
#[derive(Clone, Copy, Default)]
pub(super) struct Assumption {
    /// A path has come to another such jump, or to a return, with the frame intact.
    pub intact: bool,
    /// The code does what only the owner of a frame may: it calls, changes a callee-saved register
    /// or uses the frame pointer.
    owns_frame: bool,
    /// A path came to such a jump with sp this much too high: arguments had been pushed.
    pushed: Option<i32>,
}

impl Explorer<'_> {
    /// Takes in a jump to an unknown place.
    pub(super) fn note_dispatch(&mut self, state: &State) {
        let program = self.program;
        let Some(first) = &self.space.at_dispatch else {
            let has_frame = state.sp(program) != Some(program.first_sp());
            self.space.at_dispatch = has_frame.then(|| state.clone());
            self.space.seen.dispatches |= has_frame;
            self.space.seen.frameless_jump |= !has_frame && state.is_untouched(program);
            return;
        };
        let Some(assumption) = &mut self.assumption else {
            return;
        };
        let framed =
            derive::has_frame_record(program, first) && derive::has_frame_record(program, state);
        let height = state
            .sp(program)
            .zip(first.sp(program))
            .and_then(|(now, then)| now.above(then));
        if framed || height == Some(0) {
            assumption.intact = true;
        } else {
            assumption.pushed = assumption.pushed.or(height);
            self.space.seen.contradicted = true;
        }
    }

    /// Takes in a direct jump. Cold parts lie far away, and are left out.
    pub(super) fn note_span(&mut self, state: &State, at: Position, flow: Flow) {
        if let (Goal::Reach { running, .. }, Flow::Jump(to) | Flow::Branch(_, to)) =
            (self.goal, flow)
        {
            self.space.seen.spans |= (self.origin.address..running.address).contains(&at.address)
                && (running.address..at.address.saturating_add(MAX_SPAN)).contains(&to.address)
                && state.sp(self.program) != Some(self.program.first_sp());
        }
    }

    /// Takes in an instruction that runs under the assumption.
    pub(super) fn note_ownership(&mut self, state: &State, ops: &[Op]) {
        let program = self.program;
        let Some(assumption) = &mut self.assumption else {
            return;
        };
        let preserved = u64::from(program.isa.preserved);
        assumption.owns_frame |= ops.iter().any(|op| match *op {
            Op::Load { base, .. } | Op::Store { base, .. } if base == program.facts.fp => {
                derive::has_frame_record(program, state)
            }
            _ => op.writes() & preserved != 0,
        });
    }

    /// If no path came to the address, tries it as part of a handler. `state` is room to work in.
    pub(super) fn enter_by_dispatch(&mut self, state: &mut State) -> Result<(), Restart> {
        let program = self.program;
        let (Goal::Reach { running, start, .. }, Some(first), None) =
            (self.goal, &self.space.at_dispatch, &self.space.seen.reached)
        else {
            return Ok(());
        };
        let holder = program
            .image
            .function(running.address)
            .map(|function| program.position(function.address));
        let is_inside = holder == Some(self.origin) || self.space.seen.spans;
        let saves = first.has_saved(program);
        if self.space.seen.contradicted || start == Start::Entry || !(is_inside || saves) {
            return Ok(());
        }
        self.space.seen.saves |= saves;
        let mut outcome = self.assume_frame(state, running, 0)?;
        if let Some(pushed @ 1..=MAX_PUSHED) = outcome.pushed {
            outcome = self.assume_frame(state, running, pushed)?;
        }
        // Unless it is known to be inside, the address may be in a frameless function that merely
        // follows this one. If it is, an aligned call will do for code that never comes back.
        let seen = &mut self.space.seen;
        let calls = seen.aligned_call && !seen.misaligned_call;
        seen.contradicted |= !match is_inside {
            true => outcome.intact || (calls && program.image.arch() != Arch::X86),
            false => outcome.intact && (outcome.owns_frame || calls),
        };
        Ok(())
    }

    fn assume_frame(
        &mut self,
        state: &mut State,
        at: Position,
        pushed: i32,
    ) -> Result<Assumption, Restart> {
        let program = self.program;
        if let Some(first) = &self.space.at_dispatch {
            state.clone_from(first);
        }
        state.circumstances.suspect = None;
        // A handler may have changed any register that the function is free to.
        state.enter_call(program);
        state.forget_saved(program);
        let sp = program.facts.sp;
        state.set(sp, state.get(sp).plus((-pushed).into()));
        let seen = &mut self.space.seen;
        seen.reached = None;
        (seen.contradicted, seen.aligned_call, seen.misaligned_call) = (false, false, false);
        // With the earlier blocks gone, every path runs on until it proves something.
        self.space.blocks.clear();
        self.space.blocks.insert(at, state, program.facts);
        self.assumption = Some(Assumption::default());
        self.run_blocks(state)?;
        Ok(self.assumption.unwrap_or_default())
    }
}
