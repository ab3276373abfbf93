//! Reaches the code that only a computed jump leads to, such as an interpreter's handlers.
//!
//! All of a function's handlers run in the frame that it has at such a jump. Assume that frame at
//! the address, and accept it if the code then comes to another such jump, or a return, intact.

use super::{Explorer, Goal, Restart, Start};
use crate::code::state::State;
use crate::code::value::{Base, Value};
use crate::code::{derive, registers_in};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dispatch {
    Seeking,
    Assumed,
    Confirmed,
}

impl Dispatch {
    pub fn confirm(&mut self) {
        if *self == Self::Assumed {
            *self = Self::Confirmed;
        }
    }
}

impl Explorer<'_> {
    pub(super) fn note_dispatch(&mut self, state: &State) {
        let program = self.program;
        let Some(first) = &self.space.at_dispatch else {
            self.space.at_dispatch =
                (state.sp(program) != Some(program.first_sp())).then(|| state.clone());
            return;
        };
        let framed =
            derive::has_frame_record(program, first) && derive::has_frame_record(program, state);
        if framed || first.sp(program) == state.sp(program) {
            self.dispatch.confirm();
        } else if self.dispatch != Dispatch::Seeking {
            self.space.findings.contradicted = true;
        }
    }

    /// If no path came to the address, tries it as part of a handler. Only a symbol can show that
    /// the address and the jump are in one function.
    pub(super) fn enter_by_dispatch(&mut self, state: &mut State) -> Result<(), Restart> {
        let program = self.program;
        let (
            Goal::Reach {
                running,
                start: Start::Symbol,
                ..
            },
            Some(first),
            None,
        ) = (
            self.goal,
            &self.space.at_dispatch,
            &self.space.findings.reached,
        )
        else {
            return Ok(());
        };
        let Some(function) = program.image.function(running.address) else {
            return Ok(());
        };
        if program.position(function.address) != self.origin {
            return Ok(());
        }
        state.clone_from(first);
        state.suspect = None;
        // A handler may have changed any register that the function is free to.
        state.enter_call(program);
        let keeps_fp = derive::has_frame_record(program, state);
        for register in registers_in(program.isa.preserved.into()) {
            let is_saved = state
                .slots()
                .iter()
                .any(|slot| slot.value == Base::first(register).value());
            if is_saved && !(keeps_fp && register == program.facts.fp) {
                state.set(register, Value::Unknown);
            }
        }
        // With the earlier blocks gone, every path runs on until it proves something.
        self.space.blocks.clear();
        self.space.blocks.insert(running, state);
        self.dispatch = Dispatch::Assumed;
        self.run_blocks(state)?;
        self.space.findings.contradicted |= self.dispatch != Dispatch::Confirmed;
        Ok(())
    }
}
