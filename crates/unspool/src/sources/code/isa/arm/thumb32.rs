//! The 32-bit encodings of Thumb state (ARMv7-A manual, A6.3). A word here has its first halfword on top.

use super::PC;
use super::effects::Operand::{Immediate, Register, Unknown};
use super::effects::{Access, Address, Lowering, Operand, Operation, bit, register};
use crate::arch::bits::{field, signed};
use crate::sources::code::ir::{FLAGS, Flow, Op, Position, T0, T1};

/// The offset of `b.w`, `bl` and `blx`.
fn long_offset(word: u32) -> i32 {
    let sign = field(word, 26, 1);
    let flipped = |at| field(word, at, 1) ^ sign ^ 1;
    let high = sign << 24 | flipped(13) << 23 | flipped(11) << 22;
    let low = field(word, 16, 10) << 12 | field(word, 0, 11) << 1;
    signed(high | low, 25)
}

/// The target of a `bl` or `blx` with an immediate.
pub(super) fn call_target(word: u32, address: u64) -> Option<Position> {
    let mode = field(word, 12, 1);
    if word & 0xf800_c000 != 0xf000_c000 || word & 0x1001 == 1 {
        return None;
    }
    let pc = address.wrapping_add(4) & if mode == 1 { !0 } else { !3 };
    let address = pc.wrapping_add_signed(long_offset(word).into());
    Some(Position::new(address, mode))
}

pub(super) fn lower(to: &mut Lowering<'_>, word: u32) -> Option<()> {
    let (rn, rt, rd) = (register(word, 16), register(word, 12), register(word, 8));
    match word >> 24 {
        0xe8 | 0xe9 if bit(word, 22) => pair_or_exclusive(to, word),
        0xe8 | 0xe9 if bit(word, 23) != bit(word, 24) && !bit(word, 13) => to.wide_multiple(word),
        0xea | 0xeb if !bit(word, 15) => {
            let by = field(word, 12, 3) << 2 | field(word, 6, 2);
            let operand = Operand::shifted(register(word, 0), field(word, 4, 2), by);
            data(to, word, operand)
        }
        0xec..=0xee => to.coprocessor(word),
        // NEON's arithmetic, and ARMv8's additions to floating point.
        0xef | 0xfc..=0xff => Some(()),
        0xf0..=0xf7 if bit(word, 15) => control(to, word),
        0xf0..=0xf7 => with_immediate(to, word),
        0xf9 if !bit(word, 20) => to.vector_transfer(word),
        0xf8 | 0xf9 => single(to, word),
        // Shifts by a register, extensions, and parallel and saturating arithmetic.
        0xfa if rt == PC => {
            if bit(word, 20) && !bit(word, 23) && !bit(word, 7) {
                to.out.clobber(FLAGS);
            }
            to.clobber(&[rd])
        }
        // A long multiplication has two results. Division has ones in place of the first.
        0xfb if bit(word, 23) && rt != PC && rn != PC => to.clobber(&[rt, rd]),
        0xfb => to.clobber(&[rd]),
        _ => None,
    }
}

fn data(to: &mut Lowering<'_>, word: u32, operand: Operand) -> Option<()> {
    use Operation::*;
    let (rn, rd, sets_flags) = (register(word, 16), register(word, 8), bit(word, 20));
    let operation = match field(word, 21, 4) {
        0 | 4 | 8 if rd == PC && sets_flags => Test,
        13 if rd == PC && sets_flags => Compare,
        _ if rd == PC => return None,
        0 => And,
        1 => BitClear,
        2 if rn == PC => Move,
        3 if rn == PC => MoveNot,
        8 => Add,
        13 => Subtract,
        2..=4 | 6 | 10 | 11 | 14 => Other,
        _ => return None,
    };
    to.data(operation, rd, rn, operand, sets_flags)
}

