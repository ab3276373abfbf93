//! Runs code over symbols in place of values, along every path, until nothing more is learnt.
//!
//! The hard part is a call that does not return: the code after it belongs to another path or
//! another function, and is reached with the wrong stack. Where the callee does not tell, that shows
//! as a contradiction. The call is then corrected and the exploration starts again.

mod calls;
mod dispatch;
mod exits;
mod goal;

use super::Program;
use super::blocks::{Blocks, List};
use super::callee::Callees;
use super::ir::{Flow, Instruction, Position, Reg};
use super::state::State;
use super::switch::Switch;
use super::value::{Base, Value};
use super::{derive, framed};
use crate::CodeAddress;
use crate::rule::Rule;
use crate::support::storage::Storage;
use calls::Correction;
use dispatch::Assumption;

/// The most instructions run in one exploration, so that it leaves budget for others.
const MAX_STEPS: u32 = 100_000;
/// The most in a first, quick search for a return, where a symbol offers another way.
const QUICK_STEPS: u32 = 300;
/// The same in a function that begins by setting up its frame pointer, where only an epilogue needs that search.
const FRAMED_STEPS: u32 = 16;
/// How many more are run once there is a plain answer, to hear of paths that disagree.
const STEPS_AFTER_ANSWER: u32 = 150;
const MAX_CORRECTIONS: usize = 32;
const MAX_VARIABLE: usize = 4;

/// What an exploration is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Goal {
    /// To get from a function's start to an address, which is without its state bits.
    /// `running` is the instruction at the address, or the call before it.
    Reach {
        address: CodeAddress,
        running: Position,
        start: Start,
    },
    /// To get from an instruction to a return. Without `past_calls`, no path goes on after a call.
    Return { past_calls: bool },
}

impl Goal {
    fn starts_at(self, kind: Start) -> bool {
        matches!(self, Self::Reach { start, .. } if start == kind)
    }
}

/// How a function's start is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Start {
    Symbol,
    Guess,
    /// It is the entry point, after which only calls that surely return are passed.
    Entry,
}

/// What an exploration saw.
#[derive(Debug, Default)]
pub(super) struct Observations {
    /// The state at the address to reach.
    pub reached: Option<State>,
    /// The rule that the first return gives, and the address of that return.
    pub returned: Option<(u64, Option<Rule>)>,
    /// That rule rests on a jump being a tail call, or on a system call returning.
    pub is_unsure: bool,
    /// Something was seen that cannot happen if the start and the paths are real.
    pub contradicted: bool,
    /// Some path gives the caller back its stack and its return address.
    pub balanced: bool,
    /// Some path does so after calls that were all made with the stack aligned.
    pub balanced_and_aligned: bool,
    /// The address lies where a symbol's function has its frame pointer set up.
    pub anchored: bool,
    pub aligned_call: bool,
    pub misaligned_call: bool,
    /// The link register or a callee-saved one was stored on the stack before a call.
    pub saves: bool,
    /// A path jumps to an unknown place with a frame on the stack.
    pub dispatches: bool,
    /// A path does so with sp and every callee-saved register as they were at the start.
    pub frameless_jump: bool,
    /// A path with a frame jumps over the address, which is therefore in the same function.
    spans: bool,
    /// A path met bytes that are no instruction, or went on with an sp that was not followed.
    pub unexplained: bool,
}

impl Observations {
    /// Whether the code does nothing but jump through a pointer.
    pub fn is_thunk(&self) -> bool {
        self.frameless_jump
            && !(self.contradicted || self.unexplained || self.aligned_call || self.misaligned_call)
    }
}

/// The fixed space that explorations work in.
pub(super) struct Workspace {
    blocks: Blocks,
    /// Room for the state of the block that a path has come to.
    known: State,
    pub callees: Callees,
    pub bodies: framed::Bodies,
    corrections: List<(u64, Correction), MAX_CORRECTIONS>,
    /// The blocks that paths reach with different stack pointers.
    variable: List<u64, MAX_VARIABLE>,
    /// Each call that padding follows, and the aligned address after that padding.
    padded: List<(u64, Position), MAX_CORRECTIONS>,
    /// The state at the first jump that has a frame and an unknown target.
    at_dispatch: Option<State>,
    pub seen: Observations,
    /// The instructions that the whole analysis may still run.
    pub budget: u32,
}

/// Something was learnt that makes the states so far wrong.
struct Restart;

struct Explorer<'a> {
    program: Program<'a>,
    space: &'a mut Workspace,
    goal: Goal,
    origin: Position,
    steps: u32,
    /// Present while the address is tried as part of a handler.
    assumption: Option<Assumption>,
    /// The first call made from an unknown depth, which tells how the stack is aligned.
    aligned_sp: Option<super::value::Symbol>,
}

