//! Real recordings of `busy.c`, with perf's own reading of them as the reference.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use tempfile::TempDir;
use unspool::{End, Method};
use unspool_elf::{Binaries, Search};
use unspool_perf::{Recording, Session, Warning};

#[path = "../../examples/live/profiler.rs"]
mod live;

/// A folder with the program in it, which is also the home of perf's cache.
struct Bench(TempDir);

impl Bench {
    fn new() -> Self {
        let bench = Self(tempfile::tempdir().unwrap());
        fs::write(bench.0.path().join("busy.c"), include_str!("busy.c")).unwrap();
        bench.run("cc -O1 -fomit-frame-pointer -Wl,--build-id busy.c -o busy");
        bench
    }

    fn command(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        command
            .args(["-ec", script])
            .current_dir(&self.0)
            .env_clear();
        command
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", self.0.path());
        command
    }

    fn run(&self, script: &str) -> String {
        let output = self.command(script).output().unwrap();
        assert!(
            output.status.success(),
            "{script}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    fn session(&self, cache: &str) -> Session {
        Session::new(Binaries::new(
            Search::new().buildid_dir(self.0.path().join(cache)),
        ))
    }

    fn open(&self, name: &str) -> Recording {
        Recording::open(self.0.path().join(name), self.session(".debug")).unwrap()
    }

    /// The tid, time and event of each sample, as perf prints them.
    fn perf_samples(&self, name: &str) -> Vec<String> {
        let text = self.run(&format!("perf script --ns -G -F tid,time,event -i {name}"));
        text.lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect()
    }
}

/// Options that keep perf from waiting a second for its thread of BPF events.
const RECORD: &str = "perf record -q --no-bpf-event -m 4M";
const DWARF: &str = "-e cpu-clock -F 997 --call-graph dwarf,4096";

#[derive(Debug, Default)]
struct Summary {
    samples: Vec<String>,
    /// The samples that lie in the program's own code, and how many of those reach the root.
    in_program: usize,
    complete: usize,
    warnings: Vec<Warning>,
}

impl Summary {
    fn of(mut recording: Recording) -> Self {
        let mut summary = Self::default();
        while let Some(sample) = recording.next_sample().unwrap() {
            let (time, event) = (sample.time().unwrap(), sample.event().name());
            summary.samples.push(format!(
                "{} {}.{:09}: {event}:",
                sample.tid(),
                time / 1_000_000_000,
                time % 1_000_000_000
            ));
            if sample
                .locate(sample.ip().unwrap())
                .dso()
                .ends_with(b"/busy")
            {
                summary.in_program += 1;
                summary.complete += usize::from(sample.end() == End::Root);
            }
        }
        Self {
            warnings: recording.warnings(),
            ..summary
        }
    }

