//! Linux perf records in, unwound stacks out.
//!
//! There are two layers. A profiler that reads its own ring buffers hands each raw record to a
//! [`Session`], which follows processes and their mappings and gives back a [`Sample`] with its
//! frames. A [`Recording`] does that for a `perf.data` file, directory or pipe.
//!
//! ```
//! # #[cfg(feature = "file")]
//! # fn print_stacks(path: &str) -> Result<(), unspool_perf::Error> {
//! use unspool_elf::{Binaries, Search};
//! use unspool_perf::{Recording, Session};
//!
//! let session = Session::new(Binaries::new(Search::new()));
//! let mut recording = Recording::open(path, session)?;
//! while let Some(sample) = recording.next_sample()? {
//!     for (frame, location) in sample.locations() {
//!         let dso = String::from_utf8_lossy(location.dso());
//!         println!("{:#x} {dso}+{:#x}", frame.lookup_address(), location.offset());
//!     }
//!     println!("({})", sample.end());
//! }
//! for warning in recording.warnings() {
//!     eprintln!("{path}: {warning}");
//! }
//! # Ok(())
//! # }
//! # #[cfg(feature = "file")]
//! # print_stacks("../../demo/perf.data").unwrap();
//! ```
//!
//! The example `live` is a whole profiler on the first layer.
//!
//! # Features
//!
//! - `file` (default): [`Recording`], which reads and writes `perf.data`.
//! - `zstd` (default): recordings made with `perf record -z`.
//! - `code-analysis` (default): the default features of [`unspool`].

#[cfg(feature = "code-analysis")]
mod audit;
mod error;
mod event;
mod event_name;
#[cfg(feature = "file")]
mod file;
mod location;
mod machine;
mod sample;
mod session;
mod state;
mod warning;
mod wire;

#[cfg(feature = "code-analysis")]
pub use audit::{Audit, Calls, CodePlace, Mismatch, SnapshotSize};
pub use error::Error;
pub use event::Event;
#[cfg(feature = "file")]
pub use file::Recording;
pub use location::{Location, Region};
pub use sample::Sample;
pub use session::Session;
pub use state::kernel::Kernel;
pub use warning::{Stats, Warning};
