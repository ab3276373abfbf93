//! The loop itself.

use super::cache::Table;
use super::history::LastTrace;
use super::rules::Rules;
use super::stack::{Stack, Words};
use super::windows::Window;
use crate::lookup::CrossCheck;
use crate::rule::{Kind, Packed};
use crate::walk::frame_pointer::ClaimedFrame;
use crate::walk::other_stack::is_far;
use crate::{CodeAddress, End, Frame, Method};

/// Below this, and above `u64::MAX` less this, adding a packed offset could wrap.
const MARGIN: u64 = 1 << 17;

/// How far above a frame that was not predicted the stack is fetched.
const LOOKAHEAD: u64 = 640;

/// How many new frames are remembered even if none was foretold.
const KEPT: usize = 8;

/// How far packed rules led.
#[derive(Clone, Copy)]
pub(crate) struct Reached {
    pub count: usize,
    /// `None` if a full step must find the last frame's caller.
    pub end: Option<End>,
    /// The end's address, or else the last frame's with its state bits.
    pub address: u64,
}

#[inline(always)]
pub(super) fn is_clear_of_wrap(address: u64) -> bool {
    address.wrapping_sub(MARGIN) < u64::MAX - 2 * MARGIN
}

/// Adds to the first of the `frames`, which has the stack's registers and is at `pc`.
#[inline(always)]
pub(super) fn run<const WORD: usize>(
    rules: &mut Rules<'_>,
    last: &mut LastTrace,
    stack: Stack<'_, WORD>,
    frames: &mut [Frame],
    pc: CodeAddress,
) -> Reached {
    let state_bits = match WORD {
        4 => stack.registers.arch().facts().state_bits,
        _ => 0,
    };
    let (mut count, mut sp, mut window) =
        (1, frames[0].sp, rules.caches.first_window(rules.context));
    let (mut rule, mut pc) = (rules.at(&mut window, pc), pc.address());
    rules.caches.set_first_window(window);
    // Where the frames last joined the earlier trace, in each of the two, and how many more that foretold.
    let (mut joined, mut position, mut confirmed) = (0, 0, 0);
    let (end, address) = loop {
        let (cfa, caller) = if rule.is(Kind::Sp) {
            let cfa = rule.cfa(sp);
            (cfa, stack.words.return_address(rule.slot(cfa)))
        } else if rule.is(Kind::Root) {
            break (Some(End::Root), pc & !state_bits);
        } else if rule.is(Kind::StackSwitch) {
            break (Some(End::StackSwitch), pc & !state_bits);
        } else if let Some(step) = by_register(rules, &stack, rule, &frames[..count]) {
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
        let next = rules.at(&mut window, CodeAddress::Return(caller));
        if next.is(Kind::Unchecked)
            || rule.passed() != CrossCheck::ALL_BITS && !is_checked(rules, pc, rule, next)
        {
            break (None, pc);
        }
        (count, pc, sp, rule) = (count + 1, caller, cfa, next);

        // Frames do not keep the state bits, which the inner loop and a prediction would need.
        if state_bits != 0 {
            continue;
        }
        let mut found = last.find(caller, cfa);
        if found.is_none() {
            let inner = Cached {
                calls: rules.caches.calls(),
                window,
                last,
                words: stack.words,
            };
            (count, rule) = inner.run(frames, count, rule);
            found = last.find(frames[count - 1].address, frames[count - 1].sp);
        }
        if let Some(found) = found {
            (joined, position) = (count - 1, found);
            (confirmed, rule) = last.confirm(found, &stack, frames, count);
            count += confirmed;
            rules.memo.counters.predicted_frames += confirmed as u64;
        }
        Frame {
            address: pc,
            sp,
            ..
        } = frames[count - 1];
    };
    // New frames are kept in proportion to those that were foretold, so stacks that never repeat cost little.
    if joined > 0 && joined + confirmed + 1 == count {
        last.replace_up_to(
            position,
            &frames[joined.saturating_sub(KEPT + confirmed) + 1..=joined],
        );
    } else if count > 1 {
        last.replace(
            &frames[count.saturating_sub(2 * KEPT + confirmed).max(1)..count],
            rule,
        );
    }
    rules.memo.counters.fast_frames += count as u64 - 1;
    Reached {
        count,
        end,
        address,
    }
}

/// What the inner loop reads.
struct Cached<'a, const WORD: usize> {
    calls: Table<'a>,
    window: Window,
    last: &'a LastTrace,
    words: Words<'a, WORD>,
}

