//! Takes a path past a call, and corrects a call that contradicts what follows it.

use super::{Explorer, Goal, Restart, Start, Workspace};
use crate::sources::code::callee::Outcome;
use crate::sources::code::derive;
use crate::sources::code::ir::{Flow, Instruction, Position};
use crate::sources::code::start::FUNCTION_ALIGNMENT;
use crate::sources::code::state::{State, Suspect};
use crate::sources::code::value::{Base, Symbol, Value};
use crate::sources::{Image, Source};
use crate::{Arch, CodeAddress, Role};

/// What a call must do, if the code after it is to make sense.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Correction {
    Never,
    /// On 32-bit x86, a function that returns a structure pops the pointer to it.
    PopsWord,
}

impl Explorer<'_> {
    /// Applies a call. True if it may return.
    pub(super) fn call(
        &mut self,
        state: &mut State,
        at: Position,
        instruction: &Instruction,
    ) -> Result<bool, Restart> {
        let program = self.program;
        // At a call, a table such as `.ARM.exidx` tells as much as a return would.
        if let Goal::Return { .. } = self.goal
            && let Some(rule) = program
                .image
                .coarse_tables()
                .find_map(|table| table.rule_at_call(program.image, at.address))
        {
            return self.returns_by(state, at, &rule).map(|()| false);
        }
        let outcome = self.outcome(state, at, instruction);
        let outcome = match outcome {
            // The path ends, and proves nothing of a start that was guessed.
            Outcome::Unknown if may_pop_argument(program.image, instruction.next.address) => {
                self.space.seen.unexplained = true;
                Outcome::Never
            }
            outcome => outcome,
        };
        let is_goal = self.seeks(CodeAddress::Return(instruction.next.address));
        if let Outcome::ReadsPc(register) = outcome {
            state.set(register, Value::Address(instruction.next.address));
        } else {
            state.enter_call(program);
        }
        // No function calls before it has saved its link register. An exception's landing pad seems to.
        if self.goal.starts_at(Start::Guess) {
            self.space.seen.contradicted |=
                program.facts.lr.is_some() && !state.holds_return_address();
        }
        if is_goal {
            self.arrive(state);
        }
        if self.space.seen.anchored {
            return Ok(false);
        }
        let pops = match (outcome, self.goal) {
            (Outcome::ReadsPc(_), _) => return Ok(true),
            (_, Goal::Return { past_calls: false }) => return Ok(false),
            (Outcome::Unknown, goal) if goal.starts_at(Start::Entry) => return Ok(false),
            (Outcome::Returns { pops }, _) => pops,
            _ => 0,
        };
        if !is_padded_call(program.image, instruction.next.address) {
            self.check_alignment(state, at, outcome)?;
        }
        let sp = program.facts.sp;
        state.set(sp, state.get(sp).plus(pops.into()));
        // From a function's start, the returns show whether a callee popped anything. From the pc,
        // nothing does.
        let is_unchecked = matches!(self.goal, Goal::Return { .. });
        if is_unchecked && outcome == Outcome::Unknown && program.isa.callees_pop_arguments {
            state.set(sp, Base::computed_at(at.address).value());
        }
        Ok(outcome != Outcome::Never)
    }

    fn outcome(&mut self, state: &State, at: Position, instruction: &Instruction) -> Outcome {
        let program = self.program;
        match self
            .space
            .corrections
            .iter()
            .rfind(|&(call, _)| call == at.address)
        {
            Some((_, Correction::Never)) => return Outcome::Never,
            Some((_, Correction::PopsWord)) => {
                return Outcome::Returns {
                    pops: program.facts.word.into(),
                };
            }
            None => {}
        }
        // Only 32-bit code needs more of a callee then: it may be a thunk that reads the pc.
        if program.facts.word == 8 && self.is_anchored(state) {
            return Outcome::Unknown;
        }
        let callee = match instruction.flow {
            Flow::Call(callee) => callee,
            Flow::CallTo(register) => match self.target(state, register) {
                Value::Address(address) => program.position(address),
                Value::Contents(slot) if program.role_at(slot) == Some(Role::NoReturn) => {
                    return Outcome::Never;
                }
                _ => return Outcome::Unknown,
            },
            _ => return Outcome::Unknown,
        };
        let space = &mut *self.space;
        match space.callees.outcome(program, callee, &mut space.budget) {
            Outcome::ReadsPc(register) => Outcome::ReadsPc(register),
            _ if space
                .callees
                .is_just_ahead(program, instruction.next, callee) =>
            {
                Outcome::Never
            }
            outcome => outcome,
        }
    }

    /// Compilers align the stack for every call but one to a function of their own that they know
    /// to need no alignment.
    fn check_alignment(
        &mut self,
        state: &mut State,
        at: Position,
        outcome: Outcome,
    ) -> Result<(), Restart> {
        let program = self.program;
        let Some(sp) = state.sp(program) else {
            return Ok(());
        };
        let returns = matches!(outcome, Outcome::Returns { .. });
        self.aligned_sp.get_or_insert(sp);
        self.space.seen.saves |= state.has_saved(program);
        match self.misalignment(sp) {
            0 => {
                self.space.seen.aligned_call = true;
                state.circumstances.suspect = Some(Suspect {
                    call: at.address,
                    sp,
                });
            }
            _ if returns => {}
            // A function that sets up a frame pointer has shown its start, whatever its convention.
            _ if self.goal.starts_at(Start::Symbol) && derive::has_frame_record(program, state) => {
            }
            error => {
                if !self.goal.starts_at(Start::Symbol) {
                    self.blame_misalignment(state, error)?;
                }
                self.space.seen.misaligned_call = true;
                state.circumstances.misaligned = true;
            }
        }
        Ok(())
    }

    /// How far `sp` is above a multiple of the stack's alignment. Zero if that cannot be told.
    pub(super) fn misalignment(&self, sp: Symbol) -> i32 {
        let height = self.aligned_sp.and_then(|aligned| sp.above(aligned));
        height
            .unwrap_or(0)
            .rem_euclid(self.program.isa.stack_alignment.into())
    }

    pub(super) fn blame_misalignment(&mut self, state: &State, error: i32) -> Result<(), Restart> {
        let Some(Suspect { call, .. }) = state.circumstances.suspect else {
            return Ok(());
        };
        self.blame_unseen_pop(
            error - i32::from(self.program.isa.stack_alignment),
            state.circumstances.suspect,
            None,
        )?;
        self.correct(call, Correction::Never)
    }

    /// One path's sp is `gap` above another's. If that is one word, the lower one missed a pop.
    pub(super) fn blame_unseen_pop(
        &mut self,
        gap: i32,
        one: Option<Suspect>,
        other: Option<Suspect>,
    ) -> Result<(), Restart> {
        let lower = match (self.program.image.arch(), gap) {
            (Arch::X86, -4) => one,
            (Arch::X86, 4) => other,
            _ => None,
        };
        lower.map_or(Ok(()), |Suspect { call, .. }| {
            self.correct(call, Correction::PopsWord)
        })
    }

    /// Starts again with a correction. If it has been tried or there is no room, the contradiction stands.
    pub(super) fn correct(&mut self, call: u64, correction: Correction) -> Result<(), Restart> {
        let space = &mut *self.space;
        let tried = space
            .corrections
            .iter()
            .any(|known| known == (call, correction));
        if !tried && space.corrections.push((call, correction)) {
            space.variable.clear();
            return Err(Restart);
        }
        space.seen.contradicted = true;
        Ok(())
    }

    pub(super) fn note_padding(&mut self, call: u64, after: Position) {
        let is_guess = self.goal.starts_at(Start::Guess);
        if is_guess
            && after.address.is_multiple_of(FUNCTION_ALIGNMENT)
            && !self.space.padded.iter().any(|(known, _)| known == call)
        {
            self.space.padded.push((call, after));
        }
    }

    /// Code is aligned for a jump to it, or because a function starts. If no jump was seen, the
    /// call before the padding was its function's last instruction.
    pub(super) fn blame_padding(&mut self) -> Result<(), Restart> {
        let Workspace { padded, blocks, .. } = &mut *self.space;
        let last = padded.iter().find(|&(_, after)| !blocks.contains(after));
        last.map_or(Ok(()), |(call, _)| self.correct(call, Correction::Never))
    }

    /// A path has met bytes that are no instruction: on ARM, the literals that follow a function.
    pub(super) fn ran_into_data(&mut self, state: &State) -> Result<(), Restart> {
        match state.circumstances.suspect {
            Some(Suspect { call, .. }) if !self.program.image.arch().is_x86() => {
                self.correct(call, Correction::Never)
            }
            _ => Ok(()),
        }
    }

    /// Applies a system call. True if it may return.
    pub(super) fn system_call(&mut self, state: &mut State, number: Value) -> bool {
        let isa = self.program.isa;
        let Value::Constant(number) = number else {
            self.space.seen.is_unsure = true;
            return true;
        };
        state.circumstances.cloned |= isa.clone_system_calls.contains(&number);
        !isa.final_system_calls.contains(&number)
    }
}

