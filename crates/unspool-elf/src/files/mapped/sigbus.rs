//! Surviving the `SIGBUS` that a read raises where a mapped file has been truncated.
//!
//! The handler puts zeros in place of the whole mapping and marks it as lost, and the read runs again. It is
//! installed only once a file is mapped, and every signal that is not about one of our mappings
//! goes to the action that the host had, with the host's mask and flags.
//!
//! The kernel kills a process whose thread faults with the signal blocked. Such a thread therefore copies the
//! files that it opens, and unblocks the signal while it reads those that another thread has mapped.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{mem, ptr};

use libc::{SIGBUS, sigaction, siginfo_t};

/// By default the kernel allows a process no more mappings (`vm.max_map_count`).
const MAX_RANGES: usize = 1 << 16;

/// A handler cannot lock or allocate, and nor can the child of a fork, so this is a fixed table.
static RANGES: [Slot; MAX_RANGES] = [const { Slot::free() }; MAX_RANGES];
/// Slots are taken in turn, so that none is used twice while a handler looks at it.
static NEXT_SLOT: AtomicUsize = AtomicUsize::new(0);

type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// A host that installs its handler after ours may pass signals on to ours. If we then install ours again, it
/// must be another function with another predecessor, or a signal would go round in a circle.
static HANDLERS: [Handler; 4] = [handle::<0>, handle::<1>, handle::<2>, handle::<3>];
static PREVIOUS: [OnceLock<Action>; 4] = [const { OnceLock::new() }; 4];

struct Action(sigaction);

struct Slot {
    /// 0 if the slot is free.
    start: AtomicUsize,
    end: AtomicUsize,
    is_lost: AtomicBool,
}

impl Slot {
    const fn free() -> Self {
        Self {
            start: AtomicUsize::new(0),
            end: AtomicUsize::new(0),
            is_lost: AtomicBool::new(false),
        }
    }
}

