//! The dataflow pass: it executes code symbolically along every path from one instruction, and joins the states where
//! paths meet, until nothing changes. `docs/architecture.md` describes the lattice and the transfer function.
//!
//! The hard part is a call that does not return: the code after it belongs to another path or another function, and is
//! reached with the wrong stack. Where the callee does not tell, that shows as a contradiction. The call is then
//! corrected and the pass starts again.

mod blocks;
mod calls;
mod claims;
mod exits;
mod frame;
mod state;
mod switch;
mod value;

use core::ops::Range;

pub(super) use frame::Frame;
pub(super) use state::State;
pub(super) use value::{Base, Symbol, Value};

use super::callee::Callees;
use super::ir::{Condition, Flow, Instruction, Position, Reg};
use super::rows::{Mark, Rows};
use super::{Claims, Program, Reader, TransferQuirk};
use crate::support::storage::{FixedVec, Storage};
use blocks::Blocks;
use calls::Correction;
use switch::Switch;

const MAX_CORRECTIONS: usize = 32;
const MAX_VARIABLE: usize = 4;

/// What a pass is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Goal {
    /// The rule at each instruction. Values are in terms of the caller's registers.
    Rows(Start),
    /// The rule at the origin, from how the returns take the frame down. Values are in terms of the registers at the
    /// origin. Without `past_calls`, no path goes on after a call.
    Return { past_calls: bool },
}

/// The evidence for the initial state at the origin, which is the instruction where a pass begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Start {
    /// A symbol says that a function starts there.
    Symbol,
    /// A heuristic proposed the start, so the pass has to validate it.
    #[default]
    Guess,
    /// It is the program's entry point. Paths continue only past calls that are known to return.
    Entry,
    /// It lies inside a function, and has the state in [`Arena::seed`].
    Inside,
}

/// The evidence that a pass has collected for and against its start.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Observations {
    /// Some path is infeasible, as when it returns with the wrong sp: the start or an edge is wrong.
    pub contradicted: bool,
    /// Some path returns to the original return address, with sp restored.
    pub balanced: bool,
    /// Some path does so after calls that were all made with the stack aligned.
    pub balanced_and_aligned: bool,
    pub aligned_call: bool,
    pub misaligned_call: bool,
    /// The link register or a callee-saved one was stored on the stack before a call.
    pub saves: bool,
    /// An indirect jump is made inside a frame, as by an interpreter. [`Arena::at_dispatch`] has that state.
    pub dispatches: bool,
    /// An indirect jump is made with sp and every callee-saved register at their values on entry.
    pub frameless_jump: bool,
    /// A path left for RISC-V's millicode, which builds the frame and jumps back.
    pub enters_millicode: bool,
    /// A path reached bytes that do not decode.
    pub met_data: bool,
    /// A path returned with an sp that is not a known offset from the CFA.
    pub unexplained: bool,
    /// A pass that began mid-function reached a return, a dispatch or analysed code with a consistent frame.
    pub intact: bool,
    /// Such a pass used a frame that it did not build, so its code is not a separate function.
    pub owns_frame: bool,
    /// The registers that it wrote until then.
    pub written: u64,
    /// The rule that a return gave assumes that a jump is a tail call, or that a system call returns.
    pub is_unsure: bool,
    /// A CFI row disagrees with the code. `has_doubt`: the path was seeded from another row, which may be the wrong one.
    pub has_false_row: bool,
    pub has_doubt: bool,
    /// The highest jump target reached with a frame set up, which is therefore still in the function.
    pub extent: u64,
}

