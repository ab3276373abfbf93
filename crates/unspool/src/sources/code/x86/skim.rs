//! Lowers the commonest x86-64 instructions coarsely, five times as fast as the decoder does in full.
//!
//! Following control flow through a function needs only each instruction's length, where it goes and which
//! registers it writes. The opcodes are those of the Intel SDM, volume 2, appendix A.

use super::decode::DWARF_64;
use crate::arch::x86_encoding::operand_length;
use crate::sources::code::ir::{Condition, Flow, Instruction, Op, Position, T0};

/// The form of an opcode that only computes. Zero is for all others.
type Form = u8;
const PLAIN: Form = 1;
const MODRM: Form = 2 | PLAIN;
const IMM8: Form = 4 | PLAIN;
const IMM32: Form = 8 | PLAIN;
/// It writes the register that the `reg` field names, or that of the `r/m` field, or rax.
const REG: Form = 16 | MODRM;
const RM: Form = 32 | MODRM;
const AX: Form = 64 | PLAIN;
/// That register is a byte.
const BYTE: Form = 128;

/// By opcode, and from 256 on by the byte after `0f`.
static FORMS: [Form; 512] = {
    let (mut forms, mut opcode) = ([0; 512], 0);
    while opcode < forms.len() {
        forms[opcode] = match opcode {
            0x38..=0x3b | 0x84 | 0x85 => MODRM,
            0x3c | 0xa8 => IMM8,
            0x3d | 0xa9 => IMM32,
            0x00..=0x37 => {
                [RM | BYTE, RM, REG | BYTE, REG, AX | IMM8, AX | IMM32, 0, 0][opcode % 8]
            }
            0x63 | 0x8b | 0x8d | 0x140..=0x14f | 0x1af | 0x1b6 | 0x1b7 | 0x1bc..=0x1bf | 0x1d7 => {
                REG
            }
            0x69 => REG | IMM32,
            0x6b => REG | IMM8,
            0x80 | 0xc0 | 0xc6 => RM | BYTE | IMM8,
            0x81 | 0xc7 => RM | IMM32,
            0x83 | 0xc1 => RM | IMM8,
            0x88 | 0x190..=0x19f => RM | BYTE,
            0x89 | 0xd1 | 0xd3 => RM,
            0x8a => REG | BYTE,
            // Vector instructions.
            0x110..=0x117
            | 0x128..=0x12a
            | 0x12e
            | 0x12f
            | 0x151..=0x16f
            | 0x174..=0x176
            | 0x17f => MODRM,
            0x1d1..=0x1d6 | 0x1d8..=0x1f6 | 0x1f8..=0x1fe => MODRM,
            _ => 0,
        };
        opcode += 1;
    }
    forms
};

const SP: u8 = 7;