impl<const WORD: usize> Cached<'_, WORD> {
    /// Adds to the first `count` of the `frames`, the last of which has this `rule`, as long as all goes as it mostly
    /// does: the caller is in the same module, and its rule is cached. It stops at a frame that the last trace has.
    /// Gives the new count and rule.
    ///
    /// It is the outer loop less every other case, in a function of its own so that it fits the registers.
    #[inline(never)]
    fn run(self, frames: &mut [Frame], count: usize, mut rule: Packed) -> (usize, Packed) {
        let Self {
            calls,
            window,
            last,
            words,
        } = self;
        let (inner, outer) = frames.split_at_mut(count);
        let Some(&Frame {
            mut sp, mut via, ..
        }) = inner.last()
        else {
            return (count, rule);
        };
        let (total, mut places) = (count + outer.len(), outer.iter_mut());
        while places.len() > 0 {
            let cfa = match rule.is(Kind::Sp) {
                true => Some(rule.cfa(sp)),
                false
                    if rule.is(Kind::Fp) && !rule.is_by(Method::FramePointer) && via.saves_fp() =>
                {
                    let cfa = via
                        .saved_fp(sp, |slot| words.word(slot))
                        .map(|fp| rule.cfa(fp));
                    cfa.filter(|&cfa| is_above(rule, cfa, sp))
                }
                false => None,
            };
            let Some(cfa) = cfa.filter(|&cfa| WORD == 8 || cfa <= u32::MAX.into()) else {
                break;
            };
            let Some(address) = words
                .return_address(rule.slot(cfa))
                .filter(|&address| window.holds(address))
            else {
                break;
            };
            let Some(next) = calls
                .get(window.key(address))
                .filter(|next| !next.is(Kind::Unchecked))
            else {
                break;
            };
            let Some(place) = places.next() else { break };
            *place = Frame {
                address,
                sp: cfa,
                via: rule,
            };
            (sp, via, rule) = (cfa, rule, next);
            if last.find(address, cfa).is_some() {
                break;
            }
            words.prefetch::<2>(cfa.wrapping_add(LOOKAHEAD));
        }
        (total - places.len(), rule)
    }
}

/// Whether a CFA that came from a pointer has all the rule's slots at or above `sp`.
#[inline(always)]
fn is_above(rule: Packed, cfa: u64, sp: u64) -> bool {
    is_clear_of_wrap(cfa) && rule.slot(cfa).min(rule.fp_slot(cfa)) >= sp
}

/// Whether the `rule` at a pc needs no cross-check for a caller with the rule `next`, or passes it.
#[inline(always)]
fn is_checked(rules: &mut Rules<'_>, pc: u64, rule: Packed, next: Packed) -> bool {
    match CrossCheck::needed(rule.function(), rule.is(Kind::Link), next.function()) {
        Some(check) if rule.passed() & check as u8 == 0 => rules.passes(pc, rule, check),
        _ => true,
    }
}

/// The CFA and the caller of the last frame, under a rule that needs more than sp. `None` where a full step must
/// find them.
#[inline(always)]
fn by_register<const WORD: usize>(
    rules: &mut Rules<'_>,
    stack: &Stack<'_, WORD>,
    rule: Packed,
    frames: &[Frame],
) -> Option<(u64, Option<u64>)> {
    let (last, registers) = (frames.last()?, stack.registers);
    let cfa = if rule.is(Kind::Fp) {
        rule.cfa(stack.fp(frames)?)
    } else if rule.is(Kind::Indirect) {
        stack
            .words
            .word(rule.cfa(last.sp))?
            .wrapping_add(WORD as u64)
    } else if rule.is(Kind::Link) && last.is_exact() {
        let link = registers.slot(registers.arch().facts().lr?)?;
        return Some((rule.cfa(last.sp), Some(link & registers.address_bits())));
    } else {
        return None;
    };
    let caller = stack.words.return_address(rule.slot(cfa));
    let is_sound = match caller {
        _ if !is_above(rule, cfa, last.sp) => false,
        Some(caller) if rule.is_by(Method::FramePointer) => {
            is_own_frame_pointer(rules, *stack, rule, last, cfa, caller)
        }
        Some(_) => true,
        // A full step tells a snapshot that is too small from garbage, or a CFA on another stack.
        None => !rule.is_by(Method::FramePointer) && !is_far(last.sp, rule.slot(cfa)),
    };
    is_sound.then_some((cfa, caller))
}

/// Whether nothing suggests that the frame pointer of generated code, which gave this `cfa`, is an outer function's.
#[inline(never)]
fn is_own_frame_pointer<const WORD: usize>(
    rules: &mut Rules<'_>,
    stack: Stack<'_, WORD>,
    rule: Packed,
    frame: &Frame,
    cfa: u64,
    caller: u64,
) -> bool {
    let read = |slot| stack.words.word(slot);
    let (sp, fp, is_exact) = (frame.sp, cfa.wrapping_sub(rule.cfa(0)), frame.is_exact());
    // Any address may be generated code, for all that is known here.
    let holds_frames = ClaimedFrame {
        sp,
        fp,
        cfa,
        is_exact,
        word: WORD as u64,
    }
    .holds_frames(true, read, |_| true);
    !(holds_frames || rules.call_stays_in_module(caller))
}
