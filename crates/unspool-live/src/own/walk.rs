//! A walk of this thread's stack: the quick try, and all that follows when that is not enough.

use std::ops::Range;

use unspool::{End, Frame, Part, Registers, Snapshot, Trace, Unwinder};

use super::aside::SpareStack;
use super::layout::{Layout, Locking};
use super::loader::{self, exclusively};
use super::machine::RED_ZONE;
use super::memory::OwnMemory;
use super::object::Object;
use super::pool::{Hold, Lease, Renewal, Worker, renew};
use super::thread::{Thread, has_room};

/// The most that [`Options::max_depth`](unspool::Options::max_depth) takes.
const MAX_DEPTH: usize = 1 << 20;

/// A finished walk, which keeps the unwinder that has its frames.
pub(super) struct Walked {
    found: Found,
    #[cfg_attr(
        not(feature = "names"),
        expect(dead_code, reason = "it keeps the slot")
    )]
    pub hold: Hold,
}

impl Walked {
    #[inline]
    pub fn trace(&self) -> Trace<'_> {
        Trace::new(self.found.frames(), self.found.end, self.found.end_address)
    }
}

/// A [`Trace`] without its borrow, since the loops here walk again or return it as they see fit.
#[derive(Clone, Copy)]
struct Found {
    frames: *const [Frame],
    end: End,
    end_address: u64,
    /// By the id of its handle.
    wanted: Option<(u64, Part)>,
}

impl Found {
    #[inline]
    fn new(trace: Trace<'_>, max_frames: usize) -> Self {
        let found = Self {
            frames: trace.frames(),
            end: trace.end(),
            end_address: trace.end_address(),
            wanted: trace.wanted().map(|(handle, part)| (handle.id(), part)),
        };
        match trace.frames().len() > max_frames {
            true => found.cut(max_frames, End::DepthLimit),
            false => found,
        }
    }

    #[inline]
    fn frames(&self) -> &[Frame] {
        // SAFETY: this file uses a `Found` only while it holds the slot, and until the next walk.
        unsafe { &*self.frames }
    }

    fn cut(self, count: usize, end: End) -> Self {
        let frames = &self.frames()[..count];
        Self {
            frames,
            end,
            end_address: frames.last().map_or(0, Frame::address),
            wanted: None,
        }
    }

    /// Without the frames that came from the rules of an object that is gone.
    fn checked(self, layout: &Layout) -> Self {
        match layout.first_stale(self.frames(), Locking::Never) {
            Some(index) => self.cut(index + 1, End::ModuleMissing),
            // Those rules can also refuse a return address in the object that took its place.
            None if self.end == End::BadUnwindInfo && !layout.objects().all(Object::is_there) => {
                Self {
                    end: End::ModuleMissing,
                    ..self
                }
            }
            None => self,
        }
    }

    fn has_left_the_stack(&self) -> bool {
        matches!(self.end, End::SnapshotExhausted | End::StackSwitch)
    }

    /// Why a newer layout could give another result.
    fn renewal(&self, layout: &Layout) -> Option<Renewal> {
        if layout
            .first_stale(self.frames(), Locking::Allowed)
            .is_some()
        {
            return Some(Renewal::Objects);
        }
        if matches!(self.end, End::Root | End::DepthLimit) {
            return None;
        }
        // The rules of an object that is gone can refuse a return address in the one that took its place.
        let unexplained = layout
            .unexplained(self.end, self.end_address)
            .map(Renewal::Unexplained);
        unexplained.or_else(|| (loader::counts() != layout.counts).then_some(Renewal::Objects))
    }
}

/// Where a walk starts.
struct Start<'a> {
    registers: &'a Registers,
    /// The part of this thread's stack that is known to be readable.
    stack: Range<usize>,
    max_frames: usize,
}

impl<'a> Start<'a> {
    #[inline]
    fn new(thread: &mut Thread, registers: &'a Registers, max_frames: usize) -> Self {
        Self {
            registers,
            stack: thread.stack(registers.sp() as usize),
            max_frames,
        }
    }

    /// The fast walk, for an sp that is on the thread's stack.
    #[inline(always)]
    fn on_own_stack(&self, unwinder: &mut Unwinder, layout: &Layout) -> Found {
        let low = (self.registers.sp() as usize)
            .saturating_sub(RED_ZONE)
            .max(self.stack.start);
        // SAFETY: a thread's stack stays mapped while it runs.
        let snapshot = unsafe { Snapshot::in_place(low as u64..self.stack.end as u64) };
        unwinder.set_max_depth(self.max_frames);
        Found::new(
            unwinder.unwind(&layout.space, self.registers, snapshot),
            self.max_frames,
        )
    }

