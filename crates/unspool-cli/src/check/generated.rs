//! What `check` says of generated code: which runtime made it, and what that runtime must be told.

use std::collections::BTreeMap;
use std::fmt::Write;

use foldhash::HashMap;
use serde_json::{Value, json};
use unspool::End;
use unspool_elf::{Binaries, Identity};
use unspool_perf::{Location, Recording, Region, Sample};

use super::interpreters::Interpreters;

/// A runtime that is run as it should be still loses a few stacks in prologues and stubs, and leaves
/// a few stubs unnamed. Advice is given for more than one sample in this many.
const NOTABLE: u64 = 10;
/// The processes whose runtime is remembered.
const MAX_PROCESSES: usize = 1 << 16;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Runtime {
    name: &'static str,
    /// How the names of its own binaries begin.
    binaries: &'static [&'static str],
    for_names: &'static str,
    for_frames: &'static str,
}

const READ_CODE: &str = "record with `unspool record`, which reads the code";

const fn runtime(
    name: &'static str,
    binaries: &'static [&'static str],
    for_names: &'static str,
    for_frames: &'static str,
) -> Runtime {
    Runtime {
        name,
        binaries,
        for_names,
        for_frames,
    }
}

/// Those that others embed come first.
#[rustfmt::skip]
const RUNTIMES: &[Runtime] = &[
    runtime("Java", &["libjvm.so"], "run with -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit", "run with -XX:+PreserveFramePointer"),
    runtime(".NET", &["libcoreclr.so"], "run with DOTNET_PerfMapEnabled=1", READ_CODE),
    runtime("Julia", &["libjulia"], "run with ENABLE_JITPROFILING=1, and record with -k 1", READ_CODE),
    runtime("Erlang", &["beam."], "run with +JPperf true, and record with -k 1", "run with +JPperf true, and record with -k 1"),
    runtime("Node.js", &["node", "libnode.so"], "run with --perf-basic-prof", READ_CODE),
    runtime("Ruby", &["ruby", "libruby"], "run 3.3 or later with --yjit-perf", "run 3.3 or later with --yjit-perf"),
    runtime("PHP", &["php", "libphp"], "run with -d opcache.jit_debug=16", "its code runs inside the interpreter's frame, so most such stacks end there"),
    runtime("Python", &["python", "libpython"], "run with -X perf, and keep its perf map", "keep the perf map of -X perf, or run with -X perf_jit"),
];

const UNKNOWN: Runtime = runtime(
    "a JIT compiler",
    &[],
    "have it write a jitdump or a perf map",
    "have it write a jitdump, or keep frame pointers",
);

/// Samples with frames in one runtime's generated code.
#[derive(Default)]
struct Counts {
    samples: u64,
    unnamed: u64,
    /// Those that end in it for lack of a rule.
    cut: u64,
    /// The first process that has unnamed code and no perf map.
    missing_map: Option<u32>,
}

pub struct Generated {
    binaries: Binaries,
    /// Whether `unspool record` made the recording. It reads the code, and has the clock of a jitdump file.
    is_ours: bool,
    /// Each process's runtime, and whether it has a perf map.
    processes: HashMap<u32, (&'static Runtime, bool)>,
    counts: BTreeMap<&'static Runtime, Counts>,
    pub interpreters: Interpreters,
}

impl Generated {
    pub fn new(recording: &Recording) -> Self {
        Self {
            binaries: recording.session().binaries().clone(),
            is_ours: recording.is_by_unspool(),
            processes: HashMap::default(),
            counts: BTreeMap::new(),
            interpreters: Interpreters::default(),
        }
    }

