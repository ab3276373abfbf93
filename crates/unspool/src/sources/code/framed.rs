//! A short way to the rule in the body of an x86 function, whose frame is as its prologue left it.
//!
//! That frame holds along every path that leaves alone the register by which it is found, so no values need be
//! followed, and one pass serves all the function's addresses. V8's built-in functions are large, have no CFI and
//! keep a frame pointer. Machine-written C can have functions of 100 KiB, with a frame pointer or without.

use core::ops::Range;

use super::ahead::follow_sp;
use super::ir::{Flow, Instruction, Op, Position};
use super::state::State;
use super::value::{Base, Value};
use super::{Program, Run, derive, registers_in};
use crate::arch::x86_encoding::skip_endbr;
use crate::rule::Rule;
use crate::support::storage::{FixedVec, Storage};
use crate::{Arch, Role};

/// Larger functions are left to the explorer, and so are smaller ones that keep no frame pointer.
const MAX_SIZE: u64 = 192 << 10;
const MIN_SIZE_BY_SP: u64 = 256;
/// Reading a function takes three bits for each of its bytes, and keeping it one.
const WORDS: usize = 3 * MAX_SIZE as usize / 64;
/// The most instructions in an epilogue.
const EPILOGUE: u32 = 16;
/// How many functions are remembered.
const KEPT: usize = 48;

/// Whether a symbol bounds the function that holds an address, and it begins `push %rbp; mov %rsp, %rbp`.
pub(super) fn keeps_frame_pointer(program: Program<'_>, address: u64) -> bool {
    function(program, address).is_some_and(|(_, base)| base == program.facts.fp)
}

/// The function that holds an address, if it is to be read in one pass, and the register that its frame is found by.
pub(super) fn function(program: Program<'_>, address: u64) -> Option<(Range<u64>, u8)> {
    let function = program.image.function(address)?;
    let base = match (
        program.image.arch(),
        skip_endbr(program.image.code(function.address)),
    ) {
        _ if function.role == Role::Fragment || function.size > MAX_SIZE => return None,
        (Arch::X86_64, [0x55, 0x48, moved @ ..]) | (Arch::X86, [0x55, moved @ ..])
            if matches!(moved, [0x89, 0xe5, ..] | [0x8b, 0xec, ..]) =>
        {
            program.facts.fp
        }
        // On 32-bit x86 a callee may move sp, and a JIT compiler may leave it to a helper to build the frame.
        (Arch::X86_64, _) if function.size >= MIN_SIZE_BY_SP && !program.image.is_generated() => {
            program.facts.sp
        }
        _ => return None,
    };
    Some((
        function.address..function.address.saturating_add(function.size),
        base,
    ))
}

/// A set of offsets in a function.
struct Offsets<'a>(&'a mut [u64]);

impl Offsets<'_> {
    /// Whether it is new.
    fn insert(&mut self, offset: u64) -> bool {
        let (word, bit) = (&mut self.0[offset as usize / 64], 1 << (offset % 64));
        core::mem::replace(word, *word | bit) & bit == 0
    }

    /// The lowest offset that `other` lacks. None lies below `from`.
    fn next_outside(&self, other: &Offsets<'_>, from: u64) -> Option<u64> {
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
    /// Where in the ring the set of instructions is that have this rule.
    words: Range<usize>,
}

/// The functions that were last read.
pub(super) struct Bodies {
    kept: FixedVec<Body>,
    newest: usize,
    ring: FixedVec<u64>,
}

impl Bodies {
    const NONE: Body = Body {
        key: ((0, 0), 0),
        rule: None,
        words: 0..0,
    };

    pub fn new(storage: &mut Storage) -> Self {
        Self {
            kept: storage.vec(KEPT),
            newest: 0,
            ring: storage.vec(WORDS),
        }
    }

    /// The rule at an instruction, if it lies in a [`function`] and the frame is in place there.
    #[inline(never)] // Its frame must not lie under the explorer's: a signal handler has little stack.
    pub fn rule(&mut self, program: Program<'_>, address: u64) -> Option<Rule> {
        let (function, base) =
            function(program, address).filter(|(function, _)| function.contains(&address))?;
        self.kept.filled(|| Self::NONE);
        self.ring.filled(|| 0);
        let (key, offset) = (
            (program.image.id(), function.start),
            (address - function.start) as usize,
        );
        let index = self
            .kept
            .iter()
            .position(|body| body.key == key)
            .unwrap_or_else(|| {
                let length = (function.end - function.start).div_ceil(64) as usize;
                let start = Some(self.kept[self.newest].words.end)
                    .filter(|end| end + 3 * length <= WORDS)
                    .unwrap_or(0);
                let used = start..start + 3 * length;
                for body in self
                    .kept
                    .iter_mut()
                    .filter(|body| body.words.start < used.end && used.start < body.words.end)
                {
                    body.key = Self::NONE.key;
                }
                self.newest = (self.newest + 1) % KEPT;
                let rule = read(program, function, base, &mut self.ring[used]);
                self.kept[self.newest] = Body {
                    key,
                    rule,
                    words: start..start + length,
                };
                self.newest
            });
        let body = &self.kept[index];
        (self.ring[body.words.start + offset / 64] >> (offset % 64) & 1 != 0)
            .then(|| body.rule.clone())?
    }
}

