//! Python's frames in another process. `absent.rs` takes this module's place without the feature `python`.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use unspool::{AddressSpace, Frame, Memory, OwnedTrace};
use unspool_elf::Binaries;
pub use unspool_python::Calls;
use unspool_python::{Entry, Finder, Interpreter, Reader, Table, ThreadStates};

use crate::remote;

/// The memory of a thread's process, as it is now.
struct Live(u32);

impl Memory for Live {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        remote::read_into(self.0, address, buffer).is_ok_and(|count| count == buffer.len())
    }
}

/// The interpreter of a process whose threads are copied one by one.
pub struct Python {
    interpreter: Interpreter,
    states: ThreadStates,
    reader: Mutex<Reader>,
    table: Mutex<Table>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The interpreters that have been found in one process.
#[derive(Default)]
pub struct Interpreters {
    finder: Finder,
    known: Vec<Arc<Python>>,
    /// One for each whose frames cannot be read.
    pub warnings: BTreeSet<String>,
}

impl Interpreters {
    /// The one that a thread's native frames are in. Before any walk, without frames, it goes by the names of the
    /// binaries. `tid` is any live thread.
    pub fn find(
        &mut self,
        frames: Option<&[Frame]>,
        space: &AddressSpace,
        binaries: &Binaries,
        tid: u32,
    ) -> Option<Arc<Python>> {
        let found = match frames {
            Some(frames) => self.finder.find_running(frames, space, binaries),
            None => self.finder.find(space, binaries),
        };
        let found = found
            .map_err(|error| self.warnings.insert(error.to_string()))
            .ok()??;
        let is_found = |known: &&Arc<Python>| known.interpreter.runtime() == found.runtime();
        self.known.iter().find(is_found).cloned().or_else(|| {
            self.known.push(Python::new(found, tid));
            self.known.last().cloned()
        })
    }
}

impl Python {
    pub fn new(interpreter: Interpreter, tid: u32) -> Arc<Self> {
        Arc::new(Self {
            states: interpreter.thread_states(&Live(tid)),
            interpreter,
            reader: Mutex::default(),
            table: Mutex::default(),
        })
    }

    /// The frames of a thread that is stopped or asleep. With `tries_all`, it takes longer and finds a thread state that is new,
    /// or whose thread runs on a stack of the program's own.
    pub fn read(&self, tid: u32, sp: u64, tries_all: bool) -> Calls {
        let states = match tries_all {
            true => self.interpreter.thread_states(&Live(tid)).all(),
            false => self.states.near(sp),
        };
        lock(&self.reader).read(&self.interpreter, &Live(tid), &states)
    }

    /// Adds them to the thread's trace, and their names to `space`. Returns whether any are missing.
    pub fn add_frames(
        &self,
        calls: &Calls,
        trace: &mut OwnedTrace,
        max_depth: usize,
        space: &mut AddressSpace,
    ) -> bool {
        let entries = calls.among(trace.frames(), &self.interpreter, space);
        let has_missing = entries.contains(&Entry::Missing);
        *trace = lock(&self.table).trace(entries, trace.as_trace(), max_depth, space);
        has_missing
    }
}
