//! The outer loop. It handles what the inner one cannot: cache misses, the rarer kinds of rule, and the end of the stack.

use super::cached;
use super::rules::Rules;
use super::stack::{Stack, is_above, is_clear_of_wrap, skips_frames};
use crate::lookup::CrossCheck;
use crate::rule::{Kind, Packed};
use crate::walk::other_stack::is_far;
use crate::{CodeAddress, End, Frame, Method};

/// Where the fast path stopped.
#[derive(Clone, Copy)]
pub(crate) struct Reached {
    pub count: usize,
    /// `None` if a full step must find the last frame's caller.
    pub end: Option<End>,
    /// The end's address, or else the last frame's with its state bits.
    pub address: u64,
}

impl Reached {
    pub(super) fn nothing(start: CodeAddress) -> Self {
        Self {
            count: 1,
            end: None,
            address: start.address(),
        }
    }
}

/// Adds to the first of the `frames`, which has the stack's registers and is at `start`.
#[inline(always)]
pub(super) fn run<const WORD: usize>(
    rules: &mut Rules<'_>,
    stack: &Stack<'_, WORD>,
    frames: &mut [Frame],
    start: CodeAddress,
) -> Reached {
    let state_bits = match WORD {
        4 => stack.registers.arch().facts().state_bits,
        _ => 0,
    };
    let first = rules.at(start, None);
    let (mut count, mut pc, mut rule) = (1, start.address(), first);
    let (end, address) = loop {
        let is_plain = rule.is(Kind::Sp) || rule.is_trusted_fp() || rule.is(Kind::Fp) && count > 1;
        // Frames do not keep the state bits, which the inner loop would need.
        if state_bits == 0 && stack.memory.is_none() && is_plain {
            let before = count;
            (count, rule) = cached::run(rules.caches, stack, frames, count, rule);
            pc = frames[count - 1].address;
            if rule.is(Kind::Uncached) {
                rule = rules.of_caller(pc, frames[count - 1].via);
            }
            if rule.is(Kind::Root) {
                break (Some(End::Root), pc);
            } else if rule.is(Kind::Unchecked) {
                (count, rule) = (count - 1, frames[count - 1].via);
                break (None, frames[count - 1].address);
            } else if count > before {
                continue;
            }
        }
        let (cfa, caller) = if rule.is(Kind::Root) {
            break (Some(End::Root), pc & !state_bits);
        } else if rule.is(Kind::Sp) {
            let cfa = rule.cfa(frames[count - 1].sp);
            (cfa, stack.return_address(rule.slot(cfa)))
        } else if rule.is(Kind::StackSwitch) && stack.memory.is_none() {
            break (Some(End::StackSwitch), pc & !state_bits);
        } else if let Some(step) = by_register(stack, rule, &frames[..count]) {
            step
        } else {
            break (None, pc);
        };
        if WORD == 4 && cfa > u32::MAX.into() {
            break (None, pc);
        }
        let Some(caller) = caller else {
            match is_clear_of_wrap(rule.slot(cfa)) {
                true => break (Some(End::SnapshotExhausted), rule.slot(cfa)),
                false => break (None, pc),
            }
        };
        let next = rules.of_caller(caller, rule);
        if next.is(Kind::Unchecked) {
            break (None, pc);
        }
        let Some(frame) = frames.get_mut(count) else {
            // The first rule has yet to be checked.
            match count {
                1 => break (None, pc),
                _ => break (Some(End::DepthLimit), pc & !state_bits),
            }
        };
        *frame = Frame {
            address: caller & !state_bits,
            sp: cfa,
            via: rule,
        };
        (count, pc, rule) = (count + 1, caller, next);
    };
    // Only the first rule can be subject to the cross-check, which depends on the second.
    if start.is_exact() && first.pending() != 0 && count > 1 {
        let second = frames[..count].get(2).map_or(rule, |frame| frame.via);
        if !is_checked(rules, start.address(), first, second) {
            return Reached::nothing(start);
        }
    }
    rules.memo.counters.fast_frames += count as u64 - 1;
    Reached {
        count,
        end,
        address,
    }
}

/// Whether the `rule` at a pc needs no cross-check for a caller with the rule `next`, or passes it.
#[inline(always)]
pub(super) fn is_checked(rules: &mut Rules<'_>, pc: u64, rule: Packed, next: Packed) -> bool {
    match CrossCheck::needed(rule.function(), rule.is(Kind::Link), next.called()) {
        Some(check) if rule.pending() & check as u8 != 0 => rules.passes(pc, rule, check),
        _ => true,
    }
}

/// The CFA and the caller of the last frame, under a rule that needs more than sp. `None` where a full step must
/// find them.
#[inline(always)]
fn by_register<const WORD: usize>(
    stack: &Stack<'_, WORD>,
    rule: Packed,
    frames: &[Frame],
) -> Option<(u64, Option<u64>)> {
    let (cfa, registers) = (cfa_by_register(stack, rule, frames)?, stack.registers);
    if rule.is(Kind::Link) {
        let link = registers.slot(registers.arch().facts().lr?)?;
        return Some((cfa, Some(link & registers.address_bits())));
    }
    let caller = stack.return_address(rule.slot(cfa));
    is_plausible(stack, rule, frames.last()?, cfa, caller.is_some()).then_some((cfa, caller))
}

/// The CFA alone.
#[inline(always)]
pub(super) fn cfa_by_register<const WORD: usize>(
    stack: &Stack<'_, WORD>,
    rule: Packed,
    frames: &[Frame],
) -> Option<u64> {
    let last = frames.last()?;
    let cfa = if rule.is(Kind::Fp) {
        rule.cfa(stack.fp(frames)?)
    } else if rule.is(Kind::Indirect) {
        stack.word(rule.cfa(last.sp))?.wrapping_add(WORD as u64)
    } else {
        return (rule.is(Kind::Link) && last.is_exact()).then(|| rule.cfa(last.sp));
    };
    // With all memory at hand, a full step tells a large frame from another stack.
    (stack.memory.is_none() || !is_far(last.sp, cfa)).then_some(cfa)
}

/// Whether a `cfa` that came from a pointer can be this frame's. `has_caller` says that its return address could be read.
#[inline(always)]
pub(super) fn is_plausible<const WORD: usize>(
    stack: &Stack<'_, WORD>,
    rule: Packed,
    frame: &Frame,
    cfa: u64,
    has_caller: bool,
) -> bool {
    match (rule.is_by(Method::FramePointer), has_caller) {
        _ if !is_above(rule, cfa, frame.sp) => false,
        (true, true) => is_own_frame_pointer(stack, rule, frame, cfa),
        (false, true) => true,
        // A full step tells a snapshot that is too small from garbage, or a CFA on another stack.
        (true, false) => false,
        (false, false) => !is_far(frame.sp, rule.slot(cfa)),
    }
}

#[inline(never)]
fn is_own_frame_pointer<const WORD: usize>(
    stack: &Stack<'_, WORD>,
    rule: Packed,
    frame: &Frame,
    cfa: u64,
) -> bool {
    !skips_frames::<WORD>(rule, frame.sp, cfa, frame.is_exact(), |slot| {
        stack.word(slot)
    })
}
