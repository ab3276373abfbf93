//! The encodings of ARM state (ARMv7-A manual, A5).

use super::effects::{Access, Address, Lowering, Operand, Operation, bit, register};
use super::{ALWAYS, Mode, PC};
use crate::arch::bits::{self, field, signed};
use crate::sources::code::ir::{Condition, FLAGS, Flow, Position, T0};

/// The target of a `bl` or `blx` with an immediate.
pub(super) fn call_target(word: u32, address: u64) -> Option<Position> {
    let (mode, odd) = match (word >> 28, field(word, 24, 4)) {
        (15, 0xa | 0xb) => (1, 2 * field(word, 24, 1) as i32),
        (_, 0xb) => (0, 0),
        _ => return None,
    };
    let address = address.wrapping_add_signed((8 + signed(word, 24) * 4 + odd).into());
    Some(Position::new(address, mode))
}

pub(super) fn lower(to: &mut Lowering<'_>, word: u32) -> Option<()> {
    to.condition = word >> 28;
    if let Some(target) = call_target(word, to.address) {
        return to.go(Flow::Call(target));
    }
    if word >> 28 == 15 {
        return match field(word, 20, 8) {
            0x40..=0x4f if !bit(word, 20) => to.vector_transfer(word),
            // NEON's arithmetic, preloads, barriers, and ARMv8's additions to floating point.
            0x20..=0x7f | 0xc0..=0xef => Some(()),
            _ => None,
        };
    }
    let (rd, loads) = (register(word, 12), bit(word, 20));
    let shifted = Operand::shifted(register(word, 0), field(word, 5, 2), field(word, 7, 5));
    // Tests and comparisons always set the flags. Without that bit their codes mean other things.
    let other = word & 0x0190_0000 == 0x0100_0000;
    match field(word, 25, 3) {
        0 if word & 0xf0 == 0x90 => multiply_or_exclusive(to, word),
        0 if word & 0x90 == 0x90 => extra_transfer(to, word),
        0 if other => miscellaneous(to, word),
        0 if bit(word, 4) => data(to, word, Operand::Unknown),
        0 => data(to, word, shifted),
        1 if other => {
            let value = field(word, 16, 4) << 12 | field(word, 0, 12);
            match field(word, 21, 2) {
                0 if rd != PC => to.data(Operation::Move, rd, 0, Operand::Immediate(value), false),
                2 => to.move_top(rd, value),
                1 if value == 0 => to.go(Flow::Padding),
                _ => to
                    .data(Operation::Test, 0, 0, Operand::Unknown, true)
                    .filter(|()| rd == PC),
            }
        }
        1 => {
            let value = field(word, 0, 8).rotate_right(2 * field(word, 8, 4));
            data(to, word, Operand::Immediate(value))
        }
        3 if bit(word, 4) => media(to, word),
        class @ (2 | 3) => {
            let offset = [Operand::Immediate(field(word, 0, 12)), shifted][class as usize - 2];
            let size = if bit(word, 22) { 1 } else { 4 };
            let address = Address::indexed(word, offset);
            to.transfer(Access::of(loads), size, &[rd], address)
        }
        // With bit 22 these reach another mode's registers, which user code cannot.
        4 if bit(word, 22) => None,
        4 => to.wide_multiple(word),
        5 => branch(to, word),
        _ if field(word, 24, 4) == 15 => to.system_call().filter(|()| field(word, 0, 24) == 0),
        _ => to.coprocessor(word),
    }
}

fn branch(to: &mut Lowering<'_>, word: u32) -> Option<()> {
    let target = to.relative(signed(word, 24) * 4);
    let following = bits::word(to.image.code(to.address.wrapping_add(4)));
    to.next.in_table = to.mode.in_table && following.is_some_and(|word| word >> 24 == 0xea);
    match to.next.in_table {
        true => to.go(Flow::Branch(Condition::Other, target)),
        false => to.go(Flow::Jump(target)),
    }
}