    #[track_caller]
    fn assert_unwound(&self) {
        assert!(
            self.in_program >= 20 && self.complete == self.in_program,
            "{} of {}",
            self.complete,
            self.in_program
        );
    }
}

/// Records, and checks that we read the samples that perf reads, in its order.
fn record(options: &str) -> Summary {
    let bench = Bench::new();
    bench.run(&format!("{RECORD} {options} -o perf.data ./busy"));
    let summary = Summary::of(bench.open("perf.data"));
    assert_eq!(
        summary.samples,
        bench.perf_samples("perf.data"),
        "{options}"
    );
    assert_eq!(summary.warnings, [], "{options}");
    summary
}

#[test]
#[ignore = "needs perf"]
fn each_form_of_file_gives_the_samples_that_perf_reads() {
    for options in [
        "",
        "-z",
        "--threads",
        "--threads -z",
        "--buildid-mmap",
        "-e task-clock -d --sample-cpu",
        "-k CLOCK_MONOTONIC --switch-events",
    ] {
        record(&format!("{DWARF} {options}")).assert_unwound();
    }
}

#[test]
#[ignore = "needs perf"]
fn groups_and_events_of_different_layouts_are_read_as_perf_reads_them() {
    record("-e '{cpu-clock,task-clock,page-faults}:S' -F 997 --call-graph dwarf,4096")
        .assert_unwound();
    record(
        "-e cpu-clock/freq=997,call-graph=dwarf/ -e page-faults/period=5,call-graph=fp/ -e task-clock/freq=99/",
    );
    assert!(record("-e cpu-clock -F 997 -g").in_program >= 20);
    assert!(record(&format!("{DWARF} --overwrite")).samples.len() >= 20);
}

#[test]
#[ignore = "needs perf, and the right to use tracepoints"]
fn tracepoints_are_read_and_injected_in_files_and_pipes() {
    let bench = Bench::new();
    let record = format!(
        "{RECORD} -e sched:sched_process_fork -e sched:sched_process_exit --call-graph dwarf,4096"
    );
    bench.run(&format!(
        "{record} -o file ./busy; {record} -o - ./busy >pipe"
    ));
    for name in ["file", "pipe"] {
        let expected = bench.perf_samples(name);
        assert_eq!(
            (Summary::of(bench.open(name)).samples, 3),
            (expected.clone(), expected.len())
        );
        assert_injects(&bench, name);
    }
}

#[test]
#[ignore = "needs perf"]
fn a_live_pipe_is_read_as_it_comes() {
    for options in ["", "-z"] {
        let bench = Bench::new();
        let mut perf = bench
            .command(&format!(
                "{RECORD} {DWARF} {options} -o - ./busy | tee copy"
            ))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let summary = Summary::of(
            Recording::from_reader(perf.stdout.take().unwrap(), "pipe", bench.session(".debug"))
                .unwrap(),
        );
        assert!(perf.wait().unwrap().success());
        summary.assert_unwound();
        assert_eq!(
            (summary.samples, summary.warnings),
            (bench.perf_samples("copy"), Vec::new())
        );
    }
}

#[test]
#[ignore = "needs perf"]
fn a_killed_perf_leaves_samples_that_still_unwind() {
    let bench = Bench::new();
    let work = "./busy; until [ $(stat -c %s perf.data) -gt 500000 ]; do ./busy; done";
    bench.run(&format!(
        "{RECORD} --no-buffering {DWARF} -o perf.data sh -c '{work}; kill -9 $PPID' || true"
    ));
    let summary = Summary::of(bench.open("perf.data"));
    summary.assert_unwound();
    assert!(summary.warnings.contains(&Warning::Unfinished));
}

#[test]
#[ignore = "needs perf"]
fn a_recording_unwinds_after_its_binary_is_rebuilt_or_deleted() {
    let bench = Bench::new();
    bench.run(&format!(
        "{RECORD} {DWARF} --buildid-all -o perf.data ./busy; rm busy; cc -O0 busy.c -o busy"
    ));
    Summary::of(bench.open("perf.data")).assert_unwound();

    let without_cache = Summary::of(
        Recording::open(bench.0.path().join("perf.data"), bench.session("nowhere")).unwrap(),
    );
    assert!(without_cache.in_program > 0 && without_cache.complete == 0);

    bench.run("perf archive perf.data; mkdir archive; tar xf perf.data.tar.bz2 -C archive; rm -r busy .debug");
    Summary::of(
        Recording::open(bench.0.path().join("perf.data"), bench.session("archive")).unwrap(),
    )
    .assert_unwound();
}

/// Checks that perf reads both forms of copy, with as many frames in each sample as we found.
fn assert_injects(bench: &Bench, name: &str) {
    let (mut recording, mut expected) = (bench.open(name), Vec::new());
    while let Some(sample) = recording.next_sample().unwrap() {
        // perf 6.1 prints a user frame as its offset in the file, and later versions as it is.
        let printed = |frame: &unspool::Frame| {
            if frame.method() == Method::Recorded {
                frame.address()
            } else {
                frame.lookup_address()
            }
        };
        expected.extend(sample.frames().iter().map(|frame| printed(frame) & 0xfff));
    }
    let create = |name| File::create(bench.0.path().join(name)).unwrap();
    bench
        .open(name)
        .inject_file(create("out.file"), drop)
        .unwrap();
    bench
        .open(name)
        .inject_stream(create("out.pipe"), drop)
        .unwrap();
    for input in ["out.file", "- <out.pipe"] {
        let text = bench.run(&format!("perf script --no-inline -F ip -i {input}"));
        let addresses: Vec<_> = text
            .lines()
            .filter_map(|line| line.split_whitespace().next())
            .map(|word| u64::from_str_radix(word, 16).unwrap() & 0xfff)
            .collect();
        assert_eq!(addresses, expected, "{name} as {input}");
        assert_eq!(bench.perf_samples(input), bench.perf_samples(name));
        bench.run(&format!("perf report --stdio -i {input}"));
    }
}

#[test]
#[ignore = "needs perf"]
fn perf_shows_our_stacks_from_an_injected_recording_a_twentieth_the_size() {
    let bench = Bench::new();
    let record = format!("{RECORD} -e cpu-clock -F 997 --call-graph dwarf,32768");
    bench.run(&format!(
        "{record} -o file ./busy; {record} -z -o - ./busy >pipe"
    ));
    assert_injects(&bench, "pipe");
    assert_injects(&bench, "file");
    let size = |name| fs::metadata(bench.0.path().join(name)).unwrap().len();
    assert!(size("out.file") * 20 < size("file"));
    assert!(
        bench
            .run("perf report --stdio --no-children -g folded,0,caller -i out.file")
            .contains("main;outer;inner")
    );
}

#[test]
#[ignore = "needs the right to call perf_event_open"]
fn the_live_example_profiles_a_command_and_its_children() {
    let bench = Bench::new();
    let stacks = live::profile(&mut Command::new(bench.0.path().join("busy"))).unwrap();
    let in_inner: Vec<_> = stacks
        .iter()
        .filter(|(stack, _)| stack.ends_with(";inner"))
        .collect();
    assert!(
        in_inner
            .iter()
            .all(|(stack, _)| stack.starts_with("busy;_start;")
                && stack.ends_with(";main;outer;inner")),
        "{stacks:?}"
    );
    assert!(
        in_inner.iter().map(|(_, count)| **count).sum::<u64>() >= 10,
        "{stacks:?}"
    );
}
