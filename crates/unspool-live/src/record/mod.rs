//! A sampling profiler that unwinds as it records, and can write a `perf.data` with whole call chains.
//!
//! ```no_run
//! use std::process::Command;
//! use std::sync::atomic::AtomicBool;
//!
//! use unspool_live::record::Recorder;
//!
//! let (capture, mut child) = Recorder::new().output("perf.data").spawn(&mut Command::new("make"))?;
//! let summary = capture.run(&AtomicBool::new(false), |sample| {
//!     println!("{} frames, to {}", sample.frames().len(), sample.end());
//! })?;
//! println!("{}, with {} samples", child.wait()?, summary.samples());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Where it may load BPF, it gets the whole stack of each sample, up to 8 MiB. Otherwise it has perf's own
//! snapshots of 64 KiB. Either way it reads generated code from the process, and never stops that.

mod attach;
mod attr;
mod binaries;
mod bpf;
mod budget;
mod cache;
mod capture;
mod chain;
mod code;
mod delay;
mod error;
mod events;
mod file;
mod growth;
mod java;
mod jit_files;
mod output;
mod pipeline;
mod prefetch;
#[cfg_attr(not(feature = "python"), path = "python/absent.rs")]
mod python;
mod records;
mod ring;
mod roots;
mod skipped;
mod synthesize;
mod system;
mod vdso;
mod versions;
mod walk;

use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

use self::attach::Target;
pub use self::capture::Capture;
use self::capture::Setup;
pub use self::error::Error;

/// The options of a recording, and the two ways to begin one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Recorder {
    event: Option<String>,
    rate: Rate,
    children: bool,
    delay: Duration,
    off_cpu: bool,
    bpf: bool,
    duration: Option<Duration>,
    output: Option<PathBuf>,
    buildid_dir: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug)]
enum Rate {
    Frequency(u32),
    Period(u64),
}

impl Recorder {
    /// 999 samples a second, of cycles where there are counters and else of the CPU clock, to no file.
    pub fn new() -> Self {
        Self {
            event: None,
            rate: Rate::Frequency(999),
            children: true,
            delay: Duration::ZERO,
            off_cpu: false,
            bpf: true,
            duration: None,
            output: None,
            buildid_dir: None,
        }
    }

    /// Samples this event: one of perf's hardware, cache or software events, or a raw one as `rHEX`. It
    /// may end in `:u` or `:k`. Separate several with commas.
    pub fn event(mut self, name: impl Into<String>) -> Self {
        self.event = Some(name.into());
        self
    }

    /// The samples to take in each second that a thread runs. If the kernel allows fewer it takes those, and
    /// warns unless this is `u32::MAX`.
    pub fn frequency(mut self, hertz: u32) -> Self {
        self.rate = Rate::Frequency(hertz);
        self
    }

    /// Takes one sample for each period of this many events, in place of a frequency. A clock counts nanoseconds.
    pub fn period(mut self, events: u64) -> Self {
        self.rate = Rate::Period(events);
        self
    }

    /// Whether to record child processes, and threads that start later. It is on by default.
    pub fn children(mut self, children: bool) -> Self {
        self.children = children;
        self
    }

    /// Discards the samples of this initial delay. The duration counts from its end.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.delay = delay;
        self
    }

    /// Also takes a sample, of a second event, each time that a thread leaves the CPU, and records when it
    /// comes back. This needs the right to sample the kernel.
    pub fn off_cpu(mut self, off_cpu: bool) -> Self {
        self.off_cpu = off_cpu;
        self
    }

    /// Whether to try BPF. It is on by default.
    pub fn bpf(mut self, bpf: bool) -> Self {
        self.bpf = bpf;
        self
    }

    /// Ends the recording after this long, and leaves the process running.
    pub fn duration(mut self, duration: Duration) -> Self {
        self.duration = Some(duration);
        self
    }

    /// Writes this file, which is a valid `perf.data` at every moment and holds no bytes of any stack. A file
    /// that was there is renamed to end in `.old` once the capture runs.
    pub fn output(mut self, path: impl Into<PathBuf>) -> Self {
        self.output = Some(path.into());
        self
    }

    /// Copies into this build-id cache each binary that a stack reaches, and the kernel's symbols, so that the
    /// output keeps its names after a rebuild. perf's is `~/.debug`. Without one, binaries are read into memory.
    pub fn buildid_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.buildid_dir = Some(folder.into());
        self
    }

    /// Starts a command, and records it and all that it starts from their first instructions.
    ///
    /// Any other program that the calling thread starts before the recording ends is recorded too. This
    /// process's soft limit on descriptors is raised, and the command gets the one that it had.
    ///
    /// # Errors
    ///
    /// If the kernel refuses the event, or the file or the command cannot be opened. Nothing has run then.
    pub fn spawn(&self, command: &mut Command) -> Result<(Capture, Child), Error> {
        // The command gets its events by inheriting them.
        let mut setup = Setup::new(&self.clone().children(true), false)?;
        let followed = setup.follow(events::THIS_THREAD);
        followed.map_err(|error| setup.explain(&error))?;
        let mut capture = setup.into_capture(self)?;
        let child = capture.end_with(command)?;
        capture.begin(&[child.id()]);
        if !self.children {
            capture.keep_only(child.id());
        }
        Ok((capture, child))
    }

    /// Records a running process, its descendants, and all that they start from now on. The id may be that
    /// of any of its threads.
    ///
    /// That takes a descriptor for each thread and CPU, so it raises this process's soft limit on them.
    ///
    /// # Errors
    ///
    /// If there is no such process, the kernel refuses the event, or the file cannot be opened.
    pub fn attach(&self, pid: u32) -> Result<Capture, Error> {
        self.attach_all(&[pid])
    }

    /// As [`attach`](Self::attach), for several processes. The recording ends when all have exited.
    ///
    /// # Errors
    ///
    /// As for `attach`. A process that is gone is only a warning if there are others.
    pub fn attach_all(&self, pids: &[u32]) -> Result<Capture, Error> {
        self.attach_to(Target::Processes(pids))
    }

    /// Records these threads alone, until their processes have exited.
    ///
    /// # Errors
    ///
    /// As for [`attach_all`](Self::attach_all).
    pub fn attach_threads(&self, tids: &[u32]) -> Result<Capture, Error> {
        self.clone()
            .children(false)
            .attach_to(Target::Threads(tids))
    }

    fn attach_to(&self, target: Target<'_>) -> Result<Capture, Error> {
        let mut setup = Setup::new(self, true)?;
        let attached = attach::attach(&mut setup, target, self.children)?;
        let mut capture = setup.into_capture(self)?;
        capture.begin(&attached.given);
        capture.describe(attached, self.off_cpu);
        Ok(capture)
    }
}

impl Default for Recorder {
    fn default() -> Self {
        Self::new()
    }
}

/// The totals and warnings of a finished recording.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    samples: u64,
    stacks: u64,
    whole: u64,
    lost: u64,
    skipped: u64,
    warnings: Vec<String>,
}

impl Summary {
    /// The samples that were recorded.
    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// The samples that had a user stack to unwind.
    pub fn stacks(&self) -> u64 {
        self.stacks
    }

    /// The stacks that reached their root.
    pub fn whole_stacks(&self) -> u64 {
        self.whole
    }

    /// The samples, and other records, that were lost: because a buffer was full, or as [skipped](Self::skipped).
    pub fn lost(&self) -> u64 {
        self.lost
    }

    /// About how many of the lost samples the kernel dropped because it was busy with other BPF work.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }

    /// One message for each kind of problem, however often it occurred.
    pub fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
    }
}
