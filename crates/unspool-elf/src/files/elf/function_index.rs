//! The functions of a large symbol table by address, without sorting them or reading their names.
//!
//! A walk asks for a few dozen of the 100,000 functions in a binary such as node. So one pass chains the symbols
//! into buckets by address. A lookup compares the handful in a bucket, and reads the name of the one that it finds.

use std::hint::select_unpredictable;
use std::ops::Range;

use object::read::elf::Sym;
use object::{LittleEndian, elf, pod};
use unspool::internal::{Check, FunctionIndex, prefetch};
use unspool::{Function, Role};

use super::roles::role_of;
use super::symbols::{KeptTable, Table};
use super::{Binding, ElfSymbol, SymbolKind};

/// A table with no more symbols than this is read at once.
const SMALL_TABLE: usize = 256;
/// So is a bucket with more than this, which bounds the cost of a lookup. Folded functions have hundreds of aliases.
const MAX_BUCKET: u32 = 256;
/// A bucket has this many symbols on average, or up to twice as many.
const MEAN_BUCKET: usize = 4;

#[derive(Debug)]
pub(super) struct Index(Vec<Buckets>);

impl Index {
    /// Indexes tables whose functions mostly lie in `code`. Those that it leaves out are added to `listed`, and a
    /// lookup gives the right answer only together with them.
    pub fn new<'a>(
        tables: impl Iterator<Item = Table<'a>>,
        code: Range<u64>,
        listed: &mut Vec<Function>,
    ) -> Option<Self> {
        let mut indexed = Vec::new();
        for table in tables {
            if (SMALL_TABLE + 1..u32::MAX as usize).contains(&table.len()) {
                indexed.extend(Buckets::new(table, &code, listed));
            } else {
                listed.extend(table.defined().filter_map(function_of));
            }
        }
        (!indexed.is_empty()).then_some(Self(indexed))
    }
}

impl FunctionIndex for Index {
    fn last_up_to(&self, address: u64) -> Option<Function> {
        let found = self
            .0
            .iter()
            .filter_map(|it| it.last_up_to(address).filter(|_| it.is_unchanged()));
        found.reduce(Function::later)
    }

    fn start_after(&self, address: u64) -> Option<u64> {
        self.0
            .iter()
            .filter_map(|it| it.start_after(address).filter(|_| it.is_unchanged()))
            .min()
    }
}

/// One table's symbols of type `FUNC` or `GNU_IFUNC`. They go by their numbers in the table, which are never zero.
#[derive(Debug)]
struct Buckets {
    table: KeptTable,
    /// The first bucket's address, and the log of the size of each. The first and the last also take what lies beyond.
    low: u64,
    shift: u32,
    /// The first symbol in each, or zero, and how many it has.
    heads: Vec<[u32; 2]>,
    /// For each symbol the next in its bucket, or zero.
    next: Vec<u32>,
}

impl Buckets {
    fn new(table: Table<'_>, code: &Range<u64>, listed: &mut Vec<Function>) -> Option<Self> {
        let span = code.end - code.start;
        let shift = (span / (table.len() / MEAN_BUCKET) as u64).max(1).ilog2() + 1;
        let mut buckets = Self {
            table: table.keep(),
            low: code.start,
            shift,
            heads: vec![[0; 2]; (span >> shift) as usize + 2],
            next: vec![0; table.len()],
        };
        match table.file.layout().is_64 {
            true => buckets.fill::<elf::Sym64<LittleEndian>>(table, listed),
            false => buckets.fill::<elf::Sym32<LittleEndian>>(table, listed),
        }?;
        for bucket in 0..buckets.heads.len() {
            if buckets.heads[bucket][1] > MAX_BUCKET {
                // Their names lie all over the file.
                (buckets.members(bucket)).for_each(|it| prefetch::line(it.strings.as_ptr()));
                listed.extend(buckets.members(bucket).filter_map(function_of));
                buckets.heads[bucket] = [0; 2];
            }
        }
        let is_any_left = (0..buckets.heads.len()).any(|bucket| buckets.is_used(bucket));
        is_any_left.then_some(buckets)
    }

    /// Only little-endian files have modules.
    #[inline(never)] // Within its caller, the loop would not fit the registers.
    fn fill<S: Sym<Endian = LittleEndian>>(
        &mut self,
        table: Table<'_>,
        listed: &mut Vec<Function>,
    ) -> Option<()> {
        let (symbols, _) = pod::slice_from_bytes::<S>(table.entries, table.len()).ok()?;
        // Other symbols go to the last bucket, which is then dropped, as a branch on their type would be mispredicted.
        let (others, low, shift) = (self.heads.len() - 1, self.low, self.shift);
        let buckets = &mut self.heads[..];
        let next = &mut self.next[..symbols.len()];
        for (number, symbol) in (1..).zip(symbols.get(1..)?) {
            // The processor does not fetch ahead across pages.
            prefetch::line(std::ptr::from_ref(symbol).wrapping_add(64).cast());
            let (kind, section) = (symbol.st_type(), symbol.st_shndx(LittleEndian));
            let is_function = ((kind == elf::STT_FUNC) | (kind == elf::STT_GNU_IFUNC))
                & (section != elf::SHN_UNDEF)
                & (section != elf::SHN_ABS);
            let own = bucket_of(symbol.st_value(LittleEndian).into(), low, shift, others);
            let [head, size] = &mut buckets[select_unpredictable(is_function, own, others)];
            (next[number], *head, *size) = (*head, number as u32, *size + 1);
            if kind == elf::STT_NOTYPE {
                add_label(table, number, listed);
            }
        }
        self.heads.truncate(others);
        Some(())
    }

