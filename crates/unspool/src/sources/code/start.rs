//! Finds where a function may start, in code that has no symbols.

use super::Program;
use super::callee::{Callees, Outcome};
use super::ir::{Flow, Instruction, Op, Position};
use crate::Arch;
use crate::sources::Source;

/// How many bytes before an address each successive search begins.
pub(super) const WINDOWS: [u64; 3] = [512, 4096, 32768];
/// The bytes after which decoding that began inside an instruction has all but surely found its step.
const IN_STEP: u64 = 48;
/// What optimising compilers align functions to.
pub(super) const FUNCTION_ALIGNMENT: u64 = 16;
/// How many of the nearest candidates in a window are kept, and how many of those may lack a prologue.
const MAX_CANDIDATES: usize = 10;
const MAX_BARE: usize = 5;
/// How many instructions a function may run before it touches the stack, to count as having a prologue.
const PROLOGUE: u8 = 12;
/// How far on either side of a candidate to look for a call to it.
const CALL_SEARCH: usize = 512 << 10;

/// A place that no instruction falls into and no branch jumps over.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub position: Position,
    pub has_prologue: bool,
    /// It is aligned as a function would be.
    pub is_aligned: bool,
}

/// Nearest first.
pub(super) type Candidates = [Option<Candidate>; MAX_CANDIDATES];

/// Puts a candidate first. The many cases of a switch must not crowd out their function's start.
fn add(found: &mut Candidates, candidate: Candidate) {
    let mut bare =
        (0..MAX_CANDIDATES).filter(|&index| found[index].is_some_and(|known| !known.has_prologue));
    let dropped = bare.nth(MAX_BARE - 1).unwrap_or(MAX_CANDIDATES - 1);
    found[..=dropped].rotate_right(1);
    found[0] = Some(candidate);
}

/// The lowest address at which the function that holds `address` can start: the end of whatever
/// symbols and unwind tables describe before it.
pub(super) fn floor(program: Program<'_>, address: u64) -> u64 {
    let image = program.image;
    let segment = address
        .wrapping_add(1)
        .saturating_sub(image.code_before(address.wrapping_add(1)).len() as u64);
    let end = |it: crate::Function| program.position(it.address).address.saturating_add(it.size);
    let symbol = image.function_before(address).map(end);
    let tables = image.tables().chain(image.coarse_tables());
    tables
        .map(|table| table.function(image, address).range().start)
        .chain(symbol)
        .filter(|&floor| floor <= address)
        .fold(segment, u64::max)
}

/// The first address after this one at which a symbol or a table's entry starts.
pub(super) fn ceiling(program: Program<'_>, address: u64) -> u64 {
    let image = program.image;
    let symbol = image.function_and_range(address.saturating_add(1)).1.end;
    let entries = image
        .tables()
        .map(|table| table.function(image, address).range().end);
    entries.fold(
        symbol.min(address.saturating_add(image.code(address).len() as u64)),
        u64::min,
    )
}

