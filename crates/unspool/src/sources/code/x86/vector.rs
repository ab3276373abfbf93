//! Steps over vector instructions that the decoder refuses: those newer than it, and `kmov`.
//!
//! VEX and EVEX instructions have one layout whatever their opcode (Intel SDM volume 2, sections
//! 2.3 and 2.7), and only a few of them write a general register.

use crate::arch::x86_encoding::operand_length;

/// The length of the instruction, and the general register that it writes, as it is encoded.
pub(super) fn measure(code: &[u8], word: u8) -> Option<(usize, Option<u8>)> {
    let (prefix, map) = match *code {
        // In 32-bit code, these bytes are `les`, `lds` and `bound` unless the next has its top bits set.
        [_, next, ..] if word == 4 && next < 0xc0 => return None,
        [0xc5, _, ..] => (2, 1),
        [0xc4, next, ..] => (3, next & 0x1f),
        [0x62, next, ..] => (4, next & 7),
        _ => return None,
    };
    let (&opcode, operands) = code.get(prefix..)?.split_first()?;
    let register = operands.first()? >> 3 & 7 | !code[1] >> 4 & 8;
    let (immediate, written) = match (map, opcode) {
        (1 | 5, 0x2c | 0x2d | 0x50 | 0x93 | 0xd7) => (0, Some(register)),
        (1 | 5, 0x78 | 0x79 | 0x7e | 0xc5)
        | (2, 0xe0..)
        | (3, 0x14..=0x17 | 0x60..=0x63 | 0xf0) => return None,
        (1, 0x70..=0x73 | 0xc2 | 0xc4 | 0xc6) | (3, _) => (1, None),
        (1 | 2 | 5 | 6, _) => (0, None),
        _ => return None,
    };
    let length = prefix + 1 + operand_length(operands)? + immediate;
    (length <= code.len()).then_some((length, written))
}
