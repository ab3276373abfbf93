//! Lowers 32-bit ARM and Thumb instructions.
//!
//! yaxpeax decodes no VFP or NEON here, and `vpush` is a part of many prologues, so the encodings
//! are read directly, by the tables of the ARMv7-A Architecture Reference Manual (A5 to A7).

mod a32;
mod effects;
mod literal;
mod state;
mod thumb16;
mod thumb32;

use crate::arch::bits::{half, word};
use crate::sources::Image;
use crate::sources::code::ir::{Condition, FLAGS, Flow, Instruction, Isa, Op, Position, Reg};
use effects::Lowering;
use literal::is_literal;

pub(crate) static ISA: Isa = Isa {
    decode,
    call_target,
    calls_before,
    modes_at: state::modes_at,
    mode_after_exit: Mode::IN_POOL,
    alignment: 2,
    preserved: 0xff << 4,
    // The ABI asks for 8 only between public functions.
    stack_alignment: 4,
    final_system_calls: &[1, 248, 119, 173],
    clone_system_calls: &[120, 435],
};

const IP: Reg = 12;
const SP: Reg = 13;
const LR: Reg = 14;
const PC: Reg = 15;
/// The condition code that always holds.
const ALWAYS: u32 = 14;

/// What a [`Position`]'s mode holds.
#[derive(Clone, Copy, Default)]
struct Mode {
    thumb: bool,
    /// Among the branches that follow `add pc, pc, index, lsl #2`.
    in_table: bool,
    /// Just after a way out, or after a literal, where there may be another literal.
    in_pool: bool,
    /// The processor's ITSTATE: the next instruction's condition, then a mask for the rest of the block.
    it: u8,
    /// A condition that holds, as this path ran or skipped an instruction that changed the frame.
    holds: Option<u8>,
}

impl Mode {
    const IN_TABLE: u32 = 2;
    const IN_POOL: u32 = 4;

    fn unpack(mode: u32) -> Self {
        let [flags, it, holds, _] = mode.to_le_bytes();
        Self {
            thumb: flags & 1 != 0,
            in_table: mode & Self::IN_TABLE != 0,
            in_pool: mode & Self::IN_POOL != 0,
            it,
            holds: holds.checked_sub(1),
        }
    }

    fn pack(self) -> u32 {
        let flags =
            u8::from(self.thumb) | u8::from(self.in_table) << 1 | u8::from(self.in_pool) << 2;
        u32::from_le_bytes([flags, self.it, self.holds.map_or(0, |code| code + 1), 0])
    }
}

/// The manual's `ITAdvance`.
fn advance(it: u8) -> u8 {
    match it & 7 {
        0 => 0,
        _ => it & 0xe0 | it << 1 & 0x1f,
    }
}

/// Whether a Thumb instruction that starts with this halfword has another.
fn is_wide(first: u32) -> bool {
    first >= 0xe800
}

fn call_target(code: &[u8], at: Position) -> Option<Position> {
    let word = word(code)?;
    if at.mode & 1 == 1 {
        thumb32::call_target(word.rotate_left(16), at.address)
    } else {
        a32::call_target(word, at.address).filter(|_| at.address.is_multiple_of(4))
    }
}

fn calls_before(_: Image<'_>, after: Position, found: &mut dyn FnMut(Position)) {
    let back = |length| Position::new(after.address.wrapping_sub(length), after.mode & 1);
    found(back(4));
    if after.mode & 1 == 1 {
        found(back(2));
    }
}

fn decode(image: Image<'_>, code: &[u8], at: Position, out: &mut Instruction) -> bool {
    let mode = Mode::unpack(at.mode);
    if mode.in_pool && at.address.is_multiple_of(4) && is_literal(image, at.address, mode.thumb) {
        out.flow = Flow::Stop;
        out.next = Position::new(at.address.wrapping_add(4), at.mode);
        return true;
    }
    let in_block = u32::from(mode.it >> 4);
    let mut lowering = Lowering {
        image,
        address: at.address,
        mode,
        next: Mode {
            it: advance(mode.it),
            in_table: false,
            in_pool: false,
            ..mode
        },
        condition: if mode.it == 0 { ALWAYS } else { in_block },
        out,
    };
    let length = match (half(code), word(code)) {
        _ if !at.address.is_multiple_of(if mode.thumb { 2 } else { 4 }) => None,
        (Some(first), _) if mode.thumb && !is_wide(first) => {
            thumb16::lower(&mut lowering, first).map(|()| 2)
        }
        (_, Some(word)) if mode.thumb => {
            thumb32::lower(&mut lowering, word.rotate_left(16)).map(|()| 4)
        }
        (_, Some(word)) => a32::lower(&mut lowering, word).map(|()| 4),
        _ => None,
    };
    let Some(length) = length else { return false };
    let (next, condition) = (lowering.next, lowering.condition.min(ALWAYS) as u8);
    apply_condition(out, condition, at.address.wrapping_add(length), next);
    let in_pool = match out.flow {
        _ if out.guard.is_some() => false,
        // A call that never returns is often the last instruction before the pool.
        Flow::Call(_) | Flow::CallTo(_) => pool_follows(image, out.next.address, mode.thumb),
        Flow::Padding => mode.in_pool,
        Flow::Next | Flow::Branch(..) | Flow::SystemCall(_) => false,
        _ => true,
    };
    out.next.mode |= if in_pool { Mode::IN_POOL } else { 0 };
    true
}

fn pool_follows(image: Image<'_>, address: u64, thumb: bool) -> bool {
    let is_fill = matches!(half(image.code(address)), Some(0 | 0xbf00 | 0x46c0));
    (address.is_multiple_of(4) || is_fill) && is_literal(image, address.wrapping_add(2) & !3, thumb)
}

/// Makes the instruction conditional, and sets where it goes on to.
fn apply_condition(out: &mut Instruction, code: u8, address: u64, skipped: Mode) {
    let position = |mode: Mode| Position::new(address, mode.pack());
    if skipped.holds == Some(code ^ 1) {
        out.clear();
    }
    let sets_flags = out.clobbers & FLAGS != 0 || out.has(|op| matches!(op, Op::Compare(..)));
    let keeps_flags = !(sets_flags || out.is_call() || matches!(out.flow, Flow::SystemCall(_)));
    let holding = |holds| position(Mode { holds, ..skipped });
    out.next = holding(skipped.holds.filter(|_| keeps_flags));
    if u32::from(code) == ALWAYS || skipped.holds.is_some_and(|holds| holds | 1 == code | 1) {
        return;
    }
    let (condition, written) = (Condition::arm(code.into()), out.writes());
    match out.flow {
        Flow::Jump(target) if out.ops().is_empty() => out.flow = Flow::Branch(condition, target),
        Flow::Next if written & (1 << SP | 1 << LR) != 0 => {
            out.next = holding(keeps_flags.then_some(code));
            out.guard = Some((condition, holding(Some(code ^ 1))));
        }
        // Two paths for each conditional instruction would cost much and tell nothing of the frame.
        Flow::Next | Flow::Padding => {
            out.clear();
            out.clobber(written | if sets_flags { FLAGS } else { 0 });
        }
        _ => out.guard = Some((condition, position(skipped))),
    }
}
