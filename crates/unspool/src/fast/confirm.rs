//! Checks the outer frames of an earlier trace against a new snapshot.

use super::history::Entry;
use super::packed::Kind;
use super::stack::Stack;
use super::windows::Window;
use crate::{Frame, Method};

/// Copies to `frames` the `predicted` ones that depend only on unchanged slots, and gives their number. They would
/// follow the frames `before`.
///
/// The earlier walk judged each of these frames, from the same addresses, so none is judged again. If `window` is of
/// generated code, one address in it is as good as another.
#[inline(never)] // Inside the main loop it would run out of registers.
pub(super) fn confirm<const WORD: usize>(
    stack: &Stack<'_, WORD>,
    window: &Window,
    before: &[Frame],
    predicted: &[Entry],
    frames: &mut [Frame],
) -> usize {
    let (words, most) = (stack.words, predicted.len().min(frames.len()));
    let Some(mut last) = before.last() else {
        return 0;
    };
    let mut entries = predicted[..most].iter();
    for place in &mut frames[..most] {
        let frame = &entries.as_slice()[0].frame;
        let (rule, cfa) = (frame.via, frame.sp);
        let Some(address) = words.return_address(rule.slot(cfa)) else {
            break;
        };
        if !rule.is(Kind::Sp) {
            let fp = || match last.via.saves_fp() {
                true => words.word(last.via.fp_slot(last.sp)),
                false => earlier_fp(stack, before, &predicted[..most - entries.len()]),
            };
            if words.pointed_cfa(rule, last.sp, false, fp) != Some(cfa) {
                break;
            }
            let is_alike = rule.is_by(Method::FramePointer)
                && window.is_generated() & window.holds(address) & window.holds(frame.address);
            if !is_alike && address != frame.address {
                break;
            }
        } else if address != frame.address {
            break;
        }
        *place = Frame { address, ..*frame };
        last = frame;
        entries.next();
    }
    most - entries.len()
}

/// The frame pointer after the frames `before` and the `confirmed` ones.
#[cold]
#[inline(never)]
fn earlier_fp<const WORD: usize>(
    stack: &Stack<'_, WORD>,
    before: &[Frame],
    confirmed: &[Entry],
) -> Option<u64> {
    match confirmed.iter().rfind(|entry| entry.frame.via.saves_fp()) {
        Some(Entry { frame, .. }) => stack.words.word(frame.via.fp_slot(frame.sp)),
        None => stack.fp(before),
    }
}
