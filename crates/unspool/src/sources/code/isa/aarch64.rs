//! Lowers A64 instructions, as yaxpeax decodes them.

use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{InstDecoder, Opcode, Operand, SIMDSizeCode, ShiftStyle, SizeCode};

use crate::arch::aarch64;
use crate::arch::bits::{field, word, word_before};
use crate::sources::Image;
use crate::sources::code::ir::*;

pub(crate) static ISA: Isa = Isa {
    decode,
    call_target,
    calls_before: |_, after, found| found(Position::at(after.address.wrapping_sub(4))),
    modes_at: |_, _, found| found(0),
    mode_after_exit: 0,
    alignment: 4,
    preserved: 0x7ff << 19,
    stack_alignment: 16,
    final_system_calls: &[93, 94, 139],
    clone_system_calls: &[220, 435],
};

const LR: Reg = 30;
const SP: Reg = 31;

fn call_target(code: &[u8], at: Position) -> Option<Position> {
    aarch64::call_target(code.get(..4)?, at.address.wrapping_add(4)).map(Position::at)
}

fn decode(image: Image<'_>, code: &[u8], at: Position, out: &mut Instruction) -> bool {
    let Some(word) = word(code).filter(|_| at.address.is_multiple_of(4)) else {
        return false;
    };
    out.next = Position::at(at.address.wrapping_add(4));
    if lower_newer(word, out) {
        return true;
    }
    let bytes = word.to_le_bytes();
    let Ok(decoded) = InstDecoder::default().decode(&mut U8Reader::new(&bytes)) else {
        return false;
    };
    let mut lowering = Lowering {
        image,
        address: at.address,
        word,
        opcode: decoded.opcode,
        operands: decoded.operands,
        out,
    };
    // The main encoding groups of the Arm ARM, C4.1.
    match field(word, 25, 4) {
        0b1010 | 0b1011 => lowering.control(),
        0b0100 | 0b0110 | 0b1100 | 0b1110 => lowering.memory(),
        0b0000 => lowering.out.flow = Flow::Stop,
        _ => lowering.data(),
    }
    decoded.opcode != Opcode::Invalid
}

/// Lowers the extensions that yaxpeax does not decode. Few of their instructions write a general register.
fn lower_newer(word: u32, out: &mut Instruction) -> bool {
    let is = |mask: u32, value: u32| word & mask == value;
    let register_or_sp = |at| 1_u64 << field(word, at, 5);
    let register = |at| register_or_sp(at) & !(1 << SP);
    let written = if is(0xffa0_f000, 0x0420_5000) {
        register_or_sp(0) // addvl, addpl
    } else if is(0xffff_f000, 0x04bf_5000) // rdvl
        || is(0xff20_e000, 0x0420_e000) // element counts
        || is(0xff38_c000, 0x2520_8000) // cntp
        || is(0xff38_f800, 0x2528_8800) // incp and its kin
        || is(0xff2e_e000, 0x0520_a000) // lasta and its kin
        || is(0x7ff0_0000, 0x11c0_0000) // minimum and maximum, of an immediate
        || is(0x7fe0_f000, 0x1ac0_6000) // and of a register
        || is(0x7fff_f800, 0x5ac0_1800) // ctz, cnt
        || is(0x7fff_fc00, 0x5ac0_2000)
    {
        register(0)
    } else if is(0xfb20_0c00, 0x1900_0400) {
        register(0) | register(5) | register(16) // cpy, set
    } else if is(0xbfc0_c000, 0x9180_0000) {
        register_or_sp(0) // addg, subg
    } else if is(0xfe40_0000, 0x6800_0000) && field(word, 23, 2) != 0 {
        register_or_sp(5) * u64::from(field(word, 23, 1)) // stgp
    } else if is(0x1e00_0000, 0x0400_0000) || is(0x9e00_0000, 0x8000_0000) {
        0 // the rest of SVE and SME
    } else {
        return false;
    };
    out.clobber(written | FLAGS);
    true
}

