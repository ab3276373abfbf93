//! Expands RV64C instructions into the ones that they stand for (RISC-V unprivileged ISA, "C" extension).

use super::{
    BRANCH, EBREAK, Fields, JAL, JALR, LOAD, LOAD_FP, LUI, OP, OP_IMM, OP_IMM_32, RA, SP, STORE,
    STORE_FP,
};
use crate::arch::bits::{field, signed};
use crate::sources::code::ir::Reg;

/// `None` for a reserved encoding.
pub(super) fn expand(half: u32) -> Option<Fields> {
    // Gathers an immediate from pieces, each as (position in the instruction, length, position in the value).
    let gather = |pieces: &[(u32, u32, u32)]| {
        let pieces = pieces
            .iter()
            .map(|&(at, length, to)| field(half, at, length) << to);
        pieces.sum::<u32>()
    };
    let make = |opcode, funct3, rd, rs1, rs2, immediate| Fields {
        opcode,
        funct3,
        funct7: 0,
        rd,
        rs1,
        rs2,
        immediate,
    };
    let (rd, rs2) = (field(half, 7, 5) as Reg, field(half, 2, 5) as Reg);
    let (high, low) = (8 + (rd & 7), 8 + (rs2 & 7));
    let small = signed(gather(&[(2, 5, 0), (12, 1, 5)]), 6);
    let byte_offset = gather(&[(5, 1, 1), (6, 1, 0)]) as i32;
    let word_offset = gather(&[(10, 3, 3), (6, 1, 2), (5, 1, 6)]) as i32;
    let double_offset = gather(&[(10, 3, 3), (5, 2, 6)]) as i32;
    let load_offset = gather(&[(12, 1, 5), (5, 2, 3), (2, 3, 6)]) as i32;
    let store_offset = gather(&[(10, 3, 3), (7, 3, 6)]) as i32;
    // An operation whose result is not followed.
    let other = |rd| make(OP, 4, rd, rd, rd, 0);
    Some(match (half & 3, half >> 13) {
        (0, 0) => {
            let amount = gather(&[(11, 2, 4), (7, 4, 6), (6, 1, 2), (5, 1, 3)]);
            (amount != 0).then(|| make(OP_IMM, 0, low, SP, 0, amount as i32))?
        }
        (0, 1) => make(LOAD_FP, 3, low, high, 0, double_offset),
        (0, 2) => make(LOAD, 2, low, high, 0, word_offset),
        (0, 3) => make(LOAD, 3, low, high, 0, double_offset),
        // Zcb's loads and stores of bytes and halves.
        (0, 4) => match field(half, 10, 3) {
            0 | 1 => other(low),
            kind @ (2 | 3) => make(STORE, kind & 1, 0, high, low, byte_offset),
            _ => return None,
        },
        (0, 5) => make(STORE_FP, 3, 0, high, low, double_offset),
        (0, 6) => make(STORE, 2, 0, high, low, word_offset),
        (0, 7) => make(STORE, 3, 0, high, low, double_offset),
        (1, 0) => make(OP_IMM, 0, rd, rd, 0, small),
        (1, 1) if rd != 0 => make(OP_IMM_32, 0, rd, rd, 0, small),
        (1, 2) => make(OP_IMM, 0, rd, 0, 0, small),
        (1, 3) if rd == SP => {
            let amount = gather(&[(12, 1, 9), (6, 1, 4), (5, 1, 6), (3, 2, 7), (2, 1, 5)]);
            make(OP_IMM, 0, SP, SP, 0, signed(amount, 10))
        }
        // With no immediate this is a may-be-operation, such as a push onto the shadow stack.
        (1, 3) if small == 0 => other(0),
        (1, 3) => make(LUI, 0, rd, 0, 0, small << 12),
        (1, 4) => match field(half, 10, 2) {
            0 => make(OP_IMM, 5, high, high, 0, small & 63),
            2 => make(OP_IMM, 7, high, high, 0, small),
            3 if field(half, 12, 1) == 0 && field(half, 5, 2) == 0 => Fields {
                funct7: 0x20,
                ..make(OP, 0, high, high, low, 0)
            },
            _ => other(high),
        },
        (1, 5) => {
            let upper = gather(&[(12, 1, 11), (8, 1, 10), (9, 2, 8), (6, 1, 7)]);
            let lower = gather(&[(7, 1, 6), (2, 1, 5), (11, 1, 4), (3, 3, 1)]);
            make(JAL, 0, 0, 0, 0, signed(upper | lower, 12))
        }
        (1, kind @ (6 | 7)) => {
            let offset = gather(&[(12, 1, 8), (10, 2, 3), (5, 2, 6), (3, 2, 1), (2, 1, 5)]);
            make(BRANCH, kind & 1, 0, high, 0, signed(offset, 9))
        }
        (2, 0) => make(OP_IMM, 1, rd, rd, 0, small & 63),
        (2, 1) => make(LOAD_FP, 3, rd, SP, 0, load_offset),
        (2, 2) if rd != 0 => {
            let offset = gather(&[(12, 1, 5), (4, 3, 2), (2, 2, 6)]);
            make(LOAD, 2, rd, SP, 0, offset as i32)
        }
        (2, 3) if rd != 0 => make(LOAD, 3, rd, SP, 0, load_offset),
        (2, 4) => match (field(half, 12, 1), rd, rs2) {
            (0, 0, 0) => return None,
            (0, _, 0) => make(JALR, 0, 0, rd, 0, 0),
            (0, ..) => make(OP_IMM, 0, rd, rs2, 0, 0),
            (_, 0, 0) => Fields::of(EBREAK),
            (_, _, 0) => make(JALR, 0, RA, rd, 0, 0),
            _ => make(OP, 0, rd, rd, rs2, 0),
        },
        (2, 5) => make(STORE_FP, 3, 0, SP, rs2, store_offset),
        (2, 6) => make(STORE, 2, 0, SP, rs2, gather(&[(9, 4, 2), (7, 2, 6)]) as i32),
        (2, 7) => make(STORE, 3, 0, SP, rs2, store_offset),
        _ => return None,
    })
}
