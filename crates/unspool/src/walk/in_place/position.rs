//! The loop over cached rules. It needs a few words of stack and no other memory, so it can run anywhere.
//! Nothing in it has a destructor, so a thread that is cancelled can be unwound from any of its instructions.

use core::hint::select_unpredictable;
use core::mem::MaybeUninit;
use core::slice::IterMut;

use crate::lookup::CrossCheck;
use crate::rule::{Kind, Packed};
use crate::walk::frame_pointer::ClaimedFrame;
use crate::{CodeAddress, End, Frame, Method};

/// The most times that sp may fall in one walk. It does so once for each stack.
const MAX_FALLS: u32 = 256;

/// The rule at one address, in a word that can be cached. For a return address it also says that the address is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PackedRule(pub(super) Packed);

impl PackedRule {
    /// For an address at which a full step must judge whether there is a frame at all.
    pub const NONE: Self = Self(Packed::UNCHECKED);

    /// The word to cache. Its meaning may differ in another version of the crate.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0.bits()
    }

    /// The inverse of [`to_bits`](Self::to_bits).
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self(Packed::from_bits(bits))
    }

    /// Whether the call before this return address is known to lead to the function of the `callee`, or may lead anywhere.
    #[inline(always)]
    pub fn admits(self, callee: Self) -> bool {
        self.0.admits(callee.0)
    }

    /// All of a callee that [`admits`](Self::admits) depends on: a hash of its function, below 2,048.
    #[inline(always)]
    pub fn function_hash(self) -> u64 {
        self.0.function().bits()
    }

    /// Whether it is the rule of a frame, and not [`NONE`](Self::NONE).
    #[inline]
    pub fn is_of_frame(self) -> bool {
        !self.0.is(Kind::Unchecked)
    }

    /// Whether neither CFI nor the code gave a rule, so that it is the frame pointer's.
    #[inline]
    pub fn is_frame_pointer(self) -> bool {
        self.0.is_by(Method::FramePointer) && !self.is_of_interpreter()
    }

    /// Whether it is that of an interpreter, which is known by code that may lie far from the address.
    #[inline]
    pub fn is_of_interpreter(self) -> bool {
        self.0.is(Kind::KeptSp)
    }
}

/// A step from a frame to its caller, before the return address has been read.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// The frame's code address.
    pub address: u64,
    /// The frame's sp.
    pub sp: u64,
    /// Where the return address is.
    pub slot: u64,
    /// The frame's rule.
    pub rule: PackedRule,
}

impl Step {
    /// Whether the slot was found through a pointer, which may be stale, and not at a constant offset from sp.
    #[inline(always)]
    pub fn is_by_pointer(&self) -> bool {
        !self.rule.0.is(Kind::Sp)
    }

    /// The slot's distance from sp, plus a constant.
    #[inline(always)]
    pub fn reach(&self) -> u64 {
        self.slot.wrapping_sub(self.sp).wrapping_add(Packed::BIAS)
    }

    /// The lowest address that the step reads: that of the saved frame pointer, or else the slot.
    #[inline(always)]
    pub fn lowest(&self) -> u64 {
        fp_slot(self.rule.0, self.slot).min(self.slot)
    }
}

/// The stack and the cached rules that a [`Position`] reads. The methods that take `&self` make no calls, and may fail
/// where the others succeed.
///
/// A step is *proven* if the same step from the same code address has led to a valid caller before.
pub trait Host {
    /// The word of a stack at this address, if it can be read.
    fn word(&mut self, address: u64) -> Option<u64>;

    /// The same for a word that a proven step reads.
    fn proven_word(&self, address: u64) -> Option<u64>;

    /// Whether a step may use [`proven_word`](Self::proven_word).
    fn is_proven(&self, step: Step) -> bool;

    /// The [reach](Step::reach) with which a step from this code address is proven, if any is.
    fn proven_reach(&self, address: u64) -> u16;

    /// The packed rule in a frame that has been found, if it is available.
    fn packed_rule(&mut self, address: CodeAddress) -> Option<PackedRule>;

    /// See [`packed_rule`](Self::packed_rule).
    fn packed_rule_at_once(&self, address: CodeAddress) -> Option<PackedRule>;

    /// The packed rule at a return address, if one is available that [admits](PackedRule::admits) the `callee`.
    fn caller(&mut self, address: u64, callee: PackedRule) -> Option<PackedRule>;

    /// The return address that a step leads to, and what [`caller`](Self::caller) gives for it.
    fn take(&mut self, step: Step) -> Option<(u64, PackedRule)>;

    /// Whether a return address that has just been given a packed rule lies in generated code.
    fn is_generated(&self, address: u64) -> bool;

