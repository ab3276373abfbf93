//! One ELF file: its headers, its bytes by address, and what identifies it.

mod binary;
mod dynamic;
mod embedded;
mod function_index;
mod functions;
mod go;
pub(crate) mod layout;
pub(crate) mod loaded;
mod module;
mod plt;
mod roles;
mod sections;
mod symbol_table;
mod symbols;

use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use object::{Endianness, elf};
use unspool::internal::Check;
use unspool::{Arch, Bytes};

pub(crate) use binary::ElfBinary;
pub use dynamic::Import;
pub use go::GoProgram;
use layout::{Layout, clip};
pub use symbols::{Binding, ElfSymbol, SymbolKind};

use crate::files::error::Cause;
use crate::files::lock;
use crate::files::mapped::{CHANGED, Mapped};
use crate::files::open::{Access, contents, open_regular};
use crate::{BuildId, Error, printable};

/// A longer build id counts as none. SHA-1 gives 20 bytes, and SHA-256 gives 32.
const MAX_BUILD_ID: usize = 64;
/// How much of each note segment or section is searched for the build id, which linkers put first
/// or after a few small notes.
const BUILD_ID_WINDOW: u64 = 64 << 10;
/// How many note segments and sections are searched for it.
const BUILD_ID_PLACES: usize = 64;
/// A smaller file's pages are not worth the faults that bring them back.
const RELEASED_FILE: usize = 4 << 20;
/// The warnings that are kept for one file.
const MAX_WARNINGS: usize = 16;

/// An ELF file of any class, machine and byte order. A clone is another reference to it.
///
/// Opening reads the headers alone. Addresses here are module addresses: those that the linker
/// gave, before any load bias.
#[derive(Clone)]
pub struct ElfFile(Arc<Parsed>);

struct Parsed {
    data: Bytes,
    mapped: Option<Mapped>,
    access: Access,
    path: Option<PathBuf>,
    layout: Layout,
    build_id: Option<BuildId>,
    /// That of the ELF file inside which this one is stored, which is what a recording has.
    outer_build_id: Option<BuildId>,
    mini_debug_file: OnceLock<Option<ElfFile>>,
    warnings: Mutex<BTreeSet<String>>,
}