/// The fixed memory that passes work in.
pub(super) struct Arena {
    blocks: Blocks,
    /// For each execution of a block, the offsets in it at which the mark changes.
    log: FixedVec<(u32, Mark)>,
    /// The jump targets that did not fit in `blocks`, each with the mark of the path to it.
    pub frontier: FixedVec<(Position, Mark)>,
    pub rows: Rows,
    pub callees: Callees,
    pub quirk: fn(crate::sources::Image<'_>, u64) -> TransferQuirk,
    corrections: FixedVec<(u32, Correction)>,
    /// The blocks that paths reach with different stack pointers.
    variable: FixedVec<u64>,
    /// Each call that padding follows, and the aligned address after that padding.
    padded: FixedVec<(u32, Position)>,
    pub seed: State,
    pub is_for_sweep: bool,
    /// The instructions that passes have executed, less those that a sweep has earned.
    pub work: u64,
    /// Larger functions get no more steps than one of this size.
    pub max_size: u64,
    /// The state at the function's first jump that has a frame and an unknown target.
    pub at_dispatch: Option<State>,
}

impl Arena {
    /// With room for so many jump targets in one pass. Further ones are left to another pass.
    pub fn new(storage: &mut Storage, blocks: usize) -> Self {
        Self {
            blocks: Blocks::new(storage, blocks),
            log: storage.vec(3 * blocks),
            frontier: storage.vec(blocks / 2),
            rows: Rows::new(storage, 4 * blocks, (blocks / 8).min(60_000)),
            callees: Callees::new(storage),
            quirk: |_, _| TransferQuirk::None,
            corrections: storage.vec(MAX_CORRECTIONS),
            variable: storage.vec(MAX_VARIABLE),
            padded: storage.vec(MAX_CORRECTIONS),
            seed: State::anywhere(),
            is_for_sweep: false,
            work: 0,
            max_size: 16 * blocks as u64,
            at_dispatch: None,
        }
    }
}

/// A correction has invalidated the states so far, so the pass must start again.
struct Restart;

type Step<T = ()> = Result<T, Restart>;

pub(super) struct Pass<'a> {
    pub program: Program<'a>,
    pub arena: &'a mut Arena,
    /// The function's own code, if a symbol or a table says where it ends. Else it is empty.
    pub bounds: Range<u64>,
    /// The rows of a table that are being checked. Paths then stay within the bounds.
    pub claims: Option<&'a mut Claims>,
    /// The instructions that may still be run.
    pub steps: u32,
    /// The budget left over at an early exit, which is refunded when the pass ends.
    steps_spared: u32,
    pub seen: Observations,
    /// The rule that the first return gives, and the address of that return.
    pub returned: Option<(u64, Option<Frame>)>,
    /// The last call on the path to that return.
    call_before_return: Option<state::Suspect>,
    goal: Goal,
    origin: Position,
    /// A value of sp that is a multiple of the stack's alignment.
    aligned_sp: Option<Symbol>,
    /// The function has rows already. A path ends where it meets them.
    has_rows: bool,
}

impl<'a> Pass<'a> {
    pub fn new(program: Program<'a>, arena: &'a mut Arena, bounds: Range<u64>, steps: u32) -> Self {
        arena.callees.begin_analysis();
        arena.frontier.clear();
        arena.at_dispatch = None;
        Self {
            program,
            arena,
            bounds,
            claims: None,
            steps,
            steps_spared: 0,
            seen: Observations::default(),
            returned: None,
            call_before_return: None,
            goal: Goal::Rows(Start::Guess),
            origin: Position::at(0),
            aligned_sp: None,
            has_rows: false,
        }
    }

    /// Follows every path from `origin`.
    pub fn run(&mut self, origin: Position, goal: Goal) -> Observations {
        (self.origin, self.goal) = (origin, goal);
        self.arena.corrections.clear();
        self.arena.variable.clear();
        let (frontier, steps) = (self.arena.frontier.len(), self.steps);
        while self.attempt().is_err() {
            self.arena.frontier.truncate(frontier);
        }
        self.steps += core::mem::take(&mut self.steps_spared);
        self.arena.work += u64::from(steps - self.steps);
        self.seen
    }

    /// Adds the marks of the last run to the rows of the function that is being analysed.
    pub fn keep(&mut self) {
        let arena = &mut *self.arena;
        for (address, block) in arena.blocks.iter().filter(|it| !it.1.path.has_left) {
            let marks = &arena.log[block.marks.0 as usize..block.marks.1 as usize];
            let ends = marks.iter().skip(1).map(|it| it.0).chain([block.length]);
            for (&(start, mark), end) in marks.iter().zip(ends) {
                let at = |offset: u32| address.saturating_add(offset.min(block.length).into());
                arena.rows.paint(at(start)..at(end), mark);
            }
        }
        self.has_rows = true;
    }

