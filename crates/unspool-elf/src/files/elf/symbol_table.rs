//! An index from module addresses to the names of functions.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use unspool::{Arch, Module};

use super::plt::Plt;
use super::symbols::{KeptTable, Table};
use super::{Binding, ElfFile, ElfSymbol, SymbolKind};
use crate::files::lock;
use crate::{Demangle, Symbol};

/// How many symbols below an address are looked at for one that holds it, or for aliases.
/// A linker that folds identical code gives some hundreds of names to an empty function.
const MAX_ALIASES: usize = 1024;
/// How many labels or nested functions may lie between an address and the start of its function.
const MAX_NESTED: usize = 16;

/// The function names of an ELF file, from `.symtab`, `.dynsym`, its debug file, `.gnu_debugdata`
/// and its PLT. No name is read until it is looked up.
pub(super) struct SymbolTable {
    file: ElfFile,
    symtab: Index,
    /// Nearly always it repeats `.symtab`, so it is indexed only if that has no answer.
    dynsym: OnceLock<Index>,
    plt: OnceLock<Plt>,
    /// Its unwind tables and code, which show where a symbol of unknown size ends.
    module: OnceLock<Option<Module>>,
    /// Those ends, by the start.
    ends: Mutex<HashMap<u64, u64>>,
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
        Self {
            file: file.clone(),
            symtab: Index::new(full, full.symtab()),
            dynsym: OnceLock::new(),
            plt: OnceLock::new(),
            module: OnceLock::new(),
            ends: Mutex::default(),
        }
    }

    /// The function at a module address. Among several names for it, the choice is perf's.
    pub fn lookup(&self, address: u64, demangle: Demangle) -> Option<Symbol<'_>> {
        self.defined(address, demangle).or_else(|| {
            let resolver_name = |resolver| Some(self.defined(resolver, demangle)?.name());
            self.plt
                .get_or_init(|| Plt::new(&self.file, resolver_name))
                .lookup(address)
        })
    }

    /// The addresses of a symbol. One of unknown size reaches as far as lookups give its name.
    pub fn range_of(&self, symbol: &ElfSymbol<'_>) -> Range<u64> {
        let start = symbol.module_address() & !u64::from(self.file.arch() == Some(Arch::Arm));
        let is_inside = |&offset: &u64| {
            let found = self.holding(start.wrapping_add(offset));
            found.is_some_and(|(_, aliases)| aliases[0].address == start)
        };
        let size = match symbol.size() {
            0 => (0..self.file.bytes_at(start).len() as u64)
                .take_while(is_inside)
                .count() as u64,
            size => size,
        };
        start..start.saturating_add(size)
    }

    /// The symbols of `.symtab` that start where the function at a module address does.
    pub fn aliases(&self, address: u64) -> impl Iterator<Item = Symbol<'_>> {
        let entries = self.symtab.holding(address).unwrap_or_default();
        entries.iter().filter_map(move |entry| {
            Some(Symbol::new(
                self.symtab.symbol(entry)?.name(),
                address - entry.address,
            ))
        })
    }

    fn defined(&self, address: u64, demangle: Demangle) -> Option<Symbol<'_>> {
        let (index, aliases) = self.holding(address)?;
        index.best(aliases, address, demangle)
    }

    /// The symbols of the function at an address, and the table that they are in.
    fn holding(&self, address: u64) -> Option<(&Index, &[Entry])> {
        if let Some(aliases) = self.symtab.holding(address) {
            return Some((&self.symtab, aliases));
        }
        let dynsym = self
            .dynsym
            .get_or_init(|| Index::new(&self.file, self.file.dynamic_table()));
        if let Some(aliases) = dynsym.holding(address) {
            return Some((dynsym, aliases));
        }
        // A symbol of unknown size reaches at most to the next one, and not out of its section.
        let nearest = [dynsym, &self.symtab]
            .into_iter()
            .filter_map(|index| Some((index, index.below(address).next()?)));
        let (index, aliases) = nearest.max_by_key(|(_, aliases)| aliases[0].address)?;
        let may_hold = |entry: &Entry| {
            entry.size == 0
                && index.symbol(entry).and_then(|symbol| symbol.section_end()) > Some(address)
        };
        let is_held =
            aliases.iter().all(may_hold) && address < self.end_of(aliases[0].address, dynsym);
        is_held.then_some((index, aliases))
    }

    /// Where another function begins after the symbol at `start`. In a stripped library, many that
    /// have no symbol can follow a label of assembly.
    fn end_of(&self, start: u64, dynsym: &Index) -> u64 {
        let Some(module) = self.module.get_or_init(|| self.file.module()) else {
            return u64::MAX;
        };
        let mut ends = lock(&self.ends);
        *ends.entry(start).or_insert_with(|| {
            let next = dynsym.next_after(start).min(self.symtab.next_after(start));
            unspool::internal::function_end(module, start, next)
        })
    }
}

/// The code symbols of one table.
struct Index {
    table: Option<KeptTable>,
    sorted: Sorted,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    address: u64,
    size: u32,
    index: u32,
}

