//! Feedback from each walk to the BPF program: which parts of a stack need not be copied.
//!
//! A walk reads only the two ends of a frame, and nothing beyond the root. The rest may be megabytes: a local
//! buffer, a thread's TLS, or the heap above a fiber's stack. The program leaves such a gap out for as long as the
//! frame's return address is in its place. If that was wrong, the walk finds the memory missing and says so.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use unspool::{End, Frame, Memory, Method, Trace};

use super::layout::{CHUNK, END_IS_GUESS, GAP_SETS, GAP_WAYS, Gap, MAX_STACK};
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
            // The copy ended inside a large frame. Its callee's return address stands in for its own.
            if let [.., callee, last] = frames
                && let Some(below) = extent(callee, last)
                && trace.end_address() >= below.end.saturating_add(LEAST_INNER_GAP)
            {
                self.add_gap(copy, inside(below.end..trace.end_address()), below, last);
            }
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
        let ends = (copy.areas().iter()).map(|area| area.address.wrapping_add(area.size));
        let mut skipped = ends.flat_map(|start| self.gaps_in_force(copy, start));
        let needed = address.wrapping_sub(copy.header.sp);
        if let Some(gap) =
            skipped.find(|it| (it.start.load(Relaxed)..it.end.load(Relaxed)).contains(&address))
        {
            // The rest stays, so that the same gap is not added again.
            gap.end.store(0, Relaxed);
        } else if copy.has(END_IS_GUESS) && !copy.is_throttled() && needed <= MAX_STACK {
            let guess = (4 * needed).min(MAX_STACK);
            self.shared().guess.fetch_max(guess, Relaxed);
        }
    }

    /// `frame` is the stack that the `caller`'s callee takes.
    fn add_gap(&self, copy: StackCopy<'_>, range: Range<u64>, frame: Range<u64>, caller: &Frame) {
        if self.gaps_in_force(copy, range.start).next().is_some() {
            return;
        }
        // x86 has the return address at the frame's high end, and aarch64 often at its low end.
        let offsets = (0..MARGIN.min(frame.end.saturating_sub(frame.start))).step_by(4);
        let high = offsets.clone().map(|it| frame.end.wrapping_sub(it + 4));
        let slots = high.chain(offsets.map(|it| frame.start + it));
        let mut words = slots.filter_map(|slot| Some((slot, low_half(copy, slot)?)));
        // On ARM the lowest bit marks Thumb code.
        let Some((slot, word)) =
            words.find(|(_, word)| word | 1 == caller.address() & 0xffff_ffff | 1)
        else {
            return;
        };
        let set = self.gap_set(range.start);
        let unused = set.iter().find(|gap| gap.start.load(Relaxed) == 0);
        // The time serves as a random number.
        let gap = unused.unwrap_or(&set[copy.header.start_time as usize / 1024 % GAP_WAYS]);
        gap.start.store(range.start, Relaxed);
        gap.slot.store(slot, Relaxed);
        gap.return_address.store(word, Relaxed);
        gap.end.store(range.end, Relaxed);
    }

    /// The gaps that start here, and whose return address is in its place in this copy.
    fn gaps_in_force(&self, copy: StackCopy<'_>, start: u64) -> impl Iterator<Item = &Gap> {
        self.gap_set(start).iter().filter(move |gap| {
            gap.start.load(Relaxed) == start
                && low_half(copy, gap.slot.load(Relaxed)) == Some(gap.return_address.load(Relaxed))
        })
    }

    fn gap_set(&self, start: u64) -> &[Gap; GAP_WAYS] {
        &self.shared().gaps[(start / CHUNK % GAP_SETS as u64) as usize]
    }
}

/// Of a return address, this has no pointer-authentication code, and is all that a 32-bit process has.
fn low_half(copy: StackCopy<'_>, address: u64) -> Option<u64> {
    let mut bytes = [0; 4];
    (copy.read(address, &mut bytes)).then(|| u32::from_le_bytes(bytes).into())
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
