//! Names for functions: from the exports, from the COFF symbol table that mingw leaves in a file,
//! and from .NET's metadata.
//!
//! None of these gives a size. A name reaches to the next one, or to where `.pdata` has a
//! function begin or end, so that a library's private functions do not take the name of the export before them.
//! 32-bit code and leaves are not in `.pdata`, so such an export ends where its code does.

use std::fmt;
use std::ops::Range;

use object::pe::{self, ImageSymbol};
use object::read::coff::{Symbol as _, SymbolTable};
use object::read::pe::ExportTable;
use unspool::internal::function_end;
use unspool::{Arch, Bytes, Function, Module, Role};

use crate::headers::{Headers, until_nul};

/// How much of a name is read.
const MAX_NAME: usize = 64 << 10;

/// Where threads and fibers begin, and what runs before a thread does: the loader, and Wine's move
/// to the thread's stack.
const ROOTS: [&[u8]; 4] = [
    b"RtlUserThreadStart",
    b"RtlUserFiberStart",
    b"LdrInitializeThunk",
    b"signal_start_thread",
];

/// A function's name and place.
#[derive(Clone)]
pub struct Symbol {
    range: Range<u64>,
    /// The name ends at the first NUL, which is not looked for until it is wanted.
    text: Bytes,
}

impl Symbol {
    /// The name, still mangled. The underscore that 32-bit x86 puts before every name is left off.
    pub fn name(&self) -> &[u8] {
        until_nul(&self.text, MAX_NAME)
    }

    /// The module addresses of the function.
    pub fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    pub(crate) fn function(&self) -> Function {
        /// Longer names are taken for those of ordinary functions.
        const WINDOW: usize = 1024;
        let name = until_nul(&self.text, WINDOW);
        let role = match name {
            _ if ROOTS.contains(&name) => Role::Root,
            // GCC moves unlikely code out of a function, and jumps there.
            _ if name.ends_with(b".cold") => Role::Fragment,
            b"abort" | b"exit" | b"_exit" | b"_amsg_exit" | b"__stack_chk_fail" => Role::NoReturn,
            _ => Role::Ordinary,
        };
        Function::new(self.range.start, self.range.end - self.range.start).with_role(role)
    }
}

impl fmt::Debug for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Symbol({}, {:#x?})",
            self.name().escape_ascii(),
            self.range
        )
    }
}

pub(crate) fn exports_a_root(headers: &Headers) -> bool {
    let mut exports = exports(headers).into_iter().flatten();
    exports.any(|(_, text)| ROOTS.contains(&until_nul(&text, 32)))
}

/// By rising address, with one name for each: an export's, or else a function's before a label's.
pub(crate) fn read(data: &Bytes, headers: &Headers, module: &Module) -> Vec<Symbol> {
    let mut names = exports(headers).unwrap_or_default();
    let export_count = names.len();
    names.extend(coff_symbols(data, headers).into_iter().flatten());
    names.extend(crate::dotnet::methods(headers).into_iter().flatten());
    let has_private_names = names.len() > export_count;
    names.sort_by_key(|(rva, _)| *rva);
    names.dedup_by_key(|(rva, _)| *rva);

    let mut described = described_functions(headers);
    described.sort_unstable_by_key(|function| function.start);
    let mut bounds = Vec::from_iter(described.iter().flat_map(|it| [it.start, it.end]));
    bounds.extend(names.iter().map(|(rva, _)| rva));
    bounds.sort_unstable();
    let symbols = names.into_iter().filter_map(|(rva, text)| {
        let section = headers.section_at(rva).filter(|it| it.is_executable)?;
        let next = bounds.get(bounds.partition_point(|&bound| bound <= rva));
        let end = section
            .rvas()
            .end
            .min(next.map_or(u64::MAX, |&next| next.into()));
        let mut range = headers.image_base + u64::from(rva)..headers.image_base + end;
        if !has_private_names && described.binary_search_by_key(&rva, |it| it.start).is_err() {
            range.end = function_end(module, range.start, range.end);
        }
        Some(Symbol { range, text })
    });
    symbols.collect()
}

