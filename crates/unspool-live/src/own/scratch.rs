//! The memory that a walk borrows: room for its frames, a stack of its own, and a stepper.
//!
//! A walk never waits for another's, and may never give its own back: a `siglongjmp`, a cancellation, a panic or
//! another thread's `fork` can end it at any instruction. So a borrower leaves a token in its stack frame, and the slot
//! says where. Once that token is overwritten or unmapped, the frame is dead and the slot can be taken over. No function
//! here has a destructor, so glibc can unwind through any instruction to cancel a thread.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU16, AtomicU64, AtomicUsize, compiler_fence};

use unspool::Frame;
use unspool::internal::Stepper;

use super::cache::K;
use super::generated::CodeBuffer;
use super::machine::{call_on_stack, with_keys_open};
use super::{bounds, system};

const MAX_SLOTS: usize = 1024;
/// The frames that a slot has room for, and those of the larger room that it maps when it needs to.
const FRAMES: usize = 4096;
const MAX_FRAMES: usize = 1 << 20;
/// A walk needs up to 48 KiB. The rest is for the handler of a breakpoint.
const STACK: usize = 192 << 10;

/// The bits of [`Slot::holder`] that hold the address of a token, in fours.
const ADDRESS_BITS: u32 = 46;

/// The first slot's memory is in `.bss`, so that a process that has run out of memory still gets its backtrace.
static FIRST: Space = Space(UnsafeCell::new(MaybeUninit::zeroed()));
static POOL: Pool = Pool {
    added: AtomicUsize::new(0),
    tickets: AtomicU64::new(0),
    last_used: [const { AtomicU16::new(0) }; 1024],
    slots: [const {
        Slot {
            holder: AtomicU64::new(0),
            mapped: AtomicPtr::new(null_mut()),
        }
    }; MAX_SLOTS],
};

#[repr(C)]
struct Pool {
    /// How many slots are in use beyond the first.
    added: AtomicUsize,
    tickets: AtomicU64,
    /// By a hash of the thread. Threads that keep to their own slots do not contend for a cache line.
    last_used: [AtomicU16; 1024],
    slots: [Slot; MAX_SLOTS],
}

#[repr(align(128))]
struct Slot {
    /// Zero if it is free. Else the address of a token, under the ticket of whoever last suspected that to be dead.
    holder: AtomicU64,
    mapped: AtomicPtr<Scratch>,
}

struct Space(UnsafeCell<MaybeUninit<Scratch>>);

// SAFETY: only the holder of its slot uses it.
unsafe impl Sync for Space {}

/// Zeros are a valid one. The parts that every walk touches lie together.
#[repr(C, align(16))]
struct Scratch {
    stack: [MaybeUninit<u8>; STACK],
    /// Whether the stepper is consistent. A walk that was abandoned may have left it half changed.
    is_whole: bool,
    stepper: MaybeUninit<Stepper>,
    deep: AtomicPtr<[MaybeUninit<Frame>; MAX_FRAMES]>,
    frames: [MaybeUninit<Frame>; FRAMES],
    code: MaybeUninit<CodeBuffer>,
    storage: [MaybeUninit<u8>; Stepper::STORAGE],
}

/// The use of a slot's memory.
#[derive(Clone, Copy)]
pub(super) struct Lease(NonNull<Scratch>);

/// What a walk needs to compute a rule that is not cached.
pub(super) struct Workspace<'a> {
    pub stepper: &'a mut Stepper,
    pub code: &'a mut CodeBuffer,
}

/// Runs `body` with a slot. `None` if all are taken, or there is no memory for another.
#[inline(always)]
pub(super) fn borrow<R>(body: impl FnOnce(Lease) -> R) -> Option<R> {
    let mut token = 0u32;
    let (slot, lease) = take(&raw mut token)?;
    let result = body(lease);
    slot.holder.store(0, Release);
    // The token's place must not be reused before this.
    compiler_fence(SeqCst);
    // SAFETY: it is a local variable.
    unsafe { (&raw mut token).write_volatile(0) };
    Some(result)
}

