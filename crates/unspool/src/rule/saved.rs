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
//! not changed, `LOST` if it is undefined, or else one more than the index of its word.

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
    pub const MAX_WORDS: usize = 14;
    const LOST: u64 = 15;
    /// Every register that is not in the block is undefined, as when only a frame pointer is known.
    const OTHERS_LOST: u64 = 1 << 8;
    const REGISTERS: u32 = 12;

    pub fn new(arch: Arch, rule: &Rule) -> Self {
        Self::fitted(arch, rule).unwrap_or(Self::FULL)
    }

    fn fitted(arch: Arch, rule: &Rule) -> Option<Self> {
        let (facts, columns) = (arch.facts(), columns(arch));
        let (mut changed, mut lost) = (0_u64, 0_u64);
        let return_address = match rule.return_address {
            Recover::AtCfa(offset) => Some(i64::from(offset)),
            _ => None,
        };
        let (mut low, mut high) = return_address.map_or((i64::MAX, i64::MIN), |at| (at, at));
        for (slot, &recover) in rule.registers.iter().enumerate() {
            match recover {
                Recover::Same => continue,
                Recover::Undefined => lost |= 1 << slot,
                Recover::AtCfa(at) => (low, high) = (low.min(at.into()), high.max(at.into())),
                _ => return None,
            }
            changed |= 1 << slot;
        }
        let shift = facts.word.ilog2();
        let in_words = |bytes: i64| {
            let is_whole = bytes.trailing_zeros() >= shift;
            (u64::try_from(bytes >> shift).ok())
                .filter(|&it| is_whole && it < Self::MAX_WORDS as u64)
        };
        let mut bits = match low <= high {
            true => in_words(return_address.unwrap_or(0) - low)? | (in_words(high - low)? + 1) << 4,
            false => 0,
        };
        // A call always destroys the link register, so that needs no bits.
        let link = facts.lr.map_or(0, |lr| 1 << lr);
        let mut described = link;
        if changed.count_ones() as usize == rule.registers.len() - 1 {
            (bits, described) = (bits | Self::OTHERS_LOST, lost);
        }
        for (at, &slot) in (Self::REGISTERS..).step_by(4).zip(columns) {
            bits |= match rule.registers[usize::from(slot)] {
                Recover::AtCfa(offset) => in_words(i64::from(offset) - low)? + 1,
                Recover::Undefined if bits & Self::OTHERS_LOST == 0 => Self::LOST,
                _ => 0,
            } << at;
            described |= 1 << slot;
        }
        (changed & !described == 0 && lost & link == link && changed >> facts.sp & 1 == 0)
            .then_some(Self(bits))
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
        if self.0 & Self::OTHERS_LOST != 0 {
            registers.hide_all_but(0);
        }
        if let Some(lr) = arch.facts().lr {
            registers.set_slot(lr, None);
        }
        while rest != 0 {
            let column = rest.trailing_zeros() / 4;
            let place = rest >> (4 * column) & 15;
            let value = (place != Self::LOST).then(|| word(place as usize - 1));
            registers.set_slot(columns(arch)[column as usize], value);
            rest ^= place << (4 * column);
        }
    }
}