fn exports(headers: &Headers) -> Option<Vec<(u32, Bytes)>> {
    // The names may lie past the size that the directory gives.
    let (rva, _) = headers.directory(pe::IMAGE_DIRECTORY_ENTRY_EXPORT)?;
    let bytes = headers.bytes_at(rva, u32::MAX)?;
    let table = ExportTable::parse(&bytes, rva).ok()?;
    let named = table.name_iter().filter_map(|(name, index)| {
        let text = bytes.slice(name.checked_sub(rva)? as usize..bytes.len())?;
        Some((table.address_by_index(index).ok()?, text))
    });
    Some(named.collect())
}

fn coff_symbols(data: &Bytes, headers: &Headers) -> Option<Vec<(u32, Bytes)>> {
    const RECORD: usize = size_of::<ImageSymbol>();
    let header = headers.file_header.as_ref()?;
    let table: SymbolTable<'_> = SymbolTable::parse(header, &**data).ok()?;
    let records = header.pointer_to_symbol_table.get(object::LittleEndian) as usize;
    let strings = records + RECORD * table.len();
    let symbols = table.iter().filter_map(|(index, symbol)| {
        let section = headers.sections.get(symbol.section()?.0.checked_sub(1)?)?;
        let is_function = symbol.derived_type() == pe::IMAGE_SYM_DTYPE_FUNCTION;
        let is_global = symbol.storage_class() == pe::IMAGE_SYM_CLASS_EXTERNAL;
        (section.is_executable && (is_function || is_global)).then_some(())?;
        // A short name is in the record itself.
        let (start, end) = match *symbol.raw_name() {
            [0, 0, 0, 0, a, b, c, d] => {
                let offset = u32::from_le_bytes([a, b, c, d]) as usize;
                (strings.checked_add(offset)?, data.len())
            }
            _ => (records + RECORD * index.0, records + RECORD * index.0 + 8),
        };
        let has_prefix = headers.arch == Arch::X86 && data.get(start) == Some(&b'_');
        let text = data.slice(start + usize::from(has_prefix)..end)?;
        Some((!is_function, section.rva.checked_add(symbol.value())?, text))
    });
    let mut symbols: Vec<_> = symbols.collect();
    symbols.sort_by_key(|&(is_label, ..)| is_label);
    Some(
        symbols
            .into_iter()
            .map(|(_, rva, text)| (rva, text))
            .collect(),
    )
}

/// Where `.pdata` says that functions begin and end. MSVC gives one function several entries in a
/// row, and marks the later ones as its fragments.
fn described_functions(headers: &Headers) -> Vec<Range<u32>> {
    let table = headers.function_table();
    let size = if headers.arch == Arch::X86_64 { 12 } else { 8 };
    let mut functions: Vec<Range<u32>> = Vec::new();
    for entry in table.as_deref().unwrap_or_default().chunks_exact(size) {
        let (start, data) = (word(entry), word(&entry[size - 4..]));
        let after = |instructions: u32| start.saturating_add(4 * instructions);
        let last = functions.last().filter(|last| last.end == start);
        let (end, continues) = match (headers.arch, data & 3) {
            (Arch::X86_64, _) => {
                let parent = last.zip(parent(xdata(headers, data)));
                let continues = parent.is_some_and(|(last, parent)| last.contains(&parent));
                (word(&entry[4..]), continues)
            }
            (_, 0) => (after(word(xdata(headers, data)) & 0x3ffff), false),
            (_, flag) => (after(data >> 2 & 0x7ff), flag == 2 && last.is_some()),
        };
        match functions.last_mut().filter(|_| continues) {
            Some(last) => last.end = end,
            None => functions.push(start..end),
        }
    }
    functions
}

fn xdata(headers: &Headers, rva: u32) -> &[u8] {
    let section = headers.section_at(rva);
    section.map_or(&[], |section| {
        &section.bytes[(rva - section.rva) as usize..]
    })
}

/// The start of the entry that an `UNWIND_INFO` is chained to.
fn parent(info: &[u8]) -> Option<u32> {
    const CHAINED: u8 = 4 << 3;
    let &[flags, _, count, _] = info.first_chunk()?;
    let entry = info.get(4 + 2 * usize::from(count).next_multiple_of(2)..)?;
    (flags & CHAINED != 0).then(|| word(entry))
}

/// The first four bytes, or 0.
fn word(bytes: &[u8]) -> u32 {
    bytes
        .first_chunk()
        .map_or(0, |bytes| u32::from_le_bytes(*bytes))
}
