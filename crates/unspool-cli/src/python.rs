//! Python's frames in a core dump.

use unspool::{AddressSpace, OwnedTrace, Trace};
use unspool_elf::CoreDump;
use unspool_python::{Calls, Finder, Interpreter, Reader, Table};

use crate::output::warn;
use crate::text::printable;

pub struct DumpedPython {
    interpreter: Interpreter,
    /// Of all the threads.
    calls: Calls,
    table: Table,
}

impl DumpedPython {
    /// Warns of an interpreter whose frames cannot be read.
    pub fn find(core: &CoreDump, name: &str) -> Option<Self> {
        let found = Finder::new().find(core.address_space(), core.binaries());
        let warn = |error: String| warn(format_args!("{name}: {}", printable(error.as_bytes())));
        let interpreter = found.map_err(|error| warn(error.to_string())).ok()??;
        let states = interpreter.thread_states(core).all();
        Some(Self {
            calls: Reader::new().read(&interpreter, core, &states),
            interpreter,
            table: Table::new(),
        })
    }

    /// A thread's trace with its Python frames, whose names are added to `space`.
    pub fn add_frames(
        &mut self,
        native: Trace<'_>,
        max_depth: usize,
        space: &mut AddressSpace,
    ) -> OwnedTrace {
        let entries = self.calls.among(native.frames(), &self.interpreter, space);
        self.table.trace(entries, native, max_depth, space)
    }
}
