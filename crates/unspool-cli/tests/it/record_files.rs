//! What `unspool record` keeps for later, what it must not keep, and what it leaves as it was.

use std::collections::BTreeSet;

use memchr::memmem;

use crate::Folder;
use crate::record::{PROGRAMS, assert_chain, await_frames, record, with_program};
use crate::record_servers::start;

#[test]
#[ignore = "needs root, for BPF, and objcopy"]
fn a_recording_keeps_its_names_when_its_program_is_overwritten() {
    let strip =
        "objcopy --only-keep-debug new known.debug; objcopy -S --add-gnu-debuglink=known.debug new";
    for (id, after) in [
        ("sha1", ""),
        ("none", ""),
        ("0x0123456789abcdef", ""),
        ("sha1", strip),
    ] {
        let folder = Folder::new();
        for (name, flags) in [("old", "-O1"), ("new", "-O0 -Dspin=other")] {
            // `cp` keeps the inode, so a hard link in the cache would change too.
            folder.ok(&format!(
                "cc {flags} -Wl,--build-id={id} -o new {PROGRAMS}/known.c; {after}
                cp new known"
            ));
            record(&folder, &format!("-o {name}.data ./known plain 0.05"));
        }
        folder.ok("rm -f new known known.debug; mv old.data perf.data");
        assert_chain(&folder, "spin work main", &["root"], 100);
        let folded = folder.shell("unspool fold new.data");
        assert!(
            folded.out.contains(";main;work;other ") && folded.err.is_empty(),
            "{id}: {}",
            folded.err
        );
    }
}

#[test]
#[ignore = "needs root, for BPF"]
fn programs_without_build_ids_that_follow_each_other_in_one_file_are_told_apart() {
    let folder = with_program("known", "-Wl,--build-id=none");
    folder.ok(&format!(
        "cc -O0 -Dspin=other -Wl,--build-id=none -o second {PROGRAMS}/known.c"
    ));
    let run = "PACE=perf.data ./app plain 0.03";
    record(
        &folder,
        &format!("sh -c 'cp known app; {run}; cp second app; {run}'"),
    );
    let folded = folder.ok("rm app; unspool fold");
    assert!(
        folded.contains(";main;work;spin ") && folded.contains(";main;work;other "),
        "{folded}"
    );
}

#[test]
#[ignore = "needs root, for BPF, clang and lld"]
#[cfg(target_arch = "x86_64")]
fn a_windows_binary_is_kept_too() {
    let folder = with_program("windows", "");
    folder.ok(&format!(
        "clang --target=x86_64-windows-msvc -fuse-ld=lld -shared -nostdlib -o library.dll \
         -Wl,/filealign:4096,/entry:count_on_windows {PROGRAMS}/windows.c"
    ));
    record(&folder, "./windows");
    let folded = folder.ok("rm library.dll; unspool fold");
    assert!(folded.contains(";main;count_on_windows "), "{folded}");
}

/// `demo/record` makes it. The program has no build id, and its copy is in no cache here.
#[test]
fn the_sample_of_what_the_recorder_keeps_has_its_names() {
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/../../demo/kept.data");
    let folder = Folder::new();
    let piped = sample.replace("kept.data", "piped.data");
    folder.ok(&format!(
        "set -e; unspool inject {sample} -o copy.data; unspool inject {sample} -o - >pipe.data
        unspool inject - -o back.data <pipe.data"
    ));
    for file in [sample, &piped, "copy.data", "pipe.data", "back.data"] {
        let ran = folder.shell(&format!(
            "unspool script {file} -F pid,ip,sym --max-stack 1"
        ));
        let samples = ran
            .out
            .split("\n\n")
            .filter(|sample| sample.ends_with(" hot_loop"));
        let pids: BTreeSet<_> = samples.map(|sample| sample.lines().next()).collect();
        assert_eq!(pids.len(), 2, "{}", ran.out);
        let said = folder.shell(&format!("unspool fold {file}")).err;
        let looked = "/tmp/demo/server (no build id recorded)\n  /";
        let place = said
            .split_once(looked)
            .and_then(|(_, rest)| rest.lines().next());
        assert!(
            place.is_some_and(|it| it.contains("/.debug/.build-id/")),
            "{said}"
        );
    }
}

#[test]
#[ignore = "needs root and perf"]
fn the_cache_has_each_sampled_build_once_and_perf_archive_packs_it() {
    let folder = with_program("known", "");
    // perf's own entry is a hard link, which is replaced.
    folder.ok("perf buildid-cache -a known; cp known twin");
    for program in ["known", "twin", "known"] {
        record(&folder, &format!("./{program} plain 0.06"));
    }
    let kept = folder.ok("find .debug -name elf -links 1");
    assert_eq!(
        (kept.matches("/known/").count(), kept.contains("twin")),
        (1, false),
        "{kept}"
    );

    folder.ok(
        "perf archive; mkdir other; tar xf perf.data.tar.bz2 -C other; rm -r known twin .debug",
    );
    for reader in [
        "unspool script --buildid-dir other",
        "perf --buildid-dir other script",
    ] {
        assert!(
            folder.ok(&format!("{reader} -F ip,sym")).contains(" spin"),
            "{reader}"
        );
    }
    folder.ok("unspool record -N dd if=/dev/zero of=/dev/null bs=1M count=500; ! test -e .debug/.build-id");
    folder.ok("unspool record dd if=/dev/zero of=/dev/null bs=1M count=500; cmp -n 999 /proc/kallsyms .debug/*kallsyms*/*/kallsyms");
}

