//! Where a frame has saved its caller's registers, in one machine word. With a [`Packed`](super::Packed) rule it is
//! all that a cursor needs for an ordinary frame.
//!
//! ```text
//!  63                  12 11    8 7     4 3     0
//! | 13 registers         | flags | words | below |
//! ```
//!
//! A prologue saves registers next to the return address, so one read fetches them all. That block has `words` words,
//! and starts `below` words under the return address. Each of the [`columns`] has four bits: zero if the register has
//! not changed, `OTHER` if it is undefined, or else one more than the index of its word. The flag `MOSTLY_LOST` swaps the
//! meanings of zero and `OTHER`, and goes for the registers that have no column too.

use super::{Recover, Registers, Rule};
use crate::Arch;

/// The saved registers of a rule that can be packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Saved(u64);

/// The slots of the registers that a callee may save under some convention.
#[inline(always)]
fn columns(arch: Arch) -> &'static [u8] {
    // In the order of the variants.
    const ALL: [&[u8]; 5] = [
        &[3, 6, 12, 13, 14, 15, 4, 5],
        &[3, 5, 6, 7],
        &[29, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28],
        &[4, 5, 6, 7, 8, 9, 10, 11, 3],
        &[8, 9, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27],
    ];
    ALL[arch as usize]
}

impl Saved {
    /// For a rule that does not fit. The full step must apply it.
    pub const FULL: Self = Self(u64::MAX);
    /// The most words in a block.
    const MAX_WORDS: u64 = 14;
    const OTHER: u64 = 15;
    /// Go's functions keep almost no register, and a frame pointer tells of none.
    const MOSTLY_LOST: u64 = 1 << 8;
    const REGISTERS: u32 = 12;

    pub fn new(arch: Arch, rule: &Rule) -> Self {
        Self::fitted(arch, rule).unwrap_or(Self::FULL)
    }

    fn fitted(arch: Arch, rule: &Rule) -> Option<Self> {
        let (facts, columns) = (arch.facts(), columns(arch));
        let return_address = match rule.return_address {
            Recover::AtCfa(offset) => Some(i64::from(offset)),
            _ => None,
        };
        let (mut low, mut high) = return_address.map_or((i64::MAX, i64::MIN), |at| (at, at));
        let (mut same, mut lost) = (0_u64, 0_u64);
        for (slot, &recover) in rule.registers.iter().enumerate() {
            same |= u64::from(matches!(recover, Recover::Same)) << slot;
            lost |= u64::from(matches!(recover, Recover::Undefined)) << slot;
        }
        // A call always destroys the link register, so that needs no bits.
        let link = facts.lr.map_or(0, |lr| 1 << lr);
        let mut others = ((1 << rule.registers.len()) - 1) & !(link | 1 << facts.sp);
        for &slot in columns {
            others &= !(1 << slot);
            if let Recover::AtCfa(at) = rule.registers[usize::from(slot)] {
                (low, high) = (low.min(at.into()), high.max(at.into()));
            }
        }
        let is_mostly_lost = others & !lost == 0;
        ((is_mostly_lost || others & !same == 0) && link & !lost == 0).then_some(())?;

        let shift = facts.word.ilog2();
        let in_words = |bytes: i64| {
            let words = u64::try_from(bytes >> shift).ok()?;
            (bytes.trailing_zeros() >= shift && words < Self::MAX_WORDS).then_some(words)
        };
        let mut bits = if is_mostly_lost { Self::MOSTLY_LOST } else { 0 };
        if low <= high {
            bits |= in_words(return_address.unwrap_or(0) - low)? | (in_words(high - low)? + 1) << 4;
        }
        for (at, &slot) in (Self::REGISTERS..).step_by(4).zip(columns) {
            bits |= match (rule.registers[usize::from(slot)], is_mostly_lost) {
                (Recover::AtCfa(offset), _) => in_words(i64::from(offset) - low)? + 1,
                (Recover::Same, false) | (Recover::Undefined, true) => 0,
                (Recover::Same | Recover::Undefined, _) => Self::OTHER,
                _ => return None,
            } << at;
        }
        Some(Self(bits))
    }

    #[inline(always)]
    pub fn bits(self) -> u64 {
        self.0
    }

    #[inline(always)]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// How many words of the block lie below the return address.
    #[inline(always)]
    pub fn below(self) -> usize {
        self.0 as usize & 15
    }

    /// How many words the block has.
    #[inline(always)]
    pub fn words(self) -> usize {
        self.0 as usize >> 4 & 15
    }

    /// Turns a callee's registers into its caller's, except for the pc and sp. `word` reads the block.
    #[inline(always)]
    pub fn restore(self, registers: &mut Registers, word: impl Fn(usize) -> u64) {
        let (arch, mut rest) = (registers.arch(), self.0 >> Self::REGISTERS);
        let (columns, mut restored, mut other) = (columns(arch), 0, 0_u64);
        while rest != 0 {
            let at = rest.trailing_zeros() & !3;
            let (place, slot) = (rest >> at & 15, columns[at as usize / 4]);
            rest ^= place << at;
            if place == Self::OTHER {
                other |= 1 << slot;
            } else {
                registers.overwrite(slot, word(place as usize - 1));
                restored |= 1 << slot;
            }
        }
        let link = arch.facts().lr.map_or(0, |lr| 1 << lr);
        registers.hide_all_but(match self.0 & Self::MOSTLY_LOST {
            0 => !(other | link),
            _ => other,
        });
        registers.reveal(restored);
    }
}
