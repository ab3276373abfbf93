//! The rule of nearly every frame, in one machine word.

use crate::arch::Facts;
use crate::rule::{Cfa, EnteredBy, Recover, ShortRule};
use crate::{End, Method};

/// What to do at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Kind {
    /// `cfa = sp + offset`, `pc = *(cfa + slot)`
    Sp,
    /// `cfa = fp + offset`, `pc = *(cfa + slot)`
    Fp,
    /// `cfa = *(sp + offset) + word`, `pc = *(cfa + slot)`, as in assembly that realigns its stack.
    Indirect,
    /// `cfa = sp + offset`, `pc = lr`
    Link,
    Root,
    StackSwitch,
    /// The full step must find this frame's caller.
    Full,
    /// The full step must judge whether this is a frame at all.
    Unchecked,
    /// No rule. It marks a frame whose address is the running instruction.
    Exact,
}

/// A rule that needs only sp, the frame pointer and the return address.
///
/// It is one integer and not a struct, so that it moves in one register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Packed(u64);

impl Packed {
    pub const FULL: Self = Self::only(Kind::Full, Method::Cfi);
    pub const UNCHECKED: Self = Self::only(Kind::Unchecked, Method::Cfi);

    /// Stands for the slot of a frame pointer that is lost. Real slots lie below the CFA.
    const FP_LOST: i16 = 1;

    #[inline]
    pub const fn only(kind: Kind, method: Method) -> Self {
        Self(kind as u64 | (method as u64) << 8)
    }

    #[inline(always)]
    pub fn is(self, kind: Kind) -> bool {
        self.0 as u8 == kind as u8
    }

    /// Whether it gives a caller.
    #[inline(always)]
    pub fn steps(self) -> bool {
        self.0 as u8 <= Kind::Link as u8
    }

    /// Whether it follows a saved pointer to the CFA.
    #[inline(always)]
    pub fn follows_pointer(self) -> bool {
        self.is(Kind::Fp) || self.is(Kind::Indirect)
    }

    /// Whether it gives a caller or an end, with no full step.
    #[inline(always)]
    pub fn is_rule(self) -> bool {
        self.0 as u8 <= Kind::StackSwitch as u8
    }

    /// The label of the caller's frame.
    #[inline(always)]
    pub fn method(self) -> Method {
        Method::ALL[usize::from((self.0 >> 8) as u8)]
    }

    #[inline(always)]
    pub fn is_by(self, method: Method) -> bool {
        (self.0 >> 8) as u8 == method as u8
    }

    #[inline(always)]
    pub fn cfa(self, base: u64) -> u64 {
        base.wrapping_add(self.0 >> 48)
    }

    /// Where the return address is.
    #[inline(always)]
    pub fn slot(self, cfa: u64) -> u64 {
        cfa.wrapping_add_signed(((self.0 as i32) >> 16).into())
    }

    #[inline(always)]
    pub fn saves_fp(self) -> bool {
        (self.0 >> 32) as u16 != 0
    }

    /// The caller's frame pointer, under a rule that [saves](Self::saves_fp) or loses it.
    #[inline(always)]
    pub fn saved_fp(self, cfa: u64, read: impl FnOnce(u64) -> Option<u64>) -> Option<u64> {
        ((self.0 >> 32) as i16 != Self::FP_LOST).then(|| read(self.fp_slot(cfa)))?
    }

    /// Where the caller's frame pointer is, or the CFA itself if it has not changed.
    #[inline(always)]
    pub fn fp_slot(self, cfa: u64) -> u64 {
        cfa.wrapping_add_signed(((self.0 >> 32) as i16).into())
    }

    #[inline]
    pub fn ending(end: End) -> Self {
        match end {
            End::Root => Self::only(Kind::Root, Method::Cfi),
            End::StackSwitch => Self::only(Kind::StackSwitch, Method::Cfi),
            _ => Self::FULL,
        }
    }

    #[inline]
    pub fn new(facts: &Facts, rule: ShortRule, method: Method) -> Self {
        let fitted = Self::fitted(facts, rule, method);
        fitted
            .filter(|_| rule.entered_by == EnteredBy::Call)
            .unwrap_or(Self::FULL)
    }

    #[inline]
    fn fitted(facts: &Facts, rule: ShortRule, method: Method) -> Option<Self> {
        let (kind, offset) = match (rule.cfa, rule.sp) {
            (Cfa::Register { register, offset }, Recover::Same) if register == facts.sp => {
                (Kind::Sp, offset)
            }
            (Cfa::Register { register, offset }, Recover::Same) if register == facts.fp => {
                (Kind::Fp, offset)
            }
            (
                Cfa::Deref {
                    register,
                    offset,
                    add,
                },
                Recover::Same,
            ) if register == facts.sp && add == facts.word.into() => (Kind::Indirect, offset),
            _ => return None,
        };
        let from_sp = kind == Kind::Sp;
        // Inside the frame: below the CFA and, as far as can be told yet, not below sp.
        let inside = |slot: i32| {
            i16::try_from(slot)
                .ok()
                .filter(|_| slot < 0 && (!from_sp || -slot <= offset))
        };
        let (kind, slot) = match rule.return_address {
            Recover::AtCfa(slot) => (kind, inside(slot)?),
            Recover::Register {
                register,
                offset: 0,
            } if from_sp && Some(register) == facts.lr => (Kind::Link, 0),
            _ => return None,
        };
        let fp_slot = match rule.fp {
            Recover::Same => 0,
            Recover::Undefined => Self::FP_LOST,
            Recover::AtCfa(slot) => inside(slot)?,
            _ => return None,
        };
        let fields = [slot as u16, fp_slot as u16, offset.try_into().ok()?].map(u64::from);
        Some(Self(
            Self::only(kind, method).0 | fields[0] << 16 | fields[1] << 32 | fields[2] << 48,
        ))
    }
}
