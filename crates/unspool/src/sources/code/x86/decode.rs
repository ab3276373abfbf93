//! yaxpeax has a set of types for each mode. This brings both to one form.

use crate::sources::code::ir::{Condition, Reg};

/// The instructions that are lowered one by one. Of the rest, only what they write matters.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Move,
    Extend {
        signed: bool,
    },
    /// `cdqe`, whose operands are implied.
    ExtendAccumulator,
    LoadAddress,
    Exchange,
    Add,
    Subtract,
    And,
    Xor,
    ShiftLeft,
    Compare,
    Push,
    Pop,
    PushAll,
    PopAll,
    Enter,
    Leave,
    Call,
    Jump,
    Branch(Condition),
    Return,
    Interrupt,
    SystemCall,
    Nop,
    Stop,
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operand {
    /// Nothing, or something that is not followed, such as a vector register or `%ah`.
    None,
    Immediate(i64),
    Register {
        register: Reg,
        size: u8,
    },
    Memory(Memory),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Memory {
    pub base: Option<Reg>,
    pub index: Option<(Reg, u8)>,
    pub offset: i32,
    pub from_pc: bool,
    /// The address is not made of whole general registers alone: it has a segment, say.
    pub opaque: bool,
}

pub(super) struct Decoded {
    pub kind: Kind,
    pub operands: [Operand; 2],
    pub memory_size: u8,
    /// The general registers that it writes, without sp where the instruction only implies that.
    pub writes: u64,
    pub writes_flags: bool,
    /// It has the prefix that makes a push or a pop move two bytes.
    pub narrow: bool,
    pub length: u8,
}

/// Each register's DWARF number, by the number that instructions give it.
pub(super) const DWARF_64: [Reg; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
pub(super) const DWARF_32: [Reg; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

/// Registers as instructions number them.
const AX: u16 = 1;
const CX: u16 = 1 << 1;
const DX: u16 = 1 << 2;
const BX: u16 = 1 << 3;
const SI: u16 = 1 << 6;
const DI: u16 = 1 << 7;
const R11: u16 = 1 << 11;

macro_rules! decoder {
    (
        $mode:ident, word: $word:literal, dwarf: $dwarf:expr,
        classes: $classes:pat, pc: $pc:expr,
        kinds: { $($opcode:pat => $kind:expr,)* },
        operands: { $($operand:pat => $lowered:expr,)* }
    ) => {
        pub(super) fn $mode(code: &[u8]) -> Option<Decoded> {
            use yaxpeax_arch::LengthedInstruction;
            use yaxpeax_x86::$mode::register_class::*;
            use yaxpeax_x86::$mode::{InstDecoder, Opcode::*, Operand as Raw, RegSpec};

            const DWARF: [Reg; 16] = $dwarf;
            // `%ah` to `%bh` have the numbers 4 to 7.
            let is_high = |spec: RegSpec| spec.class() == B && spec.num() >= 4;
            let general = |spec: RegSpec| {
                let number = spec.num() - if is_high(spec) { 4 } else { 0 };
                matches!(spec.class(), $classes).then(|| DWARF[usize::from(number & 15)])
            };

            let raw = InstDecoder::default().decode_slice(code).ok()?;
            let segmented = raw.prefixes.fs() || raw.prefixes.gs();
            let memory = |base: Option<RegSpec>, index: Option<(RegSpec, u8)>, offset: i32| {
                let from_pc = base.is_some() && base == $pc;
                let whole = |spec: RegSpec| general(spec).is_some() && spec.width() == $word;
                Operand::Memory(Memory {
                    base: base.and_then(general),
                    index: index.and_then(|(spec, scale)| Some((general(spec)?, scale))),
                    offset,
                    from_pc,
                    opaque: segmented || !(from_pc || base.is_none_or(whole)) || index.is_some_and(|(spec, _)| !whole(spec)),
                })
            };

            let behavior = raw.behavior();
            let mut operands = [Operand::None; 2];
            let mut writes = 0;
            for index in 0..raw.operand_count().min(2) {
                operands[usize::from(index)] = match raw.operand(index) {
                    Raw::Register { reg } => match general(reg) {
                        Some(register) => {
                            let written = behavior.operand_access(index).is_some_and(|access| access.is_write());
                            writes |= u64::from(written) << register;
                            if is_high(reg) { Operand::None } else { Operand::Register { register, size: reg.width() } }
                        }
                        None => Operand::None,
                    },
                    Raw::ImmediateI8 { imm } => Operand::Immediate(imm.into()),
                    Raw::ImmediateU8 { imm } => Operand::Immediate(imm.into()),
                    Raw::ImmediateI16 { imm } => Operand::Immediate(imm.into()),
                    Raw::ImmediateU16 { imm } => Operand::Immediate(imm.into()),
                    Raw::ImmediateI32 { imm } => Operand::Immediate(imm.into()),
                    Raw::ImmediateU32 { imm } => Operand::Immediate((imm as i32).into()),
                    Raw::AbsoluteU32 { addr } => memory(None, None, addr as i32),
                    Raw::MemDeref { base } => memory(Some(base), None, 0),
                    Raw::Disp { base, disp } => memory(Some(base), None, disp),
                    Raw::MemIndexScale { index, scale } => memory(None, Some((index, scale)), 0),
                    Raw::MemIndexScaleDisp { index, scale, disp } => memory(None, Some((index, scale)), disp),
                    Raw::MemBaseIndexScale { base, index, scale } => memory(Some(base), Some((index, scale)), 0),
                    Raw::MemBaseIndexScaleDisp { base, index, scale, disp } => memory(Some(base), Some((index, scale)), disp),
                    $($operand => $lowered,)*
                    _ => Operand::None,
                };
            }

            let opcode = raw.opcode();
            let implied = match opcode {
                MUL | DIV | IDIV | RDTSC | RDMSR | RDPMC | RDPRU | RDPKRU | XGETBV | CMPXCHG8B | CMPXCHG16B => AX | DX,
                IMUL if raw.operand_count() == 1 => AX | DX,
                CBW | CWDE | CDQE | CMPXCHG | LAHF | XLAT | XBEGIN | SYSENTER | INT | IN | FNSTSW => AX,
                CWD | CDQ | CQO => DX,
                RDTSCP => AX | CX | DX,
                CPUID | ENCLU | GETSEC => AX | BX | CX | DX,
                LOOP | LOOPZ | LOOPNZ | PCMPESTRI | PCMPISTRI | VPCMPESTRI | VPCMPISTRI => CX,
                MOVS | CMPS => CX | SI | DI,
                STOS | SCAS | INS => CX | DI,
                LODS | OUTS => AX | CX | SI,
                SYSCALL => AX | CX | R11,
                _ => 0,
            };
            for number in crate::sources::code::registers_in(implied.into()) {
                writes |= 1 << DWARF[usize::from(number)];
            }
            let kind = match opcode {
                MOV => Kind::Move,
                MOVZX => Kind::Extend { signed: false },
                MOVSX | MOVSXD => Kind::Extend { signed: true },
                LEA => Kind::LoadAddress,
                XCHG => Kind::Exchange,
                ADD => Kind::Add,
                SUB => Kind::Subtract,
                AND => Kind::And,
                XOR => Kind::Xor,
                SHL | SAL => Kind::ShiftLeft,
                CMP => Kind::Compare,
                PUSH | PUSHF => Kind::Push,
                POP | POPF => Kind::Pop,
                ENTER => Kind::Enter,
                LEAVE => Kind::Leave,
                CALL => Kind::Call,
                JMP => Kind::Jump,
                JZ => Kind::Branch(Condition::Equal),
                JNZ => Kind::Branch(Condition::NotEqual),
                JA => Kind::Branch(Condition::Above),
                JNB => Kind::Branch(Condition::AboveOrEqual),
                JB => Kind::Branch(Condition::Below),
                JNA => Kind::Branch(Condition::BelowOrEqual),
                LOOP | LOOPZ | LOOPNZ | JECXZ | XBEGIN => Kind::Branch(Condition::Other),
                _ if opcode.is_jcc() => Kind::Branch(Condition::Other),
                RETURN => Kind::Return,
                INT => Kind::Interrupt,
                SYSCALL | SYSENTER => Kind::SystemCall,
                NOP => Kind::Nop,
                HLT | UD0 | UD1 | UD2 | RETF | JMPF | CALLF | IRET | IRETD | IRETQ | SYSRET | SYSEXIT => Kind::Stop,
                $($opcode => $kind,)*
                _ => Kind::Other,
            };
            Some(Decoded {
                kind,
                operands,
                memory_size: raw.mem_size().and_then(|size| size.bytes_size()).unwrap_or($word),
                writes,
                writes_flags: behavior.flags_access().is_some_and(|access| access.is_write()),
                narrow: raw.prefixes.operand_size(),
                length: raw.len().to_const() as u8,
            })
        }
    };
}

decoder! {
    long_mode, word: 8, dwarf: DWARF_64,
    classes: Q | D | W | B | RB, pc: Some(RegSpec::rip()),
    kinds: {
        CDQE => Kind::ExtendAccumulator,
        JRCXZ => Kind::Branch(Condition::Other),
    },
    operands: {
        Raw::ImmediateI64 { imm } => Operand::Immediate(imm),
        Raw::ImmediateU64 { imm } => Operand::Immediate(imm as i64),
    }
}

decoder! {
    protected_mode, word: 4, dwarf: DWARF_32,
    classes: D | W | B, pc: None,
    kinds: {
        PUSHA => Kind::PushAll,
        POPA => Kind::PopAll,
    },
    operands: {}
}
