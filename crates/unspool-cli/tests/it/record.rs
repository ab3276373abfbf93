//! `unspool record`, on programs whose call chains are known.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::atomic::AtomicBool;

use unspool::End;
use unspool_live::record::Recorder;

use crate::Folder;

pub const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");
pub const LARGE: &str = "spin work untouched touched";
pub const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";
/// Put before a program, this has it wait for the recorder after each 10 ms of work (`pace.h`).
pub const PACED: &str = "env PACE=perf.data";

pub fn with_program(name: &str, flags: &str) -> Folder {
    let folder = Folder::new();
    folder.ok(&format!(
        "rm perf.data; cc -O1 -pthread -fno-stack-clash-protection -Wl,--build-id {flags} \
         -o {name} {PROGRAMS}/{name}.c"
    ));
    folder
}

/// A script that waits until the last background job has recorded ten frames of a function.
pub fn await_frames(name: &str) -> String {
    format!(
        r#"until [ "$(unspool script -F ip,sym | grep -c ' {name}$')" -ge 10 ]; do
        kill -0 $! || exit; sleep 0.1; done 2>/dev/null"#
    )
}

/// Runs a recording that must succeed, and gives its last line.
pub fn record(folder: &Folder, arguments: &str) -> String {
    let ran = folder.shell(&format!("unspool record {arguments}"));
    assert_eq!(ran.code, Some(0), "{}", ran.err);
    let lines = 1 + usize::from(arguments.contains("--no-bpf"));
    assert_eq!(ran.err.lines().count(), lines, "{}", ran.err);
    ran.err.lines().last().unwrap().to_owned()
}

/// How often `perf.data` has each end with each chain of user frames, innermost first. Frames of the C
/// library and `_start` are left out, and one in generated code is `jit`.
fn stacks(folder: &Folder) -> BTreeMap<(String, String), usize> {
    let mut counts = BTreeMap::new();
    for sample in folder
        .ok("unspool script -F tid,ip,sym,dso,end")
        .split_terminator("\n\n")
    {
        let (head, frames) = sample.split_once('\n').unwrap_or((sample, ""));
        let names = frames
            .lines()
            .filter_map(|line| match line.split_whitespace().nth(1)? {
                _ if line.contains("/perf-") => Some("jit"),
                _ if line.contains("([kernel") || line.contains("/libc.so") => None,
                name => Some(name).filter(|&name| name != "_start"),
            });
        let end = head.split_whitespace().last().unwrap().to_owned();
        *counts
            .entry((end, names.collect::<Vec<_>>().join(" ")))
            .or_default() += 1;
    }
    counts
}

/// Checks that no stack that starts in `spin` strays from the chain, and that at least this share of them
/// are all of it and have one of these ends.
#[track_caller]
pub fn assert_chain(folder: &Folder, chain: &str, ends: &[&str], percent: usize) {
    let (mut all, mut whole) = (0, 0);
    for ((end, names), count) in stacks(folder)
        .into_iter()
        .filter(|((_, it), _)| it.starts_with("spin"))
    {
        assert!(
            chain.starts_with(&names) && (end != "root" || names == chain),
            "{names}: {end}"
        );
        all += count;
        whole += if names == chain && ends.contains(&&end[..]) {
            count
        } else {
            0
        };
    }
    assert!(
        all >= 10 && 100 * whole >= percent * all,
        "{whole} of {all} are whole"
    );
}

#[test]
#[ignore = "needs root, for BPF"]
fn stacks_are_whole_past_megabyte_frames_and_untouched_pages() {
    let folder = with_program("known", "");
    for (case, outer) in [("large", "main"), ("fork", "main"), ("thread", "thread")] {
        let line = record(&folder, &format!("-F 499 -- {PACED} ./known {case} 0.2"));
        assert!(
            line.ends_with("with whole stacks. Next: unspool flame -o flame.svg"),
            "{line}"
        );
        assert_chain(&folder, &format!("{LARGE} {outer}"), &["root"], 80);
    }
    // The end of a stack in the heap is not known, so the copy grows until it is enough.
    record(&folder, &format!("-F 499 {PACED} ./known fiber 0.3"));
    assert_chain(
        &folder,
        &format!("{LARGE} fiber"),
        &["root", "stack_switch"],
        30,
    );
}

#[test]
#[ignore = "needs root, for BPF"]
fn a_stack_past_a_limit_says_so() {
    let folder = with_program("known", "");
    record(&folder, &format!("-F 199 {PACED} ./known deep 0.15"));
    assert_chain(
        &folder,
        &format!("spin work{} main", " recurse".repeat(5000)),
        &["root"],
        80,
    );
    record(&folder, &format!("-F 199 {PACED} ./known deeper 0.15"));
    assert_chain(
        &folder,
        &format!("spin work{}", " recurse".repeat(7934)),
        &["depth_limit"],
        80,
    );
    record(&folder, &format!("{PACED} ./known oversized 0.4"));
    assert_chain(&folder, "spin work oversized", &["snapshot_exhausted"], 100);
}

