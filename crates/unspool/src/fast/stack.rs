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
        let bytes = snapshot.bytes();
        Self {
            address: snapshot.address(),
            bytes,
            offsets: bytes.len().saturating_sub(WORD - 1) as u64,
        }
    }

    #[inline(always)]
    pub fn word(&self, address: u64) -> Option<u64> {
        let offset = address.wrapping_sub(self.address);
        if offset >= self.offsets {
            return None;
        }
        let mut word = [0; 8];
        // SAFETY: `offset < offsets` means `offset + WORD <= bytes.len()`.
        word[..WORD].copy_from_slice(unsafe {
            self.bytes
                .get_unchecked(offset as usize..offset as usize + WORD)
        });
        Some(u64::from_le_bytes(word))
    }
}
