//! The loop over cached rules. It needs a few words of stack and no other memory, so it can run anywhere.
//! Nothing in it has a destructor, so a thread that is cancelled can be unwound from any of its instructions.

use crate::lookup::CrossCheck;
use crate::rule::{Kind, Packed};
use crate::walk::frame_pointer::ClaimedFrame;
use crate::{CodeAddress, End, Frame, Method};

/// The most times that sp may fall in one walk. It does so once for each stack.
const MAX_FALLS: u32 = 256;

/// The rule at one address, in a word that can be cached. For a return address it also says that the address is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortcut(pub(super) Packed);

impl Shortcut {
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

/// What [`Position::follow`] reads.
pub trait Host {
    /// The word of a stack at this address, if it can be read.
    fn word(&mut self, address: u64) -> Option<u64>;

    /// The shortcut in a frame that has been found, if it is at hand.
    fn shortcut(&mut self, address: CodeAddress) -> Option<Shortcut>;

    /// The shortcut at a return address, if one is at hand that [admits](Shortcut::admits) the `callee`. Unless `is_sure`,
    /// the address may be left over from an earlier call, so its code may be going away.
    fn caller(&mut self, address: u64, callee: Shortcut, is_sure: bool) -> Option<Shortcut>;

    /// The word of the stack at an address, and the shortcut at that return address, if both can be had without a call.
    fn at_once(&self, slot: u64) -> Option<(u64, Shortcut)>;

    /// Whether an address that has just been given a shortcut lies in generated code.
    fn is_generated(&mut self, address: u64) -> bool;

    /// The bits of a return address that are not its signature.
    fn address_bits(&self) -> u64;
}

/// The frame that a walk has reached, with the registers that shortcuts need.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub(super) address: CodeAddress,
    pub(super) sp: u64,
    pub(super) fp: Option<u64>,
    /// The link register, which only an interrupted frame has.
    pub(super) link: Option<u64>,
    pub(super) method: Method,
    /// How often sp has fallen, and where to the last time that this count was a power of two.
    falls: (u32, u64),
}

impl Position {
    /// The frame that is about to run the instruction at `pc`.
    #[inline]
    pub fn new(pc: u64, sp: u64, fp: u64, link: Option<u64>) -> Self {
        Self {
            address: CodeAddress::Exact(pc),
            sp,
            fp: Some(fp),
            link,
            method: Method::Sampled,
            falls: (0, 0),
        }
    }

    /// The frame that is making a call, given its return address, and sp as it will be after the return.
    #[inline]
    pub fn at_return(address: u64, sp: u64, fp: u64) -> Self {
        Self {
            address: CodeAddress::Return(address),
            ..Self::new(address, sp, fp, None)
        }
    }

    /// The frame.
    #[inline]
    pub fn frame(&self) -> Frame {
        Frame::at(self.address, self.sp, self.method)
    }

    /// Moves outwards for as long as there are shortcuts, and gives each caller to `add`, which says whether it
    /// had room. The result is the end of the walk, at the frame that is then current. `None` means that a
    /// [full step](super::Stepper::step) must find that frame's caller.
    #[inline(always)]
    pub fn follow(
        &mut self,
        host: &mut impl Host,
        mut add: impl FnMut(Frame) -> bool,
    ) -> Option<End> {
        let mut rule = host.shortcut(self.address)?.0;
        loop {
            if self.pending(rule) == 0 {
                rule = self.plain_calls(host, rule, &mut add);
            }
            if rule.is(Kind::Root) || rule.is(Kind::FiberRoot) {
                return Some(End::Root);
            }
            let (caller, next) = match self.rare_step(host, rule) {
                Ok(stepped) => stepped,
                Err(end) => return end,
            };
            if !add(caller.frame()) {
                return Some(End::DepthLimit);
            }
            (*self, rule) = match next {
                Some(next) => (caller, next),
                None => {
                    *self = caller;
                    (caller, host.shortcut(caller.address)?.0)
                }
            };
        }
    }

