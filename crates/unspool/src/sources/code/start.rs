//! Finds where a function may start, in code that has no symbols.

use super::analysis::Query;
use super::callee::Outcome;
use super::ir::{Flow, Instruction, Op, Position};
use super::{Program, Reader};
use crate::arch::bits::word;
use crate::sources::Source;
use crate::{Arch, Role};

/// How many bytes before an address each successive search begins.
pub(super) const WINDOWS: [u64; 3] = [512, 4096, 32768];
/// x86 decoding that began in the middle of an instruction has almost always resynchronised after this many bytes.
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
}

/// Nearest first.
pub(super) type Candidates = [Option<Candidate>; MAX_CANDIDATES];

/// Adds the nearest candidate. Those with no prologue are evicted first, so a switch's cases cannot displace the real start.
fn add(found: &mut Candidates, position: Position) {
    let mut bare =
        (0..MAX_CANDIDATES).filter(|&index| found[index].is_some_and(|known| !known.has_prologue));
    let dropped = bare.nth(MAX_BARE - 1).unwrap_or(MAX_CANDIDATES - 1);
    found[..=dropped].rotate_right(1);
    found[0] = Some(Candidate {
        position,
        has_prologue: false,
    });
}

/// The lowest address at which the function that holds `address` can start: the end of whatever
/// symbols and unwind tables describe before it.
pub(super) fn floor(program: Program<'_>, address: u64) -> u64 {
    let image = program.image;
    let after = address.wrapping_add(1);
    let segment = after.saturating_sub(image.code_before(after).len() as u64);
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
    let segment = address.saturating_add(image.code(address).len() as u64);
    let entries = image
        .tables()
        .map(|it| it.function(image, address).range().end);
    entries.fold(symbol.min(segment), u64::min)
}

/// Reads straight through the code from `from`, and gives the candidates up to the query's address.
pub(super) fn candidates(query: &mut Query<'_>, from: u64, is_floor: bool) -> Candidates {
    let (program, mode, mut instruction) = (query.program, query.state(), Instruction::new());
    let (callees, budget) = (&mut query.arena.callees, &mut query.budget);
    let (sp, is_32_bit_x86) = (program.facts.sp, program.image.arch() == Arch::X86);
    let grows = |op| matches!(op, Op::Move(to, from, ..0) if to == sp && from == sp);
    let preserved = u64::from(program.isa.preserved);
    let saves = |op| matches!(op, Op::Store(from, (base, _), _) if base == sp && preserved >> from & 1 != 0);
    let (mut found, mut at) = ([None; MAX_CANDIDATES], Position::new(from, mode));
    let (mut after_end, mut after_call, mut last_constant) = (is_floor, false, None);
    let (mut farthest_branch, mut prologue_left, mut code) = (0, 0, Reader::new(program));
    callees.begin_analysis();
    while at.address <= query.running.address && *budget > 0 {
        *budget -= 1;
        if after_end {
            at = program.after_exit(at.address, at);
        }
        // Linkers fill gaps with zeros, which on x86 would swallow the next function's first byte.
        let is_fill =
            after_end && program.isa.alignment == 1 && code.bytes(at.address).first() == Some(&0);
        if is_fill || !code.decode(at, &mut instruction) {
            let next = at.address.saturating_add(program.isa.alignment.into());
            (at, after_end) = (Position::new(next, mode), true);
            continue;
        }
        let (flow, address) = (instruction.flow, at.address);
        at = instruction.next;
        if matches!(flow, Flow::Padding | Flow::Stop) {
            after_end |= after_call || !instruction.runs_on();
            continue;
        }
        // After a call that may not return, only 32-bit x86 has much reason to grow the stack.
        after_end |= after_call && !is_32_bit_x86 && instruction.has(grows);
        if after_end && address > farthest_branch && (is_floor || address - from >= IN_STEP) {
            add(&mut found, Position::new(address, mode));
            prologue_left = PROLOGUE;
        }
        if let Some(nearest) = found[0].as_mut().filter(|_| prologue_left > 0) {
            nearest.has_prologue |=
                instruction.has(|op| if is_32_bit_x86 { saves(op) } else { grows(op) });
        }
        let is_straight = matches!(flow, Flow::Next | Flow::Branch(..));
        prologue_left = prologue_left.saturating_sub(1) * u8::from(is_straight);
        after_call = instruction.is_call() || matches!(flow, Flow::SystemCall(_));
        after_end = match flow {
            _ if instruction.guard.is_some() => false,
            // A distant target is a tail call or a cold part, and says nothing of where this function ends.
            Flow::Branch(_, target) if target.address.wrapping_sub(address) < WINDOWS[1] => {
                farthest_branch = farthest_branch.max(target.address);
                false
            }
            Flow::SystemCall(_) => {
                last_constant.is_some_and(|it| program.isa.final_system_calls.contains(&it))
            }
            Flow::Call(callee) if at.address > farthest_branch => {
                callee.address == at.address
                    || callees.outcome(program, callee, budget) == Outcome::Never
            }
            _ => !instruction.runs_on(),
        };
        last_constant = instruction.ops().iter().find_map(|op| match *op {
            Op::Constant(_, value) => Some(value),
            _ => None,
        });
    }
    found
}

/// The function that has a jump into the cold part at an address. Only GCC for x86 makes such parts, and linkers put
/// them before the other code or just after their function.
pub(super) fn owner(program: Program<'_>, address: u64, budget: &mut u32) -> Option<Position> {
    const BYTES_PER_STEP: usize = 32;
    let (image, part) = (program.image, program.symbol(address)?);
    (program.role_at(part.start)? == Role::Fragment && image.arch().is_x86()).then_some(())?;
    let first = part.start - WINDOWS[2].min(image.code_before(part.start).len() as u64);
    let all = image
        .code(first)
        .windows(6)
        .take(*budget as usize * BYTES_PER_STEP);
    all.enumerate().find_map(|(offset, bytes)| {
        *budget -= u32::from(offset % BYTES_PER_STEP == 0);
        matches!(bytes, [0x0f, 0x80..=0x8f, ..] | [_, 0xe9, ..]).then_some(())?;
        let (last, by) = (first + offset as u64 + 5, word(&bytes[2..])? as i32);
        part.contains(&last.wrapping_add_signed(i64::from(by) + 1))
            .then_some(())?;
        let function = image
            .function(last)
            .filter(|it| it.role != Role::Fragment)?;
        Some(Position::at(function.address))
    })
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
        let pairs = (code[from..].iter().zip(&code[from + 1..])).zip(&low_bytes);
        let is_call = |((&opcode, low), wanted)| (opcode == 0xe8) & (low == wanted);
        step > 1 || pairs.fold(false, |found, pair| found | is_call(pair))
    };
    let chunks = (0..code.len().min(before + CALL_SEARCH)).step_by(CHUNK);
    let offsets = |from| (from..code.len().min(from + CHUNK)).step_by(step);
    (chunks.filter(may_have_call).flat_map(offsets)).any(|offset| {
        let at = Position::new(first.wrapping_add(offset as u64), start.mode);
        (step > 1 || code[offset] == 0xe8)
            && (program.isa.call_target)(&code[offset..], at) == Some(start)
            && !program.is_speculation_trap(at.address.wrapping_add(5))
    })
}
