//! Where functions start, from everything in a file that tells.

use std::collections::HashSet;

use unspool::{Arch, Function, ModuleBuilder, Role};

use super::function_index::Index;
use super::plt::slots_of_stubs;
use super::roles::role_of;
use super::{Binding, ElfFile};

/// The sections whose first byte is entered by a call, or by a jump that stands for one. `.plt` is
/// not among them: its first stub is entered with more than a return address on the stack.
const ENTERED_SECTIONS: [&str; 5] = [".init", ".fini", ".plt.sec", ".plt.got", ".iplt"];

impl ElfFile {
    pub(super) fn add_functions(
        &self,
        mut module: ModuleBuilder,
        debug_file: Option<&Self>,
    ) -> ModuleBuilder {
        let files = [Some(self), debug_file, self.mini_debug_file()];
        let tables = files.into_iter().flatten().filter_map(Self::symtab);
        let dynamic = self.dynamic_table().filter(|_| !self.has_all_symbols());
        let code = self.code_segments().into_iter();
        let code = code.map(|[_, start, size]| start..start.saturating_add(size));
        let code = code.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        let mut functions = Vec::new();
        if let Some(index) = Index::new(tables.chain(dynamic), code.unwrap_or(0..0), &mut functions)
        {
            module = module.function_index(index);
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
        let mut fatal: Vec<_> = fatal.map(|import| import.slot()).collect();
        // 32-bit x86 stubs find their slots through ebx, whose value the code analysis does not know.
        if self.arch() == Some(Arch::X86) {
            let slots: HashSet<_> = fatal.iter().copied().collect();
            let stubs = slots_of_stubs(self).filter(|(_, slot)| slots.contains(slot));
            fatal.extend(stubs.map(|(stub, _)| stub));
        }
        let word = self.layout().word_size() as u64;
        let fatal = fatal.into_iter().map(|it| Function::new(it, word));
        functions.extend(fatal.map(|it| it.with_role(Role::NoReturn)));
        module.functions(functions)
    }
}
