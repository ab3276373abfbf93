//! Generated code and Go, as the command shows them.

use std::fs;

use crate::Folder;
use crate::build::*;

const JIT: u64 = 0x7f00_0000_0000;
/// A process that no machine has, so that no perf map of it lies in `/tmp`.
const TASK: Task = (99_999_999, 99_999_999);

/// A folder whose `perf.data` has these mappings, and samples at these times in the first.
fn recorded(paths: &[&str], times: &[u64]) -> Folder {
    let (folder, event) = (Folder::new(), Attr::dwarf().monotonic());
    let places = (0..).map(|index| [JIT + 0x1000 * index, 0x1000, 0]);
    let mappings = places.zip(paths);
    let mappings = mappings.map(|(place, path)| event.mmap(TASK, 1, place, true, path));
    let samples = times.iter().map(|&time| {
        let mut spec = Spec::in_program(TASK, time, "/bin/1", BASE);
        (spec.ip, spec.registers[1].1) = (JIT, JIT);
        event.sample(&spec)
    });
    let recording = Container::new(&event, mappings.chain(samples).collect());
    fs::write(folder.path("perf.data"), recording.file()).unwrap();
    folder
}

#[test]
fn a_reused_address_has_the_name_and_the_line_of_its_moment() {
    let folder = recorded(&["//anon", "/elsewhere/jit-7.dump"], &[10, 20]);
    let dump = Jitdump::new()
        .load(10, JIT, "first", &[0xc3])
        .lines(20, JIT, &[(JIT, b"app.js", 12)])
        .load(20, JIT, "second", &[0xc3]);
    fs::create_dir(folder.path("bin/deep")).unwrap();
    fs::write(folder.path("bin/deep/jit-7.dump"), dump.0).unwrap();
    let text = folder.unspool("script -F ip,sym,srcline");
    let (first, second) = text.split_once("\n\n").unwrap();
    assert!(
        first.contains("first") && !first.contains("app.js"),
        "{text}"
    );
    assert!(
        second.contains("second") && second.contains("app.js:12"),
        "{text}"
    );

    let ran = folder.shell("unspool script");
    assert!(
        ran.err.contains("/elsewhere/jit-7.dump: it was not found"),
        "{}",
        ran.err
    );
}

#[test]
fn check_names_the_flags_that_the_runtime_needs() {
    let folder = recorded(&["//anon", "/jdk/lib/server/libjvm.so"], &[2]);
    let text = folder.ok("unspool check");
    assert!(text.contains("/tmp/perf-99999999.map is missing"), "{text}");
    assert!(text.contains("DumpPerfMapAtExit") && text.contains("PreserveFramePointer"));

    fs::write(
        folder.path("bin/perf-99999999.map"),
        format!("{JIT:x} 10 run\n"),
    )
    .unwrap();
    let json = folder.ok("unspool check --json --binaries bin");
    let java = &serde_json::from_str::<serde_json::Value>(&json).unwrap()["generated"][0];
    assert_eq!([&java["unnamed"], &java["cut"]], [0, 1]);
    assert!(java["runtime"] == "Java" && java["for_names"].is_null());
}

#[test]
fn check_does_not_send_the_user_to_look_for_a_memfd() {
    let advises = |path| {
        recorded(&[path], &[2])
            .ok("unspool check")
            .contains("--binaries")
    };
    assert!(advises("/lib/gone.so") && !advises("/memfd:plugin (deleted)"));
}

const GO: &str = r#"package main

// #include <stdlib.h>
// __attribute__((noinline)) void fail(void) { abort(); }
import "C"

func inlined() { go func() {}() }

//go:noinline
func spawn() { inlined() }

func main() { spawn(); C.fail() }
"#;

