//! A short way to the rule in an x86 function that begins by setting up its frame pointer.
//!
//! That frame holds along every path that leaves the frame pointer alone, so no values need be followed, and one pass
//! serves all the function's addresses. V8's built-in functions are large, have no CFI and are of this kind.

use alloc::boxed::Box;
use core::ops::Range;

use super::ir::{Flow, Instruction, Op, Position};
use super::state::State;
use super::value::{Base, Value};
use super::{Program, derive, registers_in};
use crate::Role;
use crate::arch::x86_encoding::skip_endbr;
use crate::rule::Rule;
use crate::support::slots;

/// Larger functions are left to the explorer.
const MAX_SIZE: usize = 16 << 10;
/// How many functions are remembered.
const KEPT: usize = 16;

/// The function that holds an address, if a symbol bounds it and it begins `push %rbp; mov %rsp, %rbp`.
pub(super) fn function(program: Program<'_>, address: u64) -> Option<Range<u64>> {
    let function = program.image.function(address)?;
    let code = skip_endbr(program.image.code(function.address));
    let moved = match (code, program.facts.word) {
        ([0x55, 0x48, moved @ ..], 8) | ([0x55, moved @ ..], 4) => moved,
        _ => return None,
    };
    let is_framed = program.image.arch().is_x86()
        && function.role != Role::Fragment
        && function.size <= MAX_SIZE as u64
        && matches!(moved, [0x89, 0xe5, ..] | [0x8b, 0xec, ..]);
    is_framed.then(|| function.address..function.address.saturating_add(function.size))
}

/// A set of offsets in a function.
#[derive(Clone)]
struct Offsets([u64; MAX_SIZE / 64]);

impl Offsets {
    const NONE: Self = Self([0; MAX_SIZE / 64]);

    fn contains(&self, offset: u64) -> bool {
        self.0[offset as usize / 64] >> (offset % 64) & 1 != 0
    }

    fn insert(&mut self, offset: u64) {
        self.0[offset as usize / 64] |= 1 << (offset % 64);
    }

    /// The lowest offset from `from` on that `other` lacks.
    fn next_outside(&self, other: &Self, from: u64) -> Option<u64> {
        let mut words = (from as usize / 64..self.0.len())
            .map(|index| (index, self.0[index] & !other.0[index]));
        let (index, word) = words.find(|&(_, word)| word != 0)?;
        Some(index as u64 * 64 + u64::from(word.trailing_zeros()))
    }
}

/// What one pass over a function found.
#[derive(Clone)]
struct Body {
    /// The image and the start of the function.
    key: ((u64, u64), u64),
    rule: Option<Rule>,
    /// The instructions that paths reach with the frame in place, and those that they reach after it is gone.
    framed: Offsets,
    unframed: Offsets,
}

/// The functions that were last read.
pub(super) struct Bodies {
    kept: Box<[Body; KEPT]>,
    next: usize,
}

impl Bodies {
    pub fn new() -> Self {
        Self {
            kept: slots::filled(Body {
                key: ((0, 0), 0),
                rule: None,
                framed: Offsets::NONE,
                unframed: Offsets::NONE,
            }),
            next: 0,
        }
    }

    /// The rule at an instruction, if it lies in a [`function`] and the frame is in place there.
    #[inline(never)] // Its frame must not lie under the explorer's: a signal handler has little stack.
    pub fn rule(&mut self, program: Program<'_>, address: u64) -> Option<Rule> {
        let function = function(program, address).filter(|function| function.contains(&address))?;
        let (key, offset) = (
            (program.image.id(), function.start),
            address - function.start,
        );
        let index = self
            .kept
            .iter()
            .position(|body| body.key == key)
            .unwrap_or_else(|| {
                self.next = (self.next + 1) % KEPT;
                let body = &mut self.kept[self.next];
                (body.key, body.rule) = (key, body.read(program, function));
                self.next
            });
        let body = &self.kept[index];
        (body.framed.contains(offset) && !body.unframed.contains(offset))
            .then(|| body.rule.clone())?
    }
}

impl Body {
    /// Fills in the two sets, and gives the rule.
    fn read(&mut self, program: Program<'_>, function: Range<u64>) -> Option<Rule> {
        let (mut state, first) = prologue(program, &function)?;
        let fp = 1 << program.facts.fp;
        let unsaved = registers_in(program.isa.preserved.into())
            .filter(|&register| state.get(register) == Base::first(register).value())
            .fold(0u64, |mask, register| mask | 1 << register);

        let (
            Self {
                framed, unframed, ..
            },
            mut written,
        ) = (self, 0);
        framed.0.fill(0);
        unframed.0.fill(0);
        framed.insert(first - function.start);
        flood(program, &function, framed, |instruction| {
            for op in instruction.ops() {
                // A register that is saved this late needs its slot worked out.
                if matches!(*op, Op::Store { from: Some(from), .. } if (unsaved & !written) >> from & 1 != 0)
                {
                    return None;
                }
            }
            let writes = instruction
                .ops()
                .iter()
                .fold(0, |mask, op| mask | op.writes());
            written |= writes;
            if writes & fp != 0 && function.contains(&instruction.next.address) {
                unframed.insert(instruction.next.address - function.start);
            }
            Some(writes & fp == 0)
        })?;
        flood(program, &function, unframed, |_| Some(true))?;

        for register in registers_in(unsaved & written) {
            state.set(register, Value::Unknown);
        }
        // Neither sp nor the other registers have been followed, so the rule may use none of them.
        state.enter_call(program);
        state.set(program.facts.sp, Base::merged_at(first).value());
        derive::from_start(program, &state)
    }
}

/// The state at the function's first branch or call, and the address of that.
fn prologue(program: Program<'_>, function: &Range<u64>) -> Option<(State, u64)> {
    let (mut state, mut instruction) = (State::at_start(program), Instruction::new());
    let mut at = function.start;
    loop {
        (function.contains(&at) && program.decode(Position::at(at), &mut instruction))
            .then_some(())?;
        if instruction.flow != Flow::Next {
            break;
        }
        state.run(program, instruction.ops(), at);
        at = instruction.next.address;
    }
    derive::has_frame_record(program, &state).then_some(())?;
    state.forget_saved(program);
    Some((state, at))
}

/// Adds to `reached` every instruction of the function that one of them leads to. `visit` sees each once, and says
/// whether to go on from it, or with `None` gives up.
fn flood(
    program: Program<'_>,
    function: &Range<u64>,
    reached: &mut Offsets,
    mut visit: impl FnMut(&Instruction) -> Option<bool>,
) -> Option<()> {
    let (mut done, mut instruction, mut from) = (Offsets::NONE, Instruction::new(), 0);
    while let Some(offset) = reached.next_outside(&done, from) {
        done.insert(offset);
        from = offset;
        if !program.decode(Position::at(function.start + offset), &mut instruction)
            || !visit(&instruction)?
        {
            continue;
        }
        let next = Some(instruction.next);
        let successors = match instruction.flow {
            Flow::Next | Flow::Padding | Flow::Call(_) | Flow::CallTo(_) => [next, None],
            Flow::Branch(_, target) => [next, Some(target)],
            Flow::Jump(target) => [Some(target), None],
            // It may start a thread on another stack.
            Flow::SystemCall(_) => return None,
            _ => [None, None],
        };
        for to in successors
            .into_iter()
            .flatten()
            .filter(|to| function.contains(&to.address))
        {
            reached.insert(to.address - function.start);
            from = from.min(to.address - function.start);
        }
    }
    Some(())
}
