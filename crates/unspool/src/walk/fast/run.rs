//! The loop itself.

use super::confirm::confirm;
use super::history::{History, Position};
use super::rules::Rules;
use super::stack::Stack;
use crate::rule::{Kind, Packed};
use crate::walk::frame_pointer::is_outside_frame;
use crate::walk::other_stack::is_far;
use crate::{CodeAddress, End, Frame, Method};

/// Below this, and above `u64::MAX` less this, adding a packed offset could wrap.
const MARGIN: u64 = 1 << 17;

/// How far above a frame that was not predicted the stack is fetched.
const LOOKAHEAD: u64 = 512;

/// How far packed rules led.
#[derive(Clone, Copy)]
pub(crate) struct Reached {
    pub count: usize,
    /// `None` if a full step must find the last frame's caller.
    pub end: Option<End>,
    /// The end's address, or else the last frame's with its state bits.
    pub address: u64,
    /// Where the history has the callers, if it foretold them all.
    pub(super) foretold: Option<Position>,
}

#[inline(always)]
pub(super) fn is_clear_of_wrap(address: u64) -> bool {
    address.wrapping_sub(MARGIN) < u64::MAX - 2 * MARGIN
}

/// Adds to the first of the `frames`, which has the stack's registers and is at `pc`.
#[inline(always)]
pub(super) fn run<const WORD: usize>(
    rules: &mut Rules<'_>,
    history: &History,
    stack: &Stack<'_, WORD>,
    frames: &mut [Frame],
    pc: CodeAddress,
) -> Reached {
    let state_bits = match WORD {
        4 => stack.registers.arch().facts().state_bits,
        _ => 0,
    };
    let (mut count, mut sp) = (1, frames[0].sp);
    let (mut rule, mut pc) = (rules.at(pc), pc.address());
    let mut foretold = None;
    let (end, address) = loop {
        let (cfa, caller) = if rule.is(Kind::Sp) {
            let cfa = rule.cfa(sp);
            (cfa, stack.words.return_address(rule.slot(cfa)))
        } else if rule.is(Kind::Root) {
            break (Some(End::Root), pc & !state_bits);
        } else if rule.is(Kind::StackSwitch) {
            break (Some(End::StackSwitch), pc & !state_bits);
        } else if let Some(step) = by_register(rules, stack, rule, &frames[..count]) {
            step
        } else {
            break (None, pc);
        };
        if WORD == 4 && cfa > u32::MAX.into() {
            break (None, pc);
        }
        let Some(caller) = caller else {
            break (Some(End::SnapshotExhausted), rule.slot(cfa));
        };
        let Some(frame) = frames.get_mut(count) else {
            break (None, pc);
        };
        *frame = Frame {
            address: caller & !state_bits,
            sp: cfa,
            via: rule,
        };

        // Frames do not keep the state bits, which a prediction would have to check.
        if state_bits == 0
            && let Some((position, predicted)) = history.callers(rules.windows, caller, cfa)
        {
            // An earlier walk accepted this address, so it needs no second look.
            foretold = (count == 1).then_some(position);
            let confirmed = confirm(stack, rules.windows.last(), predicted, frames, count + 1);
            count += 1 + confirmed;
            Frame {
                address: pc,
                sp,
                ..
            } = frames[count - 1];
            rule = match predicted.get(confirmed).map(|entry| entry.frame.via) {
                Some(next) if next.is_rule() => next,
                _ => rules.at(CodeAddress::Return(pc)),
            };
            continue;
        }

        stack.words.prefetch::<6>(cfa.wrapping_add(LOOKAHEAD));
        rule = rules.at(CodeAddress::Return(caller));
        if rule.is(Kind::Unchecked) {
            break (None, pc);
        }
        (count, pc, sp, foretold) = (count + 1, caller, cfa, None);
    };
    Reached {
        count,
        end,
        address,
        foretold,
    }
}

/// The CFA and the caller of the last frame, under a rule that needs more than sp. `None` where a full step must
/// find them.
#[inline(never)]
fn by_register<const WORD: usize>(
    rules: &mut Rules<'_>,
    stack: &Stack<'_, WORD>,
    rule: Packed,
    frames: &[Frame],
) -> Option<(u64, Option<u64>)> {
    let (last, registers) = (frames.last()?, stack.registers);
    if rule.is(Kind::Link) && last.is_exact() {
        let link = registers.slot(registers.arch().facts().lr?)?;
        return Some((rule.cfa(last.sp), Some(link & registers.address_bits())));
    }
    let cfa = stack
        .words
        .cfa_by_pointer(rule, last.sp, last.is_exact(), || stack.fp(frames))?;
    let caller = stack.words.return_address(rule.slot(cfa));
    let is_above = is_clear_of_wrap(cfa) && rule.slot(cfa).min(rule.fp_slot(cfa)) >= last.sp;
    let is_sound = match caller {
        Some(caller) if rule.is_by(Method::FramePointer) => {
            let read = |slot| stack.words.word(slot);
            !(last.is_exact() && is_outside_frame(registers, read, rules.space)
                || rules.call_stays_in_module(caller))
        }
        Some(_) => true,
        // A full step tells a snapshot that is too small from a CFA on another stack.
        None => !rule.is_by(Method::FramePointer) && !is_far(last.sp, rule.slot(cfa)),
    };
    (is_above && is_sound).then_some((cfa, caller))
}
