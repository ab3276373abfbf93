//! Decisions taken from a string of bytes.

/// Gives one decision after another, and the first choice of each once the bytes run out.
pub struct Dice<'a>(&'a [u8]);

impl<'a> Dice<'a> {
    /// Decides by these bytes.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// `count` bytes that look random and depend only on `seed` (SplitMix64).
    pub fn noise(seed: u64, count: usize) -> Vec<u8> {
        let words = (1..).flat_map(|index: u64| {
            let mut word = (seed << 32)
                .wrapping_add(index)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15);
            word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            (word ^ word >> 31).to_le_bytes()
        });
        words.take(count).collect()
    }

    /// Whether the bytes have run out.
    pub fn is_spent(&self) -> bool {
        self.0.is_empty()
    }

    /// A number under `bound`, or 0 if there is none.
    pub fn below(&mut self, bound: u64) -> u64 {
        let width = (64 - bound.saturating_sub(1).leading_zeros()).div_ceil(8) as usize;
        let (taken, rest) = self.0.split_at(width.min(self.0.len()));
        self.0 = rest;
        taken
            .iter()
            .fold(0, |value, &byte| value << 8 | u64::from(byte))
            % bound.max(1)
    }

    /// An index into `length` items.
    pub fn index(&mut self, length: usize) -> usize {
        self.below(length as u64) as usize
    }

    /// True once in `count` times.
    pub fn one_in(&mut self, count: u64) -> bool {
        self.below(count) == count - 1
    }

    /// One of `items`, which must not be empty.
    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.index(items.len())]
    }
}
