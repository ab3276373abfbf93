//! The inner loop: frames whose rules are cached and need no check.
//!
//! Nearly every frame takes this way, so it calls nothing, and its state fits the processor's registers.

use core::slice::IterMut;

use super::cache::Table;
use super::rules::{CALL_STEP, Caches};
use super::stack::{Stack, Words, is_above};
use super::windows::Window;
use crate::Frame;
use crate::rule::{Kind, Packed};

/// How far above each frame the stack is fetched, unless a hint has done that.
const LOOKAHEAD: u64 = 640;

/// Adds to the first `count` of the `frames`, the last of which has this `rule`. Gives the new count and the last
/// frame's rule, which is [`Kind::Uncached`] if it must be looked up.
#[inline(always)]
pub(super) fn run<const WORD: usize>(
    caches: &mut Caches,
    stack: &Stack<'_, WORD>,
    frames: &mut [Frame],
    count: usize,
    rule: Packed,
) -> (usize, Packed) {
    let run = match (stack.words.address_bits != u64::MAX, !stack.is_fetched) {
        (false, false) => Run::<WORD, false, false>::all,
        (false, true) => Run::<WORD, false, true>::all,
        (true, false) => Run::<WORD, true, false>::all,
        (true, true) => Run::<WORD, true, true>::all,
    };
    run(caches, stack, frames, count, rule)
}

/// `SIGNED` says that return addresses may have signatures, and `AHEAD` that the stack is to be fetched.
struct Run<'a, const WORD: usize, const SIGNED: bool, const AHEAD: bool> {
    table: Table<'a, CALL_STEP>,
    words: Words<'a, WORD>,
    free: IterMut<'a, Frame>,
    /// The address whose [`base`](Self::base) is zero.
    origin: u64,
    /// The last frame's sp, as a [`base`](Self::base).
    sp: u64,
    /// The last frame's rule.
    rule: Packed,
}

/// A frame whose rule is not in its first place in the cache, that is in another module than its callee, or whose call
/// is known to lead to another function.
struct Stray {
    address: u64,
    via: Packed,
}

impl<const WORD: usize, const SIGNED: bool, const AHEAD: bool> Run<'_, WORD, SIGNED, AHEAD> {
    #[inline(never)]
    fn all(
        caches: &mut Caches,
        stack: &Stack<'_, WORD>,
        frames: &mut [Frame],
        count: usize,
        rule: Packed,
    ) -> (usize, Packed) {
        let (total, last) = (frames.len(), frames[count - 1]);
        let mut fp = match rule.is(Kind::Fp) {
            true => stack.fp(&frames[..count]),
            false => None,
        };
        let origin = stack.words.address + Packed::BIAS;
        let mut run = Run::<WORD, SIGNED, AHEAD> {
            table: caches.calls.table(),
            words: stack.words,
            free: frames[count..].iter_mut(),
            origin,
            sp: last.sp.wrapping_sub(origin),
            rule,
        };
        let mut window = caches.windows.recent(last.address).unwrap_or_default();
        while let Some(Stray { address, via }) = run.within(window, fp)
            && let Some(next) = caches.windows.recent(address)
            && let key = next.key(address)
            && let Some(rule) = run.table.get(key)
            && let Some(rule) = match rule.admits(via) {
                true => Some(rule),
                false => caches.tail_calls.get(key, via.function()),
            }
        {
            (window, run.rule) = (next, rule);
            fp = run.fp_after(via);
        }
        (total - run.free.len(), run.rule)
    }

    /// What a rule's reach is added to, to give an offset in the snapshot.
    #[inline(always)]
    fn base(&self, register: u64) -> u64 {
        register.wrapping_sub(self.origin)
    }

    #[inline(always)]
    fn sp(&self) -> u64 {
        self.sp.wrapping_add(self.origin)
    }

    /// Adds frames up to the first stray. `fp` is the last frame's frame pointer, if its rule needs that.
    #[inline(always)]
    fn within(&mut self, window: Window, mut fp: Option<u64>) -> Option<Stray> {
        loop {
            let mut via = self.rule;
            if via.is(Kind::Sp) {
                let mut reach = via.reach();
                while self.rule.is(Kind::Sp) {
                    via = self.rule;
                    match self.step(window, self.sp, reach)? {
                        Ok(next) => reach = next,
                        Err(stray) => return Some(stray),
                    }
                }
            } else {
                let fp =
                    fp.filter(|&fp| via.is_trusted_fp() && is_above(via, via.cfa(fp), self.sp()))?;
                if let Err(stray) = self.step(window, self.base(fp), via.reach())? {
                    return Some(stray);
                }
            }
            fp = self.fp_after(via);
        }
    }

    /// The frame pointer, if the last frame needs it and its callee saved it. Else the outer loop looks further in.
    #[inline(always)]
    fn fp_after(&self, via: Packed) -> Option<u64> {
        (self.rule.is(Kind::Fp) && via.saves_fp()).then_some(())?;
        via.saved_fp(self.sp(), |slot| self.words.word(slot))
    }

    /// Applies the rule, which has this `reach`, to the `base` of its register. Adds the caller, and gives the reach of
    /// its rule.
    #[inline(always)]
    fn step(&mut self, window: Window, base: u64, reach: u64) -> Option<Result<u64, Stray>> {
        let (via, slot) = (self.rule, base.wrapping_add(reach));
        let address = self.words.word_at(base, reach)?
            & if SIGNED {
                self.words.address_bits
            } else {
                u64::MAX
            };
        let caller_base = (slot + via.below()).wrapping_sub(Packed::BIAS);
        let sp = caller_base.wrapping_add(self.origin);
        (WORD == 8 || sp <= u32::MAX.into()).then_some(())?;
        *self.free.next()? = Frame { address, sp, via };
        if AHEAD {
            self.words.prefetch::<2>(sp + LOOKAHEAD);
        }
        (self.sp, self.rule) = (caller_base, Packed::UNCACHED);
        if window.holds(address)
            && let Some(rule) = self.table.in_first_place(window.key(address))
            && rule.admits(via)
        {
            self.rule = *rule;
            return Some(Ok(rule.load_reach()));
        }
        Some(Err(Stray { address, via }))
    }
}