    /// The bits of a return address that are not its signature.
    fn address_bits(&self) -> u64;
}

/// The frame that a walk has reached, with the registers that packed rules need.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub(super) frame: Frame,
    pub(super) fp: Option<u64>,
    /// The link register, if the frame was interrupted. Ordinary calls leave an old value here.
    pub(super) link: Option<u64>,
    /// How often sp has fallen, and where to the last time that this count was a power of two.
    falls: (u32, u64),
}

impl Position {
    /// The frame that is about to run the instruction at `pc`.
    #[inline]
    pub fn new(pc: u64, sp: u64, fp: u64, link: Option<u64>) -> Self {
        Self {
            frame: Frame::at(CodeAddress::Exact(pc), sp, Method::Sampled),
            fp: Some(fp),
            link,
            falls: (0, 0),
        }
    }

    /// The frame that is making a call, given its return address, and sp as it will be after the return.
    #[inline]
    pub fn at_return(address: u64, sp: u64, fp: u64) -> Self {
        Self {
            frame: Frame::at(CodeAddress::Return(address), sp, Method::Sampled),
            ..Self::new(address, sp, fp, None)
        }
    }

    /// The frame.
    #[inline]
    pub fn frame(&self) -> Frame {
        self.frame
    }

    #[inline(always)]
    pub(super) fn link(&self) -> Option<u64> {
        self.link.filter(|_| self.frame.is_exact())
    }

    /// Moves outwards for as long as there are packed rules, and writes each caller to the next place of `room`. The result is the
    /// end of the walk, at the frame that is then current. `None` means that a [full step](super::Stepper::step) must find
    /// that frame's caller.
    #[inline(always)]
    pub fn follow<T: From<Frame>>(
        &mut self,
        host: &mut impl Host,
        room: &mut IterMut<'_, MaybeUninit<T>>,
    ) -> Option<End> {
        let mut rule = host.packed_rule(self.frame.code_address())?.0;
        loop {
            if self.pending(rule) == 0 {
                rule = self.plain_calls(host, rule, room);
            }
            match self.advance(host, rule, room.len() > 0) {
                Ok(next) => {
                    room.next()?.write(self.frame().into());
                    rule = next.or_else(|| Some(host.packed_rule(self.frame.code_address())?.0))?;
                }
                Err(end) => return end,
            }
        }
    }

    /// Moves to the caller. The error is as the result of [`follow`](Self::follow).
    #[inline(always)]
    pub fn step(&mut self, host: &mut impl Host) -> Result<(), Option<End>> {
        let rule = host.packed_rule(self.frame.code_address()).ok_or(None)?;
        self.step_by(host, rule)
    }

    /// The same, given this frame's rule.
    #[inline(always)]
    pub fn step_by(&mut self, host: &mut impl Host, rule: PackedRule) -> Result<(), Option<End>> {
        self.advance(host, rule.0, true).map(drop)
    }

    /// The return address, if this frame is at the first instruction of its function.
    #[inline]
    pub fn return_address_at_entry(&self, host: &mut impl Host) -> Option<u64> {
        let word = match cfg!(target_arch = "x86_64") {
            true => host.word(self.frame.sp),
            false => self.link(),
        };
        Some(word? & host.address_bits())
    }

    /// The cross-checks that this frame's `rule` has not passed.
    #[inline(always)]
    fn pending(&self, rule: Packed) -> u8 {
        if self.frame.is_exact() {
            rule.pending()
        } else {
            0
        }
    }

    /// Takes the steps that need no check, from one ordinary call to another, and gives the rule at which it stopped.
    /// Nearly every frame is found here. The two loops make no calls, so that their state stays in registers.
    #[inline(always)]
    fn plain_calls<T: From<Frame>>(
        &mut self,
        host: &impl Host,
        mut rule: Packed,
        room: &mut IterMut<'_, MaybeUninit<T>>,
    ) -> Packed {
        loop {
            if rule.is(Kind::Sp) {
                rule = self.by_sp(host, rule, room);
            }
            let sp = self.frame.sp;
            if has_frame_record(rule) {
                rule = self.by_frame_records(host, rule, room);
            }
            if self.frame.sp == sp {
                return rule;
            }
        }
    }

