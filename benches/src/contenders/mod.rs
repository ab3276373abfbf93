//! The unwinders under comparison, behind one interface.

#[cfg(feature = "c-peers")]
mod c;
#[cfg(feature = "c-api")]
mod c_api;
mod floor;
mod framehop;
mod ours;

use std::hint::black_box;

use anyhow::{Result, bail};
use unspool::Snapshot;

use crate::workload::{Sample, Workload};
pub use ours::Ours;

/// Every contender in this build.
pub const NAMES: &[&str] = &[
    "unspool",
    "later",
    #[cfg(feature = "c-api")]
    "c-api",
    "framehop",
    #[cfg(feature = "c-peers")]
    "libunwind",
    #[cfg(feature = "c-peers")]
    "libdw",
    "floor",
];

/// The most frames that a peer may give.
const MAX_DEPTH: usize = 1024;

const PREFETCHED_LINES: usize = 24;

/// An unwinder with the binaries of one workload. It keeps its caches from one sample to the next.
pub trait Contender {
    /// Drops all that it has learnt, opens its files again and makes empty caches. This is not timed.
    fn forget(&mut self);

    /// Drops all that it has learnt, and has its modules loaded if it can.
    fn renew(&mut self) {
        self.forget();
    }

    /// Does again the decompressing and indexing that its set-up needed. A cold pass counts this, as it does ours.
    fn index(&mut self) {}

    /// Unwinds one sample, stores every address, and returns their number.
    fn unwind(&mut self, sample: &Sample) -> usize;

    /// The addresses of one sample's frames.
    fn addresses(&mut self, sample: &Sample) -> Vec<u64>;

    /// Unwinds the samples in order, and returns the number of frames.
    fn pass(&mut self, samples: &[Sample]) -> usize {
        samples
            .iter()
            .map(|sample| black_box(self.unwind(sample)))
            .sum()
    }

    /// Starts loading a snapshot that is about to be unwound. An unwinder with no way of its own has the top fetched.
    #[inline]
    fn prefetch(&mut self, snapshot: Snapshot) {
        unspool::internal::prefetch::lines::<PREFETCHED_LINES>(snapshot.bytes().as_ptr());
    }

    /// Unwinds samples as a profiler with a queue of them does: while one is
    /// unwound, the next is fetched from memory.
    fn stream(&mut self, workload: &Workload, samples: &[Sample]) -> usize {
        let mut following = samples.iter().skip(1);
        let unwind = |sample| {
            if let Some(next) = following.next() {
                self.prefetch(workload.snapshot(next));
            }
            black_box(self.unwind(sample))
        };
        samples.iter().map(unwind).sum()
    }
}

/// The contender with one of the [`NAMES`], ready to unwind.
pub fn by_name<'a>(name: &str, workload: &'a Workload) -> Result<Box<dyn Contender + 'a>> {
    let mut contender: Box<dyn Contender> = match name {
        "unspool" => Box::new(Ours::new(workload, unspool::Options::new())),
        "later" => {
            let mut later = Box::new(Ours::new(workload, unspool::Options::new()));
            later.keeps_handles = true;
            later
        }
        "plain" => Box::new(Ours::new(
            workload,
            unspool::Options::new().shortcuts(false),
        )),
        "memory" | "cursor" => Box::new(ours::OverMemory {
            ours: Ours::new(workload, unspool::Options::new()),
            addresses: Vec::new(),
            is_stepped: name == "cursor",
        }),
        #[cfg(feature = "c-api")]
        "c-api" | "c-step" => Box::new(c_api::CApi::new(workload, name == "c-step")),
        "framehop" => framehop::new(workload),
        #[cfg(feature = "c-peers")]
        "libunwind" => Box::new(c::Peer::new(workload, c::LIBUNWIND)?),
        #[cfg(feature = "c-peers")]
        "libdw" => Box::new(c::Peer::new(workload, c::LIBDW)?),
        "floor" => Box::new(floor::Floor::new(workload)),
        _ => bail!(
            "no column is called {name}: this build has {NAMES:?}, and `--features c-peers,c-api` adds the rest"
        ),
    };
    contender.forget();
    Ok(contender)
}
