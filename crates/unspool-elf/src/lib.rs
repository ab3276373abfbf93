//! Binaries as [`unspool`] modules: reading ELF, PE and Mach-O files, finding the one that a process
//! mapped, and reading core dumps.
//!
//! A profiler describes each mapped file with an [`Identity`], and maps the handle of the
//! [`Binary`] that it gets back. Nothing is opened until a walk wants it.
//!
//! ```
//! # #[cfg(target_os = "linux")] {
//! use unspool::{AddressSpace, Part};
//! use unspool_elf::{Binaries, Identity, Search};
//!
//! let binaries = Binaries::new(Search::new());
//! let binary = binaries.get(Identity::new("/bin/sh"));
//!
//! let mut space = AddressSpace::new();
//! space.map(0x5555_0000_4000..0x5555_0001_7000, 0x4000, binary.handle().clone());
//!
//! // A walk that reaches the mapping names the handle in `Trace::wanted`. Load it and walk again.
//! binaries.load(binary.handle(), Part::Main);
//! assert!(binary.handle().is_filled(Part::Main));
//! assert!(binaries.problems().is_empty());
//! # }
//! ```
//!
//! # Addresses
//!
//! | Name | Counted from | Leads to the next by |
//! |---|---|---|
//! | runtime address | the start of a process's memory | [`Binaries::locate`] |
//! | file offset | the start of the file | [`Binary::module_address_of`] |
//! | module address | where the linker put it, as symbols are | |
//!
//! # Features
//!
//! - `debugdata` (default): the compressed symbols of `.gnu_debugdata`.
//! - `debuginfod`: downloads from debuginfod servers. Without it there is no network code.
//! - `foreign` (default): PE and Mach-O files, as Wine and .NET map them.

#![cfg_attr(docsrs, feature(doc_cfg))]

// In layers: each uses only those above it.
mod files;

mod identity;
mod interpreted;

mod find;

mod binaries;

mod process;

mod dump;

pub use binaries::{Binaries, Binary, ContentsId, Problem};
pub use dump::{CoreDump, Thread};
pub use files::elf::{Binding, ElfFile, ElfSymbol, GoProgram, Import, SymbolKind};
pub use files::{BinaryFile, BuildId, Demangle, Error, Symbol, printable};
pub use find::{Attempt, Finder, Link, Search};
pub use identity::{Backing, Identity, MapsEntry, kernel_build_id, kernel_release, parse_maps};
#[cfg(target_os = "linux")]
pub use process::{interrupted_registers, traced_registers};
pub use process::{jit_descriptors, read_jit_code};

/// Plumbing for the other unspool crates, which ask for this exact version. It is no part of the API.
#[doc(hidden)]
pub mod internal {
    pub use crate::files::mapped::{CHANGED, Mapped, with_sigbus_unblocked};
    pub use crate::files::open::open_regular;
    pub use crate::files::text::{hex_field, line_end};
    pub use crate::identity::{PerfMapEntry, perf_map_of_process};
    pub use crate::interpreted::{INTERPRETED, MAX_INTERPRETED, interpreted_dso};
    pub use crate::process::ImageHeaders;

    /// About the memory that a file's index of names takes, or with `with_dwarf` that of its lines too.
    pub fn index_bytes(file: &crate::BinaryFile, with_dwarf: bool) -> usize {
        file.index_bytes(with_dwarf)
    }
}
