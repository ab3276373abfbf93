//! How large a snapshot the stacks need.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;
use unspool::{End, Method};

use crate::Sample;

/// Sizes are rounded up to this.
const STEP: u64 = 1024;
/// A root further than this above a cut stack belongs to another stack. It is the usual `ulimit -s`.
const MAX_STACK: u64 = 8 << 20;
/// Threads, and cut stacks that wait for their thread to show its root. Past it they count as lower bounds.
const MAX_WAITING: usize = 1 << 18;

/// The size of snapshot that completes some share of the stacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SnapshotSize {
    bytes: u64,
    is_lower_bound: bool,
}

impl SnapshotSize {
    /// The size, a multiple of 1 KiB. It may be more than perf can record, which is 65,528.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether more may be needed, as too many stacks were cut in threads that never showed a root.
    pub fn is_lower_bound(&self) -> bool {
        self.is_lower_bound
    }
}

/// A complete stack shows what it needed. So does a cut one, once another sample of its thread has
/// reached the root: the root's stack pointer does not move.
#[derive(Clone, Debug, Default)]
pub(super) struct Sizes {
    /// By size, the stacks that need just that, and those that need at least that.
    counts: BTreeMap<u64, [u64; 2]>,
    /// By thread and its name, which an exec changes.
    threads: HashMap<(i32, Box<[u8]>), Thread>,
    waiting: usize,
    /// The cut stacks that no size would complete.
    pub blocked: u64,
}

#[derive(Clone, Debug, Default)]
struct Thread {
    root: Option<u64>,
    /// The page at which the kernel's copy last stopped, until a copy gets past it.
    hole: Option<u64>,
    /// By the stack pointer and the address that could not be read.
    cut: HashMap<(u64, u64), u64>,
}

impl Sizes {
    pub fn add(&mut self, sample: &Sample<'_>) {
        let Some(snapshot) = sample.snapshot() else {
            return;
        };
        let (sp, length) = (snapshot.address(), snapshot.bytes().len() as u64);
        let end = sp.saturating_add(length);
        let key = || (sample.tid(), sample.comm().into());
        let last = sample
            .frames()
            .last()
            .filter(|frame| frame.method() != Method::Stitched);
        match (sample.end(), last.and_then(|frame| frame.stack_pointer())) {
            (End::Root, Some(root)) => self.add_complete(key(), sp, root.min(end)),
            (End::SnapshotExhausted, _) if sample.stack.fields.is_copy_short() => {
                self.add_hole(key(), end)
            }
            (End::SnapshotExhausted, _) => self.add_cut(key(), sp..end, sample.end_address()),
            _ => {}
        }
        if self.waiting + self.threads.len() > MAX_WAITING {
            self.settle();
        }
    }

    fn add_complete(&mut self, thread: (i32, Box<[u8]>), sp: u64, root: u64) {
        count(&mut self.counts, root.saturating_sub(sp), true, 1);
        let thread = self.threads.entry(thread).or_default();
        thread.root = Some(root);
        thread.hole.take_if(|hole| (sp..root).contains(hole));
        self.waiting -= thread.cut.len();
        for ((sp, unread), stacks) in std::mem::take(&mut thread.cut) {
            count_cut(&mut self.counts, sp, unread, Some(root), stacks);
        }
    }

    /// The kernel copies with page faults off, so it stops at a page that was never touched, as in
    /// a large local array, however much is asked for. Stacks that were cut before they reached this
    /// page would have stopped there too.
    fn add_hole(&mut self, thread: (i32, Box<[u8]>), hole: u64) {
        let thread = self.threads.entry(thread).or_default();
        self.blocked += 1;
        if thread.hole.replace(hole) != Some(hole) {
            let before = thread.cut.len();
            let below = thread.cut.extract_if(|&(sp, _), _| is_above(hole, sp));
            self.blocked += below.map(|(_, stacks)| stacks).sum::<u64>();
            self.waiting -= before - thread.cut.len();
        }
    }

    fn add_cut(&mut self, thread: (i32, Box<[u8]>), copied: Range<u64>, unread: u64) {
        let (thread, sp) = (self.threads.entry(thread).or_default(), copied.start);
        thread.hole.take_if(|hole| copied.contains(hole));
        if thread.hole.is_some_and(|hole| is_above(hole, sp)) {
            self.blocked += 1;
            return;
        }
        if thread.root.is_some_and(|root| is_above(root, unread)) {
            return count_cut(&mut self.counts, sp, unread, thread.root, 1);
        }
        let stacks = thread.cut.entry((sp, unread)).or_default();
        self.waiting += usize::from(*stacks == 0);
        *stacks += 1;
    }

