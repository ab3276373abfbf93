//! How `unspool record` ends: by its duration, a signal, a full disk, its command's exit or wrong usage.

use crate::Folder;
use crate::record::{LARGE, PACED, assert_chain, await_frames, record, with_program};

#[test]
#[ignore = "needs root, for BPF"]
fn a_running_process_is_recorded_for_a_while_and_left_running() {
    let folder = with_program("known", "");
    let wait = "until [ -n \"$(ls /proc/$!/task | sed 1d)\" ]; do sleep 0.01; done";
    // The first recording ends with its duration, and the second with the process.
    folder.ok(&format!(
        "{PACED} ./known thread 60 & known=$!; {wait}
        unspool record -F 499 -p $known --duration 0.05 -o brief.data || exit
        unspool record -F 499 -p $known & {}
        kill $known && wait $!",
        await_frames("spin")
    ));
    assert_chain(&folder, &format!("{LARGE} thread"), &["root"], 80);
}

#[test]
#[ignore = "needs root and perf"]
fn a_signal_or_a_full_disk_leaves_a_file_that_opens_and_the_program_alone() {
    let folder = with_program("known", "");
    let start = format!(
        "unspool record -- sh -c 'echo $$ >pid; exec ./known plain 60' >log 2>&1 & {}",
        await_frames("spin")
    );
    // Samples of the kernel's `exec` could fill so small a disk. It is 32 blocks of 512 bytes.
    let full = "ulimit -f 32; unspool record -e cpu-clock:u ./known plain 0.4 2>log";
    let end = "status=$?; kill $(cat pid) && echo $status";
    for (script, status) in [
        (format!("{start}; kill -KILL $!; wait $!; {end}"), "137\n"),
        (format!("{start}; kill -TERM $!; wait $!; {end}"), "143\n"),
        // What Ctrl-C does, but with a signal that a background job does not ignore.
        (
            format!("{start}; kill -TERM $! $(cat pid); wait $!; echo $?; grep -c Next: log"),
            "143\n1\n",
        ),
        (
            format!("{full}; echo $?; grep -c 'write perf.data' log"),
            "1\n1\n",
        ),
    ] {
        assert_eq!(
            folder.ok(&format!("rm -f perf.data; {script}")),
            status,
            "{script}"
        );
        assert_chain(&folder, "spin work main", &["root"], 100);
        assert!(folder.ok("perf script -F ip,sym").contains(" spin"));
    }
}

#[test]
#[ignore = "needs root, for BPF"]
fn samples_that_are_lost_while_it_is_stopped_are_counted() {
    let folder = with_program("known", "");
    for option in ["", "--no-bpf"] {
        let stalls = format!(
            "{PACED} ./known wide 0.01; kill -STOP $PPID; ./known wide 0.5; kill -CONT $PPID"
        );
        let line = record(&folder, &format!("{option} -F 9999 sh -c '{stalls}'"));
        let lost = line
            .split_once(" and ")
            .and_then(|(_, rest)| rest.split_once(" lost"))
            .expect(&line)
            .0;
        assert!(folder.shell("unspool script").err.contains(lost), "{line}");
        assert_chain(&folder, "spin work wide main", &["root"], 100);
    }
}

#[test]
#[ignore = "needs root, for BPF"]
fn the_exit_status_is_the_commands() {
    let folder = Folder::new();
    let before = folder.read("perf.data");
    for (command, status) in [
        ("./absent", 127),
        ("./bin", 126),
        ("-o absent/file true", 1),
    ] {
        assert_eq!(
            folder.shell(&format!("unspool record {command}")).code,
            Some(status)
        );
        assert_eq!(folder.read("perf.data"), before);
    }
    for (command, status) in [("exit 7", 7), ("kill -USR1 $$", 138)] {
        assert_eq!(
            folder
                .shell(&format!("unspool record sh -c '{command}'"))
                .code,
            Some(status)
        );
    }
    assert_eq!(
        folder.ok("echo text | unspool record -o /dev/null cat"),
        "text\n"
    );
    for (arguments, message) in [
        ("-e nonsense true", "unknown event nonsense"),
        ("-a true", "not the whole machine"),
        ("-p 4194305", "no process 4194305"),
        ("-o fifo true", "it is a pipe"),
    ] {
        assert!(
            folder
                .fails(&format!("mkfifo fifo 2>&-; unspool record {arguments}"))
                .contains(message)
        );
    }
}

#[test]
fn wrong_usage_records_nothing() {
    let folder = Folder::new();
    for arguments in [
        "",
        "-p 1,x",
        "-c 5 -F 9 true",
        "-F 0 true",
        "--duration 0 true",
        "--duration nan true",
    ] {
        assert_eq!(
            folder.shell(&format!("unspool record {arguments}")).code,
            Some(2),
            "{arguments}"
        );
    }
    assert!(
        folder
            .fails("unspool record -o - true")
            .contains("must be a file")
    );
}
