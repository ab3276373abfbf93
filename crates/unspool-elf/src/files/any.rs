//! One type for a binary of any format.

use std::fmt;
use std::fs::File;
use std::io::{Read, Seek};
use std::ops::Range;
use std::path::Path;

use unspool::internal::Check;
use unspool::{Arch, Bytes, Module, ModuleHandle, Part};

use super::elf::{ElfBinary, ElfFile};
use super::error::Cause;
use super::mapped::CHANGED;
use super::open::{Access, SMALL_FILE, contents, open_regular};
use super::{BuildId, Demangle, Error, Symbol};

/// What a mapped file counts as. A process may have only some 65,000 mappings.
const MAPPING_BYTES: usize = 16 << 10;
/// The parsed headers of an ordinary file.
const HEADER_BYTES: usize = 2 << 10;

/// A program or a library in the ELF, PE or Mach-O format; of a universal Mach-O file, one
/// architecture. A clone is another reference to it.
///
/// Addresses here are module addresses: those that the linker gave, before any load bias.
///
/// ```
/// # #[cfg(target_os = "linux")] {
/// use unspool::{Options, RuleTable};
/// use unspool_elf::BinaryFile;
///
/// for file in BinaryFile::open_all("/bin/sh").unwrap() {
///     assert!(RuleTable::new(file.handle(), &Options::new()).rows().next().is_some());
/// }
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct BinaryFile(Kind);

#[derive(Clone, Debug)]
enum Kind {
    Elf(ElfBinary),
    #[cfg(feature = "foreign")]
    Pe(unspool_pe::PeFile),
    #[cfg(feature = "foreign")]
    MachO(unspool_macho::MachOFile),
}

/// What each format answers. [`BinaryFile`]'s methods of the same names say what.
pub(super) trait Format: fmt::Debug {
    fn arch(&self) -> Option<Arch>;
    fn data(&self) -> &Bytes;
    fn build_id(&self) -> Option<BuildId>;
    fn module_address_of(&self, file_offset: u64) -> Option<u64>;
    fn module(&self, part: Part) -> Option<Module>;
    fn symbol_at(&self, module_address: u64, demangle: Demangle) -> Option<Symbol<'_>>;
    fn functions(&self, is_wanted: &dyn Fn(&[u8]) -> bool) -> Vec<Range<u64>>;

    fn section(&self, _name: &str) -> Option<Bytes> {
        None
    }

    fn alias_at(&self, _address: u64, _is_wanted: &dyn Fn(&[u8]) -> bool) -> Option<Symbol<'_>> {
        None
    }

    fn copied_code(&self, _load_address: u64) -> Vec<(Range<u64>, u64)> {
        Vec::new()
    }

    fn image_offset(&self) -> u64 {
        0
    }
}

impl BinaryFile {
    /// Maps a regular file, and gives a value for each architecture in it. Only a universal Mach-O
    /// file has several. [`Search::open`](crate::Search::open) can copy the file instead.
    pub fn open_all(path: impl AsRef<Path>) -> Result<Vec<Self>, Error> {
        Self::load(path.as_ref(), Access::Map)
    }

    /// The same for a file that is already in memory.
    pub fn all_from_bytes(bytes: impl Into<Bytes>) -> Result<Vec<Self>, Error> {
        let bytes = bytes.into();
        match foreign_reader(&bytes) {
            Some(read) => read(bytes).map_err(|cause| Error::new(None, cause)),
            None => Ok(vec![ElfFile::from_bytes(bytes)?.into()]),
        }
    }

    pub(crate) fn load(path: &Path, access: Access) -> Result<Vec<Self>, Error> {
        let load = || Self::around(&open_regular(path)?, Some(path), access, 0);
        load().map_err(|cause| Error::new(Some(path), cause))
    }

