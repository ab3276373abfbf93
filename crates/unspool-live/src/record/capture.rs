//! A recording in progress: one thread empties the kernel's rings, and the caller's unwinds.
//!
//! They are two because opening a large binary takes longer than a ring of snapshots lasts.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use unspool::Arch;
use unspool_elf::{Binaries, Search, kernel_release};
use unspool_perf::{Sample, Session};

use super::attr::flag;
use super::binaries::Files;
use super::bpf::{Control, Copier};
use super::events::{self, Events};
use super::file::Writer;
use super::pipeline::Pipeline;
use super::records::{self, kind};
use super::ring::{Batch, Ring};
use super::system::{self, ExitWatch};
use super::walk::Walker;
use super::{Error, Recorder, Summary};

/// About how long a record waits in its ring. Code and containers that are gone by then cannot be read.
const ROUND: Duration = Duration::from_millis(10);
/// Waking up costs more than unwinding a round's samples. So with BPF the rounds are longer, once there has
/// been no exec, new generated code or long copy for a while.
const CALM_ROUND: Duration = Duration::from_millis(30);
const CALM_AFTER: Duration = Duration::from_millis(500);
/// With nothing to unwind, the other thread is woken only this often.
const IDLE_ROUND: Duration = Duration::from_millis(100);
/// Of records that wait to be unwound. Past it the rings fill up, and the kernel counts what is lost.
const MAX_QUEUE_BYTES: usize = 256 << 20;

/// The kernel's side of a recording, before it is known what it will record.
pub(super) struct Setup {
    cpus: Vec<u32>,
    rings: Vec<Ring>,
    events: Events,
    copier: Result<Copier, String>,
    /// What has been drained and not yet handed on.
    batch: Batch,
}

impl Setup {
    pub fn new(options: &Recorder) -> Result<Self, Error> {
        let cpus = system::online_cpus().map_err(Error::new)?;
        let copier = match options.bpf {
            true => Copier::load(cpus.len()),
            false => Err("BPF is turned off".to_owned()),
        };
        Ok(Self {
            events: Events::choose(options, &cpus, copier.is_ok())?,
            rings: Ring::open_all(&cpus, copier.is_err())?,
            cpus,
            copier,
            batch: Batch::new(),
        })
    }

    /// A thread that has exited is no error.
    pub fn follow(&mut self, tid: u32) -> Result<(), Error> {
        match self.events.follow(
            tid,
            &self.rings,
            self.copier.as_ref().ok().map(Copier::program),
        ) {
            Err(error) if error.raw_os_error() != Some(libc::ESRCH) => {
                Err(events::explain(&self.events.list[0].attr, &error))
            }
            _ => Ok(()),
        }
    }

    /// Follows each thread of a running process, and gives their ids.
    pub fn follow_process(&mut self, pid: u32) -> Result<Vec<u32>, Error> {
        let gone = || Error::new(format_args!("there is no process {pid}"));
        let mut known = HashSet::new();
        // A thread that starts meanwhile inherits the events if its creator has them, and a FORK says so.
        // If not, the next listing has it.
        for _ in 0..3 {
            let threads = records::threads_of(pid).map_err(|_| gone())?;
            self.batch.drain(&self.rings);
            let forks = self
                .batch
                .records()
                .filter(|it| records::kind_and_size(it).0 == kind::FORK);
            known.extend(forks.map(records::tid));
            for tid in threads.into_iter().filter(|&tid| known.insert(tid)) {
                self.follow(tid)?;
            }
        }
        match self.events.list.iter().any(|event| event.ids.is_empty()) {
            true => Err(gone()),
            false => records::threads_of(pid).map_err(|_| gone()),
        }
    }

    pub fn into_capture(self, options: &Recorder) -> Result<Capture, Error> {
        let search = options
            .buildid_dir
            .iter()
            .fold(Search::new(), Search::buildid_dir);
        let files = Arc::new(Files::new(search));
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
        let create = |path: &PathBuf| Writer::create(path, session.events(), &self.cpus);
        let control = self.copier.as_ref().ok().map(|it| it.control.clone());
        let mut capture = Capture {
            why_no_bpf: self.copier.as_ref().err().cloned(),
            pipeline: Pipeline {
                writer: options.output.as_ref().map(create).transpose()?,
                session,
                files,
                copier: self.copier.ok(),
                walker: Walker::new(binaries),
                summary: Summary::default(),
            },
            reader: Reader {
                rings: self.rings,
                events: self.events,
                batch: self.batch,
                control,
                process: None,
                deadline: None,
            },
            buildid_dir: options.buildid_dir.clone(),
        };
        if capture.reader.events.list[0].attr.flags & flag::EXCLUDE_KERNEL == 0 {
            capture.add_made_up(records::describe_kernel());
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
    buildid_dir: Option<PathBuf>,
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

    /// Records until the process exits, the duration is over or `stop` is set, and calls `each` with every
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
            buildid_dir,
            ..
        } = self;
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
        pipeline.finish(reader.events.lost(), buildid_dir.as_deref())
    }

    pub(super) fn begin(&mut self, pid: u32, duration: Option<Duration>) {
        self.pipeline.files.note_process(pid);
        self.reader.process = Some(ExitWatch::new(pid));
        self.reader.deadline = duration.and_then(|duration| Instant::now().checked_add(duration));
    }

    pub(super) fn add_made_up(&mut self, records: Vec<Vec<u8>>) {
        for record in records {
            self.pipeline.add(&record, Instant::now(), &mut |_| {});
        }
    }

    /// Nothing was recorded, so leave no file.
    pub(super) fn abandon(self) {
        if let Some(writer) = self.pipeline.writer {
            writer.undo();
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
    process: Option<ExitWatch>,
    deadline: Option<Instant>,
}

impl Reader {
    fn run(
        &mut self,
        stop: &AtomicBool,
        files: &Files,
        queued: &AtomicUsize,
        sender: mpsc::Sender<Batch>,
    ) {
        let (mut sent, mut stirred) = (Instant::now(), Instant::now());
        while !(stop.load(Relaxed)
            || self
                .deadline
                .is_some_and(|deadline| Instant::now() >= deadline)
            || self.process.as_ref().is_some_and(ExitWatch::has_exited))
        {
            if self.control.as_ref().is_none_or(|it| it.take_long_copy()) {
                stirred = Instant::now();
            }
            let round = if stirred.elapsed() < CALM_AFTER {
                ROUND
            } else {
                CALM_ROUND
            };
            // At a steady beat, generated code that is rewritten to the same beat would look unchanged.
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
            // These two cannot wait for the other thread, which may be behind.
            for record in batch.records() {
                if records::is_exec(record) {
                    files.note_process(records::pid(record));
                    stirred = batch.drained;
                } else if let (Some(control), Some(code)) =
                    (&self.control, records::anonymous_code(record))
                {
                    control.mark_generated(code);
                    stirred = batch.drained;
                }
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
