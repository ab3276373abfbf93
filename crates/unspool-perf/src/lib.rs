//! Linux perf records in, unwound stacks out.
//!
//! There are two layers. A profiler that reads its own ring buffers hands each raw record to a
//! [`Session`], which follows processes and their mappings and gives back a [`Sample`] with its
//! frames. A [`Recording`] does that for a `perf.data` file, directory or pipe.
//!
//! ```
//! # #[cfg(feature = "file")] {
//! # std::env::set_current_dir("../../demo").unwrap();
//! use unspool_elf::{Binaries, Search};
//! use unspool_perf::{Recording, Session};
//!
//! let session = Session::new(Binaries::new(Search::new()));
//! let mut recording = Recording::open("perf.data", session)?;
//! while let Some(sample) = recording.next_sample()? {
//!     for (frame, location) in sample.locations() {
//!         let dso = String::from_utf8_lossy(location.dso());
//!         println!("{:#x} {dso}+{:#x}", frame.lookup_address(), location.dso_offset());
//!     }
//!     println!("({})", sample.end());
//! }
//! for problem in recording.session().binaries().problems() {
//!     eprintln!("{problem}");
//! }
//! for warning in recording.warnings() {
//!     eprintln!("{warning}");
//! }
//! # assert!(recording.session().stats().samples() > 0);
//! # }
//! # Ok::<(), unspool_perf::Error>(())
//! ```
//!
//! The example `live` is a whole profiler on the first layer.
//!
//! Following the processes needs the records in order, and a walk does not. To walk on other
//! threads, take [`DetachedSample`]s from either layer and give each thread a [`Walker`].
//!
//! # Features
//!
//! - `file` (default): [`Recording`], which reads and writes `perf.data`.
//! - `zstd` (default): recordings made with `perf record -z`.
//! - `code-analysis` (default): unwinding by the machine code where there is no CFI, and `Audit`.
//! - `packed`: the module `packed`, for files that are compressed as a whole and for `perf archive`.

#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(feature = "code-analysis")]
mod audit;
mod error;
mod event;
mod event_name;
#[cfg(feature = "file")]
mod file;
mod jit;
mod location;
mod machine;
#[cfg(feature = "packed")]
pub mod packed;
mod sample;
mod session;
mod state;
mod walker;
mod warning;
mod wire;

#[cfg(feature = "code-analysis")]
pub use audit::{Audit, ChainFrame, CodePlace, Mismatch, SampleChecker, SnapshotSize};
pub use error::Error;
pub use event::Event;
#[cfg(feature = "file")]
pub use file::Recording;
pub use location::{Location, Region};
pub use sample::{DetachedSample, Sample};
pub use session::Session;
pub use state::kernel::Kernel;
pub use walker::Walker;
pub use warning::{Stats, Warning};

/// Plumbing for the recorder in `unspool-live`, which asks for this exact version. It is no part of the API.
#[doc(hidden)]
pub mod internal {
    pub use crate::event_name::generic_event;
    #[cfg(feature = "file")]
    pub use crate::file::Writer;
    pub use crate::jit::is_dump as is_jitdump;
}