#[test]
#[ignore = "needs root, for BPF"]
fn a_return_address_in_a_page_that_is_not_present_is_no_root() {
    let folder = with_program("known", "");
    record(&folder, "./known paged_out");
    assert_chain(&folder, "spin work paged_out", &["snapshot_exhausted"], 100);
}

#[test]
#[ignore = "needs root, for BPF"]
#[cfg(target_arch = "x86_64")]
fn code_that_is_rewritten_gives_no_wrong_frame() {
    let folder = with_program("rewriting", "");
    let chains = [
        "small_callback jit call_small main",
        "large_callback jit call_large main",
    ];
    // The number of stacks in the generated code, and of those that are whole.
    let check = |arguments: &str| {
        let (mut all, mut whole) = (0, 0);
        for ((end, names), count) in stacks(&folder)
            .into_iter()
            .filter(|((_, it), _)| it.contains("jit"))
        {
            let is_whole = chains.iter().any(|chain| chain.ends_with(&names)) && end == "root";
            assert!(
                is_whole || names.ends_with("jit") && end != "root",
                "{arguments}: {names}: {end}"
            );
            all += count;
            whole += if is_whole { count } else { 0 };
        }
        (all, whole)
    };
    for (option, arguments, percent) in [
        ("", "100000", 70),
        ("", "10000000", 70),
        ("--no-bpf", "100000", 0),
        ("--no-bpf", "100000 rare", 0),
    ] {
        record(
            &folder,
            &format!("{option} {PACED} ./rewriting {arguments}"),
        );
        let (all, whole) = check(arguments);
        assert!(
            all > 100 && 100 * whole >= percent * all,
            "{option} {arguments}: {whole} of {all}"
        );
    }
    // Code that stays the same is crossed without BPF too, after a while.
    for (option, mode) in [("--no-bpf", "steady"), ("", "far")] {
        folder.ok(&format!(
            "rm perf.data; unspool record {option} sh -c 'echo $$ >pid; exec ./rewriting 100000 {mode}' & {}
            kill $(cat pid); wait",
            await_frames("call_large")
        ));
        assert!(check(mode).1 >= 5, "{mode}");
    }
}

#[test]
#[ignore = "needs root, to drop it, and perf_event_paranoid at most 2"]
fn without_privileges_it_says_so_once_and_continues_by_the_kernels_chain() {
    let folder = with_program("known", "-O0 -fno-omit-frame-pointer");
    folder.ok("cp \"$(command -v unspool)\" . && chmod 777 .");
    let ran = folder.shell(&format!("{AS_NOBODY} ./unspool record -- ./known large"));
    let lines: Vec<_> = ran.err.lines().collect();
    assert!(
        lines.len() == 2 && lines[0].contains("64 KiB: loading BPF needs root"),
        "{}",
        ran.err
    );
    assert_chain(
        &folder,
        &format!("{LARGE} main"),
        &["snapshot_exhausted"],
        95,
    );
    let text = folder.ok("unspool script -F ip,sym,method");
    assert!(
        text.contains("untouched [cfi]") && text.contains("touched [recorded]"),
        "{text}"
    );

    let script =
        format!("sleep 60 & {AS_NOBODY} ./unspool record -p $!; status=$?; kill $!; exit $status");
    assert!(
        folder
            .fails(&script)
            .contains("Another user's process needs root")
    );
}

#[test]
#[ignore = "needs root, for BPF, and luajit"]
fn luajits_traces_have_their_callers() {
    let folder = Folder::new();
    record(&folder, &format!("luajit {PROGRAMS}/traces.lua"));
    let (mut all, mut whole) = (0, 0);
    for ((end, names), count) in stacks(&folder) {
        let spaced = format!(" {names} ");
        let Some((_, callers)) = spaced.split_once(" jit ") else {
            continue;
        };
        let named = callers.split_whitespace().filter(|&it| it != "[unknown]");
        let named = named.collect::<Vec<_>>().join(" ");
        let chain = "lua_pcall lua_cpcall main";
        assert!(chain.starts_with(&named), "{names}: {end}");
        all += count;
        whole += if named == chain && end == "root" {
            count
        } else {
            0
        };
    }
    assert!(all >= 10 && 100 * whole >= 90 * all, "{whole} of {all}");
}

