//! Where functions begin, and their names.
//!
//! A symbol has no size. `LC_FUNCTION_STARTS`, which survives `strip`, tells where the next function
//! begins, so that a stripped function does not take the name of the one before it.

use std::fmt;
use std::ops::Range;

use object::macho::{self, IndirectSymbol, LinkeditDataCommand, Nlist64};
use object::read::macho::{ExportData, Nlist};
use object::{LittleEndian as LE, U32, pod};
use unspool::{Bytes, Function, Role};

use crate::commands::Commands;

/// How much of a name is read.
const MAX_NAME: usize = 64 << 10;
/// The most bytes of names that are put together, for exports and for stubs.
const MAX_BUILT_NAMES: usize = 64 << 20;
/// The most functions in `LC_FUNCTION_STARTS`. Chromium's framework has about a million.
const MAX_FUNCTIONS: usize = 1 << 23;

/// A function's name and place.
#[derive(Clone)]
pub struct Symbol {
    range: Range<u64>,
    /// The name ends at the first NUL, which is not looked for until it is wanted.
    text: Bytes,
}

impl Symbol {
    /// The name, still mangled. The underscore that compilers put before every name is left off.
    pub fn name(&self) -> &[u8] {
        let name = until_nul(&self.text, MAX_NAME);
        name.strip_prefix(b"_").unwrap_or(name)
    }

