//! Names, inlined calls and source lines for [`unspool`]'s frames.
//!
//! A [`Symbolizer`] names any address. Give it a frame's
//! [`lookup_address`](unspool::Frame::lookup_address), which lies inside the call.
//!
//! It stands on one table for each kind of code, which you can also use alone: [`SymbolTable`] for
//! an ELF file, [`Kallsyms`] for the kernel and [`JitMap`] for generated code.
//!
//! ```
//! # #[cfg(target_os = "linux")] {
//! use unspool_elf::ElfFile;
//! use unspool_symbols::{SymbolTable, demangle};
//!
//! let file = ElfFile::open("/proc/self/exe").unwrap();
//! let main = file.symbols().find(|symbol| symbol.name() == b"main").unwrap().module_address();
//!
//! let table = SymbolTable::new(&file, None);
//! let symbol = table.lookup(main + 4).unwrap();
//! assert_eq!(demangle(symbol.name()), "main");
//! # }
//! assert_eq!(unspool_symbols::demangle(b"_ZN2v88internal4Heap7CollectEi"), "v8::internal::Heap::Collect");
//! ```
//!
//! The tables keep no results. A caller that meets an address many times should keep its name.
//!
//! # Features
//!
//! - `source` (default): `SourceTable`, for inlined calls and lines.
//! - `perf`: names for the samples of `unspool-perf`.
//! - `debugdata` (default): the compressed symbols of `.gnu_debugdata`.

mod demangle;
mod go;
mod jit;
mod kallsyms;
mod kernel;
mod plt;
#[cfg(feature = "source")]
mod source;
mod symbol;
mod symbolizer;
mod table;
mod text;

pub use demangle::demangle;
pub use jit::JitMap;
pub use kallsyms::Kallsyms;
pub use kernel::KernelSearch;
#[cfg(feature = "source")]
pub use source::{SourceFrame, SourceTable};
pub use symbol::Symbol;
pub use symbolizer::{Detail, Function, Names, Symbolizer};
pub use table::SymbolTable;