#[test]
#[ignore = "needs root, for BPF, and go"]
fn a_cgo_call_has_its_callers_on_the_goroutines_stack() {
    let folder = Folder::new();
    folder.ok(&format!("CGO_ENABLED=1 go build -o cgo {PROGRAMS}/cgo.go"));
    record(&folder, "./cgo");
    let in_c: Vec<_> = stacks(&folder)
        .into_iter()
        .filter(|((_, it), _)| it.starts_with("spin"))
        .collect();
    assert!(in_c.iter().map(|(_, count)| count).sum::<usize>() > 50);
    for ((end, names), _) in in_c {
        let mut rest = names.split(' ');
        let chain = [
            "work",
            "runtime.asmcgocall",
            "runtime.cgocall",
            "main.query",
            "main.handler",
            "runtime.goexit",
        ];
        assert!(
            end == "root"
                && chain
                    .iter()
                    .all(|link| rest.any(|name| name.starts_with(link))),
            "{names}: {end}"
        );
    }
    // A goroutine's first frame follows no call. Without symbols, only Go's table says that this is in order.
    let check = folder.ok("mkdir empty; strip -o bin/cgo cgo; rm cgo; unspool check --all --buildid-dir empty --binaries bin");
    assert!(
        check.contains(" 0 missing binaries") && !check.contains("runtime.goexit ("),
        "{check}"
    );
}

#[test]
#[ignore = "needs root, for BPF"]
fn sleeps_are_recorded_with_their_stacks_and_lengths() {
    let folder = with_program("known", "");
    record(&folder, "--off-cpu ./known nap");
    let folded = folder.ok("unspool fold --off-cpu");
    let naps = folded.lines().filter(|line| line.contains(";main;nap;"));
    let nanoseconds: u64 = naps
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum();
    assert!(nanoseconds > 140_000_000, "{folded}");
}

#[test]
#[ignore = "needs root and perf"]
fn perf_reads_the_same_chains_and_the_file_holds_no_stack() {
    let folder = with_program("known", "");
    for option in ["", "--no-bpf"] {
        folder.ok(&format!(
            "SECRET=hunter2hunter2 unspool record {option} ./known plain"
        ));
        assert_eq!(
            memchr::memmem::find(&folder.read("perf.data"), b"hunter2"),
            None
        );
        let perf = folder.shell("perf script --no-inline -F tid,ip,sym");
        assert_eq!((perf.code, &perf.err[..]), (Some(0), ""));
        let count = |text: &str| [" spin", " work", " main"].map(|name| text.matches(name).count());
        assert_eq!(
            count(&perf.out),
            count(&folder.ok("unspool script -F tid,ip,sym"))
        );
        assert!(count(&perf.out)[0] > 50);
    }
    assert!(folder.path("perf.data.old").exists());
}

#[test]
#[ignore = "needs root, for namespaces"]
fn short_processes_in_a_container_are_unwound_and_named_after_it_is_gone() {
    let folder = with_program("known", "");
    // Once the file has the mappings of `mount`, the recorder has seen the container.
    let inside = "set -e; mount -t tmpfs none bin; mv known bin
        until grep -qa libmount perf.data; do sleep 0.02; done
        for i in $(seq 20); do bin/known plain 0.003; done";
    record(
        &folder,
        &format!("unshare --mount --pid --fork sh -c '{inside}'"),
    );
    assert_chain(&folder, "spin work main", &["root"], 100);
    assert!(folder.ok("perf script -F ip,sym").contains(" spin"));
}

#[test]
#[ignore = "needs root, for BPF"]
fn the_library_hands_over_each_sample_in_order_with_no_file() {
    let folder = with_program("known", "");
    let mut command = Command::new(folder.path("known"));
    let (capture, mut child) = Recorder::new()
        .event("task-clock")
        .spawn(command.arg("plain"))
        .unwrap();
    assert_eq!(capture.why_no_bpf(), None);
    let (mut times, mut whole) = (Vec::new(), 0);
    let summary = capture.run(&AtomicBool::new(false), |sample| {
        assert_eq!(
            (sample.pid() as u32, sample.event().name()),
            (child.id(), "task-clock")
        );
        times.push(sample.time());
        whole += u64::from(sample.end() == End::Root);
    });
    let summary = summary.unwrap();
    assert!(child.wait().unwrap().success() && times.is_sorted() && whole > 50);
    assert_eq!(
        (summary.samples(), summary.whole_stacks()),
        (times.len() as u64, whole)
    );
}

#[test]
#[ignore = "needs root, for BPF"]
#[cfg(target_arch = "x86_64")]
fn generated_code_is_unwound_though_its_process_has_exited_before_its_samples_are_read() {
    let folder = with_program("rewriting", "");
    let mut command = Command::new(folder.path("rewriting"));
    let spawned = Recorder::new().spawn(command.args(["100000", "long"]));
    let (capture, mut child) = spawned.unwrap();
    let (mut all, mut whole) = (0, 0);
    // The first sample holds up all the others.
    let count = |sample: &unspool_perf::Sample<'_>| {
        assert!(child.wait().unwrap().success());
        let is_generated =
            |(_, at): (_, unspool_perf::Location<'_>)| at.dso().starts_with(b"/tmp/perf-");
        if sample.locations().any(is_generated) {
            all += 1;
            whole += usize::from(sample.end() == End::Root);
        }
    };
    capture.run(&AtomicBool::new(false), count).unwrap();
    assert!(all > 100 && whole * 10 >= all * 8, "{whole} of {all}");
}
