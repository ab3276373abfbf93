//! Lowers RV64 instructions. The major opcode fixes the format, so extensions need no table of their own.

mod compressed;

use crate::arch::bits::{field, half, signed, word, word_before};
use crate::sources::Image;
use crate::sources::code::{Program, ir::*};

pub(crate) static ISA: Isa = Isa {
    decode,
    call_target,
    calls_before: |_, after, found| {
        found(Position::at(after.address.wrapping_sub(4)));
        found(Position::at(after.address.wrapping_sub(2)));
    },
    modes_at: |_, _, found| found(0),
    mode_after_exit: 0,
    alignment: 2,
    preserved: 0b11 << 8 | 0x3ff << 18,
    stack_alignment: 16,
    final_system_calls: &[93, 94, 139],
    clone_system_calls: &[220, 435],
};

const RA: Reg = 1;
const SP: Reg = 2;
/// t0, in which a function links to the millicode that saves its registers.
pub(crate) const ALTERNATE_LINK: Reg = 5;
const A0: Reg = 10;
const A7: Reg = 17;
/// t1 and t3, which the psABI's PLT entries link in and jump through.
const PLT_REGISTERS: (Reg, Reg) = (6, 28);

const LOAD: u32 = 0x03;
const LOAD_FP: u32 = 0x07;
const MISC_MEM: u32 = 0x0f;
const OP_IMM: u32 = 0x13;
const AUIPC: u32 = 0x17;
const OP_IMM_32: u32 = 0x1b;
const STORE: u32 = 0x23;
const STORE_FP: u32 = 0x27;
const AMO: u32 = 0x2f;
const OP: u32 = 0x33;
const LUI: u32 = 0x37;
const OP_32: u32 = 0x3b;
const OP_FP: u32 = 0x53;
const OP_V: u32 = 0x57;
const BRANCH: u32 = 0x63;
const JALR: u32 = 0x67;
const JAL: u32 = 0x6f;
const SYSTEM: u32 = 0x73;
const EBREAK: u32 = 0x0010_0073;

/// An instruction taken apart.
#[derive(Clone, Copy)]
struct Fields {
    opcode: u32,
    funct3: u32,
    funct7: u32,
    rd: Reg,
    rs1: Reg,
    rs2: Reg,
    immediate: i32,
}

impl Fields {
    fn of(word: u32) -> Self {
        let (opcode, top) = (word & 0x7f, word as i32 >> 31);
        let piece = |at, length, to| (field(word, at, length) << to) as i32;
        let immediate = match opcode {
            LUI | AUIPC => (word & !0xfff) as i32,
            JAL => top << 20 | piece(12, 8, 12) | piece(20, 1, 11) | piece(21, 10, 1),
            BRANCH => top << 12 | piece(7, 1, 11) | piece(25, 6, 5) | piece(8, 4, 1),
            STORE | STORE_FP => top << 11 | piece(25, 6, 5) | piece(7, 5, 0),
            _ => signed(word >> 20, 12),
        };
        Self {
            opcode,
            funct3: field(word, 12, 3),
            funct7: word >> 25,
            rd: field(word, 7, 5) as Reg,
            rs1: field(word, 15, 5) as Reg,
            rs2: field(word, 20, 5) as Reg,
            immediate,
        }
    }

    /// Where this `jalr` leads, if `first` at `address` is the `auipc` that goes with it.
    fn far_target(self, first: Self, address: u64) -> Option<Position> {
        let paired = self.opcode == JALR && first.opcode == AUIPC && first.rd == self.rs1;
        let offset = i64::from(first.immediate) + i64::from(self.immediate);
        paired.then(|| Position::at(address.wrapping_add_signed(offset)))
    }
}

