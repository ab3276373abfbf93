//! An ELF file together with its debug file, as one [`BinaryFile`](crate::BinaryFile).

use std::cmp::Reverse;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use object::elf;
use unspool::{Arch, Bytes, Module, Part};

use super::symbol_table::SymbolTable;
use super::{ElfFile, GoProgram, SymbolKind};
use crate::files::any::Format;
use crate::{BuildId, Demangle, Symbol};

#[derive(Clone)]
pub(crate) struct ElfBinary {
    pub file: ElfFile,
    debug_file: Option<ElfFile>,
    names: Arc<Names>,
}

/// The tables of names, each read when a lookup first needs it.
#[derive(Default)]
struct Names {
    /// Go's own table, in a file that has lost its `.symtab`.
    go: OnceLock<Option<Box<GoProgram>>>,
    symbols: OnceLock<Box<SymbolTable>>,
}

impl ElfBinary {
    pub fn new(file: ElfFile, debug_file: Option<ElfFile>) -> Self {
        Self {
            file,
            debug_file,
            names: Arc::default(),
        }
    }

    pub fn files(&self) -> impl Iterator<Item = &ElfFile> {
        [&self.file].into_iter().chain(&self.debug_file)
    }

    /// About the memory that a part of the module takes beside the files.
    pub fn module_bytes(&self, part: Part) -> usize {
        let mut search_tables = self.file.layout().segments_of(elf::PT_GNU_EH_FRAME);
        match part {
            // Without a search table the module makes one.
            Part::Main if search_tables.next().is_none() => self.file.unpacked_size(".eh_frame"),
            Part::Main => 0,
            _ => (self.files())
                .flat_map(|file| [file.index_bytes(false), file.unpacked_size(".debug_frame")])
                .fold(0, usize::saturating_add),
        }
    }

    fn symbols(&self) -> &SymbolTable {
        let index = || Box::new(SymbolTable::new(&self.file, self.debug_file.as_ref()));
        self.names.symbols.get_or_init(index)
    }

    /// This comes before the dynamic symbols, of which one with no size would claim all that follows it.
    fn go_symbol_at(&self, address: u64) -> Option<Symbol<'_>> {
        let read = || {
            let stripped = Some(&self.file).filter(|file| file.symbols().next().is_none());
            stripped?.go_program().map(Box::new)
        };
        self.names.go.get_or_init(read).as_ref()?.symbol_at(address)
    }
}

impl Format for ElfBinary {
    fn arch(&self) -> Option<Arch> {
        self.file.arch()
    }

    fn data(&self) -> &Bytes {
        self.file.data()
    }

    fn build_id(&self) -> Option<BuildId> {
        self.file.build_id().cloned()
    }

    fn module_address_of(&self, file_offset: u64) -> Option<u64> {
        self.file.module_address_of(file_offset)
    }

    fn module(&self, part: Part) -> Option<Module> {
        match part {
            Part::Main => self.file.module(),
            Part::Debug => self.file.debug_module(self.debug_file.as_ref()),
            _ => None,
        }
    }

    fn symbol_at(&self, address: u64, demangle: Demangle) -> Option<Symbol<'_>> {
        self.go_symbol_at(address)
            .or_else(|| self.symbols().lookup(address, demangle))
    }

    fn alias_at(&self, address: u64, is_wanted: &dyn Fn(&[u8]) -> bool) -> Option<Symbol<'_>> {
        if self.go_symbol_at(address).is_some() {
            return None;
        }
        (self.symbols().aliases(address)).find(|symbol| is_wanted(symbol.name()))
    }

    fn functions(&self, is_wanted: &dyn Fn(&[u8]) -> bool) -> Vec<Range<u64>> {
        let files = self.files().chain(self.file.mini_debug_file());
        let symbols = files.flat_map(ElfFile::symbols);
        let symbols = symbols.chain(self.file.dynamic_symbols()).filter(|symbol| {
            matches!(symbol.kind(), SymbolKind::Function | SymbolKind::Label)
                && is_wanted(symbol.name())
        });
        let mut ranges: Vec<_> = symbols.map(|it| self.symbols().range_of(&it)).collect();
        ranges.sort_by_key(|range| (range.start, Reverse(range.end)));
        ranges.dedup_by_key(|range| range.start);
        ranges
    }

    fn section(&self, name: &str) -> Option<Bytes> {
        self.file.section(name)
    }

    fn image_offset(&self) -> u64 {
        self.file.layout().extent.start
    }
}

impl fmt::Debug for ElfBinary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.file.fmt(f)
    }
}

impl ElfFile {
    /// About the memory that an index of its symbols takes, or with `with_dwarf` of its lines and
    /// inlined calls too. An entry is no larger than its symbol, and xz packs symbols about five to one.
    pub(crate) fn index_bytes(&self, with_dwarf: bool) -> usize {
        const SYMBOLS: [(&str, usize); 3] = [(".symtab", 1), (".dynsym", 1), (".gnu_debugdata", 8)];
        const DWARF: [(&str, usize); 3] =
            [(".debug_info", 1), (".debug_line", 1), (".debug_str", 1)];
        let sections = SYMBOLS.iter().chain(DWARF.iter().filter(|_| with_dwarf));
        let sizes = sections.map(|(name, factor)| self.unpacked_size(name).saturating_mul(*factor));
        sizes.fold(0, usize::saturating_add)
    }
}