/// While it lives, a fault in its mapping is survived. Drop it before the mapping.
pub(super) struct Guard(&'static Slot);

impl Guard {
    /// Guards a whole mapping. `None` if the table is full.
    pub fn new(mapping: &[u8]) -> Option<Self> {
        let range = mapping.as_ptr_range();
        let slots = (0..MAX_RANGES).map(|_| &RANGES[NEXT_SLOT.fetch_add(1, Relaxed) % MAX_RANGES]);
        let take = |slot: &&Slot| {
            (slot
                .start
                .compare_exchange(0, range.start.addr(), SeqCst, SeqCst))
            .is_ok()
        };
        let slot = { slots }.find(take)?;
        slot.is_lost.store(false, SeqCst);
        slot.end.store(range.end.addr(), SeqCst);
        Some(Self(slot))
    }

    /// Whether the mapping has been replaced by zeros.
    #[inline]
    pub fn is_lost(&self) -> bool {
        self.0.is_lost.load(SeqCst)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.end.store(0, SeqCst);
        self.0.start.store(0, SeqCst);
    }
}

thread_local! {
    /// Whether the host has `SIGBUS` blocked in this thread, as last seen. The kernel kills the process if such a
    /// thread faults.
    static IS_BLOCKED: Cell<Option<bool>> = const { Cell::new(None) };
    /// Whether this thread is inside [`with_sigbus_unblocked`], so that its mask is not the host's.
    static IS_LIFTED: Cell<bool> = const { Cell::new(false) };
}

/// Installs the handler unless it is in place. Returns whether a fault anywhere in this thread would reach it.
pub(crate) fn arm() -> bool {
    if !IS_LIFTED.get() {
        IS_BLOCKED.set(Some(change_mask(None)));
    }
    IS_BLOCKED.get() == Some(false) && {
        let current = exchange(None);
        generation(&current).is_some() || install(current)
    }
}

/// Calls `read`, which may touch files that another thread has mapped, with `SIGBUS` unblocked. A thread that
/// does not block the signal makes a system call only the first time.
#[inline]
pub fn with_sigbus_unblocked<T>(read: impl FnOnce() -> T) -> T {
    let _lifted = (IS_BLOCKED.get() != Some(false)).then(Lifted::new);
    read()
}

/// Blocks `SIGBUS` again when it is dropped.
struct Lifted;

impl Lifted {
    #[cold]
    fn new() -> Option<Self> {
        if IS_LIFTED.get() {
            return None;
        }
        let was_blocked = change_mask(Some(libc::SIG_UNBLOCK));
        IS_BLOCKED.set(Some(was_blocked));
        IS_LIFTED.set(was_blocked);
        was_blocked.then(|| Self)
    }
}

impl Drop for Lifted {
    fn drop(&mut self) {
        change_mask(Some(libc::SIG_BLOCK));
        IS_LIFTED.set(false);
    }
}

/// Blocks or unblocks `SIGBUS` in this thread, or with `None` does neither. Returns whether it was blocked before.
fn change_mask(how: Option<c_int>) -> bool {
    // SAFETY: zeros are an empty set, and the calls touch only these two sets.
    unsafe {
        let (mut set, mut old) = (mem::zeroed(), mem::zeroed());
        if how.is_some() {
            libc::sigaddset(&mut set, SIGBUS);
        }
        libc::pthread_sigmask(how.unwrap_or(libc::SIG_BLOCK), &set, &mut old);
        libc::sigismember(&old, SIGBUS) == 1
    }
}

fn install(host: sigaction) -> bool {
    let is_host =
        |it: &Action| (it.0.sa_sigaction, it.0.sa_flags) == (host.sa_sigaction, host.sa_flags);
    // Threads that come here together all choose the same one.
    let Some(index) = (PREVIOUS.iter()).position(|it| is_host(it.get_or_init(|| Action(host))))
    else {
        return false;
    };
    let mut ours = host;
    ours.sa_sigaction = HANDLERS[index] as usize;
    ours.sa_flags = ours.sa_flags & !libc::SA_RESETHAND | libc::SA_SIGINFO;
    if matches!(host.sa_sigaction, libc::SIG_DFL | libc::SIG_IGN) {
        ours.sa_flags |= libc::SA_ONSTACK | libc::SA_RESTART;
    }
    exchange(Some(&ours));
    true
}

/// Which of our handlers an action has.
fn generation(action: &sigaction) -> Option<usize> {
    HANDLERS
        .iter()
        .position(|&it| it as usize == action.sa_sigaction)
}

/// Gives the action for `SIGBUS`, and sets a new one if there is one.
fn exchange(new: Option<&sigaction>) -> sigaction {
    // SAFETY: zeros are a valid action. A new one is the default, the host's own, or has one of `HANDLERS`.
    unsafe {
        let mut old = mem::zeroed();
        sigaction(SIGBUS, new.map_or(ptr::null(), ptr::from_ref), &mut old);
        old
    }
}

extern "C" fn handle<const N: usize>(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel, or a handler that passes the signal on, gives a valid `siginfo_t` or none.
    let fault = unsafe { info.as_ref() }.filter(|info| {
        matches!(
            info.si_code,
            libc::BUS_ADRALN | libc::BUS_ADRERR | libc::BUS_OBJERR | libc::BUS_MCEERR_AR
        )
    });
    // SAFETY: those codes have an address.
    if fault.is_some_and(|fault| replace(unsafe { fault.si_addr() }.addr())) {
        return;
    }
    let Some(Action(host)) = PREVIOUS[N].get() else {
        return;
    };
    let is_fatal =
        host.sa_sigaction == libc::SIG_DFL || host.sa_sigaction == libc::SIG_IGN && fault.is_some();
    if is_fatal || host.sa_flags & libc::SA_RESETHAND != 0 {
        let mut default = *host;
        default.sa_sigaction = libc::SIG_DFL;
        exchange(Some(&default));
    }
    // SAFETY: `raise` is safe in a handler, and the host's handler has the type that its flags say.
    unsafe {
        match host.sa_sigaction {
            // A fault happens again on return, so the core dump has its address.
            libc::SIG_DFL if fault.is_none() => drop(libc::raise(signal)),
            libc::SIG_DFL | libc::SIG_IGN => {}
            handler if host.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, Handler>(handler)(signal, info, context);
            }
            handler => mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
        }
    }
}

/// Puts zeros in place of our mapping that holds an address. Says whether there is one.
fn replace(address: usize) -> bool {
    RANGES.iter().take(NEXT_SLOT.load(SeqCst)).any(|slot| {
        let (start, end) = (slot.start.load(SeqCst), slot.end.load(SeqCst));
        if start == 0 || !(start..end).contains(&address) || slot.start.load(SeqCst) != start {
            return false;
        }
        slot.is_lost.store(true, SeqCst);
        // Only a canary is written to, and a large writable mapping would count against the process's limits.
        let write = if end - start <= size_of::<u64>() {
            libc::PROT_WRITE
        } else {
            0
        };
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let place = ptr::without_provenance_mut(start);
        // SAFETY: the range is a mapping of ours, which the faulting thread is borrowing. Its readers check bounds
        // and ask `is_lost` afterwards. `mmap` is a bare system call, and leaves `errno` alone if it succeeds.
        unsafe { libc::mmap(place, end - start, libc::PROT_READ | write, flags, -1, 0) == place }
    })
}

/// Gives the signal back when `dlclose` unloads this code.
#[used]
#[unsafe(link_section = ".fini_array")]
static ON_UNLOAD: extern "C" fn() = {
    extern "C" fn restore() {
        if PREVIOUS[0].get().is_some()
            && let Some(Action(host)) =
                generation(&exchange(None)).and_then(|it| PREVIOUS[it].get())
        {
            exchange(Some(host));
        }
    }
    restore
};