/// The general register that an operand names. The zero register is none.
fn register(operand: Operand) -> Option<Reg> {
    match operand {
        Operand::Register(_, number @ 0..31) | Operand::RegisterOrSP(_, number @ 0..32) => {
            Some(number as Reg)
        }
        _ => None,
    }
}

fn mask(operand: Operand) -> u64 {
    match operand {
        Operand::RegisterPair(_, first) => 3 << (first & 31) & !(1 << SP),
        _ => register(operand).map_or(0, |register| 1 << register),
    }
}

/// The bytes that a register operand holds.
fn width(operand: Operand) -> u8 {
    match operand {
        Operand::Register(SizeCode::W, _) | Operand::RegisterOrSP(SizeCode::W, _) => 4,
        Operand::SIMDRegister(SIMDSizeCode::B, _) => 1,
        Operand::SIMDRegister(SIMDSizeCode::H, _) => 2,
        Operand::SIMDRegister(SIMDSizeCode::S, _) => 4,
        Operand::SIMDRegister(SIMDSizeCode::Q, _) => 16,
        _ => 8,
    }
}

fn immediate(operand: Operand) -> Option<i64> {
    match operand {
        Operand::Immediate(value) => Some(value.into()),
        Operand::Imm64(value) => Some(value as i64),
        Operand::ImmShift(value, by) => Some(i64::from(value) << (by & 63)),
        Operand::Register(_, 31) | Operand::RegShift(_, _, _, 31) => Some(0),
        _ => None,
    }
}

struct Lowering<'a> {
    image: Image<'a>,
    address: u64,
    word: u32,
    opcode: Opcode,
    operands: [Operand; 4],
    out: &'a mut Instruction,
}

