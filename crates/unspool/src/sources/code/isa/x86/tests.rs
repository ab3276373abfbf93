//! The decoder against yaxpeax, on every opcode with every ModRM byte.

use alloc::vec::Vec;

use yaxpeax_arch::LengthedInstruction;

use super::pass_over;
use crate::sources::code::Program;
use crate::sources::code::ir::{Flow, Instruction, Op, Position};
use crate::{Arch, Module};

/// Instructions of 16 bytes each: every opcode after each of these beginnings, with operands of each shape.
fn instructions(beginnings: &[&[u8]]) -> Vec<u8> {
    let mut code = Vec::new();
    for beginning in beginnings {
        for opcode in 0..=255 {
            let shapes = [0, 4, 5, 0x44, 0x45, 0x83, 0xc0, 0xc3, 0xc4, 0xc7];
            for modrm in shapes
                .into_iter()
                .flat_map(|shape| (0..8).map(move |reg| shape | reg << 3))
            {
                code.extend(*beginning);
                code.extend([opcode, modrm, 0x25 - modrm / 8 % 2, 0x81, 3, 4, 5, 6, 7, 8]);
                code.resize(code.len().next_multiple_of(16), 0x90);
            }
        }
    }
    code
}

#[rustfmt::skip]
const BOTH_MODES: [&[u8]; 25] = [
    &[], &[0x66], &[0x67], &[0xf3], &[0x0f], &[0x66, 0x0f], &[0xf2, 0x0f], &[0xf3, 0x0f],
    &[0x0f, 0x38], &[0x66, 0x0f, 0x38], &[0xf2, 0x0f, 0x38], &[0x66, 0x0f, 0x3a],
    &[0xc5, 0xf8], &[0xc5, 0xf9], &[0xc5, 0xfa], &[0xc5, 0xfb],
    &[0xc4, 0xe2, 0x60], &[0xc4, 0xe2, 0x79], &[0xc4, 0xe2, 0x63], &[0xc4, 0xe3, 0x79], &[0xc4, 0xe3, 0x7b],
    &[0x62, 0xf1, 0x7d, 0x08], &[0x62, 0xf1, 0x7e, 0x08], &[0x62, 0xf2, 0x7d, 0x48], &[0x62, 0xf3, 0x7d, 0x08],
];
#[rustfmt::skip]
const LONG_MODE: [&[u8]; 7] = [&[0x48], &[0x41], &[0x4c], &[0x40], &[0x66, 0x49], &[0x4d, 0x0f], &[0xc4, 0x42, 0xa3]];

macro_rules! agrees_with_yaxpeax {
    ($test:ident, $mode:ident, $arch:expr, $beginnings:expr, $classes:pat, $dwarf:expr) => {
        #[test]
        fn $test() {
            use yaxpeax_x86::$mode::register_class::*;
            use yaxpeax_x86::$mode::{InstDecoder, Opcode::*, Operand};

            let code = instructions($beginnings);
            let module = Module::builder($arch).code(0, code.clone()).build();
            let (program, mut ours) = (Program::new(module.image()).unwrap(), Instruction::new());
            let (mut compared, mut faults) = (0, Vec::new());
            for (at, bytes) in (0..).step_by(16).zip(code.chunks(16)) {
                let Ok(theirs) = InstDecoder::default().decode_slice(bytes) else {
                    continue;
                };
                // No program has far transfers or the kernel's instructions. Processors differ on a narrow jump.
                let is_jump = matches!(theirs.opcode(), CALL | JMP | XBEGIN) || theirs.opcode().is_jcc();
                if matches!(theirs.opcode(), CALLF | JMPF | RSM | SALC | SMSW | JMPE)
                    || matches!(theirs.opcode(), MOVDIR64B | ENQCMD | ENQCMDS | SENDUIPI | WRSS)
                    // yaxpeax takes encodings of these that are invalid, or misreads their operands.
                    || matches!(theirs.opcode(), XABORT | XBEGIN | FNSTSW | MOVSS) && !bytes[..3].contains(&0xf8)
                    || matches!(bytes, [0x63, ..] | [_, 0x63, ..] if $arch == Arch::X86)
                    || bytes.starts_with(&[0; 4])
                    || is_jump && theirs.prefixes.operand_size()
                    || bytes[..4].windows(2).any(|pair| matches!(pair, [0x0f, 0x20..=0x23] | [0x1e, 0xcc]))
                {
                    continue;
                }
                let written = (0..theirs.operand_count()).filter_map(|index| {
                    let Operand::Register { reg } = theirs.operand(index) else {
                        return None;
                    };
                    let is_written = theirs.behavior().operand_access(index)?.is_write();
                    let number = reg.num() & if reg.class() == B { 3 } else { 15 };
                    (is_written && matches!(reg.class(), $classes)).then(|| 1 << $dwarf[usize::from(number)])
                });
                let written: u64 = written.fold(0, |mask, bit| mask | bit);
                let is_valid = program.decode(Position::at(at), &mut ours);
                let found = ours.writes();
                // An instruction that seems to write sp or the frame pointer would lose the frame.
                let frame = 1 << program.facts.sp | 1 << program.facts.fp;
                let uses_stack = ours.has(|op| matches!(op, Op::Move(..)) && op.writes() & frame != 0);
                let is_right = is_valid
                    && ours.next.address - at == u64::from(theirs.len().to_const())
                    && (written & !found == 0 || ours.flow == Flow::Padding)
                    && (found & frame & !written == 0 || uses_stack || theirs.opcode() == ENTER);
                if !is_right && faults.last().is_none_or(|(opcode, _)| *opcode != theirs.opcode()) {
                    faults.push((theirs.opcode(), &bytes[..6]));
                }
                if let (Some((length, _)), Arch::X86_64) = (pass_over(bytes), $arch) {
                    let goes_on = matches!(ours.flow, Flow::Next | Flow::Padding | Flow::Branch(..));
                    let facts = (ours.next.address - at, found >> program.facts.sp & 1, goes_on);
                    assert_eq!(facts, (length.into(), 0, true), "{bytes:02x?}");
                }
                compared += 1;
            }
            assert!(faults.is_empty(), "{faults:02x?}");
            assert!(compared > 100_000, "only {compared} instructions");
        }
    };
}

const DWARF_64: [u8; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
const DWARF_32: [u8; 8] = [0, 1, 2, 3, 4, 5, 6, 7];

agrees_with_yaxpeax!(
    lengths_and_written_registers_agree_with_yaxpeax,
    long_mode,
    Arch::X86_64,
    &[&BOTH_MODES[..], &LONG_MODE].concat(),
    Q | D | W | B | RB,
    DWARF_64
);
agrees_with_yaxpeax!(
    so_they_do_in_32_bit_code,
    protected_mode,
    Arch::X86,
    &BOTH_MODES,
    D | W | B,
    DWARF_32
);
