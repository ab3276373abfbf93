//! `unspool record`.

mod inherited;
mod options;

use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};
use unspool_live::record::{Capture, Error, Summary};

pub use self::options::Record;
use self::options::{DEFAULT_OUTPUT, MAX_FREQUENCY};
use crate::output::warn;

/// How long a command has to exit after a signal that may have been sent to us alone.
const GRACE: Duration = Duration::from_secs(1);

impl Record {
    pub fn run(&self) -> Result<ExitCode> {
        self.check_output()?;
        ensure!(
            !self.all_cpus,
            "it records processes and not the whole machine: give -p PID or a command in place of -a"
        );
        let (stop, signal) = (Arc::default(), Arc::default());
        self.catch_signals(&stop, &signal)?;
        let (capture, child) = match self.begin() {
            Ok(begun) => begun,
            Err(error) => {
                warn(&error);
                // As a shell has it.
                return Ok(ExitCode::from(match error.command_error() {
                    Some(io::ErrorKind::NotFound) => 127,
                    Some(_) => 126,
                    None => 1,
                }));
            }
        };
        if let Some(reason) = capture.why_no_bpf().filter(|_| !self.quiet) {
            warn(format_args!(
                "using perf's snapshots, which cut a stack at 64 KiB: {reason}"
            ));
        }
        let outcome = capture.run(&stop, |_| {});
        if let Err(error) = &outcome {
            warn(format_args!(
                "{error}; it holds what was recorded until then"
            ));
        }
        let status = child.map_or(Ok(0), |child| wait(child, &signal))?;
        match outcome {
            Ok(summary) if !self.quiet => self.report(&summary),
            Err(_) if status == 0 => return Ok(ExitCode::FAILURE),
            _ => {}
        }
        Ok(status.into())
    }

    /// Nothing else may write to the recording, or need the file that it replaces.
    fn check_output(&self) -> Result<()> {
        let id = |path: &Path| {
            let file = path.metadata().ok().filter(|it| it.is_file())?;
            Some((file.dev(), file.ino()))
        };
        let is_output = |path: &Path| id(path).is_some_and(|it| Some(it) == id(&self.output));
        let program = self.command.first().map(Path::new);
        ensure!(
            self.output.as_os_str() != "-"
                && !(program.is_some() && is_output("/dev/stdout".as_ref())),
            "the recording must be a file of its own, as standard output is the command's"
        );
        ensure!(
            !is_output("/dev/stderr".as_ref()),
            "the recording must be a file of its own, and not standard error"
        );
        // A bare name is looked up in `PATH`.
        ensure!(
            !program.is_some_and(|it| it.components().count() > 1 && is_output(it)),
            "the recording would replace the command"
        );
        Ok(())
    }

    fn begin(&self) -> Result<(Capture, Option<Child>), Error> {
        let mut command = self.command.split_first().map(|(program, arguments)| {
            let mut command = Command::new(program);
            inherited::pass_on(command.args(arguments));
            command
        });
        let (recorder, [pids, tids]) = (self.recorder(), self.targets());
        let mut capture = match &mut command {
            _ if !tids.is_empty() => recorder.attach_threads(&tids)?,
            Some(command) if pids.is_empty() => {
                return recorder
                    .spawn(command)
                    .map(|(capture, child)| (capture, Some(child)));
            }
            _ => recorder.attach_all(&pids)?,
        };
        let child = command.map(|mut command| capture.end_with(&mut command));
        Ok((capture, child.transpose()?))
    }

    /// This comes before anything is written, so that no signal finds the files half arranged.
    fn catch_signals(&self, stop: &Arc<AtomicBool>, signal: &Arc<AtomicUsize>) -> io::Result<()> {
        for number in [SIGINT, SIGTERM, SIGHUP] {
            // Under `nohup` a hang-up stays ignored.
            if number != SIGHUP || !inherited::was_ignored(number) {
                signal_hook::flag::register_usize(number, signal.clone(), number as usize)?;
                signal_hook::flag::register(number, stop.clone())?;
            }
        }
        // A terminal's quit key is for the command: a JVM prints its threads and goes on.
        if !self.command.is_empty() {
            signal_hook::flag::register(SIGQUIT, Arc::default())?;
        }
        // A limit on the size of files then fails a write, as a full disk does.
        signal_hook::flag::register(SIGXFSZ, Arc::default()).map(drop)
    }

    fn report(&self, summary: &Summary) {
        for warning in summary.warnings() {
            let _ = writeln!(io::stderr(), "unspool: {warning}");
        }
        // Switches are sampled whatever the rate.
        let (fewer, more) = match (self.count, self.frequency) {
            (Some(1), _) => (" (raise -c)", ""),
            (Some(_), _) => (" (raise -c)", ", or lower -c"),
            (None, MAX_FREQUENCY) => (" (lower -F)", ""),
            (None, _) => (" (lower -F)", ", or raise -F"),
        };
        let fewer = if self.off_cpu { "" } else { fewer };
        let path = self.output.display().to_string();
        let lost = match summary.lost() {
            0 => String::new(),
            count if count == summary.skipped() => format!(" and {count} lost (try --no-bpf)"),
            count => format!(" and {count} lost{fewer}"),
        };
        if summary.stacks() == 0 {
            let samples = summary.samples();
            let more = if self.delay != 0 {
                ", or lower -D"
            } else {
                more
            };
            return warn(format_args!(
                "{samples} samples{lost} in {path}: record for longer{more}"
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
        let input = input + if self.off_cpu { " --off-cpu" } else { "" };
        let next = match cfg!(feature = "flame") {
            _ if !self.output.is_file() => String::new(),
            true => format!(" Next: unspool flame{input} -o flame.svg"),
            false => format!(" Next: unspool fold{input}"),
        };
        warn(format_args!(
            "{} samples{lost}, {whole:.1}% with whole stacks.{next}",
            summary.samples()
        ));
    }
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