    fn on_any_stack(&self, unwinder: &mut Unwinder, layout: &Layout) -> Found {
        if self.stack.contains(&(self.registers.sp() as usize)) {
            let found = self.on_own_stack(unwinder, layout);
            if !found.has_left_the_stack() {
                return found;
            }
        }
        // SAFETY: a thread's stack stays mapped while it runs.
        let memory = unsafe { OwnMemory::new(self.stack.clone()) };
        unwinder.set_max_depth(self.max_frames);
        let trace = unwinder.unwind_memory(&layout.space, self.registers, &memory, |_, _| {});
        Found::new(trace, self.max_frames)
    }

    fn wants_more_depth(&self, found: &Found, worker: &Worker) -> bool {
        found.end == End::DepthLimit && worker.max_depth < self.max_frames.min(MAX_DEPTH)
    }

    /// Whether nothing that could be loaded or learnt would change this result.
    #[inline(never)]
    fn is_final(&self, found: Found, worker: &Worker, layout: &Layout) -> bool {
        let wants_more = found.wanted.is_some()
            || found.has_left_the_stack()
            || self.wants_more_depth(&found, worker);
        !wants_more && found.renewal(layout).is_none()
    }

    /// Walks until there is nothing more to load or to learn. It runs on the spare stack.
    fn thoroughly(&self, worker: &mut Option<Box<Worker>>, hold: &mut Hold) -> Option<Found> {
        if worker.is_none() || hold.layout().is_none() {
            exclusively(|| {
                worker.get_or_insert_with(|| Worker::new(Worker::DEPTH));
                renew(Renewal::Objects);
            });
        }
        let worker = worker.as_mut()?;
        // The code of this thread's frames stays, so one renewal is enough whatever others load.
        let mut is_renewed = false;
        loop {
            hold.update();
            let layout = hold.layout()?;
            let found = self.on_any_stack(&mut worker.unwinder, layout);
            let renewal = found.renewal(layout);
            if let Some(renewal) = renewal.filter(|_| !is_renewed) {
                exclusively(|| drop(renew(renewal)));
                is_renewed = true;
                continue;
            }
            let found = if renewal.is_some() {
                found.checked(layout)
            } else {
                found
            };
            if let Some((id, part)) = found.wanted {
                exclusively(|| {
                    let layout = renew(Renewal::Objects);
                    let objects = layout.objects().filter(|object| object.handle.id() == id);
                    // SAFETY: the objects of that layout stay until `exclusively` ends.
                    objects.for_each(|object| unsafe { object.load(part) });
                });
            } else if self.wants_more_depth(&found, worker) {
                exclusively(|| *worker = Worker::new((worker.max_depth * 4).min(MAX_DEPTH)));
            } else {
                return Some(found);
            }
        }
    }
}

/// Walks from registers of a frame that is a caller of this one. It may load and allocate.
#[inline(never)]
pub(super) fn from_caller(registers: &Registers, max_frames: usize) -> Option<Walked> {
    if loader::is_loading() {
        return None;
    }
    let mut thread = Thread::current();
    let start = Start::new(&mut thread, registers, max_frames);
    let Lease {
        stack,
        worker,
        mut hold,
    } = Lease::for_thread(&mut thread)?;
    if let (Some(worker), Some(layout)) = (worker.as_mut(), hold.layout())
        && has_room(&start.stack, registers.sp() as usize)
    {
        let found = start.on_own_stack(&mut worker.unwinder, layout);
        // Nearly every walk ends here, and needs no look at its frames.
        let is_whole = found.end == End::Root
            || found.end == End::DepthLimit && found.frames().len() == max_frames;
        let entered = worker.unwinder.modules_entered().filter(|_| is_whole);
        if entered.is_some_and(|entered| layout.are_current(entered))
            || start.is_final(found, worker, layout)
        {
            return Some(Walked { found, hold });
        }
    }
    if stack.is_none() {
        *stack = SpareStack::new();
    }
    let mut found = None;
    stack
        .as_mut()?
        .run(&mut || found = start.thoroughly(worker, &mut hold));
    Some(Walked {
        found: found?,
        hold,
    })
}

/// Walks from the registers that a signal interrupted, with what has been prepared.
#[inline(never)]
pub(super) fn from_handler(context: &super::Context, max_frames: usize) -> Option<Walked> {
    let mut thread = Thread::current();
    let Lease {
        stack,
        worker,
        hold,
    } = Lease::for_handler(&thread)?;
    let (worker, layout, mut found) = (worker.as_mut()?, hold.layout()?, None);
    stack.as_mut()?.run(&mut || {
        found = context.registers().map(|registers| {
            let start = Start::new(&mut thread, &registers, max_frames);
            start
                .on_any_stack(&mut worker.unwinder, layout)
                .checked(layout)
        });
    });
    Some(Walked {
        found: found?,
        hold,
    })
}
