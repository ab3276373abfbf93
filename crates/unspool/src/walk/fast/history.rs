//! The last trace of each stack, which predicts the outer frames of the next.
//!
//! A return address that is met again at the same sp mostly has the same callers. A walk that reaches one checks
//! them slot by slot, with loads that do not wait for each other as lookups do. It then writes only its new frames.

use alloc::boxed::Box;
use core::ops::Range;

use super::stack::Stack;
use super::windows::Context;
use crate::rule::{Kind, Packed};
use crate::support::{prefetch, slots};
use crate::{Frame, Method};

/// Stack pointers that agree above this bit are taken for one thread's.
const STACK_BITS: u32 = 20;
/// How many of a trace's outermost frames are kept.
const LAST: usize = u8::MAX as usize;
const POSITIONS: usize = 512;

#[derive(Clone)]
pub(super) struct LastTrace {
    /// The mappings under which its frames were accepted.
    context: Context,
    /// The position of its innermost frame.
    first: usize,
    /// By sp, where a frame with that sp was last put.
    positions: [u8; POSITIONS],
    /// They end at `LAST`, so that the outer ones stay in place while inner ones come and go. Each has the rule that
    /// led to it. At `LAST` is an entry with only a rule: that of the outermost frame.
    frames: [Frame; LAST + 1],
    /// Where each frame's address was read, if its rule needs only sp. Else zero, which no snapshot holds.
    slots: [u64; LAST + 1],
}

pub(super) struct History(Box<[LastTrace]>);

impl History {
    pub fn new(bytes: usize) -> Self {
        let (frames, slots) = ([Frame::unused(Packed::FULL); LAST + 1], [0; LAST + 1]);
        let empty = LastTrace {
            context: Context::default(),
            first: LAST,
            positions: [0; POSITIONS],
            frames,
            slots,
        };
        Self(slots::within(bytes, empty))
    }

    /// The last trace on the stack that holds `sp`. It is emptied if it was of other mappings.
    #[inline(always)]
    pub fn last(&mut self, context: Context, sp: u64) -> &mut LastTrace {
        let last = &mut self.0[slots::index(sp >> STACK_BITS, self.0.len())];
        if last.context != context {
            (last.context, last.first) = (context, LAST);
        }
        last
    }

    /// Starts loading the return addresses that the last trace had at these `offsets` in a snapshot, which is at
    /// `bytes` and was copied from `sp`.
    #[inline(always)]
    pub fn prefetch(&self, sp: u64, bytes: *const u8, offsets: Range<usize>) {
        let last = &self.0[slots::index(sp >> STACK_BITS, self.0.len())];
        for frame in last.frames.get(last.first..LAST).unwrap_or_default() {
            // The byte under a frame's sp is in the return address, or near it.
            let offset = frame.sp.wrapping_add(!sp) as usize;
            prefetch::line(bytes.wrapping_add(if offsets.contains(&offset) { offset } else { 0 }));
        }
    }
}

impl LastTrace {
    /// Where it has a frame with this return address and sp.
    #[inline(always)]
    pub fn find(&self, address: u64, sp: u64) -> Option<u8> {
        let position = self.positions[position_index(sp)];
        let frame = &self.frames[usize::from(position)];
        ((frame.address ^ address) | (frame.sp ^ sp) == 0 && usize::from(position) >= self.first)
            .then_some(position)
    }

    /// Adds to the first `count` of the `frames`, the last of which it has at `position`, those of its callers whose
    /// slots have not changed. Gives how many they are, and the rule of the last.
    ///
    /// The earlier walk judged each of them at the same address, so none is judged again.
    #[inline(never)]
    pub fn confirm<const WORD: usize>(
        &self,
        position: u8,
        stack: &Stack<'_, WORD>,
        frames: &mut [Frame],
        count: usize,
    ) -> (usize, Packed) {
        let (words, start) = (stack.words, usize::from(position) + 1);
        let mut end = start;
        while end < LAST && words.return_address(self.slots[end]) == Some(self.frames[end].address)
        {
            end += 1;
        }
        if end < LAST && self.frames[end].via.is(Kind::Fp) {
            end = self.confirm_by_fp(start..end, stack, &frames[..count]);
        }
        let room = &mut frames[count..];
        let confirmed = room.len().min(end - start);
        room[..confirmed].copy_from_slice(&self.frames[start..start + confirmed]);
        (confirmed, self.frames[start + confirmed].via)
    }

    /// Goes on from the `confirmed` positions, which follow the `inner` frames, through rules that need the frame
    /// pointer too. One with no table to vouch for it has checks of its own.
    #[inline(never)]
    fn confirm_by_fp<const WORD: usize>(
        &self,
        confirmed: Range<usize>,
        stack: &Stack<'_, WORD>,
        inner: &[Frame],
    ) -> usize {
        let (words, mut end) = (stack.words, confirmed.end);
        let saved_by = |frame: &Frame| frame.via.saved_fp(frame.sp, |slot| words.word(slot));
        let saving = self.frames[confirmed]
            .iter()
            .rfind(|frame| frame.via.saves_fp());
        // No rule turns zero into a CFA that was accepted.
        let mut fp = saving
            .map_or_else(|| stack.fp(inner), saved_by)
            .unwrap_or(0);
        for frame in &self.frames[end..LAST] {
            let (rule, cfa) = (frame.via, frame.sp);
            let has_same_cfa = rule.is(Kind::Sp)
                || rule.is(Kind::Fp) && !rule.is_by(Method::FramePointer) && rule.cfa(fp) == cfa;
            if !has_same_cfa || words.return_address(rule.slot(cfa)) != Some(frame.address) {
                break;
            }
            if rule.saves_fp() {
                fp = saved_by(frame).unwrap_or(0);
            }
            end += 1;
        }
        end
    }

    /// Keeps the frames after `position`, and puts these in front of them.
    #[inline(always)]
    pub fn replace_up_to(&mut self, position: u8, inner: &[Frame]) {
        let end = usize::from(position) + 1;
        let inner = &inner[inner.len().saturating_sub(end)..];
        self.first = end - inner.len();
        for (frame, position) in inner.iter().zip(self.first..) {
            let position = position as u8;
            self.frames[usize::from(position)] = *frame;
            self.slots[usize::from(position)] = if frame.via.is(Kind::Sp) {
                frame.via.slot(frame.sp)
            } else {
                0
            };
            self.positions[position_index(frame.sp)] = position;
        }
    }

    /// Keeps a whole new trace, whose last frame has this `rule`.
    #[inline(always)]
    pub fn replace(&mut self, frames: &[Frame], rule: Packed) {
        self.frames[LAST].via = rule;
        self.replace_up_to(LAST as u8 - 1, frames);
    }
}

#[inline(always)]
fn position_index(sp: u64) -> usize {
    (sp / 16) as usize % POSITIONS
}
