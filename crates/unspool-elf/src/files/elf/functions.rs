//! Where functions start, from everything in a file that tells.

use unspool::{Function, Role};

use super::roles::role_of;
use super::{Binding, ElfFile, ElfSymbol, SymbolKind};

/// The sections whose first byte is entered by a call, or by a jump that stands for one. `.plt` is
/// not among them: its first stub is entered with more than a return address on the stack.
const ENTERED_SECTIONS: [&str; 5] = [".init", ".fini", ".plt.sec", ".plt.got", ".iplt"];

impl ElfFile {
    pub(super) fn functions(&self, debug_file: Option<&Self>) -> Vec<Function> {
        let tables = [Some(self), debug_file, self.mini_debug_file()]
            .into_iter()
            .flatten();
        let mut functions = Vec::new();
        // `for_each` runs a flattened iterator as plain loops.
        let mut add = |symbol| functions.extend(function_of(symbol));
        tables.flat_map(Self::symbols).for_each(&mut add);
        if !self.has_all_symbols() {
            self.dynamic_symbols().for_each(add);
        }

        let sections = ENTERED_SECTIONS
            .iter()
            .filter_map(|name| self.section_range(name));
        let starts = sections
            .filter(|range| !range.is_empty())
            .map(|range| range.start);
        let starts = starts
            .chain(self.dynamic().initializers())
            .chain(self.entry_point());
        let starts = starts.filter(|&address| !self.bytes_at(address).is_empty());
        functions.extend(starts.map(|address| Function::new(address, 0)));

        // A call through one of these slots does not come back.
        let fatal = self
            .imports()
            .filter(|import| role_of(import.strings, Binding::Global) == Role::NoReturn);
        let word = self.layout().word_size() as u64;
        functions.extend(
            fatal.map(|import| Function::new(import.slot(), word).with_role(Role::NoReturn)),
        );
        functions
    }
}

#[inline]
fn function_of(symbol: ElfSymbol<'_>) -> Option<Function> {
    let kind = symbol.kind();
    if !matches!(kind, SymbolKind::Function | SymbolKind::Label) {
        return None;
    }
    let role = role_of(symbol.strings, symbol.binding());
    // A label may lie anywhere in a function, and linkers put some at the ends of sections.
    let is_entry = kind == SymbolKind::Function
        || role != Role::Ordinary
        || symbol.size() > 0 && symbol.binding() != Binding::Local;
    is_entry.then(|| Function::new(symbol.module_address(), symbol.size()).with_role(role))
}
