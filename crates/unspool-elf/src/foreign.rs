//! PE and Mach-O files that a Linux process has mapped, as Wine, .NET and Darling do.

use std::fs::File;
use std::io::{Read, Seek};
use std::ops::Range;

use unspool::{Arch, Bytes, Module, ModuleHandle, Part};
use unspool_macho::MachOFile;
use unspool_pe::PeFile;

use crate::open::{Access, contents};
use crate::{BuildId, Identity};

/// A PE file, or one architecture of a Mach-O file. A clone is another reference to it.
///
/// The crates `unspool-pe` and `unspool-macho` have more for each, and need none of this crate.
#[derive(Clone, Debug)]
pub struct ForeignFile(Format);

#[derive(Clone, Debug)]
enum Format {
    Pe(PeFile),
    MachO(MachOFile),
}

/// Evaluates an expression that reads the same for either format.
macro_rules! either {
    ($format:expr, $file:ident => $expression:expr) => {
        match $format {
            Format::Pe($file) => $expression,
            Format::MachO($file) => $expression,
        }
    };
}

impl ForeignFile {
    /// Reads a file, and gives one for each of its architectures that can be unwound. There is none
    /// if it is of neither format. The error says why one that is cannot be read.
    pub fn all_from_bytes(bytes: impl Into<Bytes>) -> Result<Vec<Self>, String> {
        let bytes = bytes.into();
        if is_pe(&bytes) {
            let file = PeFile::from_bytes(bytes).map_err(|error| error.to_string())?;
            Ok(vec![Self(Format::Pe(file))])
        } else if is_macho(&bytes) {
            let files = MachOFile::all_from_bytes(bytes).map_err(|error| error.to_string())?;
            Ok(files.into_iter().map(Format::MachO).map(Self).collect())
        } else {
            Ok(Vec::new())
        }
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
        let mut files = Self::all_from_bytes(bytes)?;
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
        either!(&self.0, file => file.arch())
    }

    /// All the bytes of the file.
    pub fn data(&self) -> &Bytes {
        either!(&self.0, file => file.data())
    }

    /// A PE file's GUID, or a Mach-O file's UUID.
    pub fn build_id(&self) -> Option<BuildId> {
        let id = match &self.0 {
            Format::Pe(file) => file.guid(),
            Format::MachO(file) => file.uuid(),
        };
        id.map(|id| BuildId::new(&id))
    }

    /// The module address of the header.
    pub fn image_base(&self) -> u64 {
        either!(&self.0, file => file.image_base())
    }

    /// The module address at which this byte of the file is loaded.
    pub fn module_address_of(&self, file_offset: u64) -> Option<u64> {
        either!(&self.0, file => file.module_address_of(file_offset))
    }

    /// The runtime addresses and the file offset of each run of code, if the header lies at
    /// `load_address`.
    pub fn code_ranges(&self, load_address: u64) -> Vec<(Range<u64>, u64)> {
        either!(&self.0, file => file.code_ranges(load_address).collect())
    }

    /// A part of the file's module. `None` if it has no such part.
    pub fn module(&self, part: Part) -> Option<Module> {
        match (&self.0, part) {
            (format, Part::Main) => Some(either!(format, file => file.module())),
            (Format::Pe(file), Part::Debug) => Some(file.debug_module()),
            _ => None,
        }
    }

    /// A handle with every part loaded.
    pub fn handle(&self) -> ModuleHandle {
        either!(&self.0, file => file.handle())
    }

    /// The name and the module addresses of each function, by rising address.
    pub fn symbols(&self) -> Vec<(&[u8], Range<u64>)> {
        either!(&self.0, file => file.symbols().iter().map(|it| (it.name(), it.range())).collect())
    }

    /// The name and the module addresses of the function that holds a module address.
    pub fn symbol_at(&self, module_address: u64) -> Option<(&[u8], Range<u64>)> {
        either!(&self.0, file => file.symbol_at(module_address).map(|it| (it.name(), it.range())))
    }

    /// A section of DWARF, such as `.debug_info`. mingw leaves it in the file, and Apple's linker
    /// does not.
    pub fn debug_section(&self, name: &str) -> Option<Bytes> {
        match &self.0 {
            Format::Pe(file) => file.section(name),
            Format::MachO(_) => None,
        }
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