    fn attempt(&mut self) -> Step {
        self.steps += core::mem::take(&mut self.steps_spared);
        let (program, arena, mut state) = (self.program, &mut *self.arena, State::anywhere());
        match self.goal {
            Goal::Rows(Start::Inside) => state.clone_from(&arena.seed),
            Goal::Rows(_) => state.enter_function(program),
            Goal::Return { .. } => {}
        }
        self.aligned_sp = state.path.from_start.then(|| program.first_cfa());
        (self.seen, self.returned, state.stored_slots) = (Observations::default(), None, None);
        arena.at_dispatch.take_if(|_| !self.has_rows);
        arena.blocks.clear(self.origin.address);
        arena.log.clear();
        arena.padded.clear();
        (self.claims.iter_mut()).for_each(|claims| claims.conflicts.clear());
        arena.blocks.insert(program, 0, self.origin, &mut state);
        let (mut code, mut instruction) = (Reader::new(program), Instruction::new());
        while self.steps > 0
            && let Some((block, start)) = self.arena.blocks.take(&mut state, &mut self.steps)
        {
            let first = self.arena.log.len() as u32;
            self.run_block(block, start, &mut state, &mut code, &mut instruction)?;
            self.arena.blocks.get(block).marks = (first, self.arena.log.len() as u32);
        }
        self.blame_padding()
    }

    fn run_block(
        &mut self,
        block: usize,
        start: Position,
        state: &mut State,
        code: &mut Reader<'_>,
        instruction: &mut Instruction,
    ) -> Step {
        let program = self.program;
        if state.path.has_left && self.seen.balanced {
            return Ok(());
        }
        if self.arena.variable.contains(&start.address) {
            state.set(program.facts.sp, Base::merged_at(start.address).value());
        }
        // Execution stops at another block, at code that has rows, or at the end of the FDE that is being checked.
        let mut limit = self.claims.as_ref().map_or(u64::MAX, |claims| {
            claims.data_after(start.address).min(self.bounds.end)
        });
        if self.has_rows {
            limit = limit.min(self.arena.rows.at_last(start.address).1.end);
        }
        let mut stop = limit.min(self.arena.blocks.next_after(start.address));
        // The last logged mark is valid up to this address, unless the state changes.
        let mut marked_until = if state.path.from_start { 0 } else { u64::MAX };
        // The call that the path has just come out of, with nothing but padding since.
        let (mut at, mut called) = (start, None);
        let is_handler = self.has_rows && self.claims.is_none();
        loop {
            self.steps = self.steps.saturating_sub(1);
            if !code.decode(at, instruction) {
                self.arena.blocks.get(block).length = (at.address - start.address) as u32;
                self.seen.met_data = true;
                return self.ran_into_data(state);
            }
            if at.address >= marked_until || state.is_stale() && state.path.from_start {
                marked_until = self.mark(state, at.address, start.address);
            }
            let next = instruction.next;
            if state.path.is_after_call && !matches!(instruction.flow, Flow::Padding) {
                state.path.is_after_call = false;
                if let Some((call, after)) = called.take() {
                    self.note_padding(call, after, at);
                }
            }
            if is_handler {
                self.note_ownership(state, instruction);
            }
            let is_plain = instruction.guard.is_none()
                && matches!(instruction.flow, Flow::Next | Flow::Padding);
            if is_plain {
                state.run(program, instruction, at.address);
                if next.address < stop && self.steps > 0 && called.is_none() {
                    at = next;
                    continue;
                }
            }
            self.arena.blocks.get(block).length = (next.address - start.address) as u32;
            if !is_plain {
                if !self.transfer(state, at, instruction, start.address)? {
                    return Ok(());
                }
                if state.path.is_after_call {
                    called = Some((at.address, next.address));
                }
                stop = limit.min(self.arena.blocks.next_after(at.address));
            }
            at = next;
            let call = called.map(|(call, _)| call);
            if self.steps == 0 || call.is_some_and(|call| self.leaves_function(call, at.address)) {
                return Ok(());
            }
            // An x86 jump may lead into the middle of an instruction, past its `lock`.
            if at.address > stop && at.address < limit {
                stop = limit.min(self.arena.blocks.next_after(at.address - 1));
            }
            if at.address >= stop {
                return self.edge(state, at, call);
            }
        }
    }