    /// The module addresses of the function.
    pub fn range(&self) -> Range<u64> {
        self.range.clone()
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

fn until_nul(text: &[u8], limit: usize) -> &[u8] {
    let mut parts = text[..text.len().min(limit)].split(|&byte| byte == 0);
    parts.next().unwrap_or_default()
}

/// The functions that a walk needs to know of. Those with a role come twice, and are merged.
pub(crate) fn functions(commands: &Commands) -> Vec<Function> {
    let mut starts = function_starts(commands);
    let mut roles = Vec::new();
    let has_starts = !starts.is_empty();
    for symbol in nlists(commands).iter().filter(|it| it.is_definition()) {
        let (address, text) = (symbol.n_value(LE), text_of(commands, symbol));
        let is_second_entry = symbol.n_desc(LE).contains(macho::N_ALT_ENTRY);
        if !has_starts && !is_second_entry {
            starts.push(address);
        }
        let role = match until_nul(text.unwrap_or_default(), 24) {
            // Where the kernel starts a process, in dyld, and a thread, in libpthread.
            b"start" | b"__dyld_start" | b"_thread_start" | b"_start_wqthread" => Role::Root,
            b"_abort" | b"_exit" | b"___stack_chk_fail" | b"___assert_rtn" => Role::NoReturn,
            _ => continue,
        };
        roles.push(Function::new(address, 0).with_role(role));
    }
    starts.sort_unstable();
    starts.dedup();
    let sized = starts.iter().enumerate().filter_map(|(index, &start)| {
        let end = end_of(commands, start, starts.get(index + 1))?;
        Some(Function::new(start, end - start))
    });
    sized.chain(roles).collect()
}

/// By rising address, with one name for each: a global one if there is one.
pub(crate) fn read(commands: &Commands) -> Vec<Symbol> {
    let mut defined: Vec<_> = nlists(commands)
        .iter()
        .filter(|it| it.is_definition())
        .collect();
    defined.sort_by_key(|symbol| !symbol.n_type().contains(macho::N_EXT));
    let named = defined.into_iter().filter_map(|symbol| {
        let strings = commands.tables.strings.as_ref()?;
        let text = strings.slice(symbol.n_strx(LE) as usize..strings.len())?;
        // `ltmp0` and its like are the assembler's own.
        let is_name = !text.starts_with(b"ltmp") && !until_nul(&text, 1).is_empty();
        is_name.then(|| (symbol.n_value(LE), text))
    });
    let mut room = MAX_BUILT_NAMES;
    let built = stubs(commands)
        .chain(exports(commands))
        .map_while(|(address, name)| {
            room = room.checked_sub(name.len() + size_of::<Symbol>())?;
            Some((address, name.into()))
        });
    let mut names: Vec<(u64, Bytes)> = named.chain(built).collect();
    names.sort_by_key(|(address, _)| *address);
    names.dedup_by_key(|(address, _)| *address);

    let mut bounds = function_starts(commands);
    bounds.extend(names.iter().map(|(address, _)| address));
    bounds.sort_unstable();
    let symbols = names.into_iter().filter_map(|(start, text)| {
        let next = bounds.get(bounds.partition_point(|&bound| bound <= start));
        let range = start..end_of(commands, start, next)?;
        Some(Symbol { range, text })
    });
    symbols.collect()
}

/// Where the function at `start` ends. `None` if there is no code there.
fn end_of(commands: &Commands, start: u64, next: Option<&u64>) -> Option<u64> {
    let end = commands.code_at(start)?.range().end;
    Some(next.map_or(end, |&next| next.min(end)))
}

/// A command for a table that has been cut out of its file, as `object` reads tables only by one.
fn command_for(kind: macho::LoadCommandType, table: &[u8]) -> LinkeditDataCommand<LE> {
    LinkeditDataCommand {
        cmd: U32::new(LE, kind),
        cmdsize: U32::new(LE, 0),
        dataoff: U32::new(LE, 0),
        datasize: U32::new(LE, table.len() as u32),
    }
}

fn function_starts(commands: &Commands) -> Vec<u64> {
    let table = commands
        .tables
        .function_starts
        .as_deref()
        .unwrap_or_default();
    let command = command_for(macho::LC_FUNCTION_STARTS, table);
    let starts = command.function_starts(LE, table, commands.base);
    let starts = starts.into_iter().flatten().map_while(Result::ok);
    starts.take(MAX_FUNCTIONS).collect()
}

fn exports(commands: &Commands) -> impl Iterator<Item = (u64, Vec<u8>)> {
    let table = commands.tables.exports.as_deref().unwrap_or_default();
    let trie = command_for(macho::LC_DYLD_EXPORTS_TRIE, table).exports_trie(LE, table);
    trie.into_iter()
        .flatten()
        .map_while(Result::ok)
        .map(|export| {
            // Address 0 is no code, so an export that lies in another file is dropped, and still counted.
            let address = match *export.data() {
                ExportData::Regular { address } => commands.base.wrapping_add(address),
                _ => 0,
            };
            (address, export.into_name())
        })
}

fn stubs(commands: &Commands) -> impl Iterator<Item = (u64, Vec<u8>)> {
    let indirect = commands.tables.indirect_symbols.as_deref();
    let (indirect, _) = indirect.unwrap_or_default().as_chunks();
    let sections = commands.sections.iter();
    let sections = sections.filter_map(|section| Some((section.range(), section.stubs?)));
    sections.flat_map(move |(range, (size, first))| {
        let entries = range
            .step_by(size as usize)
            .zip(indirect.iter().skip(first as usize));
        entries.filter_map(|(address, entry)| {
            let index = IndirectSymbol(u32::from_le_bytes(*entry)).index()?;
            let text = text_of(commands, nlists(commands).get(index as usize)?)?;
            Some((address, [until_nul(text, MAX_NAME), b"@stub"].concat()))
        })
    })
}

fn nlists(commands: &Commands) -> &[Nlist64<LE>] {
    let bytes = commands.tables.symbols.as_deref().unwrap_or_default();
    let count = bytes.len() / size_of::<Nlist64<LE>>();
    pod::slice_from_bytes(bytes, count).map_or(&[], |(symbols, _)| symbols)
}

fn text_of<'a>(commands: &'a Commands, symbol: &Nlist64<LE>) -> Option<&'a [u8]> {
    let strings = commands.tables.strings.as_deref()?;
    strings.get(symbol.n_strx(LE) as usize..)
}
