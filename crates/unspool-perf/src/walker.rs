//! The walk of one sample, with the loading and the stitching around it.
//!
//! Nothing here knows the state of any process, so a walk can run on any thread at any later time.

use std::fmt;

use unspool::{Options, Stitcher, Unwinder};
use unspool_elf::Binaries;
use unspool_elf::internal::with_sigbus_unblocked;

use crate::sample::Stack;
use crate::state::image::Image;
use crate::{DetachedSample, Sample};

/// Walks the [`DetachedSample`]s of one session. Make one for each thread with
/// [`Session::walker`](crate::Session::walker).
pub struct Walker {
    binaries: Binaries,
    pub(crate) options: Options,
    /// Made on first use, as its caches are large and the options may yet change.
    unwinder: Option<Unwinder>,
    stitcher: Option<Stitcher>,
}

impl Walker {
    pub(crate) fn new(binaries: Binaries, options: Options, stitches: bool) -> Self {
        Self {
            binaries,
            unwinder: None,
            stitcher: stitches.then(|| Stitcher::with_options(options.clone())),
            options,
        }
    }

    pub(crate) fn stitches(&self) -> bool {
        self.stitcher.is_some()
    }

    /// Unwinds a sample and calls `each` with it, as [`Session::feed`](crate::Session::feed) would
    /// have: once, or in a `:S` group once for each member whose counter moved.
    ///
    /// Stitching learns from earlier samples, so with it, give all the samples of a thread to one
    /// walker, in time order. Without it, any walker and any order give the same frames.
    pub fn walk(&mut self, mut sample: DetachedSample, mut each: impl FnMut(&Sample<'_>)) {
        self.complete(&mut sample.stack, &sample.image, &sample.record);
        sample.samples().for_each(|sample| each(&sample));
    }

    /// Adds the user frames to a stack that has registers to start from.
    #[inline]
    pub(crate) fn complete(&mut self, stack: &mut Stack, image: &Image, record: &[u8]) {
        with_sigbus_unblocked(|| self.unwind(stack, image, record));
    }

    #[inline]
    fn unwind(&mut self, stack: &mut Stack, image: &Image, record: &[u8]) {
        let (Some(registers), Some(snapshot)) = (&stack.registers, stack.snapshot(record)) else {
            return;
        };
        let unwinder = self
            .unwinder
            .get_or_insert_with(|| Unwinder::with_options(self.options.clone()));
        let trace = unwinder.unwind_loading(image.space(), registers, snapshot, |handle, part| {
            // The set may have dropped the binary since the sample was taken.
            let mapped = || {
                image
                    .binaries(0..u64::MAX)
                    .find(|binary| binary.id() == handle.id())
                    .cloned()
            };
            match self.binaries.by_handle(handle).or_else(mapped) {
                Some(binary) => binary.load(part),
                None => handle.fill(part, None),
            }
        });
        let trace = match (&mut self.stitcher, stack.stack_id) {
            (Some(stitcher), Some(id)) => stitcher.stitch(id, image.space(), trace),
            _ => trace,
        };
        stack.set_user_frames(trace);
    }

    /// Frees the stitcher's history of a stack that is gone. The stitcher would drop it in time anyway.
    pub(crate) fn forget(&mut self, stack_id: u64) {
        if let Some(stitcher) = &mut self.stitcher {
            stitcher.forget(stack_id);
        }
    }
}

impl fmt::Debug for Walker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Walker")
            .field("stitches", &self.stitches())
            .finish_non_exhaustive()
    }
}