    pub fn add(&mut self, sample: &Sample<'_>, is_named: impl FnOnce(u64, &Location<'_>) -> bool) {
        self.interpreters.add(sample);
        // The kernel's own pages, such as `[uprobes]`, are nobody's to name.
        let maker = |location: &Location<'_>| match location.region() {
            Region::Generated { pid, .. } if !location.dso().starts_with(b"[") => Some(pid),
            _ => None,
        };
        let mut frames = sample.locations();
        let Some((frame, location, pid)) =
            frames.find_map(|(frame, location)| Some((frame, location, maker(&location)?)))
        else {
            return;
        };
        let last = frames.last().map_or(location, |(_, last)| last);
        if self.processes.len() >= MAX_PROCESSES {
            self.processes.clear();
        }
        let (runtime, has_map) = *self.processes.entry(pid).or_insert_with(|| {
            let map = Identity::perf_map(pid);
            let is_kept = matches!(
                location.region(),
                Region::Generated {
                    perf_map: Some(_),
                    ..
                }
            );
            let has_map = is_kept || self.binaries.find_data(&map).is_ok();
            (runtime_of(sample, &self.binaries), has_map)
        });
        let counts = self.counts.entry(runtime).or_default();
        counts.samples += 1;
        counts.cut += u64::from(maker(&last).is_some() && sample.end() == End::NoUnwindInfo);
        if !is_named(frame.lookup_address(), &location) {
            counts.unnamed += 1;
            counts.missing_map = counts.missing_map.or((!has_map).then_some(pid));
        }
    }

    pub fn write(&self, out: &mut String) -> std::fmt::Result {
        for (runtime, counts) in &self.counts {
            let (name, samples) = (runtime.name, counts.samples);
            writeln!(out, "\nGenerated code of {name}, in {samples} samples")?;
            writeln!(out, "  {} have no name for it", counts.unnamed)?;
            if let Some(advice) = counts.for_names(runtime, self.is_ours) {
                writeln!(out, "    {advice}")?;
            }
            writeln!(out, "  {} end in it", counts.cut)?;
            if let Some(advice) = counts.for_frames(runtime, self.is_ours) {
                writeln!(out, "    {advice}")?;
            }
        }
        self.interpreters.write(out)
    }

    pub fn json(&self) -> Value {
        let runtimes = self.counts.iter().map(|(runtime, counts)| {
            json!({
                "runtime": runtime.name,
                "samples": counts.samples,
                "unnamed": counts.unnamed,
                "cut": counts.cut,
                "for_names": counts.for_names(runtime, self.is_ours),
                "for_frames": counts.for_frames(runtime, self.is_ours),
            })
        });
        runtimes.collect()
    }
}

impl Counts {
    fn for_names(&self, runtime: &Runtime, is_ours: bool) -> Option<String> {
        let advice = fitting(runtime.for_names, is_ours)?;
        (self.unnamed * NOTABLE > self.samples).then(|| match self.missing_map {
            Some(pid) => format!("/tmp/perf-{pid}.map is missing: {advice}"),
            None => format!("the perf map does not cover it: {advice}"),
        })
    }

    fn for_frames(&self, runtime: &Runtime, is_ours: bool) -> Option<&'static str> {
        fitting(runtime.for_frames, is_ours).filter(|_| self.cut * NOTABLE > self.samples)
    }
}

/// The advice, without what it says of how to record if that was by `unspool record`.
fn fitting(advice: &'static str, is_ours: bool) -> Option<&'static str> {
    match is_ours {
        true => {
            Some(advice.trim_end_matches(", and record with -k 1")).filter(|&it| it != READ_CODE)
        }
        false => Some(advice),
    }
}

fn runtime_of(sample: &Sample<'_>, binaries: &Binaries) -> &'static Runtime {
    let mappings = sample.address_space().mappings();
    let mapped = mappings.filter_map(|mapping| binaries.by_handle(mapping.module()?));
    let mapped: Vec<_> = mapped.collect();
    let is_mapped = |start: &&str| {
        mapped.iter().any(|binary| {
            let name = binary.identity().path().rsplit(|&byte| byte == b'/').next();
            name.is_some_and(|name| name.starts_with(start.as_bytes()))
        })
    };
    let mut runtimes = RUNTIMES.iter();
    runtimes
        .find(|runtime| runtime.binaries.iter().any(is_mapped))
        .unwrap_or(&UNKNOWN)
}
