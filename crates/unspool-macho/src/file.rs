//! A Mach-O file, and the module that it makes.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use unspool::internal::{Segment, translate};
use unspool::{Arch, Bytes, Module, ModuleHandle};

use crate::commands::{self, Commands, Layout, invalid, not_macho};
use crate::symbols::{self, Symbol};

/// The sections in which the linker puts its code for calling imports.
const STUB_SECTIONS: [&str; 4] = ["__stubs", "__auth_stubs", "__stub_helper", "__objc_stubs"];

/// A program or a library in the Mach-O format, for one architecture. A clone is another reference
/// to it.
#[derive(Clone)]
pub struct MachOFile(Arc<Contents>);

struct Contents {
    data: Bytes,
    commands: Commands,
    symbols: OnceLock<Vec<Symbol>>,
}

impl MachOFile {
    /// Reads a file into memory, and parses it as [`all_from_bytes`](Self::all_from_bytes) does. To map a large one,
    /// use `BinaryFile` of `unspool-elf`.
    pub fn open_all(path: impl AsRef<Path>) -> io::Result<Vec<Self>> {
        let path = path.as_ref();
        let open = || {
            if !fs::metadata(path)?.is_file() {
                return Err(invalid("not a regular file"));
            }
            Self::parse_all(&Bytes::from(fs::read(path)?))
        };
        open().map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
    }

    /// Reads the bytes of a file, and gives one for each of its architectures that can be unwound,
    /// of which there is at least one. A universal file can have both arm64 and arm64e, which only
    /// the [`uuid`](Self::uuid) tells apart. Of a file that is cut short, what is there is used.
    pub fn all_from_bytes(bytes: impl Into<Bytes>) -> io::Result<Vec<Self>> {
        Self::parse_all(&bytes.into())
    }

    /// Reads a loaded image from its `__TEXT` segment, which begins with the header. This serves for
    /// the libraries in dyld's shared cache. File offsets then count from the header.
    ///
    /// `function_starts` is the data of `LC_FUNCTION_STARTS`, which lies in `__LINKEDIT`. It may be
    /// empty, but then a sample in a function that never returns can be left without its callers.
    /// The image has no names.
    pub fn from_text_segment(
        bytes: impl Into<Bytes>,
        function_starts: impl Into<Bytes>,
    ) -> io::Result<Self> {
        let data = bytes.into();
        let mut commands = Commands::parse(&data, 0..data.len(), Layout::Text)?;
        commands.tables.function_starts = Some(function_starts.into());
        Ok(Self::new(data, commands))
    }

    fn parse_all(data: &Bytes) -> io::Result<Vec<Self>> {
        let (mut files, mut cause) = (Vec::new(), not_macho());
        for slice in commands::slices(data)? {
            match Commands::parse(data, slice, Layout::File) {
                Ok(commands) => files.push(Self::new(data.clone(), commands)),
                Err(other) => cause = other,
            }
        }
        if files.is_empty() {
            Err(cause)
        } else {
            Ok(files)
        }
    }

    fn new(data: Bytes, commands: Commands) -> Self {
        Self(Arc::new(Contents {
            data,
            commands,
            symbols: OnceLock::new(),
        }))
    }

    /// The architecture of the code.
    pub fn arch(&self) -> Arch {
        self.0.commands.arch
    }

    /// What tells this build from every other.
    pub fn uuid(&self) -> Option<[u8; 16]> {
        self.0.commands.uuid
    }

    /// All the bytes, with those of the other architectures. File offsets count from the first.
    pub fn data(&self) -> &Bytes {
        &self.0.data
    }

    /// The module address of the header, which is that of the `__TEXT` segment.
    pub fn image_base(&self) -> u64 {
        self.0.commands.base
    }

    /// The module address at which this byte of the file is loaded.
    pub fn module_address_of(&self, file_offset: u64) -> Option<u64> {
        let segments = self.0.commands.segments.iter().map(|segment| Segment {
            file_offset: segment.file_offset,
            address: segment.address,
            size: segment.bytes.len() as u64,
            executable: segment.is_code,
        });
        translate(segments, file_offset)
    }

    /// What to [map](unspool::AddressSpace::map) for an image whose header lies at `load_address`:
    /// the runtime addresses of each executable segment, and its file offset.
    pub fn code_ranges(&self, load_address: u64) -> impl Iterator<Item = (Range<u64>, u64)> {
        let slide = load_address.wrapping_sub(self.image_base());
        let segments = self.0.commands.segments.iter();
        let code = segments.filter(|segment| segment.is_code && !segment.bytes.is_empty());
        code.filter_map(move |segment| {
            let start = segment.address.wrapping_add(slide);
            let end = start.checked_add(segment.bytes.len() as u64)?;
            Some((start..end, segment.file_offset))
        })
    }

    /// All that a walk through the file needs. No section is copied. There is no
    /// [debug part](unspool::Part::Debug), since every sample needs its function's start.
    pub fn module(&self) -> Module {
        let commands = &self.0.commands;
        let mut module = Module::builder(commands.arch).functions(symbols::functions(commands));
        for segment in &commands.segments {
            let (address, size) = (segment.address, segment.bytes.len() as u64);
            module = module.segment(segment.file_offset, address, size, segment.is_code);
            if segment.is_code {
                module = module.code(address, segment.bytes.clone());
            }
        }
        for section in STUB_SECTIONS
            .iter()
            .filter_map(|name| commands.section(name))
        {
            module = module.stubs(section.range());
        }
        for section in commands.sections.iter().filter(|section| section.is_code) {
            module = module.text(section.range());
        }
        if let Some(section) = commands.section("__eh_frame") {
            module = module.eh_frame(section.address, section.bytes.clone());
        }
        let unwind_info = commands.section("__unwind_info");
        let bytes = unwind_info.map_or(Vec::new().into(), |section| section.bytes.clone());
        module.unwind_info(commands.base, bytes).build()
    }

    /// A handle with the module loaded.
    pub fn handle(&self) -> ModuleHandle {
        self.module().into()
    }

    /// The named functions by rising address, from the symbol table and the exports. The stub for an
    /// import is `name@stub`.
    pub fn symbols(&self) -> &[Symbol] {
        let read = || symbols::read(&self.0.commands);
        self.0.symbols.get_or_init(read)
    }

    /// The named function that holds a module address.
    pub fn symbol_at(&self, module_address: u64) -> Option<&Symbol> {
        let symbols = self.symbols();
        let after = symbols.partition_point(|symbol| symbol.range().start <= module_address);
        let nearest = symbols[..after].last();
        nearest.filter(|symbol| module_address < symbol.range().end)
    }
}

impl fmt::Debug for MachOFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MachOFile({}, {} bytes)", self.arch(), self.data().len())
    }
}
