//! The stacks of another process.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, ErrorKind, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, thread};

use unspool::{End, Unwinder};
use unspool_elf::{Binaries, Search};
use unspool_live::{Process, Thread};
use unspool_symbols::{Detail, Symbolizer};

use crate::{plugin, turn};

/// A test program, with each of its threads in place.
struct Target {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    binaries: Binaries,
    unwinder: Unwinder,
    _folder: tempfile::TempDir,
}

impl Target {
    fn start(mode: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("threads");
        plugin::compile("threads.c", "-O1 -pthread", &path);
        Self::run(Command::new(path).arg(mode), folder)
    }

    /// `restless.c`. With frame pointers, even a sleeping thread has to be stopped.
    fn restless(flags: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for name in ["first.so", "second.so"] {
            plugin::compile(
                "plugin.c",
                "-O2 -shared -fPIC -DPAD=16",
                &folder.path().join(name),
            );
        }
        let path = folder.path().join("restless");
        plugin::compile("restless.c", &format!("{flags} -pthread -ldl"), &path);
        Self::run(&mut Command::new(path), folder)
    }

    fn run(command: &mut Command, folder: tempfile::TempDir) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "ready");
        Self {
            child,
            lines,
            binaries: Binaries::new(Search::new()),
            unwinder: Unwinder::new(),
            _folder: folder,
        }
    }

    fn capture(&mut self) -> std::io::Result<Process> {
        Process::capture(self.child.id(), &self.binaries, &mut self.unwinder)
    }

    /// By the thread's name, its end and the program's own functions, from the outermost.
    fn stacks(&self, process: &Process) -> BTreeMap<String, (End, String)> {
        let mut symbolizer = Symbolizer::new().with_detail(Detail::Symbols);
        let stacks = process.threads().iter().map(|thread| {
            let names = thread.trace().frames().iter().rev().filter_map(|frame| {
                let names = symbolizer.in_space(
                    &self.binaries,
                    thread.address_space(),
                    None,
                    frame.lookup_address(),
                );
                Some(names.function().name()?.to_owned())
                    .filter(|_| names.dso().ends_with("/threads"))
            });
            let names = names.collect::<Vec<_>>().join(" ");
            (
                String::from_utf8(thread.comm().to_vec()).unwrap(),
                (thread.trace().end(), names),
            )
        });
        stacks.collect()
    }

    /// The binary and the function of each frame, as `app:main`, from the innermost.
    fn frames(&self, symbolizer: &mut Symbolizer, thread: &Thread) -> Vec<String> {
        let frames = thread.trace().frames().iter().map(|frame| {
            let (space, address) = (thread.address_space(), frame.lookup_address());
            let names = symbolizer.in_space(&self.binaries, space, None, address);
            let file = names.dso().rsplit('/').next().unwrap();
            format!("{file}:{}", names.function().name().unwrap_or_default())
        });
        frames.collect()
    }

    /// Waits for the first thread to be in this state.
    fn await_state(&self, state: &str) {
        let path = format!("/proc/{}/status", self.child.id());
        let is_so = || {
            fs::read_to_string(&path)
                .unwrap()
                .contains(&format!("State:\t{state}"))
        };
        let pause = |_: &_| thread::sleep(std::time::Duration::from_millis(5));
        assert!(
            (0..4000).inspect(pause).any(|_| is_so()),
            "not in state {state}"
        );
    }

    fn signal(&self, signal: i32) {
        // SAFETY: the process is our child.
        unsafe { libc::kill(self.child.id() as i32, signal) };
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

#[test]
fn every_thread_is_whole_through_large_frames_other_stacks_and_generated_code() {
    let (_turn, mut target) = (turn(), Target::start(""));
    let process = target.capture().unwrap();
    let stacks = target.stacks(&process);
    assert!(
        stacks.values().all(|(end, _)| *end == End::Root),
        "{stacks:#?}"
    );
    assert_eq!(
        stacks["deep"].1,
        format!("begin deep {}rest", "large_frames ".repeat(5))
    );
    assert_eq!(stacks["alternate"].1, "begin alternate on_other_stack rest");
    #[cfg(feature = "code-analysis")]
    assert_eq!(stacks["generated"].1, "begin generated rest");
    assert!(stacks["threads"].1.starts_with("_start main"));
    assert_eq!(
        (process.threads()[0].tid(), process.threads().len()),
        (process.pid(), 6)
    );
    assert_eq!(process.warnings(), [""; 0]);
}

#[test]
fn a_thread_that_keeps_taking_signals_loses_none() {
    let (_turn, mut target) = (turn(), Target::start(""));
    for _ in 0..60 {
        let process = target.capture().unwrap();
        let busy = process
            .threads()
            .iter()
            .find(|thread| thread.comm() == b"busy");
        assert_eq!(busy.unwrap().trace().end(), End::Root);
    }
    drop(target.child.stdin.take());
    assert_eq!(target.lines.next().unwrap().unwrap(), "0");
}

#[test]
fn a_process_that_was_stopped_stays_so_and_can_be_continued() {
    let (_turn, mut target) = (turn(), Target::start(""));
    target.signal(libc::SIGSTOP);
    target.await_state("T");
    assert_eq!(target.capture().unwrap().threads().len(), 6);
    target.await_state("T");
    target.signal(libc::SIGCONT);
    target.await_state("S");
}

#[test]
fn a_process_whose_first_thread_has_left_gives_the_others() {
    let (_turn, mut target) = (turn(), Target::start("headless"));
    target.await_state("Z");
    let process = target.capture().unwrap();
    let stacks = target.stacks(&process);
    assert!(
        stacks.len() == 5 && stacks.values().all(|(end, _)| *end == End::Root),
        "{stacks:#?}"
    );
}

#[test]
fn a_thread_that_cannot_be_stopped_is_read_as_it_sleeps() {
    let (_turn, mut target) = (turn(), Target::start("framed"));
    for _ in 0..2 {
        let process = target.capture().unwrap();
        assert_eq!(process.threads().len(), 7);
        assert!(
            process.warnings()[0].contains("asleep in the kernel"),
            "{process:?}"
        );
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_parent_of_a_vfork_has_its_callers() {
    let (_turn, mut target) = (turn(), Target::start("unstoppable"));
    let process = target.capture().unwrap();
    assert_eq!(
        target.stacks(&process)["unstoppable"].1,
        "begin unstoppable"
    );
}

#[test]
fn a_frame_is_in_the_library_that_was_loaded_at_its_instant() {
    let (_turn, mut symbolizer) = (turn(), Symbolizer::new().with_detail(Detail::Symbols));
    for flags in ["-O1", "-O1 -fno-omit-frame-pointer"] {
        let mut target = Target::restless(flags);
        for _ in 0..100 {
            let process = target.capture().unwrap();
            let frames = target.frames(&mut symbolizer, &process.threads()[0]);
            let has = |start| frames.iter().any(|frame| frame.starts_with(start));
            assert!(!(has("first.so:") && has("restless:second")), "{frames:?}");
            assert!(!(has("second.so:") && has("restless:first")), "{frames:?}");
            if has("restless:doze") {
                assert!(
                    has("first.so:plugin") || has("second.so:plugin"),
                    "{frames:?}"
                );
            }
        }
    }
}

#[test]
fn a_thread_that_computes_is_not_said_to_sleep() {
    let (_turn, mut target) = (turn(), Target::restless("-O1 -fno-omit-frame-pointer"));
    let mut symbolizer = Symbolizer::new().with_detail(Detail::Symbols);
    for _ in 0..200 {
        for thread in target.capture().unwrap().threads() {
            let frames = target.frames(&mut symbolizer, thread);
            assert!(
                thread.state() != 'S' || frames[0] != "restless:compute",
                "{frames:?}"
            );
        }
    }
}

#[test]
fn a_refusal_names_its_cause() {
    let (_turn, mut target) = (turn(), Target::start("traced"));
    let error = target.capture().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    assert!(
        error.to_string().ends_with("is already tracing it"),
        "{error}"
    );

    let mut capture = |pid| {
        Process::capture(pid, &target.binaries, &mut target.unwinder)
            .unwrap_err()
            .to_string()
    };
    assert_eq!(
        capture(1 << 30),
        "process 1073741824: there is no such process"
    );
    assert!(capture(std::process::id()).ends_with("cannot stop its own threads"));
}

#[test]
fn a_caller_that_reaps_its_children_is_told_of_no_stop() {
    let (_turn, mut target) = (turn(), Target::start(""));
    let is_over = AtomicBool::new(false);
    let reap = || {
        let mut reports = 0;
        while !is_over.load(Relaxed) {
            // SAFETY: the status may be null.
            let reported = unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::WNOHANG) };
            reports += u32::from(reported > 0);
        }
        reports
    };
    let (counts, reports) = thread::scope(|scope| {
        let reaper = scope.spawn(reap);
        let counts: Vec<_> = (0..20)
            .map(|_| target.capture().map(|it| it.threads().len()).ok())
            .collect();
        is_over.store(true, Relaxed);
        (counts, reaper.join().unwrap())
    });
    assert_eq!((counts, reports), (vec![Some(6); 20], 0));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_wait_for_events_does_not_fail() {
    let _turn = turn();
    for mode in ["timed", "endless"] {
        let mut target = Target::start(mode);
        // Until the thread is in its call.
        thread::sleep(std::time::Duration::from_millis(50));
        let process = target.capture().unwrap();
        let expected = (End::Root, format!("begin {mode} wait_for_events"));
        assert_eq!(target.stacks(&process)[mode], expected);
        thread::sleep(std::time::Duration::from_millis(50));
        drop(target.child.stdin.take());
        assert_eq!(target.lines.next().unwrap().unwrap(), "0", "{mode}");
    }
}

#[test]
fn a_stack_that_ran_into_its_guard_page_is_whole() {
    let (_turn, mut target) = (turn(), Target::start("overflow"));
    let process = target.capture().unwrap();
    let (end, names) = &target.stacks(&process)["overflow"];
    assert_eq!(*end, End::Root, "{names}");
    assert!(
        names.starts_with("begin overflow recurse recurse"),
        "{names}"
    );
}

#[test]
fn a_process_that_keeps_calling_exec_gives_the_stacks_of_one_program() {
    let (_turn, mut target) = (turn(), Target::start("exec"));
    let mut captured = 0;
    for _ in 0..30 {
        match target.capture() {
            Ok(process) => {
                captured += 1;
                let mut ends = process.threads().iter().map(|thread| thread.trace().end());
                assert!(ends.all(|end| end != End::Unmapped), "{process:?}");
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::Interrupted, "{error}"),
        }
    }
    assert!(captured > 0);
}