    /// Logs the state's mark for the code from `address` on, in the block that begins at `block`. Gives the address
    /// at which the mark must be recomputed.
    fn mark(&mut self, state: &mut State, address: u64, block: u64) -> u64 {
        let mut until = u64::MAX;
        if self.claims.is_some() {
            until = self.judge(state, address);
        } else if state.is_stale() {
            self.derive(state);
        }
        let (log, offset) = (&mut self.arena.log, (address - block) as u32);
        if offset == 0 || log.last().is_none_or(|&(_, last)| last != state.path.mark) {
            match log.room() {
                0 => self.steps = 0,
                1 => log.push((offset, Mark::Unreached)),
                _ => log.push((offset, state.path.mark)),
            }
        }
        until
    }

    /// Derives the unwind rule from a state, and makes it the path's mark.
    #[inline(never)]
    fn derive(&mut self, state: &mut State) {
        let (program, facts) = (self.program, self.program.facts);
        if state.path.cloned {
            // The ABI has a new thread clear its frame pointer. ARM and RISC-V have no such rule, but there `clone` is
            // a leaf, unlike a function that forks.
            let is_leaf = facts.lr.is_some() && !state.has_slot_with(Base::RETURN_ADDRESS.value());
            let is_bare = is_leaf || state.get(facts.fp) == Value::Constant(0);
            return state.set_mark(Mark::Cloned { is_bare }, u32::MAX);
        }
        match state.frame(program) {
            Some(frame) => {
                let watched = frame.inputs | 1 << facts.sp | 1 << facts.fp;
                state.set_mark(self.arena.rows.add_frame(&frame), watched);
            }
            None => state.set_mark(Mark::Lost, u32::MAX),
        }
    }

    /// Executes a control-flow instruction. True if it may also fall through.
    fn transfer(
        &mut self,
        state: &mut State,
        at: Position,
        instruction: &Instruction,
        block: u64,
    ) -> Step<bool> {
        let (program, next) = (self.program, instruction.next.address);
        if let Some((condition, skipped)) = instruction.guard {
            self.branch(state, at, condition.inverse(), skipped)?;
        }
        let returns = match instruction.flow {
            Flow::SystemCall(number) => self.system_call(state, state.get(number)),
            _ => true,
        };
        state.run(program, instruction, at.address);
        match instruction.flow {
            Flow::Next | Flow::Padding | Flow::SystemCall(_) => return Ok(returns),
            Flow::Branch(when, to) => return self.branch(state, at, when, to).map(|()| true),
            Flow::Call(_) | Flow::CallTo(_) => return self.call(state, at, instruction, block),
            Flow::Jump(target) => self.jump(state, at, target, true)?,
            // A quirk may know a register that was set before the pass began.
            Flow::JumpTo(register) => match (self.target(state, register), self.quirk(next)) {
                (Value::Address(to), _) | (_, TransferQuirk::JumpsTo(to)) => {
                    self.jump(state, at, program.position(to), true)?
                }
                (target, _) => match Switch::new(program, at, target) {
                    Some(switch) => self.switch(state, switch)?,
                    None => self.computed_jump(state, at, target)?,
                },
            },
            Flow::TailCall => self.tail_call(state, at)?,
            Flow::Return(to, pops) => self.returns(state, at, state.get(to), pops)?,
            Flow::Stop => {}
        }
        Ok(false)
    }

    /// Where a jump or a call through a register leads. A JIT compiler knows where its code lies, and loads the
    /// address of a stub as a constant.
    fn target(&self, state: &State, register: Reg) -> Value {
        let image = self.program.image;
        match state.get(register) {
            Value::Constant(address)
                if image.is_generated() && !image.code(address as u64).is_empty() =>
            {
                Value::Address(address as u64)
            }
            value => value,
        }
    }

