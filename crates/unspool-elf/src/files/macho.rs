//! Mach-O files, which a Linux process maps under Darling.

use std::ops::Range;

use unspool::{Arch, Bytes, Module, Part};
use unspool_macho::MachOFile;

use super::any::Format;
use super::{BuildId, Demangle, Symbol};

impl Format for MachOFile {
    fn arch(&self) -> Option<Arch> {
        Some(self.arch())
    }

    fn data(&self) -> &Bytes {
        self.data()
    }

    fn build_id(&self) -> Option<BuildId> {
        self.uuid().map(|id| BuildId::new(&id))
    }

    fn module_address_of(&self, file_offset: u64) -> Option<u64> {
        self.module_address_of(file_offset)
    }

    fn symbol_at(&self, address: u64, _: Demangle) -> Option<Symbol<'_>> {
        let symbol = self.symbol_at(address)?;
        Some(Symbol::new(symbol.name(), address - symbol.range().start))
    }

    fn functions(&self, is_wanted: &dyn Fn(&[u8]) -> bool) -> Vec<Range<u64>> {
        let wanted = self.symbols().iter().filter(|it| is_wanted(it.name()));
        wanted.map(|symbol| symbol.range()).collect()
    }

    fn copied_code(&self, load_address: u64) -> Vec<(Range<u64>, u64)> {
        self.code_ranges(load_address).collect()
    }

    fn module(&self, part: Part) -> Option<Module> {
        (part == Part::Main).then(|| self.module())
    }

    fn image_offset(&self) -> u64 {
        self.code_ranges(0).next().map_or(0, |(_, offset)| offset)
    }
}