impl Index {
    fn new(file: &ElfFile, table: Option<Table<'_>>) -> Self {
        let thumb_bit = u64::from(file.arch() == Some(Arch::Arm));
        let text_end = file.section_range(".text").map(|text| text.end);
        let mut entries = Vec::with_capacity(table.map_or(0, Table::len));
        for symbol in table.into_iter().flat_map(Table::defined) {
            let address = match symbol.kind() {
                SymbolKind::Function => symbol.module_address() & !thumb_bit,
                // `$x` and its like mark the kind of instruction; `.L` is the assembler's own.
                SymbolKind::Label
                    if !matches!(symbol.name(), [] | [b'$', ..] | [b'.', b'L', ..]) =>
                {
                    symbol.module_address()
                }
                SymbolKind::Object if text_end.is_some() && symbol.section_end() == text_end => {
                    symbol.module_address()
                }
                _ => continue,
            };
            entries.push(Entry {
                address,
                size: symbol.size().try_into().unwrap_or(u32::MAX),
                index: symbol.index(),
            });
        }
        Self {
            table: table.map(Table::keep),
            sorted: Sorted::new(&entries),
        }
    }

    fn symbol(&self, entry: &Entry) -> Option<ElfSymbol<'_>> {
        self.table.as_ref()?.get().get(entry.index as usize)
    }

    /// The symbols at each address up to this one, the nearest first.
    fn below(&self, address: u64) -> impl Iterator<Item = &[Entry]> {
        let end = self.sorted.count_up_to(address);
        self.sorted.entries[end.saturating_sub(MAX_ALIASES)..end]
            .chunk_by(|a, b| a.address == b.address)
            .rev()
    }

    fn next_after(&self, address: u64) -> u64 {
        (self.sorted.entries.get(self.sorted.count_up_to(address)))
            .map_or(u64::MAX, |entry| entry.address)
    }

    fn holding(&self, address: u64) -> Option<&[Entry]> {
        let holds = |entry: &Entry| address - entry.address < entry.size.into();
        self.below(address)
            .take(MAX_NESTED)
            .find(|aliases| aliases.iter().any(holds))
    }

    /// perf's `choose_best_symbol`. It runs after `symbols__fixup_end`, which has given a size to
    /// the last symbol at each address, and after demangling.
    fn best(&self, aliases: &[Entry], address: u64, demangle: Demangle) -> Option<Symbol<'_>> {
        let last = aliases.last()?;
        let ranked = aliases.iter().filter_map(|entry| {
            let symbol = self.symbol(entry)?;
            let has_size = entry.size != 0 || entry.index == last.index;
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
        });
        let name = if aliases.len() == 1 {
            self.symbol(last)?.name()
        } else {
            let best = ranked.clone().map(|(rank, _)| rank).max()?;
            let names = ranked
                .filter(|(rank, _)| *rank == best)
                .map(|(_, symbol)| symbol.name());
            names.min_by_key(|name| {
                let name = demangle(name);
                (
                    name.bytes().take_while(|&byte| byte == b'_').count(),
                    Reverse(name.len()),
                )
            })?
        };
        Some(Symbol::new(name, address - last.address))
    }
}

/// Functions lie evenly enough that dealing them into buckets by address leaves little to sort, or to search.
struct Sorted {
    /// By address, and at one address in the table's order.
    entries: Vec<Entry>,
    /// The first bucket's address, and the log of the size of each.
    low: u64,
    shift: u32,
    /// Where each bucket ends among the entries.
    ends: Vec<u32>,
}

impl Sorted {
    fn new(unsorted: &[Entry]) -> Self {
        let (low, high) = unsorted.iter().fold((u64::MAX, 0), |(low, high), entry| {
            (entry.address.min(low), entry.address.max(high))
        });
        let span = high.saturating_sub(low);
        let shift = (span / (unsorted.len() as u64 / 2 + 2)).max(1).ilog2();
        let bucket = |entry: &Entry| ((entry.address - low) >> shift) as usize;
        let mut ends = vec![0u32; (span >> shift) as usize + 2];
        unsorted
            .iter()
            .for_each(|entry| ends[bucket(entry) + 1] += 1);
        (1..ends.len()).for_each(|at| ends[at] += ends[at - 1]);
        let mut entries = vec![Entry::default(); unsorted.len()];
        for entry in unsorted {
            entries[ends[bucket(entry)] as usize] = *entry;
            ends[bucket(entry)] += 1;
        }
        for bucket in entries.chunk_by_mut(|a, b| bucket(a) == bucket(b)) {
            bucket.sort_by_key(|entry| entry.address);
        }
        Self {
            entries,
            low,
            shift,
            ends,
        }
    }

    /// How many entries start at or before an address.
    fn count_up_to(&self, address: u64) -> usize {
        let last = self.ends.len() as u64 - 1;
        let bucket = (address.saturating_sub(self.low) >> self.shift).min(last) as usize;
        let start = bucket.checked_sub(1).map_or(0, |it| self.ends[it] as usize);
        let entries = &self.entries[start..self.ends[bucket] as usize];
        start + entries.partition_point(|entry| entry.address <= address)
    }
}