    /// What is known of the call or the jump that ends at an address.
    fn quirk(&self, end: u64) -> TransferQuirk {
        match self.program.image.is_generated() {
            true => (self.arena.quirk)(self.program.image, end),
            false => TransferQuirk::None,
        }
    }

    /// Takes a branch where the condition holds, and leaves the state as it is where it does not.
    fn branch(
        &mut self,
        state: &mut State,
        at: Position,
        condition: Condition,
        to: Position,
    ) -> Step {
        match state.implied(self.program, condition) {
            Some(implied) => state.supposing(implied, |taken| self.jump(taken, at, to, false))?,
            None => self.jump(state, at, to, false)?,
        }
        state.assume(self.program, condition.inverse());
        Ok(())
    }

    fn switch(&mut self, state: &mut State, switch: Switch) -> Step {
        let (program, mut last) = (self.program, None);
        if !switch.complete && state.path.from_start {
            self.note_dispatch(state);
        }
        self.steps = self.steps.saturating_sub(u32::from(switch.cases) / 4);
        for target in (0..switch.cases).map_while(|index| switch.case(program, index)) {
            if last.replace(target) != Some(target) && !self.is_past_function(target) {
                self.edge(state, target, None)?;
            }
        }
        Ok(())
    }

    /// Propagates a state along an edge, without changing it. `called` is the call that the path has just returned from.
    #[inline]
    fn edge(&mut self, state: &mut State, to: Position, called: Option<u64>) -> Step {
        match self.claims {
            Some(_) => self.checked_edge(state, to, called),
            None => self.arrive(state, to, called),
        }
    }

    fn arrive(&mut self, state: &mut State, to: Position, called: Option<u64>) -> Step {
        let (program, facts) = (self.program, self.program.facts);
        if self.has_rows && self.meets_rows(state, to, called) {
            return Ok(());
        }
        let block = match self.arena.blocks.find(to) {
            Ok(block) => block,
            Err(place) => {
                let is_left_out = !self.arena.blocks.insert(program, place, to, state);
                if is_left_out && !(state.is_stale() || state.path.has_left) {
                    self.arena.frontier.try_push((to, state.path.mark));
                }
                return Ok(());
            }
        };
        let known = self.arena.blocks.value(block, facts.sp);
        let (merged, mut new_sp) = (Base::merged_at(to.address).value(), None);
        let differs = known != state.get(facts.sp) && known != merged;
        if differs && !self.arena.variable.contains(&to.address) {
            let framed = state.has_frame_record(program)
                && self.arena.blocks.value(block, facts.fp) == state.get(facts.fp);
            let gap = (state.sp(program).zip(known.symbol())).and_then(|(new, old)| new.above(old));
            if let (Some(gap), false) = (gap, framed) {
                let blocks::Block { path, splits, .. } = *self.arena.blocks.get(block);
                self.blame_unseen_pop(gap, &path)?;
                self.blame_unseen_pop(gap.wrapping_neg(), &state.path)?;
                // Reaching the start with a frame means that the path ran past a noreturn call into the next function.
                let is_start = matches!(self.goal, Goal::Rows(start) if start != Start::Inside);
                if let Some(suspect) = state.path.suspect.filter(|_| is_start && to == self.origin)
                {
                    return self.correct(suspect.call, Correction::Never);
                }
                // The call does not return. A restart is needed only if this path's state has already flowed into the block.
                match called {
                    Some(call) if splits => return self.correct(call as u32, Correction::Never),
                    Some(_) => return Ok(()),
                    None => {}
                }
            }
            // A restart with a fresh symbol for sp keeps track of stores through it. With a frame pointer, none is needed.
            if !framed && self.arena.variable.try_push(to.address) {
                return Err(Restart);
            }
            new_sp = Some(merged);
        }
        self.arena.blocks.join(program, block, state, new_sp);
        Ok(())
    }
}