fn call_target(code: &[u8], at: Position) -> Option<Position> {
    let first = word(code)?;
    if first & 0xfff == u32::from(RA) << 7 | JAL {
        let offset = Fields::of(first).immediate.into();
        return Some(Position::at(at.address.wrapping_add_signed(offset)));
    }
    let second = word(code.get(4..)?).filter(|_| first & 0xfff == u32::from(RA) << 7 | AUIPC)?;
    let second = Some(Fields::of(second)).filter(|second| second.rd == RA)?;
    second.far_target(Fields::of(first), at.address)
}

fn decode(image: Image<'_>, code: &[u8], at: Position, out: &mut Instruction) -> bool {
    let (fields, length) = match half(code) {
        Some(half) if half & 3 != 3 => (compressed::expand(half), 2),
        _ => (word(code).map(Fields::of), 4),
    };
    out.next = Position::at(at.address.wrapping_add(length));
    let valid = fields.filter(|_| at.address.is_multiple_of(2));
    valid.is_some_and(|fields| lower(image, at.address, fields, out))
}

fn lower(image: Image<'_>, address: u64, fields: Fields, out: &mut Instruction) -> bool {
    let (opcode, funct3, funct7) = (fields.opcode, fields.funct3, fields.funct7);
    let (rd, rs1, rs2, offset) = (fields.rd, fields.rs1, fields.rs2, fields.immediate);
    let relative = address.wrapping_add_signed(offset.into());
    // What is written to x0 goes to a temporary.
    let to = if rd == 0 { T1 } else { rd };
    let mut source = |register, spare| {
        if register != 0 {
            return register;
        }
        out.push(Op::Constant(spare, 0));
        spare
    };
    let left = match opcode {
        LOAD | STORE | STORE_FP | OP_IMM | OP_IMM_32 | OP | OP_32 | BRANCH | JALR => {
            source(rs1, T0)
        }
        _ => rs1,
    };
    let right = match opcode {
        OP | OP_32 | BRANCH => source(rs2, T1),
        _ => rs2,
    };
    let (from, base, size) = (left, left, 1 << (funct3 & 3));
    match (opcode, funct3) {
        (OP_IMM, 0) if rd == 0 => out.flow = Flow::Padding,
        (OP_IMM, 0) => out.copy(to, from, offset),
        (OP_IMM_32, 0) => {
            out.copy(to, from, offset);
            out.extend(to, to, 4, true);
        }
        (OP_IMM, 1) if offset >> 6 == 0 => out.push(Op::ShiftLeft(to, from, offset as u8)),
        (OP_IMM, 7) => out.push(Op::And(to, from, offset.into())),
        (OP, 0) if funct7 == 0 => out.push(Op::Add(to, left, right)),
        (OP, 0) if funct7 == 0x20 => out.push(Op::Subtract(to, left, right)),
        // Zba's shift and add, and its forms that take an unsigned word.
        (OP | OP_32, 2 | 4 | 6) if funct7 == 0x10 => shift_and_add(fields, [to, left, right], out),
        (OP_32, 0) if funct7 == 0x04 => shift_and_add(fields, [to, left, right], out),
        (LUI, _) => out.push(Op::Constant(to, offset.into())),
        (AUIPC, _) => out.push(Op::Address(to, relative)),
        (LOAD, ..7) => out.push(Op::Load(to, (base, offset), Width::new(size, funct3 < 3))),
        (STORE, ..4) | (STORE_FP, 1..4) => {
            let is_general = opcode == STORE && rs2 != 0;
            let from = if is_general { rs2 } else { UNTRACKED };
            out.push(Op::Store(from, (base, offset), size));
        }
        (BRANCH, 0 | 1 | 4..) => {
            let condition = match funct3 {
                0 => Condition::Equal,
                1 => Condition::NotEqual,
                6 => Condition::Below,
                7 => Condition::AboveOrEqual,
                _ => Condition::Other,
            };
            out.push(Op::Compare(left, right));
            out.flow = Flow::Branch(condition, Position::at(relative));
        }
        (JAL, _) => direct(rd, Position::at(relative), out),
        (JALR, 0) => indirect(image, address, fields, left, out),
        (SYSTEM, 0) if offset == 0 => {
            out.clobber(1 << A0);
            out.flow = Flow::SystemCall(A7);
        }
        // `ebreak`, and `unimp`, which writes the read-only cycle counter.
        (SYSTEM, 0) if offset == 1 => out.flow = Flow::Stop,
        (SYSTEM, 1) if offset == -0x400 => out.flow = Flow::Stop,
        // Of floating point, only comparisons, classification, and conversions and moves to integers.
        (OP_FP, _) if !matches!(funct7 >> 2, 0x14 | 0x18 | 0x1c) => {}
        // Of vectors, only `vset*` and the moves and counts to a scalar.
        (OP_V, _) if funct3 != 7 && (funct3, funct7 >> 1) != (2, 0x10) => {}
        (OP_IMM | OP_IMM_32 | OP | OP_32 | AMO | SYSTEM | OP_FP | OP_V, _) => out.clobber(1 << to),
        // The last are the fused multiply-adds and vector cryptography.
        (LOAD_FP | STORE_FP | MISC_MEM | 0x43 | 0x47 | 0x4b | 0x4f | 0x77, _) => {}
        _ => return false,
    }
    true
}

