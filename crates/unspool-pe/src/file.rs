//! A PE file, and the module that it makes.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use unspool::internal::{Segment, translate};
use unspool::{Arch, Bytes, Function, Module, ModuleBuilder, ModuleHandle, Part};

use crate::headers::{Headers, Layout, Section, invalid};
use crate::symbols::{self, Symbol};

/// A program or a library in the PE format. A clone is another reference to it.
#[derive(Clone)]
pub struct PeFile(Arc<Contents>);

struct Contents {
    data: Bytes,
    headers: Headers,
    symbols: OnceLock<Vec<Symbol>>,
}

impl PeFile {
    /// Reads a file into memory. To map a large one, use `BinaryFile` of `unspool-elf`, or map it yourself and call
    /// [`from_bytes`](Self::from_bytes).
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        let open = || {
            if !fs::metadata(path)?.is_file() {
                return Err(invalid("not a regular file"));
            }
            Self::parse(Bytes::from(fs::read(path)?), Layout::File)
        };
        open().map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
    }

    /// Reads the bytes of a file. Of one that is cut short, what is there is used.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> io::Result<Self> {
        Self::parse(bytes.into(), Layout::File)
    }

    /// Reads a loaded image, as a process or a dump has it: the memory from its load address on.
    /// Its file offsets are RVAs, and its only names are its exports.
    pub fn from_image(bytes: impl Into<Bytes>) -> io::Result<Self> {
        Self::parse(bytes.into(), Layout::Image)
    }

    fn parse(data: Bytes, layout: Layout) -> io::Result<Self> {
        Ok(Self(Arc::new(Contents {
            headers: Headers::parse(&data, layout)?,
            data,
            symbols: OnceLock::new(),
        })))
    }

    /// The architecture of the code.
    pub fn arch(&self) -> Arch {
        self.0.headers.arch
    }

    /// All the bytes.
    pub fn data(&self) -> &Bytes {
        &self.0.data
    }

    /// What tells this build from every other, if the linker gave it: the GUID of its PDB file, in
    /// the order in which one is written out. perf records that as the build id.
    pub fn guid(&self) -> Option<[u8; 16]> {
        self.0.headers.guid()
    }

    /// The module address of the first byte: where the linker wanted the file loaded.
    pub fn image_base(&self) -> u64 {
        self.0.headers.image_base
    }

    /// The contents of the section with this name, such as mingw's `.debug_info`.
    pub fn section(&self, name: &str) -> Option<Bytes> {
        Some(self.section_named(name)?.bytes.clone())
    }

    /// The module address at which this byte of the file is loaded.
    pub fn module_address_of(&self, file_offset: u64) -> Option<u64> {
        let segments = self.0.headers.sections.iter().map(|section| Segment {
            file_offset: section.file_offset,
            address: self.address_of(section),
            size: section.bytes.len() as u64,
            executable: section.is_executable,
        });
        translate(segments, file_offset)
    }

    /// What to [map](unspool::AddressSpace::map) for an image whose header lies at `load_address`:
    /// the runtime addresses of each executable section, and its file offset.
    pub fn code_ranges(&self, load_address: u64) -> impl Iterator<Item = (Range<u64>, u64)> {
        let sections = self.0.headers.sections.iter();
        let code = sections.filter(|section| section.is_executable && !section.bytes.is_empty());
        code.filter_map(move |section| {
            let rvas = section.rvas();
            let end = load_address.checked_add(rvas.end)?;
            Some((load_address + rvas.start..end, section.file_offset))
        })
    }

    /// What every walk through the file needs: [`Part::Main`]. No section is copied.
    pub fn module(&self) -> Module {
        let mut module = self.without_names();
        // The functions in which threads begin have ordinary unwind data, so no walk would ask.
        if symbols::exports_a_root(&self.0.headers) {
            module = module.functions(self.functions());
        }
        module.build()
    }

    fn without_names(&self) -> ModuleBuilder {
        let headers = &self.0.headers;
        let mut module = Module::builder(headers.arch).calling_convention(headers.convention);
        for section in &headers.sections {
            let (address, bytes) = (self.address_of(section), section.bytes.clone());
            let size = bytes.len() as u64;
            module = module
                .segment(section.file_offset, address, size, section.is_executable)
                .xdata(address, bytes.clone());
            if section.is_executable {
                module = module.code(address, bytes);
            } else if !section.is_writable {
                module = module.data(address, bytes);
            }
        }
        if let Some(table) = headers.function_table() {
            module = module.pdata(headers.image_base, table);
        }
        // A file with no string table has only the first eight bytes of a name.
        let eh_frame = self.section_named(".eh_frame");
        if let Some(section) = eh_frame.or(self.section_named(".eh_fram")) {
            module = module.eh_frame(self.address_of(section), section.bytes.clone());
        }
        module
    }

    /// What is slow to load: [`Part::Debug`], with the functions and mingw's `.debug_frame`.
    pub fn debug_module(&self) -> Module {
        let mut module = Module::builder(self.arch()).functions(self.functions());
        if let Some(bytes) = self.section(".debug_frame") {
            module = module.debug_frame(bytes);
        }
        module.build()
    }

    /// A handle with both parts loaded.
    pub fn handle(&self) -> ModuleHandle {
        let handle = ModuleHandle::new();
        handle.fill(Part::Main, Some(self.module()));
        handle.fill(Part::Debug, Some(self.debug_module()));
        handle
    }

    /// The named functions by rising address, from the exports, the COFF symbol table and .NET's
    /// metadata. No PDB file is read.
    pub fn symbols(&self) -> &[Symbol] {
        let read = || symbols::read(&self.0.data, &self.0.headers, &self.without_names().build());
        self.0.symbols.get_or_init(read)
    }

    /// The named function that holds a module address.
    pub fn symbol_at(&self, module_address: u64) -> Option<&Symbol> {
        let symbols = self.symbols();
        let after = symbols.partition_point(|symbol| symbol.range().start <= module_address);
        let nearest = symbols[..after].last();
        nearest.filter(|symbol| module_address < symbol.range().end)
    }

    fn functions(&self) -> impl Iterator<Item = Function> {
        self.symbols().iter().map(Symbol::function)
    }

    fn section_named(&self, name: &str) -> Option<&Section> {
        let mut sections = self.0.headers.sections.iter();
        sections.find(|section| *section.name == *name.as_bytes())
    }

    fn address_of(&self, section: &Section) -> u64 {
        self.image_base() + u64::from(section.rva)
    }
}

impl fmt::Debug for PeFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeFile({}, {} bytes)", self.arch(), self.data().len())
    }
}
