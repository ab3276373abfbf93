//! Inlined calls and source lines, from DWARF.

use std::fmt;
use std::path::Path;

use addr2line::gimli::{Dwarf, DwarfSections, EndianSlice, RunTimeEndian, SectionId};
use unspool::Bytes;
use unspool_elf::{Binary, BuildId, ElfFile};

use crate::symbol::cut;

/// Inlined calls at one address. Iterator chains in Rust reach about a hundred.
const MAX_INLINED: usize = 512;

type Context<'a> = addr2line::Context<EndianSlice<'a, RunTimeEndian>>;
type Sections = DwarfSections<Option<Bytes>>;

self_cell::self_cell! {
    struct Parsed {
        owner: (Sections, Option<Sections>),
        #[not_covariant]
        dependent: Context,
    }
}

/// The inlined calls and source lines of an ELF file. Each unit of its DWARF is parsed when an
/// address first falls in it, so threads cannot share a table.
pub struct SourceTable(Parsed);

/// One function at an address: the one whose code it is, or one that was inlined there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceFrame {
    name: Option<Vec<u8>>,
    file: Option<String>,
    line: Option<u32>,
}

impl SourceFrame {
    /// The function's name as it is stored. [`demangle`](crate::demangle()) makes it readable.
    pub fn name(&self) -> Option<&[u8]> {
        self.name.as_deref()
    }

    /// The path of the source file.
    pub fn file(&self) -> Option<&str> {
        self.file.as_deref()
    }

    /// The line that this function had reached, counted from 1.
    pub fn line(&self) -> Option<u32> {
        self.line
    }
}

impl SourceTable {
    /// Reads the DWARF of a binary or a debug file. `None` if it has none that can be read.
    pub fn new(file: &ElfFile) -> Option<Self> {
        file.section_range(".debug_info")
            .or_else(|| file.section_range(".zdebug_info"))?;
        let endian = if file.is_big_endian() {
            RunTimeEndian::Big
        } else {
            RunTimeEndian::Little
        };
        let sections = (load(file)?, shared_file(file).as_ref().and_then(load));
        let parsed = Parsed::try_new(sections, |(own, shared)| {
            let dwarf: Dwarf<_> = own.borrow_with_sup(shared.as_ref(), |section| {
                EndianSlice::new(section.as_deref().unwrap_or_default(), endian)
            });
            Context::from_dwarf(dwarf)
        });
        parsed.ok().map(Self)
    }

    /// Reads the DWARF in a binary's file, or else in its debug file.
    pub fn of_binary(binary: &Binary) -> Option<Self> {
        Self::new(binary.file()?).or_else(|| Self::new(binary.debug_file()?))
    }

    /// The functions at a module address, from the innermost inlined one to the one that holds the
    /// code. Empty if the DWARF does not cover the address.
    pub fn lookup(&self, module_address: u64) -> Vec<SourceFrame> {
        self.0.with_dependent(|_, context| {
            let Ok(mut frames) = context.find_frames(module_address).skip_all_loads() else {
                return Vec::new();
            };
            let frames = std::iter::from_fn(|| frames.next().ok().flatten()).take(MAX_INLINED);
            frames
                .map(|frame| SourceFrame {
                    name: frame.function.map(|function| cut(&function.name).to_vec()),
                    file: frame
                        .location
                        .as_ref()
                        .and_then(|location| location.file)
                        .map(|file| String::from_utf8_lossy(cut(file.as_bytes())).into_owned()),
                    line: frame.location.and_then(|location| location.line),
                })
                .collect()
        })
    }
}

impl fmt::Debug for SourceTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SourceTable").finish_non_exhaustive()
    }
}

/// Leaves out the sections that only describe variables, which may be costly to decompress.
fn load(file: &ElfFile) -> Option<Sections> {
    use SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugNames, DebugTypes};
    let is_unused = |id| {
        matches!(
            id,
            DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugNames | DebugTypes
        )
    };
    Sections::load(|id| {
        Ok::<_, ()>(if is_unused(id) {
            None
        } else {
            file.section(id.name())
        })
    })
    .ok()
}

/// The file into which `dwz` moved what several debug files share. `.gnu_debugaltlink` holds its
/// path and its build id.
fn shared_file(file: &ElfFile) -> Option<ElfFile> {
    let link = file.section(".gnu_debugaltlink")?;
    let (path, id) = link.split_at(memchr::memchr(0, &link)?);
    let folder = file.path().and_then(|path| path.canonicalize().ok())?;
    let shared = file
        .open_alike(&folder.parent()?.join(Path::new(str::from_utf8(path).ok()?)))
        .ok()?;
    shared
        .build_id()?
        .matches(&BuildId::new(&id[1..]))
        .then_some(shared)
}
