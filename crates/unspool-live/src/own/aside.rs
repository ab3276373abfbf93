//! Running on a stack of our own, so that a caller needs little: an alternate stack may have 8 KiB.

use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut;

use super::machine::call_on_stack;
use super::memory::keeping_errno;

/// Enough to load a binary, with a `malloc` hook on top. Only the pages that are used cost memory.
const SIZE: usize = 1 << 20;
/// A whole page on any machine.
const GUARD: usize = 64 << 10;

/// A stack that is never freed.
pub(super) struct SpareStack {
    top: *mut c_void,
}

impl SpareStack {
    /// `None` if there is no memory. This does not call `malloc`.
    pub fn new() -> Option<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_STACK;
        // SAFETY: this maps new memory, and opens all of it but the guard.
        keeping_errno(|_| unsafe {
            // A heap profiler may hook `mmap` too, and would come back here.
            let (size, none) = (GUARD + SIZE, libc::PROT_NONE);
            let start = libc::syscall(libc::SYS_mmap, 0usize, size, none, flags, -1, 0usize);
            let start = with_exposed_provenance_mut::<c_void>(start as usize);
            if start == libc::MAP_FAILED {
                return None;
            }
            if libc::mprotect(start.add(GUARD), SIZE, libc::PROT_READ | libc::PROT_WRITE) != 0 {
                libc::munmap(start, GUARD + SIZE);
                return None;
            }
            Some(Self {
                top: start.add(GUARD + SIZE),
            })
        })
    }

    /// Runs `body` on this stack. A panic in it ends the process.
    ///
    /// Signals wait meanwhile. The kernel tells by sp whether the alternate stack is in use, so it
    /// would put a second handler's frame on top of the one that called us.
    pub fn run(&mut self, mut body: &mut dyn FnMut()) {
        extern "C" fn enter(body: *mut c_void) {
            // SAFETY: the pointer is to `body` above, which outlives the call.
            unsafe { (*body.cast::<&mut dyn FnMut()>())() }
        }
        // SAFETY: the stack is ours, and `&mut self` keeps others off it.
        without_signals(|| unsafe { call_on_stack((&raw mut body).cast(), enter, self.top) });
    }
}

/// Runs `body` with every signal blocked, and keeps `errno`. `pthread_sigmask` would leave out
/// glibc's own two, whose handlers ask for the alternate stack.
pub(super) fn without_signals<R>(body: impl FnOnce() -> R) -> R {
    let swap = |mask: u64| {
        let mut old = 0u64;
        // SAFETY: both sets have the kernel's size.
        unsafe {
            libc::syscall(
                libc::SYS_rt_sigprocmask,
                libc::SIG_SETMASK,
                &mask,
                &mut old,
                8usize,
            )
        };
        old
    };
    keeping_errno(|_| {
        let (old, result) = (swap(u64::MAX), body());
        swap(old);
        result
    })
}
