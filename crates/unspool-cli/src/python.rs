//! Python's frames in a core dump.

use std::collections::{BTreeMap, BTreeSet};

use unspool::{AddressSpace, OwnedTrace, Trace};
use unspool_elf::CoreDump;
use unspool_python::{Calls, Finder, Reader, Table};

#[derive(Default)]
pub struct DumpedPython {
    finder: Finder,
    /// The frames of all the threads of each interpreter, by its runtime address.
    calls: BTreeMap<u64, Calls>,
    table: Table,
    /// One for each interpreter whose frames cannot be read.
    pub warnings: BTreeSet<String>,
}

impl DumpedPython {
    /// A thread's trace with its Python frames, if it is in an interpreter. Their names are added to `space`.
    pub fn add_frames(
        &mut self,
        core: &CoreDump,
        native: Trace<'_>,
        max_depth: usize,
        space: &mut AddressSpace,
    ) -> Option<OwnedTrace> {
        let found = self
            .finder
            .find_running(native.frames(), space, core.binaries());
        let python = found
            .map_err(|error| self.warnings.insert(error.to_string()))
            .ok()??;
        let read = || Reader::new().read(&python, core, &python.thread_states(core).all());
        let calls = self.calls.entry(python.runtime()).or_insert_with(read);
        let entries = calls.among(native.frames(), &python, space);
        Some(self.table.trace(entries, native, max_depth, space))
    }
}