impl Workspace {
    pub fn new(storage: &mut Storage) -> Self {
        Self {
            blocks: Blocks::new(storage),
            known: State::anywhere(),
            callees: Callees::new(storage),
            bodies: framed::Bodies::new(storage),
            corrections: List::new(),
            variable: List::new(),
            padded: List::new(),
            at_dispatch: None,
            seen: Observations::default(),
            budget: 0,
        }
    }

    /// Explores every path from `origin`.
    pub fn explore(&mut self, program: Program<'_>, origin: Position, goal: Goal) -> &Observations {
        self.corrections.clear();
        self.variable.clear();
        let steps = match goal {
            Goal::Return { past_calls: false }
                if framed::keeps_frame_pointer(program, origin.address) =>
            {
                FRAMED_STEPS
            }
            Goal::Return { past_calls: false }
                if program.image.function(origin.address).is_some() =>
            {
                QUICK_STEPS
            }
            _ => MAX_STEPS,
        };
        let mut explorer = Explorer {
            program,
            space: self,
            goal,
            origin,
            steps,
            aligned_sp: None,
            assumption: None,
        };
        while explorer.run().is_err() {}
        &self.seen
    }
}

impl Explorer<'_> {
    fn run(&mut self) -> Result<(), Restart> {
        let program = self.program;
        let mut state = match self.goal {
            Goal::Reach { .. } => State::at_start(program),
            Goal::Return { .. } => State::anywhere(),
        };
        self.aligned_sp = matches!(self.goal, Goal::Reach { .. }).then(|| program.first_cfa());
        self.space.seen = Observations::default();
        self.space.blocks.clear();
        self.space.padded.clear();
        self.space.at_dispatch = None;
        self.assumption = None;
        self.space.blocks.insert(self.origin, &state, program.facts);
        self.run_blocks(&mut state)?;
        if self.space.seen.anchored {
            return Ok(());
        }
        self.blame_padding()?;
        self.enter_by_dispatch(&mut state)
    }

    /// Runs blocks until none is waiting. `state` is only room to work in.
    fn run_blocks(&mut self, state: &mut State) -> Result<(), Restart> {
        while let Some(position) = self.space.blocks.take(self.origin.address, state) {
            if self.steps == 0 || self.space.budget == 0 {
                break;
            }
            self.run_block(position, state)?;
        }
        Ok(())
    }

    fn run_block(&mut self, block: Position, state: &mut State) -> Result<(), Restart> {
        let program = self.program;
        let mut instruction = Instruction::new();
        let mut at = block;
        let mut next_block = self.space.blocks.next_after(at.address);
        // The call that the path has just come out of, with nothing but padding since.
        let mut called = None;
        let mut was_padding = false;
        if self
            .space
            .variable
            .iter()
            .any(|address| address == at.address)
        {
            state.set(program.facts.sp, Base::merged_at(at.address).value());
        }
        loop {
            self.steps = self.steps.saturating_sub(1);
            self.space.budget = self.space.budget.saturating_sub(1);
            if !program.decode(at, &mut instruction) {
                self.space.seen.unexplained = true;
                self.space.blocks.set_end(block, at.address);
                return self.ran_into_data(state);
            }
            let Instruction {
                flow, next, guard, ..
            } = instruction;
            if self.seeks(CodeAddress::Exact(at.address)) {
                self.arrive(state);
            }
            if self.space.seen.anchored {
                return Ok(());
            }
            self.note_ownership(state, instruction.ops());
            self.note_span(state, at, flow);
            let branches = guard.is_some() || !matches!(flow, Flow::Next | Flow::Padding);
            if branches {
                self.space.blocks.set_end(block, next.address);
            }
            if let Some((condition, skipped)) = guard {
                self.branch(state, condition.inverse(), skipped)?;
                state.assume(program, condition);
            }
            if let Some(call) = called
                .take_if(|_| flow != Flow::Padding)
                .filter(|_| was_padding)
            {
                self.note_padding(call, at);
            }
            was_padding = flow == Flow::Padding;
            if !self.step(state, at, &instruction)? {
                return Ok(());
            }
            if matches!(flow, Flow::Call(_) | Flow::CallTo(_) | Flow::SystemCall(_)) {
                called = Some(at.address);
            }
            if branches {
                next_block = self.space.blocks.next_after(at.address);
            }
            at = next;
            let stuck = self.steps == 0 || self.space.budget == 0;
            if stuck || called.is_some_and(|call| program.leaves_function(call, at.address)) {
                return Ok(());
            }
            if at.address > next_block {
                next_block = self.space.blocks.next_after(at.address - 1);
            }
            if at.address == next_block {
                self.space.blocks.set_end(block, at.address);
                return self.edge(state, at, called);
            }
        }
    }

    /// Runs one instruction. True if the path goes on to the next.
    fn step(
        &mut self,
        state: &mut State,
        at: Position,
        instruction: &Instruction,
    ) -> Result<bool, Restart> {
        let program = self.program;
        if let Flow::SystemCall(number) = instruction.flow {
            if self.seeks(CodeAddress::Return(instruction.next.address)) {
                self.arrive(state);
            }
            let returns = self.system_call(state, state.get(number));
            state.run(program, instruction.ops(), at.address);
            return Ok(returns);
        }
        state.run(program, instruction.ops(), at.address);
        match instruction.flow {
            Flow::Next | Flow::Padding | Flow::SystemCall(_) => return Ok(true),
            Flow::Branch(condition, target) => {
                self.branch(state, condition, target)?;
                state.assume(program, condition.inverse());
                return Ok(true);
            }
            // The path ends here whatever the callee does, unless it is one of 32-bit code's thunks that read the pc.
            Flow::Call(_) | Flow::CallTo(_)
                if self.goal == (Goal::Return { past_calls: false })
                    && program.facts.word == 8
                    && program.image.coarse_tables().next().is_none() => {}
            Flow::Call(_) | Flow::CallTo(_) => return self.call(state, at, instruction),
            Flow::Jump(target) => self.jump(state, at, target)?,
            Flow::JumpTo(register) => match self.target(state, register) {
                Value::Address(address) => self.jump(state, at, program.position(address))?,
                target => match Switch::new(program, at, target) {
                    Some(switch) => self.switch(state, switch)?,
                    None => self.computed_jump(state, at, target)?,
                },
            },
            Flow::TailCall => self.tail_call(state, at)?,
            Flow::Return { to, .. } => self.returns(state, at, state.get(to))?,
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

    fn branch(
        &mut self,
        state: &State,
        condition: super::ir::Condition,
        target: Position,
    ) -> Result<(), Restart> {
        let mut taken = state.clone();
        taken.assume(self.program, condition);
        if self.is_tail_call(&taken, target)
            || self.program.is_past_function(self.origin.address, target)
        {
            return Ok(());
        }
        self.edge(&taken, target, None)
    }

    fn jump(&mut self, state: &State, at: Position, target: Position) -> Result<(), Restart> {
        if self.is_tail_call(state, target) {
            return self.tail_call(state, at);
        }
        self.edge(state, target, None)
    }

    fn switch(&mut self, state: &State, switch: Switch) -> Result<(), Restart> {
        let program = self.program;
        let mut last = None;
        if !switch.complete && matches!(self.goal, Goal::Reach { .. }) {
            self.note_dispatch(state);
        }
        self.space.budget = self.space.budget.saturating_sub(switch.cases.into());
        for target in (0..switch.cases).map_while(|index| switch.case(program, index)) {
            // Compilers point the cases that cannot happen at the end of the function.
            if last.replace(target) != Some(target)
                && !program.is_past_function(self.origin.address, target)
            {
                self.edge(state, target, None)?;
            }
        }
        Ok(())
    }

    /// Brings a state to a block. `called` is the call that the path has just come out of.
    fn edge(&mut self, state: &State, to: Position, called: Option<u64>) -> Result<(), Restart> {
        let program = self.program;
        let is_variable = self
            .space
            .variable
            .iter()
            .any(|address| address == to.address);
        let known = &mut self.space.known;
        let Some(splits) = self.space.blocks.load(to, known) else {
            self.space.blocks.insert(to, state, program.facts);
            return Ok(());
        };
        if self.assumption.is_some()
            && known.sp(program) != state.sp(program)
            && !derive::has_frame_record(program, state)
        {
            self.space.seen.contradicted |= called.is_none();
            return Ok(());
        }
        let merged = Base::merged_at(to.address).value();
        let (sp, mut is_changed) = (program.facts.sp, false);
        if known.get(sp) != state.get(sp) && known.get(sp) != merged && !is_variable {
            let framed = derive::has_frame_record(program, known)
                && known.get(program.facts.fp) == state.get(program.facts.fp);
            let gap = state
                .sp(program)
                .zip(known.sp(program))
                .and_then(|(new, old)| new.above(old));
            let earlier = known.circumstances.suspect;
            if let (Some(gap), false) = (gap, framed) {
                self.blame_unseen_pop(gap, state.circumstances.suspect, earlier)?;
                // No function comes back to its start with a frame. The one after it may jump there.
                if let (Goal::Reach { .. }, Some(suspect), true) =
                    (self.goal, state.circumstances.suspect, to == self.origin)
                {
                    return self.correct(suspect.call, Correction::Never);
                }
                if let Some(call) = called {
                    // Unless the block has been run with this path's state, it is enough to stop here.
                    return if splits {
                        self.correct(call, Correction::Never)
                    } else {
                        Ok(())
                    };
                }
            }
            // Starting again keeps what is stored through the new sp, which only matters with no fp.
            if !framed && self.space.variable.push(to.address) {
                return Err(Restart);
            }
            self.space.known.set(sp, merged);
            is_changed = true;
        }
        if self.space.known.merge(program, state) || is_changed {
            self.space.blocks.update(to, &self.space.known);
        }
        Ok(())
    }
}