#[test]
#[ignore = "needs root, for namespaces"]
#[cfg(target_arch = "x86_64")]
fn the_names_of_generated_code_outlast_their_container() {
    let folder = with_program("server", "");
    for case in ["map", "dump"] {
        let inside = format!("mount -t tmpfs none /tmp; ./server {case}");
        record(
            &folder,
            &format!("unshare --mount --pid --fork sh -c '{inside}'"),
        );
        let ran = folder.shell("unspool report -n 1");
        assert!(
            ran.out.contains("hot_loop") && !ran.err.contains("jit-"),
            "{}{}",
            ran.out,
            ran.err
        );
        assert_eq!(memmem::find(&folder.read("perf.data"), b"never_runs"), None);
    }
}

#[test]
#[ignore = "needs root, for BPF"]
fn a_recording_has_no_arguments_and_no_paths_of_data() {
    let folder = with_program("server", "");
    let wait = await_frames("spin");
    for script in [
        format!(
            "{}; unspool record -p $server & {wait}; kill $!; wait $!",
            start("payroll.db")
        ),
        format!(
            "unspool record sh -c 'echo $$ >pid; exec ./server payroll.db' & {wait}; kill $(cat pid); wait"
        ),
    ] {
        folder.ok(&format!(
            "rm -f perf.data; echo secret >payroll.db; {script}"
        ));
        assert_chain(&folder, "spin worker main", &["root"], 100);
        assert_eq!(memmem::find(&folder.read("perf.data"), b"payroll"), None);
    }
}

#[test]
#[ignore = "needs root, perf and hotspot-perfparser"]
fn hotspot_and_perfs_tools_read_the_file() {
    let folder = with_program("known", "");
    let line = record(&folder, "--off-cpu ./known plain");
    let samples = line.split(' ').nth(1).unwrap();
    let parser =
        "PATH=$PATH:$(echo /usr/lib/*/libexec | tr ' ' :) hotspot-perfparser --input perf.data";
    let said = folder.ok(&format!("{parser} --print-stats 2>&1"));
    assert!(said.contains(&format!("samples: {samples}\n")), "{said}");
    assert!(
        !said.contains("feature") && !said.contains("unhandled"),
        "{said}"
    );
    folder.ok(&format!("{parser} --output parsed; grep -qa spin parsed"));

    folder.ok("perf inject -i perf.data -o copy.data && perf data convert --to-json out.json");
    let json: serde_json::Value = serde_json::from_slice(&folder.read("out.json")).unwrap();
    assert_eq!(
        json["samples"].as_array().unwrap().len().to_string(),
        samples
    );
}

#[test]
#[ignore = "needs root, for BPF"]
fn runs_that_record_nothing_push_out_no_recording() {
    let folder = Folder::new();
    let before = folder.read("perf.data");
    folder.shell("for command in ./typo false ./typo false; do unspool record -F 1 $command; done");
    assert_eq!(folder.read("perf.data.old"), before);
    assert_eq!(folder.ok("echo perf.data*"), "perf.data perf.data.old\n");
}

#[test]
fn an_output_that_something_else_needs_is_refused() {
    let folder = Folder::new();
    for (arguments, reason) in [
        ("-o /dev/stdout true >log", "standard output"),
        ("-o log true >log", "standard output"),
        ("-o bin/demo bin/demo", "replace the command"),
    ] {
        let said = folder.fails(&format!("unspool record {arguments}"));
        assert!(said.contains(reason), "{said}");
    }
}

#[test]
#[ignore = "needs root, for BPF"]
fn a_recording_that_its_command_deletes_is_written_again() {
    let folder = with_program("known", "");
    record(&folder, "sh -c 'rm perf.data; ./known plain'");
    assert_chain(&folder, "spin work main", &["root"], 100);
}

#[test]
#[ignore = "needs root, for BPF"]
fn the_command_starts_as_it_does_alone() {
    let folder = Folder::new();
    let show = "grep -E '^(Sig(Ign|Blk)|Max open)' /proc/self/status /proc/self/limits -h";
    for given in [
        "env",
        "env --ignore-signal=PIPE,CHLD,INT,QUIT,XFSZ --block-signal=USR1",
    ] {
        let run = |with: &str| folder.ok(&format!("ulimit -Sn 12; {given} {with} {show}"));
        for with in ["unspool record", "unspool record -p $$ --"] {
            assert_eq!(run(with), run(""), "{given} {with}");
        }
    }
    folder.ok("unspool record sh -c '! test -e /proc/self/fd/0' <&-");
}

#[test]
#[ignore = "needs root, for namespaces"]
fn programs_can_be_overwritten_and_their_disk_unmounted_at_once() {
    let folder = with_program("known", "-static");
    // It is unmounted once the recorder has the second program, which is when it would be holding it.
    let job = "set -e; cp known disk; disk/known plain 0.05; : >disk/known
        cp known disk/again; chroot disk /again plain 0.05 &
        until unspool script -F ip,dso | grep -q again; do sleep 0.02; done 2>/dev/null; wait; umount disk";
    std::fs::write(folder.path("job"), job).unwrap();
    folder
        .ok("mkdir disk; unshare --mount sh -c 'mount -t tmpfs none disk; unspool record sh job'");
}

#[test]
#[ignore = "needs root, for BPF"]
fn a_cache_that_cannot_be_written_is_one_warning() {
    let folder = with_program("known", "");
    let ran = folder.shell("unspool record --buildid-dir known/cache ./known plain");
    let lines: Vec<_> = ran.err.lines().collect();
    assert!(
        lines.len() == 2 && lines[0].contains("cannot keep copies in known/cache"),
        "{}",
        ran.err
    );
    assert_chain(&folder, "spin work main", &["root"], 100);
}
