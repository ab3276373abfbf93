//! Python's frames in another process. `absent.rs` takes this module's place without the feature `python`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use unspool::{AddressSpace, Memory, OwnedTrace};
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

impl Python {
    /// `tid` is any thread that lives.
    pub fn find(
        space: &AddressSpace,
        binaries: &Binaries,
        tid: u32,
        warnings: &mut Vec<String>,
    ) -> Option<Arc<Self>> {
        let found = Finder::new().find(space, binaries);
        let interpreter = found
            .map_err(|error| warnings.push(error.to_string()))
            .ok()??;
        Some(Self::new(interpreter, tid))
    }

    pub fn new(interpreter: Interpreter, tid: u32) -> Arc<Self> {
        Arc::new(Self {
            states: interpreter.thread_states(&Live(tid)),
            interpreter,
            reader: Mutex::default(),
            table: Mutex::default(),
        })
    }

    /// The frames of a thread that stands still. With `tries_all`, it takes longer and finds a thread state that is new,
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
