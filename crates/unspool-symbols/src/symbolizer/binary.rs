//! Names in a binary.
//!
//! To add a kind of names, implement [`Symbols`] or [`Sources`] for its table, and add a line to
//! [`SYMBOLS`] or [`SOURCES`].

mod folded;

use unspool_elf::{Binary, ForeignFile};

use self::folded::described_symbol;
use super::{Detail, Function, Names, Symbolizer};
use crate::go::GoNames;
use crate::symbol::Visit;
use crate::{Symbol, SymbolTable};

/// A table that names the function whose code lies at a module address.
trait Symbols: Send {
    fn symbol(&self, module_address: u64) -> Option<Symbol<'_>>;

    /// Among the several symbols that may start where that one does, one that is `wanted`.
    fn alias(&self, _module_address: u64, _wanted: &dyn Fn(&[u8]) -> bool) -> Option<Symbol<'_>> {
        None
    }
}

/// A table of inlined calls and lines.
trait Sources: Send {
    /// Visits the functions at a module address, from the innermost to the one whose code it is.
    fn functions(&self, module_address: u64, visit: Visit<'_>);

    /// The name of the last of those, if the table can differ from the symbols in that.
    fn owner(&self, _module_address: u64) -> Option<&[u8]> {
        None
    }

    /// Whether a function of this name may have been written, as against an alias of another.
    fn may_define(&self, _name: &[u8]) -> bool {
        true
    }
}

/// Reads one kind of table, if the binary has it.
type Load<T> = fn(&Binary) -> Option<Box<T>>;

/// The first table that knows an address names it. A later one is read only when it is asked.
const SYMBOLS: &[Load<dyn Symbols>] = &[
    // Before the dynamic symbols, of which one with no size would claim all that follows it.
    |binary| {
        let stripped = binary.file().filter(|file| file.symbols().next().is_none());
        Some(Box::new(GoNames::new(stripped?)?))
    },
    |binary| Some(Box::new(SymbolTable::of_binary(binary)?)),
    |binary| Some(Box::new(binary.foreign_file()?.clone())),
];

/// The same for inlined calls and lines.
const SOURCES: &[Load<dyn Sources>] = &[
    #[cfg(feature = "source")]
    |binary| Some(Box::new(crate::SourceTable::of_binary(binary)?)),
    |binary| Some(Box::new(GoNames::new(binary.file()?)?)),
];

impl Symbols for SymbolTable {
    fn symbol(&self, module_address: u64) -> Option<Symbol<'_>> {
        self.lookup(module_address)
    }

    fn alias(&self, module_address: u64, wanted: &dyn Fn(&[u8]) -> bool) -> Option<Symbol<'_>> {
        self.aliases(module_address)
            .find(|symbol| wanted(symbol.name()))
    }
}

impl Symbols for ForeignFile {
    fn symbol(&self, module_address: u64) -> Option<Symbol<'_>> {
        let (name, range) = self.symbol_at(module_address)?;
        Some(Symbol::new(name, module_address - range.start))
    }
}

#[cfg(feature = "source")]
impl Sources for crate::SourceTable {
    fn functions(&self, module_address: u64, visit: Visit<'_>) {
        self.visit(module_address, visit);
    }

    fn owner(&self, module_address: u64) -> Option<&[u8]> {
        self.owner(module_address)
    }

    fn may_define(&self, name: &[u8]) -> bool {
        self.may_define(name)
    }
}

/// What tables are kept by: the contents of a binary and its debug file, which many paths may share, or
/// else the binary's own id.
pub(super) type Contents = Result<(usize, Option<usize>), u64>;

fn contents_of(binary: &Binary) -> Contents {
    binary.contents_id().ok_or(binary.id())
}

impl Symbols for GoNames {
    fn symbol(&self, module_address: u64) -> Option<Symbol<'_>> {
        self.lookup(module_address)
    }
}

impl Sources for GoNames {
    fn functions(&self, module_address: u64, visit: Visit<'_>) {
        for (name, file, line) in self.calls(module_address) {
            visit(Some(name), Some(&String::from_utf8_lossy(file)), Some(line));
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
        let Some(address) = binary.module_address_of(file_offset) else {
            return names;
        };
        let tables = self.binaries.get(contents_of(binary), || {
            let files = [binary.file(), binary.debug_file()].into_iter().flatten();
            let bytes = files.map(|file| file.table_bytes(self.detail != Detail::Symbols));
            (
                BinaryTables::default(),
                bytes.fold(0, usize::saturating_add),
            )
        });
        let (detail, strings) = (self.detail, &mut self.strings);
        let chosen = each(&mut tables.symbols, SYMBOLS, binary)
            .find_map(|table| Some((table, table.symbol(address)?)));
        names.set_symbol(chosen.map(|(_, symbol)| symbol), strings);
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
                let described = chosen.and_then(|(symbols, symbol)| {
                    described_symbol(symbols, table, address, symbol.name())
                });
                if described.is_some() {
                    names.set_symbol(described, strings);
                }
                break;
            }
        }
        names
    }
}