fn with_immediate(to: &mut Lowering<'_>, word: u32) -> Option<()> {
    let twelve = field(word, 26, 1) << 11 | field(word, 12, 3) << 8 | field(word, 0, 8);
    if !bit(word, 25) {
        // The manual's `ThumbExpandImm`.
        let value = match [1, 0x0001_0001, 0x0100_0100, 0x0101_0101].get(twelve as usize >> 8) {
            Some(pattern) => (twelve & 0xff) * pattern,
            None => (0x80 | twelve & 0x7f).rotate_right(twelve >> 7),
        };
        return data(to, word, Immediate(value));
    }
    let (rn, rd) = (register(word, 16), register(word, 8));
    let sixteen = u32::from(rn) << 12 | twelve;
    match field(word, 20, 5) {
        _ if rd == PC || bit(word, 20) => None,
        0 => to.data(Operation::Add, rd, rn, Immediate(twelve), false),
        4 => to.data(Operation::Move, rd, 0, Immediate(sixteen), false),
        10 => to.data(Operation::Subtract, rd, rn, Immediate(twelve), false),
        12 => to.move_top(rd, sixteen),
        16.. => to.clobber(&[rd]),
        _ => None,
    }
}

fn control(to: &mut Lowering<'_>, word: u32) -> Option<()> {
    if bit(word, 14) {
        return to.go(Flow::Call(call_target(word, to.address)?));
    }
    if bit(word, 12) {
        return to.go(Flow::Jump(to.relative(long_offset(word))));
    }
    match field(word, 20, 7) {
        _ if field(word, 23, 3) != 7 => {
            let high =
                field(word, 26, 1) << 20 | field(word, 11, 1) << 19 | field(word, 13, 1) << 18;
            let low = field(word, 16, 6) << 12 | field(word, 0, 11) << 1;
            to.condition = field(word, 22, 4);
            to.go(Flow::Jump(to.relative(signed(high | low, 21))))
                .filter(|()| to.mode.it == 0)
        }
        0x38 | 0x39 => to.data(Operation::Test, 0, 0, Unknown, true),
        0x3a if word == 0xf3af_8000 => to.go(Flow::Padding),
        // Hints and barriers.
        0x3a | 0x3b => Some(()),
        0x3e | 0x3f => to.clobber(&[register(word, 8)]),
        0x7f => to.go(Flow::Stop),
        _ => None,
    }
}

fn pair_or_exclusive(to: &mut Lowering<'_>, word: u32) -> Option<()> {
    let (first, second, loads) = (register(word, 12), register(word, 8), bit(word, 20));
    if bit(word, 24) || bit(word, 21) {
        let address = Address::indexed(word, Immediate(4 * field(word, 0, 8)));
        return to.transfer(Access::of(loads), 4, &[first, second], address);
    }
    match (bit(word, 23), loads, field(word, 4, 4)) {
        (false, false, _) => to.clobber(&[second]),
        (true, true, 0 | 1) if word & 0xff00 == 0xf000 => table_branch(to, word),
        (true, true, 7 | 15) => to.clobber(&[first, second]),
        (_, true, _) => to.clobber(&[first]),
        // A store-release has no status register.
        (true, false, 8..=10) => Some(()),
        (true, false, _) => to.clobber(&[register(word, 0)]),
    }
}

/// `tbb` and `tbh`.
fn table_branch(to: &mut Lowering<'_>, word: u32) -> Option<()> {
    let by = field(word, 4, 1) as u8;
    let left = to.source(register(word, 16), T0);
    let right = to.out.shifted(T1, register(word, 0), by);
    to.out.push(Op::Add(T0, left, right));
    to.out.load(T1, T0, 0, 1 << by);
    to.out.shifted(T1, T1, 1);
    to.out.push(Op::Address(T0, to.pc() | 1));
    to.out.push(Op::Add(T0, T0, T1));
    to.go(Flow::JumpTo(T0))
}

/// A load or store of one register.
fn single(to: &mut Lowering<'_>, word: u32) -> Option<()> {
    let (rn, rt) = (register(word, 16), register(word, 12));
    let size = 1 << field(word, 21, 2);
    let access = [Access::of(bit(word, 20)), Access::LoadSigned][field(word, 24, 1) as usize];
    let address = if rn == PC || bit(word, 23) {
        Address::new(rn, Immediate(word & 0xfff), [true, bit(word, 23), false])
    } else if bit(word, 11) && word & 0x500 != 0 {
        let bits = [10, 9, 8].map(|at| bit(word, at));
        Address::new(rn, Immediate(field(word, 0, 8)), bits)
    } else if field(word, 6, 6) == 0 {
        Address::at(rn, Register(register(word, 0), field(word, 4, 2) as u8))
    } else {
        return None;
    };
    match size {
        8 => None,
        // A preload.
        1 | 2 if rt == PC && bit(word, 20) => Some(()),
        _ => to.transfer(access, size, &[rt], address),
    }
}
