//! The 16-bit encodings of Thumb state (ARMv7-A manual, A6.2).

use super::effects::Operand::{Immediate, Register, Unknown};
use super::effects::Operation::{Add, Compare, Move, Other, Subtract, Test};
use super::effects::{Access, Address, Lowering, Operand, bit, register};
use super::{LR, PC, SP};
use crate::arch::bits::{field, signed};
use crate::sources::code::ir::{Condition, Flow, Reg};

fn low(half: u32, at: u32) -> Reg {
    field(half, at, 3) as Reg
}

pub(super) fn lower(to: &mut Lowering<'_>, half: u32) -> Option<()> {
    let (rd, rn, rm, upper) = (low(half, 0), low(half, 3), low(half, 6), low(half, 8));
    let (byte, five) = (field(half, 0, 8), field(half, 6, 5));
    let flags = to.mode.it == 0;
    let access = Access::of(bit(half, 11));
    match half >> 11 {
        // Zeros would be `movs r0, r0`. They are padding, or the upper half of a literal.
        0 if half == 0 => to.go(Flow::Padding),
        kind @ 0..=2 => to.data(Move, rd, 0, Operand::shifted(rn, kind, five), flags),
        3 => {
            let operand = [Register(rm, 0), Immediate(rm.into())][field(half, 10, 1) as usize];
            let operation = if bit(half, 9) { Subtract } else { Add };
            to.data(operation, rd, rn, operand, flags)
        }
        kind @ 4..=7 => {
            let operation = [Move, Compare, Add, Subtract][kind as usize - 4];
            to.data(operation, upper, upper, Immediate(byte), flags)
        }
        8 if bit(half, 10) => special(to, half),
        8 => match field(half, 6, 4) {
            8 | 11 => to.data(Test, rd, rd, Unknown, true),
            10 => to.data(Compare, rd, rd, Register(rn, 0), true),
            _ => to.data(Other, rd, rd, Unknown, flags),
        },
        9 => to.transfer(access, 4, &[upper], Address::at(PC, Immediate(4 * byte))),
        10 | 11 => {
            use Access::{Load, LoadSigned, Store};
            let form = field(half, 9, 3) as usize;
            let access = [
                Store, Store, Store, LoadSigned, Load, Load, Load, LoadSigned,
            ][form];
            let size = [4, 2, 1, 1, 4, 2, 1, 2][form];
            to.transfer(access, size, &[rd], Address::at(rn, Register(rm, 0)))
        }
        kind @ 12..=17 => {
            let size = [4, 1, 2][(kind as usize - 12) / 2];
            let offset = Immediate(five * u32::from(size));
            to.transfer(access, size, &[rd], Address::at(rn, offset))
        }
        18 | 19 => to.transfer(access, 4, &[upper], Address::at(SP, Immediate(4 * byte))),
        20 => to.data(Add, upper, PC, Immediate(4 * byte), false),
        21 => to.data(Add, upper, SP, Immediate(4 * byte), false),
        22 | 23 => miscellaneous(to, half),
        24 | 25 => {
            let writes_back = !(bit(half, 11) && bit(byte, upper.into()));
            to.multiple(bit(half, 11), byte, upper, [false, true, writes_back])
        }
        26 | 27 => match field(half, 8, 4) {
            14 => to.go(Flow::Stop),
            15 => to.system_call().filter(|()| byte == 0),
            condition => {
                to.condition = condition;
                to.go(Flow::Jump(to.relative(signed(half, 8) * 2)))
                    .filter(|()| to.mode.it == 0)
            }
        },
        _ => to.go(Flow::Jump(to.relative(signed(half, 11) * 2))),
    }
}

/// The instructions that reach all sixteen registers.
fn special(to: &mut Lowering<'_>, half: u32) -> Option<()> {
    let rd = low(half, 0) | (field(half, 7, 1) as Reg) << 3;
    let rm = register(half, 3);
    match field(half, 8, 2) {
        0 => to.data(Add, rd, rd, Register(rm, 0), false),
        1 => to.data(Compare, rd, rd, Register(rm, 0), false),
        2 => to.data(Move, rd, rd, Register(rm, 0), false),
        _ if rd == 0 => to.jump(rm),
        _ if rd == 8 && rm != PC => to.go(Flow::CallTo(rm)),
        _ => None,
    }
}

fn miscellaneous(to: &mut Lowering<'_>, half: u32) -> Option<()> {
    let byte = field(half, 0, 8);
    let has_link = field(half, 8, 1);
    match field(half, 8, 4) {
        0 if bit(half, 7) => to.data(Subtract, SP, SP, Immediate(4 * field(half, 0, 7)), false),
        0 => to.data(Add, SP, SP, Immediate(4 * byte), false),
        1 | 3 | 9 | 11 => {
            let offset = field(half, 9, 1) << 6 | field(half, 3, 5) << 1;
            to.go(Flow::Branch(Condition::Other, to.relative(offset as i32)))
        }
        2 => {
            let size = if bit(half, 6) { 1 } else { 2 };
            to.out
                .extend(low(half, 0), low(half, 3), size, !bit(half, 7));
            Some(())
        }
        4 | 5 => to.multiple(false, byte | has_link << LR, SP, [true, false, true]),
        10 => to.clobber(&[low(half, 0)]),
        12 | 13 => to.multiple(true, byte | has_link << PC, SP, [false, true, true]),
        14 => to.go(Flow::Stop),
        15 if byte == 0 => to.go(Flow::Padding),
        15 if byte & 15 == 0 => Some(()),
        15 if to.mode.it == 0 && byte < 0xf0 => {
            to.next.it = byte as u8;
            Some(())
        }
        _ => None,
    }
}
