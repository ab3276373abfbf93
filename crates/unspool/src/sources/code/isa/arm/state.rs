//! Works out the processor's state at an exact pc. A sample holds no CPSR, so it does not say
//! whether the code is ARM or Thumb, nor whether an IT block is under way.

use super::{Mode, advance, is_wide};
use crate::arch::bits::{half_before, word, word_before};
use crate::sources::Image;

/// How many words on each side of the pc are weighed.
const WINDOW: usize = 32;
/// The weight of evidence that settles the state.
const SETTLED: i32 = 4;
const BX_PC: u32 = 0x4778;

/// Calls back with each mode that the processor may be in at `pc`.
pub(super) fn modes_at(image: Image<'_>, pc: u64, found: &mut dyn FnMut(u32)) {
    let thumb = is_thumb(image, pc);
    if thumb != Some(false) {
        let mut mode = Mode::unpack(1);
        mode.it = it_state(image, pc);
        found(mode.pack());
    }
    if thumb != Some(true) {
        found(0);
    }
}

fn is_thumb(image: Image<'_>, pc: u64) -> Option<bool> {
    if !pc.is_multiple_of(4) {
        return Some(true);
    }
    let (before, after) = (image.code_before(pc), image.code(pc));
    // A veneer that begins `bx pc` goes on in ARM state.
    if (0..3).any(|index| half_before(before, 4 * index + 2) == Some(BX_PC))
        && weight(word(after)?) > 0
    {
        return Some(false);
    }
    if let Some(function) = image.function(pc) {
        return Some(function.address & 1 == 1);
    }
    // The weight of the words on each side, of which no more passes on than a change of state costs.
    let pass = |word: u32, sum: i32| {
        let cost = if may_end_function(word) { 8 } else { 30 };
        sum.clamp(-cost, cost)
    };
    let ahead = (0..WINDOW)
        .rev()
        .filter_map(|index| word(after.get(4 * index..)?));
    let ahead = ahead.fold(0, |sum, word| weight(word) + pass(word, sum));
    let behind = (0..WINDOW)
        .rev()
        .filter_map(|index| word_before(before, 4 * index));
    let total = ahead + behind.fold(0, |sum, word| pass(word, weight(word) + sum));
    // Start-up code has symbols with no size.
    let nearest = image.function_before(pc);
    let total =
        match nearest.filter(|function| function.size == 0 && pc - (function.address & !1) < 64) {
            Some(function) if function.address & 1 == 1 => total - 2 * SETTLED,
            Some(_) => total + 2 * SETTLED,
            None => total,
        };
    (total.abs() >= SETTLED).then_some(total < 0)
}

/// A way out, a branch, or what looks like a literal.
fn may_end_function(word: u32) -> bool {
    ends_arm(word) || ends_thumb(word) || matches!(word >> 24, 0 | 0xea | 0xff)
}

/// `bx lr`, a `pop` into pc, or a PLT entry's jump.
fn ends_arm(word: u32) -> bool {
    matches!(word, 0xe12f_ff1e | 0xe49d_f004)
        || word & 0xffff_b000 == 0xe8bd_8000
        || word & 0xfffd_f000 == 0xe5bc_f000
}

/// `bx lr`, `bx pc` or a `pop` into pc in either half, where that is no usual ARM instruction.
fn ends_thumb(word: u32) -> bool {
    let ends = |half: u32| matches!(half, 0x4770 | 0xbd00..=0xbdff);
    word & 0xffff == BX_PC || ends(word >> 16) || (ends(word & 0xffff) && word >> 28 != 0xe)
}

/// How much a word speaks for ARM state, or if negative for Thumb: roughly the base-2 logarithm of the
/// odds in compiled code. Most ARM instructions have the condition "always", 0xe, on top.
fn weight(word: u32) -> i32 {
    match word >> 24 {
        // Thumb's `pop.w` begins as ARM's `pop` does.
        0xe8 if ends_arm(word) => 8,
        0xe8 => 1,
        _ if ends_arm(word) || word & 0x0fff_ffff == 0x012f_ff1e => 20,
        _ if ends_thumb(word) => -12,
        // Data processing, loads and stores. In Thumb these would be branches of unusual length.
        0xe1..=0xe3 => 9,
        0xe5 => 7,
        0xe0 | 0xe4 | 0xea => 3,
        0xe9 if word >> 12 == 0xe92d4 => 4,
        0xeb if matches!(word >> 16, 0xeb00 | 0xebff) => 2,
        // The first half of a wide Thumb instruction. In ARM, a conditional write to pc.
        top @ ..0x90 if word & 0xf000 == 0xf000 && word >> 16 != 0 && top & 14 != 0xa => -8,
        0 | 0xe6..=0xef => 0,
        // NEON, preloads and barriers.
        0xf2..=0xf5 => -1,
        // Conditions that compilers seldom use, and the undefined part of the unconditional space.
        0x40..=0x4f | 0x60..=0x7f | 0xf0.. => -8,
        // Under other conditions: branches, then data processing, loads and stores.
        top if top & 15 == 0xa && matches!(word >> 16 & 0xff, 0 | 0xff) => 1,
        top if matches!(top & 15, 0..=3 | 5) => -1,
        _ => -6,
    }
}

/// Whether the Thumb halfword that ends `back` bytes before `code` does is an instruction's first.
pub(super) fn begins_instruction(code: &[u8], back: usize) -> bool {
    // A halfword that cannot begin a wide instruction ends one instruction or another. After it wide
    // ones pair up, so an odd number of them makes this a second half.
    let earlier = (1..=WINDOW).map_while(|count| half_before(code, back + 2 * count));
    earlier.take_while(|&half| is_wide(half)).count() % 2 == 0
}

/// ITSTATE at `pc`, from the `it` instruction among the four before it.
fn it_state(image: Image<'_>, pc: u64) -> u8 {
    let before = image.code_before(pc);
    let state_from = |back: usize| {
        let it = half_before(before, back).filter(|it| it >> 8 == 0xbf && it & 15 != 0)?;
        if !begins_instruction(before, back) {
            return None;
        }
        let (mut state, mut left) = (it as u8, back);
        while left > 0 {
            let wide = is_wide(half_before(before, left - 2)?);
            left = left.checked_sub(if wide { 4 } else { 2 })?;
            state = advance(state);
        }
        Some(state)
    };
    (0..=12).step_by(2).find_map(state_from).unwrap_or(0)
}