    /// The binaries in an open file. `offset` picks among ELF images that are stored in another file.
    pub(crate) fn around(
        mut file: &File,
        path: Option<&Path>,
        access: Access,
        offset: u64,
    ) -> Result<Vec<Self>, Cause> {
        match ElfFile::around(file, path, access, offset) {
            Err(Cause::NotElf) if file.metadata()?.len() >= 4 => {
                let mut magic = [0; 4];
                file.rewind()?;
                file.read_exact(&mut magic)?;
                file.rewind()?;
                let read = foreign_reader(&magic).ok_or(Cause::NotElf)?;
                read(contents(file, path, access)?.0)
            }
            elf => Ok(vec![elf?.into()]),
        }
    }

    #[inline]
    fn format(&self) -> &dyn Format {
        match &self.0 {
            Kind::Elf(file) => file,
            #[cfg(feature = "foreign")]
            Kind::Pe(file) => file,
            #[cfg(feature = "foreign")]
            Kind::MachO(file) => file,
        }
    }

    #[inline]
    pub(crate) fn elf_binary(&self) -> Option<&ElfBinary> {
        match &self.0 {
            Kind::Elf(binary) => Some(binary),
            #[cfg(feature = "foreign")]
            _ => None,
        }
    }

    /// The file, for what only ELF has.
    #[inline]
    pub fn as_elf(&self) -> Option<&ElfFile> {
        self.elf_binary().map(|binary| &binary.file)
    }

    /// The same binary, which also takes symbols and `.debug_frame` from its separate debug file. Only
    /// ELF has those. The result keeps an index of names of its own, which goes when it is dropped.
    #[must_use]
    pub fn with_debug_file(&self, debug_file: Option<&ElfFile>) -> Self {
        match self.as_elf() {
            Some(file) => Self(Kind::Elf(ElfBinary::new(file.clone(), debug_file.cloned()))),
            None => self.clone(),
        }
    }

    /// The architecture, if it is one that can be unwound.
    pub fn arch(&self) -> Option<Arch> {
        self.format().arch()
    }

    /// The architecture, or why the file has no code to unwind: it is for another machine, or is an
    /// object file, a core dump or a debug file.
    pub fn check(&self) -> Result<Arch, Error> {
        let elf = self.as_elf();
        let refuse = |reason| Error::new(elf.and_then(ElfFile::path), Cause::NoCode(reason));
        let Some(arch) = self.arch() else {
            let machine = elf.map(ElfFile::machine_name).unwrap_or_default();
            return Err(refuse(format!("{machine} cannot be unwound")));
        };
        let linked = elf.map_or(Ok(()), ElfFile::check_linked);
        linked.map_err(|reason| refuse(reason.to_owned()))?;
        Ok(arch)
    }

    /// All the bytes of the file.
    pub fn data(&self) -> &Bytes {
        self.format().data()
    }

    /// An ELF file's build id, a PE file's GUID or a Mach-O file's UUID.
    pub fn build_id(&self) -> Option<BuildId> {
        self.format().build_id()
    }

    /// The module address at which this byte of the file is loaded.
    pub fn module_address_of(&self, file_offset: u64) -> Option<u64> {
        self.format().module_address_of(file_offset)
    }

    /// The contents of a section, such as `.debug_info`. Apple's linker leaves no DWARF in a binary,
    /// and a Mach-O file gives none.
    pub fn section(&self, name: &str) -> Option<Bytes> {
        self.format().section(name)
    }

    /// A part of the file's module. `None` if it has no such part.
    pub fn module(&self, part: Part) -> Option<Module> {
        self.format().module(part)
    }

    /// A handle with every part loaded.
    pub fn handle(&self) -> ModuleHandle {
        let handle = ModuleHandle::new();
        for part in [Part::Main, Part::Debug] {
            handle.fill(part, self.module(part));
        }
        handle
    }

