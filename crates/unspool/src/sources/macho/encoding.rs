//! What a compact encoding says of a function's body.

use crate::Arch;
use crate::arch::bits::{field, word};
use crate::rule::{Cfa, Recover, Rule};

/// The meaning of an encoding.
#[expect(clippy::large_enum_variant, reason = "a walk may not allocate")]
pub(super) enum Meaning {
    Body(Rule),
    /// The function never moves sp, so it has neither prologue nor epilogue.
    NoFrame,
    /// `__eh_frame` describes the function, or nothing does.
    Nothing,
    Damaged,
}

/// `code` is the function's, from its start. `None` if the encoding is invalid.
pub(super) fn decode(arch: Arch, encoding: u32, code: &[u8]) -> Option<Meaning> {
    let field = |from: u32, width: u32| field(encoding, from, width) as i32;
    let rule = match (arch, field(24, 4)) {
        (_, 0) | (Arch::X86_64, 4) | (Arch::Aarch64, 3) => return Some(Meaning::Nothing),
        (Arch::X86_64, 1) => x86_64_framed(field(16, 8), field(0, 15))?,
        (Arch::X86_64, 2) if field(16, 8) == 1 => return Some(Meaning::NoFrame),
        (Arch::X86_64, 2) => x86_64_frameless(8 * field(16, 8), field(10, 3), field(0, 10))?,
        // The size is too large for the encoding, which points at it in the prologue's `sub`.
        (Arch::X86_64, 3) => {
            let Some(size) = code.get(field(16, 8) as usize..).and_then(word) else {
                return Some(Meaning::Nothing);
            };
            let size = (8 * field(13, 3)).checked_add_unsigned(size)?;
            x86_64_frameless(size, field(10, 3), field(0, 10))?
        }
        (Arch::Aarch64, 2) if field(0, 24) == 0 => return Some(Meaning::NoFrame),
        // The function does not save lr, so it has no calls at which the encoding could hold.
        (Arch::Aarch64, 2) => return Some(Meaning::Nothing),
        (Arch::Aarch64, 4) => aarch64_framed(field(0, 5)),
        _ => return None,
    };
    Some(Meaning::Body(rule))
}

/// rbx, r12 to r15 and rbp, which the encodings number from 1.
const X86_64_SAVED: [usize; 6] = [3, 12, 13, 14, 15, 6];

/// `registers` has three bits for each of five slots, the first of which is `depth` words below rbp.
fn x86_64_framed(depth: i32, registers: i32) -> Option<Rule> {
    let mut rule = with_frame_record(6);
    for index in 0..5 {
        if let Some(number) = (registers as usize >> (3 * index) & 7).checked_sub(1) {
            rule.registers[*X86_64_SAVED[..5].get(number)?] =
                Recover::AtCfa(8 * (index - depth - 2));
        }
    }
    Some(rule)
}

/// `count` registers were pushed first. `permutation` is their order as a Lehmer code, from the
/// lowest slot up: each digit picks one of the registers that are left.
fn x86_64_frameless(size: i32, count: i32, mut permutation: i32) -> Option<Rule> {
    (count <= 6 && size >= 8 * (count + 1)).then_some(())?;
    let mut rule = frameless(Arch::X86_64, size - 8);
    let mut left = X86_64_SAVED;
    for index in 0..count {
        let weight: i32 = (index + 1..count).map(|later| 6 - later).product();
        let digit = (permutation / weight) as usize;
        permutation %= weight;
        rule.registers[*left[..6 - index as usize].get(digit)?] =
            Recover::AtCfa(8 * (index - count - 1));
        left[digit..].rotate_left(1);
    }
    Some(rule)
}

/// Each bit of `pairs` stands for two of x19 to x28, which are stored downwards from the frame record.
fn aarch64_framed(pairs: i32) -> Rule {
    let mut rule = with_frame_record(29);
    rule.registers[30] = Recover::Undefined;
    let saved = (0..10).filter(|index| pairs >> (index / 2) & 1 != 0);
    for (index, depth) in saved.zip(3..) {
        rule.registers[19 + index] = Recover::AtCfa(-8 * depth);
    }
    rule
}

fn with_frame_record(register: u8) -> Rule {
    let offset = 16;
    let mut rule = Rule::new(Cfa::Register { register, offset }, Recover::AtCfa(-8));
    rule.registers[usize::from(register)] = Recover::AtCfa(-16);
    rule
}

/// The rule of a function that has pushed `size` bytes, and not moved its return address.
pub(super) fn frameless(arch: Arch, size: i32) -> Rule {
    let facts = arch.facts();
    let (register, offset) = (facts.sp, facts.entry_cfa() + size);
    Rule {
        cfa: Cfa::Register { register, offset },
        ..Rule::at_entry(facts)
    }
}
