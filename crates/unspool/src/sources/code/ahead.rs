//! Short linear scans of the instructions that follow an address. None needs the dataflow pass.

use super::ir::{Flow, Instruction, Op, Place, T0, T1, UNTRACKED};
#[cfg(feature = "analysis-x86")]
pub(super) use super::isa::x86::pass_over;
use super::{CallTarget, Program, Reader, Run, Scratch, registers_in};
use crate::rule::read_integer;
use crate::sources::Image;
use crate::{Arch, CodeAddress, Memory, Registers};

#[cfg(not(feature = "analysis-x86"))]
pub(super) fn pass_over(_: &[u8]) -> Option<(u8, i64)> {
    None
}

/// Follows sp from `pc`, through at most `limit` instructions. It takes no branch and every jump, and stops
/// after the first call, since compiled code makes none with sp displaced. `None` if the code cannot be read.
pub(crate) fn follow_sp(image: Image<'_>, pc: u64, limit: u32) -> Option<Run> {
    let program = Program::new(image)?;
    let mut at = None;
    program.running_at(CodeAddress::Exact(pc), &mut |it| at = at.or(Some(it)));
    let (mut at, mut instruction, mut moved, mut call) = (at?, Instruction::new(), 0_i32, None);
    let mut code = Reader::new(program);
    for _ in 0..limit {
        if image.arch() == Arch::X86_64
            && let Some((length, _)) = pass_over(code.bytes(at.address))
        {
            if call.is_some() {
                break;
            }
            at.address += u64::from(length);
            continue;
        }
        (code.decode(at, &mut instruction) && instruction.guard.is_none()).then_some(())?;
        let Some(by) = movement(program, &instruction) else {
            let adds =
                |op| matches!(op, Op::Add(to, left, _) if to == program.facts.sp && left == to);
            let (address, is_added) = (at.address, instruction.has(adds));
            let lost = Run::Lost { address, is_added };
            return Some(call.map_or(lost, |call| Run::Reached(call, moved)));
        };
        // Inline assembly restores sp right after its call. Any other code there may be the next function's.
        if let Some(call) = call.take().filter(|_| by <= 0) {
            return Some(Run::Reached(call, moved));
        }
        moved = moved.checked_add(by)?;
        at = match instruction.flow {
            // One that pops more may be a jump, as at the end of x86's `_dl_runtime_resolve`.
            Flow::Return(_, 0) => return Some(Run::Returned(moved)),
            Flow::Jump(target) => target,
            Flow::Next | Flow::Padding | Flow::Branch(..) => instruction.next,
            // On 32-bit x86 a callee may pop its arguments.
            Flow::Call(_) | Flow::CallTo(_) if program.facts.word == 8 => {
                call = Some(at.address);
                instruction.next
            }
            _ => return Some(Run::Reached(at.address, moved - by)),
        };
    }
    Some(Run::Reached(call.unwrap_or(at.address), moved))
}

/// How far an instruction raises sp, if by a constant.
#[inline]
pub(super) fn movement(program: Program<'_>, instruction: &Instruction) -> Option<i32> {
    let (sp, mut constant, mut moved) = (program.facts.sp, None, 0_i32);
    (instruction.clobbers >> sp & 1 == 0).then_some(())?;
    for &op in instruction.ops() {
        let value_of =
            |register| constant.and_then(|(to, value)| (to == register).then_some(value));
        let by = match op {
            Op::Constant(to @ (T0 | T1), value) => {
                constant = i32::try_from(value).ok().map(|value| (to, value));
                continue;
            }
            _ if op.writes() >> sp & 1 == 0 => continue,
            Op::Move(_, from, offset) if from == sp => offset,
            Op::Add(_, left, right) if left == sp => value_of(right)?,
            Op::Subtract(_, left, right) if left == sp => value_of(right)?.checked_neg()?,
            _ => return None,
        };
        moved = moved.checked_add(by)?;
    }
    Some(moved)
}

/// Runs the call before a return address again, on the `registers` that it left. `bias` makes a runtime
/// address of a module address.
pub(crate) fn call_target(
    image: Image<'_>,
    return_address: u64,
    bias: u64,
    registers: &Registers,
    memory: &dyn Memory,
) -> Option<CallTarget> {
    /// The call, and a PLT stub or a function that only jumps through a pointer.
    const STEPS: usize = 8;
    const TRACKED: u64 = (1 << UNTRACKED) - 1;
    let (program, mut instruction) = (Program::new(image)?, Instruction::new());
    let mut at = program.call_before(program.position(return_address), &mut instruction)?;
    let is_pc = |value: u64| registers.wrap(value) & !program.facts.state_bits == registers.pc();
    let mut values: [Option<u64>; UNTRACKED as usize + 1] =
        core::array::from_fn(|slot| registers.slot(slot as u8).filter(|_| slot < 32));
    let mut target = CallTarget::Other;
    for _ in 0..STEPS {
        program.decode(at, &mut instruction).then_some(())?;
        for &op in instruction.ops() {
            let get = |register: u8| values[usize::from(register)];
            let plus = |(base, offset): Place| Some(get(base)?.wrapping_add_signed(offset.into()));
            let value = match op {
                Op::Move(_, from, offset) => plus((from, offset)),
                Op::Address(_, address) => Some(address.wrapping_add(bias)),
                Op::Add(_, a, b) => get(a).zip(get(b)).map(|(a, b)| a.wrapping_add(b)),
                Op::ShiftLeft(_, from, by) => get(from).map(|it| it.wrapping_shl(by.into())),
                Op::Load(_, place, width) => {
                    let read = |at| read_integer(memory, registers.wrap(at), width.size().min(8));
                    let loaded = plus(place).and_then(read);
                    target = match loaded {
                        Some(value) if is_pc(value) => CallTarget::IsPc,
                        Some(_) => CallTarget::Other,
                        None => CallTarget::Unreadable,
                    };
                    loaded
                }
                _ => None,
            };
            registers_in(op.writes() & TRACKED).for_each(|to| values[usize::from(to)] = value);
        }
        registers_in(instruction.clobbers & TRACKED).for_each(|to| values[usize::from(to)] = None);
        at = match instruction.flow {
            Flow::Call(to) | Flow::Jump(to) if is_pc(to.address.wrapping_add(bias)) => {
                return Some(CallTarget::IsPc);
            }
            Flow::Call(to) | Flow::Jump(to) => to,
            Flow::Next | Flow::Padding => instruction.next,
            Flow::CallTo(_) | Flow::JumpTo(_) | Flow::TailCall => return Some(target),
            _ => break,
        };
    }
    Some(CallTarget::Other)
}

/// Whether the code at an address can be read, and some path from there may come to a return. A return
/// address keeps its state bits.
pub(crate) fn may_return(scratch: &mut Scratch, image: Image<'_>, address: CodeAddress) -> bool {
    let (callees, mut returns) = (&mut scratch.0[0].callees, false);
    if let Some(program) = Program::new(image) {
        program.running_at(address, &mut |at| {
            returns |= program.instructions(at).next().is_some() && callees.may_return(program, at);
        });
    }
    returns
}
