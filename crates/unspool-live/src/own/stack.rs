//! Reading a stack without the risk of a fault.
//!
//! Any page of a stack can be unreadable: a fiber may have been freed, or carved with its guard page from the thread's own
//! stack. A stale frame pointer or false CFI can lead there. Only the kernel can tell, and asking it (a probe) costs as much
//! as a whole cached walk. So a step reads without a probe if all of this holds:
//!
//! - It stays within the [bounds](super::bounds) of the calling thread's stack, or of the main thread's.
//! - It is [proven](super::proven): the same step has led to a valid caller before.
//! - The walk began at its own sp, and each of its steps through a pointer was proven too. After any other, it may be following
//!   dead frames, whose steps were valid once.

use std::ops::Range;

use unspool::internal::Step;

use super::bounds::top_of;
use super::system::{self, PAGE, is_all_readable, page_of};

/// The addresses at which a word lies within some range.
#[derive(Clone, Copy)]
struct Words {
    low: u64,
    count: u64,
}

impl Words {
    const NONE: Self = Self { low: 0, count: 0 };

    #[inline(always)]
    fn within(range: Range<u64>) -> Self {
        let (low, count) = (range.start, (range.end - range.start).saturating_sub(7));
        Self { low, count }
    }

    #[inline(always)]
    fn end(self) -> u64 {
        self.low + self.count + 7
    }

    #[inline(always)]
    fn holds(self, address: u64) -> bool {
        address.wrapping_sub(self.low) < self.count
    }
}

/// What one walk may read without a probe.
#[derive(Clone, Copy)]
pub(super) struct Window {
    /// The pages that it has last found readable.
    readable: Words,
    /// What a proven step may read: those, and the rest of a stack with known bounds unless the walk is suspect.
    trusted: Words,
    is_suspect: bool,
}

impl Window {
    /// For a walk from registers that may be garbage.
    pub const SUSPECT: Self = Self {
        readable: Words::NONE,
        trusted: Words::NONE,
        is_suspect: true,
    };

    /// For a walk from a live frame of this thread, which has this sp and is making a call.
    #[inline(always)]
    pub fn at(sp: u64) -> Self {
        let mut window = Self {
            readable: Words::within(page_of(sp - 1)..page_of(sp - 1) + PAGE),
            trusted: Words::NONE,
            is_suspect: false,
        };
        window.trust_from(sp - 1);
        window
    }

    /// Whether the walk has taken an unproven step, and so may be following dead frames.
    #[inline(always)]
    pub fn is_suspect(&self) -> bool {
        self.is_suspect
    }

    /// Records such a step. From here on, every new page is probed.
    #[inline(always)]
    pub fn distrust(&mut self) {
        (self.is_suspect, self.trusted) = (true, self.readable);
    }

    #[inline(always)]
    pub fn proven_word(&self, address: u64) -> Option<u64> {
        // SAFETY: the word has been probed, or lies in a live frame.
        (self.trusted.holds(address)).then(|| unsafe { system::read(address) })
    }

    #[inline(always)]
    pub fn word(&mut self, address: u64) -> Option<u64> {
        (self.readable.holds(address) || self.probe(address))
            // SAFETY: the word is readable.
            .then(|| unsafe { system::read(address) })
    }

    /// The word in a step's slot.
    #[inline(always)]
    pub fn slot(&mut self, step: Step, is_proven: bool) -> Option<u64> {
        let words = step.lowest()..step.slot.saturating_add(8);
        if is_proven && self.trusted.holds(words.start) && self.trusted.holds(step.slot) {
            self.cover(words);
        } else if !is_proven && step.is_by_pointer() {
            self.distrust();
        }
        self.word(step.slot)
    }

    /// Moves to the word at an address, if it is readable.
    #[cold]
    #[inline(never)]
    fn probe(&mut self, address: u64) -> bool {
        let word = address..address.saturating_add(8);
        let is_readable = is_all_readable(word.clone());
        if is_readable {
            self.cover(word);
            if !self.trusted.holds(address) {
                self.trust_from(address);
            }
        }
        is_readable
    }

    /// Notes that these addresses are readable. A frame may lie across two pages, so the old ones are kept if these follow.
    #[inline(always)]
    fn cover(&mut self, range: Range<u64>) {
        let (old, start) = (self.readable, page_of(range.start));
        let low = if (old.low..=old.end()).contains(&start) {
            old.low
        } else {
            start
        };
        self.readable = Words::within(low..page_of(range.end - 1) + PAGE);
    }

    /// Enters the stack that holds an address in the readable pages.
    #[inline(always)]
    fn trust_from(&mut self, address: u64) {
        let top = (!self.is_suspect).then(|| top_of(address)).flatten();
        self.trusted = Words::within(self.readable.low..self.readable.end().max(top.unwrap_or(0)));
    }
}
