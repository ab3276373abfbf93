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

mod allowance;
mod attr;
mod binaries;
mod bpf;
mod capture;
mod chain;
mod code;
mod error;
mod events;
mod file;
mod pipeline;
mod records;
mod ring;
mod system;
mod walk;

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

pub use self::capture::Capture;
use self::capture::Setup;
pub use self::error::Error;

/// The options of a recording, and the two ways to begin one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Recorder {
    event: Option<String>,
    frequency: u32,
    off_cpu: bool,
    bpf: bool,
    duration: Option<Duration>,
    output: Option<PathBuf>,
    buildid_dir: Option<PathBuf>,
}

impl Recorder {
    /// 999 samples a second, of cycles where there are counters and else of the CPU clock, to no file.
    pub fn new() -> Self {
        Self {
            event: None,
            frequency: 999,
            off_cpu: false,
            bpf: true,
            duration: None,
            output: None,
            buildid_dir: None,
        }
    }

    /// Samples this event: one of perf's hardware, cache or software events, or a raw one as `rHEX`. It
    /// may end in `:u` or `:k`.
    pub fn event(mut self, name: impl Into<String>) -> Self {
        self.event = Some(name.into());
        self
    }

    /// The samples to take in each second that a thread runs.
    pub fn frequency(mut self, hertz: u32) -> Self {
        self.frequency = hertz;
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
    /// that was there is renamed to end in `.old`.
    pub fn output(mut self, path: impl Into<PathBuf>) -> Self {
        self.output = Some(path.into());
        self
    }

    /// At the end, copies into this build-id cache the binaries that a reader of the output would not find:
    /// those in containers, and those that have been deleted or rebuilt. perf's is `~/.debug`.
    pub fn buildid_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.buildid_dir = Some(folder.into());
        self
    }

    /// Starts a command, and records it and all that it starts from their first instructions.
    ///
    /// Any other program that the calling thread starts before the recording ends is recorded too.
    ///
    /// # Errors
    ///
    /// If the kernel refuses the event, or the file or the command cannot be opened. Nothing has run then.
    pub fn spawn(&self, command: &mut Command) -> Result<(Capture, Child), Error> {
        let mut setup = Setup::new(self)?;
        setup.follow(events::THIS_THREAD)?;
        let mut capture = setup.into_capture(self)?;
        match command.spawn() {
            Ok(child) => {
                capture.begin(child.id(), self.duration);
                Ok((capture, child))
            }
            Err(error) => {
                capture.abandon();
                Err(Error::of_command(command.get_program().display(), &error))
            }
        }
    }

    /// Records a running process, and the threads and processes that it starts from now on.
    ///
    /// That takes a descriptor for each thread and CPU, so it raises this process's soft limit on them.
    ///
    /// # Errors
    ///
    /// If there is no such process, the kernel refuses the event, or the file cannot be opened.
    pub fn attach(&self, pid: u32) -> Result<Capture, Error> {
        // The id may be that of any thread.
        let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
        let process = |line: &str| line.strip_prefix("Tgid:")?.trim().parse().ok();
        let pid = String::from_utf8_lossy(&status)
            .lines()
            .find_map(process)
            .unwrap_or(pid);

        system::raise_file_limit();
        let mut setup = Setup::new(self)?;
        let threads = setup.follow_process(pid)?;
        let mut capture = setup.into_capture(self)?;
        capture.begin(pid, self.duration);
        capture.add_made_up(records::describe_process(pid, &threads));
        Ok(capture)
    }
}

impl Default for Recorder {
    fn default() -> Self {
        Self::new()
    }
}

/// What a recording came to.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    samples: u64,
    stacks: u64,
    whole: u64,
    lost: u64,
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

    /// The samples, and other records, that were lost because a buffer was full.
    pub fn lost(&self) -> u64 {
        self.lost
    }

    /// What else the user should know: the binaries that could not be found, or not be kept.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
