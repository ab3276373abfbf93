//! What the sources read: a binary's bytes, functions and tables, by module address.

use alloc::vec::Vec;
use core::ops::Range;

use smallvec::SmallVec;

use super::{CallingConvention, Coverage, Function, Functions, Row, Scratch, Source, Table};
use crate::rule::{Columns, Expression};
use crate::support::id::Counter;
use crate::support::overlap;
use crate::{Arch, Bytes, CodeAddress};

/// Bytes, and the module address of the first.
#[derive(Debug)]
pub(crate) struct Section {
    pub address: u64,
    pub bytes: Bytes,
}

impl Section {
    pub fn new(address: u64, bytes: impl Into<Bytes>) -> Self {
        let bytes = bytes.into();
        Self { address, bytes }
    }

    /// The bytes before and from a module address, if it lies in the section or at its end.
    #[inline]
    pub fn split_at(&self, address: u64) -> Option<(&[u8], &[u8])> {
        let offset = usize::try_from(address.checked_sub(self.address)?).ok()?;
        self.bytes.split_at_checked(offset)
    }
}

/// The contents of one part of a binary. With one section of each kind and one table, it has nothing on the heap.
#[derive(Debug)]
pub(crate) struct Binary {
    /// Equal for two binaries only if their rules are.
    pub id: u64,
    pub arch: Arch,
    pub convention: CallingConvention,
    /// It is a Mach-O file, whose FDEs are written for exceptions only.
    pub has_compact_table: bool,
    pub code: SmallVec<[Section; 1]>,
    pub data: SmallVec<[Section; 1]>,
    pub stubs: Vec<Range<u64>>,
    /// In the order in which they are searched.
    pub tables: SmallVec<[Table; 1]>,
    pub entry_point: Option<u64>,
    /// Whether a process made the code as it ran.
    pub is_generated: bool,
    /// Whether the code may begin in the middle of a function.
    pub is_excerpt: bool,
    pub functions: Functions,
}

impl Binary {
    pub fn new(arch: Arch) -> Self {
        static IDS: Counter = Counter::new();
        Self {
            id: IDS.next(),
            arch,
            convention: CallingConvention::SystemV,
            has_compact_table: false,
            code: SmallVec::new(),
            data: SmallVec::new(),
            stubs: Vec::new(),
            tables: SmallVec::new(),
            entry_point: None,
            is_generated: false,
            is_excerpt: false,
            functions: Functions::default(),
        }
    }

    #[inline]
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// This part by itself.
    #[inline]
    pub fn image(&self) -> Image<'_> {
        Image::new(self, None)
    }
}

/// The main part of a binary and, once it has been asked for, its debug part, seen as one.
#[derive(Clone, Copy)]
pub(crate) struct Image<'a> {
    main: &'a Binary,
    debug: Option<&'a Binary>,
}

impl<'a> Image<'a> {
    #[inline]
    pub fn new(main: &'a Binary, debug: Option<&'a Binary>) -> Self {
        let debug = debug.filter(|debug| debug.arch == main.arch);
        Self { main, debug }
    }

    /// Equal for two images only if they are of the same parts.
    pub fn id(self) -> (u64, u64) {
        (self.main.id, self.debug.map_or(0, |debug| debug.id))
    }

    #[inline]
    pub fn arch(self) -> Arch {
        self.main.arch
    }

    #[inline]
    pub fn convention(self) -> CallingConvention {
        self.main.convention
    }

    #[inline]
    pub fn has_compact_table(self) -> bool {
        self.main.has_compact_table
    }

    /// With its state bits.
    #[inline]
    pub fn entry_point(self) -> Option<u64> {
        self.main.entry_point
    }

