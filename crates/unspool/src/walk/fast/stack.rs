//! What packed rules read: words of a snapshot, and the frame pointer.

use crate::rule::{Kind, Packed};
use crate::walk::frame_pointer::ClaimedFrame;
use crate::{Frame, Method, Registers, Snapshot};

/// A snapshot of a stack whose words have `WORD` bytes.
#[derive(Clone, Copy)]
pub(super) struct Words<'a, const WORD: usize> {
    address: u64,
    bytes: &'a [u8],
    /// How many offsets a whole word can be read at.
    offsets: u64,
    /// The bits of a return address that are not its signature.
    address_bits: u64,
}

impl<const WORD: usize> Words<'_, WORD> {
    /// Starts loading `LINES` cache lines from `address`. Any address is harmless.
    #[inline(always)]
    pub fn prefetch<const LINES: usize>(&self, address: u64) {
        let offset = address.wrapping_sub(self.address) as usize;
        crate::support::prefetch::lines::<LINES>(self.bytes.as_ptr().wrapping_add(offset));
    }

    #[inline(always)]
    pub fn return_address(&self, slot: u64) -> Option<u64> {
        Some(self.word(slot)? & self.address_bits)
    }

    /// The CFA under a rule that follows a saved pointer, in a frame with this `sp` and `fp`. `None` too where a full
    /// step must judge a frame pointer.
    #[inline(always)]
    pub fn cfa_by_pointer(
        &self,
        rule: Packed,
        sp: u64,
        is_exact: bool,
        fp: impl FnOnce() -> Option<u64>,
    ) -> Option<u64> {
        if rule.is(Kind::Fp) {
            let fp = fp()?;
            let (cfa, word) = (rule.cfa(fp), WORD as u64);
            let span = ClaimedFrame {
                sp,
                fp,
                cfa,
                is_exact,
                word,
            };
            // Any address may be generated code, for all that is known here.
            let is_doubtful = rule.is_by(Method::FramePointer)
                && span.holds_frames(true, |at| self.word(at), |_| true);
            (!is_doubtful).then_some(cfa)
        } else if rule.is(Kind::Indirect) {
            Some(self.word(rule.cfa(sp))?.wrapping_add(WORD as u64))
        } else {
            None
        }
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

/// A snapshot, and the registers from which packed rules start.
pub(super) struct Stack<'a, const WORD: usize> {
    pub words: Words<'a, WORD>,
    pub registers: &'a Registers,
}

impl<'a, const WORD: usize> Stack<'a, WORD> {
    #[inline(always)]
    pub fn new(snapshot: Snapshot<'a>, registers: &'a Registers) -> Self {
        const { assert!(WORD == 4 || WORD == 8) };
        let bytes = snapshot.bytes();
        let words = Words {
            address: snapshot.address(),
            bytes,
            address_bits: registers.address_bits(),
            offsets: bytes.len().saturating_sub(WORD - 1) as u64,
        };
        Self { words, registers }
    }

    /// The frame pointer in the last of these frames, the first of which has the registers. Most frames never need
    /// it, so it is not tracked.
    #[inline(always)]
    pub fn fp(&self, frames: &[Frame]) -> Option<u64> {
        match frames.get(1..)?.iter().rfind(|frame| frame.via.saves_fp()) {
            Some(frame) => frame.via.saved_fp(frame.sp, |slot| self.words.word(slot)),
            None => self.registers.slot(self.registers.arch().facts().fp),
        }
    }
}
