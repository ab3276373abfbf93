//! Checks the outer frames of an earlier trace against a new snapshot.

use super::packed::Kind;
use super::stack::Stack;
use crate::Frame;

/// How many of the `predicted` frames depend only on slots that are unchanged. The frame before
/// them has this `sp` and `fp`.
///
/// The earlier walk judged each of these frames, from the same addresses, so none is judged again.
#[inline(never)] // Inside the main loop it would run out of registers.
pub(super) fn confirm<const WORD: usize>(
    stack: &Stack<'_, WORD>,
    predicted: &[Frame],
    sp: u64,
    fp: Option<u64>,
) -> usize {
    for (index, frame) in predicted.iter().enumerate() {
        let (rule, cfa) = (frame.via, frame.sp);
        if !rule.is(Kind::Sp) {
            let before = &predicted[..index];
            let fp = || last_fp_slot(before).map_or(fp, |slot| stack.word(slot));
            if stack.pointed_cfa(rule, before.last().map_or(sp, |last| last.sp), false, fp)
                != Some(cfa)
            {
                return index;
            }
        }
        if stack.return_address(rule.slot(cfa)) != Some(frame.address) {
            return index;
        }
    }
    predicted.len()
}

/// Where the frame pointer of the last of these frames is, if any of their callees saved it.
#[inline(always)]
pub(super) fn last_fp_slot(frames: &[Frame]) -> Option<u64> {
    let frame = frames.iter().rfind(|frame| frame.via.saves_fp())?;
    Some(frame.via.fp_slot(frame.sp))
}
