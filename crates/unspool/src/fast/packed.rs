//! The rule of nearly every frame, in one machine word.

use crate::arch::Facts;
use crate::rule::{Cfa, Outline, Recover};
use crate::{End, Method};

/// What to do at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Kind {
    /// `cfa = sp + offset`, `pc = *(cfa + slot)`
    Sp,
    /// `cfa = fp + offset`, `pc = *(cfa + slot)`
    Fp,
    /// `cfa = sp + offset`, `pc = lr`
    Link,
    Root,
    StackSwitch,
    /// The full step must find this frame's caller.
    Full,
    /// The full step must judge whether this is a frame at all.
    Doubtful,
    /// No rule. It marks a frame whose address is the running instruction.
    Exact,
}

/// A rule that needs only sp, the frame pointer and the return address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(8))]
pub(crate) struct Packed {
    pub offset: u16,
    /// Where the return address is, from the CFA.
    pub slot: i16,
    /// Where the caller's frame pointer is, from the CFA. Zero if it has not changed.
    pub fp_slot: i16,
    pub kind: Kind,
    /// The label of the caller's frame.
    pub method: Method,
}

impl Packed {
    pub const FULL: Self = Self::only(Kind::Full);
    pub const DOUBTFUL: Self = Self::only(Kind::Doubtful);

    pub const fn only(kind: Kind) -> Self {
        Self {
            offset: 0,
            slot: 0,
            fp_slot: 0,
            kind,
            method: Method::Cfi,
        }
    }

    pub fn ending(end: End) -> Self {
        match end {
            End::Root => Self::only(Kind::Root),
            End::StackSwitch => Self::only(Kind::StackSwitch),
            _ => Self::FULL,
        }
    }

    #[inline]
    pub fn new(facts: &Facts, outline: Outline, method: Method) -> Self {
        if outline.return_address == Recover::Undefined {
            return Self::only(Kind::Root);
        }
        Self::fitted(facts, outline, method).unwrap_or(Self::FULL)
    }

    #[inline]
    fn fitted(facts: &Facts, outline: Outline, method: Method) -> Option<Self> {
        let (Cfa::Register { register, offset }, Recover::Same) = (outline.cfa, outline.sp) else {
            return None;
        };
        let from_sp = register == facts.sp;
        // Inside the frame: below the CFA and, as far as can be told yet, not below sp.
        let inside = |slot: i32| {
            i16::try_from(slot)
                .ok()
                .filter(|_| slot < 0 && (!from_sp || -slot <= offset))
        };
        let (kind, slot) = match outline.return_address {
            Recover::AtCfa(slot) if from_sp => (Kind::Sp, inside(slot)?),
            Recover::AtCfa(slot) if register == facts.fp => (Kind::Fp, inside(slot)?),
            Recover::Register {
                register,
                offset: 0,
            } if from_sp && Some(register) == facts.lr => (Kind::Link, 0),
            _ => return None,
        };
        let fp_slot = match outline.fp {
            Recover::Same => 0,
            Recover::AtCfa(slot) => inside(slot)?,
            _ => return None,
        };
        Some(Self {
            offset: offset.try_into().ok()?,
            slot,
            fp_slot,
            kind,
            method,
        })
    }
}
