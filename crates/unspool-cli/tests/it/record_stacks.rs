//! What `unspool record` copies of a stack with BPF.

use crate::Folder;

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");
const UPROBES: &str = "$(cat /sys/bus/event_source/devices/uprobe/type)";

/// A sample's end, and the names of its frames in the program itself, innermost first.
struct Stack {
    end: String,
    chain: String,
}

fn with_program(more_flags: &str) -> Folder {
    let folder = Folder::new();
    let flags = "-O1 -pthread -fno-stack-clash-protection -Wl,--build-id";
    folder.ok(&format!(
        "cc {flags} {more_flags} -o program {PROGRAMS}/placed.c"
    ));
    folder
}

/// Records a command with BPF, and gives what the recorder said, and the stacks.
fn record(folder: &Folder, command: &str) -> (String, Vec<Stack>) {
    let ran = folder.shell(&format!("rm -f perf.data; unspool record {command}"));
    assert_eq!(ran.code, Some(0), "{}", ran.err);
    assert!(!ran.err.contains("snapshots"), "{}", ran.err);
    let stack = |sample: &str| {
        let (head, frames) = sample.split_once('\n').unwrap_or((sample, ""));
        let own = frames.lines().filter(|line| line.ends_with("/program)"));
        let names = own.filter_map(|line| line.split_whitespace().nth(1));
        Stack {
            end: head.split_whitespace().last().unwrap().to_owned(),
            chain: Vec::from_iter(names.filter(|&name| name != "_start")).join(" "),
        }
    };
    let text = folder.ok("unspool script -F tid,ip,sym,dso,end");
    (ran.err, text.split_terminator("\n\n").map(stack).collect())
}

/// Records a case of `placed.c`, which waits for the recorder after each 10 ms of work.
fn record_paced(folder: &Folder, case: &str) -> (String, Vec<Stack>) {
    record(folder, &format!("env PACE=perf.data ./program {case}"))
}

/// Checks the stacks that have the function `within`: at least this share must reach the root, by these callers.
#[track_caller]
fn assert_callers(stacks: &[Stack], within: &str, callers: &str, percent: usize) {
    let (mut all, mut whole) = (0, 0);
    for Stack { end, chain } in stacks {
        let mut names = chain.split(' ');
        if names.any(|name| name == within) {
            let found = Vec::from_iter(names).join(" ");
            let is_right = callers.starts_with(&found) && (end != "root" || found == callers);
            assert!(is_right, "{chain}: {end}");
            all += 1;
            whole += usize::from(end == "root");
        }
    }
    assert!(
        all >= 10 && 100 * whole >= percent * all,
        "{whole} of {all}"
    );
}

#[test]
#[ignore = "needs root, for BPF"]
fn large_buffers_and_tls_are_passed_over() {
    let folder = with_program("-DTLS_SIZE=0x400000");
    // Copying the 4 MiB each time would be throttled after a few samples.
    let (_, stacks) = record_paced(&folder, "buffer");
    assert_callers(&stacks, "spin", "wide twice main", 70);
    let (_, stacks) = record_paced(&folder, "tls");
    let callers = format!("work{} recursive beside_table", " recurse".repeat(100));
    assert_callers(&stacks, "spin", &callers, 70);
}

#[test]
#[ignore = "needs root, for BPF"]
fn a_stack_that_takes_long_to_copy_is_sampled_less_often_and_keeps_its_weight() {
    let folder = with_program("");
    let command = "-e cpu-clock -c 100000 env PACE=perf.data ./program dense";
    let (said, mut stacks) = record(&folder, command);
    assert!(said.contains("sampled less often"), "{said}");
    stacks.retain(|stack| stack.chain != "spin work main");
    let callers = format!("work{} main", " recurse".repeat(2000));
    assert_callers(&stacks, "spin", &callers, 90);
    // The program spends as long at that depth as it then does at the top.
    let folded = folder.ok("unspool fold");
    let time_in = |callers| -> f64 {
        let lines = folded.lines().filter(|line| line.contains(callers));
        let periods = lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        periods.sum()
    };
    let ratio = time_in(";recurse;work") / time_in(";main;work");
    assert!((0.5..2.0).contains(&ratio), "{ratio}");
}

#[test]
#[ignore = "needs root, for BPF"]
fn a_gap_that_turns_out_to_hold_frames_is_copied_again() {
    let (_, mut stacks) = record_paced(&with_program(""), "dispatch");
    stacks.retain(|stack| !stack.chain.contains("buffered"));
    let callers = format!("work{} recursive dispatch main", " recurse".repeat(100));
    assert_callers(&stacks, "spin", &callers, 70);
}

