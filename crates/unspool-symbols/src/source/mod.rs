//! Inlined calls and source lines, from DWARF.

mod files;

use std::cell::OnceCell;
use std::collections::HashSet;
use std::sync::Arc;

use addr2line::{Frame, LookupContinuation, LookupResult, gimli};
use unspool_elf::{Binary, BinaryFile, Symbol};

use self::files::{Dwarf, Files, Slice};

/// Inlined calls at one address. Iterator chains in Rust reach about a hundred.
const MAX_INLINED: usize = 512;

struct Index<'a> {
    context: addr2line::Context<Slice<'a>>,
    /// The names of the functions that the units define. `None` if some units cannot tell.
    defined: OnceCell<Option<HashSet<&'a [u8]>>>,
}

self_cell::self_cell! {
    struct Parsed {
        owner: Files,
        #[not_covariant]
        dependent: Index,
    }
}

/// The inlined calls and source lines of a binary. Each unit of its DWARF is parsed when an
/// address first falls in it, so threads cannot share a table.
///
/// DWARF that `dwz` or `-gsplit-dwarf` has put in other files is read from there.
pub struct SourceTable(Parsed);

impl SourceTable {
    /// Reads the DWARF in a binary's file, or else in its debug file.
    pub fn of_binary(binary: &Binary) -> Option<Self> {
        let read = |file: BinaryFile| Self::parse(Files::new(file, binary)?);
        read(binary.contents()?.clone()).or_else(|| read(binary.debug_file()?.clone().into()))
    }

    fn parse(files: Files) -> Option<Self> {
        let parsed = Parsed::try_new(files, |files| {
            addr2line::Context::from_dwarf(files.dwarf()).map(|context| Index {
                context,
                defined: OnceCell::new(),
            })
        });
        parsed.ok().map(Self)
    }

    /// Visits the functions at a module address, from the innermost inlined one to the one that holds
    /// the code. It allocates nothing in a unit that has been read.
    pub fn visit<'t>(
        &'t self,
        module_address: u64,
        mut visit: impl FnMut(Option<&'t [u8]>, Option<&'t [u8]>, Option<u32>),
    ) {
        self.0.with_dependent(|files, index| {
            for frame in index.frames(files, module_address) {
                let name = frame.function.map(|function| cut(function.name.slice()));
                let (file, line) = frame.location.map_or((None, None), |at| (at.file, at.line));
                visit(name, file.map(|file| cut(file.as_bytes())), line);
            }
        });
    }

    /// The name of the function that holds the code at a module address.
    pub(crate) fn owner(&self, module_address: u64) -> Option<&[u8]> {
        self.0.with_dependent(|files, index| {
            let outermost = index.frames(files, module_address).last()?;
            Some(outermost.function?.name.slice())
        })
    }

    pub(crate) fn has_linked_changed(&self) -> bool {
        self.0.borrow_owner().has_linked_changed()
    }

    /// Whether the source may have a C function of this name. The first call reads every unit.
    pub(crate) fn may_define(&self, name: &[u8]) -> bool {
        self.0.with_dependent(|files, index| {
            let defined = index.defined.get_or_init(|| defined_names(&files.dwarf()));
            defined.as_ref().is_none_or(|names| names.contains(name))
        })
    }
}

fn cut(text: &[u8]) -> &[u8] {
    &text[..text.len().min(Symbol::MAX_NAME)]
}

impl<'a> Index<'a> {
    fn frames(&self, files: &'a Files, address: u64) -> impl Iterator<Item = Frame<'_, Slice<'a>>> {
        let mut lookup = self.context.find_frames(address);
        let mut frames = loop {
            match lookup {
                LookupResult::Output(frames) => break frames.ok(),
                LookupResult::Load { load, continuation } => {
                    lookup = continuation.resume(files.split_unit(&load).map(Arc::new));
                }
            }
        };
        std::iter::from_fn(move || frames.as_mut()?.next().ok()?).take(MAX_INLINED)
    }
}

/// The functions at the top level of each unit that are more than declared.
fn defined_names<'a>(dwarf: &Dwarf<'a>) -> Option<HashSet<&'a [u8]>> {
    let (mut names, mut units) = (HashSet::new(), dwarf.units());
    while let Some(header) = units.next().ok()? {
        let unit = dwarf
            .unit(header)
            .ok()
            .filter(|unit| unit.dwo_id.is_none())?;
        let mut tree = unit.entries_tree(None).ok()?;
        let mut children = tree.root().ok()?.children();
        while let Some(child) = children.next().ok()? {
            let entry = child.entry();
            let has = |attribute| entry.attr_value(attribute);
            if entry.tag() == gimli::DW_TAG_subprogram && has(gimli::DW_AT_declaration).is_none() {
                let name = has(gimli::DW_AT_linkage_name).or(has(gimli::DW_AT_name));
                let name = name.and_then(|name| dwarf.attr_string(&unit, name).ok());
                names.extend(name.map(|name| name.slice()));
            }
        }
    }
    Some(names)
}