    fn settle(&mut self) {
        for ((sp, unread), stacks) in self.threads.drain().flat_map(|(_, thread)| thread.cut) {
            count_cut(&mut self.counts, sp, unread, None, stacks);
        }
        self.waiting = 0;
    }

    pub fn for_share(&self, share: f64) -> Option<SnapshotSize> {
        let mut all = self.clone();
        all.settle();
        let total: u64 = all.counts.values().flatten().sum();
        let wanted = (total as f64 * share).ceil() as u64;
        let (mut certain, mut possible) = (0, 0);
        let mut lower_bound = None;
        for (&bytes, &[exact, at_least]) in &all.counts {
            (certain, possible) = (certain + exact, possible + exact + at_least);
            if certain >= wanted {
                return Some(SnapshotSize {
                    bytes,
                    is_lower_bound: false,
                });
            }
            lower_bound = lower_bound.or((possible >= wanted).then_some(SnapshotSize {
                bytes,
                is_lower_bound: true,
            }));
        }
        lower_bound
    }
}

fn is_above(root: u64, unread: u64) -> bool {
    root > unread && root - unread < MAX_STACK
}

fn count_cut(
    counts: &mut BTreeMap<u64, [u64; 2]>,
    sp: u64,
    unread: u64,
    root: Option<u64>,
    stacks: u64,
) {
    match root.filter(|&root| is_above(root, unread)) {
        Some(root) => count(counts, root.saturating_sub(sp), true, stacks),
        None => count(
            counts,
            unread.saturating_sub(sp).saturating_add(1),
            false,
            stacks,
        ),
    }
}

fn count(counts: &mut BTreeMap<u64, [u64; 2]>, bytes: u64, is_exact: bool, stacks: u64) {
    counts
        .entry(bytes.clamp(1, 2 * MAX_STACK).next_multiple_of(STEP))
        .or_default()[usize::from(!is_exact)] += stacks;
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROOT: u64 = 0x7000_0000;

    fn thread(tid: i32) -> (i32, Box<[u8]>) {
        (tid, Box::default())
    }

    fn answer(sizes: &Sizes, share: f64) -> Option<(u64, bool)> {
        sizes
            .for_share(share)
            .map(|size| (size.bytes(), size.is_lower_bound()))
    }

    #[test]
    fn a_later_root_of_the_same_thread_gives_a_cut_stack_its_size() {
        let mut sizes = Sizes::default();
        assert_eq!(answer(&sizes, 0.95), None);
        sizes.add_cut(thread(1), ROOT - 20_000..ROOT - 12_000, ROOT - 11_000);
        sizes.add_complete(thread(2), ROOT - 100, ROOT);
        assert_eq!(answer(&sizes, 0.5), Some((1024, false)));
        assert_eq!(answer(&sizes, 0.95), Some((9216, true)));
        sizes.add_complete(thread(1), ROOT - 100, ROOT);
        assert_eq!(answer(&sizes, 0.95), Some((20_480, false)));
    }

    #[test]
    fn no_size_is_asked_for_a_stack_that_lies_below_an_untouched_page() {
        let mut sizes = Sizes::default();
        let cut = |sizes: &mut Sizes, tid| {
            sizes.add_cut(thread(tid), ROOT - 40_000..ROOT - 32_000, ROOT - 30_000)
        };
        cut(&mut sizes, 1);
        sizes.add_hole(thread(1), ROOT - 20_480);
        sizes.add_complete(thread(1), ROOT - 100, ROOT);
        cut(&mut sizes, 1);
        assert_eq!(
            (sizes.blocked, answer(&sizes, 0.99)),
            (3, Some((1024, false)))
        );

        // A complete stack has crossed the page, so it has been touched since.
        sizes.add_complete(thread(1), ROOT - 25_000, ROOT);
        cut(&mut sizes, 1);
        assert_eq!(
            (sizes.blocked, answer(&sizes, 0.99)),
            (3, Some((40_960, false)))
        );
    }

    #[test]
    fn the_root_of_another_stack_gives_only_a_lower_bound() {
        let mut sizes = Sizes::default();
        sizes.add_complete(thread(1), ROOT - 100, ROOT);
        sizes.add_cut(thread(1), 0x1000..0x2000, 0x3000);
        assert_eq!(answer(&sizes, 0.99), Some((9216, true)));
    }
}
