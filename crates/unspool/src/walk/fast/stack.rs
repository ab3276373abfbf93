//! What packed rules read: words of a snapshot, and the frame pointer.

use core::marker::PhantomData;

use crate::rule::{Packed, read_integer};
use crate::walk::frame_pointer::ClaimedFrame;
use crate::{Frame, Memory, Registers, Snapshot};

/// Below this, and above `u64::MAX` less this, adding a packed offset could wrap.
const MARGIN: u64 = 1 << 17;

#[inline(always)]
pub(super) fn is_clear_of_wrap(address: u64) -> bool {
    address.wrapping_sub(MARGIN) < u64::MAX - 2 * MARGIN
}

/// Whether a CFA that came from a pointer has all the rule's slots at or above `sp`.
#[inline(always)]
pub(super) fn is_above(rule: Packed, cfa: u64, sp: u64) -> bool {
    is_clear_of_wrap(cfa) && rule.slot(cfa).min(rule.fp_slot(cfa)) >= sp
}

/// Whether the frame pointer of generated code, which gave this `cfa`, seems to be an outer function's.
#[inline(always)]
pub(super) fn skips_frames<const WORD: usize>(
    rule: Packed,
    sp: u64,
    cfa: u64,
    is_exact: bool,
    read: impl Fn(u64) -> Option<u64>,
) -> bool {
    let frame = ClaimedFrame {
        sp,
        fp: cfa.wrapping_sub(rule.cfa(0)),
        cfa,
        is_exact,
        word: WORD as u64,
    };
    // Without the mappings, any address may be generated code. A full step then looks again.
    frame.holds_frames(true, read, |_| true)
}

/// A snapshot of a stack whose words have `WORD` bytes.
#[derive(Clone, Copy)]
pub(super) struct Words<'a, const WORD: usize> {
    pub address: u64,
    bytes: *const u8,
    /// How many offsets a whole word can be read at.
    offsets: u64,
    /// The bits of a return address that are not its signature.
    pub address_bits: u64,
    snapshot: PhantomData<Snapshot<'a>>,
}

impl<const WORD: usize> Words<'_, WORD> {
    /// Starts loading `LINES` cache lines from `address`. Any address is harmless.
    #[inline(always)]
    pub fn prefetch<const LINES: usize>(&self, address: u64) {
        let offset = address.wrapping_sub(self.address) as usize;
        crate::support::prefetch::lines::<LINES>(self.bytes.wrapping_add(offset));
    }

    #[inline(always)]
    pub fn word(&self, address: u64) -> Option<u64> {
        self.word_at(address.wrapping_sub(self.address), 0)
    }

    /// The word at the sum of two offsets. The load need not wait for the addition.
    #[inline(always)]
    pub fn word_at(&self, base: u64, distance: u64) -> Option<u64> {
        let offset = base.wrapping_add(distance);
        if offset >= self.offsets {
            return None;
        }
        // SAFETY: `offset < offsets` means that the word ends within the snapshot, whose bytes can be read.
        Some(unsafe {
            let word = self
                .bytes
                .wrapping_add(base as usize)
                .wrapping_add(distance as usize);
            match WORD {
                8 => u64::from_le_bytes(word.cast::<[u8; 8]>().read()),
                _ => u32::from_le_bytes(word.cast::<[u8; 4]>().read()).into(),
            }
        })
    }
}

/// A snapshot, and the registers from which packed rules start.
#[derive(Clone, Copy)]
pub(super) struct Stack<'a, const WORD: usize> {
    pub words: Words<'a, WORD>,
    /// The memory to read for `unwind_memory`, whose snapshot is empty.
    pub memory: Option<&'a dyn Memory>,
    pub registers: &'a Registers,
}

impl<'a, const WORD: usize> Stack<'a, WORD> {
    #[inline(always)]
    pub fn new(
        snapshot: Snapshot<'a>,
        memory: Option<&'a dyn Memory>,
        registers: &'a Registers,
    ) -> Self {
        const { assert!(WORD == 4 || WORD == 8) };
        let (bytes, length) = snapshot.raw();
        let words = Words {
            address: snapshot.address(),
            bytes,
            address_bits: registers.address_bits(),
            offsets: length.saturating_sub(WORD - 1) as u64,
            snapshot: PhantomData,
        };
        Self {
            words,
            memory,
            registers,
        }
    }

    #[inline(always)]
    pub fn word(&self, address: u64) -> Option<u64> {
        (self.words.word(address)).or_else(|| {
            let memory = self.memory.filter(|_| is_clear_of_wrap(address))?;
            read_integer(memory, address, WORD as u8)
        })
    }

    #[inline(always)]
    pub fn return_address(&self, slot: u64) -> Option<u64> {
        Some(self.word(slot)? & self.words.address_bits)
    }

    /// The frame pointer in the last of these frames, the first of which has the registers. Most frames never need
    /// it, so it is not tracked.
    #[inline(always)]
    pub fn fp(&self, frames: &[Frame]) -> Option<u64> {
        match frames.get(1..)?.iter().rfind(|frame| frame.via.saves_fp()) {
            Some(frame) => frame.via.saved_fp(frame.sp, |slot| self.word(slot)),
            None => self.registers.slot(self.registers.arch().facts().fp),
        }
    }
}