/// Lowers the instruction that `code` begins with, if it is a common one.
#[inline(always)]
pub(in crate::sources::code) fn skim(code: &[u8], at: u64, out: &mut Instruction) -> Option<()> {
    let code: &[u8; 16] = code.first_chunk()?;
    // Zeros are no code.
    (code[..4] != [0; 4]).then_some(())?;
    let prefix = usize::from(matches!(code[0], 0x66 | 0xf2 | 0xf3));
    let has_rex = code[prefix] & 0xf0 == 0x40;
    let (rex, start) = (
        if has_rex { code[prefix] } else { 0 },
        prefix + usize::from(has_rex),
    );
    let is_escaped = code[start] == 0x0f;
    let after = start + 1 + usize::from(is_escaped);
    let (opcode, operands) = (
        usize::from(is_escaped) << 8 | usize::from(code[after - 1]),
        &code[after..],
    );
    let (form, modrm) = (FORMS[opcode], operands[0]);
    let is = |flags: Form| form & flags == flags;
    let (reg, rm) = (modrm >> 3 & 7 | rex << 1 & 8, modrm & 7 | rex << 3 & 8);
    let mut finish = |length: usize| {
        out.next = Position::at(at.wrapping_add((after + length) as u64));
        out.next.address
    };
    let (byte, long) = (
        i32::from(operands[0] as i8),
        i32::from_le_bytes(*operands.first_chunk()?),
    );
    if form == 0 {
        (prefix == 0).then_some(())?;
        let target =
            |next: u64, distance: i32| Position::at(next.wrapping_add_signed(distance.into()));
        let named = 1 << DWARF_64[opcode & 7 | usize::from(rex << 3 & 8)];
        let move_sp = |offset| Op::Move {
            to: SP,
            from: SP,
            offset,
        };
        out.flow = match opcode {
            0x70..=0x7f => Flow::Branch(Condition::Other, target(finish(1), byte)),
            0x180..=0x18f => Flow::Branch(Condition::Other, target(finish(4), long)),
            0xeb => Flow::Jump(target(finish(1), byte)),
            0xe9 => Flow::Jump(target(finish(4), long)),
            0xe8 if long != 0 => Flow::Call(target(finish(4), long)),
            0x50..=0x57 => {
                finish(0);
                let from = Some(u64::trailing_zeros(named) as u8);
                out.push(Op::Store {
                    from,
                    base: SP,
                    offset: -8,
                    size: 8,
                });
                out.push(move_sp(-8));
                Flow::Next
            }
            0x58..=0x5f | 0xb8..=0xbf if named != 1 << SP => {
                finish(if opcode < 0x60 {
                    0
                } else {
                    4 << (rex >> 3 & 1)
                });
                out.push(Op::Clobber(named));
                if opcode < 0x60 {
                    out.push(move_sp(8));
                }
                Flow::Next
            }
            0xc3 => {
                finish(0);
                out.push(move_sp(8));
                Flow::Return { to: T0, pops: 0 }
            }
            _ => return None,
        };
        return Some(());
    }
    let (is_register, operation) = (modrm >= 0xc0, reg & 7);
    let immediate = if is(IMM32) {
        if code[0] == 0x66 && rex & 8 == 0 {
            2
        } else {
            4
        }
    } else {
        usize::from(is(IMM8))
    };
    finish(
        if is(MODRM) {
            operand_length(operands)?
        } else {
            0
        } + immediate,
    );
    let compares = matches!(opcode, 0x80..=0x83) & (operation == 7);
    let writes = is(REG) | is(AX) | is(RM) & is_register & !compares;
    let number = if is(REG) {
        reg
    } else if is(RM) {
        rm
    } else {
        0
    };
    // Without a REX prefix, bytes 4 to 7 are the second ones of the first four registers.
    let register = DWARF_64[usize::from(if is(BYTE) & !has_rex {
        number & 3
    } else {
        number
    })];
    // These encodings are invalid, are other instructions, or may be padding.
    let is_odd = matches!(opcode, 0xc6 | 0xc7) & (operation != 0)
        | (opcode == 0x8d) & (is_register | (reg == rm) | (modrm & 7 == 4))
        | matches!(opcode, 0x89 | 0x8b) & is_register & (reg == rm);
    if writes & (register == SP) | is_odd {
        // `add` and `sub` of a constant are all that is common.
        let constant = if opcode == 0x83 {
            i32::from(operands[1] as i8)
        } else {
            i32::from_le_bytes(*operands[1..].first_chunk()?)
        };
        let offset = match (rex, opcode, modrm) {
            (0x48, 0x81 | 0x83, 0xc4) if prefix == 0 => constant,
            (0x48, 0x81 | 0x83, 0xec) if prefix == 0 => constant.checked_neg()?,
            _ => return None,
        };
        out.push(Op::Move {
            to: SP,
            from: SP,
            offset,
        });
    } else if matches!(opcode, 0x88 | 0x89) & !is_register {
        let from = (opcode == 0x89 || has_rex || reg < 4).then_some(DWARF_64[usize::from(reg)]);
        out.push(Op::Store {
            from,
            base: T0,
            offset: 0,
            size: 0,
        });
    } else if writes {
        out.push(Op::Clobber(1 << register));
    }
    Some(())
}

