//! `unspool record` on processes that already run, with perf's options, and off the processor.

use crate::Folder;
use crate::record::{assert_chain, await_frames, record, with_program};

/// Starts a case of `server.c` as `$server`, which is killed when the script ends.
pub fn start(case: &str) -> String {
    format!(
        "rm -f ready; ./server {case} >log 2>&1 & server=$!; trap 'kill $server' EXIT
        until [ -e ready ]; do sleep 0.01; done"
    )
}

/// The sum of the folded stacks that have this text.
fn weight(folded: &str, text: &str) -> u64 {
    let lines = folded.lines().filter(|line| line.contains(text));
    lines
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
        .sum()
}

fn processes(folder: &Folder) -> usize {
    folder.ok("unspool script -F pid | sort -u").lines().count()
}

#[test]
#[ignore = "needs root, for BPF"]
fn the_workers_of_running_servers_are_recorded() {
    let folder = with_program("server", "");
    let (start, wait) = (start("workers"), await_frames("spin"));
    folder.ok(&format!(
        "{start}; unspool record -p $server & {wait}; kill $!; wait $!"
    ));
    assert_chain(&folder, "spin worker main", &["root"], 100);

    // A process that has gone since `pgrep` is only a warning, and a command only sets the duration.
    let ran = folder.shell(&format!(
        "{start}; first=$server; {start}; trap 'kill $first $server' EXIT
        unspool record -g -p $first,4194305 -p $server -- sh -c '
            until [ $(unspool script -F pid | sort -u | wc -l) -ge 2 ]; do sleep 0.05; done 2>&-; exit 7'"
    ));
    assert_eq!((ran.code, processes(&folder)), (Some(7), 2), "{}", ran.err);
    assert!(ran.err.contains("there is no process 4194305"));

    for option in ["--no-inherit -p", "-t"] {
        folder.ok(&format!(
            "{start}; unspool record {option} $server --duration 0.1"
        ));
        assert_eq!(processes(&folder), 0, "{option}");
    }
}

#[test]
#[ignore = "needs root, for BPF"]
fn a_period_takes_every_nth_event() {
    let folder = with_program("server", "");
    for option in ["", "--no-bpf"] {
        record(
            &folder,
            &format!("{option} --call-graph dwarf -e cpu-clock,page-faults:u -c 100000 true"),
        );
        record(
            &folder,
            &format!("{option} -e page-faults -c 100 ./server faults"),
        );
        let text = folder.ok("unspool script -F period,cpu,ip,sym");
        // Each CPU counts for itself, and has up to 99 faults left over.
        let samples = text.matches(" touch\n").count();
        assert!((20..=41).contains(&samples), "{text}");
        assert_eq!(
            weight(&folder.ok("unspool fold"), ";main;touch"),
            100 * samples as u64
        );
    }
}

#[test]
#[ignore = "needs root, for BPF"]
fn cycles_are_sampled_or_else_a_clock_with_a_warning() {
    let folder = with_program("known", "");
    let said = folder.ok("unspool record -e cycles:uP ./known plain 0.03 2>&1");
    let events = folder.ok("unspool script -F event | sort -u");
    let expected = match said.contains("no counter of cycles") {
        true => "cpu-clock:u:",
        false => "cycles:u:",
    };
    assert_eq!(events.trim(), expected);
}

#[test]
#[ignore = "needs root, for BPF"]
fn a_period_that_the_clock_cannot_keep_is_raised() {
    let folder = with_program("known", "");
    let said = folder.ok("unspool record -e cpu-clock -c 1000 ./known plain 0.01 2>&1");
    assert!(said.contains("every 10000 ns and not 1000"), "{said}");
    let periods = folder.ok("unspool script -F period | sort -n | sed -n 1p");
    assert!(
        periods.trim().parse::<u64>().unwrap() >= 10_000,
        "{periods}"
    );
}

