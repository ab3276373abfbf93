//! Whether a table's row is false at a sampled or interrupted instruction.
//!
//! Inline assembly moves sp and the compiler's CFI does not know; hand-written CFI is an instruction early or late,
//! or has no rows. The wrong slot then often holds an old return address, which passes every other test. Reading
//! the code at each new pc would double the cost of a first visit, so that return address decides how much is read.
//! Test: `false_cfi_leads_to_no_old_return_address`.

use core::ops::Range;

use super::Lookup;
use crate::module::Site;
use crate::quirks;
use crate::rule::{CodeAddress, FunctionTag, ShortRule};
use crate::sources::code::{Run, follow_sp};

/// How far the code after a pc is compared with the table. The values are bits, for a set of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CrossCheck {
    /// The caller made an indirect call, so the call check is inconclusive.
    Short = 1,
    /// It called another function, whose jumps cannot be followed.
    Long = 2,
}

impl CrossCheck {
    pub const ALL_BITS: u8 = 3;

    /// The check that the row of a `function` needs, given the function that its caller `called`. A return address
    /// that is `in_register` is right even if the CFA is wrong, so a matching call does not validate the row.
    #[inline(always)]
    pub fn needed(function: FunctionTag, in_register: bool, called: FunctionTag) -> Option<Self> {
        match called {
            _ if called == function => in_register.then_some(Self::Short),
            FunctionTag::ANY => Some(Self::Short),
            _ => Some(Self::Long),
        }
    }

    fn instructions(self) -> u32 {
        match self {
            Self::Short => 12,
            Self::Long => 128,
        }
    }
}

/// What the code after a pc says of its row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fit {
    Good,
    /// It loads sp from elsewhere, as `swapcontext` does, and the table does not say so.
    Unclear,
    /// It moves sp, and the table's CFA offset does not follow.
    Bad,
}

impl Lookup {
    /// Follows sp from a pc whose row puts the CFA `offset` above it, and compares it with the row where it stops.
    /// `row` has module addresses that are known to share the row, which spares a search. It changes no result.
    #[inline(never)]
    pub fn cross_check(
        &mut self,
        site: &Site<'_>,
        offset: i32,
        row: Range<u64>,
        check: CrossCheck,
    ) -> Fit {
        let (main, facts) = (site.main.image(), site.main.arch().facts());
        let (stop, moved) = match follow_sp(main, site.stripped(), check.instructions()) {
            None => return Fit::Good,
            Some(Run::Returned(moved)) => {
                return if moved == offset { Fit::Good } else { Fit::Bad };
            }
            Some(Run::Reached(stop, moved)) if quirks::hands_over_frame(main, stop, moved) => {
                return Fit::Good;
            }
            Some(Run::Reached(stop, moved)) => (stop, Ok(offset.wrapping_sub(moved))),
            Some(Run::Lost { address, is_added }) => (address, Err(is_added)),
        };
        if row.contains(&stop) && moved == Ok(offset) {
            return Fit::Good;
        }
        // As a return address, which spares the table a search for epilogues.
        let during = CodeAddress::Return(stop.wrapping_add(1 + facts.state_bits));
        let row = main.row::<ShortRule>(&mut self.scratch, during);
        let row = row.or_else(|| site.walked_image().row(&mut self.scratch, during));
        match (
            row.and_then(|row| row.rule.ok()?.cfa.offset_from(facts.sp)),
            moved,
        ) {
            (None, _) => Fit::Good,
            (Some(there), Ok(expected)) if there == expected => Fit::Good,
            (Some(_), Ok(_)) => Fit::Bad,
            // The code adds to sp, but the CFI says that the frame is empty.
            (Some(there), Err(true)) if there == facts.entry_cfa() => Fit::Bad,
            (Some(_), Err(_)) => Fit::Unclear,
        }
    }
}