    fn is_used(&self, bucket: usize) -> bool {
        self.heads[bucket][0] != 0
    }

    /// Whether what was just read can be trusted. A separate debug file may be overwritten while its binary is not.
    fn is_unchanged(&self) -> bool {
        !self.table.get().file.data().has_changed(Check::Memory)
    }

    #[inline(always)]
    fn members(&self, bucket: usize) -> impl Iterator<Item = ElfSymbol<'_>> {
        let (table, mut number) = (self.table.get(), self.heads[bucket][0] as usize);
        std::iter::from_fn(move || {
            let symbol = table.get(number).filter(|_| number != 0)?;
            number = self.next[number] as usize;
            Some(symbol)
        })
    }

    fn last_up_to(&self, address: u64) -> Option<Function> {
        let own = bucket_of(address, self.low, self.shift, self.heads.len());
        let mut buckets = (0..own + 1).rev().filter(|&bucket| self.is_used(bucket));
        buckets.find_map(|bucket| {
            let starts = self.members(bucket).map(|it| it.module_address());
            let last = starts.filter(|&start| start <= address).max()?;
            let aliases = self
                .members(bucket)
                .filter(|it| it.module_address() == last);
            aliases.filter_map(function_of).reduce(Function::later)
        })
    }

    fn start_after(&self, address: u64) -> Option<u64> {
        let own = bucket_of(address, self.low, self.shift, self.heads.len());
        let mut buckets = (own..self.heads.len()).filter(|&bucket| self.is_used(bucket));
        buckets.find_map(|bucket| {
            let starts = self.members(bucket).map(|it| it.module_address());
            starts.filter(|&start| start > address).min()
        })
    }
}

#[inline(always)]
fn bucket_of(address: u64, low: u64, shift: u32, count: usize) -> usize {
    let (bucket, last) = (address.saturating_sub(low) >> shift, count as u64 - 1);
    select_unpredictable(bucket < last, bucket, last) as usize
}

/// Only its name tells whether a label is a function, so labels are not indexed.
#[inline(never)]
fn add_label(table: Table<'_>, number: usize, listed: &mut Vec<Function>) {
    listed.extend(
        table
            .get(number)
            .filter(ElfSymbol::is_defined)
            .and_then(function_of),
    );
}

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

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::ElfFile;

    fn by_start<'a>(symbols: impl Iterator<Item = ElfSymbol<'a>>) -> BTreeMap<u64, Function> {
        let mut all = BTreeMap::new();
        for (start, function) in
            symbols.filter_map(|it| Some((it.module_address(), function_of(it)?)))
        {
            let kept = all.entry(start).or_insert(function);
            *kept = kept.later(function);
        }
        all
    }

    #[test]
    fn the_index_and_the_list_together_answer_as_the_sorted_table_does() {
        let file = ElfFile::open(std::env::current_exe().unwrap()).unwrap();
        let (table, text) = (file.symtab().unwrap(), file.section_range(".text").unwrap());
        let all = by_start(table.defined());
        // Given half of the code, it finds the first bucket crowded.
        for (code, least_listed) in [
            (text.clone(), 0),
            (text.start.midpoint(text.end)..text.end, 257),
        ] {
            let mut listed = Vec::new();
            let index = Index::new([table].into_iter(), code, &mut listed).unwrap();
            assert!((least_listed..all.len()).contains(&listed.len()));

            listed.sort_by_key(|&function| function.module_address());
            for address in all
                .keys()
                .flat_map(|&at| [at.saturating_sub(1), at, at + 1])
                .chain([0, u64::MAX])
            {
                let after = listed.partition_point(|&it| it.module_address() <= address);
                let aliases = listed[..after]
                    .chunk_by(|&a, &b| a.module_address() == b.module_address())
                    .next_back();
                let last = aliases
                    .into_iter()
                    .flatten()
                    .copied()
                    .chain(index.last_up_to(address));
                let expected = all
                    .range(..=address)
                    .next_back()
                    .map(|(_, &function)| function);
                assert_eq!(last.reduce(Function::later), expected, "{address:#x}");
                let next = listed.get(after).map(Function::module_address).into_iter();
                let expected = all
                    .range(address..)
                    .map(|(&at, _)| at)
                    .find(|&at| at > address);
                assert_eq!(
                    next.chain(index.start_after(address)).min(),
                    expected,
                    "{address:#x}"
                );
            }
        }
    }
}
