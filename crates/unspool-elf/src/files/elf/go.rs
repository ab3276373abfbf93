//! Finding Go's table of functions, with or without symbols and section headers.
//!
//! The table has a section of its own only in some ways of linking. But the runtime always finds it
//! through a variable, `runtime.firstmoduledata`, which also says where the text starts. So we
//! search the writable data for that variable, and know it by its agreement with the table.

use std::sync::OnceLock;

use object::elf;
use unspool::{Bytes, GoTable};

use super::ElfFile;
use crate::Symbol;

// The words of `runtime.moduledata`, by index. These have not moved since Go 1.16.
const TABLE: usize = 0;
const NAMES: usize = 1;
const MIN_PC: usize = 20;
const MAX_PC: usize = 21;
const TEXT: usize = 22;
/// Where `gofunc` may be. It is first at 38 and then at 40, as releases add fields before it.
const GOFUNC: std::ops::Range<usize> = 38..48;

/// The largest header of a table, which the functions' names follow.
const MAX_HEADER: u64 = 128;
/// The inlined calls that a value must make sense of to be taken for `gofunc`.
const WITNESSES: usize = 16;
/// The functions, and the instructions of each, among which they are looked for.
const MAX_FUNCTIONS_TRIED: usize = 4096;
const MAX_BYTES_TRIED: usize = 64;
/// The notes among which Go's is looked for.
const MAX_NOTE_BYTES: u64 = 4096;
/// The writable segments that are searched. Linkers write one or two.
const MAX_SEGMENTS: usize = 4;
/// Inlined calls at one address. Damage can make them a circle.
const MAX_INLINED: usize = 512;

/// What Go's linker wrote for Go's runtime, which stripping leaves in place: functions, lines and
/// inlined calls.
#[derive(Clone, Debug)]
pub struct GoProgram {
    file: ElfFile,
    table: GoTable,
    /// The values that may be the module address of `go:func.*`.
    gofuncs: Vec<u64>,
    /// The one of them that is.
    gofunc: OnceLock<Option<u64>>,
}

impl GoProgram {
    /// The table of functions.
    pub fn table(&self) -> &GoTable {
        &self.table
    }

    pub(super) fn symbol_at(&self, address: u64) -> Option<Symbol<'_>> {
        let function = self.table.function_at(address)?;
        let offset = address - function.range().start;
        Some(Symbol::new(function.name(), offset)).filter(|symbol| !symbol.name().is_empty())
    }

    /// The name, the source file and the line of each function at a module address, from the innermost
    /// inlined one to the one whose code it is.
    pub fn calls_at(&self, module_address: u64) -> impl Iterator<Item = (&[u8], &[u8], u32)> {
        let mut next = (self.table.function_at(module_address)).zip(Some(module_address));
        let calls = std::iter::from_fn(move || {
            let (function, address) = next.take()?;
            let (file, line) = function.position(address)?;
            let call = function.inlined_at(address).and_then(|index| {
                let gofunc = (*self.gofunc.get_or_init(|| self.find_gofunc()))?;
                let tree = self.file.bytes_at(function.inlined_tree(gofunc)?);
                self.table.inlined_call(tree, index)
            });
            let Some((name, offset)) = call else {
                return Some((function.name(), file, line));
            };
            let call_site = function.range().start.wrapping_add(offset);
            next = Some((function, call_site));
            Some((name, file, line))
        });
        calls.take(MAX_INLINED)
    }

    /// The base that [`inlined_tree`](unspool::GoFunction::inlined_tree) needs.
    fn find_gofunc(&self) -> Option<u64> {
        let functions = self.table.functions().take(MAX_FUNCTIONS_TRIED);
        let calls = functions.filter_map(|function| {
            let mut addresses = function.range().take(MAX_BYTES_TRIED);
            let index = addresses.find_map(|address| function.inlined_at(address))?;
            Some((function, index))
        });
        let calls: Vec<_> = calls.take(WITNESSES).collect();
        self.gofuncs.iter().copied().find(|&gofunc| {
            let mut sites = calls.iter().map(|(function, index)| {
                let tree = self.file.bytes_at(function.inlined_tree(gofunc)?);
                let (range, (_, offset)) =
                    (function.range(), self.table.inlined_call(tree, *index)?);
                (offset < range.end.saturating_sub(range.start)).then_some(offset)
            });
            // Zeros would pass for calls at their functions' first instructions.
            sites.clone().all(|site| site.is_some()) && sites.any(|site| site != Some(0))
        })
    }
}

