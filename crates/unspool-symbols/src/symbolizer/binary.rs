//! Names in a binary.
//!
//! To add a kind of inlined calls and lines, implement [`Sources`] for its table, and add a line to
//! [`SOURCES`].

mod folded;

use unspool::internal::Check;
use unspool_elf::internal::{index_bytes, with_sigbus_unblocked};
use unspool_elf::{Binary, BinaryFile, ElfFile, GoProgram, Symbol};

use self::folded::described_symbol;
use super::{Detail, Symbolizer};
use crate::demangle;
use crate::names::{Function, Lookup, Names, Sources, Strings};
#[cfg(feature = "source")]
use crate::source::SourceTable;

/// Reads one kind of table, if the binary has it.
type Load = fn(&Binary) -> Option<Box<dyn Sources>>;

/// The first table that knows an address describes it. A later one is read only when it is asked.
const SOURCES: &[Load] = &[
    #[cfg(feature = "source")]
    |binary| Some(Box::new(SourceTable::of_binary(binary)?)),
    |binary| Some(Box::new(binary.file()?.go_program()?)),
];

impl Sources for GoProgram {
    fn functions(
        &self,
        lookup: &Lookup<'_>,
        strings: &mut Strings,
        found: &mut Vec<Function>,
    ) -> Option<Symbol<'_>> {
        let calls = self
            .calls_at(lookup.module_address)
            .take(if lookup.with_inlined { usize::MAX } else { 1 });
        found.extend(calls.map(|(name, file, line)| Function {
            name: Some(strings.name(name)),
            file: Some(strings.path(file)),
            line: Some(line),
        }));
        None
    }
}

/// The tables of one binary.
pub(super) struct BinaryTables {
    /// With its debug file. It keeps the index of symbols.
    file: BinaryFile,
    /// The outer `None` means not read yet.
    sources: [Option<Option<Box<dyn Sources>>>; SOURCES.len()],
}

impl Symbolizer {
    /// Names the byte at this offset in a binary's file.
    pub fn in_binary(&mut self, binary: &Binary, file_offset: u64) -> Names {
        // A symbol alone is found about as fast as a cached answer.
        if self.detail == Detail::Symbols {
            return with_sigbus_unblocked(|| self.look_up_if_unchanged(binary, file_offset));
        }
        let key = (binary.id(), file_offset);
        self.strings.answer(key).unwrap_or_else(|| {
            let names = with_sigbus_unblocked(|| self.look_up_if_unchanged(binary, file_offset));
            self.strings.keep_answer(key, names.clone());
            names
        })
    }

    /// For the C library, whose callers have no `Binaries`: the warnings of the files that names have come from.
    #[doc(hidden)]
    pub fn file_warnings(&self) -> Vec<String> {
        let tables = self.binaries.iter();
        tables.flat_map(|tables| tables.file.warnings()).collect()
    }

    /// A file that has been overwritten gives no names, as they would be another program's.
    fn look_up_if_unchanged(&mut self, binary: &Binary, file_offset: u64) -> Names {
        let files = [
            binary.contents().map(BinaryFile::data),
            binary.debug_file().map(ElfFile::data),
        ];
        let has_changed = |check| files.iter().flatten().any(|data| data.has_changed(check));
        let names = (!has_changed(Check::Recent)).then(|| self.look_up(binary, file_offset));
        (names.filter(|_| !has_changed(Check::Memory)))
            .unwrap_or_else(|| self.unnamed(binary.identity().path(), file_offset))
    }

    fn look_up(&mut self, binary: &Binary, file_offset: u64) -> Names {
        let mut names = self.unnamed(binary.identity().path(), file_offset);
        let Some(contents) = binary.contents() else {
            return names;
        };
        let address = contents.module_address_of(file_offset);
        let Some((address, id)) = address.and_then(|at| Some((at, binary.contents_id()?))) else {
            return names;
        };
        let (detail, strings) = (self.detail, &mut self.strings);
        let BinaryTables { file, sources } = self.binaries.get(id, || {
            let (file, sources) = (
                contents.with_debug_file(binary.debug_file()),
                Default::default(),
            );
            let bytes = index_bytes(&file, detail != Detail::Symbols);
            (BinaryTables { file, sources }, bytes)
        });
        let chosen = file.symbol_at(address, demangle);
        names.set_symbol(chosen, strings);
        if detail == Detail::Symbols || has_linked_changed(sources) {
            return names;
        }
        let has_alias = |chosen: Symbol<'_>| {
            file.alias_at(address, |name| name != chosen.name())
                .is_some()
        };
        let lookup = Lookup {
            module_address: address,
            with_inlined: detail == Detail::Inlined,
            with_owner: chosen.is_none_or(has_alias),
            symbol_start: &|at| at.checked_sub(file.alias_at(at, |_| true)?.offset()),
        };
        for (table, load) in sources.iter_mut().zip(SOURCES) {
            let Some(table) = table.get_or_insert_with(|| load(binary)).as_deref() else {
                continue;
            };
            let found = &mut self.found;
            let owner = table.functions(&lookup, strings, found);
            if let Some(Function {
                file: path, line, ..
            }) = found.pop()
            {
                names.inlined = (!found.is_empty()).then(|| found.drain(..).collect());
                (names.function.file, names.function.line) = (path, line);
                let described = match chosen.zip(owner) {
                    Some((chosen, owner)) => {
                        described_symbol(file, table, address, chosen.name(), owner.name())
                    }
                    None => owner,
                };
                names.set_symbol(described, strings);
                break;
            }
        }
        if has_linked_changed(sources) {
            return Names::new(names.dso, file_offset);
        }
        names
    }
}

fn has_linked_changed(sources: &[Option<Option<Box<dyn Sources>>>]) -> bool {
    sources
        .iter()
        .flatten()
        .flatten()
        .any(|table| table.has_linked_changed())
}
