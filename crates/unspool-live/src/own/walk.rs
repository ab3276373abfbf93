//! A walk of this thread's stack. It first tries cached rules alone, on the caller's stack. At a miss it starts again on a
//! separate stack, with a workspace in which rules can be computed.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::slice;

use unspool::internal::Position;
use unspool::{End, Frame, Trace};

use super::Context;
use super::answers::{Question, compute};
use super::full_step::Tracker;
use super::machine::Saved;
use super::reader::Reader;
use super::scratch::{self, Lease};
use super::stack::Window;

/// Where a walk starts.
#[derive(Clone, Copy)]
pub(super) enum Start<'a> {
    /// In a caller of the function that walks.
    Here(&'a Saved),
    /// The same, at a return address.
    Caller(&'a Saved),
    Interrupted(&'a Context),
}

impl Start<'_> {
    #[inline(always)]
    fn position(self) -> Position {
        match self {
            Self::Here(saved) => saved.position(),
            Self::Caller(saved) => saved.position_at_return(),
            Self::Interrupted(context) => context.position(),
        }
    }

    #[inline(always)]
    fn window(self) -> Window {
        match self {
            Self::Here(saved) | Self::Caller(saved) => Window::at(saved.sp()),
            Self::Interrupted(_) => Window::SUSPECT,
        }
    }

    fn tracker(self) -> Option<Tracker> {
        let registers = match self {
            Self::Here(saved) | Self::Caller(saved) => saved.registers(),
            Self::Interrupted(context) => context.registers()?,
        };
        Some(Tracker::new(self.position(), registers))
    }
}

/// All that `backtrace` keeps of a frame.
#[repr(transparent)]
pub(super) struct Address(u64);

impl From<Frame> for Address {
    #[inline(always)]
    fn from(frame: Frame) -> Self {
        Self(frame.address())
    }
}

/// How many callers a walk has stored, and its end with the address that this concerns.
type Walked<E> = (usize, E, u64);

/// The body of [`backtrace`](super::backtrace), for a caller that has these registers.
///
/// # Safety
///
/// As for that.
pub(super) unsafe extern "C-unwind" fn addresses(
    buffer: *mut MaybeUninit<Address>,
    size: c_int,
    caller: &Saved,
) -> c_int {
    if buffer.is_null() || size <= 0 {
        return 0;
    }
    // SAFETY: the caller's promise.
    let room = unsafe { slice::from_raw_parts_mut(buffer, size as usize) };
    let start = Start::Caller(caller);
    room[0].write(start.position().frame().into());
    let (mut count, end, _) = walk_by_cache(start, &mut room[1..]);
    if end.is_none() {
        scratch::borrow(|lease| count = walk_with_workspace(lease, start, &mut room[1..]).0);
    }
    1 + count as c_int
}

/// The frames from the start outwards, in the lease's memory.
///
/// # Safety
///
/// The trace is not used after the lease has ended.
#[inline(never)]
pub(super) unsafe fn trace<'a>(lease: Lease, start: Start<'_>, max_frames: usize) -> Trace<'a> {
    loop {
        // SAFETY: the room is the lease's, and the caller's promise.
        let room = unsafe { lease.frames().as_mut() };
        let size = room.len().min(max_frames);
        let [first, callers @ ..] = &mut room[..size] else {
            return Trace::new(&[], End::DepthLimit, 0);
        };
        first.write(start.position().frame());
        // An interrupted pc is seldom in the cache, and a handler may have very little stack.
        let (count, end, address) = if !matches!(start, Start::Interrupted(_))
            && let (count, Some(end), address) = frames_by_cache(start, callers)
        {
            (count, end, address)
        } else {
            walk_with_workspace(lease, start, callers)
        };
        if end != End::DepthLimit || size == max_frames || !lease.deepen() {
            // SAFETY: so many have been written.
            let frames = unsafe { slice::from_raw_parts(room.as_ptr().cast(), 1 + count) };
            return Trace::new(frames, end, address);
        }
    }
}

/// The start of the function that holds an address.
#[inline(never)]
pub(super) fn function_start(address: u64) -> Option<u64> {
    let question = Question::Function(address);
    let mut start = Reader::new(Window::SUSPECT, None).search(question);
    if start.is_none() {
        scratch::borrow(|lease| {
            lease.with_workspace(&mut |mut workspace| start = compute(question, &mut workspace))
        });
    }
    start.filter(|&start| start != 0)
}

/// Stores the callers that cached rules lead to. It has no end if a full step or a new rule is needed.
#[inline(always)]
fn walk_by_cache<T: From<Frame>>(
    start: Start<'_>,
    room: &mut [MaybeUninit<T>],
) -> Walked<Option<End>> {
    let (mut position, size, mut free) = (start.position(), room.len(), room.iter_mut());
    let mut reader = Reader::new(start.window(), None);
    let end = position.follow(&mut reader, &mut free);
    reader.finish(end);
    (size - free.len(), end, position.frame().address())
}

/// The same in a stack frame of its own, which a handler's walk is then spared.
#[inline(never)]
fn frames_by_cache(start: Start<'_>, room: &mut [MaybeUninit<Frame>]) -> Walked<Option<End>> {
    walk_by_cache(start, room)
}

/// Stores the callers, by any means.
#[cold]
#[inline(never)]
fn walk_with_workspace<T: From<Frame>>(
    lease: Lease,
    start: Start<'_>,
    room: &mut [MaybeUninit<T>],
) -> Walked<End> {
    let (mut walked, size) = ((0, End::NoUserStack, 0), room.len());
    lease.with_workspace(&mut |workspace| {
        let Some(mut tracker) = start.tracker() else {
            return;
        };
        let (mut reader, mut free) = (
            Reader::new(start.window(), Some(workspace)),
            room.iter_mut(),
        );
        let (end, address) = loop {
            let left = free.len();
            let end = tracker.position.follow(&mut reader, &mut free);
            let last = tracker.position.frame().address();
            if let Some(end) = end {
                break (end, last);
            }
            tracker.behind += left - free.len();
            match tracker.full_step(&mut reader).map(|()| free.next()) {
                Ok(Some(place)) => place.write(tracker.position.frame().into()),
                Ok(None) => break (End::DepthLimit, last),
                Err(ending) => break ending,
            };
        };
        reader.finish(Some(end));
        walked = (size - free.len(), end, address);
    });
    walked
}