    /// The code from `address` to the end of its segment. Empty where there is none.
    #[inline]
    pub fn code(self, address: u64) -> &'a [u8] {
        bytes_from(&self.main.code, address)
    }

    /// The code from the start of its segment up to `address`. Empty where there is none.
    #[inline]
    pub fn code_before(self, address: u64) -> &'a [u8] {
        let sections = self.main.code.iter();
        let mut parts = sections.filter_map(|code| Some(code.split_at(address)?.0));
        parts.find(|before| !before.is_empty()).unwrap_or_default()
    }

    /// The read-only bytes, data or code, from `address` to the end of their segment.
    pub fn data(self, address: u64) -> &'a [u8] {
        bytes_from(self.main.data.iter().chain(&self.main.code), address)
    }

    /// Whether a call ends at `address`, which has its state bits. True where there is no code.
    #[inline]
    pub fn follows_call(self, address: u64) -> bool {
        let facts = self.arch().facts();
        (facts.follows_call)(self.code_before(address & !facts.state_bits), address)
    }

    /// Whether there are only zeros around `address`, as far as `reach` or the code goes each way. `perf inject
    /// --jit` and some crash archives keep a binary's tables and blank out its code.
    pub fn is_blank(self, address: u64, reach: usize) -> bool {
        let (before, after) = (self.code_before(address), self.code(address));
        before
            .iter()
            .rev()
            .take(reach)
            .chain(after.iter().take(reach))
            .all(|&byte| byte == 0)
    }

    /// Whether the linker made the code at `address`.
    #[inline]
    pub fn is_in_stub(self, address: u64) -> bool {
        self.main.stubs.iter().any(|stubs| stubs.contains(&address))
    }

    /// Whether the linker made any of the code in `range`.
    pub fn has_stubs(self, range: &Range<u64>) -> bool {
        self.main
            .stubs
            .iter()
            .any(|stubs| !overlap(stubs, range).is_empty())
    }

    #[inline]
    pub fn functions(self) -> &'a Functions {
        match self.debug {
            Some(debug) if !debug.functions.is_empty() => &debug.functions,
            _ => &self.main.functions,
        }
    }

    /// The last symbol to start at or before `address`, however early it ends.
    #[inline]
    pub fn function_before(self, address: u64) -> Option<Function> {
        let functions = Some(self.functions()).filter(|it| !it.is_empty())?;
        functions.last_up_to(address | self.arch().facts().state_bits)
    }

    /// Where the first symbol after `address` starts, or `u64::MAX`.
    #[inline]
    pub fn next_function(self, address: u64) -> u64 {
        let bits = self.arch().facts().state_bits;
        let functions = Some(self.functions()).filter(|it| !it.is_empty());
        let start = functions.and_then(|it| it.start_after(address | bits));
        start.map_or(u64::MAX, |start| start & !bits)
    }

    /// The addresses that a symbol holds. One of unknown size holds only its first byte for sure.
    #[inline]
    fn held_by(self, function: Function) -> Range<u64> {
        let start = function.address & !self.arch().facts().state_bits;
        start..start.saturating_add(function.size.max(1))
    }

    /// The symbol that holds `address`.
    #[inline]
    pub fn function(self, address: u64) -> Option<Function> {
        self.function_before(address)
            .filter(|&function| address < self.held_by(function).end)
    }

    /// [`function`](Self::function), and the addresses for which that gives the same.
    #[inline(always)]
    pub fn function_and_range(self, address: u64) -> (Option<Function>, Range<u64>) {
        if self.functions().is_empty() {
            return (None, 0..u64::MAX);
        }
        let (last, next) = (self.function_before(address), self.next_function(address));
        match last.map_or(0..0, |last| self.held_by(last)) {
            extent if address < extent.end => (last, extent.start..extent.end.min(next)),
            extent => (None, extent.end..next),
        }
    }

    /// Whether it is a JIT compiler's output. A file that `perf inject --jit` made does not say so, but
    /// all its code is one function.
    pub fn is_generated(self) -> bool {
        let is_all = |function: Function, code: &Section| {
            function.address == code.address && function.size >= code.bytes.len() as u64
        };
        self.main.is_generated
            || matches!((self.functions().only(), &self.main.code[..]), (Some(function), [code]) if is_all(function, code))
    }

    /// Whether the code may begin in the middle of a function, so that no function's start may be guessed in it.
    pub fn is_excerpt(self) -> bool {
        self.main.is_excerpt
    }

    /// Go's table of functions.
    pub fn go_table(self) -> Option<&'a super::go::GoTable> {
        self.main.tables.iter().find_map(|table| match table {
            Table::Go(table) => Some(table),
            _ => None,
        })
    }

    /// The tables that have an entry for each function, in the order in which they are searched.
    #[inline]
    pub fn tables(self) -> impl Iterator<Item = &'a Table> {
        let debug = self.debug.map_or(&[][..], |debug| &debug.tables);
        self.main
            .tables
            .iter()
            .chain(debug)
            .filter(|table| !table.is_coarse())
    }

    /// The tables that are [coarse](Source::IS_COARSE).
    pub fn coarse_tables(self) -> impl Iterator<Item = &'a Table> {
        self.main.tables.iter().filter(|table| table.is_coarse())
    }

    /// The function that holds `address`, by the first of the [`tables`](Self::tables) that has it.
    pub fn table_entry(self, address: u64) -> Option<Range<u64>> {
        self.tables().find_map(|table| match table {
            // The bounds of a gap would take it a second search.
            Table::Dwarf(table) => table.range_of(self, address),
            table => table.function(self, address).function(),
        })
    }

    /// The same, or else by its symbol, up to the next one.
    pub fn extent(self, address: u64) -> Option<Range<u64>> {
        self.table_entry(address).or_else(|| {
            let (function, range) = self.function_and_range(address);
            function.is_some_and(|it| it.size > 0).then_some(range)
        })
    }

    /// The first of the [`tables`](Self::tables), if it is DWARF and in the main part.
    #[inline(always)]
    pub fn main_dwarf(self) -> Option<&'a super::dwarf::Table> {
        match self.main.tables.first()? {
            Table::Dwarf(table) => Some(table),
            _ => None,
        }
    }

    /// The row of the first of the [`tables`](Self::tables) that has one.
    #[inline(never)]
    pub fn row<R: Columns>(self, scratch: &mut Scratch, address: CodeAddress) -> Option<Row<R>> {
        for (index, table) in self.tables().enumerate() {
            if let Some(mut row) = table.row(self, scratch, address) {
                for earlier in self.tables().take(index) {
                    let gap = earlier.function(self, self.instruction(address)).range();
                    row.range = overlap(&row.range, &gap);
                }
                return Some(row);
            }
        }
        None
    }

    /// An address inside the instruction that is running at a pc or a return address.
    #[inline]
    pub fn instruction(self, address: CodeAddress) -> u64 {
        address
            .without(self.arch().facts().state_bits)
            .lookup_address()
    }

    /// The bytes of an expression in the rule at `address`.
    pub fn expression(self, address: u64, expression: Expression) -> Option<&'a [u8]> {
        let covers =
            |table: &&Table| matches!(table.function(self, address), Coverage::Function(_));
        let section = self
            .tables()
            .chain(self.coarse_tables())
            .find(covers)?
            .expressions();
        section
            .get(expression.start as usize..)?
            .get(..expression.length.into())
    }

    /// Whether `address`, which no FDE covers, lies in a small hole of a large `.eh_frame`. The
    /// compiler wrote tables for such a binary, so the hole is a start-up stub or assembly.
    pub fn is_in_hole(self, address: u64) -> bool {
        const LARGE_TABLE: usize = 200;
        const SMALL_HOLE: u64 = 1024;
        let Some(table) = self.main_dwarf() else {
            return false;
        };
        let start = address - self.code_before(address).len() as u64;
        let code = start..address.saturating_add(self.code(address).len() as u64);
        let hole = overlap(&table.gap(address), &code);
        // In a Mach-O file, having no FDE is the usual case.
        !self.has_compact_table()
            && table.len() >= LARGE_TABLE
            && hole.end.saturating_sub(hole.start) <= SMALL_HOLE
    }
}

#[inline]
pub(super) fn bytes_from<'a>(
    sections: impl IntoIterator<Item = &'a Section>,
    address: u64,
) -> &'a [u8] {
    let mut parts = sections
        .into_iter()
        .filter_map(|it| Some(it.split_at(address)?.1));
    parts.find(|from| !from.is_empty()).unwrap_or_default()
}