#[test]
#[ignore = "needs go, lld and gdb"]
fn a_go_core_goes_on_from_the_system_stack() {
    let folder = Folder::new();
    fs::write(folder.path("main.go"), GO).unwrap();
    // Given to `go build` itself, `-buildmode` would have the whole runtime compiled again.
    folder.ok("export GO111MODULE=off CC=gcc
        go build -o work -ldflags='-buildmode=pie -linkmode=external -extldflags=-fuse-ld=lld' main.go
        gdb -nx -batch -ex 'handle SIGURG nostop noprint' -ex 'break main.main' -ex run \
            -ex 'eval \"tbreak runtime.newproc1 thread %d\", $_thread' -ex continue -ex 'gcore 1' \
            -ex continue -ex 'gcore 2' ./work");
    let stacks = || {
        [1, 2].map(|core| {
            let text = folder.ok(&format!("unspool core {core} --inline -F sym,srcline"));
            let thread = text
                .split("\n\n")
                .find(|thread| thread.contains("main.main"));
            thread.expect(&text).replace(".abi0", "")
        })
    };
    // DWARF is the oracle for the lines and the inlined calls of Go's own table.
    let with_dwarf = stacks();
    folder.ok("strip work");
    let stripped = stacks();
    let chains = [
        "newproc1 systemstack runtime.newproc main.inlined main.spawn main.main goexit",
        "abort asmcgocall runtime.cgocall _Cfunc_fail main.main goexit",
    ];
    for ((stack, oracle), chain) in stripped.iter().zip(&with_dwarf).zip(chains) {
        let mut lines = stack.lines();
        assert!(lines.next().unwrap().ends_with("end: root"), "{stack}");
        let mut has = |name| lines.any(|line| line.contains(name));
        assert!(chain.split(' ').all(&mut has), "{stack}");
        let in_go = |text: &str| text[text.find("runtime.").unwrap()..].to_owned();
        assert_eq!(in_go(stack), in_go(oracle));
    }
}

/// `java`, such that each of the test program's methods has a frame of its own.
const JAVA: &str = "java -XX:CompileCommand=quiet '-XX:CompileCommand=dontinline,Known*::*'";

fn with_java_program() -> Folder {
    let folder = Folder::new();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/Known.java");
    folder.ok(&format!(
        "rm perf.data; javac -J-XX:TieredStopAtLevel=1 -d . '{source}'"
    ));
    folder
}

/// The first line of each stack, and the methods of `Known.java` in it, from the innermost.
fn java_stacks(text: &str) -> Vec<(&str, Vec<&str>)> {
    fn method(line: &str) -> Option<&str> {
        let name = line.split_once('(')?.0.rsplit(' ').next()?;
        name.starts_with("Known").then_some(name)
    }
    let stacks = text.split_terminator("\n\n").filter_map(|stack| {
        let (head, frames) = stack.split_once('\n')?;
        Some((head, frames.lines().filter_map(method).collect()))
    });
    stacks.collect()
}

/// Checks that each method's caller is the one that its name tells, and that nearly all stacks reach `main`.
#[track_caller]
fn assert_java_chains(folder: &Folder) {
    let text = folder.ok("unspool script -F tid,ip,sym,end");
    let (mut all, mut whole) = (0, 0);
    for (head, methods) in java_stacks(&text) {
        let names: Vec<_> = methods
            .iter()
            .filter_map(|it| it.rsplit('.').next())
            .collect();
        if !names.first().is_some_and(|name| name.starts_with("m_")) {
            continue;
        }
        let chain = std::iter::successors(Some(names[0]), |name| Some(name.rsplit_once('_')?.0));
        let mut chain: Vec<_> = chain.collect();
        chain.push("main");
        assert!(chain.starts_with(&names), "{names:?}");
        all += 1;
        whole += usize::from(names == chain && head.contains("root"));
    }
    assert!(all >= 30 && whole * 100 >= all * 95, "{whole} of {all}");
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs a JDK, and root"]
fn a_jvm_with_no_flags_for_profiling_has_whole_stacks_and_names() {
    let folder = with_java_program();
    // It would end at the signal of HotSpot's attach protocol, and has a pid namespace of its own.
    let text = folder.ok(&format!(
        "set -e; mkfifo output
        unshare --pid --fork --mount-proc --kill-child {JAVA} -Xrs -XX:+DisableAttachMechanism \
            -XX:-UsePerfData Known 60000 >output & box=$!
        trap 'kill -KILL $box' EXIT
        read -r ready <output; pid=$(cat /proc/$box/task/$box/children)
        unspool record -F 4000 -p $pid --duration 1; unspool stack $pid -F sym"
    ));
    let stacks = java_stacks(&text);
    let (head, methods) =
        (stacks.iter().find(|(head, _)| head.starts_with("sleeper "))).expect(&text);
    assert!(
        head.ends_with("end: root") && methods[0] == "Known.nap",
        "{text}"
    );
    assert_java_chains(&folder);

    for flags in ["-Xint", "-XX:TieredStopAtLevel=3"] {
        folder.ok(&format!(
            "unspool record --no-bpf -F 2000 -- {JAVA} {flags} Known 600"
        ));
        assert_java_chains(&folder);
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs a JDK, and root"]
fn java_code_that_is_replaced_never_gets_the_name_of_other_code() {
    let folder = with_java_program();
    folder.ok(&format!(
        "unspool record -F 4000 -- {JAVA} -Xbatch -Xmx16m -XX:+UseSerialGC Known 2000 replace"
    ));
    let text = folder.ok("unspool script -F comm,ip,sym");
    let mut classes = std::collections::BTreeSet::new();
    for (thread, methods) in java_stacks(&text) {
        let copies = methods
            .iter()
            .filter_map(|it| it.strip_prefix("Known$")?.split_once('.'));
        for (class, _) in copies.filter(|(class, _)| class.starts_with("Copy")) {
            assert_eq!(class, thread.trim());
            classes.insert(class);
        }
    }
    assert!(classes.len() >= 3, "{classes:?}");
}