/// Whether the code runs straight on to `jr t0`, and so is millicode, which builds its caller's frame. No rule
/// can describe a caller whose registers are only half saved.
pub(crate) fn is_in_millicode(program: Program<'_>, mut at: Position) -> bool {
    /// More instructions than it takes to save every register.
    const LONGEST: usize = 32;
    let mut instruction = Instruction::new();
    for _ in 0..LONGEST {
        if !program.decode(at, &mut instruction) || instruction.writes() >> ALTERNATE_LINK & 1 == 1
        {
            break;
        }
        at = match instruction.flow {
            Flow::Next => instruction.next,
            Flow::Jump(target) => target,
            Flow::JumpTo(_) => {
                return matches!(instruction.ops(), [Op::Move(_, ALTERNATE_LINK, _)]);
            }
            _ => break,
        };
    }
    false
}

fn shift_and_add(fields: Fields, [to, mut from, right]: [Reg; 3], out: &mut Instruction) {
    if fields.opcode == OP_32 {
        out.extend(T0, from, 4, false);
        from = T0;
    }
    let left = out.shifted(T0, from, fields.funct3 as u8 / 2);
    out.push(Op::Add(to, left, right));
}

/// `jal`, or a `jalr` whose target is known.
fn direct(link: Reg, target: Position, out: &mut Instruction) {
    out.flow = if link == RA {
        Flow::Call(target)
    } else {
        Flow::Jump(target)
    };
    if link > RA {
        out.push(Op::Address(link, out.next.address));
    }
}

fn indirect(image: Image<'_>, address: u64, mut jalr: Fields, through: Reg, out: &mut Instruction) {
    let link = jalr.rd;
    jalr.rs1 = through;
    let previous = word_before(image.code_before(address), 0).unwrap_or(0);
    let far = jalr.far_target(Fields::of(previous), address.wrapping_sub(4));
    if let Some(target) = far.filter(|_| out.next.address == address.wrapping_add(4)) {
        return direct(link, target, out);
    }
    out.copy(T0, through, jalr.immediate);
    out.flow = match (link, through) {
        (RA, _) => Flow::CallTo(T0),
        (0, RA) => Flow::Return(T0, 0),
        PLT_REGISTERS => Flow::TailCall,
        // The PLT's header ends `ld t0, 8(t0); jr t3`.
        (0, 28) if previous == 0x0082_b283 => Flow::TailCall,
        (0, _) => Flow::JumpTo(T0),
        _ => {
            out.push(Op::Address(link, out.next.address));
            Flow::JumpTo(T0)
        }
    };
}
