//! The task that traces a thread, out of sight of the program that calls us.
//!
//! The kernel tells a tracer's whole process of each stop: it sends `SIGCHLD`, and any `waitpid(-1)`
//! reports the tracee, even without `WUNTRACED`. A supervisor would take its worker for dead. So the
//! tracer is a process of its own that shares our memory, and that has no exit signal.
//!
//! Yama lets only an ancestor trace, which that process is not. There the tracer is a thread of ours.

use std::ffi::{c_int, c_void};
use std::io::{Error, ErrorKind, Result};
use std::mem::MaybeUninit;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{ptr, thread};

const STACK_SIZE: usize = 256 << 10;

/// Runs `trace` in a task that ends with it, and meanwhile calls `look` after each `period`.
///
/// `trace` must not allocate or lock: an allocator's caches for each CPU rest on `rseq`, which the new
/// process has not registered.
pub(super) fn run<T: Send>(
    mut trace: impl FnMut() -> Result<T> + Send,
    period: Duration,
    mut look: impl FnMut(),
) -> Result<T> {
    thread::scope(|scope| {
        let (sender, receiver) = mpsc::channel::<()>();
        let tracer = thread::Builder::new().spawn_scoped(scope, move || {
            let _hangs_up_at_the_end = sender;
            block_signals();
            let mut result = None;
            in_process(&mut || result = Some(trace()));
            match result {
                Some(Err(error)) if error.kind() == ErrorKind::PermissionDenied => trace(),
                Some(result) => result,
                None => trace(),
            }
        })?;
        while receiver.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
            look();
        }
        (tracer.join()).unwrap_or_else(|_| Err(Error::other("the tracer has failed")))
    })
}

/// The program's handlers must not run in the new process. And Ctrl-Z must not stop it while its tracee is stopped.
fn block_signals() {
    let mut all = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initialises the set.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), ptr::null_mut());
    }
}

/// Does nothing if no process can be made.
fn in_process(body: &mut dyn FnMut()) {
    struct Start<'a> {
        body: &'a mut dyn FnMut(),
        parent: u32,
    }
    extern "C" fn begin(start: *mut c_void) -> c_int {
        // SAFETY: it is the `Start` below, whose thread is suspended. The calls take no pointer.
        unsafe {
            let start = &mut *start.cast::<Start<'_>>();
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            // A sleep is otherwise 50 µs longer than was asked for, and the tracee is stopped meanwhile.
            libc::prctl(libc::PR_SET_TIMERSLACK, 1 as libc::c_ulong);
            if libc::getppid() as u32 == start.parent {
                (start.body)();
            }
        }
        0
    }

    let mut stack = Vec::<u128>::with_capacity(STACK_SIZE / size_of::<u128>());
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    let parent = std::process::id();
    let mut start = Start { body, parent };
    // With no signal among the flags, only a wait with `__WALL` or `__WCLONE` sees the process.
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::CLONE_FS;
    // SAFETY: `CLONE_VFORK` suspends this thread until the process ends, so that has its stack, `start` and
    // this thread's local storage to itself.
    unsafe {
        let pid = libc::clone(begin, top.cast(), flags, (&raw mut start).cast());
        if pid > 0 {
            libc::waitpid(pid, ptr::null_mut(), libc::__WALL);
        }
    }
}
