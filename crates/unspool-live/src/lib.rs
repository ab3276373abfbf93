//! Stacks of running processes, on Linux. On other systems the crate is empty.
//!
//! # Features
//!
//! - `code-analysis` (default): reads the machine code where CFI is missing or false.
//! - `record`: the module `record`, a sampling profiler that unwinds as it records.

#![cfg(target_os = "linux")]

#[cfg(feature = "record")]
pub mod record;
