//! The symbols of one ELF file.

use std::cmp::Reverse;
use std::fmt;
use std::sync::OnceLock;

use unspool::Arch;
use unspool_elf::{Binary, Binding, ElfFile, SymbolKind};

use crate::plt::Plt;
use crate::{Symbol, demangle};

/// How many symbols below an address are looked at for one that holds it, or for aliases.
/// A linker that folds identical code gives some hundreds of names to an empty function.
const MAX_ALIASES: usize = 1024;
/// How many labels or nested functions may lie between an address and the start of its function.
const MAX_NESTED: usize = 16;

/// The function names of an ELF file, from `.symtab`, `.dynsym`, its debug file, `.gnu_debugdata`
/// and its PLT. No name is read until it is looked up.
pub struct SymbolTable {
    file: ElfFile,
    /// The file with the fullest `.symtab`.
    full: ElfFile,
    /// By address, and at one address as perf reads them: `.symtab` in its order, then `.dynsym`.
    entries: Vec<Entry>,
    plt: OnceLock<Plt>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    address: u64,
    is_dynamic: bool,
    index: u32,
}

impl SymbolTable {
    /// Indexes a file, with its separate debug file if it has one.
    pub fn new(file: &ElfFile, debug_file: Option<&ElfFile>) -> Self {
        let has_symbols = |file: &&ElfFile| file.symbols().next().is_some();
        let full = debug_file
            .into_iter()
            .chain([file])
            .find(has_symbols)
            .or_else(|| file.mini_debug_file());
        let full = full.unwrap_or(file);
        let thumb_bit = u64::from(file.arch() == Some(Arch::Arm));
        let text_end = file.section_range(".text").map(|text| text.end);
        let entry = |symbol: unspool_elf::Symbol<'_>, is_dynamic| {
            let address = match symbol.kind() {
                SymbolKind::Function => symbol.address() & !thumb_bit,
                // `$x` and its like mark the kind of instruction; `.L` is the assembler's own.
                SymbolKind::Label
                    if !matches!(symbol.name(), [] | [b'$', ..] | [b'.', b'L', ..]) =>
                {
                    symbol.address()
                }
                SymbolKind::Object if text_end.is_some() && symbol.section_end() == text_end => {
                    symbol.address()
                }
                _ => return None,
            };
            Some(Entry {
                address,
                is_dynamic,
                index: symbol.index(),
            })
        };
        let mut entries: Vec<_> = full
            .symbols()
            .filter_map(|symbol| entry(symbol, false))
            .collect();
        entries.extend(
            file.dynamic_symbols()
                .filter_map(|symbol| entry(symbol, true)),
        );
        entries.sort_unstable();
        Self {
            file: file.clone(),
            full: full.clone(),
            entries,
            plt: OnceLock::new(),
        }
    }

    /// Finds a binary's file and debug file and indexes them. `None` if the file cannot be had.
    pub fn of_binary(binary: &Binary) -> Option<Self> {
        let file = binary.file()?;
        Some(Self::new(file, binary.debug_file()))
    }

    /// The function at a module address, which [`ElfFile::address_of`] gives for a file offset.
    /// Among several names for it, the choice is perf's. A PLT stub is `name@plt`.
    pub fn lookup(&self, address: u64) -> Option<Symbol<'_>> {
        self.defined(address).or_else(|| {
            let resolver_name = |resolver| self.defined(resolver).map(|symbol| symbol.name());
            self.plt
                .get_or_init(|| Plt::new(&self.file, resolver_name))
                .lookup(address)
        })
    }

    fn defined(&self, address: u64) -> Option<Symbol<'_>> {
        let below = &self.entries[..self
            .entries
            .partition_point(|entry| entry.address <= address)];
        let below = &below[below.len().saturating_sub(MAX_ALIASES)..];
        let mut groups = below
            .chunk_by(|a, b| a.address == b.address)
            .rev()
            .take(MAX_NESTED)
            .peekable();
        let nearest = *groups.peek()?;
        let holds = |entry: &Entry| {
            self.read(entry)
                .is_some_and(|symbol| address - entry.address < symbol.size())
        };
        // A symbol of unknown size reaches to the next one, but not out of its section.
        let may_hold = |entry: &Entry| {
            self.read(entry)
                .is_some_and(|symbol| symbol.size() == 0 && symbol.section_end() > Some(address))
        };
        let group = groups.find(|group| group.iter().any(holds));
        let group = group.or_else(|| nearest.iter().all(may_hold).then_some(nearest))?;
        Some(Symbol::new(
            self.best_name(group)?,
            address - group[0].address,
        ))
    }

    /// perf's `choose_best_symbol`. It runs after `symbols__fixup_end`, which has given a size to
    /// the last symbol at each address, and after demangling.
    fn best_name(&self, aliases: &[Entry]) -> Option<&[u8]> {
        let ranked = aliases
            .chunk_by(|a, b| a.is_dynamic == b.is_dynamic)
            .flat_map(|table| {
                table.iter().filter_map(move |entry| {
                    let symbol = self.read(entry)?;
                    let has_size = symbol.size() != 0 || Some(entry) == table.last();
                    let (is_weak, is_global) = (
                        symbol.binding() == Binding::Weak,
                        symbol.binding() == Binding::Global,
                    );
                    Some((
                        (
                            has_size,
                            symbol.kind() != SymbolKind::Label,
                            !is_weak,
                            is_global,
                        ),
                        symbol,
                    ))
                })
            });
        let best = ranked.clone().map(|(rank, _)| rank).max()?;
        let mut names = ranked
            .filter(|(rank, _)| *rank == best)
            .map(|(_, symbol)| symbol.name());
        let first = names.next()?;
        let mut others = names.filter(|&name| name != first).peekable();
        if others.peek().is_none() {
            return Some(first);
        }
        [first].into_iter().chain(others).min_by_key(|name| {
            let name = demangle(name);
            (
                name.bytes().take_while(|&byte| byte == b'_').count(),
                Reverse(name.len()),
            )
        })
    }

    fn read(&self, entry: &Entry) -> Option<unspool_elf::Symbol<'_>> {
        if entry.is_dynamic {
            self.file.dynamic_symbol(entry.index)
        } else {
            self.full.symbol(entry.index)
        }
    }
}

impl fmt::Debug for SymbolTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SymbolTable")
            .field("symbols", &self.entries.len())
            .finish_non_exhaustive()
    }
}