    /// The cross-checks that this frame's `rule` has not passed.
    #[inline(always)]
    fn pending(&self, rule: Packed) -> u8 {
        if self.address.is_exact() {
            rule.pending()
        } else {
            0
        }
    }

    /// Takes the steps that need no check, from one ordinary call to another. Gives the rule at which it stopped.
    #[inline(always)]
    fn plain_calls(
        &mut self,
        host: &mut impl Host,
        rule: Packed,
        add: &mut impl FnMut(Frame) -> bool,
    ) -> Packed {
        let mut run = Run {
            sp: self.sp,
            rule,
            saver: (Packed::FULL, 0),
            last: (0, Packed::UNCHECKED),
        };
        let fp = |host: &mut _, (rule, cfa): (Packed, u64)| match rule.saves_fp() {
            true => rule.saved_fp(cfa, |slot| Host::word(host, slot)),
            false => self.fp,
        };
        loop {
            // Nearly every frame takes this loop. It calls nothing, so its state stays in registers.
            while run.rule.is(Kind::Sp)
                && let slot = run.slot(run.sp)
                && let Some((address, Shortcut(next))) = host.at_once(slot)
                && next.admits(run.rule)
                && run.enter(slot, address, next, add)
            {}
            let (rule, sp) = (run.rule, run.sp);
            let base = if rule.is(Kind::Sp) {
                sp
            } else if rule.is_trusted_fp()
                && let Some(fp) = fp(host, run.saver).filter(|&fp| is_above(rule, rule.cfa(fp), sp))
            {
                fp
            } else {
                break;
            };
            let slot = run.slot(base);
            let Some(address) = host.word(slot).map(|word| word & host.address_bits()) else {
                break;
            };
            match host.caller(address, Shortcut(rule), true) {
                Some(Shortcut(next)) if run.enter(slot, address, next, add) => {}
                _ => break,
            }
        }
        if let (address, via) = run.last
            && !via.is(Kind::Unchecked)
        {
            let fp = fp(host, run.saver);
            (self.address, self.sp, self.fp) = (CodeAddress::Return(address), run.sp, fp);
            (self.link, self.method) = (None, via.method());
        }
        run.rule
    }

    /// Any other step. Gives the caller, and its rule unless a signal interrupted it. The error is as the result of
    /// [`follow`](Self::follow).
    #[inline(never)]
    fn rare_step(
        &self,
        host: &mut impl Host,
        rule: Packed,
    ) -> Result<(Self, Option<Packed>), Option<End>> {
        if rule.is(Kind::StackSwitch) {
            return Err(Some(End::StackSwitch));
        } else if rule.is(Kind::NoUnwindInfo) {
            return Err(Some(End::NoUnwindInfo));
        }
        let (mut caller, next) = match rule.is(Kind::Signal) {
            true => self.interrupted(host, rule).map(|caller| (caller, None)),
            false => self
                .caller(host, rule)
                .map(|(caller, next)| (caller, Some(next))),
        }
        .ok_or(None)?;
        caller.note_step_from(self.sp)?;
        Ok((caller, next))
    }

    fn interrupted(&self, host: &mut impl Host, rule: Packed) -> Option<Self> {
        let slot = self.sp.wrapping_add(rule.reach());
        let mut below = |bytes| host.word(slot.wrapping_sub(bytes));
        Some(Self {
            fp: Some(below(rule.below())?),
            // aarch64 has it there. No rule of x86-64 asks for it.
            link: Some(below(16)?),
            sp: below(8)?,
            address: CodeAddress::Exact(below(0)?),
            method: Method::Signal,
            falls: self.falls,
        })
    }

