//! Where LLVM's CFI is false on architectures with a link register. Tests: the clang runs in `emulated`.

use crate::Arch;
use crate::rule::{Recover, ShortRule};
use crate::sources::{Image, Row, Validity};

/// LLVM long described a function only as it is at its calls, with no rows for the epilogue and the
/// prologue's rows all at its end. For ARM it mostly still does.
pub(super) fn describes_only_calls<R>(row: &Row<R>) -> bool {
    row.validity == Validity::NoEpilogue
}

/// Whether the rule at `pc` looks for the return address in the link register after what may be a call.
///
/// On ARM, LLVM does not save lr in a function that never returns, and its CFI does not say that lr is
/// lost. The rule would give the function as its own caller.
pub(crate) fn has_lost_link_register(
    image: Image<'_>,
    pc: u64,
    function_start: u64,
    rule: &ShortRule,
) -> bool {
    /// How many halfwords back a call is looked for.
    const REACH: usize = 2048;
    let facts = image.arch().facts();
    let mut ends = (function_start.saturating_add(2)..=pc)
        .rev()
        .step_by(2)
        .take(REACH);
    image.arch() == Arch::Arm
        && matches!(rule.return_address, Recover::Register { register, .. } if Some(register) == facts.lr)
        && !image.code(pc).is_empty()
        && ends.any(|end| image.follows_call(end) || image.follows_call(end | facts.state_bits))
}
