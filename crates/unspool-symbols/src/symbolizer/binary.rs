//! Names in a binary.
//!
//! To add a kind of names, implement [`Symbols`] or [`Sources`] for its table, and add a line to
//! [`SYMBOLS`] or [`SOURCES`].

use unspool_elf::Binary;

use super::{Detail, Function, Names, Symbolizer};
use crate::{Symbol, SymbolTable};

/// A table that names the function whose code lies at a module address.
trait Symbols: Send {
    fn symbol(&self, module_address: u64) -> Option<Symbol<'_>>;
}

/// Takes a function's name as it is stored, its source file and its line.
type Visit<'a> = &'a mut dyn FnMut(Option<&[u8]>, Option<&str>, Option<u32>);

/// A table of inlined calls and lines.
trait Sources: Send {
    /// Visits the functions at a module address, from the innermost to the one whose code it is.
    fn functions(&self, module_address: u64, visit: Visit<'_>);
}

/// Reads one kind of table, if the binary has it.
type Load<T> = fn(&Binary) -> Option<Box<T>>;

/// The first table that knows an address names it. A later one is read only when it is asked.
const SYMBOLS: &[Load<dyn Symbols>] = &[|binary| Some(Box::new(SymbolTable::of_binary(binary)?))];

/// The same for inlined calls and lines.
const SOURCES: &[Load<dyn Sources>] = &[
    #[cfg(feature = "source")]
    |binary| Some(Box::new(crate::SourceTable::of_binary(binary)?)),
];

impl Symbols for SymbolTable {
    fn symbol(&self, module_address: u64) -> Option<Symbol<'_>> {
        self.lookup(module_address)
    }
}

#[cfg(feature = "source")]
impl Sources for crate::SourceTable {
    fn functions(&self, module_address: u64, visit: Visit<'_>) {
        for frame in self.lookup(module_address) {
            visit(frame.name(), frame.file(), frame.line());
        }
    }
}

/// The tables of one binary. The outer `None` means not read yet.
#[derive(Default)]
pub(super) struct BinaryTables {
    symbols: [Option<Option<Box<dyn Symbols>>>; SYMBOLS.len()],
    sources: [Option<Option<Box<dyn Sources>>>; SOURCES.len()],
}

/// The tables that the binary has, each read when the iterator reaches it.
fn each<'a, T: ?Sized>(
    tables: &'a mut [Option<Option<Box<T>>>],
    loads: &'a [Load<T>],
    binary: &'a Binary,
) -> impl Iterator<Item = &'a T> {
    let pairs = tables.iter_mut().zip(loads);
    pairs.filter_map(|(table, load)| table.get_or_insert_with(|| load(binary)).as_deref())
}

impl Symbolizer {
    /// Names the byte at this offset in a binary's file.
    pub fn in_binary(&mut self, binary: &Binary, file_offset: u64) -> Names {
        let mut names = self.unnamed(binary.identity().path(), file_offset);
        let Some(address) = binary
            .file()
            .and_then(|file| file.module_address_of(file_offset))
        else {
            return names;
        };
        let tables = self.binaries.get(binary.id(), BinaryTables::default);
        let (detail, strings) = (self.detail, &mut self.strings);
        let symbol =
            each(&mut tables.symbols, SYMBOLS, binary).find_map(|table| table.symbol(address));
        names.set_symbol(symbol, strings);
        if detail == Detail::Symbols {
            return names;
        }
        // The last function that a table gives is the symbol's own, under whichever name.
        let mut last = None;
        for table in each(&mut tables.sources, SOURCES, binary) {
            table.functions(address, &mut |name, file, line| {
                if detail == Detail::Lines && last.is_some() {
                    return;
                }
                names.inlined.extend(
                    last.replace(Function {
                        name: name
                            .filter(|_| detail == Detail::Inlined)
                            .map(|name| strings.name(name)),
                        file: file.map(|file| strings.path(file.as_bytes())),
                        line,
                    }),
                );
            });
            if let Some(Function { file, line, .. }) = last {
                (names.function.file, names.function.line) = (file, line);
                break;
            }
        }
        names
    }
}