    fn caller(&self, host: &mut impl Host, rule: Packed) -> Option<(Self, Packed)> {
        let cfa = if rule.is(Kind::Sp) || rule.is(Kind::Link) {
            rule.cfa(self.sp)
        } else if rule.is(Kind::Fp) || rule.is(Kind::KeptSp) {
            Some(rule.cfa(self.fp?)).filter(|&cfa| is_above(rule, cfa, self.sp))?
        } else if rule.is(Kind::Indirect) {
            Some(host.word(rule.cfa(self.sp))?.wrapping_add(8))
                .filter(|&cfa| is_above(rule, cfa, self.sp))?
        } else {
            return None;
        };
        let address = match rule.is(Kind::Link) {
            true => self.link?,
            false => host.word(rule.slot(cfa))?,
        } & host.address_bits();
        let (is_guess, pending) = (rule.is_by(Method::FramePointer), self.pending(rule));
        let Shortcut(next) = host.caller(address, Shortcut(rule), pending == 0 && !is_guess)?;
        let check = CrossCheck::needed(rule.function(), rule.is(Kind::Link), next.called());
        if next.is(Kind::Unchecked)
            || check.is_some_and(|check| pending & check as u8 != 0)
            || is_guess && self.may_skip_frames(host, cfa, address)
        {
            return None;
        }
        let caller = Self {
            address: match next.is_after_call() {
                true => CodeAddress::Return(address),
                false => CodeAddress::Exact(address),
            },
            sp: match rule.is(Kind::KeptSp) {
                true => host
                    .word(cfa.wrapping_add_signed(Packed::KEPT_SP.into()))
                    .filter(|&sp| sp > self.sp)?,
                false => cfa,
            },
            fp: match rule.saves_fp() {
                true => rule.saved_fp(cfa, |slot| host.word(slot)),
                false => self.fp,
            },
            link: None,
            method: rule.method(),
            falls: self.falls,
        };
        Some((caller, next))
    }

    /// Whether a frame pointer that leads to `address` needs a closer look.
    fn may_skip_frames(&self, host: &mut impl Host, cfa: u64, address: u64) -> bool {
        let from_binary = !host.is_generated(address);
        let frame = ClaimedFrame {
            sp: self.sp,
            fp: self.fp.unwrap_or(0),
            cfa,
            is_exact: self.address.is_exact(),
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

    /// Ends a walk that goes in a circle, which it cannot while sp rises. This is Brent's test, over the falls.
    pub(super) fn note_step_from(&mut self, sp: u64) -> Result<(), End> {
        if self.sp > sp || self.sp == sp && self.method != Method::Signal {
            return Ok(());
        }
        let (count, mark) = (self.falls.0 + 1, self.falls.1);
        self.falls = (
            count,
            if count.is_power_of_two() {
                self.sp
            } else {
                mark
            },
        );
        match count > MAX_FALLS || count > 1 && mark == self.sp {
            true => Err(End::NoProgress),
            false => Ok(()),
        }
    }
}

/// A run of frames from one ordinary call to another.
struct Run {
    sp: u64,
    rule: Packed,
    /// The rule and the CFA of the last frame that saved the frame pointer. Most frames never need it.
    saver: (Packed, u64),
    /// The current frame's address and the rule that led there, which is unchecked before the first step.
    last: (u64, Packed),
}

impl Run {
    /// Where the return address is, given the rule's register.
    #[inline(always)]
    fn slot(&self, base: u64) -> u64 {
        base.wrapping_sub(Packed::BIAS)
            .wrapping_add(self.rule.reach())
    }

    /// Moves to the caller whose `address` is in a `slot` and has the rule `next`, if that is ordinary and `add` has room.
    #[inline(always)]
    fn enter(
        &mut self,
        slot: u64,
        address: u64,
        next: Packed,
        add: &mut impl FnMut(Frame) -> bool,
    ) -> bool {
        let (via, sp) = (self.rule, slot.wrapping_add(self.rule.below()));
        let is_added = next.is_after_call() && add(Frame { address, sp, via });
        if is_added {
            if via.saves_fp() {
                self.saver = (via, sp);
            }
            (self.sp, self.last, self.rule) = (sp, (address, via), next);
        }
        is_added
    }
}

/// Whether a CFA that came from a pointer has all the rule's slots at or above `sp`.
#[inline(always)]
fn is_above(rule: Packed, cfa: u64, sp: u64) -> bool {
    cfa > sp && rule.slot(cfa).min(rule.fp_slot(cfa)) >= sp
}
