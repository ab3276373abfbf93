//! Stacks of running processes, on Linux. On other systems the crate is empty.
//!
//! # Features
//!
//! - `code-analysis` (default): reads the machine code where CFI is missing or false.

#![cfg(target_os = "linux")]
