//! The loop itself.

use super::packed::{Kind, Packed};
use super::rules::Rules;
use super::stack::Stack;
use super::windows::Window;
use super::{Done, Handover};
use crate::walk::step::MAX_PLAIN_FRAME;
use crate::{CodeAddress, End, Frame, Method, Registers, Snapshot};

/// Stands for the address of a frame pointer that no frame has saved yet.
const IN_REGISTER: u64 = 0;
/// Below this, and above `u64::MAX` less this, adding a packed offset could wrap.
const MARGIN: u64 = 1 << 17;

/// Where a walk stands.
#[derive(Clone, Copy)]
struct Cursor<'a, const WORD: usize> {
    stack: Stack<'a, WORD>,
    count: usize,
    /// With its state bits.
    pc: u64,
    sp: u64,
    /// Where the frame pointer was last saved. Most frames never need it, so it is not loaded.
    fp_at: u64,
    first_fp: Option<u64>,
}

impl<const WORD: usize> Cursor<'_, WORD> {
    #[inline(always)]
    fn fp(&self) -> Option<u64> {
        if self.fp_at == IN_REGISTER {
            self.first_fp
        } else {
            self.stack.word(self.fp_at)
        }
    }

    /// The CFA of a frame whose rule is of kind `Fp`, if its slots lie above sp.
    #[inline(always)]
    fn cfa_by_fp(&self, rule: Packed) -> Option<u64> {
        let cfa = self.fp().filter(|&fp| is_clear_of_wrap(fp))? + u64::from(rule.offset);
        let is_plain =
            rule.method != Method::FramePointer || cfa.wrapping_sub(self.sp) <= MAX_PLAIN_FRAME;
        (slot(cfa, rule.slot.min(rule.fp_slot)) >= self.sp && is_plain).then_some(cfa)
    }

    #[inline(always)]
    fn advance(&mut self, pc: u64, cfa: u64, rule: Packed) {
        self.fp_at = if rule.fp_slot == 0 {
            self.fp_at
        } else {
            slot(cfa, rule.fp_slot)
        };
        (self.pc, self.sp, self.count) = (pc, cfa, self.count + 1);
    }

    #[inline(always)]
    fn handover(&self) -> Handover {
        Handover {
            count: self.count,
            pc: self.pc,
            sp: self.sp,
            fp: self.fp(),
        }
    }

    /// Takes over the frames that followed this one in an earlier trace, for as long as every slot
    /// that they depend on is unchanged.
    #[inline(always)]
    fn confirm(&mut self, predicted: &[Frame], address_bits: u64, frames: &mut [Frame]) -> usize {
        let before = self.count;
        for (expected, frame) in predicted.iter().zip(&mut frames[before..]) {
            let (rule, cfa) = (expected.via, expected.sp);
            if rule.kind != Kind::Sp && (rule.kind != Kind::Fp || self.cfa_by_fp(rule) != Some(cfa))
            {
                break;
            }
            match self.stack.word(slot(cfa, rule.slot)) {
                Some(pc) if pc & address_bits == expected.address => *frame = *expected,
                _ => break,
            }
            self.advance(expected.address, cfa, rule);
        }
        self.count - before
    }
}

#[inline(always)]
fn slot(cfa: u64, offset: i16) -> u64 {
    cfa.wrapping_add_signed(offset.into())
}

#[inline(always)]
fn is_clear_of_wrap(address: u64) -> bool {
    address.wrapping_sub(MARGIN) < u64::MAX - 2 * MARGIN
}

/// Adds to the first `count` frames, the last of which has these registers.
pub(super) fn run<const WORD: usize>(
    rules: &mut Rules<'_>,
    mut predicted: &[Frame],
    registers: &Registers,
    snapshot: Snapshot<'_>,
    frames: &mut [Frame],
    count: usize,
) -> Result<Done, Handover> {
    let facts = registers.arch().facts();
    let address_bits = registers.address_bits();
    let state_bits = if WORD == 4 { facts.state_bits } else { 0 };
    let last = frames[count - 1];
    let mut at = Cursor::<WORD> {
        stack: Stack::new(snapshot),
        count,
        pc: if last.is_exact() {
            last.address
        } else {
            registers.pc()
        },
        sp: last.sp,
        fp_at: IN_REGISTER,
        first_fp: registers.slot(facts.fp),
    };
    let end = snapshot
        .address()
        .saturating_add(snapshot.bytes().len() as u64);
    if !is_clear_of_wrap(at.sp) || !is_clear_of_wrap(end) {
        return Err(at.handover());
    }
    if state_bits != 0 {
        // Frames do not keep the state bits, which a prediction would have to check.
        predicted = &[];
    }

    let mut window = Window::default();
    let mut rule = match last.is_exact() {
        true => rules.at(CodeAddress::Exact(at.pc), &mut window),
        false => rules.at(CodeAddress::Return(at.pc), &mut window),
    };
    loop {
        let done = |end, address| {
            Ok(Done {
                count: at.count,
                end,
                address,
            })
        };
        let cfa = match rule.kind {
            Kind::Sp => at.sp + u64::from(rule.offset),
            Kind::Fp => at.cfa_by_fp(rule).ok_or_else(|| at.handover())?,
            Kind::Link if at.count == count && last.is_exact() => at.sp + u64::from(rule.offset),
            Kind::Root => return done(End::Root, at.pc & !state_bits),
            Kind::StackSwitch => return done(End::StackSwitch, at.pc & !state_bits),
            _ => return Err(at.handover()),
        };
        if WORD == 4 && cfa > u32::MAX.into() {
            return Err(at.handover());
        }
        let pc = match rule.kind {
            Kind::Link => facts
                .lr
                .and_then(|lr| registers.slot(lr))
                .ok_or_else(|| at.handover())?,
            _ => match at.stack.word(slot(cfa, rule.slot)) {
                Some(pc) => pc,
                None if rule.method == Method::FramePointer => return Err(at.handover()),
                None => return done(End::SnapshotExhausted, slot(cfa, rule.slot)),
            },
        } & address_bits;
        if rule.method == Method::FramePointer && !window.holds(pc) && rules.is_closed_call(pc) {
            return Err(at.handover());
        }
        let Some(frame) = frames.get_mut(at.count) else {
            return Err(at.handover());
        };
        *frame = Frame {
            address: pc & !state_bits,
            sp: cfa,
            via: rule,
        };

        while let [first, rest @ ..] = predicted
            && first.sp < cfa
        {
            predicted = rest;
        }
        if let [first, rest @ ..] = predicted
            && (first.sp, first.address) == (cfa, pc)
            && matches!(first.via.kind, Kind::Sp | Kind::Fp | Kind::Link)
        {
            // An earlier walk accepted this address, so it needs no second look.
            at.advance(pc, cfa, rule);
            predicted = &rest[at.confirm(rest, address_bits, frames)..];
            rule = rules.at(CodeAddress::Return(at.pc), &mut window);
            continue;
        }

        let next = rules.at(CodeAddress::Return(pc), &mut window);
        if next.kind == Kind::Doubtful {
            return Err(at.handover());
        }
        at.advance(pc, cfa, rule);
        rule = next;
    }
}
