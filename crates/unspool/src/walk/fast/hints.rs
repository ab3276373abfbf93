//! Which lines of a snapshot its walk will read.
//!
//! A snapshot is new to the processor's cache, and a walk would wait for one line after another. But a sample
//! mostly has its return addresses where the last one with the same sp had them.

use alloc::boxed::Box;

use crate::Frame;
use crate::support::{prefetch, slots};

/// How many lines are fetched from the top of a snapshot whose sp is new.
const TOP_LINES: usize = 16;

/// The innermost frames of one trace.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Hint {
    /// A few bits of the sampled sp.
    check: u16,
    count: u16,
    /// The distances from there to return addresses, in fours.
    slots: [u16; 30],
}

pub(super) struct Hints(Box<[Hint]>);

impl Hints {
    pub fn new(bytes: usize) -> Self {
        Self(slots::within(bytes, Hint::default()))
    }

    /// Starts loading lines of the snapshot that is at `bytes` and was copied from `sp`. Gives the offset from
    /// which on it knows nothing, unless the trace ended before.
    #[inline(always)]
    pub fn prefetch(&self, sp: u64, bytes: *const u8) -> Option<usize> {
        let hint = &self.0[slots::index(sp, self.0.len())];
        if hint.check != check(sp) {
            prefetch::lines::<TOP_LINES>(bytes);
            return Some(64 * TOP_LINES);
        }
        for &slot in hint.slots.iter().take(hint.count.into()) {
            prefetch::line(bytes.wrapping_add(4 * usize::from(slot)));
        }
        (usize::from(hint.count) > hint.slots.len())
            .then_some(4 * usize::from(hint.slots[hint.slots.len() - 1]))
    }

    /// Notes where a sample with this `sp` had its `callers`.
    #[inline(always)]
    pub fn note(&mut self, sp: u64, callers: &[Frame]) {
        let hint = &mut self.0[slots::index(sp, self.0.len())];
        let found = (check(sp), callers.len() as u16);
        if (hint.check, hint.count) != found {
            (hint.check, hint.count) = found;
            for (slot, frame) in hint.slots.iter_mut().zip(callers) {
                // The byte under a frame's sp is in the return address, or near it.
                *slot = (frame.sp.wrapping_add(!sp) / 4) as u16;
            }
        }
    }
}

#[inline(always)]
fn check(sp: u64) -> u16 {
    (sp >> 3) as u16 | 0x8000
}
