//! The dynamic loader's list of objects, and the one lock under which we load and allocate.
//!
//! That lock is taken inside the loader's own. A `free` hook can run within `dlclose`, with the
//! loader's lock held, so the other order would deadlock.

use std::ffi::{c_int, c_void};
use std::ops::ControlFlow;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, PoisonError};

use super::aside::without_signals;
use super::thread;

/// How many objects the loader has ever added and removed.
pub(super) type Counts = (u64, u64);

/// The thread that is inside [`exclusively`], or zero.
static HOLDER: AtomicUsize = AtomicUsize::new(0);
/// How many calls are inside `dl_iterate_phdr`, or [`FORKING`].
static VISITORS: AtomicUsize = AtomicUsize::new(0);
const FORKING: usize = usize::MAX;
/// The thread that has set [`FORKING`]. Other handlers of the fork may call `malloc` on it.
static FORKER: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

/// Visits each loaded object. In glibc none comes or goes meanwhile, and in musl none ever goes.
pub(super) fn each_object(mut visit: impl FnMut(&libc::dl_phdr_info) -> ControlFlow<()>) {
    type Visit<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info) -> ControlFlow<()>;
    unsafe extern "C" fn call(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader gives a whole struct, and the pointer from below.
        unsafe { (*visit.cast::<Visit<'_>>())(&*info) }
            .is_break()
            .into()
    }
    let mut visit: Visit<'_> = &mut visit;
    let is_counted = FORKER.load(Relaxed) != thread::descriptor();
    while is_counted
        && VISITORS
            .fetch_update(Acquire, Relaxed, |count| count.checked_add(1))
            .is_err()
    {
        std::thread::yield_now();
    }
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) };
    VISITORS.fetch_sub(is_counted.into(), Release);
}

pub(super) fn counts() -> Counts {
    let mut counts = (0, 0);
    each_object(|info| {
        counts = (info.dlpi_adds, info.dlpi_subs);
        ControlFlow::Break(())
    });
    counts
}

/// Whether this thread is inside `exclusively`: if so, an allocation that it makes is ours.
#[inline]
pub fn is_loading() -> bool {
    let holder = HOLDER.load(Relaxed);
    holder != 0 && holder == thread::descriptor()
}

/// Runs `body` while no other thread does, and no object is unloaded. It must not be nested.
pub(super) fn exclusively(body: impl FnOnce()) {
    // musl holds no lock while it calls back.
    static LOCK: Mutex<()> = Mutex::new(());
    const CANCEL_DISABLE: c_int = 1;
    let (mut body, mut cancel_state) = (Some(body), 0);
    without_signals(|| {
        // Opening a file is a cancellation point.
        // SAFETY: the state is a valid one, as is the old one below.
        unsafe { pthread_setcancelstate(CANCEL_DISABLE, &mut cancel_state) };
        each_object(|_| {
            let _lock = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
            HOLDER.store(thread::descriptor(), Relaxed);
            guard_forks();
            body.take().into_iter().for_each(|body| body());
            HOLDER.store(0, Relaxed);
            ControlFlow::Break(())
        });
        // SAFETY: as above.
        unsafe { pthread_setcancelstate(cancel_state, &mut cancel_state) };
    });
}

/// Makes `fork` wait until we hold no lock. glibc does not reset the one of `dl_iterate_phdr` in
/// the child, which could then never load a library or take a backtrace.
fn guard_forks() {
    static IS_GUARDED: AtomicBool = AtomicBool::new(false);
    extern "C" fn before() {
        while VISITORS
            .compare_exchange(0, FORKING, Acquire, Relaxed)
            .is_err()
        {
            std::thread::yield_now();
        }
        FORKER.store(thread::descriptor(), Relaxed);
    }
    extern "C" fn after() {
        FORKER.store(0, Relaxed);
        VISITORS.store(0, Release);
    }
    if !IS_GUARDED.swap(true, Relaxed) {
        // SAFETY: the handlers only use atomics.
        unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
    }
}
