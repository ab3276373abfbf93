//! Recent traces, which predict the outer frames of the next.
//!
//! A return address that is met again at the same sp mostly has the same callers. A walk that
//! reaches one checks them slot by slot, with loads that do not wait for each other.

use alloc::boxed::Box;
use alloc::vec::Vec;

use super::windows::{Context, Windows};
use crate::rule::{Kind, Packed};
use crate::support::slots::Growing;
use crate::support::{prefetch, slots};
use crate::{Frame, Snapshot};

/// How many frames are remembered, and how many of them can be of one trace.
const ENTRIES: usize = 21 << 10;
const MAX_TRACE: usize = 4096;
/// The size of the index of frames, and of the index of whole traces.
const FRAMES: usize = 16 << 10;
const TRACES: usize = 8 << 10;
/// Stack pointers that agree above this bit are taken for one thread's.
const STACK_BITS: u32 = 20;
/// How many cache lines are fetched from the top of a snapshot that nothing foretells.
const TOP_LINES: usize = 20;

/// A frame of an earlier trace. Its caller is the next entry, and after the last comes an entry whose rule is
/// [`Packed::ending`].
#[derive(Clone, Copy)]
#[repr(align(32))]
pub(super) struct Entry {
    pub frame: Frame,
    /// The mappings under which the frame was accepted, if a packed rule led to it.
    context: Context,
}

/// The position of an entry, and a few more bits of its key's hash, which spare most misses a look at the entry.
#[derive(Clone, Copy, Default)]
#[repr(align(4))]
struct Link {
    position: u16,
    check: u16,
}

/// A ring of traces. It is overwritten in order, so the callers of a frame outlast it. The indices are never cleaned:
/// an entry says for itself what it is.
pub(super) struct History {
    /// It has room for `ENTRIES` from the start.
    entries: Vec<Entry>,
    next: usize,
    /// By a frame's address and sp.
    frames: Growing<Link, FRAMES>,
    /// By the sampled sp and by its stack, to the first caller.
    traces: Box<[Link; TRACES]>,
}

/// Where the callers of a sampled frame are remembered.
#[derive(Clone, Copy)]
pub(super) struct Position(u16);

impl History {
    pub fn new() -> Self {
        Self {
            entries: Vec::with_capacity(ENTRIES),
            next: 0,
            frames: Growing::new(Link::default()),
            traces: slots::filled(Link::default()),
        }
    }

    /// The callers that this frame last had, and whatever follows them in the ring.
    #[inline(always)]
    pub fn callers(
        &self,
        windows: &Windows,
        address: u64,
        sp: u64,
    ) -> Option<(Position, &[Entry])> {
        let key = key(address, sp);
        let link = Some(self.frames.get(key)).filter(|link| link.check == slots::check(key))?;
        let (entry, callers) = self.entries.get(link.position.into()..)?.split_first()?;
        let is_same = (entry.frame.address == address) & (entry.frame.sp == sp);
        let is_current =
            entry.context == windows.context() || entry.context == windows.context_with_pieces();
        (is_same & is_current).then_some((Position(link.position), callers))
    }

    /// Remembers the callers in a trace. `ending` is the rule of the last one, if that ends the walk.
    #[inline]
    pub fn add(&mut self, context: Context, callers: &[Frame], ending: Packed) -> Position {
        let callers = &callers[callers.len().saturating_sub(MAX_TRACE)..];
        let fits = self.next + callers.len() < ENTRIES;
        let start = if fits { self.next } else { 0 };
        self.next = start + callers.len() + 1;
        if self.entries.len() < self.next {
            self.entries.resize(self.next, Entry::ending(Packed::FULL));
        }
        let mut new = 0;
        let entries = self.entries[start..self.next].iter_mut();
        for ((entry, &frame), position) in entries.zip(callers).zip(start as u16..) {
            let context = match frame.via.steps() {
                true => context,
                false => Context::default(),
            };
            *entry = Entry { frame, context };
            let key = key(frame.address, frame.sp);
            let (link, check) = (self.frames.get_mut(key), slots::check(key));
            new += usize::from(link.check != check);
            *link = Link { position, check };
        }
        self.frames.count(2 * new);
        self.entries[self.next - 1] = Entry::ending(ending);
        Position(start as u16)
    }

    /// Makes the trace that was just added hold only in `context`, but for its `outer` frames.
    pub fn narrow(&mut self, Position(start): Position, outer: usize, context: Context) {
        let inner = self.entries[start.into()..self.next - 1]
            .iter_mut()
            .rev()
            .skip(outer);
        for entry in inner.filter(|entry| entry.frame.via.steps()) {
            entry.context = context;
        }
    }

    /// Notes which callers a sample with this sp had, for [`prefetch`](Self::prefetch).
    #[inline]
    pub fn note(&mut self, sp: u64, Position(position): Position) {
        for key in [sp, sp >> STACK_BITS] {
            let (index, check) = (slots::index::<TRACES>(key), slots::check(key));
            self.traces[index] = Link { position, check };
        }
    }

    /// Starts loading the return addresses of the last sample whose sp was this snapshot's address. Failing that, it
    /// takes the top of the snapshot, and what lies above of the last sample on the same stack.
    #[inline(always)]
    pub fn prefetch(&self, snapshot: Snapshot<'_>) {
        let (sp, bytes) = (snapshot.address(), snapshot.bytes());
        // The byte under a frame's sp is in the return address, or near it.
        let slot = |entry: &Entry| bytes.get(entry.frame.sp.wrapping_add(!sp) as usize);
        let mut entries = self.noted(sp);
        if entries.first().and_then(slot).is_none() {
            prefetch::lines::<TOP_LINES>(bytes.as_ptr());
            entries = self.noted(sp >> STACK_BITS);
            let top = sp.saturating_add(64 * TOP_LINES as u64);
            while let [first, rest @ ..] = entries
                && (1..top).contains(&first.frame.sp)
            {
                entries = rest;
            }
        }
        entries
            .iter()
            .map_while(slot)
            .for_each(|byte| prefetch::line(byte));
    }

    #[inline(always)]
    fn noted(&self, key: u64) -> &[Entry] {
        let (index, check) = (slots::index::<TRACES>(key), slots::check(key));
        let link = Some(self.traces[index]).filter(|link| link.check == check);
        link.and_then(|link| self.entries.get(link.position.into()..))
            .unwrap_or_default()
    }
}

impl Entry {
    fn ending(via: Packed) -> Self {
        debug_assert!(!via.steps() && !via.is(Kind::Exact));
        Self {
            frame: Frame {
                address: 0,
                sp: 0,
                via,
            },
            context: Context::default(),
        }
    }
}

#[inline(always)]
fn key(address: u64, sp: u64) -> u64 {
    address ^ sp << 24
}
