//! The loop itself.

use core::hint::select_unpredictable;

use super::confirm::{confirm, last_fp_slot};
use super::history::Prediction;
use super::packed::{Kind, Packed};
use super::rules::Rules;
use super::stack::Stack;
use super::windows::Window;
use super::{Done, Handover};
use crate::{CodeAddress, End, Frame, Method, Registers, Snapshot};

/// Stands for the address of a frame pointer that no frame has saved yet.
const IN_REGISTER: u64 = 0;
/// Below this, and above `u64::MAX` less this, adding a packed offset could wrap.
const MARGIN: u64 = 1 << 17;

/// How far above a frame that was not predicted the stack is fetched.
const LOOKAHEAD: u64 = 512;

/// Where a walk stands.
#[derive(Clone, Copy)]
struct Cursor<'a, const WORD: usize> {
    registers: &'a Registers,
    stack: Stack<'a, WORD>,
    count: usize,
    sp: u64,
    /// Where the frame pointer was last saved. Most frames never need it, so it is not loaded.
    fp_at: u64,
}

impl<const WORD: usize> Cursor<'_, WORD> {
    #[inline(always)]
    fn fp(&self) -> Option<u64> {
        match self.fp_at {
            IN_REGISTER => self.registers.slot(self.registers.arch().facts().fp),
            slot => self.stack.word(slot),
        }
    }

    /// Whether the slots under a pointed CFA lie above sp.
    #[inline(always)]
    fn is_above(&self, rule: Packed, cfa: u64) -> bool {
        is_clear_of_wrap(cfa) & (rule.slot(cfa).min(rule.fp_slot(cfa)) >= self.sp)
    }

    #[inline(always)]
    fn advance(&mut self, cfa: u64, rule: Packed) {
        self.fp_at = select_unpredictable(rule.saves_fp(), rule.fp_slot(cfa), self.fp_at);
        (self.sp, self.count) = (cfa, self.count + 1);
    }

    /// Moves past frames that are known to be true.
    #[inline(always)]
    fn pass(&mut self, frames: &[Frame]) {
        let Some(last) = frames.last() else { return };
        (self.sp, self.count) = (last.sp, self.count + frames.len());
        self.fp_at = last_fp_slot(frames).unwrap_or(self.fp_at);
    }
}

#[inline(always)]
fn is_clear_of_wrap(address: u64) -> bool {
    address.wrapping_sub(MARGIN) < u64::MAX - 2 * MARGIN
}

/// Adds to the first `count` frames, the last of which has these registers.
#[inline(always)]
pub(super) fn run<const WORD: usize>(
    rules: &mut Rules<'_>,
    prediction: Prediction<'_>,
    registers: &Registers,
    snapshot: Snapshot<'_>,
    frames: &mut [Frame],
    count: usize,
) -> Result<Done, Handover> {
    let state_bits = if WORD == 4 {
        registers.arch().facts().state_bits
    } else {
        0
    };
    // Frames do not keep the state bits, which a prediction would have to check.
    let mut predicted = if state_bits == 0 {
        prediction.frames
    } else {
        &[]
    };
    let last = frames[count - 1];
    let mut at = Cursor::<WORD> {
        registers,
        stack: Stack::new(snapshot, registers.address_bits()),
        count,
        sp: last.sp,
        fp_at: IN_REGISTER,
    };
    // The current frame's address, with its state bits.
    let mut pc = if last.is_exact() {
        last.address
    } else {
        registers.pc()
    };

    // These loads would otherwise each wait for the one before.
    at.stack.prefetch::<12>(at.sp);
    let mut window = Window::default();
    let end = snapshot
        .address()
        .saturating_add(snapshot.bytes().len() as u64);
    let mut rule = match last.is_exact() {
        _ if !is_clear_of_wrap(at.sp) || !is_clear_of_wrap(end) => Packed::FULL,
        true => rules.at(CodeAddress::Exact(pc), &mut window),
        false => rules.at(CodeAddress::Return(pc), &mut window),
    };
    let done = |count, end, address| {
        Ok(Done {
            count,
            end,
            address,
        })
    };
    loop {
        let is_exact = at.count == count && last.is_exact();
        let (cfa, caller);
        if rule.is(Kind::Sp) {
            cfa = rule.cfa(at.sp);
            caller = at.stack.return_address(rule.slot(cfa));
        } else if let Some(pointed) = at.stack.pointed_cfa(rule, at.sp, is_exact, || at.fp()) {
            (cfa, caller) = (pointed, at.stack.return_address(rule.slot(pointed)));
            let is_sound = |caller| window.holds(caller) || !rules.is_closed_call(caller);
            if !at.is_above(rule, cfa)
                || rule.is_by(Method::FramePointer) && !caller.is_some_and(is_sound)
            {
                break;
            }
        } else if rule.is(Kind::Link) && is_exact {
            let Some(link) = registers
                .arch()
                .facts()
                .lr
                .and_then(|lr| registers.slot(lr))
            else {
                break;
            };
            (cfa, caller) = (rule.cfa(at.sp), Some(link & registers.address_bits()));
        } else if rule.is(Kind::Root) {
            return done(at.count, End::Root, pc & !state_bits);
        } else if rule.is(Kind::StackSwitch) {
            return done(at.count, End::StackSwitch, pc & !state_bits);
        } else {
            break;
        }
        if WORD == 4 && cfa > u32::MAX.into() {
            break;
        }
        let Some(caller) = caller else {
            return done(at.count, End::SnapshotExhausted, rule.slot(cfa));
        };
        let Some(frame) = frames.get_mut(at.count) else {
            break;
        };
        *frame = Frame {
            address: caller & !state_bits,
            sp: cfa,
            via: rule,
        };

        while let [first, rest @ ..] = predicted
            && first.sp < cfa
        {
            predicted = rest;
        }
        if let [first, rest @ ..] = predicted
            && (first.sp ^ cfa) | (first.address ^ caller) == 0
            && first.via.steps()
        {
            // An earlier walk accepted this address, so it needs no second look.
            at.advance(cfa, rule);
            let count = confirm(&{ at.stack }, rest, cfa, at.fp()).min(frames.len() - at.count);
            let confirmed;
            (confirmed, predicted) = rest.split_at(count);
            frames[at.count..][..count].copy_from_slice(confirmed);
            pc = confirmed.last().unwrap_or(first).address;
            if predicted.is_empty() && prediction.complete {
                return done(at.count + count, End::Root, pc);
            }
            at.pass(confirmed);
            rule = rules.at(CodeAddress::Return(pc), &mut window);
            continue;
        }

        at.stack.prefetch::<6>(cfa.wrapping_add(LOOKAHEAD));
        let next = rules.at(CodeAddress::Return(caller), &mut window);
        if next.is(Kind::Doubtful) {
            break;
        }
        at.advance(cfa, rule);
        (pc, rule) = (caller, next);
    }
    Err(Handover {
        count: at.count,
        pc,
        sp: at.sp,
        fp: at.fp(),
    })
}
