//! The effect of a call on a state. Where the code after a call is inconsistent, the call is reclassified.

use super::state::{Path, State, Suspect};
use super::value::{Base, Symbol, Value};
use super::{Arena, Goal, Pass, Restart, Start, Step};
use crate::sources::Source;
use crate::sources::code::callee::{Outcome, is_just_ahead};
use crate::sources::code::ir::{Flow, Instruction, Position};
use crate::sources::code::start::FUNCTION_ALIGNMENT;
use crate::sources::code::{TransferQuirk, registers_in};
use crate::{Arch, CallingConvention};

/// What a callee is inferred to do, to make the code after its call consistent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Correction {
    Never,
    /// On 32-bit x86, a function that returns a structure pops the pointer to it.
    PopsWord,
}

/// The function that is called, or else the slot that its address is read from.
type Callee = Result<Position, Option<u64>>;

impl Pass<'_> {
    /// Applies a call in the block that begins at `block`. True if it may return.
    pub(super) fn call(
        &mut self,
        state: &mut State,
        at: Position,
        instruction: &Instruction,
        block: u64,
    ) -> Step<bool> {
        let (program, image, next) = (self.program, self.program.image, instruction.next.address);
        let sp = program.facts.sp;
        if let Flow::Call(to) = instruction.flow {
            if program.is_speculation_trap(next) {
                state.set(sp, state.get(sp).plus(-i64::from(program.facts.word)));
                return self.edge(state, to, None).map(|()| false);
            } else if self.bounds.contains(&to.address) && program.is_retpoline(to.address) {
                self.enter_inner_function(to)?;
            }
        }
        if let Goal::Return { past_calls } = self.goal {
            // At a call, a table such as `.ARM.exidx` tells as much as a return would.
            let mut coarse = image.coarse_tables();
            if let Some(rule) = coarse.find_map(|table| table.rule_at_call(image, at.address)) {
                return self.returns_by(state, at, &rule).map(|()| false);
            }
            // The path ends here, so the callee matters only in 32-bit code, where it may be a `get_pc_thunk`.
            if !past_calls && program.facts.word == 8 {
                return Ok(false);
            }
        }
        let (quirk, callee) = (self.quirk(next), self.callee(state, instruction.flow));
        let outcome = match (self.outcome(state, at, instruction.next, callee), quirk) {
            (Outcome::Unknown, TransferQuirk::Pops(pops)) => Outcome::Returns(pops),
            (outcome, _) => outcome,
        };
        state.path.is_after_call = true;
        if let Outcome::ReadsPc(register) = outcome {
            state.set(register, Value::Address(next));
            return Ok(true);
        }
        let is_unbounded = state.path.from_start && !self.bounds.contains(&at.address);
        // Only a prologue saves the link register, so the last call was noreturn and the path is in the next function.
        let fell_through = is_unbounded && state.has_slot_with(Base::STALE_LINK.value());
        if let Some(suspect) = state.path.suspect.filter(|_| fell_through) {
            self.correct(suspect.call, Correction::Never)?;
        }
        state.enter_call(program, self.kept_by(state, callee));
        if let Some(lr) = program.facts.lr {
            let address = Base::RETURN_ADDRESS.value();
            // A call with the return address unsaved means that the origin is no function's start. It may be a landing pad.
            let is_lost = !state.has_slot_with(address) && state.holder_of(address).is_none();
            if state.path.from_start && is_lost {
                if self.goal == Goal::Rows(Start::Guess) {
                    self.refute();
                }
                if self.claims.is_some() {
                    return Ok(false);
                }
            }
            if is_unbounded && outcome == Outcome::Unknown {
                state.set(lr, Base::STALE_LINK.value());
            }
        }
        // The call's last byte has the rule for its return address.
        if state.path.from_start && self.claims.is_none() && state.is_stale() {
            self.mark(state, next - 1, block);
        }
        let pops = match (outcome, self.goal) {
            (_, Goal::Return { past_calls: false })
            | (Outcome::Unknown, Goal::Rows(Start::Entry)) => return Ok(false),
            (Outcome::Returns(pops), _) => pops,
            _ => 0,
        };
        if quirk == TransferQuirk::None {
            self.check_alignment(state, at, outcome)?;
        }
        if pops != 0 {
            state.set(sp, state.get(sp).plus(pops.into()));
        }
        // A `__stdcall` callee pops its arguments. A pass from the start detects that at the returns; one from the pc cannot.
        let may_pop = !state.path.from_start
            && outcome == Outcome::Unknown
            && (image.arch(), image.convention()) == (Arch::X86, CallingConvention::Windows);
        if may_pop || self.claims_leave_sp_open(state) {
            state.set(sp, Base::computed_at(at.address).value());
        }
        Ok(outcome != Outcome::Never)
    }

    /// GCC can put a retpoline inside the function that calls it, under that function's CFI.
    #[inline(never)] // The second state would be on the stack under every callee's analysis.
    fn enter_inner_function(&mut self, start: Position) -> Step {
        let mut state = State::anywhere();
        state.enter_function(self.program);
        self.edge(&mut state, start, None)
    }

    fn callee(&self, state: &State, flow: Flow) -> Callee {
        match flow {
            Flow::Call(callee) => Ok(callee),
            Flow::CallTo(register) => match self.target(state, register) {
                Value::Address(address) => Ok(self.program.position(address)),
                Value::Contents(slot) => Err(Some(slot)),
                _ => Err(None),
            },
            _ => Err(None),
        }
    }

    fn outcome(&mut self, state: &State, at: Position, next: Position, callee: Callee) -> Outcome {
        let program = self.program;
        let (mut corrections, pops) = (self.arena.corrections.iter(), program.facts.word.into());
        match corrections.rfind(|it| it.0 == at.address as u32) {
            Some((_, Correction::Never)) => return Outcome::Never,
            Some((_, Correction::PopsWord)) => return Outcome::Returns(pops),
            None => {}
        }
        // When checking CFI, the next row shows whether a call returns, so the callee need not be decoded.
        if self.claims.as_ref().is_some_and(|it| !it.is_at_calls) && program.facts.word == 8 {
            return Outcome::Unknown;
        }
        let callee = match callee {
            Ok(callee) if self.must_read_callee(state, at) => callee,
            Ok(Position { address, .. }) | Err(Some(address)) if program.never_returns(address) => {
                return Outcome::Never;
            }
            _ => return Outcome::Unknown,
        };
        // A callee's outcome is cached, so each pass is charged only an eighth of its cost.
        let (callees, mut left) = (&mut self.arena.callees, u32::MAX);
        let outcome = callees.outcome(program, callee, &mut left);
        self.steps = self.steps.saturating_sub((u32::MAX - left) / 8);
        match outcome {
            Outcome::ReadsPc(register) => Outcome::ReadsPc(register),
            _ if is_just_ahead(program, next, callee) => Outcome::Never,
            outcome => outcome,
        }
    }

    /// Whether to decode the callee to see if it returns, which is most of a pass's cost. Compiled 64-bit code makes
    /// nearly all of a function's calls with the same sp. So if such a call is noreturn, the code after it either has
    /// the same frame, or is the target of a jump that exposes the difference.
    fn must_read_callee(&self, state: &State, at: Position) -> bool {
        let program = self.program;
        if program.facts.word == 4 || !self.bounds.contains(&at.address) {
            return true;
        }
        let height = self.height(state.sp(program));
        let is_usual = self.misalignment(state.sp(program)) == 0
            && state.path.suspect.is_none_or(|last| last.height == height)
            && !program.image.is_generated();
        !(is_usual || program.facts.call_pushes() && state.has_frame_record(program))
    }

    /// The registers that a call leaves alone. Assembly that realigns its stack, as by x86inc's macros, may keep the
    /// old sp or the return address in a scratch register while it calls helpers of its own.
    fn kept_by(&mut self, state: &State, callee: Callee) -> u64 {
        let program = self.program;
        let (kept, address) = (program.kept_by_calls(), Base::RETURN_ADDRESS.value());
        let has_cfa = |register| state.points_into_frame(program, register);
        let needs_scratch = state.path.from_start
            && (!has_cfa(program.facts.sp)
                && !has_cfa(program.facts.fp)
                && registers_in(state.listed & !kept).any(has_cfa)
                || !state.has_slot_with(address) && state.holder_of(address) != program.facts.lr);
        match callee {
            Ok(callee) if needs_scratch => {
                kept | !self.arena.callees.writes(program, callee, &mut self.steps)
                    & u64::from(u32::MAX)
            }
            _ => kept,
        }
    }

    /// Whether symbols show that code which runs on from `call` to `address` is in another function.
    #[inline]
    pub(super) fn leaves_function(&self, call: u64, address: u64) -> bool {
        match self.bounds.contains(&call) {
            true => address >= self.bounds.end,
            false => self.program.leaves_function(call, address),
        }
    }

    /// Compilers align the stack for every call but one to a function of their own that they know
    /// to need no alignment.
    fn check_alignment(&mut self, state: &mut State, at: Position, outcome: Outcome) -> Step {
        let (program, sp) = (self.program, state.sp(self.program));
        let has_symbol = self.goal == Goal::Rows(Start::Symbol)
            || !self.bounds.is_empty() && self.goal == Goal::Rows(Start::Inside);
        self.aligned_sp = self.aligned_sp.or(sp);
        self.seen.saves = self.seen.saves || state.has_saved(program);
        match self.misalignment(sp) {
            0 => {
                self.seen.aligned_call = true;
                let (call, height) = (at.address as u32, self.height(sp));
                state.path.suspect = Some(Suspect { call, height });
            }
            _ if matches!(outcome, Outcome::Returns(_)) || self.claims.is_some() => {}
            // A symbol and a frame record confirm the start, even under a convention that does not align the stack.
            _ if has_symbol && state.has_frame_record(program) => {}
            error => {
                if !has_symbol {
                    self.blame_misalignment(state, error)?;
                }
                (self.seen.misaligned_call, state.path.misaligned) = (true, true);
            }
        }
        Ok(())
    }

    pub(super) fn height(&self, sp: Option<Symbol>) -> Option<i32> {
        sp?.above(self.aligned_sp?)
    }

    /// How far `sp` is above a multiple of the stack's alignment. Zero if that cannot be told.
    pub(super) fn misalignment(&self, sp: Option<Symbol>) -> i32 {
        self.height(sp).unwrap_or(0) & (i32::from(self.program.isa.stack_alignment) - 1)
    }

    pub(super) fn blame_misalignment(&mut self, state: &State, error: i32) -> Step {
        let Some(Suspect { call, .. }) = state.path.suspect else {
            return Ok(());
        };
        if error + 4 == self.program.isa.stack_alignment.into() {
            self.blame_unseen_pop(4, &state.path)?;
        }
        self.correct(call, Correction::Never)
    }

    /// On 32-bit x86, an sp that is one word too low means that a callee popped its struct pointer. After a misaligned
    /// call, several callees may have.
    pub(super) fn blame_unseen_pop(&mut self, shortfall: i32, path: &Path) -> Step {
        let is_likely = shortfall == 4 || path.misaligned && matches!(shortfall, 8 | 12);
        let suspect = path
            .suspect
            .filter(|_| is_likely && self.program.image.arch() == Arch::X86);
        suspect.map_or(Ok(()), |it| self.correct(it.call, Correction::PopsWord))
    }

    /// Starts again with a correction. If it has been tried or there is no room, the contradiction stands.
    pub(super) fn correct(&mut self, call: u32, correction: Correction) -> Step {
        let arena = &mut *self.arena;
        let new = (call, correction);
        if !arena.corrections.contains(&new) && arena.corrections.try_push(new) {
            arena.variable.clear();
            return Err(Restart);
        }
        self.seen.contradicted = true;
        Ok(())
    }

    /// Aborts a pass whose start is disproved, and refunds its remaining steps.
    pub(super) fn refute(&mut self) {
        self.seen.contradicted = true;
        self.stop_after(0);
    }

    pub(super) fn stop_after(&mut self, steps: u32) {
        let spared = self.steps.saturating_sub(steps);
        (self.steps, self.steps_spared) = (self.steps - spared, self.steps_spared + spared);
    }

    /// Records that padding lies between a call's `return_address` and the next real instruction, `after`.
    #[inline]
    pub(super) fn note_padding(&mut self, call: u64, return_address: u64, after: Position) {
        let is_unbounded =
            matches!(self.goal, Goal::Rows(Start::Guess | Start::Inside)) && self.bounds.is_empty();
        let (padded, call) = (&mut self.arena.padded, call as u32);
        if is_unbounded
            && after.address > return_address
            && after.address.is_multiple_of(FUNCTION_ALIGNMENT)
            && !padded.iter().any(|known| known.0 == call)
        {
            padded.try_push((call, after));
        }
    }

    /// Code is aligned for a jump to it, or because a function starts. If no jump was seen, the
    /// call before the padding was its function's last instruction.
    pub(super) fn blame_padding(&mut self) -> Step {
        let Arena { padded, blocks, .. } = &mut *self.arena;
        let last = padded.iter().find(|it| blocks.find(it.1).is_err()).copied();
        last.map_or(Ok(()), |(call, _)| self.correct(call, Correction::Never))
    }

    /// A path has reached bytes that do not decode. On ARM they are the literal pool after a noreturn call.
    pub(super) fn ran_into_data(&mut self, state: &State) -> Step {
        let has_literals = !self.program.image.arch().is_x86() || self.claims.is_some();
        let suspect = state.path.suspect.filter(|_| has_literals);
        suspect.map_or(Ok(()), |it| self.correct(it.call, Correction::Never))
    }

    /// Applies a system call. True if it may return.
    pub(super) fn system_call(&mut self, state: &mut State, number: Value) -> bool {
        let isa = self.program.isa;
        state.path.is_after_call = true;
        let Value::Constant(number) = number else {
            self.seen.is_unsure = true;
            return true;
        };
        if isa.clone_system_calls.contains(&number) {
            (state.path.cloned, state.path.watched) = (true, 0);
        }
        !isa.final_system_calls.contains(&number)
    }
}