/// Whether a call returns to the middle of generated code that pads the stack as it runs. HotSpot's
/// `MacroAssembler::call_VM_leaf_base` calls both with and without a word of padding, as it does not
/// know how the stack is aligned:
///
/// ```text
///     test spl, 15;  je 1f;  sub rsp, 8;  call f;  add rsp, 8;  jmp 2f
/// 1:  call f
/// ```
///
/// The analysis would take one of the two for proof that an earlier call never returns. Test:
/// `a_call_that_aligns_the_stack_at_run_time_does_not_hide_the_return`.
fn is_padded_call(image: Image<'_>, return_address: u64) -> bool {
    image.is_generated()
        && matches!(
            image.code(return_address),
            [0x48, 0x83, 0xc4, 8, 0xe9 | 0xeb, ..]
        )
}

/// Whether a call in generated code is one to PyPy's write barrier, which ends in `ret 8`:
///
/// ```text
///     push r8;  lea r11, [r11 - 0x4657ae8];  call r11
/// ```
///
/// r11 is often known only from code before the pc, so the callee cannot be read. A path that went on past the call
/// would miss the return address by a word. Test: `a_stub_that_pops_its_argument_gives_no_false_caller`.
fn may_pop_argument(image: Image<'_>, return_address: u64) -> bool {
    let [before @ .., 0x41, 0xff, 0xd3] = image.code_before(return_address) else {
        return false;
    };
    let before_load = match before {
        [rest @ .., 0x49, 0xbb, _, _, _, _, _, _, _, _]
        | [rest @ .., 0x41, 0xbb, _, _, _, _]
        | [rest @ .., 0x4d, 0x8d, 0x9b, _, _, _, _]
        | [rest @ .., 0x4d, 0x8d, 0x5b, _] => rest,
        _ => before,
    };
    image.is_generated() && matches!(before_load, [.., 0x50..=0x57])
}