    #[inline(never)]
    fn by_sp<T: From<Frame>>(
        &mut self,
        host: &impl Host,
        mut rule: Packed,
        room: &mut IterMut<'_, MaybeUninit<T>>,
    ) -> Packed {
        // With the bias taken off beforehand, the next slot waits for only one addition.
        let base_of = |sp: u64| sp.wrapping_sub(Packed::BIAS);
        let (mut free, mut base) = (core::mem::take(room), base_of(self.frame.sp));
        // The last rule that saved the frame pointer, and the base after it. Half of all do, so a branch would be mispredicted.
        let (mut saver, mut saved_at) = (Packed::FULL, 0);
        while let reach = host.proven_reach(self.frame.address)
            && has_reach(rule, reach)
            && let Some(next) = self.enter(host, rule, base.wrapping_add(reach.into()), &mut free)
        {
            base = base_of(self.frame.sp);
            saver = select_unpredictable(rule.saves_fp(), rule, saver);
            saved_at = select_unpredictable(rule.saves_fp(), base, saved_at);
            rule = next;
        }
        if saver.saves_fp() {
            let cfa = saved_at.wrapping_add(Packed::BIAS);
            self.fp = saver.saved_fp(cfa, |slot| host.proven_word(slot));
        }
        *room = free;
        rule
    }

    /// In a chain of frame records the offsets are constant, so no step waits for a rule.
    #[inline(never)]
    fn by_frame_records<T: From<Frame>>(
        &mut self,
        host: &impl Host,
        mut rule: Packed,
        room: &mut IterMut<'_, MaybeUninit<T>>,
    ) -> Packed {
        let Some(mut fp) = self.fp else {
            return rule;
        };
        let mut free = core::mem::take(room);
        while has_frame_record(rule)
            && fp >= self.frame.sp
            && host.is_proven(self.step_to(fp.wrapping_add(8), rule))
            && let Some(saved) = host.proven_word(fp)
            && let Some(next) = self.enter(host, rule, fp + 8, &mut free)
        {
            (fp, rule) = (saved, next);
        }
        (self.fp, *room) = (Some(fp), free);
        rule
    }

    /// Moves to the caller whose address is in a `slot`, if that is an ordinary one and there is room. Gives its rule.
    #[inline(always)]
    fn enter<T: From<Frame>>(
        &mut self,
        host: &impl Host,
        via: Packed,
        slot: u64,
        room: &mut IterMut<'_, MaybeUninit<T>>,
    ) -> Option<Packed> {
        let address = host.proven_word(slot)? & host.address_bits();
        let PackedRule(next) = host.packed_rule_at_once(CodeAddress::Return(address))?;
        (next.admits(via) && next.is_after_call()).then_some(())?;
        let sp = slot.wrapping_add(via.below());
        room.next()?.write(Frame { address, sp, via }.into());
        self.frame = Frame { address, sp, via };
        Some(next)
    }

    #[inline(always)]
    fn step_to(&self, slot: u64, rule: Packed) -> Step {
        Step {
            address: self.frame.address,
            sp: self.frame.sp,
            slot,
            rule: PackedRule(rule),
        }
    }

    /// Takes any step that has a packed rule. Gives the caller's rule, unless a signal interrupted it.
    #[inline(always)]
    fn advance(
        &mut self,
        host: &mut impl Host,
        rule: Packed,
        has_room: bool,
    ) -> Result<Option<Packed>, Option<End>> {
        let (mut caller, next) = if rule.is(Kind::Root) || rule.is(Kind::FiberRoot) {
            return Err(Some(End::Root));
        } else if rule.is(Kind::StackSwitch) {
            return Err(Some(End::StackSwitch));
        } else if rule.is(Kind::NoUnwindInfo) {
            return Err(Some(End::NoUnwindInfo));
        } else if rule.is(Kind::Signal) {
            (self.interrupted(host, rule).ok_or(None)?, None)
        } else {
            let (caller, next) = self.caller(host, rule).ok_or(None)?;
            (caller, Some(next))
        };
        caller.note_step_from(self.frame.sp)?;
        has_room.then_some(()).ok_or(End::DepthLimit)?;
        *self = caller;
        Ok(next)
    }

    #[inline(always)]
    fn interrupted(&self, host: &mut impl Host, rule: Packed) -> Option<Self> {
        let slot = self.frame.sp.wrapping_add(rule.reach());
        let mut below = |bytes| host.word(slot.wrapping_sub(bytes));
        Some(Self {
            fp: Some(below(rule.below())?),
            // aarch64 has it there. No rule of x86-64 asks for it.
            link: Some(below(16)?),
            frame: Frame::at(CodeAddress::Exact(below(0)?), below(8)?, Method::Signal),
            falls: self.falls,
        })
    }

