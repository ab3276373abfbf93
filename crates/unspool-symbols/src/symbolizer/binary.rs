//! Names in a binary.
//!
//! To add a kind of inlined calls and lines, implement [`Sources`] for its table, and add a line to
//! [`SOURCES`].

mod folded;

use std::panic::{self, AssertUnwindSafe};

use smallvec::SmallVec;
use unspool::internal::Check;
use unspool_elf::internal::{index_bytes, with_sigbus_unblocked};
use unspool_elf::{Binary, BinaryFile, ElfFile, GoProgram};

use self::folded::described_symbol;
use super::{Detail, Function, Names, Symbolizer};
use crate::demangle;
#[cfg(feature = "source")]
use crate::source::SourceTable;

/// Takes a function's name as it is stored, its source file and its line.
type Visit<'a, 't> = &'a mut dyn FnMut(Option<&'t [u8]>, Option<&'t [u8]>, Option<u32>);

/// A table of inlined calls and lines.
trait Sources: Send {
    /// Visits the functions at a module address, from the innermost to the one whose code it is.
    fn functions<'t>(&'t self, module_address: u64, visit: Visit<'_, 't>);

    /// The name of the last of those, if the table can differ from the symbols in that.
    fn owner(&self, _module_address: u64) -> Option<&[u8]> {
        None
    }

    /// Whether a function of this name may have been written, as against an alias of another.
    fn may_define(&self, _name: &[u8]) -> bool {
        true
    }

    /// Whether a file that it has read besides the binary and its debug file has been overwritten.
    fn has_linked_changed(&self) -> bool {
        false
    }
}

/// Reads one kind of table, if the binary has it.
type Load = fn(&Binary) -> Option<Box<dyn Sources>>;

/// The first table that knows an address describes it. A later one is read only when it is asked.
const SOURCES: &[Load] = &[
    #[cfg(feature = "source")]
    |binary| Some(Box::new(SourceTable::of_binary(binary)?)),
    |binary| Some(Box::new(binary.file()?.go_program()?)),
];

#[cfg(feature = "source")]
impl Sources for SourceTable {
    fn functions<'t>(&'t self, module_address: u64, visit: Visit<'_, 't>) {
        self.visit(module_address, visit);
    }

    fn owner(&self, module_address: u64) -> Option<&[u8]> {
        self.owner(module_address)
    }

    fn may_define(&self, name: &[u8]) -> bool {
        self.may_define(name)
    }

    fn has_linked_changed(&self) -> bool {
        self.has_linked_changed()
    }
}

impl Sources for GoProgram {
    fn functions<'t>(&'t self, module_address: u64, visit: Visit<'_, 't>) {
        for (name, file, line) in self.calls_at(module_address) {
            visit(Some(name), Some(file), Some(line));
        }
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

    /// A file that has been overwritten gives no names, as they would be another program's. addr2line may even panic
    /// if DWARF that it has indexed changes during the lookup.
    fn look_up_if_unchanged(&mut self, binary: &Binary, file_offset: u64) -> Names {
        let files = [
            binary.contents().map(BinaryFile::data),
            binary.debug_file().map(ElfFile::data),
        ];
        let has_changed = |check| files.iter().flatten().any(|data| data.has_changed(check));
        if !has_changed(Check::Recent) {
            match panic::catch_unwind(AssertUnwindSafe(|| self.look_up(binary, file_offset))) {
                Ok(names) if !has_changed(Check::Memory) => return names,
                Err(panic) if !has_changed(Check::Now) => panic::resume_unwind(panic),
                _ => {}
            }
        }
        self.unnamed(binary.identity().path(), file_offset)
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
        for (table, load) in sources.iter_mut().zip(SOURCES) {
            let Some(table) = table.get_or_insert_with(|| load(binary)).as_deref() else {
                continue;
            };
            let mut found = SmallVec::<[_; 8]>::new();
            table.functions(address, &mut |name, file, line| {
                if detail == Detail::Inlined || found.is_empty() {
                    found.push((name, file, line));
                }
            });
            // The last function is the symbol's own, under whichever name.
            if let Some((&(_, path, line), inlined)) = found.split_last() {
                let function = |&(name, path, line): &(Option<_>, Option<_>, _)| Function {
                    name: name.map(|name| strings.name(name)),
                    file: path.map(|path| strings.path(path)),
                    line,
                };
                names.inlined =
                    (!inlined.is_empty()).then(|| inlined.iter().map(function).collect());
                (names.function.file, names.function.line) =
                    (path.map(|it| strings.path(it)), line);
                let described =
                    chosen.and_then(|symbol| described_symbol(file, table, address, symbol.name()));
                if described.is_some() {
                    names.set_symbol(described, strings);
                }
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
