//! The unwinders that all threads share, and the layout that they walk in.
//!
//! A slot is taken by storing the current layout's address in it, with one atomic instruction.
//! That address is also a hazard pointer: a layout that has been replaced is freed once no slot
//! holds it. So a signal handler neither locks nor frees.

use std::cell::UnsafeCell;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use unspool::{Options, Unwinder};

use super::aside::SpareStack;
use super::layout::Layout;
use super::loader;
use super::thread::Thread;

const MAX_SLOTS: usize = 256;
/// When every slot is taken and there is one for each processor, some holder has been preempted.
/// A thread waits for it so many times before it adds a slot: the holder may have died in a fork.
const PATIENCE: usize = 2000;
const PAUSE: Duration = Duration::from_micros(100);
/// A handler only yields the processor, so many times.
const HANDLERS_PATIENCE: usize = 64;

/// For calls outside a signal handler. It grows with the calls that run at one time.
static THREADS: Pool = Pool::new();
/// For signal handlers, which can add no slot.
static HANDLERS: Pool = Pool::new();

/// Before the first layout is read. It is not null, which marks a free slot.
const NO_LAYOUT: *mut Layout = without_provenance_mut(1);
static CURRENT: AtomicPtr<Layout> = AtomicPtr::new(NO_LAYOUT);
/// The layouts that a slot may still hold. The last is the current one.
static LAYOUTS: Mutex<Vec<Arc<Layout>>> = Mutex::new(Vec::new());

struct Pool {
    slots: [Slot; MAX_SLOTS],
    /// How many of them are in use.
    open: AtomicUsize,
}

/// Each has its cache lines to itself.
#[repr(align(128))]
struct Slot {
    layout: AtomicPtr<Layout>,
    /// The thread that holds it, or zero.
    holder: AtomicUsize,
    stack: UnsafeCell<Option<SpareStack>>,
    worker: UnsafeCell<Option<Box<Worker>>>,
}

// SAFETY: the cells are used only through the one `Lease` of the slot.
unsafe impl Sync for Slot {}

pub(super) struct Worker {
    pub unwinder: Unwinder,
    pub max_depth: usize,
}

impl Worker {
    pub const DEPTH: usize = 4096;

    pub fn new(max_depth: usize) -> Box<Self> {
        let unwinder = Unwinder::with_options(Options::new().max_depth(max_depth));
        Box::new(Self {
            unwinder,
            max_depth,
        })
    }
}

impl Pool {
    const fn new() -> Self {
        let slots = [const {
            Slot {
                layout: AtomicPtr::new(null_mut()),
                holder: AtomicUsize::new(0),
                stack: UnsafeCell::new(None),
                worker: UnsafeCell::new(None),
            }
        }; MAX_SLOTS];
        Self {
            slots,
            open: AtomicUsize::new(0),
        }
    }

    fn open_slots(&self) -> &[Slot] {
        &self.slots[..self.open.load(Acquire)]
    }
}

impl Slot {
    #[inline]
    fn take(&'static self, holder: usize) -> Option<Lease> {
        let layout = CURRENT.load(Relaxed);
        self.layout
            .compare_exchange(null_mut(), layout, SeqCst, Relaxed)
            .ok()?;
        self.holder.store(holder, Relaxed);
        let mut hold = Hold { slot: self, layout };
        hold.update();
        // SAFETY: the exchange has made this the slot's only user, until `hold` is dropped.
        let (stack, worker) = unsafe { (&mut *self.stack.get(), &mut *self.worker.get()) };
        Some(Lease {
            stack,
            worker,
            hold,
        })
    }
}

/// The use of one slot. Its parts must not outlive its `hold`.
pub(super) struct Lease {
    pub stack: &'static mut Option<SpareStack>,
    pub worker: &'static mut Option<Box<Worker>>,
    pub hold: Hold,
}

impl Lease {
    /// A slot for a thread that may wait. `None` only if it has all of them itself.
    #[inline]
    pub fn for_thread(thread: &mut Thread) -> Option<Self> {
        THREADS.slots[usize::from(thread.slot())]
            .take(thread.descriptor)
            .or_else(|| Self::another(thread))
    }

