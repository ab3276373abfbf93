//! Stacks of running processes, on Linux. On other systems the crate is empty.
//!
//! ```
//! # #[cfg(all(feature = "names", any(target_arch = "x86_64", target_arch = "aarch64")))]
//! println!("{}", unspool_live::Backtrace::capture());
//! ```
//!
//! | To get the stack of | Use |
//! |---|---|
//! | this thread, to keep and print | `Backtrace` |
//! | this thread, fast, as from an allocator | [`trace`], [`backtrace`] |
//! | the code that a signal interrupted | [`trace_interrupted`] |
//! | each thread of another process | [`Process`] |
//!
//! A process can trace itself on x86-64 and aarch64.
//!
//! # Features
//!
//! - `host-analysis` (default): reads the machine code where CFI is missing or false, with the decoder of the target's
//!   instruction set alone.
//! - `code-analysis`: the same with every decoder, as for a 32-bit ARM process on aarch64.
//! - `names` (default): `Backtrace` and `names_at`.
//! - `python`: Python's functions among the native frames of other processes.
//! - `record`: the module `record`, a sampling profiler that unwinds as it records.

#![cfg(target_os = "linux")]
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(all(
    any(target_arch = "x86_64", target_arch = "aarch64"),
    target_pointer_width = "64"
))]
mod own;
mod process;
#[cfg_attr(not(feature = "python"), path = "python/absent.rs")]
mod python;
#[cfg(feature = "record")]
pub mod record;
mod remote;

#[cfg(all(
    any(target_arch = "x86_64", target_arch = "aarch64"),
    target_pointer_width = "64"
))]
pub use own::*;
pub use process::{Process, Thread};
