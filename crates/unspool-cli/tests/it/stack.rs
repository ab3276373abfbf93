//! `unspool stack`.

use crate::Folder;
use crate::record::AS_NOBODY;

/// Starts a process with threads in many places, and runs commands with `$pid` set. The output ends
/// with the number of signals that the process lost, which it prints only if it is still running.
fn with_process(folder: &Folder, commands: &str) -> String {
    let source = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../unspool-live/tests/programs/threads.c"
    );
    folder.ok(&format!(
        "set -e; cc -O1 -pthread '{source}' -o threads; mkfifo input output
        ./threads <input >output & pid=$!
        trap 'kill -KILL $pid 2>/dev/null || true' EXIT
        exec 3>input 4<output; read -r ready <&4
        {commands}
        exec 3>&-; timeout 20 cat <&4"
    ))
}

#[test]
fn every_thread_is_printed_as_in_a_core_dump() {
    let text = with_process(&Folder::new(), "unspool stack $pid -F sym 2>&1");
    let threads: Vec<_> = text.split("\n\n").collect();
    assert_eq!((threads.len(), threads[6]), (7, "0\n"), "{text}");
    assert!(
        threads[0].starts_with("threads ") && threads[0].contains("\t main\n"),
        "{text}"
    );
    assert_eq!(text.matches(" end: root\n").count(), 6, "{text}");
    let alternate = threads
        .iter()
        .find(|thread| thread.starts_with("alternate "))
        .unwrap();
    assert!(
        alternate.contains("\t on_other_stack\n") && alternate.contains("\t alternate\n"),
        "{text}"
    );
}

#[test]
fn a_deep_stack_is_printed_to_its_root() {
    let folder = Folder::new();
    let source = "int getchar(void); long write(int, const void *, unsigned long);
        int down(int n) { return n ? down(n - 1) + 1 : write(1, \"\\n\", 1) + getchar(); }
        int main(void) { return !down(5000); }";
    std::fs::write(folder.path("deep.c"), source).unwrap();
    let text = folder.ok("cc deep.c -o deep && mkfifo input output
        ./deep <input >output & exec 3>input; read -r _ <output; unspool stack $! -F sym");
    assert_eq!(text.matches("\t down\n").count(), 5001);
    assert!(text.contains(" end: root\n"));
}

#[test]
#[ignore = "needs i686-linux-gnu-gcc"]
#[cfg(target_arch = "x86_64")]
fn a_32_bit_thread_is_unwound_through_its_vdso() {
    let folder = Folder::new();
    let source = r#"#include <unistd.h>
        int main(void) { return write(1, "\n", 1) + read(0, &(char){0}, 1); }"#;
    std::fs::write(folder.path("a.c"), source).unwrap();
    let text = folder.ok(
        "set -e; i686-linux-gnu-gcc -static a.c -o a; mkfifo input output
        ./a <input >output & exec 3>input; read -r _ <output
        until grep -q sleeping /proc/$!/status; do sleep 0.01; done; unspool stack $! -F sym",
    );
    assert!(
        text.contains(" end: root\n\t __kernel_vsyscall\n"),
        "{text}"
    );
}

#[test]
#[ignore = "needs root, to become another user"]
fn a_deleted_library_is_read_from_memory_without_privileges() {
    let folder = Folder::new();
    let source = r#"#include <sys/prctl.h>
        #include <unistd.h>
        int rest(void) { prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); return write(1, "\n", 1) + read(0, &(char){0}, 1); }"#;
    std::fs::write(folder.path("a.c"), source).unwrap();
    let text = folder.ok(&format!(
        "set -e; cc -shared -fPIC a.c -o a.so; echo 'int rest(void); int main(void) {{ return !rest(); }}' >main.c
        cc main.c ./a.so -o a; cp \"$(command -v unspool)\" .; chmod -R a+rX .; mkfifo input output
        {AS_NOBODY} ./a <input >output & exec 3>input; read -r _ <output; rm a.so
        until grep -q sleeping /proc/$!/status; do sleep 0.01; done; {AS_NOBODY} ./unspool stack $! -F sym 2>&1"
    ));
    for part in [
        " end: root\n",
        "\t rest\n\t main\n",
        "a.so has been deleted and was read from memory",
    ] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn each_thread_has_the_state_that_it_was_in() {
    let commands = "for _ in $(seq 99); do
            unspool stack $pid | grep -q '^threads .* state: S (sleeping) end' && echo slept && break
        done
        kill -STOP $pid; while grep -q '^State:.[^T]' /proc/$pid/task/*/status; do sleep 0.01; done
        unspool stack $pid; kill -CONT $pid";
    let text = with_process(&Folder::new(), commands);
    assert!(text.starts_with("slept\n"), "{text}");
    assert_eq!(
        text.matches(" state: T (stopped) end: ").count(),
        6,
        "{text}"
    );
}

#[test]
fn the_process_runs_on_and_loses_no_signal_when_we_are_killed() {
    let kill = "for time in $(seq 0.0004 0.0002 0.012); do
        timeout -s KILL $time unspool stack $pid >/dev/null 2>&1 || true
    done 2>/dev/null";
    assert_eq!(with_process(&Folder::new(), kill), "0\n");
}

#[test]
fn an_exited_main_thread_is_listed_and_a_blank_name_is_visible() {
    let folder = Folder::new();
    let source = r#"#include <pthread.h>
        #include <sys/prctl.h>
        #include <unistd.h>
        void *rest(void *unused) { prctl(PR_SET_NAME, ""); write(1, "\n", 1); for (;;) pause(); }
        int main(void) { pthread_t thread; pthread_create(&thread, 0, rest, 0); pthread_exit(0); }"#;
    std::fs::write(folder.path("a.c"), source).unwrap();
    let text = folder.ok(
        "set -e; cc -pthread a.c -o 'a) b'; mkfifo output; './a) b' >output & pid=$!
        trap 'kill -KILL $pid' EXIT; read -r ready <output
        until grep -q zombie /proc/$pid/status; do sleep 0.01; done; unspool stack $pid -F sym",
    );
    let (main, other) = text.split_once("\n\n").unwrap();
    assert!(
        main.starts_with("a) b ") && main.ends_with(" state: Z (zombie) end: no_user_stack"),
        "{text}"
    );
    assert!(
        other.starts_with("[] ") && other.contains("\t rest\n"),
        "{text}"
    );
}

#[test]
fn a_process_that_is_not_there_is_an_error() {
    let message = Folder::new().fails("unspool stack 1073741824");
    assert_eq!(
        message,
        "unspool: process 1073741824: there is no such process\n"
    );
}
