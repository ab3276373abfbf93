//! `unspool record`.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, ensure};
use clap::{Args, ValueHint};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use unspool_live::record::{Capture, Recorder, Summary};

use crate::output::warn;

const EXAMPLES: &str = "\
Examples:
  unspool record -- ./app --its-option
  unspool record -p 4242 --duration 30
  unspool record --off-cpu -o waits.data -- ./app

Exit status: the command's, or 128 plus the signal that ended it. 127 if it was not found, 126 if it
could not be run, and 1 if it succeeded but the recording failed.";

const DEFAULT_OUTPUT: &str = "perf.data";
/// How long a command has to exit after a signal that may have been sent to us alone.
const GRACE: Duration = Duration::from_secs(1);

/// Record a command or a process, with whole stacks
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Record {
    /// The recording. An earlier one is renamed to end in .old
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_OUTPUT)]
    output: PathBuf,
    /// Samples in each second that a thread runs
    #[arg(short = 'F', long = "freq", value_name = "HZ", default_value_t = 999)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    frequency: u32,
    /// The event, as perf spells it [default: cycles, or without counters cpu-clock]
    #[arg(short, long, value_name = "EVENT")]
    event: Option<String>,
    /// Record this running process
    #[arg(short, long, value_name = "PID", conflicts_with = "command")]
    pid: Option<u32>,
    /// Stop recording after this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    duration: Option<Duration>,
    /// Also record where threads wait, for the reports' --off-cpu
    #[arg(long)]
    off_cpu: bool,
    /// Use perf's snapshots of 64 KiB even where BPF could copy whole stacks
    #[arg(long)]
    no_bpf: bool,
    /// Where to keep binaries that are in a container or get deleted [default: ~/.debug]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    buildid_dir: Option<PathBuf>,
    /// The command and its arguments
    #[arg(trailing_var_arg = true, required_unless_present = "pid")]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

fn seconds(text: &str) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!duration.is_zero(), "it must be above 0");
    Ok(duration)
}

impl Record {
    pub fn run(&self) -> Result<ExitCode> {
        ensure!(
            self.output.as_os_str() != "-",
            "the recording must be a file, as standard output is the command's"
        );
        let (capture, child) = match (self.pid, &self.command[..]) {
            (None, [program, arguments @ ..]) => {
                match self.recorder().spawn(Command::new(program).args(arguments)) {
                    Ok((capture, child)) => (capture, Some(child)),
                    Err(error) => {
                        warn(&error);
                        // As a shell has it.
                        return Ok(ExitCode::from(match error.command_error() {
                            Some(io::ErrorKind::NotFound) => 127,
                            Some(_) => 126,
                            None => 1,
                        }));
                    }
                }
            }
            (pid, _) => (self.recorder().attach(pid.unwrap_or_default())?, None),
        };

        // Only now, so that the command inherits the dispositions that we were given.
        let signal = Arc::new(AtomicUsize::new(0));
        let outcome = record(capture, &signal);
        if let Err(error) = &outcome {
            warn(format_args!(
                "{error}; it holds what was recorded until then"
            ));
        }
        let status = child.map_or(Ok(0), |child| wait(child, &signal))?;
        match outcome {
            Ok(summary) => self.report(&summary),
            Err(_) if status == 0 => return Ok(ExitCode::FAILURE),
            Err(_) => {}
        }
        Ok(status.into())
    }

    fn recorder(&self) -> Recorder {
        let from_environment = env::var_os("PERF_BUILDID_DIR").filter(|folder| !folder.is_empty());
        let cache = (self.buildid_dir.clone())
            .or(from_environment.map(PathBuf::from))
            .or_else(|| Some(env::home_dir()?.join(".debug")));
        let recorder = Recorder::new()
            .output(&self.output)
            .frequency(self.frequency)
            .off_cpu(self.off_cpu)
            .bpf(!self.no_bpf);
        let recorder = self.event.iter().fold(recorder, Recorder::event);
        let recorder = self.duration.into_iter().fold(recorder, Recorder::duration);
        cache.into_iter().fold(recorder, Recorder::buildid_dir)
    }

    fn report(&self, summary: &Summary) {
        for warning in summary.warnings() {
            let _ = writeln!(io::stderr(), "unspool: {warning}");
        }
        let path = self.output.display().to_string();
        let lost = match summary.lost() {
            0 => String::new(),
            count => format!(" and {count} lost (lower -F)"),
        };
        if summary.stacks() == 0 {
            let samples = summary.samples();
            return warn(format_args!(
                "{samples} samples{lost} in {path}: record for longer, or raise -F"
            ));
        }
        // Rounded down, so that 100% is every stack.
        let whole = (1000 * summary.whole_stacks() / summary.stacks()) as f64 / 10.0;
        let input = match &path[..] {
            DEFAULT_OUTPUT => String::new(),
            _ if path
                .chars()
                .all(|c| c.is_alphanumeric() || "/._-".contains(c)) =>
            {
                format!(" -i {path}")
            }
            _ => format!(" -i '{}'", path.replace('\'', r"'\''")),
        };
        let next = match cfg!(feature = "flame") {
            true => format!("unspool flame{input} -o flame.svg"),
            false => format!("unspool fold{input}"),
        };
        warn(format_args!(
            "{} samples{lost}, {whole:.1}% with whole stacks. Next: {next}",
            summary.samples()
        ));
    }
}

fn record(capture: Capture, signal: &Arc<AtomicUsize>) -> Result<Summary> {
    let stop = Arc::new(AtomicBool::new(false));
    // Under `nohup` a hang-up stays ignored.
    let ignored = ignored_signals();
    for number in [SIGINT, SIGTERM, SIGHUP] {
        if number != SIGHUP || ignored >> (number - 1) & 1 == 0 {
            signal_hook::flag::register_usize(number, signal.clone(), number as usize)?;
            signal_hook::flag::register(number, stop.clone())?;
        }
    }
    // A limit on the size of files then fails a write, as a full disk does.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    if let Some(reason) = capture.why_no_bpf() {
        warn(format_args!(
            "using perf's snapshots, which cut a stack at 64 KiB: {reason}"
        ));
    }
    Ok(capture.run(&stop, |_| {})?)
}

fn ignored_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .unwrap_or(0)
}

/// Gives the command's exit status. We never signal it: Ctrl-C at a terminal has reached it too, and it may
/// take its time or go on. After a signal from elsewhere, it is left running.
fn wait(mut child: Child, signal: &AtomicUsize) -> Result<u8> {
    let mut deadline = None;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status
                .code()
                .or(status.signal().map(|signal| 128 + signal))
                .unwrap_or(1) as u8);
        }
        let signal = signal.load(Relaxed) as i32;
        let is_ours = signal != 0 && !(signal == SIGINT && io::stdin().is_terminal());
        if is_ours && *deadline.get_or_insert_with(|| Instant::now() + GRACE) < Instant::now() {
            warn(format_args!("process {} is still running", child.id()));
            return Ok(128 + signal as u8);
        }
        thread::sleep(Duration::from_millis(10));
    }
}
