//! Checks the outer frames of an earlier trace against a new snapshot.
//!
//! The earlier walk judged each of these frames, from the same addresses, so none is judged again. The two loops are
//! functions of their own, since inside the main one they would run out of registers.

use super::history::Entry;
use super::stack::{Stack, Words};
use super::windows::Window;
use crate::rule::Kind;
use crate::{Frame, Method};

/// Adds to the first `count` frames the `predicted` ones that depend only on unchanged slots, and gives their number.
/// If `window` is of generated code, one address in it is as good as another.
#[inline(always)]
pub(super) fn confirm<const WORD: usize>(
    stack: &Stack<'_, WORD>,
    window: &Window,
    predicted: &[Entry],
    frames: &mut [Frame],
    count: usize,
) -> usize {
    let plain = by_sp(&stack.words, predicted, &mut frames[count..]);
    match &predicted[plain..] {
        rest @ [next, ..] if next.frame.via.follows_pointer() => {
            let (before, frames) = frames.split_at_mut(count + plain);
            plain + by_any_rule(stack, window, before, rest, frames)
        }
        _ => plain,
    }
}

/// Goes as far as the rules need only sp, which in most programs is all the way.
#[inline(never)]
fn by_sp<const WORD: usize>(
    words: &Words<'_, WORD>,
    predicted: &[Entry],
    frames: &mut [Frame],
) -> usize {
    let words = *words;
    let mut count = 0;
    for (place, Entry { frame, .. }) in frames.iter_mut().zip(predicted) {
        if !frame.via.is(Kind::Sp)
            || words.return_address(frame.via.slot(frame.sp)) != Some(frame.address)
        {
            break;
        }
        *place = *frame;
        count += 1;
    }
    count
}

#[inline(never)]
fn by_any_rule<const WORD: usize>(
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
                true => last.via.saved_fp(last.sp, |slot| words.word(slot)),
                false => earlier_fp(stack, before, &predicted[..most - entries.len()]),
            };
            if words.cfa_by_pointer(rule, last.sp, false, fp) != Some(cfa) {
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
        Some(Entry { frame, .. }) => frame.via.saved_fp(frame.sp, |slot| stack.words.word(slot)),
        None => stack.fp(before),
    }
}
