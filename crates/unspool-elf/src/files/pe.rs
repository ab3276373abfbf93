//! PE files, which a Linux process maps under Wine and .NET.

use std::ops::Range;

use unspool::{Arch, Bytes, Module, Part};
use unspool_pe::PeFile;

use super::any::Format;
use super::{BuildId, Demangle, Symbol};

impl Format for PeFile {
    fn arch(&self) -> Option<Arch> {
        Some(self.arch())
    }

    fn data(&self) -> &Bytes {
        self.data()
    }

    fn build_id(&self) -> Option<BuildId> {
        self.guid().map(|id| BuildId::new(&id))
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
        match part {
            Part::Main => Some(self.module()),
            Part::Debug => Some(self.debug_module()),
            _ => None,
        }
    }

    fn section(&self, name: &str) -> Option<Bytes> {
        self.section(name)
    }
}
