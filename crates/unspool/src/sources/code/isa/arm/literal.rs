//! Tells the literal pools that lie among ARM and Thumb code from instructions.

use super::state::begins_instruction;
use crate::arch::bits::{field, half_before, word_before};
use crate::sources::Image;

/// How far ahead a load can reach.
const REACH: usize = 4096;

/// Whether an instruction before `address` loads the word there.
pub(super) fn is_literal(image: Image<'_>, address: u64, thumb: bool) -> bool {
    let code = image.code_before(address);
    let ahead = if thumb { 4 } else { 8 };
    // `start` is how far before the address the instruction begins. pc is read aligned.
    let reaches = |start: usize, (offset, size): (u32, u32)| {
        let distance = ((start + 3) & !3) as u32;
        distance.wrapping_sub(ahead + offset) < size
    };
    if !thumb {
        let words = (4..REACH + 8)
            .step_by(4)
            .map_while(|start| Some((start, word_before(code, start - 4)?)));
        return words
            .into_iter()
            .any(|(start, word)| wide_load(word, false).is_some_and(|load| reaches(start, load)));
    }
    let (_, halves) = code[code.len().saturating_sub(REACH + 4)..].as_rchunks::<2>();
    for (index, &first) in halves.iter().rev().enumerate() {
        let (start, first) = (2 * index + 2, u32::from(u16::from_le_bytes(first)));
        let load = match first {
            // With a top byte of all zeros or ones after it, this is an earlier pool's address or offset.
            0x4800..=0x4fff
                if start % 4 == 0 && matches!(code[code.len() + 3 - start], 0 | 0xff) =>
            {
                continue;
            }
            0x4800..=0x4fff => Some((4 * (first & 0xff), 4)),
            0xf8df | 0xed9f | 0xeddf if start >= 4 => half_before(code, start - 4)
                .and_then(|second| wide_load(first << 16 | second, true)),
            _ => continue,
        };
        if load.is_some_and(|load| reaches(start, load)) && begins_instruction(code, start - 2) {
            return true;
        }
    }
    false
}

/// The offset and size of a 32-bit instruction's load from ahead of pc: `ldr`, or `vldr`.
fn wide_load(word: u32, thumb: bool) -> Option<(u32, u32)> {
    if word & 0x0fbf_0e00 == 0x0d9f_0a00 {
        return Some((4 * field(word, 0, 8), 4 << field(word, 8, 1)));
    }
    let is_load = if thumb {
        word >> 16 == 0xf8df
    } else {
        field(word, 16, 12) == 0x59f
    };
    is_load.then(|| (field(word, 0, 12), 4))
}
