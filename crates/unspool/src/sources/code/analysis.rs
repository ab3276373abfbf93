//! Weighs what explorations find, and answers only when the evidence is enough.

use super::explore::{Goal, Start, Workspace};
use super::ir::{Flow, Instruction, Op, Position};
use super::value::{Base, Value};
use super::{Analysis, Program, derive, framed, start};
use crate::rule::Rule;
use crate::{Arch, CodeAddress, Role};

/// The most instructions decoded for one address.
pub(super) const BUDGET: u32 = 400_000;
/// How far from the entry point the code that runs before the first call can lie.
const ENTRY_REACH: u64 = 512;

/// The search for one address's rule.
pub(super) struct Query<'a> {
    pub program: Program<'a>,
    pub space: &'a mut Workspace,
    /// Without its state bits.
    pub address: CodeAddress,
    /// The instruction that is running: the one at the pc, or the call before the return address.
    pub running: Position,
}

impl Query<'_> {
    pub fn answer(&mut self) -> Analysis {
        if self.is_in_entry_code() {
            return Analysis::Root;
        }
        if self.is_in_millicode() {
            return Analysis::Unknown;
        }
        // A rule from sp is the better one, as the frame pointer may not be known. A return would give no other.
        let (program, here) = (self.program, self.running.address);
        if !framed::keeps_frame_pointer(program, here)
            && let Some(rule) = self.space.bodies.rule(program, here)
        {
            return Analysis::Rule(rule);
        }
        let unconfirmed = match self.by_plain_return() {
            Ok(rule) => return Analysis::Rule(rule),
            Err(unconfirmed) => unconfirmed,
        };
        // Data and dead code lie between a JIT compiler's functions, so a start is hard to guess there.
        let image = self.program.image;
        if image.is_generated()
            && image.function(self.running.address).is_none()
            && let Some(rule) = self
                .by_returning(true)
                .filter(|_| !self.space.seen.is_unsure)
        {
            return Analysis::Rule(rule);
        }
        self.space
            .bodies
            .rule(self.program, self.running.address)
            .map(Analysis::Rule)
            .or_else(|| self.by_start())
            .or_else(|| {
                unconfirmed
                    .or_else(|| self.by_returning(true))
                    .map(Analysis::Rule)
            })
            .unwrap_or(Analysis::Unknown)
    }

    /// The answer, if it needs no symbols.
    pub fn answer_without_symbols(&mut self) -> Analysis {
        if self
            .entry_nearby()
            .is_some_and(|entry| self.is_in_loader_entry(entry))
        {
            return Analysis::Root;
        }
        if self.is_in_entry_code() || self.is_in_millicode() {
            return Analysis::Unknown;
        }
        self.by_plain_return()
            .map_or(Analysis::Unknown, Analysis::Rule)
    }

    /// A return that no call precedes needs no other evidence, and is the quickest to find.
    /// The error holds a rule that does need more.
    #[expect(clippy::result_large_err, reason = "a walk may not allocate")]
    fn by_plain_return(&mut self) -> Result<Rule, Option<Rule>> {
        let rule = self.by_returning(false).ok_or(None)?;
        let sp = self.program.facts.sp;
        let from_sp = rule.cfa.offset_from(sp).is_some();
        if from_sp && !self.space.seen.is_unsure {
            Ok(rule)
        } else {
            Err(Some(rule))
        }
    }

    fn is_in_millicode(&self) -> bool {
        let image = self.program.image;
        image.arch() == Arch::Riscv64 && super::isa::riscv64::is_in_millicode(image, self.running)
    }

    fn is_in_entry_code(&mut self) -> bool {
        let Some(entry) = self.entry_nearby() else {
            return false;
        };
        if self.is_in_loader_entry(entry) {
            return true;
        }
        let goal = Goal::Reach {
            address: self.address,
            running: self.running,
            start: Start::Entry,
        };
        let seen = self.space.explore(self.program, entry, goal);
        // Older linkers give a library the start of its text, an ordinary function, as its entry point.
        seen.reached.is_some() && !seen.balanced
    }

    fn entry_nearby(&self) -> Option<Position> {
        let entry = self.program.position(self.program.image.entry_point()?);
        (self.running.address.wrapping_sub(entry.address) <= ENTRY_REACH).then_some(entry)
    }

    /// A dynamic loader's entry code runs straight through its calls, saving nothing for a caller,
    /// to a jump to the program.
    fn is_in_loader_entry(&self, mut at: Position) -> bool {
        let lr = self.program.facts.lr;
        let (start, mut instruction, mut called) = (at.address, Instruction::new(), false);
        let mut untouched = u64::from(self.program.isa.preserved);
        while at.address - start < ENTRY_REACH && self.program.decode(at, &mut instruction) {
            let saves = |op: &Op| match *op {
                Op::Store {
                    from: Some(from), ..
                } if lr.is_none() => untouched >> from & 1 != 0,
                Op::Store { from, .. } => lr.is_some() && from == lr,
                _ => false,
            };
            match instruction.flow {
                _ if instruction.ops().iter().any(saves) => break,
                Flow::Call(_) => called = true,
                Flow::Next | Flow::Padding | Flow::Branch(..) => {}
                Flow::JumpTo(_) => return called && self.running.address <= at.address,
                _ => break,
            }
            untouched = instruction
                .ops()
                .iter()
                .fold(untouched, |mask, op| mask & !op.writes());
            at = instruction.next;
        }
        false
    }

    /// The rule that the returns agree on.
    fn by_returning(&mut self, past_calls: bool) -> Option<Rule> {
        let seen = self
            .space
            .explore(self.program, self.running, Goal::Return { past_calls });
        let (_, rule) = seen.returned.as_ref().filter(|_| !seen.contradicted)?;
        rule.clone()
    }

    /// The answer from the function's start, if one can be found that leads here.
    fn by_start(&mut self) -> Option<Analysis> {
        let program = self.program;
        match program.image.function(self.running.address) {
            Some(function) if function.role == Role::Fragment => None,
            Some(function) => self.try_start(program.position(function.address), Start::Symbol),
            None if program.image.is_excerpt() => None,
            None => self.by_guessed_start(),
        }
    }

    /// Tries the places where a function may start, from the nearest back to one that is proven.
    fn by_guessed_start(&mut self) -> Option<Analysis> {
        let (program, address) = (self.program, self.running.address);
        let floor = start::floor(program, address);
        let mode = self.running.mode & program.facts.state_bits as u32;
        let mut tried_from = u64::MAX;
        // A function that only jumps through a pointer proves nothing itself. It is believed if
        // the function before it has no jump that could lead there.
        let mut thunk = None;
        for window in start::WINDOWS {
            let from = Position {
                address: floor.max(address.saturating_sub(window) & !3),
                mode,
            };
            let candidates =
                start::candidates(program, self.space, from, from.address == floor, address);
            for candidate in candidates.into_iter().flatten() {
                let origin = candidate.position;
                if origin.address >= tried_from {
                    continue;
                }
                let is_nearest = core::mem::replace(&mut tried_from, origin.address) == u64::MAX;
                let is_symbol = program
                    .role_at(origin.address)
                    .is_some_and(|role| role != Role::Fragment);
                let start = if is_symbol {
                    Start::Symbol
                } else {
                    Start::Guess
                };
                if let Some(answer) = self.try_start(origin, start) {
                    return Some(answer);
                }
                let seen = &self.space.seen;
                if seen.dispatches {
                    thunk = None;
                } else if is_nearest && candidate.is_aligned && seen.is_thunk() {
                    thunk = seen
                        .reached
                        .as_ref()
                        .and_then(|state| derive::from_start(program, state));
                }
                if candidate.has_prologue && !seen.contradicted && self.is_proven(origin, start) {
                    return thunk.map(Analysis::Rule);
                }
            }
            if from.address == floor {
                return thunk
                    .filter(|_| tried_from.saturating_sub(floor) <= start::FUNCTION_ALIGNMENT)
                    .map(Analysis::Rule);
            }
        }
        None
    }

    /// Whether the last exploration shows that a function starts at its origin.
    fn is_proven(&self, origin: Position, start: Start) -> bool {
        let seen = &self.space.seen;
        let aligned = !seen.misaligned_call;
        if start != Start::Guess {
            // A JIT compiler may leave it to a helper to build the frame.
            return seen.balanced
                || seen.anchored
                || (aligned && !self.program.image.is_generated());
        }
        // An x86-64 call leaves sp out of alignment, which it is nowhere in a function's body.
        let has_prologue = seen.saves
            || (self.program.image.arch() == Arch::X86_64
                && origin.address.is_multiple_of(start::FUNCTION_ALIGNMENT));
        seen.balanced_and_aligned
            || (aligned && seen.aligned_call && has_prologue && !seen.unexplained)
    }

    fn try_start(&mut self, origin: Position, start: Start) -> Option<Analysis> {
        let program = self.program;
        self.space.explore(
            program,
            origin,
            Goal::Reach {
                address: self.address,
                running: self.running,
                start,
            },
        );
        let seen = &self.space.seen;
        let state = seen.reached.as_ref().filter(|_| !seen.contradicted)?;
        if !self.is_proven(origin, start) && !start::is_called(program, origin) {
            return None;
        }
        if !state.circumstances.cloned {
            return derive::from_start(program, state).map(Analysis::Rule);
        }
        // After a clone, only the parent's path returns. The ABI has a new thread clear its frame pointer.
        let fp = state.get(program.facts.fp);
        let rule = derive::from_start(program, state);
        // ARM and RISC-V have no such rule. There `clone` is a leaf, unlike a function that forks.
        let is_bare_wrapper = program.facts.lr.is_some()
            && !state
                .slots()
                .iter()
                .any(|slot| slot.value == Base::RETURN_ADDRESS.value());
        let is_parent = self.by_returning(true).is_some();
        Some(match rule {
            Some(rule) if is_parent => Analysis::Rule(rule),
            _ if !is_parent && (fp == Value::Constant(0) || is_bare_wrapper) => Analysis::Root,
            _ => Analysis::Unknown,
        })
    }
}
