//! The walk of one sample, with the loading and the stitching around it.

use unspool::{Options, Registers, Snapshot, Stitcher, Trace, Unwinder};
use unspool_elf::Binaries;

use crate::state::image::Image;

pub struct Walker {
    pub options: Options,
    /// Made on first use, as its caches are large and the options may yet change.
    unwinder: Option<Unwinder>,
    pub stitcher: Option<Stitcher>,
}

impl Walker {
    pub fn new(options: Options, stitches: bool) -> Self {
        Self {
            unwinder: None,
            stitcher: stitches.then(|| Stitcher::with_options(options.clone())),
            options,
        }
    }

    #[inline]
    pub fn walk<'a>(
        &'a mut self,
        tid: i32,
        image: &'a Image,
        binaries: &Binaries,
        registers: &Registers,
        stack: &[u8],
    ) -> Trace<'a> {
        let snapshot = Snapshot::new(registers.sp(), stack);
        let unwinder = self
            .unwinder
            .get_or_insert_with(|| Unwinder::with_options(self.options.clone()));
        let trace = unwinder.unwind_loading(image.space(), registers, snapshot, |handle, part| {
            // Another session may have dropped the binary from a set that we share.
            let mapped = || {
                image
                    .binaries(0..u64::MAX)
                    .find(|binary| binary.id() == handle.id())
                    .cloned()
            };
            match binaries.by_handle(handle).or_else(mapped) {
                Some(binary) => binary.load(part),
                None => handle.fill(part, None),
            }
        });
        // Samples with no thread id could be any thread's.
        match (&mut self.stitcher, u64::try_from(tid)) {
            (Some(stitcher), Ok(thread)) => stitcher.stitch(thread, image.space(), trace),
            _ => trace,
        }
    }

    /// The thread that had this id, or its stack, is gone.
    pub fn forget(&mut self, tid: i32) {
        if let (Some(stitcher), Ok(thread)) = (&mut self.stitcher, u64::try_from(tid)) {
            stitcher.forget(thread);
        }
    }
}
