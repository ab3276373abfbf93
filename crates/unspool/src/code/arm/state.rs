//! Works out the processor's state at an exact pc. A sample holds no CPSR, so it does not say
//! whether the code is ARM or Thumb, nor whether an IT block is under way.

use super::{Mode, advance, is_wide};
use crate::arch::bits::{half, half_before, word, word_before};
use crate::module::Image;

/// How many words on each side of the pc are weighed.
const WINDOW: usize = 8;
const SURROUNDINGS: usize = 32;
/// The weight of evidence that settles the state.
const SETTLED: i32 = 8;

/// Calls back with each mode that the processor may be in at `pc`.
pub(super) fn modes_at(image: Image<'_>, pc: u64, found: &mut dyn FnMut(u32)) {
    let thumb = is_thumb(image, pc);
    if thumb != Some(false) {
        let it = it_state(image, pc);
        found(
            Mode {
                thumb: true,
                it,
                ..Mode::default()
            }
            .pack(),
        );
    }
    if thumb != Some(true) {
        found(Mode::default().pack());
    }
}

fn is_thumb(image: Image<'_>, pc: u64) -> Option<bool> {
    if !pc.is_multiple_of(4) {
        return Some(true);
    }
    // A Thumb function that begins `bx pc` goes on in ARM state.
    let function = image.function(pc).map(|function| function.address);
    if let Some(start) = function.filter(|&start| half(image.code(start & !1)) != Some(0x4778)) {
        return Some(start & 1 == 1);
    }
    let (before, after) = (image.code_before(pc), image.code(pc));
    let mut ahead = 0;
    for word in (0..WINDOW).map_while(|index| word(after.get(4 * index..)?)) {
        ahead += weight(word);
        if ends_arm(word) || ends_thumb(word) {
            break;
        }
    }
    // The code before is the same function's unless it ends in a way out, so it counts for less.
    let words = (0..WINDOW).map_while(|index| word_before(before, 4 * index));
    let behind: i32 = words
        .take_while(|&word| !ends_arm(word) && !ends_thumb(word))
        .map(weight)
        .sum();
    let near = ahead + behind.clamp(-SETTLED, SETTLED);
    // Functions in one state come in runs, so the wider surroundings settle what the near ones leave open.
    let around = (0..SURROUNDINGS).flat_map(|index| {
        [
            after.get(4 * index..).and_then(word),
            word_before(before, 4 * index),
        ]
    });
    let far: i32 = around.flatten().map(weight).sum();
    let total = near + (far / 4).clamp(-SETTLED - 2, SETTLED + 2);
    (total.abs() >= SETTLED).then_some(total < 0)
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
    word & 0xffff == 0x4778 || ends(word >> 16) || (ends(word & 0xffff) && word >> 28 != 0xe)
}

/// How much a word speaks for ARM state, or if negative for Thumb. Most ARM instructions have the
/// condition "always", 0xe, on top. Few Thumb halfwords begin so.
fn weight(word: u32) -> i32 {
    match word >> 24 {
        // Thumb's `pop.w` begins as ARM's `pop` does.
        0xe8 => 2,
        _ if ends_arm(word) => 2 * SETTLED,
        _ if ends_thumb(word) => -2 * SETTLED,
        // Data processing, loads and stores. In Thumb, only a short branch.
        0xe0..=0xe5 | 0xe7 => 4,
        0xe6 | 0xe9..=0xef => 2,
        // NEON, preloads and barriers.
        0xf2..=0xf5 => 0,
        // Conditions that compilers seldom use, and the undefined part of the unconditional space.
        0x40..=0x4f | 0x60..=0x7f | 0xf0.. => -4,
        // Conditional data processing, loads, stores and branches.
        top if matches!(top & 15, 0..=3 | 5 | 0xa) => 0,
        _ => -3,
    }
}

/// Whether the Thumb halfword that ends `back` bytes before `code` does is an instruction's first.
pub(super) fn begins_instruction(code: &[u8], back: usize) -> bool {
    // A halfword that cannot begin a wide instruction ends one instruction or another. After it wide
    // ones pair up, so an odd number of them makes this a second half.
    let earlier = (1..=SURROUNDINGS).map_while(|count| half_before(code, back + 2 * count));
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
