//! Completes stacks that are deeper than their snapshot, from earlier samples of the same thread.

mod history;

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::fmt;

use crate::{AddressSpace, End, Frame, Options, Trace};
use history::History;

/// The most frames and threads remembered in all, at about 130 bytes for a frame. Past it, the
/// threads that have gone longest without a sample are forgotten.
const MAX_REMEMBERED: usize = 1 << 18;

/// What a thread weighs against [`MAX_REMEMBERED`] before it has any frame.
const THREAD_WEIGHT: usize = 8;

/// Completes stacks that are deeper than their snapshot, from earlier samples of the same thread.
///
/// The frames that it adds are an inference, and have the method
/// [`Stitched`](crate::Method::Stitched). It adds them only if they lead all the way to a root and
/// no other sample gives reason to doubt them. Unlike a walk, it allocates.
///
/// ```
/// # use unspool::{AddressSpace, Arch, Registers, Snapshot, Stitcher, Unwinder};
/// # let (space, thread_id) = (AddressSpace::new(), 1);
/// # let (registers, snapshot) = (Registers::new(Arch::X86_64, 1, 8), Snapshot::new(8, &[]));
/// let (mut unwinder, mut stitcher) = (Unwinder::new(), Stitcher::new());
/// // For every sample, in time order:
/// let trace = unwinder.unwind(&space, &registers, snapshot);
/// let trace = stitcher.stitch(thread_id, &space, trace);
/// ```
pub struct Stitcher {
    /// Each thread's history, and the number of the sample that last added to it.
    threads: BTreeMap<u64, (History, u64)>,
    samples: u64,
    remembered: usize,
    max_depth: usize,
    frames: Vec<Frame>,
}

impl Stitcher {
    /// A stitcher that knows no thread yet.
    pub fn new() -> Self {
        Self::with_options(Options::new())
    }

    /// A stitcher that keeps to the same depth limit as an unwinder with these options.
    pub fn with_options(options: Options) -> Self {
        Self {
            threads: BTreeMap::new(),
            samples: 0,
            remembered: 0,
            max_depth: options.max_depth,
            frames: Vec::new(),
        }
    }

    /// Learns from a trace, and completes it if its snapshot was too small and the rest is known.
    /// Otherwise returns it as it is. Give it every sample of a thread, in time order.
    pub fn stitch<'a>(
        &'a mut self,
        thread: u64,
        space: &AddressSpace,
        trace: Trace<'a>,
    ) -> Trace<'a> {
        if self.remembered > MAX_REMEMBERED {
            self.forget_idle_threads();
        }
        self.samples += 1;
        let (history, last_used) = self.threads.entry(thread).or_insert_with(|| {
            self.remembered += THREAD_WEIGHT;
            Default::default()
        });
        *last_used = self.samples;
        self.remembered -= history.len();
        let outermost = history.learn(space, trace);
        self.remembered += history.len();

        let Some(outermost) = outermost.filter(|_| trace.end == End::SnapshotExhausted) else {
            return trace;
        };
        self.frames.clear();
        self.frames.extend_from_slice(trace.frames);
        if !history.complete(space, outermost, &mut self.frames) {
            return trace;
        }
        let end = if self.frames.len() > self.max_depth {
            End::DepthLimit
        } else {
            End::Root
        };
        self.frames.truncate(self.max_depth);
        let end_address = self.frames.last().map_or(0, Frame::address);
        Trace {
            frames: &self.frames,
            end,
            end_address,
            wanted: None,
        }
    }

    /// Forgets a thread. Call it when the thread exits or its process calls `exec`.
    pub fn forget(&mut self, thread: u64) {
        if let Some((history, _)) = self.threads.remove(&thread) {
            self.remembered -= history.len() + THREAD_WEIGHT;
        }
    }

    /// A thread goes whole: with part of its history gone, samples that disagree would seem to agree.
    fn forget_idle_threads(&mut self) {
        let mut threads: Vec<(u64, u64)> = self
            .threads
            .iter()
            .map(|(&thread, &(_, used))| (used, thread))
            .collect();
        threads.sort_unstable();
        for (_, thread) in threads {
            if self.remembered > MAX_REMEMBERED / 2 {
                self.forget(thread);
            }
        }
    }
}

impl Default for Stitcher {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Stitcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stitcher")
            .field("threads", &self.threads.len())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
