//! The last trace of each stack, which predicts the outer frames of the next.
//!
//! A return address that is met again at the same sp mostly has the same callers. A walk that reaches one checks
//! them slot by slot, with loads that do not wait for each other as lookups do. It then writes only its new frames.

use alloc::boxed::Box;

use super::stack::Stack;
use super::windows::Context;
use crate::rule::{Kind, Packed};
use crate::support::{prefetch, slots};
use crate::{Frame, Method, Snapshot};

/// Stack pointers that agree above this bit are taken for one thread's.
const STACK_BITS: u32 = 20;
/// How many of a trace's outermost frames are kept, with the entry that ends them.
const FRAMES: usize = 256;
const POSITIONS: usize = 512;
/// How many cache lines are fetched from the top of a snapshot, where frames are seldom as they were.
const TOP_LINES: usize = 12;

#[derive(Clone)]
pub(super) struct LastTrace {
    /// The mappings under which its frames were accepted.
    context: Context,
    length: usize,
    /// By sp, where in `frames` a frame with that sp was last put.
    positions: [u8; POSITIONS],
    /// The outermost first, so that they stay in place while inner ones come and go. Each has the rule that led
    /// to it from the next. Before them is an entry with only a rule: that of the outermost frame.
    frames: [Frame; FRAMES],
}

pub(super) struct History(Box<[LastTrace]>);

impl History {
    pub fn new(bytes: usize) -> Self {
        let frames = [Frame::unused(Packed::FULL); FRAMES];
        let empty = LastTrace {
            context: Context::default(),
            length: 0,
            positions: [0; POSITIONS],
            frames,
        };
        Self(slots::within(bytes, empty))
    }

    /// The last trace on the stack that holds `sp`. It is emptied if it was of other mappings.
    #[inline(always)]
    pub fn last(&mut self, context: Context, sp: u64) -> &mut LastTrace {
        let last = &mut self.0[slots::index(sp >> STACK_BITS, self.0.len())];
        last.length = if last.context == context {
            last.length
        } else {
            0
        };
        last.context = context;
        last
    }

    /// Starts loading the top of a snapshot, and the return addresses that the last trace had above that.
    #[inline(always)]
    pub fn prefetch(&self, snapshot: Snapshot<'_>) {
        let (sp, (bytes, length)) = (snapshot.address(), snapshot.raw());
        prefetch::lines::<TOP_LINES>(bytes);
        let last = &self.0[slots::index(sp >> STACK_BITS, self.0.len())];
        for frame in last
            .frames
            .get(1..last.length)
            .unwrap_or_default()
            .iter()
            .rev()
        {
            // The byte under a frame's sp is in the return address, or near it.
            let offset = frame.sp.wrapping_add(!sp) as usize;
            prefetch::line(bytes.wrapping_add(if offset < length { offset } else { 0 }));
        }
    }
}

impl LastTrace {
    /// Where it has a frame with this return address and sp.
    #[inline(always)]
    pub fn find(&self, address: u64, sp: u64) -> Option<usize> {
        let position = usize::from(self.positions[position_index(sp)]);
        let frame = &self.frames[position];
        ((frame.address == address) & (frame.sp == sp) & (position < self.length))
            .then_some(position)
    }

    /// Adds to the first `count` of the `frames`, the last of which is at `position`, those of its callers whose
    /// slots have not changed. Gives how many they are, and the rule of the last.
    ///
    /// The earlier walk judged each of them at the same address, so none is judged again.
    #[inline(always)]
    pub fn confirm<const WORD: usize>(
        &self,
        position: usize,
        stack: &Stack<'_, WORD>,
        frames: &mut [Frame],
        count: usize,
    ) -> (usize, Packed) {
        let (predicted, mut confirmed) = (&self.frames[..position], 0);
        for frame in predicted.iter().rev().take(frames.len() - count) {
            let rule = frame.via;
            // A frame pointer with no table to vouch for it has checks of its own.
            let has_same_cfa = rule.is(Kind::Sp)
                || rule.is(Kind::Fp)
                    && !rule.is_by(Method::FramePointer)
                    && stack
                        .fp(&frames[..count + confirmed])
                        .map(|fp| rule.cfa(fp))
                        == Some(frame.sp);
            if !has_same_cfa
                || stack.words.return_address(rule.slot(frame.sp)) != Some(frame.address)
            {
                break;
            }
            frames[count + confirmed] = *frame;
            confirmed += 1;
        }
        let next = position
            .checked_sub(confirmed + 1)
            .map_or(Packed::FULL, |next| self.frames[next].via);
        (confirmed, next)
    }

    /// Keeps the frames before `position`, and puts these after them. They come innermost first.
    #[inline(always)]
    pub fn replace_from(&mut self, position: usize, inner: &[Frame]) {
        self.length = position;
        for (place, frame) in self.frames[position..].iter_mut().zip(inner.iter().rev()) {
            *place = *frame;
            self.positions[position_index(frame.sp)] = self.length as u8;
            self.length += 1;
        }
    }

    /// Keeps a whole new trace, whose last frame has this `rule`.
    #[inline(always)]
    pub fn replace(&mut self, frames: &[Frame], rule: Packed) {
        self.frames[0] = Frame::unused(rule);
        self.replace_from(1, frames);
    }
}

#[inline(always)]
fn position_index(sp: u64) -> usize {
    (sp / 16) as usize % POSITIONS
}
