//! Whether a frame pointer belongs to a function further up.
//!
//! Generated code that keeps no frame pointer, as compiled Java by default, often leaves an outer
//! function's in place. Following it would give true frames with others missing between them.

use super::Walk;
use crate::Registers;
use crate::quirks::hotspot;
use crate::rule::read_integer;

/// The frame through which a binary entered generated code is scanned for skipped frames only if it is larger than
/// this. In smaller ones, stale data from earlier calls gives too many false alarms.
const MAX_PLAIN_FRAME: u64 = 192;
/// How many bytes are searched.
const MAX_SEARCH: u64 = 4096;

/// The extent of the current frame, according to its frame pointer.
#[derive(Clone, Copy)]
pub(crate) struct ClaimedFrame {
    pub sp: u64,
    pub fp: u64,
    pub cfa: u64,
    /// Whether the frame's pc is the running instruction.
    pub is_exact: bool,
    /// Bytes in an address.
    pub word: u64,
}

impl ClaimedFrame {
    /// Whether other frames seem to lie in it. `may_be_entry` says that a binary may have called the
    /// frame pointer's owner, as it calls HotSpot's `call_stub`.
    ///
    /// Any other large frame is left alone. The first tier of HotSpot's compiler makes frames of hundreds of
    /// bytes and clears none, so they hold records of earlier calls that were made with this frame pointer.
    #[inline(always)]
    pub fn holds_frames(
        self,
        may_be_entry: bool,
        read: impl Fn(u64) -> Option<u64>,
        is_generated: impl Fn(u64) -> bool,
    ) -> bool {
        let Self {
            sp,
            fp,
            cfa,
            is_exact,
            word,
        } = self;
        let (size, below_call) = (
            cfa.wrapping_sub(sp),
            hotspot::bytes_below_call(sp, fp, word, &read),
        );
        let searched = if may_be_entry && size > MAX_PLAIN_FRAME {
            size - 3 * word
        } else {
            below_call
        };
        let returns_to_generated = |slot| read(slot).is_some_and(&is_generated);
        (0..searched.min(MAX_SEARCH) / word).any(|index| {
            let slot = sp.wrapping_add(index * word);
            // A frame in between holds the frame pointer, next to a return address. Under an
            // interpreter's call, the sampled one may not have saved it yet.
            read(slot) == Some(fp) && returns_to_generated(slot.wrapping_add(word))
                || is_exact && index * word < below_call && returns_to_generated(slot)
        })
    }
}

impl Walk<'_, '_> {
    /// Whether other frames seem to lie between this one and the `caller` that its frame pointer gives.
    pub(super) fn passes_over_frames(&self, caller: &Registers) -> bool {
        let (sp, facts) = (self.registers.sp(), self.registers.arch().facts());
        let Some(fp) = facts
            .frame_record
            .and_then(|record| self.registers.slot(record.register))
        else {
            return false;
        };
        let read = |address| read_integer(self.memory, address, facts.word);
        let is_generated = |address| self.space.is_generated(address);
        let frame = ClaimedFrame {
            sp,
            fp,
            cfa: caller.sp(),
            is_exact: self.exact,
            word: facts.word.into(),
        };
        frame.holds_frames(!is_generated(caller.pc()), read, is_generated)
    }
}