    #[inline(always)]
    fn caller(&self, host: &mut impl Host, rule: Packed) -> Option<(Self, Packed)> {
        let cfa = if rule.is(Kind::Sp) || rule.is(Kind::Link) {
            rule.cfa(self.frame.sp)
        } else if rule.is(Kind::Fp) || rule.is(Kind::KeptSp) {
            Some(rule.cfa(self.fp?)).filter(|&cfa| is_above(rule, cfa, self.frame.sp))?
        } else if rule.is(Kind::Indirect) {
            Some(host.word(rule.cfa(self.frame.sp))?.wrapping_add(8))
                .filter(|&cfa| is_above(rule, cfa, self.frame.sp))?
        } else {
            return None;
        };
        let (is_guess, pending) = (rule.is_by(Method::FramePointer), self.pending(rule));
        let (address, PackedRule(next)) = if rule.is(Kind::Link) {
            let address = self.link()? & host.address_bits();
            (address, host.caller(address, PackedRule(rule))?)
        } else {
            host.take(self.step_to(rule.slot(cfa), rule))?
        };
        let check = || CrossCheck::needed(rule.function(), rule.is(Kind::Link), next.called());
        if next.is(Kind::Unchecked)
            || pending != 0 && check().is_some_and(|check| pending & check as u8 != 0)
            || is_guess && self.may_skip_frames(host, cfa, address)
        {
            return None;
        }
        let address = match next.is_after_call() {
            true => CodeAddress::Return(address),
            false => CodeAddress::Exact(address),
        };
        let sp = match rule.is(Kind::KeptSp) {
            true => host
                .word(cfa.wrapping_add_signed(Packed::KEPT_SP.into()))
                .filter(|&sp| sp > self.frame.sp)?,
            false => cfa,
        };
        let caller = Self {
            frame: Frame::at(address, sp, rule.method()),
            fp: match rule.saves_fp() {
                true => rule.saved_fp(cfa, |slot| host.word(slot)),
                false => self.fp,
            },
            link: None,
            falls: self.falls,
        };
        Some((caller, next))
    }

    /// Whether a frame pointer that leads to `address` needs a closer look.
    #[inline(never)]
    fn may_skip_frames(&self, host: &mut impl Host, cfa: u64, address: u64) -> bool {
        let from_binary = !host.is_generated(address);
        let frame = ClaimedFrame {
            sp: self.frame.sp,
            fp: self.fp.unwrap_or(0),
            cfa,
            is_exact: self.frame.is_exact(),
            word: 8,
        };
        // A `RefCell`'s guard would have a destructor, which this walk must not.
        let lent = core::cell::Cell::new(Some(host));
        let read = |slot| {
            let host = lent.take()?;
            let word = host.word(slot);
            lent.set(Some(host));
            word
        };
        frame.holds_frames(from_binary, read, |_| true)
    }

    /// Ends a walk that loops. It cannot while sp rises, so Brent's cycle detection runs only over the steps where sp falls.
    #[inline(always)]
    pub(super) fn note_step_from(&mut self, sp: u64) -> Result<(), End> {
        if self.frame.sp > sp || self.frame.sp == sp && self.frame.method() != Method::Signal {
            return Ok(());
        }
        let (count, mark) = (self.falls.0 + 1, self.falls.1);
        self.falls = (
            count,
            if count.is_power_of_two() {
                self.frame.sp
            } else {
                mark
            },
        );
        match count > MAX_FALLS || count > 1 && mark == self.frame.sp {
            true => Err(End::NoProgress),
            false => Ok(()),
        }
    }
}

/// Whether a rule is relative to sp, and has this reach.
///
/// The table of proven reaches is mostly in the L1 cache when the rules are not. So the next slot is computed from it,
/// and the rule only confirms that. After a comparison of the reach alone, the compiler would use the rule's instead.
#[inline(always)]
fn has_reach(rule: Packed, reach: u16) -> bool {
    rule.bits() & (0xffff << 48 | 15) == u64::from(reach) << 48 | Kind::Sp as u64
}

/// Whether CFI or the code says that the frame pointer points to its caller's, and that the return address follows.
#[inline(always)]
fn has_frame_record(rule: Packed) -> bool {
    rule.is_trusted_fp() && rule.reach() == Packed::BIAS + 8 && fp_slot(rule, 8) == 0
}

/// [`Packed::fp_slot`], given where the return address is.
#[inline(always)]
fn fp_slot(rule: Packed, slot: u64) -> u64 {
    rule.fp_slot(slot.wrapping_add(rule.below()))
}

/// Whether a CFA that came from a pointer has all the rule's slots at or above `sp`.
#[inline(always)]
fn is_above(rule: Packed, cfa: u64, sp: u64) -> bool {
    cfa > sp && rule.slot(cfa).min(rule.fp_slot(cfa)) >= sp
}
