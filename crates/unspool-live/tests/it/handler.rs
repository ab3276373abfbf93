//! Backtraces of what a signal interrupted.

use std::cell::Cell;
use std::{fs, thread};

use unspool::End;
use unspool_live::Context;

use crate::plugin::{self, Plugin};
use crate::{heap, install, raise, turn, with_alternate_stack};

thread_local! {
    /// How the last chain ended, and whether it was true and cost no allocation and no `errno`.
    static LAST: Cell<Option<(End, bool)>> = const { Cell::new(None) };
}

extern "C" fn handler(_: i32, _: &libc::siginfo_t, context: &Context) {
    let state = || {
        (
            heap::CALLS.get(),
            std::io::Error::last_os_error().raw_os_error(),
        )
    };
    let before = state();
    let last = unspool_live::trace_interrupted(context, 256, |trace| {
        (trace.end(), plugin::is_true(trace))
    });
    LAST.set(last.map(|(end, is_true)| (end, is_true && before == state())));
}

#[test]
fn a_thread_that_never_registered_has_a_whole_stack() {
    let (_turn, folder) = (turn(), tempfile::tempdir().unwrap());
    let path = plugin::build(folder.path(), 8, true);
    install(handler);
    let sample = move || {
        // Rust gives each thread a small alternate stack.
        Plugin::open(&path).run(9, raise);
        assert_eq!(LAST.take(), Some((End::Root, true)));
        with_alternate_stack(&mut [], || Plugin::open(&path).run(9, raise));
        assert_eq!(LAST.take(), Some((End::Root, true)));
    };
    thread::spawn(sample).join().unwrap();
}

#[test]
fn a_library_that_has_just_taken_anothers_place_has_a_whole_stack() {
    let (_turn, folder) = (turn(), tempfile::tempdir().unwrap());
    install(handler);
    for has_build_id in [true, false] {
        let builds = [8, 40].map(|pad| plugin::build(folder.path(), pad, has_build_id));
        let path = folder.path().join("plugin.so");
        for build in builds.iter().cycle().take(4) {
            fs::copy(build, &path).unwrap();
            Plugin::open(&path).run(12, raise);
            assert_eq!(LAST.take(), Some((End::Root, true)));
        }
    }
}

#[test]
fn a_handler_gets_the_start_of_each_function() {
    extern "C" fn handler(_: i32, _: &libc::siginfo_t, context: &Context) {
        let before = heap::CALLS.get();
        LAST.set(unspool_live::trace_interrupted(context, 256, |trace| {
            let mut starts = trace
                .frames()
                .iter()
                .map(|frame| unspool_live::function_start(frame.lookup_address()));
            let has_all = starts.clone().all(|start| start.is_some());
            let has_ours = starts.any(|start| start == Some(raiser as *const () as u64));
            (
                trace.end(),
                has_all && has_ours && heap::CALLS.get() == before,
            )
        }));
    }
    #[inline(never)]
    fn raiser() {
        raise();
        std::hint::black_box(0);
    }
    let _turn = turn();
    install(handler);
    for _ in 0..2 {
        raiser();
        assert_eq!(LAST.take(), Some((End::Root, true)));
    }
    assert_eq!(
        unspool_live::function_start((&raw const _turn).addr() as u64),
        None
    );
}

#[test]
fn a_handler_needs_1_kib_of_stack() {
    extern "C" fn idle(_: i32, _: &libc::siginfo_t, _: &Context) {}
    extern "C" fn tracing(_: i32, _: &libc::siginfo_t, context: &Context) {
        LAST.set(unspool_live::trace_interrupted(context, 256, |trace| {
            (trace.end(), true)
        }));
    }
    let _turn = turn();
    let [idle, tracing] = [idle, tracing].map(|handler| {
        let mut stack = vec![0xa5; 64 << 10];
        install(handler);
        with_alternate_stack(&mut stack, || raise());
        stack.iter().skip_while(|&&byte| byte == 0xa5).count()
    });
    assert_eq!(LAST.take(), Some((End::Root, true)));
    assert!(
        tracing - idle <= 1024,
        "{tracing} bytes, of which the kernel's frame has {idle}"
    );
}

#[test]
fn a_context_whose_sp_leads_nowhere_gives_one_frame() {
    let _turn = turn();
    let closed = memmap2::MmapMut::map_anon(1 << 16).unwrap();
    // SAFETY: the memory is this test's, and nothing reads it but the walk.
    unsafe {
        libc::mprotect(
            closed.as_ptr().cast_mut().cast(),
            closed.len(),
            libc::PROT_NONE,
        )
    };
    for sp in [
        0,
        8,
        closed.as_ptr().addr() + 4096,
        usize::MAX - 15,
        1 << 62,
    ] {
        // SAFETY: this is a whole `ucontext_t`.
        let end = unsafe {
            let mut context: libc::ucontext_t = std::mem::zeroed();
            libc::getcontext(&mut context);
            #[cfg(target_arch = "x86_64")]
            for register in [libc::REG_RSP, libc::REG_RBP] {
                context.uc_mcontext.gregs[register as usize] = sp as i64;
            }
            #[cfg(target_arch = "aarch64")]
            {
                (context.uc_mcontext.sp, context.uc_mcontext.regs[29]) = (sp as u64, sp as u64);
            }
            let context = &*(&raw const context).cast::<Context>();
            unspool_live::trace_interrupted(context, 64, |trace| {
                (trace.frames().len(), trace.end() == End::Root)
            })
        };
        assert_eq!(end, Some((1, false)), "{sp:#x}");
    }
}
