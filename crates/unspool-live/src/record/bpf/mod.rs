//! Copying whole stacks with a BPF program on the sampling event. Its source is in the crate's `bpf` directory.
//!
//! perf's own snapshot ends after 65,528 bytes, or at the first page that was never touched. The program
//! has neither limit. It needs Linux 5.19, the kernel's BTF, and `CAP_BPF` with `CAP_PERFMON`.

mod copies;
mod copy;
mod gaps;
mod layout;
mod load;
#[cfg(feature = "python")]
mod python;
mod sleepers;
mod uprobes;

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapRaw;

pub use self::copies::Copies;
pub use self::copy::StackCopy;
pub use self::layout::{EXCERPT_LEAD, EXCERPT_SIZE, Excerpt};
use self::layout::{GRANULE_BITS, GRANULES, Shared};
#[cfg(feature = "python")]
pub use self::python::program_of;
use self::sleepers::RegisterReader;

/// Granules of one mapping: 256 MiB. The rest are marked when a stack reaches them.
const MAX_MARKED: usize = 4096;

/// A loaded program. It runs for the events that it is attached to, and for no others.
pub struct Copier {
    program: OwnedFd,
    pub copies: Copies,
    pub control: Arc<Control>,
    pub registers: Option<RegisterReader>,
}

impl Copier {
    pub fn program(&self) -> BorrowedFd<'_> {
        self.program.as_fd()
    }
}

/// The memory through which the recorder steers the program.
pub struct Control(MmapRaw);

impl Control {
    fn shared(&self) -> &Shared {
        // SAFETY: the mapping is aligned to a page and has the size of a `Shared`, which is all atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// The samples that were dropped because the ring was full.
    pub fn lost(&self) -> u64 {
        self.shared().lost.load(Relaxed)
    }

    /// The samples of deep stacks that were not taken, and for which [others stand](StackCopy::weight).
    pub fn left_out(&self) -> u64 {
        self.shared().left_out.load(Relaxed)
    }

    /// About how often the sampled threads have left their CPUs.
    pub fn switches(&self) -> u64 {
        self.shared().switches.load(Relaxed)
    }

    /// Whether there has been a copy of over 256 KiB since the last call. The ring holds few of those.
    pub fn take_long_copy(&self) -> bool {
        self.shared().has_long_copy.swap(0, Relaxed) != 0
    }

    /// Has the program keep excerpts of the code in this range, in every process.
    pub fn mark_generated(&self, range: Range<u64>) {
        let shared = self.shared();
        // A JIT compiler extends its mapping as it fills it, and runs the new code at once.
        let granules = range.start >> GRANULE_BITS..=range.end >> GRANULE_BITS;
        for granule in granules.take(MAX_MARKED) {
            shared.granules[granule as usize % GRANULES].store((granule + 1) as u32, Relaxed);
        }
        shared.has_generated_code.store(1, Relaxed);
    }
}
