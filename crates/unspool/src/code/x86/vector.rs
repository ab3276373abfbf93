//! Steps over vector instructions that the decoder refuses, such as those newer than it.
//!
//! VEX and EVEX instructions have one layout whatever their opcode (Intel SDM volume 2, sections
//! 2.3 and 2.7), and only a few of them write a general register.

use crate::arch::x86_calls::operand_length;

/// The length of the instruction, if it is one that touches no general register.
pub(super) fn length(code: &[u8], word: u8) -> Option<usize> {
    let (prefix, map) = match *code {
        // In 32-bit code, these bytes are `les` and `bound` unless the next has its top bits set.
        [_, next, ..] if word == 4 && next < 0xc0 => return None,
        [0xc4, next, ..] => (3, next & 0x1f),
        [0x62, next, ..] => (4, next & 7),
        _ => return None,
    };
    let (&opcode, operands) = code.get(prefix..)?.split_first()?;
    let immediate = match (map, opcode) {
        (1 | 5, 0x2c | 0x2d | 0x50 | 0x78 | 0x79 | 0x7e | 0x93 | 0xc5 | 0xd7)
        | (2, 0xe0..)
        | (3, 0x14..=0x17 | 0x60..=0x63 | 0xf0) => {
            return None;
        }
        (1, 0x70..=0x73 | 0xc2 | 0xc4 | 0xc6) | (3, _) => 1,
        (1 | 2 | 5 | 6, _) => 0,
        _ => return None,
    };
    Some(prefix + 1 + operand_length(operands)? + immediate).filter(|&length| length <= code.len())
}