/// Gives the rule of a function's body, and leaves the set of its instructions in the first third of `words`.
fn read(program: Program<'_>, function: Range<u64>, base: u8, words: &mut [u64]) -> Option<Rule> {
    let (mut state, first) = prologue(program, &function)?;
    let by_sp = base == program.facts.sp;
    (by_sp || derive::has_frame_record(program, &state)).then_some(())?;
    state.forget_saved(program);
    let unsaved = registers_in(program.isa.preserved.into())
        .filter(|&register| state.get(register) == Base::first(register).value())
        .fold(0u64, |mask, register| mask | 1 << register);

    // A symbol alone does not show that the function is entered by a call: V8 jumps to its bytecode handlers.
    // A frame pointer does, or else a return that finds the stack as the prologue left it.
    let height = state
        .sp(program)
        .and_then(|sp| program.first_cfa().above(sp));
    let mut is_called = !by_sp;

    words.fill(0);
    let (framed, rest) = words.split_at_mut(words.len() / 3);
    let (unframed, done) = rest.split_at_mut(framed.len());
    // The instructions that paths reach with the frame in place, and those that they reach after it has changed.
    let (mut framed, mut unframed, mut written) = (Offsets(framed), Offsets(unframed), 0);
    framed.insert(first - function.start);
    flood(program, &function, &mut framed, done, |at, instruction| {
        // A register that is saved this late needs its slot worked out.
        let saves = |op: &Op| matches!(*op, Op::Store { from: Some(from), .. } if (unsaved & !written) >> from & 1 != 0);
        (!instruction.ops().iter().any(saves)).then_some(())?;
        let writes = instruction
            .ops()
            .iter()
            .fold(0, |mask, op| mask | op.writes());
        written |= writes;
        let changes_frame = writes >> base & 1 != 0;
        if changes_frame && !is_called {
            is_called = height.is_some_and(|height| {
                follow_sp(program.image, at, EPILOGUE) == Some(Run::Returned(height))
            });
        }
        if changes_frame
            && function.contains(&instruction.next.address)
            && !matches!(instruction.flow, Flow::Return { .. })
        {
            unframed.insert(instruction.next.address - function.start);
        }
        Some(!changes_frame)
    })?;
    is_called.then_some(())?;
    flood(program, &function, &mut unframed, done, |_, _| Some(true))?;
    framed
        .0
        .iter_mut()
        .zip(&*unframed.0)
        .for_each(|(framed, unframed)| *framed &= !unframed);

    // No register but the base has been followed, so the rule may use no other.
    for register in registers_in(u64::from(program.isa.preserved) & written & !(1 << base)) {
        state.set(register, Value::Unknown);
    }
    state.enter_call(program);
    if !by_sp {
        state.set(program.facts.sp, Base::merged_at(first).value());
    }
    derive::from_start(program, &state)
        .filter(|rule| !by_sp || rule.cfa.offset_from(base).is_some())
}

/// The state at the function's first branch or call, and the address of that.
fn prologue(program: Program<'_>, function: &Range<u64>) -> Option<(State, u64)> {
    let (mut state, mut instruction) = (State::at_start(program), Instruction::new());
    let mut at = function.start;
    loop {
        (function.contains(&at) && program.decode(Position::at(at), &mut instruction))
            .then_some(())?;
        if instruction.flow != Flow::Next {
            return Some((state, at));
        }
        state.run(program, instruction.ops(), at);
        at = instruction.next.address;
    }
}

/// Adds to `reached` every instruction of the function that one of them leads to. `visit` sees each once, with its address, and says
/// whether to go on from it, or with `None` gives up. `done` is room to work in.
fn flood(
    program: Program<'_>,
    function: &Range<u64>,
    reached: &mut Offsets<'_>,
    done: &mut [u64],
    mut visit: impl FnMut(u64, &Instruction) -> Option<bool>,
) -> Option<()> {
    done.fill(0);
    let (mut done, mut instruction, mut from) = (Offsets(done), Instruction::new(), 0);
    let mut code = super::Reader::new(program);
    while let Some(offset) = reached.next_outside(&done, from) {
        done.insert(offset);
        from = offset;
        if !code.decode(Position::at(function.start + offset), &mut instruction)
            || !visit(function.start + offset, &instruction)?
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
            if reached.insert(to.address - function.start) {
                from = from.min(to.address - function.start);
            }
        }
    }
    Some(())
}
