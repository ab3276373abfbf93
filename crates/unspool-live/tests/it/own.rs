//! Backtraces from ordinary code, with glibc's as the judge.

use std::cell::RefCell;
use std::hint::black_box;
use std::sync::Barrier;
use std::{fs, ptr, thread};

use unspool::{End, Method};

use crate::plugin::{self, Plugin};
use crate::{install, raise, turn, with_alternate_stack};

#[derive(Debug)]
struct Both {
    ours: Vec<u64>,
    theirs: Vec<u64>,
    methods: Vec<Method>,
    end: End,
    is_true: bool,
}

thread_local! {
    static LAST: RefCell<Option<Both>> = const { RefCell::new(None) };
}

#[inline(never)]
extern "C" fn take_both() {
    let mut theirs = vec![ptr::null_mut(); 1 << 14];
    // SAFETY: the buffer has that size.
    let count = unsafe { libc::backtrace(theirs.as_mut_ptr(), theirs.len() as i32) } as usize;
    LAST.set(unspool_live::trace(theirs.len(), |trace| Both {
        ours: trace.frames()[1..]
            .iter()
            .map(|frame| frame.address())
            .collect(),
        theirs: theirs[1..count]
            .iter()
            .map(|address| address.addr() as u64)
            .collect(),
        methods: trace.frames().iter().map(|frame| frame.method()).collect(),
        end: trace.end(),
        is_true: plugin::is_true(trace),
    }));
}

#[track_caller]
fn assert_agreed() -> Both {
    let both = LAST.take().unwrap();
    assert!(
        both.ours == both.theirs && both.end == End::Root && both.is_true,
        "{both:x?}"
    );
    both
}

#[inline(never)]
fn descend(depth: usize, leaf: &dyn Fn()) {
    if depth == 0 {
        leaf()
    } else {
        descend(depth - 1, leaf)
    }
    black_box(depth);
}

#[test]
fn a_thread_of_any_size_and_depth_has_glibcs_backtrace() {
    let _turn = turn();
    for (size, depth) in [(16 << 10, 3), (1 << 20, 3), (8 << 20, 10_000)] {
        let check = move || {
            for _ in 0..3 {
                descend(depth, &|| take_both());
                assert!(assert_agreed().ours.len() > depth);
            }
        };
        thread::Builder::new()
            .stack_size(size)
            .spawn(check)
            .unwrap()
            .join()
            .unwrap();
    }
}

#[test]
fn a_backtrace_is_cut_at_the_frames_that_were_asked_for() {
    let _turn = turn();
    for most in [0, 1, 3] {
        let cut = unspool_live::trace(most, |trace| (trace.frames().len(), trace.end()));
        assert_eq!(cut, Some((most, End::DepthLimit)));
    }
}

#[test]
fn a_backtrace_crosses_a_signal_frame_on_either_stack() {
    extern "C" fn handler(_: i32, _: &libc::siginfo_t, _: &unspool_live::Context) {
        take_both();
    }
    let _turn = turn();
    // glibc loads libgcc in its first call.
    take_both();
    install(handler);
    for size in [0, 64 << 10] {
        with_alternate_stack(&mut vec![0; size], || descend(3, &|| raise()));
        assert!(assert_agreed().methods.contains(&Method::Signal));
    }
}

#[test]
fn a_backtrace_on_a_fiber_has_the_fibers_frames() {
    extern "C" fn fiber() {
        descend(5, &|| take_both());
    }
    let (_turn, mut stack) = (turn(), vec![0u8; 64 << 10]);
    // SAFETY: the contexts and the stack outlive the fiber.
    unsafe {
        let [mut main, mut other]: [libc::ucontext_t; 2] = std::mem::zeroed();
        libc::getcontext(&mut other);
        (other.uc_stack.ss_sp, other.uc_stack.ss_size) = (stack.as_mut_ptr().cast(), stack.len());
        other.uc_link = &raw mut main;
        libc::makecontext(&mut other, fiber, 0);
        libc::swapcontext(&raw mut main, &other);
    }
    let both = LAST.take().unwrap();
    assert!(
        both.ours.len() >= 6 && both.theirs.starts_with(&both.ours),
        "{both:x?}"
    );
}

#[test]
fn libraries_that_take_turns_at_one_path_and_address_get_their_own_rules() {
    let (_turn, folder) = (turn(), tempfile::tempdir().unwrap());
    for has_build_id in [true, false] {
        let builds = [8, 40].map(|pad| plugin::build(folder.path(), pad, has_build_id));
        let (path, mut addresses) = (folder.path().join("plugin.so"), Vec::new());
        for build in builds.iter().cycle().take(6) {
            fs::copy(build, &path).unwrap();
            let plugin = Plugin::open(&path);
            plugin.run(12, take_both);
            assert_agreed();
            addresses.push(plugin.address());
        }
        // QEMU does not reuse addresses.
        let is_reused = addresses.windows(2).any(|pair| pair[0] == pair[1]);
        assert!(
            is_reused || std::env::var_os("QEMU_LD_PREFIX").is_some(),
            "{addresses:x?}"
        );
    }
}

