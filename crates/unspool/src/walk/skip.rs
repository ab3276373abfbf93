//! Whether a frame pointer belongs to a function further up.
//!
//! Generated code that keeps no frame pointer, as compiled Java by default, often leaves an outer
//! function's in place. Following it would give true frames with others missing between them.

use super::Walk;
use crate::arch::Stack;

/// A frame is searched for others if it is larger than this. Smaller ones too often hold what
/// earlier calls left behind.
const MAX_PLAIN_FRAME: u64 = 192;
/// How many bytes are searched.
const MAX_SEARCH: u64 = 4096;

/// Whether the frame from `sp` to `cfa`, whose record is at `fp`, needs no search.
#[inline(always)]
pub(crate) fn is_plain(
    sp: u64,
    fp: u64,
    cfa: u64,
    word: u64,
    read: impl FnOnce(u64) -> Option<u64>,
) -> bool {
    cfa.wrapping_sub(sp) <= MAX_PLAIN_FRAME && below_call(sp, fp, word, read) == 0
}

/// How many bytes lie between `sp` and where the frame at `fp` says that it made a call.
///
/// During a call, HotSpot's interpreter keeps its sp two words under the frame pointer
/// (`interpreter_frame_last_sp_offset`): as an address, or in newer versions in words from there.
#[inline(always)]
fn below_call(sp: u64, fp: u64, word: u64, read: impl FnOnce(u64) -> Option<u64>) -> u64 {
    /// The words that every interpreter frame has under its frame pointer.
    const FIXED_WORDS: u64 = 8;
    let size = fp.saturating_sub(sp).saturating_sub(FIXED_WORDS * word);
    if size == 0 {
        return 0;
    }
    let noted = read(fp - 2 * word).unwrap_or(0);
    let is_relative = (-4096..0).contains(&(noted as i64));
    let at = if is_relative {
        fp.wrapping_add(noted.wrapping_mul(word))
    } else {
        noted
    };
    let below = at.wrapping_sub(sp);
    if below <= size { below } else { 0 }
}

impl Walk<'_, '_> {
    /// Whether other frames seem to lie between sp and the frame pointer's, which ends at `cfa`.
    pub(super) fn passes_over_frames(&self, cfa: u64) -> bool {
        let (sp, facts) = (self.registers.sp(), self.registers.arch().facts());
        let Some(fp) = facts
            .frame_record
            .and_then(|record| self.registers.slot(record.register))
        else {
            return false;
        };
        let (stack, word) = (
            Stack {
                memory: self.memory,
                sp,
                word_size: facts.word,
            },
            u64::from(facts.word),
        );
        let read = |address: u64| stack.word(address.wrapping_sub(sp));
        if is_plain(sp, fp, cfa, word, read) {
            return false;
        }
        let returns_to_generated = |at| {
            let mapping = stack
                .word(at)
                .and_then(|address| self.space.lookup(address));
            mapping.is_some_and(|mapping| mapping.module().is_none())
        };
        let offsets = |size: u64| (0..size.min(MAX_SEARCH)).step_by(facts.word.into());
        // A frame in between holds the frame pointer, next to a return address. Under an
        // interpreter's call, the sampled one may not have saved it yet.
        let is_record = |at| stack.word(at) == Some(fp) && returns_to_generated(at + word);
        let is_callee = |at| is_record(at) || self.exact && returns_to_generated(at);
        let size = cfa.wrapping_sub(sp);
        offsets(below_call(sp, fp, word, read)).any(is_callee)
            || size > MAX_PLAIN_FRAME && offsets(size - 3 * word).any(is_record)
    }
}
