//! The recorded processes that run Python, and its frames in their samples. `absent.rs` takes this module's place
//! without the feature `python`.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use unspool::{AddressSpace, GeneratedCode};
use unspool_elf::{Binaries, Search};
use unspool_perf::DetachedSample;
use unspool_python::internal::is_interpreter_path;
use unspool_python::{Calls, Finder, Interpreter, Reader, Table};

use super::bpf::{Control, StackCopy, program_of};
use super::records;
use crate::process::sleepers::sleeps_since;
use crate::python::Python;

/// Past this they are all forgotten, and each is looked at again at its next sample.
const MAX_PROCESSES: usize = 4096;
const MAX_WARNINGS: usize = 8;

#[derive(Default)]
pub struct Pythons {
    finder: Finder,
    processes: HashMap<u32, Option<Arc<Interpreter>>>,
    /// The last process whose sleeping threads were read.
    sleeping: Option<(u32, Arc<Python>)>,
    reader: Reader,
    table: Table,
    /// How many of the table's pieces the recording has.
    named: usize,
    /// The samples of Python processes, and those for which the BPF program did not know the interpreter.
    samples: u64,
    unread: u64,
    warnings: BTreeSet<String>,
}

/// Tells the BPF program of a process's interpreter, if it has one.
///
/// Until then samples lack their Python frames. So this looks at the process as it is now, and does not wait for the
/// records before to be handled, nor for the recording's copy of the binary.
pub fn announce(pid: u32, control: &Control) {
    let binaries = Binaries::new(Search::new());
    if let Ok(space) = binaries.address_space_of(pid)
        && let Ok(Some(python)) = Finder::new().find(&space, &binaries)
        && let Some(program) = program_of(pid)
    {
        control.add_python(program, &python);
    }
}

/// Whether a record tells that an interpreter has been mapped.
pub fn maps_interpreter(record: &[u8]) -> bool {
    records::code_path(record).is_some_and(is_interpreter_path)
}

impl Pythons {
    /// The process has mapped an interpreter or run another program, or its id is another's now.
    pub fn forget(&mut self, pid: u32) {
        self.processes.remove(&pid);
    }

    fn of(
        &mut self,
        pid: u32,
        space: &AddressSpace,
        binaries: &Binaries,
    ) -> Option<Arc<Interpreter>> {
        if let Some(known) = self.processes.get(&pid) {
            return known.clone();
        }
        // In an exec the program is not mapped yet.
        space.mappings().next()?;
        let found = self.finder.find(space, binaries).unwrap_or_else(|error| {
            self.warn(error.to_string());
            None
        });
        if self.processes.len() >= MAX_PROCESSES {
            self.processes.clear();
        }
        self.processes
            .entry(pid)
            .or_insert(found.map(Arc::new))
            .clone()
    }

    /// The same, unless the sample's frames are in another interpreter: one under an unusual name, or one that has
    /// taken the place of the first.
    fn running(
        &mut self,
        sample: &DetachedSample,
        binaries: &Binaries,
    ) -> Option<Arc<Interpreter>> {
        let (pid, space, frames) = (
            sample.pid().cast_unsigned(),
            sample.address_space(),
            sample.user_frames(),
        );
        let known = self.of(pid, space, binaries);
        let is_in = |python: &Arc<Interpreter>| {
            frames
                .iter()
                .any(|it| python.evaluator().contains(&it.lookup_address()))
        };
        if known.as_ref().is_some_and(is_in) {
            return known;
        }
        match self.finder.find_running(frames, space, binaries) {
            Ok(Some(found))
                if known
                    .as_ref()
                    .is_none_or(|known| known.runtime() != found.runtime()) =>
            {
                let found = Arc::new(found);
                self.processes.insert(pid, Some(found.clone()));
                return Some(found);
            }
            Ok(_) => {}
            Err(error) => self.warn(error.to_string()),
        }
        known
    }

    fn warn(&mut self, warning: String) {
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.insert(warning);
        }
    }

    /// What reads the Python frames of a thread that sleeps when the recording begins.
    pub fn of_sleeper(
        &mut self,
        sample: &DetachedSample,
        binaries: &Binaries,
        control: Option<&Control>,
    ) -> Option<Arc<Python>> {
        let pid = sample.pid().cast_unsigned();
        if self.sleeping.as_ref().is_none_or(|(last, _)| *last != pid) {
            let interpreter = control.and(self.of(pid, sample.address_space(), binaries))?;
            self.sleeping = Some((
                pid,
                Python::new((*interpreter).clone(), sample.tid().cast_unsigned()),
            ));
        }
        self.sleeping.as_ref().map(|(_, python)| python.clone())
    }

    /// Adds Python's frames to a sample that has been walked.
    pub fn complete(
        &mut self,
        sample: &mut DetachedSample,
        copy: Option<StackCopy<'_>>,
        control: Option<&Control>,
        binaries: &Binaries,
    ) {
        if sample.registers().is_none() || copy.is_some_and(|copy| copy.has_no_stack()) {
            return;
        }
        let Some(python) = self.running(sample, binaries) else {
            return;
        };
        let Some(control) = control else {
            if self.warnings.is_empty() {
                self.warn("Python's functions are not shown, as only the BPF program can copy them at the moment of a sample".to_owned());
            }
            return;
        };
        let calls = copy.and_then(|copy| match copy.pieces(&python) {
            Some(pieces) => Some(self.reader.read(&python, &pieces, &pieces.states)),
            None => {
                control.add_python(copy.program(), &python);
                read_late(&python, sample, copy.switches())
            }
        });
        self.samples += 1;
        self.unread += u64::from(calls.is_none());
        self.add_calls(sample, &calls.unwrap_or_default());
    }

    /// The same with frames that have been read.
    pub fn add_calls(&mut self, sample: &mut DetachedSample, calls: &Calls) {
        let Some(Some(python)) = self.processes.get(&sample.pid().cast_unsigned()) else {
            return;
        };
        let Some((end, end_address)) = sample.as_sample().map(|it| (it.end(), it.end_address()))
        else {
            return;
        };
        let entries = calls.among(sample.user_frames(), python, sample.address_space());
        let frames: Vec<_> = entries
            .into_iter()
            .map(|entry| self.table.frame(entry))
            .collect();
        sample.set_user_frames(&frames, end, end_address);
    }

    /// The names that frames have needed since the last call.
    pub fn new_names(&mut self) -> &[GeneratedCode] {
        let pieces = self.table.pieces();
        &pieces[std::mem::replace(&mut self.named, pieces.len())..]
    }

    pub fn warnings(&self) -> Vec<String> {
        let unread = (self.unread > 100 + self.samples / 10).then(|| {
            format!(
                "{} of {} samples lack Python's functions, as they were taken before the recorder knew of their interpreter",
                self.unread, self.samples
            )
        });
        self.warnings.iter().cloned().chain(unread).collect()
    }
}

/// The BPF program learns of an interpreter some milliseconds after its start. A sleep that began before that may be the
/// longest of the recording, and while it lasts its frames are as they were.
fn read_late(interpreter: &Interpreter, sample: &DetachedSample, switches: u64) -> Option<Calls> {
    let (tid, sp) = (sample.tid().cast_unsigned(), sample.registers()?.sp());
    let read = || Python::new(interpreter.clone(), tid).read(tid, sp, false);
    sleeps_since(tid, switches)
        .then(read)
        .filter(|_| sleeps_since(tid, switches))
}
