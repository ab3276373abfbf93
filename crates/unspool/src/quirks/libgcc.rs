//! libgcc, while it installs the registers of an exception's handler.
//!
//! `_Unwind_RaiseException` and its kin copy the handler's registers into the slots in which they saved their own, and
//! leave by an epilogue that pops them:
//!
//! ```text
//! call uw_install_context_1    # overwrites the slots, that of the return address too
//! call _Unwind_DebugHook       # an empty function, on which debuggers set a breakpoint
//! ...
//! mov %rcx, %rsp; ret
//! ```
//!
//! From the first of those calls on, their CFI gives a mixture of two frames, and the walk would find the handler's
//! function twice. The call check does not notice, as a throw goes through the PLT. But the true return address
//! is also in `this_context`, among the locals. The other registers have no second copy, so they count as lost.
//! Test: `a_throw_has_no_wrong_frame_while_its_handler_is_installed`.

use core::ops::Range;

use crate::rule::{Cfa, CodeAddress, Memory, Recover, Registers, Rule, ShortRule, read_integer};
use crate::sources::Image;

/// More bytes than the frame of any of those functions has.
const MAX_FRAME: u64 = 8192;

/// Whether the return address in a `slot` of such a frame is not the one in its context, where it follows the CFA. What
/// cannot be read is left to the rule.
pub(super) fn is_replaced(
    registers: &Registers,
    memory: &dyn Memory,
    cfa: Cfa,
    slot: i32,
) -> Option<bool> {
    let (facts, Cfa::Register { register, offset }) = (registers.arch().facts(), cfa) else {
        return None;
    };
    let read =
        |address| read_integer(memory, address, facts.word).map(|it| it & !facts.signature_bits);
    let cfa = registers.slot(register)?.wrapping_add_signed(offset.into());
    let context = [Some(cfa), Some(read(cfa.wrapping_add_signed(slot.into()))?)];
    let mut locals = (registers.sp()..cfa.min(registers.sp().saturating_add(MAX_FRAME)))
        .step_by(facts.word.into());
    Some(!locals.any(|at| [at, at.wrapping_add(facts.word.into())].map(read) == context))
}

pub(super) fn without_saved_registers(rule: &ShortRule) -> Rule {
    let mut rule = Rule::new(rule.cfa, rule.return_address);
    rule.registers.fill(Recover::Undefined);
    rule
}

#[cfg(not(feature = "analysis"))]
pub(super) fn installs_handler(_: Image<'_>, _: &Range<u64>, _: CodeAddress) -> bool {
    false
}

/// Whether an address lies between the call before that of the hook and the exit from its `function`.
#[cfg(feature = "analysis")]
#[cold]
pub(super) fn installs_handler(image: Image<'_>, function: &Range<u64>, at: CodeAddress) -> bool {
    use crate::sources::code::Program;
    use crate::sources::code::ir::{Flow, Position};
    /// More instructions than any of those functions has.
    const MAX_LENGTH: usize = 1024;

    let (Some(program), at) = (Program::new(image), image.instruction(at)) else {
        return false;
    };
    let is_hook = |callee| {
        let mut all = program.instructions(callee).take(4).map(|it| it.1);
        let first =
            all.find(|it| it.writes() != 0 || !matches!(it.flow, Flow::Next | Flow::Padding));
        first.is_some_and(|it| matches!(it.flow, Flow::Return(..)))
    };
    let (mut last_call, mut begins) = (u64::MAX, u64::MAX);
    for (_, it) in program
        .instructions(Position::at(function.start))
        .take(MAX_LENGTH)
    {
        match it.flow {
            Flow::Call(callee) if is_hook(callee) => begins = last_call,
            Flow::Call(_) => last_call = it.next.address,
            Flow::Return(..) | Flow::JumpTo(_) if it.next.address <= at => begins = u64::MAX,
            Flow::Return(..) | Flow::JumpTo(_) => break,
            _ if it.next.address >= function.end => break,
            _ => {}
        }
    }
    // A return address is looked up in the last byte of its call.
    begins - 1 <= at
}
