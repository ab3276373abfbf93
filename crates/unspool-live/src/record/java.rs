//! The JVMs among the recorded processes, and the names of their code that the recording still lacks.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::Path;

use unspool::{AddressSpace, GeneratedCode, Memory, Registers, Trace, Unwinder};
use unspool_elf::{Binaries, Search};
use unspool_perf::DetachedSample;

use crate::remote::hotspot::{Jvm, Library, Thread};

/// The name of an address whose code may have been replaced before it was read.
const UNKNOWN: &[u8] = b"[unknown]";
/// A JVM finishes starting within this many rounds, unless it pre-touches a large heap.
const EAGER_ROUNDS: u32 = 64;
/// After this many rounds without a sample, we check whether a process still exists.
const IDLE_ROUNDS: u32 = 100;

#[derive(Default)]
pub struct Jvms {
    /// Those that have run generated code, or ran before the recording.
    processes: HashMap<u32, Process>,
    /// For each, the rounds since its last sample.
    idle_rounds: HashMap<u32, u32>,
}

enum Process {
    /// It may yet map one.
    NoJvm,
    /// Its JVM could not be read so far, and is tried less and less often.
    Starting {
        library: Library,
        rounds: u32,
        is_due: bool,
    },
    /// With the thread through which its memory is read, until that exits. The main thread usually lives longest.
    Running(Box<Jvm>, Option<u32>),
}

impl Jvms {
    /// Starts to watch the JVM of a process that is about to be recorded, so that its first samples get names.
    pub fn attach(&mut self, pid: u32, tid: u32) {
        if !self.processes.contains_key(&pid) {
            let binaries = Binaries::new(Search::new());
            let space = binaries.address_space_of(tid).unwrap_or_default();
            self.of([pid, tid], &space, &binaries);
        }
    }

    pub fn note_mapping(&mut self, pid: u32) {
        if matches!(self.processes.get(&pid), Some(Process::NoJvm)) {
            self.forget(pid);
        }
    }

    pub fn forget(&mut self, pid: u32) {
        self.processes.remove(&pid);
        self.idle_rounds.remove(&pid);
    }

    pub fn end_round(&mut self) {
        self.processes.retain(|&pid, process| {
            match process {
                Process::NoJvm => {}
                Process::Starting { rounds, is_due, .. } => {
                    *rounds = rounds.saturating_add(1);
                    *is_due |= *rounds < EAGER_ROUNDS || rounds.is_power_of_two();
                }
                Process::Running(jvm, tid) => *tid = tid.filter(|&tid| jvm.watch(tid)),
            }
            // An exited process's last samples may still wait to be unwound.
            let idle = self.idle_rounds.entry(pid).or_default();
            *idle = idle.wrapping_add(1);
            let is_kept =
                !idle.is_multiple_of(IDLE_ROUNDS) || Path::new(&format!("/proc/{pid}")).exists();
            is_kept || self.idle_rounds.remove(&pid).is_none()
        });
    }

    /// The JVM of a process, by its id and that of one of its threads. Only samples after the first call are
    /// sure to get names.
    pub fn of(
        &mut self,
        ids: [u32; 2],
        space: &AddressSpace,
        binaries: &Binaries,
    ) -> Option<&mut Jvm> {
        Some(self.with_thread(ids, space, binaries)?.0)
    }

    fn with_thread(
        &mut self,
        ids: [u32; 2],
        space: &AddressSpace,
        binaries: &Binaries,
    ) -> Option<(&mut Jvm, u32)> {
        let starting = |library| Process::Starting {
            library,
            rounds: 0,
            is_due: true,
        };
        self.idle_rounds.remove(&ids[0]);
        let find = || Library::find(space, binaries).map_or(Process::NoJvm, starting);
        let process = self.processes.entry(ids[0]).or_insert_with(find);
        if let Process::Starting {
            library, is_due, ..
        } = process
            && std::mem::take(is_due)
            && let Some((jvm, tid)) = ids
                .iter()
                .find_map(|&tid| Some((Jvm::read(library, tid)?, tid)))
        {
            *process = Process::Running(Box::new(jvm), Some(tid));
        }
        match process {
            Process::Running(jvm, tid) => Some((jvm, *tid.get_or_insert(ids[1]))),
            _ => None,
        }
    }

    /// `None` unless the stack has Java frames.
    pub fn unwind(
        &mut self,
        sample: &DetachedSample,
        (registers, memory): (&Registers, &dyn Memory),
        unwinder: &mut Unwinder,
        binaries: &Binaries,
    ) -> Option<Trace<'_>> {
        let time = sample.time()?;
        let (ids, space) = (
            [sample.pid() as u32, sample.tid() as u32],
            sample.address_space(),
        );
        let (jvm, tid) = self.with_thread(ids, space, binaries)?;
        let thread = Thread {
            tid,
            moment: time..time,
            space,
            registers,
            memory,
        };
        jvm.unwind(&thread, unwinder, binaries)
    }

    /// The pieces that `space` lacks for the stack that was last found in this process.
    pub fn new_names(&mut self, pid: u32, space: &AddressSpace) -> Vec<GeneratedCode> {
        let Some(Process::Running(jvm, _)) = self.processes.get_mut(&pid) else {
            return Vec::new();
        };
        let mut space = Cow::Borrowed(space);
        let pieces = jvm.take_names().filter_map(|(address, piece)| {
            let known = space.code_at(address);
            let piece = piece.or_else(|| {
                known.map(|_| GeneratedCode::new(address..address + 1).with_name(UNKNOWN.to_vec()))
            })?;
            // The names are compared because a method is read again after each unloading of classes.
            let is_same = |known: &GeneratedCode| {
                known.id() == piece.id()
                    || (known.range(), known.name()) == (piece.range(), piece.name())
            };
            if known.is_some_and(is_same) {
                return None;
            }
            space.to_mut().add_code(piece.clone());
            Some(piece)
        });
        pieces.collect()
    }
}