/// The length of the instruction that `code` begins with, if it is a common one that leaves sp alone and may go on to the
/// next. It is much quicker than [`skim`].
#[inline(always)]
pub(in crate::sources::code) fn pass_over(code: &[u8]) -> Option<usize> {
    let code: &[u8; 16] = code.first_chunk()?;
    let rex = usize::from(code[0] & 0xf0 == 0x40);
    let is_escaped = usize::from(code[rex] == 0x0f);
    let after = rex + is_escaped + 1;
    let (opcode, modrm) = (is_escaped << 8 | usize::from(code[after - 1]), code[after]);
    let form = FORMS[opcode];
    let is = |flags: Form| form & flags == flags;
    let immediate = 4 * usize::from(is(IMM32)) + usize::from(is(IMM8));
    match opcode {
        0x70..=0x7f => Some(after + 1),
        0x180..=0x18f => Some(after + 4),
        // Zeros are no code, and those encodings of `mov` and `lea` are invalid or other instructions.
        0 => None,
        0xc6 | 0xc7 if modrm & 0x38 != 0 => None,
        0x8d if modrm >= 0xc0 => None,
        // Either field may name sp.
        _ if is(REG) && modrm & 0x38 == 0x20 || is(RM) && modrm & 0xc7 == 0xc4 => None,
        _ if is(MODRM) => Some(after + operand_length(&code[after..])? + immediate),
        _ => is(PLAIN).then_some(after + immediate),
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;
    use crate::sources::code::Program;
    use crate::sources::code::ahead::movement;
    use crate::{Arch, Module};

    #[test]
    fn every_skimmed_instruction_agrees_with_the_decoder() {
        let prefixes: [&[u8]; 9] = [
            &[],
            &[0x48],
            &[0x41],
            &[0x4c],
            &[0x40],
            &[0x66],
            &[0x66, 0x49],
            &[0xf3],
            &[0xf2, 0x48],
        ];
        let mut code = Vec::new();
        for prefix in prefixes {
            for (opcode, modrm) in
                (0..512).flat_map(|opcode| (0..=255).map(move |modrm| (opcode, modrm)))
            {
                let escape: &[u8] = if opcode < 256 { &[] } else { &[0x0f] };
                code.extend(
                    [
                        prefix,
                        escape,
                        &[
                            opcode as u8,
                            modrm,
                            0x25 - modrm % 2,
                            0x81,
                            3,
                            4,
                            5,
                            6,
                            7,
                            8,
                        ],
                    ]
                    .concat(),
                );
                code.resize(code.len().next_multiple_of(16), 0x90);
            }
        }
        let module = Module::builder(Arch::X86_64).code(0, code.clone()).build();
        let program = Program::new(module.image()).unwrap();
        let gist = |instruction: &Instruction| {
            let ops = instruction.ops();
            let stored = ops.iter().find_map(|op| {
                if let Op::Store { from, .. } = *op {
                    from
                } else {
                    None
                }
            });
            let flow = match instruction.flow {
                Flow::Branch(_, target) => Flow::Branch(Condition::Other, target),
                flow => flow,
            };
            let writes = ops.iter().fold(0, |mask, op| mask | op.writes()) & 0xffff & !(1 << SP);
            (
                instruction.next,
                flow,
                writes,
                stored,
                movement(program, ops),
            )
        };
        let mut compared = 0;
        for (at, bytes) in (0..).step_by(16).zip(code.chunks(16)) {
            let (mut quick, mut full) = (Instruction::new(), Instruction::new());
            // What the decoder calls invalid no program runs.
            if skim(bytes, at, &mut quick).is_some() && program.decode(Position::at(at), &mut full)
            {
                assert_eq!(gist(&quick), gist(&full), "{bytes:02x?}");
                compared += 1;
            }
            if let Some(length) = pass_over(bytes)
                && program.decode(Position::at(at), &mut full)
            {
                let (next, flow, _, _, moved) = gist(&full);
                assert_eq!(
                    (next.address - at, moved),
                    (length as u64, Some(0)),
                    "{bytes:02x?}"
                );
                assert!(matches!(
                    flow,
                    Flow::Next | Flow::Padding | Flow::Branch(..)
                ));
            }
        }
        assert!(compared > 300_000, "only {compared} instructions");
    }
}