#[inline(never)]
fn take(token: *mut u32) -> Option<(&'static Slot, Lease)> {
    // SAFETY: this has no precondition.
    let thread = unsafe { libc::pthread_self() } as u64;
    let last_used = &POOL.last_used[(thread.wrapping_mul(K) >> 54) as usize];
    let mut index = usize::from(last_used.load(Relaxed)) % MAX_SLOTS;
    if !claim(index, 0, token) {
        index = take_another(token)?;
        last_used.store(index as u16, Relaxed);
    }
    let slot = &POOL.slots[index];
    let memory = memory_of(index).or_else(|| map(&slot.mapped));
    if memory.is_none() {
        slot.holder.store(0, Release);
        last_used.store(0, Relaxed);
    }
    Some((slot, Lease(memory?)))
}

#[inline(always)]
fn memory_of(index: usize) -> Option<NonNull<Scratch>> {
    NonNull::new(match index {
        0 => FIRST.0.get().cast(),
        _ => POOL.slots[index].mapped.load(Relaxed),
    })
}

fn token_of(index: usize) -> u32 {
    0x9d5e_a000 | index as u32
}

/// Takes a slot whose holder is `expected`. The token is in place before the slot points to it.
#[inline(always)]
fn claim(index: usize, expected: u64, token: *mut u32) -> bool {
    // SAFETY: it is a variable of the caller of `take`.
    unsafe { token.write_volatile(token_of(index)) };
    let holder = token.expose_provenance() as u64 >> 2;
    holder >> ADDRESS_BITS == 0
        && POOL.slots[index]
            .holder
            .compare_exchange(expected, holder, AcqRel, Relaxed)
            .is_ok()
}

/// A free slot, or an abandoned one, or else a new one.
#[cold]
#[inline(never)]
fn take_another(token: *mut u32) -> Option<usize> {
    loop {
        let added = POOL.added.load(Relaxed);
        for index in 0..=added {
            if POOL.slots[index].holder.load(Relaxed) == 0 && claim(index, 0, token) {
                return Some(index);
            }
        }
        for index in 0..=added {
            if take_over(index, token) {
                return Some(index);
            }
        }
        if added + 1 == MAX_SLOTS {
            return None;
        }
        _ = POOL
            .added
            .compare_exchange(added, added + 1, Relaxed, Relaxed);
    }
}

/// Takes a slot whose holder is dead.
///
/// This is the ABA problem: a live holder may release the slot, lose its token, and take the slot again at the same address,
/// all while the token is being read. So the slot is first marked with a ticket, which a release would clear.
#[inline(always)]
fn take_over(index: usize, token: *mut u32) -> bool {
    let holder = &POOL.slots[index].holder;
    let found = holder.load(Acquire);
    let place = found & ((1 << ADDRESS_BITS) - 1);
    let ticket = POOL.tickets.fetch_add(1, Relaxed) % (u64::MAX >> ADDRESS_BITS) + 1;
    let marked = place | ticket << ADDRESS_BITS;
    found != 0
        && holder
            .compare_exchange(found, marked, AcqRel, Relaxed)
            .is_ok()
        && (place << 2 == token.addr() as u64 || system::differs(place << 2, token_of(index)))
        && claim(index, marked, token)
}

/// Maps new memory and notes it in `place`. No handler may jump out in between, or it would leak.
#[cold]
#[inline(never)]
fn map<T>(place: &AtomicPtr<T>) -> Option<NonNull<T>> {
    let mask = system::block_signals(!SYNCHRONOUS);
    let memory = system::map().inspect(|memory| place.store(memory.as_ptr(), Relaxed));
    system::restore_signals(mask);
    memory
}

/// # Safety
///
/// Nothing uses the memory any more.
unsafe fn unmap<T>(place: &AtomicPtr<T>) {
    if let Some(memory) = NonNull::new(place.swap(null_mut(), Relaxed)) {
        // SAFETY: the caller's promise.
        unsafe { system::unmap(memory) }
    }
}

