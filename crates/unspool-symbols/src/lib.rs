//! Names, inlined calls and source lines for [`unspool`]'s frames.
//!
//! A [`Symbolizer`] names any address: in a binary, the kernel or generated code. Give it a frame's
//! [`lookup_address`](unspool::Frame::lookup_address), which lies inside the call.
//!
//! ```
//! # #[cfg(target_os = "linux")] {
//! use unspool_elf::{Binaries, Search};
//! use unspool_symbols::Symbolizer;
//!
//! let binaries = Binaries::new(Search::new());
//! let space = binaries.address_space_of(std::process::id()).unwrap();
//!
//! let address = std::process::id as *const () as u64;
//! let names = Symbolizer::new().in_space(&binaries, &space, None, address);
//! assert_eq!(names.function().name(), Some("std::process::id"));
//! # }
//! assert_eq!(unspool_symbols::demangle(b"_ZN2v88internal4Heap7CollectEi"), "v8::internal::Heap::Collect");
//! ```
//!
//! # Features
//!
//! - `source` (default): inlined calls and lines, from DWARF.
//! - `perf`: names for the samples of `unspool-perf`.
//! - `debugdata` (default): the compressed symbols of `.gnu_debugdata`.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod demangle;
mod jit;
mod kallsyms;
mod names;
#[cfg(feature = "source")]
mod source;
mod symbolizer;
mod text;

pub use demangle::demangle;
pub use names::{Function, Names};
pub use symbolizer::{Detail, Symbolizer};