impl Lowering<'_> {
    /// A register that holds the operand's value, which is `spare` if it must be computed.
    fn value(&mut self, operand: Operand, spare: Reg) -> Reg {
        if let Some(value) = immediate(operand) {
            self.out.push(Op::Constant(spare, value));
            return spare;
        }
        let Operand::RegShift(style, by, _, number) = operand else {
            return register(operand).unwrap_or(UNTRACKED);
        };
        let mut from = number as Reg;
        let (size, signed) = match style {
            ShiftStyle::LSL | ShiftStyle::UXTX | ShiftStyle::SXTX => (8, false),
            ShiftStyle::UXTB | ShiftStyle::SXTB => (1, style == ShiftStyle::SXTB),
            ShiftStyle::UXTH | ShiftStyle::SXTH => (2, style == ShiftStyle::SXTH),
            ShiftStyle::UXTW | ShiftStyle::SXTW => (4, style == ShiftStyle::SXTW),
            _ => return UNTRACKED,
        };
        if size < 8 {
            self.out.extend(spare, from, size, signed);
            from = spare;
        }
        self.out.shifted(spare, from, by)
    }

    fn relative(&self) -> u64 {
        let offset = self.operands.iter().find_map(|operand| match operand {
            Operand::PCOffset(offset) => Some(*offset),
            _ => None,
        });
        self.address.wrapping_add_signed(offset.unwrap_or(0))
    }

    fn data(&mut self) {
        use Opcode::*;
        let [result, first, second, _] = self.operands;
        match self.opcode {
            SUBS => {
                let (left, right) = (self.value(first, T0), self.value(second, T1));
                self.out.push(Op::Compare(left, right));
            }
            ADDS | ANDS | BICS | ADCS | SBCS | SUBPS | FCMP | FCMPE | FCCMP | FCCMPE | FJCVTZS => {
                self.out.clobber(FLAGS);
            }
            CCMN | CCMP | SETF8 | SETF16 | RMIF => return self.out.clobber(FLAGS),
            // A signature is no part of the address, and the walk strips it.
            PACIA | PACIB | PACIZA | PACIZB | AUTIA | AUTIB | AUTIZA | AUTIZB | XPACI => return,
            AUTIASPPCR | AUTIBSPPCR => return,
            _ => {}
        }
        let Some(to) = register(result) else { return };
        match self.computation(to) {
            Some(op) => {
                self.out.push(op);
                if width(result) == 4 {
                    self.out.extend(to, to, 4, false);
                }
            }
            None => self.out.clobber(1 << to),
        }
    }

    /// The operation that gives the result, if it is one that is followed.
    fn computation(&mut self, to: Reg) -> Option<Op> {
        use Opcode::*;
        let [_, first, second, third] = self.operands;
        Some(match self.opcode {
            ADR => Op::Address(to, self.relative()),
            ADRP => Op::Address(to, self.relative() & !0xfff),
            MOVZ => Op::Constant(to, immediate(first)?),
            MOVN => Op::Constant(to, !immediate(first)?),
            MOVK => {
                let mask = !(0xffff << (16 * field(self.word, 21, 2)));
                self.out.push(Op::And(to, to, mask));
                Op::Add(to, to, self.value(first, T1))
            }
            ORR if immediate(first) == Some(0) => Op::Move(to, self.value(second, T1), 0),
            AND | ANDS => Op::And(to, register(first)?, immediate(second)?),
            ADD | ADDS | SUB | SUBS => {
                let (from, adds) = (self.value(first, T0), matches!(self.opcode, ADD | ADDS));
                match (adds, immediate(second)) {
                    (true, Some(amount)) => Op::Move(to, from, amount as i32),
                    (false, Some(amount)) => Op::Move(to, from, -amount as i32),
                    (true, None) => Op::Add(to, from, self.value(second, T1)),
                    (false, None) => Op::Subtract(to, from, self.value(second, T1)),
                }
            }
            UBFM | SBFM => {
                let (from, signed) = (register(first)?, self.opcode == SBFM);
                let size = match (immediate(second)?, immediate(third)?) {
                    (0, top @ (7 | 15 | 31)) => (top as u8 + 1) / 8,
                    (rotate, top) if !signed && rotate == top + 1 => {
                        let by = (8 * width(first)).checked_sub(rotate as u8)?;
                        return Some(Op::ShiftLeft(to, from, by));
                    }
                    _ => return None,
                };
                Op::Extend(to, from, Width::new(size, signed))
            }
            _ => return None,
        })
    }

    fn memory(&mut self) {
        let mut operands = self.operands.into_iter().enumerate();
        let Some((count, base, before, after)) = operands.find_map(|(count, operand)| {
            let (base, before, after) = match operand {
                Operand::RegPreIndex(base, offset, back) => {
                    (base, offset, offset * i32::from(back))
                }
                Operand::RegPostIndex(base, offset) => (base, 0, offset),
                Operand::RegPostIndexReg(base, _) => (base, 0, 0),
                Operand::RegRegOffset(base, index, size, style, by) => {
                    let right = self.value(Operand::RegShift(style, by, size, index), T1);
                    self.out.push(Op::Add(T0, base as Reg, right));
                    (T0.into(), 0, 0)
                }
                _ => return None,
            };
            Some((count, base as Reg, before, after))
        }) else {
            // A literal load.
            return self.out.clobber(mask(self.operands[0]));
        };
        self.transfer(count, base, before);
        if after != 0 {
            self.out.copy(base, base, after);
        } else if matches!(self.operands[count], Operand::RegPostIndexReg(..)) {
            self.out.clobber(1 << base);
        }
    }

    /// Moves the first `count` operands to or from memory.
    fn transfer(&mut self, count: usize, mut base: Reg, mut offset: i32) {
        use Opcode::*;
        let [first, second, ..] = self.operands;
        let (loads, size, signed) = match self.opcode {
            LDR | LDUR | LDP | LDNP => (true, width(first), false),
            LDRB | LDURB | LDRSB | LDURSB => (true, 1, matches!(self.opcode, LDRSB | LDURSB)),
            LDRH | LDURH | LDRSH | LDURSH => (true, 2, matches!(self.opcode, LDRSH | LDURSH)),
            LDRSW | LDURSW | LDPSW => (true, 4, true),
            STR | STUR | STP | STNP | STLR | STLUR | STLLR | STTR => (false, width(first), false),
            STRB | STURB | STLRB | STLURB | STLLRB | STTRB => (false, 1, false),
            STRH | STURH | STLRH | STLURH | STLLRH | STTRH => (false, 2, false),
            STG | STZG | ST2G | STZ2G | STGM | STZGM => return,
            LDXP | LDAXP => return self.out.clobber(mask(first) | mask(second)),
            // An atomic operation loads into its second operand. All others write their first.
            _ if self.word & 0x3f20_0c00 == 0x3820_0000 && count == 2 => {
                return self.out.clobber(mask(second));
            }
            _ => return self.out.clobber(mask(first)),
        };
        if loads && count == 2 && register(first) == Some(base) {
            self.out.copy(T0, base, 0);
            base = T0;
        }
        for operand in self.operands.into_iter().take(count) {
            let (register, place) = (register(operand).unwrap_or(UNTRACKED), (base, offset));
            self.out.push(match loads {
                true => Op::Load(register, place, Width::new(size, signed)),
                false => Op::Store(register, place, size),
            });
            offset += i32::from(size);
        }
    }

    fn control(&mut self) {
        use Opcode::*;
        let (first, target) = (self.operands[0], Position::at(self.relative()));
        self.out.flow = match self.opcode {
            B | Bcc(14..) => Flow::Jump(target),
            BL => Flow::Call(target),
            Bcc(code) | BCcc(code) => Flow::Branch(Condition::arm(code.into()), target),
            CBZ | CBNZ | TBZ | TBNZ => Flow::Branch(Condition::Other, target),
            BLR | BLRAA | BLRAAZ | BLRAB | BLRABZ => Flow::CallTo(self.value(first, T0)),
            BR | BRAA | BRAAZ | BRAB | BRABZ => self.jump(first),
            RET if register(first) != Some(LR) => self.jump(first),
            RET | RETAA | RETAB | RETAASPPC | RETABSPPC | RETAASPPCR | RETABSPPCR => {
                Flow::Return(LR, 0)
            }
            SVC => Flow::SystemCall(8),
            BRK | HLT | HVC | SMC | ERET | ERETAA | ERETAB | DRPS => Flow::Stop,
            HINT if self.word == 0xd503_201f => Flow::Padding,
            _ => Flow::Next,
        };
        self.out.clobber(match self.opcode {
            SVC => 1,
            MRS | SYSL(_) => 1 << field(self.word, 0, 5) & !(1 << SP),
            MSR => FLAGS,
            _ => 0,
        });
    }

    /// An indirect jump. The System V ABI for AArch64 fixes the shape of PLT entries.
    fn jump(&mut self, target: Operand) -> Flow {
        let code = self.image.code_before(self.address);
        // `autia1716` or `autib1716` may stand before the jump.
        let signed = word_before(code, 0).is_some_and(|word| word & !0x40 == 0xd503_219f);
        let before =
            |count: usize| word_before(code, 4 * (count + usize::from(signed))).unwrap_or(0);
        // ldr x17, [x16, #n]; add x16, x16, #n; br x17
        let stub = before(1) & 0xffc0_03ff == 0xf940_0211 && before(0) & 0xffc0_03ff == 0x9100_0210;
        // GCC makes a tail call through x16, since only then may the callee begin with `bti c`.
        let moved = (0..8).any(|count| before(count) & 0xffe0_ffff == 0xaa00_03f0);
        if moved && register(target) == Some(16) {
            return Flow::TailCall;
        }
        if !stub || register(target) != Some(17) {
            return Flow::JumpTo(self.value(target, T0));
        }
        // The first entry begins with `stp x16, x30, [sp, #-16]!`, which the lazy resolver pops.
        if before(3) == 0xa9bf_7bf0 {
            self.out.load(LR, SP, 8, 8);
            self.out.copy(SP, SP, 16);
        }
        Flow::TailCall
    }
}
