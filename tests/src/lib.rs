//! Ground truth for the unwinder.
//!
//! A [`Program`] is built and single-stepped. The stepper keeps the true call stack from the calls, returns and
//! signals that it sees, and writes a [`Run`]. The judge then gives the unwinder only what perf would give it,
//! registers and the stack from sp up, and compares the answer with the truth.

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub mod formats;
pub mod judge;
#[cfg(target_os = "linux")]
pub mod peers;
pub mod program;
#[cfg(target_os = "linux")]
pub mod qemu;
pub mod run;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub mod stepper;
pub mod table;

pub use judge::{Replay, Score, Verdict, judge};
pub use program::Program;
pub use run::{Backing, Event, Run, Sample};
pub use table::{TableScore, judge_tables};