    /// The function at a module address. Among several names for it the choice is perf's, and a PLT
    /// stub is `name@plt`. The first call indexes the symbols.
    pub fn symbol_at(&self, module_address: u64, demangle: Demangle) -> Option<Symbol<'_>> {
        self.format().symbol_at(module_address, demangle)
    }

    /// The first of the names of that function which is wanted, where the file gives it several.
    pub fn alias_at(
        &self,
        module_address: u64,
        is_wanted: impl Fn(&[u8]) -> bool,
    ) -> Option<Symbol<'_>> {
        self.format().alias_at(module_address, &is_wanted)
    }

    /// The module addresses of each function whose stored name is wanted, in rising order.
    pub fn functions(&self, is_wanted: impl Fn(&[u8]) -> bool) -> Vec<Range<u64>> {
        self.format().functions(&is_wanted)
    }

    /// About the memory that its index of names takes, or with `with_dwarf` one of its lines and
    /// inlined calls too, together with what of the files that keeps alive.
    pub(crate) fn index_bytes(&self, with_dwarf: bool) -> usize {
        let files = self.elf_binary().into_iter().flat_map(ElfBinary::files);
        let bytes =
            files.map(|file| own_bytes(file.data()).saturating_add(file.index_bytes(with_dwarf)));
        bytes.fold(0, usize::saturating_add)
    }

    /// What could not be read of the file and its debug file so far, a line each.
    pub fn warnings(&self) -> Vec<String> {
        let files = self.elf_binary().into_iter().flat_map(ElfBinary::files);
        let is_foreign_and_changed = self.as_elf().is_none() && self.data().has_changed(Check::Now);
        let changed = is_foreign_and_changed.then(|| format!("a PE or Mach-O file: {CHANGED}"));
        files.flat_map(ElfFile::warnings).chain(changed).collect()
    }

    /// The runtime addresses and the file offset of the code that a loader may read into anonymous
    /// memory, if the header lies at `load_address`. An ELF loader maps all code.
    pub(crate) fn copied_code(&self, load_address: u64) -> Vec<(Range<u64>, u64)> {
        self.format().copied_code(load_address)
    }

    /// An offset that tells apart the binaries which are stored in one file.
    pub(crate) fn image_offset(&self) -> u64 {
        self.format().image_offset()
    }

    /// About the memory that the open file takes.
    pub(crate) fn own_bytes(&self) -> usize {
        own_bytes(self.data())
    }

    /// Gives up its copy of the bytes for that of `twin`, which is equal.
    pub(crate) fn share_data(&mut self, twin: &Self) {
        match (&mut self.0, twin.as_elf()) {
            (Kind::Elf(own), Some(twin)) => own.file.share_data(twin),
            // The other formats do not keep their path, so nothing sets the two apart.
            _ => self.clone_from(twin),
        }
    }
}

impl From<ElfFile> for BinaryFile {
    fn from(file: ElfFile) -> Self {
        Self(Kind::Elf(ElfBinary::new(file, None)))
    }
}

/// A large file is copied only where the user has asked for that, and then does not count.
fn own_bytes(data: &[u8]) -> usize {
    let is_read = data.len() as u64 <= SMALL_FILE;
    HEADER_BYTES + if is_read { data.len() } else { MAPPING_BYTES }
}

type Reader = fn(Bytes) -> Result<Vec<BinaryFile>, Cause>;

/// What reads a file that begins so, if it is a PE file, a 64-bit Mach-O file or a universal one.
fn foreign_reader(start: &[u8]) -> Option<Reader> {
    #[cfg(feature = "foreign")]
    let [pe, macho]: [Reader; 2] = [
        |bytes| {
            let file = unspool_pe::PeFile::from_bytes(bytes).map_err(Cause::Foreign)?;
            Ok(vec![BinaryFile(Kind::Pe(file))])
        },
        |bytes| {
            let all = unspool_macho::MachOFile::all_from_bytes(bytes).map_err(Cause::Foreign)?;
            Ok(all.into_iter().map(Kind::MachO).map(BinaryFile).collect())
        },
    ];
    #[cfg(not(feature = "foreign"))]
    let [pe, macho]: [Reader; 2] =
        [|_| Err(Cause::NoCode("the feature `foreign` is off".into())); 2];
    match start {
        [b'M', b'Z', ..] => Some(pe),
        [0xcf, 0xfa, 0xed, 0xfe, ..] | [0xca, 0xfe, 0xba, 0xbe | 0xbf, ..] => Some(macho),
        _ => None,
    }
}