    #[cold]
    fn another(thread: &mut Thread) -> Option<Self> {
        let mut waits = 0;
        loop {
            let slots = THREADS.open_slots();
            for (index, slot) in slots.iter().enumerate() {
                if let Some(lease) = slot.take(thread.descriptor) {
                    thread.set_slot(index as u8);
                    return Some(lease);
                }
            }
            // A thread that holds a slot must not wait for one: all of them might.
            let is_nested = slots
                .iter()
                .any(|slot| slot.holder.load(Relaxed) == thread.descriptor);
            if !is_nested && waits < PATIENCE && slots.len() > processors() {
                waits += 1;
                super::memory::keeping_errno(|_| std::thread::sleep(PAUSE));
            } else if slots.len() == MAX_SLOTS {
                return None;
            } else {
                waits = 0;
                let _ =
                    THREADS
                        .open
                        .compare_exchange(slots.len(), slots.len() + 1, Release, Relaxed);
            }
        }
    }

    /// A slot that is ready for a walk, if there is one.
    pub fn for_handler(thread: &Thread) -> Option<Self> {
        let slots = Some(HANDLERS.open_slots()).filter(|slots| !slots.is_empty())?;
        for _ in 0..HANDLERS_PATIENCE {
            if let Some(lease) = slots.iter().find_map(|slot| slot.take(thread.descriptor)) {
                return Some(lease);
            }
            std::thread::yield_now();
        }
        None
    }
}

/// Makes the slots for signal handlers. Call it [exclusively](loader::exclusively).
pub(super) fn prepare_handlers() {
    for index in HANDLERS.open.load(Relaxed)..(processors() + 2).min(MAX_SLOTS) {
        let lease = HANDLERS.slots[index].take(0);
        let (Some(lease), Some(stack)) = (lease, SpareStack::new()) else {
            return;
        };
        (*lease.stack, *lease.worker) = (Some(stack), Some(Worker::new(Worker::DEPTH)));
        HANDLERS.open.store(index + 1, Release);
    }
}

/// How many the process may run on. `available_parallelism` reads files, and allocates.
fn processors() -> usize {
    // SAFETY: the set is plain data, and its size is given.
    super::memory::keeping_errno(|_| unsafe {
        let mut set = std::mem::zeroed();
        match libc::sched_getaffinity(libc::getpid(), size_of_val(&set), &mut set) {
            0 => libc::CPU_COUNT(&set) as usize,
            _ => MAX_SLOTS / 2,
        }
    })
}

/// Keeps a slot taken, and a layout alive.
pub(super) struct Hold {
    slot: &'static Slot,
    layout: *mut Layout,
}

impl Hold {
    #[inline]
    pub fn layout(&self) -> Option<&Layout> {
        // SAFETY: the layout was current after the slot came to hold it, so `renew` sees that and keeps it.
        (self.layout != NO_LAYOUT).then(|| unsafe { &*self.layout })
    }

    /// Another reference to the layout.
    #[cfg(feature = "names")]
    pub fn share(&self) -> Option<Arc<Layout>> {
        self.layout()?;
        // SAFETY: the pointer is an `Arc`'s, which is alive.
        unsafe {
            Arc::increment_strong_count(self.layout);
            Some(Arc::from_raw(self.layout))
        }
    }

    /// Moves on to the current layout.
    #[inline]
    pub fn update(&mut self) {
        loop {
            let current = CURRENT.load(SeqCst);
            if std::mem::replace(&mut self.layout, current) == current {
                return;
            }
            self.slot.layout.store(current, SeqCst);
        }
    }
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        self.slot.holder.store(0, Relaxed);
        self.slot.layout.store(null_mut(), Release);
    }
}

/// Why the layout is wanted again.
#[derive(Clone, Copy)]
pub(super) enum Renewal {
    /// It is read only if the loader's list has changed.
    Objects,
    /// A walk ended at this page.
    Unexplained(usize),
    Everything,
}

/// The layout as it is now. Call it [exclusively](loader::exclusively), and its objects are loaded.
pub(super) fn renew(renewal: Renewal) -> Arc<Layout> {
    let mut layouts = LAYOUTS.lock().unwrap_or_else(PoisonError::into_inner);
    let old = layouts.last();
    let page = match (renewal, old) {
        (Renewal::Objects, Some(old)) if old.counts == loader::counts() => return old.clone(),
        (Renewal::Unexplained(page), _) => Some(page),
        _ => None,
    };
    let new = Arc::new(Layout::read(old.map(Arc::as_ref), page));
    CURRENT.store(Arc::as_ptr(&new).cast_mut(), SeqCst);
    let slots = || THREADS.slots.iter().chain(&HANDLERS.slots);
    layouts.retain(|layout| {
        slots().any(|slot| slot.layout.load(SeqCst).cast_const() == Arc::as_ptr(layout))
    });
    layouts.push(new.clone());
    new
}