#[test]
#[ignore = "needs root, for BPF"]
fn a_stack_goes_on_past_the_end_of_its_mapping_and_from_a_handler_past_its_guard() {
    let folder = with_program("");
    let (_, stacks) = record_paced(&folder, "split");
    assert_callers(&stacks, "spin", "work split", 100);

    let (_, mut stacks) = record_paced(&folder, "overflow");
    for stack in &mut stacks {
        stack.chain = stack.chain.replace(" recurse", "");
    }
    assert_callers(&stacks, "spin", "work handler overflow", 90);
}

#[test]
#[ignore = "needs root, for BPF and uprobes"]
fn uprobes_leave_no_trace_in_a_stack() {
    let folder = with_program("");
    let (_, stacks) = record_paced(&folder, &format!("return_probe {UPROBES}"));
    let callers = format!("work{} recursive main", " recurse".repeat(100));
    assert_callers(&stacks, "spin", &callers, 90);

    let (_, stacks) = record_paced(&folder, &format!("probe_hits {UPROBES}"));
    assert_callers(&stacks, "probed", "call_probed main", 95);
    let whole = stacks.iter().filter(|stack| stack.end == "root").count();
    assert!(
        100 * whole >= 95 * stacks.len(),
        "{whole} of {}",
        stacks.len()
    );
}

#[test]
#[ignore = "needs root, for BPF"]
fn a_sample_in_execve_has_no_user_stack() {
    let (_, stacks) = record(&with_program(""), "-F 3999 ./program exec");
    let count = |end| stacks.iter().filter(|stack| stack.end == end).count();
    assert_eq!(count("snapshot_exhausted"), 0);
    assert!(count("no_user_stack") > 0);
}

#[test]
#[ignore = "needs root, for BPF, and go"]
fn gos_scheduler_is_not_shown_as_called_by_a_goroutine_that_has_moved_on() {
    let folder = Folder::new();
    folder.ok(&format!("go build -o program {PROGRAMS}/yield.go"));
    for option in ["", "--no-bpf"] {
        folder.ok(&format!("unspool record -N {option} -F 4000 ./program"));
        let folded = folder.ok("unspool fold");
        let callers = Vec::from_iter(
            folded
                .lines()
                .filter_map(|it| Some(it.split_once(";runtime.mcall;")?.0)),
        );
        assert!(callers.len() >= 3, "{folded}");
        assert!(
            callers.iter().all(|it| it.ends_with(";[stack_switch]")),
            "{folded}"
        );
    }
}

#[test]
#[ignore = "needs root, for BPF, and go"]
fn gos_clock_has_its_callers() {
    let folder = Folder::new();
    folder.ok(&format!("go build -o program {PROGRAMS}/clock.go"));
    let (_, stacks) = record(&folder, "./program");
    let nested = " main.nest".repeat(101);
    let callers = format!("time.Now main.poll{nested} main.main runtime.main runtime.goexit.abi0");
    assert_callers(&stacks, "time.now", &callers, 90);
}

#[test]
#[ignore = "needs root, for BPF"]
fn samples_that_the_kernel_drops_in_a_map_operation_are_counted_as_lost() {
    let folder = with_program("");
    let (said, stacks) = record(&folder, "-F 3999 ./program map");
    let lost = said.rsplit_once(" lost").expect(&said).0.rsplit(' ').next();
    let all = stacks.len() + lost.unwrap().parse::<usize>().unwrap();
    // The program runs for a seventh of a second.
    assert!(all > 3999 / 7 * 9 / 10, "{said}");
    // A clock also counts some time at each switch that it does not sample.
    let (said, _) = record(&folder, "-F 3999 ./program doze");
    assert!(!said.contains("lost"), "{said}");
}

#[test]
#[ignore = "needs root, for BPF, and i686-linux-gnu-gcc"]
#[cfg(target_arch = "x86_64")]
fn a_system_call_through_the_32_bit_vdso_has_its_callers() {
    let folder = Folder::new();
    folder.ok(&format!(
        "i686-linux-gnu-gcc -O1 -static -o program {PROGRAMS}/reads.c"
    ));
    let (_, stacks) = record(&folder, "./program");
    let whole = stacks
        .iter()
        .filter(|it| it.end == "root" && it.chain.contains("fill main"));
    assert!(10 * whole.count() > 8 * stacks.len());
    assert!(
        folder
            .ok("unspool script -F ip,sym")
            .contains("__kernel_vsyscall")
    );
}
