//! Checks the outer frames of an earlier trace against a new snapshot.

use core::hint::select_unpredictable;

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
    let mut saver = last;
    let mut entries = predicted[..most].iter();
    for place in &mut frames[..most] {
        let frame = &entries.as_slice()[0].frame;
        let (rule, cfa) = (frame.via, frame.sp);
        let Some(address) = words.return_address(rule.slot(cfa)) else {
            break;
        };
        if !rule.is(Kind::Sp) {
            let fp = || match saver.via.saves_fp() {
                true => words.word(saver.via.fp_slot(saver.sp)),
                false => stack.fp_out_of_line(before),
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
        saver = select_unpredictable(rule.saves_fp(), frame, saver);
        last = frame;
        entries.next();
    }
    most - entries.len()
}
