//! What is known of the calling thread's stack, with no set-up and no thread-local storage.
//!
//! `pthread_getattr_np` allocates and locks, and so may a library's first use of thread-local
//! storage. Neither is needed. glibc and musl put a thread's descriptor, which `pthread_self` points
//! to, at the top of its stack, and the kernel puts the bytes of `AT_RANDOM` at the top of the first
//! thread's. From there the pages are tested downwards, as far as the thread comes to use them.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::memory::{PAGE, is_readable};

/// The stack that a walk may need. A thread that has less left walks on another.
const ROOM: usize = 64 << 10;
/// An sp that is farther below the top is taken to be on another stack.
const MAX_STACK: usize = 256 << 20;
/// The pages that one backtrace tests, which bounds its time.
const MAX_PROBES: usize = 256;

/// By thread id. A thread whose entry another has taken tests its pages again.
static THREADS: [AtomicU64; 8192] = [const { AtomicU64::new(0) }; 8192];
static FIRST_THREADS_TOP: AtomicUsize = AtomicUsize::new(0);

// An entry: a tag in the high half, then the slot that the thread last used, two flags, and how
// many pages below the top are readable.
const SLOT_SHIFT: u32 = 24;
const IS_FIRST: u64 = 1 << 23;
const HAS_FLOOR: u64 = 1 << 22;
const PAGES: u64 = HAS_FLOOR - 1;

/// A number that no other running thread has. It is never zero.
#[inline]
pub(super) fn descriptor() -> usize {
    // SAFETY: this has no precondition.
    unsafe { libc::pthread_self() as usize }
}

/// The kernel's id of this thread, without a system call: a thread's CPU clock is `!id << 3 | 6`.
#[inline]
pub(super) fn id() -> libc::pid_t {
    let mut clock = 0;
    // SAFETY: the thread is running.
    unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
    !(clock >> 3)
}

pub(super) struct Thread {
    pub descriptor: usize,
    place: &'static AtomicU64,
    entry: u64,
}

impl Thread {
    #[inline]
    pub fn current() -> Self {
        let (descriptor, id) = (descriptor(), id());
        // Descriptors are reused at once, and ids only after tens of thousands of threads.
        let tag = u64::from(id as u32 ^ (descriptor >> 12) as u32 | 1 << 31) << 32;
        let place = &THREADS[id as usize % THREADS.len()];
        let entry = match place.load(Relaxed) {
            entry if entry >> 32 == tag >> 32 => entry,
            _ => tag | first_flag(id),
        };
        Self {
            descriptor,
            place,
            entry,
        }
    }

    /// The part of the thread's stack that is known to be readable, after testing down to below `sp`.
    #[inline]
    pub fn stack(&mut self, sp: usize) -> Range<usize> {
        let stack = self.known();
        if sp.saturating_sub(ROOM) >= stack.start || self.entry & HAS_FLOOR != 0 {
            return stack;
        }
        self.probe(sp);
        self.known()
    }

    #[inline]
    fn known(&self) -> Range<usize> {
        let top = match self.entry & IS_FIRST {
            0 => self.descriptor,
            _ => FIRST_THREADS_TOP.load(Relaxed),
        };
        (top & !(PAGE - 1)) - (self.entry & PAGES) as usize * PAGE..top
    }

    #[cold]
    fn probe(&mut self, sp: usize) {
        if self.known().end - sp > MAX_STACK {
            return;
        }
        for _ in 0..MAX_PROBES {
            let low = self.known().start;
            if low <= sp.saturating_sub(ROOM) {
                break;
            }
            if !is_readable(low - PAGE) {
                self.entry |= HAS_FLOOR;
                break;
            }
            self.entry += 1;
        }
        self.place.store(self.entry, Relaxed);
    }

    /// The slot of the pool that this thread last had. Threads that keep to their own do not
    /// contend for a cache line.
    #[inline]
    pub fn slot(&self) -> u8 {
        (self.entry >> SLOT_SHIFT) as u8
    }

    pub fn set_slot(&mut self, slot: u8) {
        self.entry = self.entry & !(0xff << SLOT_SHIFT) | u64::from(slot) << SLOT_SHIFT;
        self.place.store(self.entry, Relaxed);
    }
}

/// Whether `sp` is on this stack, with room below it for a walk.
#[inline]
pub(super) fn has_room(stack: &Range<usize>, sp: usize) -> bool {
    (stack.start + ROOM..stack.end).contains(&sp)
}

#[cold]
fn first_flag(id: libc::pid_t) -> u64 {
    // SAFETY: neither call has a precondition.
    let (pid, top) = unsafe { (libc::getpid(), libc::getauxval(libc::AT_RANDOM)) };
    FIRST_THREADS_TOP.store(top as usize, Relaxed);
    if id == pid && top != 0 { IS_FIRST } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_known_part_grows_to_the_guard_page_and_no_further() {
        const SIZE: usize = 2 << 20;
        let test = || {
            let sp = std::ptr::from_ref(&id()).addr();
            // SAFETY: this has no precondition.
            assert_eq!(id(), unsafe { libc::gettid() });
            let near = Thread::current().stack(sp);
            assert!(
                has_room(&near, sp) && near.len() < 4 * ROOM,
                "{near:x?} {sp:x}"
            );
            let mut whole = near;
            for _ in 0..4 {
                whole = Thread::current().stack(sp - 2 * SIZE);
            }
            assert!(whole.len().abs_diff(SIZE) < 256 << 10 && !is_readable(whole.start - 1));
        };
        std::thread::Builder::new()
            .stack_size(SIZE)
            .spawn(test)
            .unwrap()
            .join()
            .unwrap();
    }
}
