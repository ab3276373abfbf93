//! PE files, the programs and libraries of Windows and .NET, as [`unspool`] modules.
//!
//! x86-64 and aarch64 code is unwound by `.pdata`, and 32-bit x86 code by the DWARF that mingw
//! writes. Module addresses are the linker's: the file's image base plus an RVA.
//!
//! ```no_run
//! use unspool::AddressSpace;
//! use unspool_pe::PeFile;
//!
//! let file = PeFile::open(r"C:\Windows\System32\ntdll.dll")?;
//! let handle = file.handle(); // One serves every process.
//!
//! let (mut space, load_address) = (AddressSpace::new(), 0x7ffb_4a10_0000);
//! for (range, file_offset) in file.code_ranges(load_address) {
//!     space.map(range, file_offset, handle.clone());
//! }
//!
//! // After a walk, for a frame's `lookup_address`:
//! let address = 0x7ffb_4a15_2651;
//! if let Some(symbol) = file.symbol_at(address - load_address + file.image_base()) {
//!     println!("{}", symbol.name().escape_ascii());
//! }
//! # Ok::<_, std::io::Error>(())
//! ```

mod dotnet;
mod file;
mod headers;
mod symbols;

pub use file::PeFile;
pub use symbols::Symbol;
