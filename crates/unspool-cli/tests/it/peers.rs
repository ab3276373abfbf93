//! The command beside perf and gdb.

use std::fs;

use crate::Folder;

/// Spends its time in C++, in libc and in the kernel, then in generated code, and ends in a trap if asked.
const PROGRAM: &str = r#"
#include <cstdio>
#include <cstring>
#include <sys/mman.h>
#include <unistd.h>
namespace work {
template <unsigned N, class... T> struct Loop {
    __attribute__((noinline)) static void run(bool trap) {
        for (volatile unsigned i = 0; i < N; i = i + 1) if (i % 256 == 0) getppid();
        if (trap) __builtin_trap();
    }
};
}
int main(int argc, char **argv) {
    work::Loop<30000000>::run(argv[1] && argv[1][0] == 't');
    if (argc == 1) return 0;
    // mov $0x4000000, %ecx; 1: dec %ecx; jnz 1b; ret
    void *code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, "\xb9\0\0\0\4\xff\xc9\x75\xfc\xc3", 10);
    char name[32];
    snprintf(name, sizeof name, "bin/perf-%d.map", getpid());
    fprintf(fopen(name, "w"), "%p a JIT:count down\r\n", code);
    ((void (*)())code)();
}
"#;

/// The ring is large enough to lose no mapping on a busy machine, and perf does not wait a second for BPF events.
const RECORD: &str = "perf record --no-bpf-event -m 8M";

fn built() -> Folder {
    let folder = Folder::new();
    fs::write(folder.path("a.cc"), PROGRAM).unwrap();
    folder.ok("g++ -O1 a.cc -o app");
    folder
}

/// Each sample without its frames' addresses, which perf prints as file offsets before 6.4.
fn samples(text: &str) -> Vec<Vec<&str>> {
    let line = |line| {
        if str::starts_with(line, '\t') {
            &line[17..]
        } else {
            line
        }
    };
    text.split_terminator("\n\n")
        .map(|sample| sample.lines().map(line).collect())
        .collect()
}

#[test]
#[ignore = "needs perf and g++"]
fn complete_stacks_read_as_in_perf() {
    let folder = built();
    folder.ok(&format!(
        "{RECORD} -e cpu-clock -F 2000 --call-graph dwarf -o a.data ./app"
    ));
    for options in ["", "--no-demangle -F comm,pid,tid,time,ip,sym"] {
        let theirs = folder.ok(&format!("perf script --no-inline -i a.data {options}"));
        let ours = folder.ok(&format!("unspool script -i a.data {options}"));
        let (theirs, ours) = (samples(&theirs), samples(&ours));
        assert_eq!(theirs.len(), ours.len());
        // perf 6.1 names a PLT stub after whatever precedes it.
        let in_loop = |(theirs, ours): &(&Vec<&str>, &Vec<&str>)| {
            theirs.iter().any(|line| line.contains("Loop"))
                && theirs.last().unwrap().contains("_start")
                && !ours[1].contains("@plt")
        };
        let compared: Vec<_> = theirs.iter().zip(&ours).filter(in_loop).collect();
        assert!(compared.len() > 10);
        compared
            .into_iter()
            .for_each(|(theirs, ours)| assert_eq!(ours, theirs));
    }
}

#[test]
#[ignore = "needs perf and g++"]
fn a_recording_with_no_chains_has_perfs_one_line_form() {
    let folder = built();
    folder.ok(&format!(
        "{RECORD} -e cpu-clock:u -e task-clock:u -c 500000 --sample-cpu -o a.data ./app"
    ));
    let in_loop = |command| folder.ok(&format!("{command} script -i a.data | grep Loop"));
    assert_eq!(in_loop("unspool"), in_loop("perf"));
}

#[test]
#[ignore = "needs perf and g++"]
#[cfg(target_arch = "x86_64")]
fn generated_code_is_named_from_its_map() {
    let folder = built();
    folder.ok(&format!(
        "{RECORD} -e cpu-clock:u -F 997 --call-graph dwarf -o a.data ./app jit"
    ));
    assert!(
        folder
            .ok("unspool script -i a.data --binaries bin -F sym")
            .contains("\n\t JIT:count down\n")
    );
}

#[test]
#[ignore = "needs perf and g++"]
fn perf_shows_our_stacks_from_a_recording_injected_in_a_pipe() {
    let folder = built();
    folder.ok(&format!("{RECORD} -e cpu-clock:u -F 997 --call-graph dwarf,32768 -o - ./app | tee a.data | unspool inject -i - -o b.data"));
    assert!(folder.read("b.data").len() * 20 < folder.read("a.data").len());
    let theirs = folder.ok("perf script --no-inline -i b.data -F time,ip,dso");
    let ours = folder.ok("unspool script -i a.data -F time,ip,dso");
    assert_eq!(samples(&theirs), samples(&ours));
    assert!(
        folder
            .ok("perf script -i b.data")
            .contains("work::Loop<30000000u>::run")
    );
}

#[test]
#[ignore = "needs gdb and g++"]
fn a_core_dump_gives_named_stacks() {
    let folder = built();
    folder.ok("gdb -q -batch -ex run -ex 'gcore core' --args ./app trap");
    let text = folder.ok("unspool core core -F sym");
    assert!(
        text.contains("end: root\n\t work::Loop<30000000u>::run\n\t main\n")
            && text.ends_with("\t _start\n\n"),
        "{text}"
    );
}
