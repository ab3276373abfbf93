//! What happens when a path comes to the address that is sought.

use super::{Explorer, Goal, STEPS_AFTER_ANSWER, Start};
use crate::CodeAddress;
use crate::sources::code::derive;
use crate::sources::code::state::State;
use crate::sources::code::value::{Base, Value};

impl Explorer<'_> {
    pub(super) fn seeks(&self, here: CodeAddress) -> bool {
        matches!(self.goal, Goal::Reach { address, .. } if address == here)
    }

    /// Whether a function that a symbol bounds has set up its frame pointer. Its frame then holds
    /// wherever it goes and whatever its callees do to sp.
    pub(super) fn is_anchored(&self, state: &State) -> bool {
        self.goal.starts_at(Start::Symbol)
            && self.program.facts.call_pushes()
            && self.assumption.is_none()
            && derive::has_frame_record(self.program, state)
    }

    pub(super) fn arrive(&mut self, state: &State) {
        if self.is_anchored(state)
            && !state.circumstances.cloned
            && self.space.seen.reached.is_none()
        {
            // Other paths can only have changed the registers that are saved, so none need be run.
            let reached = self.space.seen.reached.insert(state.clone());
            reached.forget_saved(self.program);
            self.space.seen.anchored = true;
            self.steps = 0;
            return;
        }
        // Little can be amiss where a symbol's function has done nothing to its stack yet.
        if self.goal.starts_at(Start::Symbol)
            && state.circumstances.suspect.is_none()
            && !state.circumstances.misaligned
            && state.is_untouched(self.program)
        {
            self.steps = self.steps.min(STEPS_AFTER_ANSWER);
        }
        let sp = self.program.facts.sp;
        match &mut self.space.seen.reached {
            Some(known) => {
                known.merge(self.program, state);
                if known.get(sp) != state.get(sp) {
                    // A later visit has seen more paths, so its sp is the one to keep if it is opaque.
                    let opaque = state.sp(self.program).filter(|sp| sp.base.is_opaque());
                    known.set(sp, opaque.map_or(Base::merged_at(0).value(), Value::Symbol));
                }
            }
            nothing => *nothing = Some(state.clone()),
        }
    }
}
