//! PE and Mach-O files that a Linux process has mapped, as Wine, .NET and Darling do.

// Without the feature, `ForeignFile` has no values, so that its users need not know.
#![cfg_attr(not(feature = "foreign"), allow(unused_variables))]

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;

use unspool::{Arch, Bytes, Module, ModuleHandle, Part};

use crate::error::Cause;
use crate::open::{Access, contents};
use crate::{BuildId, Error, Identity};

/// A PE file, or one architecture of a Mach-O file. A clone is another reference to it.
///
/// The crates `unspool-pe` and `unspool-macho` have more for each, and need none of this crate.
#[derive(Clone, Debug)]
pub struct ForeignFile(Format);

#[derive(Clone, Debug)]
enum Format {
    #[cfg(feature = "foreign")]
    Pe(unspool_pe::PeFile),
    #[cfg(feature = "foreign")]
    MachO(unspool_macho::MachOFile),
}

/// Evaluates an expression for either format, or one for PE and another for Mach-O.
macro_rules! either {
    ($format:expr, $file:ident => $both:expr) => {
        either!($format, $file => $both, $file => $both)
    };
    ($format:expr, $pe:ident => $of_pe:expr, $macho:ident => $of_macho:expr) => {
        match $format {
            #[cfg(feature = "foreign")]
            Format::Pe(ref $pe) => $of_pe,
            #[cfg(feature = "foreign")]
            Format::MachO(ref $macho) => $of_macho,
        }
    };
}

impl Format {
    #[cfg(feature = "foreign")]
    fn all_of(bytes: Bytes) -> io::Result<Vec<Self>> {
        if is_pe(&bytes) {
            return Ok(vec![Self::Pe(unspool_pe::PeFile::from_bytes(bytes)?)]);
        }
        let files = unspool_macho::MachOFile::all_from_bytes(bytes)?;
        Ok(files.into_iter().map(Self::MachO).collect())
    }

    #[cfg(not(feature = "foreign"))]
    fn all_of(_: Bytes) -> io::Result<Vec<Self>> {
        Err(io::Error::other("the feature `foreign` is off"))
    }

    fn id(&self) -> Option<[u8; 16]> {
        either!(*self, pe => pe.guid(), macho => macho.uuid())
    }
}

impl ForeignFile {
    /// Reads a file, and gives one for each of its architectures that can be unwound. There is none
    /// if it is of neither format. The error says why one that is cannot be read.
    pub fn all_from_bytes(bytes: impl Into<Bytes>) -> Result<Vec<Self>, Error> {
        let bytes = bytes.into();
        if !is_pe(&bytes) && !is_macho(&bytes) {
            return Ok(Vec::new());
        }
        let all = Format::all_of(bytes).map_err(|error| Error::new(None, Cause::Foreign(error)))?;
        Ok(all.into_iter().map(Self).collect())
    }

    /// Reads the file if it is of either format, and takes the architecture that was mapped.
    pub(crate) fn mapped_as(
        mut file: &File,
        access: Access,
        identity: &Identity,
    ) -> Result<Option<Self>, String> {
        let mut magic = [0; 4];
        let read = file
            .rewind()
            .and_then(|()| file.read_exact(&mut magic))
            .and_then(|()| file.rewind());
        if read.is_err() || !is_pe(&magic) && !is_macho(&magic) {
            return Ok(None);
        }
        let (bytes, _) = contents(file, access).map_err(|error| error.to_string())?;
        let mut files = Self::all_from_bytes(bytes).map_err(|error| error.to_string())?;
        if let Some(wanted) = identity.build_id() {
            files.retain(|file| file.build_id().is_some_and(|id| id.matches(wanted)));
        }
        let offset = identity
            .mapping
            .as_ref()
            .map(|mapping| mapping.offsets.start);
        files.sort_by_key(|file| {
            let holds_mapping = offset
                .and_then(|offset| file.module_address_of(offset))
                .is_some();
            (!holds_mapping, Some(file.arch()) != identity.arch())
        });
        let file = files.into_iter().next();
        Ok(Some(
            file.ok_or("its GUID or UUID is not the recorded build id")?,
        ))
    }

    /// The architecture of the code.
    pub fn arch(&self) -> Arch {
        either!(self.0, file => file.arch())
    }

    /// All the bytes of the file.
    pub fn data(&self) -> &Bytes {
        either!(self.0, file => file.data())
    }

    /// A PE file's GUID, or a Mach-O file's UUID.
    pub fn build_id(&self) -> Option<BuildId> {
        self.0.id().map(|id| BuildId::new(&id))
    }

    /// The module address of the header.
    pub fn image_base(&self) -> u64 {
        either!(self.0, file => file.image_base())
    }

    /// The module address at which this byte of the file is loaded.
    pub fn module_address_of(&self, file_offset: u64) -> Option<u64> {
        either!(self.0, file => file.module_address_of(file_offset))
    }

    /// The runtime addresses and the file offset of each run of code, if the header lies at
    /// `load_address`.
    pub(crate) fn code_ranges(&self, load_address: u64) -> Vec<(Range<u64>, u64)> {
        either!(self.0, file => file.code_ranges(load_address).collect())
    }

    /// A part of the file's module. `None` if it has no such part.
    pub fn module(&self, part: Part) -> Option<Module> {
        match part {
            Part::Main => either!(self.0, file => Some(file.module())),
            Part::Debug => either!(self.0, pe => Some(pe.debug_module()), _macho => None),
            _ => None,
        }
    }

    /// A handle with every part loaded.
    pub fn handle(&self) -> ModuleHandle {
        either!(self.0, file => file.handle())
    }

    /// The name and the module addresses of each function, by rising address.
    pub fn symbols(&self) -> Vec<(&[u8], Range<u64>)> {
        either!(self.0, file => file.symbols().iter().map(|it| (it.name(), it.range())).collect())
    }

    /// The name and the module addresses of the function that holds a module address.
    pub fn symbol_at(&self, module_address: u64) -> Option<(&[u8], Range<u64>)> {
        either!(self.0, file => file.symbol_at(module_address).map(|it| (it.name(), it.range())))
    }

    /// A section of DWARF, such as `.debug_info`. mingw leaves it in the file, and Apple's linker
    /// does not.
    #[doc(hidden)]
    pub fn debug_section(&self, name: &str) -> Option<Bytes> {
        either!(self.0, pe => pe.section(name), _macho => None)
    }
}

fn is_pe(start: &[u8]) -> bool {
    start.starts_with(b"MZ")
}

/// A 64-bit file, or a universal one.
fn is_macho(start: &[u8]) -> bool {
    matches!(
        start,
        [0xcf, 0xfa, 0xed, 0xfe, ..] | [0xca, 0xfe, 0xba, 0xbe | 0xbf, ..]
    )
}
