//! Mach-O files, the programs and libraries of macOS and iOS, as [`unspool`] modules.
//!
//! x86-64 and arm64 code is unwound by `__unwind_info` and `__eh_frame`. These describe a function
//! only as it is at its calls, so the sampled frame is found from the machine code.
//!
//! ```no_run
//! use unspool::{AddressSpace, Arch};
//! use unspool_macho::MachOFile;
//!
//! let slices = MachOFile::open_all("/usr/lib/dyld")?;
//! let file = slices.iter().find(|file| file.arch() == Arch::Aarch64).unwrap();
//! let handle = file.handle(); // One serves every process.
//!
//! let (mut space, load_address) = (AddressSpace::new(), 0x1_8d3e_4000);
//! for (range, file_offset) in file.code_ranges(load_address) {
//!     space.map(range, file_offset, handle.clone());
//! }
//!
//! // After a walk, for a frame's `lookup_address`:
//! let address = 0x1_8d3e_a0df;
//! if let Some(symbol) = file.symbol_at(address - load_address + file.image_base()) {
//!     println!("{}", symbol.name().escape_ascii());
//! }
//! # Ok::<_, std::io::Error>(())
//! ```
//!
//! The system's libraries have no files, as they lie in dyld's shared cache. For those there is
//! [`MachOFile::from_text_segment`].
//!
//! # Features
//!
//! - `code-analysis` (default): without it, a sample in a function that has a frame finds no caller.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod commands;
mod file;
mod symbols;

pub use file::MachOFile;
pub use symbols::Symbol;
