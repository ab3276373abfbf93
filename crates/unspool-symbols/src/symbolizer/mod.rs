//! One way from any address to its names: the choice of table, and the keeping of tables.

mod binary;
mod cache;
mod generated;
mod kernel;
#[cfg(feature = "perf")]
mod perf;

use std::fmt;
use std::path::PathBuf;

use unspool::AddressSpace;
use unspool_elf::{Binaries, ContentsId, Search, printable};

use self::binary::BinaryTables;
use self::cache::Tables;
use crate::jit::JitMap;
use crate::kallsyms::Kallsyms;
use crate::names::{Function, Names, Strings};

/// What perf prints for an address that lies in no mapping.
const UNKNOWN: &[u8] = b"[unknown]";
/// The warnings that are kept until [`Symbolizer::take_warnings`] is called.
const MAX_WARNINGS: usize = 10_000;

/// Turns addresses into names, inlined calls and lines: in binaries, the kernel and generated code.
///
/// It reads each table when an address first needs it, and keeps a bounded number of tables, of
/// demangled names and of answers. Naming an address again allocates nothing. Keep one for each thread that names.
pub struct Symbolizer {
    detail: Detail,
    search: Search,
    jit_folders: Vec<PathBuf>,
    kallsyms_path: Option<PathBuf>,
    binaries: Tables<ContentsId, BinaryTables, 4>,
    /// By process.
    jit_maps: Tables<u32, Option<JitMap>, 2>,
    kept_maps: Tables<usize, JitMap, 2>,
    /// The outer `None` means not looked for yet.
    kallsyms: Option<Option<Kallsyms>>,
    strings: Strings,
    /// Room for the functions of one lookup.
    found: Vec<Function>,
    warnings: Warnings,
}

/// How much a [`Symbolizer`] looks up. All but the first read debug information, which is slower.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Detail {
    /// The function whose code it is.
    Symbols,
    /// That function, with the line of the instruction, which may be in code that was inlined.
    Lines,
    /// That function and those inlined into it, each with the line that it had reached.
    Inlined,
}

impl Symbolizer {
    /// A symbolizer that gives [`Detail::Inlined`] and demangles.
    pub fn new() -> Self {
        Self {
            detail: Detail::Inlined,
            search: Search::new(),
            jit_folders: vec!["/tmp".into()],
            kallsyms_path: None,
            binaries: Tables::default(),
            jit_maps: Tables::default(),
            kept_maps: Tables::default(),
            kallsyms: None,
            strings: Strings::new(true),
            found: Vec::new(),
            warnings: Warnings::default(),
        }
    }

    /// Looks up this much.
    #[must_use]
    pub fn with_detail(mut self, detail: Detail) -> Self {
        self.detail = detail;
        self.strings.clear();
        self
    }

    /// Whether to [`demangle`](crate::demangle()) names.
    #[must_use]
    pub fn with_demangling(mut self, on: bool) -> Self {
        (self.strings, self.binaries) = (Strings::new(on), Tables::default());
        self
    }

    /// Looks for a recorded kernel's symbols in the build-id cache of this search.
    #[must_use]
    pub fn with_search(mut self, search: Search) -> Self {
        self.search = search;
        self
    }

    /// Looks for `perf-PID.map` in these folders in place of `/tmp`, before it tries the `/tmp` of
    /// the running process.
    #[must_use]
    pub fn with_jit_folders(mut self, folders: impl IntoIterator<Item = PathBuf>) -> Self {
        self.jit_folders = folders.into_iter().collect();
        self
    }

    /// Takes the kernel's symbols from this copy of `/proc/kallsyms`.
    #[must_use]
    pub fn with_kallsyms(mut self, path: impl Into<PathBuf>) -> Self {
        self.kallsyms_path = Some(path.into());
        self
    }

    /// Names a runtime address of a process whose handles came from `binaries`. For a frame, pass
    /// its [`lookup_address`](unspool::Frame::lookup_address). Generated code that no piece
    /// names is looked up in the perf map of `pid`.
    pub fn in_space(
        &mut self,
        binaries: &Binaries,
        space: &AddressSpace,
        pid: Option<u32>,
        address: u64,
    ) -> Names {
        match (binaries.locate(space, address), pid) {
            (Some((binary, offset)), _) => self.in_binary(&binary, offset),
            (None, Some(pid)) if space.lookup(address).is_some() => {
                self.in_piece(pid, space.code_at(address), address)
            }
            (None, _) => {
                let mut names = self.unnamed(UNKNOWN, address);
                if let Some(code) = space.code_at(address) {
                    self.name_piece(&mut names, code, address);
                }
                names
            }
        }
    }

    /// Removes and returns a line for each table that could not be had since the last call.
    /// Missing binaries are told by [`Binaries::problems`].
    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings.0)
    }

    fn unnamed(&mut self, dso: &[u8], dso_offset: u64) -> Names {
        Names::new(self.strings.path(dso), dso_offset)
    }
}

impl Default for Symbolizer {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Symbolizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Symbolizer")
            .field("detail", &self.detail)
            .finish_non_exhaustive()
    }
}

#[derive(Default)]
struct Warnings(Vec<String>);

impl Warnings {
    fn add(&mut self, warning: fmt::Arguments<'_>) {
        if self.0.len() < MAX_WARNINGS {
            self.0
                .push(printable(warning.to_string().as_bytes()).into_owned());
        }
    }
}