#[test]
fn a_library_whose_file_was_deleted_or_replaced_is_read_from_memory() {
    let (_turn, folder) = (turn(), tempfile::tempdir().unwrap());
    let [first, second, third] = [72, 88, 104].map(|pad| plugin::build(folder.path(), pad, false));
    let plugins = [Plugin::open(&first), Plugin::open(&second)];
    fs::remove_file(first).unwrap();
    fs::rename(third, second).unwrap();
    for plugin in plugins {
        plugin.run(4, take_both);
        assert_agreed();
    }
}

#[test]
fn generated_code_that_never_returns_by_itself_is_crossed_by_its_frame_pointer() {
    // It sets up a frame, calls its argument, and jumps through a register to an epilogue.
    let code: &[u8] = match cfg!(target_arch = "x86_64") {
        true => b"\x55\x48\x89\xe5\x56\x56\xff\xd7\x48\x8b\x04\x24\xff\xe0",
        false => b"\xfd\x7b\xbe\xa9\xfd\x03\x00\x91\xe1\x0b\x00\xf9\x00\x00\x3f\xd6\xe1\x0b\x40\xf9\x20\x00\x1f\xd6",
    };
    let exit: &[u8] = match cfg!(target_arch = "x86_64") {
        true => b"\xc9\xc3",
        false => b"\xfd\x7b\xc2\xa8\xc0\x03\x5f\xd6",
    };
    let _turn = turn();
    take_both();
    let outer = assert_agreed().ours;
    let mut memory = memmap2::MmapMut::map_anon(8192).unwrap();
    // At the start of a page that is not full, a function's start is not looked for.
    memory[4096..][..code.len()].copy_from_slice(code);
    memory[..exit.len()].copy_from_slice(exit);
    let memory = memory.make_exec().unwrap();
    // SAFETY: the code has this type.
    let call: extern "C" fn(extern "C" fn(), *const u8) =
        unsafe { std::mem::transmute(memory[4096..].as_ptr()) };
    call(take_both, memory.as_ptr());
    let both = LAST.take().unwrap();
    assert!(both.methods.contains(&Method::FramePointer), "{both:x?}");
    // On aarch64 a frame record does not tell where its caller's frame begins.
    assert!(
        both.ours.ends_with(&outer[1..]) || cfg!(target_arch = "aarch64") && both.end != End::Root,
        "{both:x?}"
    );
}

#[test]
fn hundreds_of_threads_can_each_hold_a_trace_at_once() {
    const THREADS: usize = 300;
    let (_turn, barrier) = (turn(), Barrier::new(THREADS));
    let work = || {
        let is_kept = unspool_live::trace(64, |trace| {
            let copy = trace.frames().to_vec();
            barrier.wait();
            trace.end() == End::Root && trace.frames() == copy
        });
        assert_eq!(is_kept, Some(true));
    };
    thread::scope(|scope| {
        for _ in 0..THREADS {
            thread::Builder::new()
                .stack_size(256 << 10)
                .spawn_scoped(scope, work)
                .unwrap();
        }
    });
}

#[test]
fn the_memory_of_a_trace_that_a_panic_abandoned_is_used_again() {
    let _turn = turn();
    for round in 0..3000 {
        let abandon = || _ = unspool_live::trace(64, |_| std::panic::resume_unwind(Box::new(())));
        descend(round % 50, &|| {
            assert!(std::panic::catch_unwind(abandon).is_err())
        });
    }
}

#[test]
fn a_backtrace_can_be_taken_inside_another_and_in_a_forked_child() {
    fn nest(depth: usize) -> Option<End> {
        unspool_live::trace(256, |trace| {
            if depth == 0 {
                Some(trace.end())
            } else {
                nest(depth - 1)
            }
        })?
    }
    let _turn = turn();
    assert_eq!(nest(4), Some(End::Root));
    let mut status = -1;
    // SAFETY: glibc's `malloc` works in the child, which runs nothing else.
    unsafe {
        match libc::fork() {
            0 => libc::_exit((nest(1) != Some(End::Root)).into()),
            child => libc::waitpid(child, &mut status, 0),
        };
    }
    assert_eq!(status, 0);
}

#[cfg(feature = "names")]
#[test]
fn a_kept_backtrace_has_the_names_of_a_library_that_is_gone() {
    thread_local! {
        static KEPT: RefCell<Option<unspool_live::Backtrace>> = const { RefCell::new(None) };
    }
    extern "C" fn keep() {
        KEPT.set(Some(unspool_live::Backtrace::capture()));
    }
    let (_turn, folder) = (turn(), tempfile::tempdir().unwrap());
    Plugin::open(&plugin::build(folder.path(), 120, true)).run(1, keep);
    drop(folder);
    let text = KEPT.take().unwrap().to_string();
    let lines: Vec<_> = text.lines().collect();
    assert!(
        lines[0].starts_with("   0: it::own::") && lines[0].contains("::keep "),
        "{text}"
    );
    assert!(
        text.contains("   1: plugin_inner in ") && text.contains("   2: plugin_enter in "),
        "{text}"
    );
    assert!(!text.contains('@'), "{text}");
    assert_eq!(lines.last(), Some(&" end: root"));
}
