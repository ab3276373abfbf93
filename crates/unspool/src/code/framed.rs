//! A short way to the rule in an x86 function that begins by setting up its frame pointer.
//!
//! That frame holds along any path that leaves the frame pointer alone, so one such path to the address is proof
//! enough, and no values need be followed on it. V8's built-in functions are large, have no CFI and are of this kind.

use core::ops::Range;

use super::ir::{Flow, Instruction, Op, Position};
use super::state::State;
use super::value::{Base, Value};
use super::{Program, derive, registers_in};
use crate::Role;
use crate::rule::Rule;

/// The most instructions read, and the most paths that wait their turn.
const MAX_STEPS: usize = 1000;
const MAX_WAITING: usize = 64;

/// The function that holds an address, if a symbol bounds it and it begins `push %rbp; mov %rsp, %rbp`.
pub(super) fn function(program: Program<'_>, address: u64) -> Option<Range<u64>> {
    let function = program.image.function(address)?;
    let code = match program.image.code(function.address) {
        [0xf3, 0x0f, 0x1e, _, code @ ..] | code => code,
    };
    let ([0x55, 0x48, moved @ ..] | [0x55, moved @ ..]) = code else {
        return None;
    };
    let is_framed = program.facts.lr.is_none()
        && function.role != Role::Fragment
        && matches!(moved, [0x89, 0xe5, ..] | [0x8b, 0xec, ..]);
    is_framed.then(|| function.address..function.address.saturating_add(function.size))
}

/// The rule at the instruction at `goal`, in a [`function`].
pub(super) fn rule(program: Program<'_>, function: Range<u64>, goal: u64) -> Option<Rule> {
    let (mut state, mut instruction) = (State::at_start(program), Instruction::new());
    let mut at = function.start;
    for _ in 0..MAX_STEPS {
        (at <= goal && program.decode(Position::at(at), &mut instruction)).then_some(())?;
        if at == goal || instruction.flow != Flow::Next {
            break;
        }
        state.run(program, instruction.ops(), at);
        at = instruction.next.address;
    }
    (derive::has_frame_record(program, &state) && at != goal).then_some(())?;
    state.forget_saved(program);
    let intact = registers_in(program.isa.preserved.into())
        .filter(|&register| state.get(register) == Base::first(register).value())
        .fold(0, |mask, register| mask | 1 << register);
    let left = search(program, &function, Path { at, intact }, goal)?;
    for register in registers_in(intact & !left) {
        state.set(register, Value::Unknown);
    }
    // The path has not been followed through sp and the other registers, so the rule may use none of them.
    state.enter_call(program);
    state.set(program.facts.sp, Base::merged_at(goal).value());
    derive::from_start(program, &state)
}

#[derive(Clone, Copy, Default)]
struct Path {
    at: u64,
    /// The callee-saved registers that have been neither saved nor written.
    intact: u64,
}

/// Looks for a path to `goal`, always going on from the place nearest before it. Gives the registers left intact.
fn search(program: Program<'_>, function: &Range<u64>, first: Path, goal: u64) -> Option<u64> {
    let (mut waiting, mut count) = ([first; MAX_WAITING], 1);
    // Addresses that share a bit only end a path early.
    let mut seen = [0u64; 256];
    let mut instruction = Instruction::new();
    for _ in 0..MAX_STEPS {
        let nearest = (0..count).min_by_key(|&index| goal.wrapping_sub(waiting[index].at))?;
        let Path { at, mut intact } = waiting[nearest];
        if at == goal {
            return Some(intact);
        }
        count -= 1;
        waiting[nearest] = waiting[count];
        if !program.decode(Position::at(at), &mut instruction) {
            continue;
        }
        let mut writes = 0;
        for op in instruction.ops() {
            // A register that is saved this late needs its slot worked out.
            if matches!(*op, Op::Store { from: Some(from), .. } if intact >> from & 1 != 0) {
                return None;
            }
            writes |= op.writes();
        }
        intact &= !writes;
        let next = Some(instruction.next);
        let successors = match instruction.flow {
            _ if writes >> program.facts.fp & 1 != 0 => [None, None],
            Flow::Next | Flow::Padding | Flow::Call(_) | Flow::CallTo(_) => [next, None],
            Flow::Branch(_, target) => [next, Some(target)],
            Flow::Jump(target) => [Some(target), None],
            // A system call may start a thread on another stack.
            _ => [None, None],
        };
        for Position { address: at, .. } in successors.into_iter().flatten() {
            let (word, bit) = (&mut seen[at as usize / 64 % 256], 1 << (at % 64));
            if function.contains(&at) && *word & bit == 0 && count < MAX_WAITING {
                *word |= bit;
                waiting[count] = Path { at, intact };
                count += 1;
            }
        }
    }
    None
}
