//! libgcc on x86-64, while it installs the registers of an exception's handler.
//!
//! `_Unwind_RaiseException` and its kin copy the handler's registers into the slots in which they saved their own, and
//! leave by an epilogue that pops them:
//!
//! ```text
//! call uw_init_context_1       # this_context.ra = the return address
//! ...
//! call uw_install_context_1    # overwrites the slots, that of the return address too
//! ...
//! mov %rcx, %rsp; pop %rcx; jmp *%rcx       # or `ret`, without CET
//! ```
//!
//! From then on their CFI gives the handler's function as the caller, but with this frame's sp, and the walk would find that
//! function twice. Its call is mostly through the PLT, which proves nothing. But the true return address is also in
//! `this_context`, among the locals. Test: `a_return_address_that_libgcc_has_replaced_is_refused`.

use core::ops::Range;

use crate::Arch;
use crate::arch::register::x86_64::RBP;
use crate::rule::{Memory, Registers, ShortRule, read_integer};
use crate::sources::Image;

/// More than those functions have of code, and of locals.
const MAX_CODE: u64 = 2048;
const MAX_FRAME: u64 = 4096;

/// If a `function` is one of those and has its frame at `address`: whether its first call has returned.
///
/// They are the rare ones whose CFI saves rax, so a first visit's short reader leaves them to the lookup, which asks this.
pub(crate) fn has_context(
    image: Image<'_>,
    function: &Range<u64>,
    rule: &ShortRule,
    address: u64,
) -> Option<bool> {
    let size = function.end.saturating_sub(function.start);
    (image.arch() == Arch::X86_64 && size <= MAX_CODE && rule.cfa.offset_from(RBP as u8).is_some())
        .then_some(())?;
    let code = image.code(function.start).get(..size as usize)?;
    // `push %rax` and `push %rdx`, which pass the exception to the handler.
    let prologue = code.get(..64)?;
    let is_exit = |bytes: &[u8]| matches!(bytes, [0x48, 0x89, 0xcc, 0x59 | 0xc3]);
    (prologue.contains(&0x50) && prologue.contains(&0x52) && code.windows(4).any(is_exit))
        .then_some(())?;
    let before = code.get(..address.checked_sub(function.start)? as usize)?;
    Some(
        before
            .windows(5)
            .any(|bytes| matches!(bytes, [0xe8, _, _, _, 0 | 0xff])),
    )
}

/// Whether the return address of such a frame is not the one in its context. What cannot be read is left to the rule.
pub(super) fn is_replaced(registers: &Registers, memory: &dyn Memory) -> Option<bool> {
    let (sp, fp) = (registers.sp(), registers.get(RBP)?);
    (fp.checked_sub(sp)? <= MAX_FRAME).then_some(())?;
    let return_address = read_integer(memory, fp.checked_add(8)?, 8)?;
    Some(
        !(sp..fp)
            .step_by(8)
            .any(|slot| read_integer(memory, slot, 8) == Some(return_address)),
    )
}
