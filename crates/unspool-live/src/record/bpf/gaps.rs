//! Teaching the program, from each walk, which parts of a stack are worth copying.
//!
//! A walk reads only the two ends of a frame, and nothing beyond the root. The rest may be megabytes: a local
//! buffer, a thread's TLS, or the heap above a fiber's stack. The program leaves such a gap out for as long as the
//! frame's return address is in its place. If that was wrong, the walk finds the memory missing and says so.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use unspool::{End, Frame, Memory, Method, Trace};

use super::layout::{CHUNK, END_IS_GUESS, GAPS, Gap, MAX_STACK};
use super::{Control, StackCopy};

/// What is copied at first of a stack whose end is not known, such as a fiber's in the heap.
pub const FIRST_GUESS: u64 = 64 << 10;
/// Saved registers and the return address lie this near to one end of a frame or the other.
const MARGIN: u64 = 1024;
/// A stack with a gap inside needs the plain walk, which costs the recorder more than a small gap saves the program.
const LEAST_INNER_GAP: u64 = 64 << 10;
const LEAST_OUTER_GAP: u64 = 8 << 10;

impl Control {
    /// Has later copies leave out what this walk passed over, and include what it lacked.
    pub fn learn(&self, copy: StackCopy<'_>, trace: Trace<'_>) {
        let frames = trace.frames();
        if trace.end() == End::SnapshotExhausted {
            self.copy_more(copy, trace.end_address());
        }
        for pair in frames.windows(2) {
            if let Some(frame) = extent(&pair[0], &pair[1])
                && (LEAST_INNER_GAP..=MAX_STACK).contains(&frame.end.saturating_sub(frame.start))
            {
                self.add_gap(copy, inside(frame.clone()), frame, &pair[1]);
            }
        }
        // A fiber's outermost frame switches back to the scheduler's stack.
        if let ([.., callee, root], End::Root | End::StackSwitch) = (frames, trace.end())
            && let Some(frame) = extent(callee, root)
        {
            let beyond = inside(frame.end..frame.end.saturating_add(MAX_STACK + CHUNK));
            let mut areas = copy.areas().iter();
            if areas.any(|it| {
                beyond.start.wrapping_sub(it.address) < it.size.saturating_sub(LEAST_OUTER_GAP)
            }) {
                self.add_gap(copy, beyond, frame, root);
            }
        }
    }

    /// A walk could not read this address.
    fn copy_more(&self, copy: StackCopy<'_>, address: u64) {
        let mut ends = (copy.areas().iter()).map(|area| area.address.wrapping_add(area.size));
        let has_skipped = |&start: &u64| {
            let gap = self.gap(start);
            gap.start.load(Relaxed) == start && (start..gap.end.load(Relaxed)).contains(&address)
        };
        let needed = address.wrapping_sub(copy.header.sp);
        if let Some(start) = ends.find(has_skipped) {
            // The rest stays, so that the same gap is not added again.
            self.gap(start).end.store(0, Relaxed);
        } else if copy.has(END_IS_GUESS) && !copy.is_throttled() && needed <= MAX_STACK {
            self.shared()
                .guess
                .fetch_max((4 * needed).min(MAX_STACK), Relaxed);
        }
    }

    /// `frame` is the stack that the `caller`'s callee takes.
    fn add_gap(&self, copy: StackCopy<'_>, range: Range<u64>, frame: Range<u64>, caller: &Frame) {
        // The low half has no pointer-authentication code, and is all that a 32-bit process has. On ARM the
        // lowest bit marks Thumb code.
        let return_address_at = |slot: u64| {
            let mut bytes = [0; 4];
            let word = copy
                .read(slot, &mut bytes)
                .then(|| u32::from_le_bytes(bytes))?;
            (word | 1 == caller.address() as u32 | 1).then_some((slot, u64::from(word)))
        };
        let gap = self.gap(range.start);
        let known = (gap.slot.load(Relaxed), gap.return_address.load(Relaxed));
        if gap.start.load(Relaxed) == range.start && return_address_at(known.0) == Some(known) {
            return;
        }
        // x86 has the return address at the frame's high end, and aarch64 often at its low end.
        let offsets = (0..MARGIN.min(frame.end.saturating_sub(frame.start))).step_by(4);
        let high = offsets
            .clone()
            .map(|offset| frame.end.wrapping_sub(offset + 4));
        let low = offsets.map(|offset| frame.start + offset);
        if let Some((slot, return_address)) = high.chain(low).find_map(return_address_at) {
            gap.start.store(range.start, Relaxed);
            gap.slot.store(slot, Relaxed);
            gap.return_address.store(return_address, Relaxed);
            gap.end.store(range.end, Relaxed);
        }
    }

    fn gap(&self, start: u64) -> &Gap {
        &self.shared().gaps[(start / CHUNK % GAPS as u64) as usize]
    }
}

/// The stack between a frame's sp and its caller's. A signal frame is read all over, and may lead to another stack.
fn extent(frame: &Frame, caller: &Frame) -> Option<Range<u64>> {
    let range = frame.stack_pointer()?..caller.stack_pointer()?;
    (caller.method() != Method::Signal).then_some(range)
}

/// The whole chunks that lie within the margins.
fn inside(range: Range<u64>) -> Range<u64> {
    let start = range.start.saturating_add(MARGIN + CHUNK - 1);
    start & !(CHUNK - 1)..range.end.saturating_sub(MARGIN) & !(CHUNK - 1)
}