/// Reads straight through the code from `from`, and gives the candidates up to `address`.
pub(super) fn candidates(
    program: Program<'_>,
    callees: &mut Callees,
    budget: &mut u32,
    from: Position,
    is_floor: bool,
    address: u64,
) -> Candidates {
    callees.begin_analysis();
    let mut found = [None; MAX_CANDIDATES];
    let mut instruction = Instruction::new();
    let mut at = from;
    let mut after_end = is_floor;
    let mut after_call = false;
    let mut farthest_branch = 0;
    let mut prologue_left = 0;
    let mut last_constant = None;
    while at.address <= address && *budget > 0 {
        *budget -= 1;
        // Linkers fill gaps with zeros, which on x86 would swallow the next function's first byte.
        let is_fill = after_end
            && program.isa.alignment == 1
            && program.image.code(at.address).first() == Some(&0);
        if is_fill || !program.decode(at, &mut instruction) {
            at = Position {
                address: at.address.saturating_add(program.isa.alignment.into()),
                mode: from.mode,
            };
            after_end = true;
            continue;
        }
        let Instruction {
            flow, next, guard, ..
        } = instruction;
        if matches!(flow, Flow::Padding | Flow::Stop) {
            after_end |= after_call || (flow == Flow::Stop && guard.is_none());
            at = next;
            continue;
        }
        // After a call that may not return, only 32-bit x86 has much reason to grow the stack.
        let sp = program.facts.sp;
        let grows =
            |op: &Op| matches!(*op, Op::Move { to, from, offset: ..0 } if to == sp && from == sp);
        after_end |=
            after_call && program.image.arch() != Arch::X86 && instruction.ops().iter().any(grows);
        if after_end
            && at.address > farthest_branch
            && (is_floor || at.address - from.address >= IN_STEP)
        {
            let position = Position {
                mode: from.mode,
                ..at
            };
            add(
                &mut found,
                Candidate {
                    position,
                    has_prologue: false,
                    is_aligned: at.address.is_multiple_of(FUNCTION_ALIGNMENT),
                },
            );
            prologue_left = PROLOGUE;
        }
        let saves = |op: &Op| matches!(*op, Op::Store { from: Some(from), base, .. } if base == sp && from < 32 && program.isa.preserved >> from & 1 != 0);
        let is_prologue = |op: &Op| {
            if program.image.arch() == Arch::X86 {
                saves(op)
            } else {
                grows(op)
            }
        };
        if let Some(nearest) = found[0].as_mut().filter(|_| prologue_left > 0) {
            nearest.has_prologue |= instruction.ops().iter().any(is_prologue);
        }
        let runs_on = matches!(flow, Flow::Next | Flow::Branch(..));
        prologue_left = if runs_on {
            prologue_left.saturating_sub(1)
        } else {
            0
        };
        after_call = matches!(flow, Flow::Call(_) | Flow::CallTo(_) | Flow::SystemCall(_));
        after_end = guard.is_none()
            && match flow {
                // One that goes far is a tail call, or leaves for the function's cold part.
                Flow::Branch(_, target) if target.address.wrapping_sub(at.address) < WINDOWS[1] => {
                    farthest_branch = farthest_branch.max(target.address);
                    false
                }
                Flow::Jump(_) | Flow::JumpTo(_) | Flow::TailCall | Flow::Return { .. } => true,
                Flow::SystemCall(_) => last_constant
                    .is_some_and(|number| program.isa.final_system_calls.contains(&number)),
                Flow::Call(callee) if next.address > farthest_branch => {
                    callee.address == next.address
                        || callees.outcome(program, callee, budget) == Outcome::Never
                }
                _ => false,
            };
        last_constant = instruction.ops().iter().find_map(|op| {
            if let Op::Constant { value, .. } = *op {
                Some(value)
            } else {
                None
            }
        });
        at = next;
    }
    found
}

/// Whether a direct call nearby leads to `start`.
pub(super) fn is_called(program: Program<'_>, start: Position) -> bool {
    const CHUNK: usize = 256;
    let (image, step) = (program.image, usize::from(program.isa.alignment));
    let before = image.code_before(start.address).len().min(CALL_SEARCH) / step * step;
    let first = start.address - before as u64;
    let code = image.code(first);
    // On x86 nearly every chunk is ruled out by the opcode and the distance's low byte, many bytes at a time.
    let low_bytes: [u8; CHUNK] = core::array::from_fn(|at| before.wrapping_sub(at + 5) as u8);
    let may_have_call = |&from: &usize| {
        let pairs = code[from..]
            .iter()
            .zip(&code[from + 1..])
            .zip(low_bytes.iter());
        let is_call = |((&opcode, low), wanted)| (opcode == 0xe8) & (low == wanted);
        step > 1 || pairs.fold(false, |found, pair| found | is_call(pair))
    };
    let chunks = (0..code.len().min(before + CALL_SEARCH)).step_by(CHUNK);
    let offsets = |from| (from..code.len().min(from + CHUNK)).step_by(step);
    chunks
        .filter(may_have_call)
        .flat_map(offsets)
        .any(|offset| {
            let address = first.wrapping_add(offset as u64);
            (program.isa.call_target)(&code[offset..], Position { address, ..start }) == Some(start)
        })
}
