//! A recording in progress: one thread empties the kernel's rings, and the caller's unwinds.
//!
//! Opening a large binary takes longer than a ring takes to overflow, so one thread cannot do both. A *round* is one
//! pass over the rings, every 10 to 30 ms, and the handling of that batch of records.

use std::collections::{HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use unspool::Arch;
use unspool_elf::{Binaries, kernel_release};
use unspool_perf::{Sample, Session};

use super::attach::Attached;
use super::binaries::Files;
use super::bpf::{Control, Copier};
use super::delay::Delay;
use super::events::Events;
use super::file::Store;
use super::java::Jvms;
use super::pipeline::Pipeline;
use super::prefetch::Prefetched;
use super::records::{self, kind};
use super::ring::{Batch, Ring};
use super::skipped::Tally;
use super::system::{self, ExitWatch};
use super::walk::Walker;
use super::{Error, Recorder, Summary, python, synthesize};
use crate::process::sleepers::Sleeper;

/// About how long a record waits in its ring. Code and containers that are gone by then cannot be read.
const ROUND: Duration = Duration::from_millis(10);
/// Waking up costs more than unwinding a round's samples. So with BPF the rounds are longer, once there has
/// been no exec, new generated code or long copy for a while.
const SLOW_ROUND: Duration = Duration::from_millis(30);
const SLOW_AFTER: Duration = Duration::from_millis(500);
/// The last round's samples in generated code are truncated if the process exits before its code is read. In a short
/// run, a slow round would be several percent of all.
const SLOW_AFTER_JIT: Duration = Duration::from_secs(3);
/// With nothing to unwind, the other thread is woken only this often.
const IDLE_ROUND: Duration = Duration::from_millis(100);
/// The limit on records that wait to be unwound. Past it the rings fill up, and the kernel counts what is lost.
const MAX_QUEUE_BYTES: usize = 256 << 20;
/// The processes whose generated code is [saved](Prefetched) while the other thread is behind.
const MAX_JIT_PIDS: usize = 64;

/// Keeps the rings from overflowing while a large process is being attached to.
fn drain_if_due(batch: &mut Batch, rings: &[Ring]) {
    if batch.drained.elapsed() > ROUND && batch.size() < MAX_QUEUE_BYTES {
        batch.drain(rings);
    }
}

/// The kernel's side of a recording, before it is known what it will record.
pub(super) struct Setup {
    cpus: Vec<u32>,
    rings: Vec<Ring>,
    events: Events,
    copier: Result<Copier, String>,
    /// What has been drained and not yet handed on.
    batch: Batch,
    pub jvms: Jvms,
}

impl Setup {
    pub fn new(options: &Recorder, will_attach: bool) -> Result<Self, Error> {
        // There is a descriptor for each event, thread and CPU.
        system::raise_file_limit();
        let cpus = system::online_cpus().map_err(Error::new)?;
        let copier = match options.bpf {
            true => Copier::load(cpus.len(), will_attach && options.off_cpu),
            false => Err("BPF is turned off".to_owned()),
        };
        Ok(Self {
            events: Events::choose(options, &cpus, copier.is_ok())?,
            rings: Ring::open_all(&cpus, copier.is_err())?,
            cpus,
            copier,
            batch: Batch::new(),
            jvms: Jvms::default(),
        })
    }

    pub fn follow(&mut self, tid: u32) -> io::Result<()> {
        let program = self.copier.as_ref().ok().map(Copier::program);
        self.events.follow(tid, &self.rings, program)
    }

    /// Lets the first samples of a process that already runs have their Python frames.
    pub fn announce_python(&self, pid: u32) {
        if let Ok(copier) = &self.copier {
            python::announce(pid, &copier.control);
        }
    }

    /// Why a thread could not be followed.
    pub fn explain(&self, error: &io::Error) -> Error {
        self.events.explain(error)
    }

    /// Empties the rings, and gives all the records so far.
    pub fn drain(&mut self) -> impl Iterator<Item = &[u8]> {
        self.batch.drain(&self.rings);
        self.batch.records()
    }

    pub fn drain_if_due(&mut self) {
        drain_if_due(&mut self.batch, &self.rings);
    }

    pub fn into_capture(self, options: &Recorder) -> Result<Capture, Error> {
        let files = Arc::new(Files::new(options.buildid_dir.clone()));
        let binaries = Binaries::new(files.clone());
        let session = Session::new(binaries.clone()).with_kernel_release(kernel_release());
        let mut session = Arch::from_name(std::env::consts::ARCH)
            .into_iter()
            .fold(session, Session::with_arch);
        for event in &self.events.list {
            session
                .add_event(event.attr.bytes(), &event.ids)
                .map_err(Error::new)?;
        }
        let create =
            |path: &PathBuf| Store::create(path, session.events(), &self.cpus, files.clone());
        let with_periods = self.events.list.iter().filter(|it| it.attr.omits_period());
        let periods =
            with_periods.flat_map(|it| it.ids.iter().map(|&id| (id, it.attr.sample_period)));
        let control = self.copier.as_ref().ok().map(|it| it.control.clone());
        let prefetched = Arc::<Prefetched>::default();
        let mut capture = Capture {
            why_no_bpf: self.copier.as_ref().err().cloned(),
            pipeline: Pipeline {
                store: options.output.as_ref().map(create).transpose()?,
                session,
                files,
                copier: self.copier.ok(),
                walker: Walker::new(binaries, prefetched.clone()),
                summary: Summary {
                    warnings: self.events.warnings(options),
                    ..Summary::default()
                },
                periods: periods.collect(),
                sleepers: None,
                delay: Delay::default(),
                only_thread: None,
                throttles: 0,
                tally: Tally::new(&self.events.list[0].ids),
                now: Instant::now(),
            },
            reader: Reader {
                rings: self.rings,
                events: self.events,
                batch: self.batch,
                control,
                prefetched,
                processes: Vec::new(),
                command: None,
                deadline: None,
            },
            delay: options.delay,
            duration: options.duration,
        };
        capture.pipeline.walker.jvms = self.jvms;
        let switches = capture
            .reader
            .events
            .list
            .last()
            .filter(|_| options.off_cpu);
        capture.pipeline.delay.switch_ids = switches.iter().flat_map(|it| it.ids.clone()).collect();
        if capture
            .reader
            .events
            .list
            .iter()
            .any(|it| it.attr.exclude_kernel() == 0)
        {
            capture.add_synthesized(synthesize::kernel());
        }
        Ok(capture)
    }
}

/// A recording that has begun. The kernel's buffers hold only a moment of it, so [`run`](Self::run) it soon.
#[must_use]
pub struct Capture {
    reader: Reader,
    pipeline: Pipeline,
    why_no_bpf: Option<String>,
    delay: Duration,
    duration: Option<Duration>,
}

impl Capture {
    /// If the stacks come from perf's own snapshots, and so may be cut, the reason.
    pub fn why_no_bpf(&self) -> Option<&str> {
        self.why_no_bpf.as_deref()
    }

    /// The binaries that the processes map, for naming their frames.
    pub fn binaries(&self) -> &Binaries {
        self.pipeline.session.binaries()
    }

    /// Starts a command that is not recorded, such as `sleep 5` or a load generator, and ends the recording
    /// when that exits. It is for a capture from [`attach`](Recorder::attach).
    ///
    /// # Errors
    ///
    /// If the command cannot be started.
    pub fn end_with(&mut self, command: &mut Command) -> Result<Child, Error> {
        let child = system::with_given_file_limit(command).spawn();
        let child =
            child.map_err(|error| Error::of_command(command.get_program().display(), &error))?;
        self.reader.command = Some(ExitWatch::new(child.id()));
        Ok(child)
    }

    /// Records until the processes have exited, the duration is over or `stop` is set, and calls `each` with every
    /// unwound sample in time order. It neither waits for the process nor signals it.
    ///
    /// # Errors
    ///
    /// If the file cannot be written. It then holds the recording up to that moment.
    pub fn run(
        self,
        stop: &AtomicBool,
        mut each: impl FnMut(&Sample<'_>),
    ) -> Result<Summary, Error> {
        let Self {
            mut reader,
            mut pipeline,
            ..
        } = self;
        pipeline.store.iter_mut().for_each(Store::begin);
        let (queued, files) = (AtomicUsize::new(0), pipeline.files.clone());
        thread::scope(|scope| {
            let (sender, batches) = mpsc::channel();
            let read = || reader.run(stop, &files, &queued, sender);
            let named = thread::Builder::new().name("unspool-rings".to_owned());
            named
                .spawn_scoped(scope, read)
                .map_err(|error: io::Error| Error::new(error))?;
            batches.into_iter().try_for_each(|batch: Batch| {
                queued.fetch_sub(batch.size(), Relaxed);
                pipeline.add_batch(&batch, &mut each)
            })
        })?;
        pipeline.finish(&reader.events, reader.rings.len())
    }

    /// Starts the clock, and has the recording end when all of these have exited.
    pub(super) fn begin(&mut self, pids: &[u32]) {
        pids.iter()
            .for_each(|&pid| self.pipeline.files.roots.note(pid));
        self.reader.processes = pids.iter().copied().map(ExitWatch::new).collect();
        let now = Instant::now();
        if !self.delay.is_zero() {
            let delay = u64::try_from(self.delay.as_nanos()).unwrap_or(u64::MAX);
            self.pipeline.delay.end = system::record_time(now).saturating_add(delay);
        }
        let end = |duration| now.checked_add(self.delay)?.checked_add(duration);
        self.reader.deadline = self.duration.and_then(end);
    }

    /// Drops the samples of all other threads.
    pub(super) fn keep_only(&mut self, tid: u32) {
        self.pipeline.only_thread = Some(tid);
    }

    /// Synthesizes records for what existed before the events were opened: the threads, their code and, if `off_cpu`, their sleeps.
    pub(super) fn describe(&mut self, attached: Attached, off_cpu: bool) {
        let (time, mut processes) = (
            system::record_time(Instant::now()),
            synthesize::Processes::default(),
        );
        let (mut sleepers, mut forbidden) = (Vec::new(), 0);
        for (&pid, threads) in &attached.threads {
            self.pipeline.files.roots.note(pid);
            self.add_synthesized(processes.describe(pid, threads));
            let drain = || drain_if_due(&mut self.reader.batch, &self.reader.rings);
            let registers = |tid| self.pipeline.copier.as_ref()?.registers.as_ref()?.read(tid);
            match off_cpu.then(|| Sleeper::copy_all(pid, threads, registers, drain)) {
                Some(Ok(copies)) => sleepers.extend(copies),
                Some(Err(error)) if error.kind() == io::ErrorKind::PermissionDenied => {
                    forbidden += 1
                }
                _ => {}
            }
            drain_if_due(&mut self.reader.batch, &self.reader.rings);
        }
        self.reader.batch.drain(&self.reader.rings);
        // A thread that has switched since it got its events has records of its own.
        let switches = self
            .reader
            .batch
            .records()
            .filter(|it| records::kind_and_size(it).0 == kind::SWITCH);
        let moved: HashSet<u32> = switches.map(records::tid).collect();
        sleepers.retain(|sleeper| !moved.contains(&sleeper.tid));
        self.pipeline.sleepers = (!sleepers.is_empty()).then_some((sleepers, time));

        let warnings = &mut self.pipeline.summary.warnings;
        warnings.extend(attached.warning);
        warnings.extend((forbidden != 0).then(|| {
            format!(
                "sleeps that began before the recording are missing in {forbidden} processes, as reading \
                 their stacks needs the right to trace them (root, or kernel.yama.ptrace_scope=0)"
            )
        }));
    }

    fn add_synthesized(&mut self, records: Vec<Vec<u8>>) {
        for record in records {
            self.pipeline.add(&record, &mut |_| {});
        }
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture")
            .field("why_no_bpf", &self.why_no_bpf)
            .finish_non_exhaustive()
    }
}

struct Reader {
    rings: Vec<Ring>,
    events: Events,
    batch: Batch,
    control: Option<Arc<Control>>,
    prefetched: Arc<Prefetched>,
    /// Those that have not exited yet.
    processes: Vec<ExitWatch>,
    /// One that ends the recording by itself.
    command: Option<ExitWatch>,
    deadline: Option<Instant>,
}

impl Reader {
    fn is_over(&mut self) -> bool {
        while self
            .processes
            .pop_if(|process| process.has_exited())
            .is_some()
        {}
        self.processes.is_empty()
            || self.command.as_ref().is_some_and(ExitWatch::has_exited)
            || self
                .deadline
                .is_some_and(|deadline| Instant::now() >= deadline)
    }

    fn run(
        &mut self,
        stop: &AtomicBool,
        files: &Files,
        queued: &AtomicUsize,
        sender: mpsc::Sender<Batch>,
    ) {
        let [mut sent, mut last_activity, mut behind] = [Instant::now(); 3];
        // The processes that have most recently begun to map generated code.
        let mut jit_pids = VecDeque::new();
        while !(stop.load(Relaxed) || self.is_over()) {
            if self.control.as_ref().is_none_or(|it| it.take_long_copy()) {
                last_activity = Instant::now();
            }
            let slow_after = match jit_pids.is_empty() {
                true => SLOW_AFTER,
                false => SLOW_AFTER_JIT,
            };
            let round = if last_activity.elapsed() < slow_after {
                ROUND
            } else {
                SLOW_ROUND
            };
            // The interval has jitter, or JIT code that is rewritten with the same period would look unchanged.
            let round = round * (70 + RandomState::new().hash_one(()) % 70) as u32 / 100;
            // A ring that is half full ends the wait. They hang up if the thread that opened them has exited.
            if system::poll(self.rings.iter().map(AsFd::as_fd), round) & libc::POLLHUP != 0 {
                thread::sleep(ROUND / 4);
            }
            if queued.load(Relaxed) > MAX_QUEUE_BYTES {
                thread::sleep(ROUND);
                continue;
            }
            let batch = self.batch.next_round(&self.rings);
            // These cannot wait for the other thread, which may be behind.
            let mut noted = None;
            for record in batch.records() {
                let (pid, code) = (records::pid(record), records::anonymous_code(record));
                files.vdso32.note(record);
                // A runtime may have entered its container since its exec.
                if records::is_exec(record) || code.is_some() && noted.replace(pid) != Some(pid) {
                    files.roots.note(pid);
                    last_activity = batch.drained;
                }
                if code.is_some() && !jit_pids.contains(&pid) {
                    jit_pids.truncate(MAX_JIT_PIDS - 1);
                    jit_pids.push_front(pid);
                }
                if let (Some(control), Some(code)) = (&self.control, code) {
                    control.mark_generated(code);
                }
                if let Some(control) = self
                    .control
                    .as_ref()
                    .filter(|_| python::maps_interpreter(record))
                {
                    python::announce(pid, control);
                }
            }
            if queued.load(Relaxed) != 0 {
                self.prefetched.save(&batch, &jit_pids);
                behind = batch.drained;
            } else if behind + SLOW_AFTER < batch.drained {
                self.prefetched.clear();
            }
            if batch.size() != 0 || sent + IDLE_ROUND < batch.drained {
                sent = batch.drained;
                queued.fetch_add(batch.size(), Relaxed);
                if sender.send(batch).is_err() {
                    break;
                }
            }
        }
        self.events.disable();
        let mut last = std::mem::replace(&mut self.batch, Batch::new());
        last.drain(&self.rings);
        queued.fetch_add(last.size(), Relaxed);
        let _ = sender.send(last);
    }
}
