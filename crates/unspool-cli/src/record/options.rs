//! The options of `unspool record`, which are perf's where perf has them.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, ValueHint, value_parser};
use unspool_elf::Search;
use unspool_live::record::Recorder;

const EXAMPLES: &str = "\
Examples:
  unspool record -- ./app --its-option
  unspool record -p 4242 --duration 30           A server, with its workers
  unspool record -p $(pgrep -d, app) -- sleep 5
  unspool record --off-cpu -o waits.data -- ./app

perf's -g, --call-graph, -k, -m, -z, -T, --sample-cpu and --buildid-mmap are accepted, and not needed.

Exit status: the command's, or 128 plus the signal that ended it. 127 if it was not found, 126 if it
could not be run, and 1 if it succeeded but the recording failed.";

pub const DEFAULT_OUTPUT: &str = "perf.data";
/// What `-F max` stands for.
pub const MAX_FREQUENCY: u32 = u32::MAX;

/// Record a command or running processes, with whole stacks
#[derive(Args)]
#[command(after_help = EXAMPLES, args_override_self = true)]
pub struct Record {
    /// The recording. An earlier one is renamed to end in .old
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_OUTPUT)]
    pub output: PathBuf,
    /// Samples in each second that a thread runs, or max
    #[arg(short = 'F', long = "freq", value_name = "HZ", default_value = "999", value_parser = frequency)]
    pub frequency: u32,
    /// A sample at every N events, in place of a frequency. A clock counts nanoseconds
    #[arg(short, long, value_name = "N", conflicts_with = "frequency", value_parser = value_parser!(u64).range(1..))]
    pub count: Option<u64>,
    /// The events, as perf spells them [default: cycles, or without counters cpu-clock]
    #[arg(short, long, value_name = "EVENT,...")]
    event: Vec<String>,
    /// Record these running processes and their descendants. A command then only sets the duration
    #[arg(short, long, value_name = "PID,...", value_parser = ids)]
    pid: Vec<Ids>,
    /// Record these running threads alone
    #[arg(short, long, value_name = "TID,...", value_parser = ids, conflicts_with = "pid")]
    tid: Vec<Ids>,
    /// Leave out child processes, and threads that start later
    #[arg(short = 'i', long)]
    no_inherit: bool,
    /// Stop recording after this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    duration: Option<Duration>,
    /// Discard the samples of the first MS milliseconds
    #[arg(
        short = 'D',
        long,
        value_name = "MS",
        default_value_t = 0,
        hide_default_value = true
    )]
    pub delay: u64,
    /// Also record a stack whenever a thread blocks, for the reports' --off-cpu
    #[arg(long)]
    pub off_cpu: bool,
    /// Use perf's snapshots of 64 KiB even where BPF could copy whole stacks
    #[arg(long)]
    no_bpf: bool,
    /// Where to keep a copy of each sampled binary [default: ~/.debug]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    buildid_dir: Option<PathBuf>,
    /// Do not copy sampled binaries to the build-id cache
    #[arg(short = 'N', long, conflicts_with = "buildid_dir")]
    no_buildid_cache: bool,
    /// Print errors only
    #[arg(short, long)]
    pub quiet: bool,
    #[command(flatten)]
    unneeded: Unneeded,
    #[arg(short, long, hide = true)]
    pub all_cpus: bool,
    /// The command and its arguments
    #[arg(trailing_var_arg = true, required_unless_present_any = ["pid", "tid", "all_cpus"])]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
}

/// Options with which perf is asked for what we always do, or to cope with the size of its snapshots.
#[derive(Args)]
struct Unneeded {
    #[arg(short = 'g', hide = true)]
    chains: bool,
    #[arg(long, hide = true)]
    call_graph: Option<String>,
    #[arg(short = 'k', long, hide = true, ignore_case = true)]
    #[arg(value_parser = ["1", "mono", "monotonic", "clock_monotonic"])]
    clockid: Option<String>,
    #[arg(short, long, hide = true)]
    mmap_pages: Option<String>,
    #[arg(short = 'z', long, hide = true, num_args = 0..=1, require_equals = true)]
    compression_level: Option<Option<String>>,
    #[arg(short = 'T', long, hide = true)]
    timestamp: bool,
    #[arg(long, hide = true)]
    sample_cpu: bool,
    #[arg(long, hide = true)]
    buildid_mmap: bool,
}

#[derive(Clone)]
struct Ids(Vec<u32>);

/// As `pgrep` and `pidof` print them too.
fn ids(text: &str) -> Result<Ids> {
    let words = text.split([',', ' ', '\n']).filter(|word| !word.is_empty());
    let ids: Vec<u32> = words.map(str::parse).collect::<Result<_, _>>()?;
    ensure!(!ids.is_empty(), "it is empty");
    Ok(Ids(ids))
}

fn frequency(text: &str) -> Result<u32> {
    match text {
        "max" => Ok(MAX_FREQUENCY),
        _ => Ok(text.parse::<std::num::NonZero<u32>>()?.get()),
    }
}

fn seconds(text: &str) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!duration.is_zero(), "it must be above 0");
    Ok(duration)
}

impl Record {
    /// The running processes and threads that were asked for.
    pub(super) fn targets(&self) -> [Vec<u32>; 2] {
        [&self.pid, &self.tid].map(|lists| lists.iter().flat_map(|list| list.0.clone()).collect())
    }

    pub(super) fn recorder(&self) -> Recorder {
        let cache =
            (self.buildid_dir.clone()).or_else(|| Some(Search::from_env().cache_dir()?.into()));
        let cache = cache.filter(|_| !self.no_buildid_cache);
        let events = (!self.event.is_empty()).then(|| self.event.join(","));
        let recorder = Recorder::new()
            .output(&self.output)
            .frequency(self.frequency)
            .children(!self.no_inherit)
            .delay(Duration::from_millis(self.delay))
            .off_cpu(self.off_cpu)
            .bpf(!self.no_bpf);
        let recorder = self.count.into_iter().fold(recorder, Recorder::period);
        let recorder = events.into_iter().fold(recorder, Recorder::event);
        let recorder = self.duration.into_iter().fold(recorder, Recorder::duration);
        cache.into_iter().fold(recorder, Recorder::buildid_dir)
    }
}