#[test]
#[ignore = "needs root, for BPF"]
fn a_frequency_that_the_kernel_refuses_is_lowered() {
    let folder = Folder::new();
    let limit = folder.ok("cat /proc/sys/kernel/perf_event_max_sample_rate");
    let said = folder.ok("unspool record -F 999999999 true 2>&1");
    assert!(
        said.contains(&format!("sampled at {} Hz", limit.trim())),
        "{said}"
    );
    assert!(
        !folder
            .ok("unspool record -F max true 2>&1")
            .contains("sampled at")
    );
}

#[test]
#[ignore = "needs root, for BPF"]
fn a_thread_that_sleeps_through_the_whole_recording_has_its_time_and_its_stack() {
    // With frame pointers the walk needs a register that `/proc` does not give.
    for (flags, option) in [("", "--no-bpf"), ("-fno-omit-frame-pointer -O0", "")] {
        let folder = with_program("server", flags);
        folder.ok(&format!(
            "{}; unspool record --off-cpu {option} -p $server --duration 0.3",
            start("stuck")
        ));
        let folded = folder.ok("unspool fold --off-cpu --ends");
        for stack in [";start_thread;stuck;", ";main;hang;"] {
            assert!(weight(&folded, stack) > 280_000_000, "{folded}");
        }
        assert!(!folded.contains("server;["), "{folded}");
    }
}

#[test]
#[ignore = "needs root, for BPF"]
fn a_sleep_that_outlasts_the_delay_counts_from_its_end() {
    let folder = with_program("server", "");
    let record = "unspool record --off-cpu -D 1000 --duration 0.2";
    // A command is waited for.
    for script in [
        format!("{}; {record} -p $server", start("stuck")),
        format!(
            "{record} sh -c 'echo $$ >pid; exec ./server stuck' &
            until unspool fold --off-cpu | grep -q ';hang;'; do kill -0 $! || exit; sleep 0.1; done
            sleep 0.3; kill $(cat pid); wait"
        ),
    ] {
        folder.ok(&format!("rm -f perf.data; {script}"));
        let folded = folder.ok("unspool fold --off-cpu");
        let slept = weight(&folded, ";main;hang;");
        assert!((1..1_000_000_000).contains(&slept), "{folded}");
    }
}

#[test]
#[ignore = "needs root, for BPF"]
fn a_command_is_recorded_without_its_children() {
    let folder = with_program("known", "");
    record(
        &folder,
        "-i sh -c './known deep 0.03; exec ./known plain 0.05'",
    );
    assert_chain(&folder, "spin work main", &["root"], 100);
}

#[test]
#[ignore = "needs root, for BPF"]
fn a_hang_lasts_until_the_recording_ends() {
    let folder = with_program("server", "");
    folder.ok(
        "unspool record --off-cpu sh -c 'echo $$ >pid; exec ./server stuck' >log 2>&1 &
        until unspool fold --off-cpu 2>&- | grep -q ';hang;'; do kill -0 $! || exit; sleep 0.02; done
        sleep 0.3; kill $!; wait $!; kill $(cat pid)",
    );
    let folded = folder.ok("unspool fold --off-cpu");
    assert!(weight(&folded, ";main;hang;") > 280_000_000, "{folded}");
}

#[test]
#[ignore = "needs root, for BPF, and taskset"]
fn waiting_for_a_cpu_has_a_frame_of_its_own() {
    let folder = with_program("known", "");
    record(
        &folder,
        "--off-cpu taskset -c $(cut -d' ' -f39 /proc/self/stat) sh -c './known plain 0.1 & ./known plain 0.1; wait'",
    );
    let folded = folder.ok("unspool fold --off-cpu --comm known");
    let in_work: String = folded
        .split_inclusive('\n')
        .filter(|line| line.contains(";work;"))
        .collect();
    // While one of the two runs, the other waits.
    let waits = weight(&in_work, ";[waiting for a CPU] ");
    assert!(
        waits > 100_000_000 && waits == weight(&in_work, ""),
        "{folded}"
    );
    assert!(!folder.ok("unspool fold").contains("waiting for"));
}
