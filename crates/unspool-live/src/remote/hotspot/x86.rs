//! The few things that HotSpot's code does with sp and rbp.

#![cfg_attr(not(feature = "code-analysis"), expect(dead_code))]

/// DWARF's numbers.
pub const RAX: u16 = 0;
pub const RBX: u16 = 3;
pub const RBP: u16 = 6;
pub const R13: u16 = 13;

pub const MAX_LENGTH: u64 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// Of a register, if it is one.
    Push(Option<u16>),
    Pop(Option<u16>),
    AddToSp(i64),
    /// To a register's value, if it is to one.
    SetSp(Option<u16>),
    /// `mov [rsp + n], rbp`
    StoreRbp,
    Leave,
    Call,
    Return,
    /// Unconditionally, to a known address.
    Jump(u64),
    JumpIndirectly,
    /// Nothing runs after it.
    Trap,
    Other,
}

#[cfg(not(feature = "code-analysis"))]
pub fn decode(_: &[u8], _: u64) -> Option<(Op, u64)> {
    None
}

/// The instruction that `bytes` begin with, and the address after it.
#[cfg(feature = "code-analysis")]
pub fn decode(bytes: &[u8], address: u64) -> Option<(Op, u64)> {
    use yaxpeax_arch::LengthedInstruction;
    use yaxpeax_x86::long_mode::{InstDecoder, Opcode, Operand, RegSpec};

    // The decoder refuses some forms of `kmov`, which the compiler uses to clear objects.
    match *bytes {
        [0xc4, map, _, 0x90..=0x93, 0xc0..=0xff, ..] if map & 0x1f == 1 => {
            return Some((Op::Other, address.checked_add(5)?));
        }
        [0xc5, _, 0x90..=0x93, 0xc0..=0xff, ..] => {
            return Some((Op::Other, address.checked_add(4)?));
        }
        _ => {}
    }
    let instruction = InstDecoder::default().decode_slice(bytes).ok()?;
    let next = address.checked_add(instruction.len().to_const())?;
    let operand = |index| (index < instruction.operand_count()).then(|| instruction.operand(index));
    let register = |index| match operand(index)? {
        Operand::Register { reg } if reg.width() == 8 => {
            const LOW: [u16; 8] = [0, 2, 1, 3, 7, 6, 4, 5];
            Some(*LOW.get(usize::from(reg.num())).unwrap_or(&reg.num().into()))
        }
        _ => None,
    };
    let immediate = |index| match operand(index)? {
        Operand::ImmediateI8 { imm } => Some(i64::from(imm)),
        Operand::ImmediateI32 { imm } => Some(imm.into()),
        Operand::ImmediateI64 { imm } => Some(imm),
        _ => None,
    };
    let from_sp = |index| match operand(index)? {
        Operand::MemDeref { base } if base == RegSpec::rsp() => Some(0),
        Operand::Disp { base, disp } if base == RegSpec::rsp() => Some(i64::from(disp)),
        _ => None,
    };
    let is_to_sp = operand(0)
        == Some(Operand::Register {
            reg: RegSpec::rsp(),
        });
    let added = |amount: Option<i64>| amount.map_or(Op::SetSp(None), Op::AddToSp);
    let op = match instruction.opcode() {
        Opcode::PUSH => Op::Push(register(0)),
        Opcode::PUSHF => Op::Push(None),
        Opcode::CMP | Opcode::TEST => Op::Other,
        Opcode::ADD if is_to_sp => added(immediate(1)),
        Opcode::SUB if is_to_sp => added(immediate(1).map(i64::wrapping_neg)),
        Opcode::LEA if is_to_sp => added(from_sp(1)),
        Opcode::MOV if is_to_sp => Op::SetSp(register(1)),
        Opcode::CALL => Op::Call,
        _ if is_to_sp => Op::SetSp(None),
        Opcode::POP => Op::Pop(register(0)),
        Opcode::POPF => Op::Pop(None),
        Opcode::MOV if from_sp(0).is_some() && register(1) == Some(RBP) => Op::StoreRbp,
        Opcode::LEAVE => Op::Leave,
        Opcode::RETURN => Op::Return,
        Opcode::JMP => immediate(0).map_or(Op::JumpIndirectly, |distance| {
            Op::Jump(next.wrapping_add_signed(distance))
        }),
        Opcode::HLT | Opcode::UD2 | Opcode::INT => Op::Trap,
        _ => Op::Other,
    };
    Some((op, next))
}
