//! Finds and keeps the tables of names, and says why one cannot be had.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use unspool_elf::{Attempt, Binary};
use unspool_perf::Kernel;
use unspool_symbols::{JitMap, Kallsyms, KernelSearch, SourceTable, SymbolTable};

use crate::input::Lookup;
use crate::output::warn;

/// Tables of each kind that are kept at one time. Past it they are dropped, and read again as needed.
const MAX_TABLES: usize = 4096;

pub struct Tables {
    lookup: Lookup,
    kallsyms_path: Option<PathBuf>,
    kernel: Option<Option<Kallsyms>>,
    symbols: HashMap<u64, Option<SymbolTable>>,
    sources: HashMap<u64, Option<SourceTable>>,
    jit: HashMap<u32, Option<JitMap>>,
}

impl Tables {
    pub fn new(lookup: &Lookup, kallsyms_path: Option<&Path>) -> Self {
        Self {
            lookup: lookup.clone(),
            kallsyms_path: kallsyms_path.map(Path::to_owned),
            kernel: None,
            symbols: HashMap::default(),
            sources: HashMap::default(),
            jit: HashMap::default(),
        }
    }

    pub fn symbols(&mut self, binary: &Binary) -> Option<&SymbolTable> {
        table(&mut self.symbols, binary.id(), || {
            SymbolTable::of_binary(binary)
        })
    }

    pub fn sources(&mut self, binary: &Binary) -> Option<&SourceTable> {
        table(&mut self.sources, binary.id(), || {
            SourceTable::of_binary(binary)
        })
    }

    pub fn kallsyms(&mut self, kernel: &Kernel) -> Option<&Kallsyms> {
        let find = || find_kallsyms(kernel, self.kallsyms_path.as_deref(), &self.lookup);
        self.kernel.get_or_insert_with(find).as_ref()
    }

    pub fn jit_map(&mut self, pid: u32) -> Option<&JitMap> {
        table(&mut self.jit, pid, || find_jit_map(pid, &self.lookup))
    }
}

fn find_kallsyms(kernel: &Kernel, path: Option<&Path>, lookup: &Lookup) -> Option<Kallsyms> {
    let mut search = KernelSearch::new();
    if let Some(path) = path {
        search = search.with_path(path);
    }
    if let Some(id) = kernel.build_id() {
        search = search.with_build_id(id.clone());
    }
    if let Some(release) = kernel.release() {
        search = search.with_release(release);
    }
    if let Some((name, address)) = kernel.reference_symbol() {
        search = search.with_reference_symbol(name, address);
    }
    let explain = |attempts: Vec<Attempt>| {
        let places: Vec<_> = attempts.iter().map(ToString::to_string).collect();
        let id = kernel
            .build_id()
            .map_or("no build id".to_owned(), |id| format!("build id {id}"));
        warn(format_args!(
            "no names for the kernel ({id}); tried {}",
            places.join("; ")
        ));
    };
    search.find(&lookup.search()).map_err(explain).ok()
}

fn find_jit_map(pid: u32, lookup: &Lookup) -> Option<JitMap> {
    let name = format!("perf-{pid}.map");
    let temporary = lookup
        .symfs
        .as_deref()
        .unwrap_or(Path::new("/"))
        .join("tmp");
    let folders = lookup.binaries.iter().chain([&temporary]);
    let mut paths = folders
        .map(|folder| folder.join(&name))
        .chain(std::iter::once_with(|| JitMap::path_of_process(pid)).flatten());
    paths.find_map(|path| {
        match JitMap::open(&path) {
            Ok(map) if !map.is_empty() => return Some(map),
            Ok(_) => warn(format_args!(
                "{}: no line has the form START SIZE NAME",
                path.display()
            )),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => warn(format_args!("{}: {error}", path.display())),
        }
        None
    })
}

fn table<K: std::hash::Hash + Eq, T>(
    tables: &mut HashMap<K, Option<T>>,
    key: K,
    load: impl FnOnce() -> Option<T>,
) -> Option<&T> {
    if tables.len() >= MAX_TABLES && !tables.contains_key(&key) {
        tables.clear();
    }
    tables.entry(key).or_insert_with(load).as_ref()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_past_the_limit_are_dropped_and_read_again() {
        let mut tables = HashMap::default();
        (0..4096).for_each(|key| assert!(table(&mut tables, key, || Some("first")).is_some()));
        assert_eq!(table(&mut tables, 0, || Some("second")), Some(&"first"));
        table(&mut tables, 4096, || None);
        assert_eq!(table(&mut tables, 0, || Some("second")), Some(&"second"));
    }
}
