//! Taking the names of generated code from perf maps and jitdump files into the recording.
//!
//! Those files lie in a `/tmp` that may go with its process, and are overwritten by the next process with
//! that id. A runtime may write a name long after the code ran, even as it exits. So the recorder notes the
//! addresses that frames have, and looks them up when the process ends and now and then before.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::time::{Duration, Instant};

use unspool_elf::Backing;
use unspool_elf::internal::open_regular;
use unspool_perf::internal::Writer;
use unspool_perf::{Region, Sample};

use super::roots::{Roots, within};

/// Over all processes. Further addresses are named only if the files are still there.
const MAX_ADDRESSES: usize = 4 << 20;
/// One for each runtime in a process.
const MAX_DUMPS: usize = 16;
/// A kill loses the names of at least this long, and of more if the files are large.
const INTERVAL: Duration = Duration::from_secs(1);
/// The pause after reading the files is this many times as long as that took.
const PAUSE_FACTOR: u32 = 100;

pub struct JitFiles {
    processes: HashMap<u32, Process>,
    addresses: usize,
    due: Instant,
    /// The processes whose files could not be read, and the first reason.
    failures: Option<(BTreeSet<u32>, String)>,
}

/// The files are open while the process lives, which has them open too. Its parent may delete them as
/// soon as it has ended.
#[derive(Default)]
struct Process {
    addresses: BTreeSet<u64>,
    map: Option<File>,
    /// With the paths that the process mapped.
    dumps: Vec<(Vec<u8>, Option<File>)>,
    /// Whether there are new addresses in this round.
    is_fresh: bool,
    /// Whether all its names were taken when it ended. A child may still run its code.
    is_done: bool,
}

impl Process {
    /// A runtime may replace its map, so the one that has the name now comes first.
    fn open_map(&mut self, pid: u32, roots: &Roots) {
        let (root, inner_pid) = roots.of_process(pid);
        let opened = open_regular(root.join(format!("tmp/perf-{inner_pid}.map")));
        self.map = opened.ok().or(self.map.take());
    }

    fn keep(
        &mut self,
        pid: u32,
        has_ended: bool,
        roots: &Roots,
        writer: &mut Writer,
    ) -> io::Result<()> {
        if self.addresses.is_empty() {
            return Ok(());
        }
        self.open_map(pid, roots);
        if let Some(map) = &mut self.map {
            map.rewind()?;
            // Until the end, a line without its newline may be half written.
            let ending = if has_ended { "\n" } else { "" };
            writer.keep_perf_map(pid, map.chain(ending.as_bytes()), &self.addresses)?;
        }
        for (path, file) in &mut self.dumps {
            if file.is_none() {
                *file = open_regular(within(&roots.of_process(pid).0, path)).ok();
            }
            if let Some(file) = file {
                writer.keep_jitdump(pid, path, file, &self.addresses)?;
            }
        }
        Ok(())
    }
}

impl JitFiles {
    pub fn new() -> Self {
        Self {
            processes: HashMap::new(),
            addresses: 0,
            due: Instant::now() + INTERVAL,
            failures: None,
        }
    }

    pub fn note_dump(&mut self, pid: u32, path: &[u8], roots: &Roots) {
        let dumps = &mut self.processes.entry(pid).or_default().dumps;
        dumps.retain(|(known, _)| known != path);
        if dumps.len() < MAX_DUMPS {
            let file = open_regular(within(&roots.of_process(pid).0, path));
            dumps.push((path.to_vec(), file.ok()));
        }
    }

    pub fn note_sample(&mut self, sample: &Sample<'_>) {
        let own = sample.pid() as u32;
        for (frame, location) in sample.locations() {
            // Code that a process has from before its fork is in its parent's files.
            let mapper = match location.region() {
                Region::Generated { pid, .. } => pid,
                Region::Binary(it) if it.identity().backing() == Backing::Nameless => own,
                _ => continue,
            };
            for pid in [own].into_iter().chain((mapper != own).then_some(mapper)) {
                let process = self.processes.entry(pid).or_default();
                if self.addresses < MAX_ADDRESSES
                    && process.addresses.insert(frame.lookup_address())
                {
                    (process.is_fresh, process.is_done) = (true, false);
                    self.addresses += 1;
                }
            }
        }
    }

    /// The process has exited, or runs another program.
    pub fn end_process(&mut self, pid: u32, roots: &Roots, writer: &mut Writer) {
        let Some(mut process) = self.processes.remove(&pid) else {
            return;
        };
        let result = process.keep(pid, true, roots, writer);
        self.note_failure(pid, result);
        if process.dumps.is_empty() {
            self.addresses -= process.addresses.len();
            return;
        }
        process.dumps.iter_mut().for_each(|(_, file)| *file = None);
        (process.map, process.is_done) = (None, true);
        self.processes.insert(pid, process);
    }

    pub fn end_round(&mut self, roots: &Roots, writer: &mut Writer) {
        for (&pid, process) in &mut self.processes {
            if std::mem::take(&mut process.is_fresh) && process.map.is_none() {
                process.open_map(pid, roots);
            }
        }
        let began = Instant::now();
        if began >= self.due {
            self.keep_all(roots, writer);
            self.due = Instant::now() + INTERVAL.max(began.elapsed() * PAUSE_FACTOR);
        }
    }

    pub fn keep_all(&mut self, roots: &Roots, writer: &mut Writer) {
        let mut processes = std::mem::take(&mut self.processes);
        for (&pid, process) in processes.iter_mut().filter(|(_, it)| !it.is_done) {
            let result = process.keep(pid, false, roots, writer);
            self.note_failure(pid, result);
        }
        self.processes = processes;
    }

    fn note_failure(&mut self, pid: u32, result: io::Result<()>) {
        if let Err(error) = result {
            let first = || (BTreeSet::new(), error.to_string());
            self.failures.get_or_insert_with(first).0.insert(pid);
        }
    }

    pub fn warning(&self) -> Option<String> {
        let (pids, first) = self.failures.as_ref()?;
        Some(format!(
            "cannot keep the perf maps or jitdump files of {} processes: {first}",
            pids.len()
        ))
    }
}
