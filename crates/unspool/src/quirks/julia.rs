//! Julia: its jitdump has the place of each function, and zeros for its code.
//!
//! The frame pointer serves in the body. But before `push %rbp; mov %rsp, %rbp` and at the `ret` it is the caller's, and
//! would skip that caller. In a small recursive function a quarter of the samples are there.

use crate::CodeAddress;
use crate::rule::{Cfa, Rule};
use crate::sources::Image;

/// The rule at a function's first instruction and, on x86, at two others that its bounds give away.
pub(crate) fn edge_rule(image: Image<'_>, address: CodeAddress) -> Option<Rule> {
    let (pc, arch) = (address.address(), image.arch());
    if !address.is_exact() || !image.code(pc).is_empty() || !image.is_generated() {
        return None;
    }
    let (function, facts) = (image.function(pc)?, arch.facts());
    let mut rule = Rule::at_entry(facts);
    match pc.checked_sub(function.address)? {
        0 => {}
        // The only instruction of one byte that ends a function is `ret`, and that begins one, `push`.
        offset if arch.is_x86() && offset + 1 == function.size => {}
        1 if arch.is_x86() => {
            rule.cfa = Cfa::Register {
                register: facts.sp,
                offset: 2 * i32::from(facts.word),
            };
        }
        _ => return None,
    }
    Some(rule)
}
