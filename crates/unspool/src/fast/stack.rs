//! Words from a snapshot, by address.

use crate::Snapshot;

/// A snapshot of a stack whose words have `WORD` bytes.
#[derive(Clone, Copy)]
pub(super) struct Stack<'a, const WORD: usize> {
    address: u64,
    bytes: &'a [u8],
    /// How many offsets a whole word can be read at.
    offsets: u64,
}

impl<'a, const WORD: usize> Stack<'a, WORD> {
    #[inline]
    pub fn new(snapshot: Snapshot<'a>) -> Self {
        const { assert!(WORD == 4 || WORD == 8) };
        let bytes = snapshot.bytes();
        Self {
            address: snapshot.address(),
            bytes,
            offsets: bytes.len().saturating_sub(WORD - 1) as u64,
        }
    }

    /// Starts loading the innermost frames.
    #[inline(always)]
    pub fn prefetch_top(&self) {
        crate::prefetch::lines::<12>(self.bytes);
    }

    /// Starts loading a word that may soon be read. Any address is harmless.
    #[inline(always)]
    pub fn prefetch(&self, address: u64) {
        crate::prefetch::line(
            self.bytes
                .as_ptr()
                .wrapping_add(address.wrapping_sub(self.address) as usize),
        );
    }

    #[inline(always)]
    pub fn word(&self, address: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.address);
        if offset >= self.offsets {
            return None;
        }
        // SAFETY: `offset < offsets` means `offset + WORD <= bytes.len()`.
        Some(unsafe {
            let word = self.bytes.as_ptr().add(offset as usize);
            match WORD {
                8 => u64::from_le_bytes(word.cast::<[u8; 8]>().read()),
                _ => u32::from_le_bytes(word.cast::<[u8; 4]>().read()).into(),
            }
        })
    }
}
