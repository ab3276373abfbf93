//! ELF files as [`unspool`] modules: loading them, finding the right one, and reading core dumps.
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
//! | file offset | the start of the file | [`ElfFile::module_address_of`] |
//! | module address | where the linker put it, as symbols are | |
//!
//! # Features
//!
//! - `debugdata` (default): the compressed symbols of `.gnu_debugdata`.
//! - `debuginfod`: downloads from debuginfod servers. Without it there is no network code.
//! - `foreign` (default): PE and Mach-O files, as Wine and .NET map them. Without it no [`ForeignFile`]
//!   is found.

mod binaries;
mod build_id;
mod dump;
mod error;
mod file;
mod find;
mod fit;
mod foreign;
mod identity;
#[cfg(target_os = "linux")]
mod live;
mod maps;
mod open;
mod problem;
mod running;
mod saved;
mod wine;

pub use binaries::{Binaries, Binary};
pub use build_id::BuildId;
pub use dump::{CoreDump, DumpWarning, Thread};
pub use error::Error;
pub use file::{Binding, ElfFile, ElfSymbol, SymbolKind};
pub use find::{Attempt, Finder, Search};
pub use foreign::ForeignFile;
pub use identity::Identity;
#[cfg(target_os = "linux")]
pub use live::{ThreadStack, interrupted_registers};
pub use maps::{MapsEntry, parse_maps};
pub use problem::Problem;

// Hidden items, here and on the types above, serve the other unspool crates, which ask for this
// exact version. They are no part of the API.
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub use live::traced_registers;
#[doc(hidden)]
pub use {
    file::{GoProgram, Import},
    find::Link,
    find::perf_map_of_process,
    maps::line_end,
    open::{map_or_read, open_regular},
    running::{kernel_build_id, kernel_release},
    wine::ImageHeaders,
};