/// The signals that an instruction raises. If one of them is blocked then, the kernel ends the process.
const SYNCHRONOUS: u64 = 1 << (libc::SIGILL - 1)
    | 1 << (libc::SIGTRAP - 1)
    | 1 << (libc::SIGBUS - 1)
    | 1 << (libc::SIGFPE - 1)
    | 1 << (libc::SIGSEGV - 1)
    | 1 << (libc::SIGSYS - 1);

impl Lease {
    #[inline(always)]
    fn deep(&self) -> &AtomicPtr<[MaybeUninit<Frame>; MAX_FRAMES]> {
        // SAFETY: the memory is this lease's.
        unsafe { &(*self.0.as_ptr()).deep }
    }

    /// Room for frames. It lasts as long as the lease.
    #[inline(always)]
    pub fn frames(self) -> NonNull<[MaybeUninit<Frame>]> {
        match NonNull::new(self.deep().load(Relaxed)) {
            Some(deep) => deep,
            // SAFETY: the memory is this lease's.
            None => unsafe { NonNull::new_unchecked(&raw mut (*self.0.as_ptr()).frames) },
        }
    }

    /// Makes [`frames`](Self::frames) larger, if it can.
    #[inline(always)]
    pub fn deepen(self) -> bool {
        self.deep().load(Relaxed).is_null() && map(self.deep()).is_some()
    }

    /// Runs `body` on the slot's own stack, so that the caller needs little. A panic in it ends the process.
    ///
    /// Signals wait meanwhile. The kernel tells by sp whether the alternate stack is in use, so it would put a second
    /// handler's frame on top of the one that called us; and a garbage collector's handler would scan from the wrong sp.
    /// From the thread's own stack the synchronous ones stay open, so that a breakpoint or a single step is survived.
    #[inline(always)]
    pub fn with_workspace(self, body: &mut dyn FnMut(Workspace<'_>)) {
        type Call<'a> = (Lease, &'a mut dyn FnMut(Workspace<'_>));
        extern "C" fn enter(call: *mut c_void) {
            // SAFETY: the pointer is to `call` below. The memory is the lease's, and each part is borrowed once: the
            // storage by the one stepper that is in use, as an older one is never touched again.
            unsafe {
                let (lease, body) = &mut *call.cast::<Call<'_>>();
                let scratch = lease.0.as_ptr();
                if !(&raw mut (*scratch).is_whole).replace(false) {
                    (*scratch)
                        .stepper
                        .write(Stepper::new(&mut (*scratch).storage));
                }
                compiler_fence(SeqCst);
                let (stepper, code) = (
                    (*scratch).stepper.assume_init_mut(),
                    (*scratch).code.assume_init_mut(),
                );
                with_keys_open(|| body(Workspace { stepper, code }));
                std::sync::atomic::fence(Release);
                (*scratch).is_whole = true;
            }
        }
        let mut call: Call<'_> = (self, body);
        let open = bounds::top_of(bounds::sp()).map_or(0, |_| SYNCHRONOUS);
        let mask = system::block_signals(!open);
        // SAFETY: the stack is the first field of the lease's memory, and aligned.
        unsafe {
            let top = self.0.as_ptr().byte_add(STACK);
            call_on_stack((&raw mut call).cast(), enter, top.cast());
        }
        system::restore_signals(mask);
    }
}

/// Unmaps what is not in use when the library is unloaded. A later call would map it again.
#[used]
#[unsafe(link_section = ".fini_array")]
static UNLOAD: extern "C" fn() = {
    extern "C" fn unload() {
        let mut token = 0u32;
        for index in (0..=POOL.added.load(Relaxed)).filter(|&it| claim(it, 0, &raw mut token)) {
            // SAFETY: the slot is ours.
            unsafe {
                memory_of(index).inspect(|&memory| unmap(Lease(memory).deep()));
                unmap(&POOL.slots[index].mapped);
            }
            POOL.slots[index].holder.store(0, Release);
        }
    }
    unload
};
