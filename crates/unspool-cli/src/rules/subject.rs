//! The binary whose rules are wanted, in whichever format.

use std::cell::OnceCell;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail};
use unspool::{Arch, ModuleHandle};
use unspool_elf::{ElfFile, Finder, Identity, SymbolKind};
use unspool_symbols::{SymbolTable, demangle};

use super::foreign::Foreign;
use crate::input::Lookup;
use crate::output::warn;

/// All addresses are module addresses.
pub trait Subject {
    fn arch(&self) -> Arch;

    /// With every part loaded.
    fn handle(&self) -> ModuleHandle;

    /// The readable name of the function at an address, and how far into it that lies.
    fn name_at(&self, address: u64) -> Option<(String, u64)>;

    /// The code of the functions of this name, by rising address.
    fn ranges_of(&self, name: &str) -> Vec<Range<u64>>;

    /// Warns of the parts that could not be read.
    fn report_problems(&self) {}
}

pub fn open(path: &Path, arch: Option<Arch>, lookup: &Lookup) -> Result<Box<dyn Subject>> {
    if let Some(foreign) = Foreign::open(path, arch).with_context(|| path.display().to_string())? {
        return Ok(Box::new(foreign));
    }
    let file = match lookup.search().copies_files() {
        true => ElfFile::read(path)?,
        false => ElfFile::open(path)?,
    };
    let elf = Elf::new(file, path, lookup).with_context(|| path.display().to_string())?;
    if let Some(arch) = arch.filter(|&arch| arch != elf.arch) {
        bail!("{}: it has no code for {arch}", path.display());
    }
    Ok(Box::new(elf))
}

struct Elf {
    file: ElfFile,
    debug_file: Option<ElfFile>,
    arch: Arch,
    handle: ModuleHandle,
    symbols: OnceCell<SymbolTable>,
}

impl Elf {
    fn new(file: ElfFile, path: &Path, lookup: &Lookup) -> Result<Self> {
        let Some(arch) = file.arch() else {
            bail!("{} cannot be unwound", file.machine_name());
        };
        file.check_linked().map_err(anyhow::Error::msg)?;
        lookup.check_folders();
        let real = path.canonicalize().unwrap_or(path.to_owned());
        let identity = Identity::new(real.as_os_str().as_encoded_bytes());
        let debug_file = lookup.search().find_debug(&identity, &file);
        Ok(Self {
            handle: file.handle(debug_file.as_ref()),
            file,
            debug_file,
            arch,
            symbols: OnceCell::new(),
        })
    }

    fn symbols(&self) -> &SymbolTable {
        let index = || SymbolTable::new(&self.file, self.debug_file.as_ref());
        self.symbols.get_or_init(index)
    }
}

impl Subject for Elf {
    fn arch(&self) -> Arch {
        self.arch
    }

    fn handle(&self) -> ModuleHandle {
        self.handle.clone()
    }

    fn name_at(&self, address: u64) -> Option<(String, u64)> {
        let symbol = self.symbols().lookup(address)?;
        Some((demangle(symbol.name()).into_owned(), symbol.offset()))
    }

    fn ranges_of(&self, name: &str) -> Vec<Range<u64>> {
        let files = [
            Some(&self.file),
            self.debug_file.as_ref(),
            self.file.mini_debug_file(),
        ];
        let symbols = files.into_iter().flatten().flat_map(ElfFile::symbols);
        let symbols = symbols.chain(self.file.dynamic_symbols()).filter(|symbol| {
            matches!(symbol.kind(), SymbolKind::Function | SymbolKind::Label)
                && is_called(symbol.name(), name)
        });
        let thumb_bit = u64::from(self.arch == Arch::Arm);
        let ranges = symbols.map(|symbol| {
            let start = symbol.module_address() & !thumb_bit;
            let is_inside = |&offset: &u64| {
                let found = self.symbols().lookup(start.wrapping_add(offset));
                found.is_some_and(|found| found.offset() == offset)
            };
            let size = match symbol.size() {
                0 => (0..self.file.bytes_at(start).len() as u64)
                    .take_while(is_inside)
                    .count() as u64,
                size => size,
            };
            start..start.saturating_add(size)
        });
        let mut ranges: Vec<_> = ranges.collect();
        ranges.sort_by_key(|range| (range.start, std::cmp::Reverse(range.end)));
        ranges.dedup_by_key(|range| range.start);
        ranges
    }

    fn report_problems(&self) {
        let files = [&self.file].into_iter().chain(&self.debug_file);
        files.flat_map(ElfFile::warnings).for_each(warn);
    }
}

/// Whether a symbol is that function, or a part, clone or version of it such as `name.cold`.
pub fn is_called(symbol: &[u8], name: &str) -> bool {
    let is_of = |text: &[u8]| {
        matches!(
            text.strip_prefix(name.as_bytes()),
            Some([] | [b'.' | b'@', ..])
        )
    };
    is_of(symbol) || is_of(demangle(symbol).as_bytes())
}