impl ElfFile {
    /// Maps a regular file.
    ///
    /// Deleting or renaming it is harmless. If it is truncated or overwritten, walks and names take it for missing
    /// from then on. To survive that, the first mapping installs a handler for `SIGBUS` on Linux, which passes every
    /// other fault on to the action that was there. [`read`](Self::read) installs none.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::load(path.as_ref(), Access::Map)
    }

    /// Copies a regular file into memory.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::load(path.as_ref(), Access::Copy)
    }

    /// Reads an image that is already in memory.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self, Error> {
        Self::parse((bytes.into(), None), None, Access::Copy)
            .map_err(|cause| Error::new(None, cause))
    }

    /// Maps a regular file that is already open, such as one that has no name.
    pub fn from_file(file: &File) -> Result<Self, Error> {
        Self::of_open(file, None, Access::Map).map_err(|cause| Error::new(None, cause))
    }

    /// Maps or copies another file, as was asked for this one.
    pub(crate) fn open_alike(&self, path: &Path) -> Result<Self, Error> {
        Self::load(path, self.0.access)
    }

    pub(crate) fn load(path: &Path, access: Access) -> Result<Self, Error> {
        let load = || Self::of_open(&open_regular(path)?, Some(path), access);
        load().map_err(|cause| Error::new(Some(path), cause))
    }

    pub(crate) fn of_open(
        mut file: &File,
        path: Option<&Path>,
        access: Access,
    ) -> Result<Self, Cause> {
        // Look before copying a file that may be huge. A file of /proc has no size, and reading
        // it may consume what it holds.
        let mut magic = [0; 4];
        if file.metadata()?.len() >= 4 {
            file.rewind()?;
            file.read_exact(&mut magic)?;
            file.rewind()?;
        }
        if magic != elf::ELFMAG {
            return Err(Cause::not_elf(&magic));
        }
        Self::parse(contents(file, path, access)?, path, access)
    }

    fn parse(
        contents: (Bytes, Option<Mapped>),
        path: Option<&Path>,
        access: Access,
    ) -> Result<Self, Cause> {
        Self::parse_at(contents, 0, None, path, access)
    }

    /// Reads the image whose header is at offset `start`.
    fn parse_at(
        (data, mapped): (Bytes, Option<Mapped>),
        start: u64,
        outer_build_id: Option<&BuildId>,
        path: Option<&Path>,
        access: Access,
    ) -> Result<Self, Cause> {
        let mut layout = Layout::parse(&data[clip(start, u64::MAX, data.len())])?;
        layout.move_to(start);
        let build_id = find_build_id(&layout, &data);
        if let Some((mapped, id)) = mapped.as_ref().zip(build_id) {
            mapped.watch(id);
        }
        Ok(Self(Arc::new(Parsed {
            build_id: build_id.map(BuildId::new),
            outer_build_id: outer_build_id.cloned(),
            path: path.map(Path::to_owned),
            data,
            mapped,
            access,
            layout,
            mini_debug_file: OnceLock::new(),
            warnings: Mutex::default(),
        })))
    }

    /// The path that was opened.
    pub fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    /// Whether it is stored inside another file, whose path its build id then does not stand for.
    pub fn is_embedded(&self) -> bool {
        self.layout().extent.start != 0
    }

    /// The whole file. For a library that was mapped from inside an archive, that is the archive.
    pub fn data(&self) -> &Bytes {
        &self.0.data
    }

    /// The GNU build id.
    pub fn build_id(&self) -> Option<&BuildId> {
        self.0.build_id.as_ref()
    }

    /// The architecture, if it is one that can be unwound.
    pub fn arch(&self) -> Option<Arch> {
        let layout = self.layout();
        match (layout.machine, layout.is_64) {
            _ if layout.endian == Endianness::Big => None,
            (elf::EM_X86_64, true) => Some(Arch::X86_64),
            (elf::EM_386, false) => Some(Arch::X86),
            (elf::EM_AARCH64, true) => Some(Arch::Aarch64),
            (elf::EM_ARM, false) => Some(Arch::Arm),
            (elf::EM_RISCV, true) => Some(Arch::Riscv64),
            _ => None,
        }
    }

    /// The architecture in words, for a message, whether or not it can be unwound.
    pub fn machine_name(&self) -> String {
        if let Some(arch) = self.arch() {
            return arch.name().to_owned();
        }
        let layout = self.layout();
        let machine = match layout.machine {
            elf::EM_X86_64 | elf::EM_386 => "x86",
            elf::EM_AARCH64 => "aarch64",
            elf::EM_ARM => "arm",
            elf::EM_RISCV => "riscv",
            elf::EM_PPC | elf::EM_PPC64 => "powerpc",
            elf::EM_S390 => "s390",
            elf::EM_MIPS => "mips",
            elf::EM_LOONGARCH => "loongarch",
            elf::EM_SPARC | elf::EM_SPARCV9 => "sparc",
            other => &format!("ELF machine {}", other.0),
        };
        let order = if self.is_big_endian() {
            "big-endian "
        } else {
            ""
        };
        format!("{}-bit {order}{machine}", layout.word_size() * 8)
    }

    /// Whether the most significant byte of a word comes first.
    pub fn is_big_endian(&self) -> bool {
        self.layout().endian == Endianness::Big
    }

    /// The module address at which this byte of the file is loaded.
    pub fn module_address_of(&self, file_offset: u64) -> Option<u64> {
        let loads = self.layout().segments_of(elf::PT_LOAD);
        let segments = loads.map(|load| unspool::internal::Segment {
            file_offset: load.offset,
            address: load.address,
            size: load.file_size,
            executable: load.executable,
        });
        unspool::internal::translate(segments, file_offset)
    }

    /// The bytes from a module address to the end of its segment. Empty where the file has none.
    pub fn bytes_at(&self, module_address: u64) -> &[u8] {
        self.extent_at(module_address)
            .map_or(&[], |(offset, size)| self.span(offset, size))
    }

    /// The file offset of `address`, and the size of the rest of its segment.
    fn extent_at(&self, address: u64) -> Option<(u64, u64)> {
        self.layout().segments_of(elf::PT_LOAD).find_map(|segment| {
            let within = address
                .checked_sub(segment.address)
                .filter(|&at| at < segment.file_size)?;
            Some((
                segment.offset.checked_add(within)?,
                segment.file_size - within,
            ))
        })
    }

    /// Whether it is mapped, and not copied.
    pub(crate) fn is_mapped(&self) -> bool {
        self.0.mapped.is_some()
    }

    /// Gives up its bytes for those of `twin`, which are equal, unless a clone is using them.
    pub(crate) fn share_data(&mut self, twin: &Self) {
        if let Some(own) = Arc::get_mut(&mut self.0) {
            (own.data, own.mapped) = (twin.0.data.clone(), twin.0.mapped.clone());
        }
    }

    pub(crate) fn release_pages(&self) {
        if let Some(mapped) = self
            .0
            .mapped
            .as_ref()
            .filter(|_| self.data().len() >= RELEASED_FILE)
        {
            mapped.release_pages(0..usize::MAX);
        }
    }

    #[inline]
    pub(crate) fn layout(&self) -> &Layout {
        &self.0.layout
    }

    /// As much of these bytes as the file holds.
    pub(crate) fn span(&self, offset: u64, size: u64) -> &[u8] {
        &self.data()[clip(offset, size, self.data().len())]
    }

    /// Like [`span`](Self::span), but keeps the file alive. `None` in place of no bytes.
    pub(crate) fn share(&self, offset: u64, size: u64) -> Option<Bytes> {
        self.data()
            .slice(clip(offset, size, self.data().len()))
            .filter(|bytes| !bytes.is_empty())
    }

    /// Notes something that makes this file's stacks or names worse, for
    /// [`Binaries::warnings`](crate::Binaries::warnings).
    pub fn warn(&self, warning: impl fmt::Display) {
        let path = self.path().unwrap_or("a binary".as_ref()).display();
        let mut warnings = lock(&self.0.warnings);
        if warnings.len() < MAX_WARNINGS {
            warnings.insert(printable(format!("{path}: {warning}").as_bytes()).into_owned());
        }
    }

    /// What [`warn`](Self::warn) has been given, and whether the file has changed.
    pub(crate) fn warnings(&self) -> Vec<String> {
        if self.data().has_changed(Check::Now) {
            self.warn(format_args!(
                "{CHANGED}, so some stacks may be cut and some names missing"
            ));
        }
        lock(&self.0.warnings).iter().cloned().collect()
    }

    /// Says so if the file ends before what its headers describe.
    pub fn check_whole(&self) -> Result<(), String> {
        let (present, whole) = (self.data().len() as u64, self.layout().extent.end);
        if present < whole {
            return Err(format!(
                "it is cut short: it has {present} of {whole} bytes"
            ));
        }
        Ok(())
    }

    /// The file offset, module address and size of each executable segment.
    pub(crate) fn code_segments(&self) -> Vec<[u64; 3]> {
        let loads = self.layout().segments_of(elf::PT_LOAD);
        loads
            .filter(|load| load.executable)
            .map(|code| [code.offset, code.address, code.file_size])
            .collect()
    }

    pub(crate) fn check_build_id(&self, wanted: &BuildId) -> Result<(), String> {
        let outer = self.0.outer_build_id.as_ref();
        match self.build_id() {
            _ if outer.is_some_and(|id| id.matches(wanted)) => Ok(()),
            Some(id) if id.matches(wanted) => Ok(()),
            Some(id) => Err(format!("its build id is {id}")),
            None => Err("it has no build id".to_owned()),
        }
    }

    /// Whether the code has been left out, as `objcopy --only-keep-debug` does.
    pub(crate) fn is_debug_only(&self) -> bool {
        let mut code = self
            .layout()
            .sections
            .iter()
            .filter(|section| section.is_code())
            .peekable();
        code.peek().is_some() && code.all(|section| section.kind == elf::SHT_NOBITS)
    }

    /// Whether nothing in the headers of `debug` says that it belongs to another binary.
    pub(crate) fn accepts_debug_file(&self, debug: &Self) -> bool {
        let target = |layout: &Layout| (layout.machine, layout.is_64, layout.endian);
        target(self.layout()) == target(debug.layout()) && self.build_id() == debug.build_id()
    }
}

/// A debug file's program headers may be stale, so sections come first.
fn find_build_id<'a>(layout: &'a Layout, data: &'a [u8]) -> Option<&'a [u8]> {
    let sections = layout
        .sections
        .iter()
        .filter(|section| section.kind == elf::SHT_NOTE);
    let sections = sections.map(|section| (section.offset, section.size, section.align));
    let segments = layout
        .segments_of(elf::PT_NOTE)
        .map(|notes| (notes.offset, notes.file_size, notes.align));
    let places = sections
        .take(BUILD_ID_PLACES)
        .chain(segments.take(BUILD_ID_PLACES));
    let mut notes = places.flat_map(|(offset, size, align)| {
        layout.notes(
            &data[clip(offset, size.min(BUILD_ID_WINDOW), data.len())],
            align,
        )
    });
    let note =
        notes.find(|note| note.owner == elf::ELF_NOTE_GNU && note.kind == elf::NT_GNU_BUILD_ID)?;
    (1..=MAX_BUILD_ID)
        .contains(&note.data.len())
        .then_some(note.data)
}

impl fmt::Debug for ElfFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ElfFile")
            .field("path", &self.path())
            .field("build_id", &self.build_id())
            .finish_non_exhaustive()
    }
}