fn data(to: &mut Lowering<'_>, word: u32, operand: Operand) -> Option<()> {
    use Operation::*;
    // `addls pc, pc, index, lsl #2` enters a row of branches, after the one for the default case.
    let first = bits::word(to.image.code(to.pc()));
    if word & 0x0fff_fff0 == 0x008f_f100 && first.is_some_and(|word| word >> 24 == 0xea) {
        return to.go(Flow::Jump(Position::new(to.pc(), Mode::IN_TABLE)));
    }
    let operations = [
        And, Other, Subtract, Other, Add, Other, Other, Other, Test, Test, Compare, Test, Other,
        Move, BitClear, MoveNot,
    ];
    let operation = operations[field(word, 21, 4) as usize];
    let (rd, rn) = (register(word, 12), register(word, 16));
    // The field that an operation does not use must be zero, which tells much data from code.
    let unused = match operation {
        Test | Compare => rd,
        Move | MoveNot => rn,
        _ => 0,
    };
    to.data(operation, rd, rn, operand, bit(word, 20))
        .filter(|()| unused == 0)
}

fn multiply_or_exclusive(to: &mut Lowering<'_>, word: u32) -> Option<()> {
    let (high, low) = (register(word, 16), register(word, 12));
    if bit(word, 20) && !bit(word, 24) {
        to.out.clobber(FLAGS);
    }
    match field(word, 20, 5) {
        0..=3 | 6 => to.clobber(&[high]),
        4 | 8..=15 => to.clobber(&[high, low]),
        0x1b => to.clobber(&[low, low + 1]),
        // A store-release has no status register, and holds ones in its place.
        0x18.. if !bit(word, 20) && low == PC => Some(()),
        0x10 | 0x14 | 0x18.. => to.clobber(&[low]),
        _ => None,
    }
}

/// Loads and stores of halfwords, signed bytes and pairs.
fn extra_transfer(to: &mut Lowering<'_>, word: u32) -> Option<()> {
    let offset = match bit(word, 22) {
        true => Operand::Immediate(field(word, 8, 4) << 4 | field(word, 0, 4)),
        false => Operand::Register(register(word, 0), 0),
    };
    let (address, rt) = (Address::indexed(word, offset), register(word, 12));
    match (field(word, 5, 2), bit(word, 20)) {
        (1, loads) => to.transfer(Access::of(loads), 2, &[rt], address),
        (kind, true) => to.transfer(Access::LoadSigned, kind as u8 - 1, &[rt], address),
        (kind, false) if rt % 2 == 0 => {
            to.transfer(Access::of(kind == 2), 4, &[rt, rt + 1], address)
        }
        _ => None,
    }
}

fn miscellaneous(to: &mut Lowering<'_>, word: u32) -> Option<()> {
    let (high, low, rm) = (register(word, 16), register(word, 12), register(word, 0));
    match (field(word, 21, 2), field(word, 4, 4)) {
        (1, 1) if field(word, 8, 12) == 0xfff => to.jump(rm),
        (1, 3) if field(word, 8, 12) == 0xfff && rm != PC => to.go(Flow::CallTo(rm)),
        (1, 7) if to.condition == ALWAYS => to.go(Flow::Stop),
        (1 | 3, 0) => to.data(Operation::Test, 0, 0, Operand::Unknown, true),
        // mrs, clz, crc32 and saturating arithmetic.
        (_, 0 | 4 | 5) | (3, 1) => to.clobber(&[low]),
        // Multiplications of halfwords.
        (2, 8..) => to.clobber(&[high, low]),
        (_, 8..) => to.clobber(&[high]),
        _ => None,
    }
}

fn media(to: &mut Lowering<'_>, word: u32) -> Option<()> {
    let (high, low) = (register(word, 16), register(word, 12));
    match field(word, 20, 5) {
        0x1f if field(word, 5, 3) == 7 => to.go(Flow::Stop),
        // uxtb and uxth.
        kind @ (0x0e | 0x0f) if word & 0x000f_0ff0 == 0x000f_0070 && low != PC => {
            let from = to.source(register(word, 0), T0);
            to.out.extend(low, from, kind as u8 - 0x0d, false);
            Some(())
        }
        0x14 => to.clobber(&[high, low]),
        0x10..=0x18 => to.clobber(&[high]),
        _ => to.clobber(&[low]),
    }
}