impl ElfFile {
    /// The Go code in the file, if it has any from Go 1.16 or later.
    pub fn go_program(&self) -> Option<GoProgram> {
        if !self.is_go() {
            return None;
        }
        let search = |is_relocated| {
            let loads = self.layout().segments_of(elf::PT_LOAD);
            let mut writable = loads.filter(|load| load.writable).take(MAX_SEGMENTS);
            writable.find_map(|segment| {
                let data = self.loaded(segment.address, is_relocated)?;
                let mut starts = (0..data.len()).step_by(self.layout().word_size());
                starts.find_map(|start| self.go_program_at(&data[start..], is_relocated))
            })
        };
        // lld leaves a position-independent file's pointers zero: the addresses are addends.
        search(false).or_else(|| search(true))
    }

    fn is_go(&self) -> bool {
        let layout = self.layout();
        let mut notes = layout.segments_of(elf::PT_NOTE).flat_map(|notes| {
            let bytes = self.span(notes.offset, notes.file_size.min(MAX_NOTE_BYTES));
            layout.notes(bytes, notes.align)
        });
        notes.any(|note| note.owner == elf::ELF_NOTE_GO)
            || [".go.buildinfo", ".gopclntab"]
                .iter()
                .any(|name| self.section_header(name).is_some())
    }

    /// The program that `data` describe, if they begin with a `moduledata`.
    fn go_program_at(&self, data: &[u8], is_relocated: bool) -> Option<GoProgram> {
        let word = |index| self.layout().words(data).nth(index);
        let address = word(TABLE)?;
        if !(1..=MAX_HEADER).contains(&word(NAMES)?.wrapping_sub(address)) {
            return None;
        }
        // Before Go 1.18 the table has pointers of its own.
        let has_pointers = self.bytes_at(address).first() == Some(&0xfa);
        let bytes = self.loaded(address, false)?;
        let mut table = GoTable::new(bytes, word(TEXT)?)?;
        if is_relocated && has_pointers {
            table = GoTable::new(self.loaded(address, true)?, word(TEXT)?)?;
        }
        // They differ too where an external linker has pulled a huge program's text apart, and the
        // table's offsets then lead to the wrong functions.
        (table.range() == (word(MIN_PC)?..word(MAX_PC)?)).then(|| GoProgram {
            file: self.clone(),
            table,
            gofuncs: GOFUNC.filter_map(word).collect(),
            gofunc: OnceLock::new(),
        })
    }

    /// The bytes from a module address to the end of its segment, as they are in the file or as
    /// the dynamic loader would leave them with no load bias.
    fn loaded(&self, address: u64, is_relocated: bool) -> Option<Bytes> {
        let (offset, size) = self.extent_at(address)?;
        let stored = self.share(offset, size)?;
        if !is_relocated {
            return Some(stored);
        }
        let (mut bytes, word) = (stored.to_vec(), self.layout().word_size());
        for (place, value) in self.dynamic().relative_addends() {
            let rest = usize::try_from(place.wrapping_sub(address)).ok();
            if let Some(slot) = rest.and_then(|at| bytes.get_mut(at..)?.get_mut(..word)) {
                slot.copy_from_slice(&value.to_le_bytes()[..word]);
            }
        }
        Some(bytes.into())
    }
}
