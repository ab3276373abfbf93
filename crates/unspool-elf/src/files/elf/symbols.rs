//! Reading the entries of `.symtab` and `.dynsym`.

use std::fmt;
use std::ops::Range;

use object::read::elf::{FileHeader, Sym};
use object::{Endianness, elf, pod};

use super::ElfFile;
use super::layout::{Elf32, Elf64, Section};
use crate::Symbol;

/// A symbol that a file defines.
#[derive(Clone, Copy)]
pub struct ElfSymbol<'a> {
    /// From the name to the end of the string table, so that no name is read until it is wanted.
    pub(super) strings: &'a [u8],
    value: u64,
    size: u64,
    info: elf::SymbolInfo,
    index: u32,
    section_index: elf::SymbolSection,
    section: Option<&'a Section>,
}

/// What a symbol names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SymbolKind {
    /// A function, or the resolver of an indirect one.
    Function,
    /// A symbol of no type in a section of code, as assembly without `.type` has.
    Label,
    /// A variable.
    Object,
    /// Anything else.
    Other,
}

/// Where a symbol is visible.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Binding {
    /// In its own object file.
    Local,
    /// Everywhere.
    Global,
    /// Everywhere, unless another definition takes its place.
    Weak,
}

impl<'a> ElfSymbol<'a> {
    /// The name, still mangled.
    #[inline]
    pub fn name(&self) -> &'a [u8] {
        name_at(self.strings)
    }

    /// Its index in its table.
    #[inline]
    pub(super) fn index(&self) -> u32 {
        self.index
    }

    /// The module address. On ARM, bit 0 of a function's address says that it is Thumb code.
    #[inline]
    pub fn module_address(&self) -> u64 {
        self.value
    }

    /// The size in bytes, or 0 if it is unknown.
    #[inline]
    pub fn size(&self) -> u64 {
        self.size
    }

    /// What the symbol names.
    #[inline]
    pub fn kind(&self) -> SymbolKind {
        match self.info.st_type() {
            elf::STT_FUNC | elf::STT_GNU_IFUNC => SymbolKind::Function,
            elf::STT_NOTYPE if self.section.is_some_and(Section::is_code) => SymbolKind::Label,
            elf::STT_OBJECT => SymbolKind::Object,
            _ => SymbolKind::Other,
        }
    }

    /// Where the symbol is visible.
    #[inline]
    pub fn binding(&self) -> Binding {
        match self.info.st_bind() {
            elf::STB_LOCAL => Binding::Local,
            elf::STB_WEAK => Binding::Weak,
            _ => Binding::Global,
        }
    }

    /// The module address at which its section ends, which bounds a symbol of unknown size.
    #[inline]
    pub(crate) fn section_end(&self) -> Option<u64> {
        self.section.map(|section| section.range().end)
    }

    #[inline]
    pub(super) fn is_defined(&self) -> bool {
        self.section_index != elf::SHN_UNDEF && self.section_index != elf::SHN_ABS
    }
}

impl fmt::Debug for ElfSymbol<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "ElfSymbol({:?} at {:#x})",
            String::from_utf8_lossy(self.name()),
            self.value
        )
    }
}

/// The string that `strings` begins with.
#[inline]
pub(super) fn name_at(strings: &[u8]) -> &[u8] {
    let strings = &strings[..strings.len().min(Symbol::MAX_NAME)];
    memchr::memchr(0, strings).map_or(strings, |end| &strings[..end])
}

/// Symbol entries and the strings that they refer to.
#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    pub file: &'a ElfFile,
    pub entries: &'a [u8],
    pub strings: &'a [u8],
}

/// A [`Table`] that keeps its file alive, and is not searched for again.
#[derive(Debug)]
pub(super) struct KeptTable {
    file: ElfFile,
    entries: Range<usize>,
    strings: Range<usize>,
}

impl KeptTable {
    #[inline(always)]
    pub fn get(&self) -> Table<'_> {
        let (file, data) = (&self.file, self.file.data());
        let (entries, strings) = (&data[self.entries.clone()], &data[self.strings.clone()]);
        Table {
            file,
            entries,
            strings,
        }
    }
}

impl<'a> Table<'a> {
    pub fn keep(self) -> KeptTable {
        // An empty slice may point anywhere.
        let place = |part: &[u8]| match part.len() {
            0 => 0..0,
            length => {
                let start = part.as_ptr().addr() - self.file.data().as_ptr().addr();
                start..start + length
            }
        };
        KeptTable {
            file: self.file.clone(),
            entries: place(self.entries),
            strings: place(self.strings),
        }
    }

    #[inline(always)]
    pub fn get(self, index: usize) -> Option<ElfSymbol<'a>> {
        if self.file.layout().is_64 {
            self.read::<Elf64>(index)
        } else {
            self.read::<Elf32>(index)
        }
    }

    #[inline(always)]
    fn read<Elf: FileHeader<Endian = Endianness>>(self, index: usize) -> Option<ElfSymbol<'a>> {
        let layout = self.file.layout();
        let entry = self
            .entries
            .get(index.checked_mul(size_of::<Elf::Sym>())?..)?;
        let (entry, _) = pod::from_bytes::<Elf::Sym>(entry).ok()?;
        let section_index = entry.st_shndx(layout.endian);
        Some(ElfSymbol {
            strings: self
                .strings
                .get(entry.st_name(layout.endian) as usize..)
                .unwrap_or_default(),
            value: entry.st_value(layout.endian).into(),
            size: entry.st_size(layout.endian).into(),
            info: entry.st_info(),
            index: index.try_into().ok()?,
            section_index,
            section: layout.sections.get(usize::from(section_index.0)),
        })
    }

    pub fn len(self) -> usize {
        self.entries.len() / if self.file.layout().is_64 { 24 } else { 16 }
    }

    pub fn defined(self) -> impl Iterator<Item = ElfSymbol<'a>> {
        (1..self.len())
            .filter_map(move |index| self.get(index))
            .filter(ElfSymbol::is_defined)
    }
}

impl ElfFile {
    /// The symbols that `.symtab` defines, in its order.
    pub fn symbols(&self) -> impl Iterator<Item = ElfSymbol<'_>> {
        self.symtab().into_iter().flat_map(Table::defined)
    }

    /// The symbols that the dynamic symbol table defines, with or without section headers.
    pub fn dynamic_symbols(&self) -> impl Iterator<Item = ElfSymbol<'_>> {
        self.dynamic_table().into_iter().flat_map(Table::defined)
    }

    /// Whether `.symtab` is larger than `.dynsym`, and so has not been stripped down from a copy of it.
    pub(super) fn has_all_symbols(&self) -> bool {
        let size = |table: Option<Table<'_>>| table.map_or(0, |table| table.entries.len());
        size(self.symtab()) > size(self.dynamic_table())
    }

    pub(super) fn symtab(&self) -> Option<Table<'_>> {
        self.table(elf::SHT_SYMTAB)
    }

    pub(super) fn dynamic_table(&self) -> Option<Table<'_>> {
        self.table(elf::SHT_DYNSYM)
            .or_else(|| self.dynamic().counted_symbols())
    }

    fn table(&self, kind: elf::SectionType) -> Option<Table<'_>> {
        let sections = &self.layout().sections;
        let section = sections.iter().find(|section| section.kind == kind)?;
        let strings = self.section_bytes(sections.get(section.link)?);
        Some(Table {
            file: self,
            entries: self.section_bytes(section),
            strings,
        })
    }
}
