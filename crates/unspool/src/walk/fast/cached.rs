//! The inner loop: frames whose rules are cached and need no check.
//!
//! Nearly every frame goes through it, so it makes no calls, and its state fits the processor's registers.

use core::hint::black_box;
use core::slice::IterMut;

use super::cache::Table;
use super::rules::{CALL_STEP, Caches};
use super::stack::{Stack, Words, is_above, skips_frames};
use super::windows::Window;
use crate::rule::{Kind, Packed};
use crate::{Frame, Method};

/// How far above each frame the stack is prefetched.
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
    let run = match stack.words.address_bits {
        u64::MAX if WORD == 8 => Run::<WORD, false>::all,
        _ => Run::<WORD, true>::all,
    };
    run(caches, stack, frames, count, rule)
}

/// `SIGNED` says that return addresses may have signatures.
struct Run<'a, const WORD: usize, const SIGNED: bool> {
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

/// A frame that leaves the innermost loop: its rule is not in its primary cache slot, it is in another mapping than its
/// callee, or its call went to another function, as before a tail call.
struct Detour {
    address: u64,
    via: Packed,
}

impl<const WORD: usize, const SIGNED: bool> Run<'_, WORD, SIGNED> {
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
        let mut run = Run::<WORD, SIGNED> {
            table: caches.calls.table(),
            words: stack.words,
            free: frames[count..].iter_mut(),
            origin,
            sp: last.sp.wrapping_sub(origin),
            rule,
        };
        let mut window = caches.windows.recent(last.address).unwrap_or_default();
        // Without `black_box`, every window is copied to the stack before the loop, which takes as long as two frames.
        while let Some(Detour { address, via }) = match run.rule.is_by(Method::FramePointer) {
            true => run.by_frame_pointers(window, fp),
            false => run.within(window, fp),
        } && let Some(next) = black_box(&caches.windows).recent(address)
            && let key = next.key(address)
            && let Some(rule) = match next.is_generated() {
                true => caches.generated[stack.registers.arch() as usize],
                false => run.table.get(key),
            }
            && let Some(rule) = match rule.admits(via) {
                true => Some(rule),
                false => run.table.after_jumps(key, via.function()),
            }
        {
            (window, run.rule) = (next, rule);
            fp = run.fp_after(via);
        }
        (total - run.free.len(), run.rule)
    }

    /// A register's value as an offset in the snapshot, less the bias of [`Packed::reach`].
    #[inline(always)]
    fn base(&self, register: u64) -> u64 {
        register.wrapping_sub(self.origin)
    }

    #[inline(always)]
    fn sp(&self) -> u64 {
        self.sp.wrapping_add(self.origin)
    }

    /// Adds frames up to the first detour. `fp` is the last frame's frame pointer, if its rule needs that.
    #[inline(always)]
    fn within(&mut self, window: Window, mut fp: Option<u64>) -> Option<Detour> {
        loop {
            let mut via = self.rule;
            if via.is(Kind::Sp) {
                let mut reach = via.reach();
                while self.rule.is(Kind::Sp) {
                    via = self.rule;
                    match self.step(window, self.sp, reach)? {
                        Ok(next) => reach = next,
                        Err(detour) => return Some(detour),
                    }
                }
            } else {
                let fp =
                    fp.filter(|&fp| via.is_trusted_fp() && is_above(via, via.cfa(fp), self.sp()))?;
                if let Err(detour) = self.step(window, self.base(fp), via.reach())? {
                    return Some(detour);
                }
            }
            fp = self.fp_after(via);
        }
    }

    /// The same for generated code that only its frame pointers describe. Without its bytes, all of it has one rule.
    #[inline(always)]
    fn by_frame_pointers(&mut self, window: Window, mut fp: Option<u64>) -> Option<Detour> {
        let (via, words) = (self.rule, self.words);
        loop {
            let (sp, cfa) = (self.sp(), via.cfa(fp?));
            let read = |slot| words.word(slot);
            if !is_above(via, cfa, sp) || skips_frames::<WORD>(via, sp, cfa, false, read) {
                return None;
            }
            let address = self.push(self.base(fp?), via.reach())?;
            if !(window.is_generated() && window.holds(address)) {
                return Some(Detour { address, via });
            }
            self.rule = via;
            fp = self.fp_after(via);
        }
    }

    /// The frame pointer, if the last frame needs it and its callee saved it. Else the outer loop searches deeper callees.
    #[inline(always)]
    fn fp_after(&self, via: Packed) -> Option<u64> {
        (self.rule.is(Kind::Fp) && via.saves_fp()).then_some(())?;
        via.saved_fp(self.sp(), |slot| self.words.word(slot))
    }

    /// Applies the rule, which has this `reach`, to the `base` of its register. Adds the caller, and gives its address.
    #[inline(always)]
    fn push(&mut self, base: u64, reach: u64) -> Option<u64> {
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
        self.words.prefetch::<2>(sp + LOOKAHEAD);
        (self.sp, self.rule) = (caller_base, Packed::UNCACHED);
        Some(address)
    }

    /// As [`push`](Self::push), but gives the reach of the caller's rule.
    #[inline(always)]
    fn step(&mut self, window: Window, base: u64, reach: u64) -> Option<Result<u64, Detour>> {
        let via = self.rule;
        let address = self.push(base, reach)?;
        if window.holds(address)
            && let Some(rule) = self.table.in_first_place(window.key(address))
            && rule.admits(via)
        {
            self.rule = *rule;
            return Some(Ok(rule.load_reach()));
        }
        Some(Err(Detour { address, via }))
    }
}
