//! The rule of nearly every frame, in one machine word.
//!
//! ```text
//!  63      48 47    37 36      26 25   14 13   8 7      4 3    0
//! | reach    | called | function | below | fp   | method | kind |
//! ```
//!
//! `reach` is the distance from the rule's register to the return address, which is all that the next lookup waits for.
//! `below` is that from there to the CFA, and `fp` that to the saved frame pointer, both in fours. `function` is the one
//! that holds the address. At a return address, `called` is the one that its call leads to. At a pc, those bits are the
//! cross-checks that the rule has yet to pass.

use crate::arch::Facts;
use crate::rule::{Cfa, EnteredBy, Recover, ShortRule};
use crate::{Arch, End, Method};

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
    /// Only a walk in place has this kind and the next three, as a full step costs it a change of stack.
    NoUnwindInfo,
    /// As `Fp`, and `sp = *(cfa + KEPT_SP)`, as in HotSpot's interpreter.
    KeptSp,
    /// A signal trampoline: `pc = *(sp + reach)`, and the other registers lie next to that.
    Signal,
    /// A root that a fiber's function would return to, though no call precedes it.
    FiberRoot,
    /// The full step must judge whether this is a frame at all.
    Unchecked,
    /// No rule. The cache has none for this frame.
    Uncached,
    /// No rule. It marks a frame whose address is the running instruction.
    Exact,
}

/// A hash of the module address at which a function starts: enough to tell that a call went elsewhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FunctionTag(u16);

impl FunctionTag {
    /// For an indirect call, or one through a stub.
    pub const ANY: Self = Self(0);
    /// For a call of a function that may jump anywhere.
    pub const OPEN: Self = Self(1);
    /// For generated code, and code with no known bounds.
    pub const UNBOUNDED: Self = Self(2);
    const BITS: u32 = 11;
    const MASK: u64 = (1 << Self::BITS) - 1;

    #[inline]
    pub fn of(start: u64) -> Self {
        /// The largest prime that leaves room for the constants.
        const COUNT: u32 = 2039;
        Self(3 + (start as u32 % COUNT) as u16)
    }

    /// For a call whose `target`, with its state bits, may be known.
    #[inline]
    pub fn of_call(target: Option<u64>, arch: Arch) -> Self {
        target.map_or(Self::ANY, |it| Self::of(it & !arch.facts().state_bits))
    }

    /// Whether a call that leads to this can have led to the `callee`.
    #[inline]
    pub fn admits(self, callee: Self) -> bool {
        self == callee || self.0 <= Self::OPEN.0
    }

    #[inline(always)]
    pub fn bits(self) -> u64 {
        self.0.into()
    }
}

/// A rule that needs only sp, the frame pointer and the return address.
///
/// It is one integer and not a struct, so that it moves in one register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Packed(u64);

const _: () = assert!(Method::ALL.len() <= 16);

impl Packed {
    pub const FULL: Self = Self::only(Kind::Full, Method::Cfi);
    pub const UNCHECKED: Self = Self::only(Kind::Unchecked, Method::Cfi);
    pub const UNCACHED: Self = Self::only(Kind::Uncached, Method::Cfi);

    /// The `fp` of a frame pointer that is lost. Zero is for one that has not changed.
    const FP_LOST: i32 = 1;
    /// What `reach` has added to it: on RISC-V the return address lies below the frame pointer.
    pub const BIAS: u64 = 64;
    /// Where `below` in bytes would begin, and its largest value.
    const BELOW: u32 = 12;
    const MAX_BELOW: u64 = 0x3ffc;
    const FUNCTION: u32 = 26;
    const CALLED: u32 = Self::FUNCTION + FunctionTag::BITS;

    #[inline]
    pub const fn only(kind: Kind, method: Method) -> Self {
        Self(kind as u64 | (method as u64) << 4)
    }

    #[inline]
    pub fn bits(self) -> u64 {
        self.0
    }

    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    #[inline(always)]
    pub fn is(self, kind: Kind) -> bool {
        self.0 as u8 & 15 == kind as u8
    }

    /// Whether the CFA comes from the frame pointer, and a table or the code vouches for that.
    #[inline(always)]
    pub fn is_trusted_fp(self) -> bool {
        self.is(Kind::Fp) && !self.is_by(Method::FramePointer)
    }

    /// The label of the caller's frame.
    #[inline(always)]
    pub fn method(self) -> Method {
        Method::ALL[usize::from(self.0 as u8 >> 4)]
    }

    #[inline(always)]
    pub fn is_by(self, method: Method) -> bool {
        self.0 as u8 >> 4 == method as u8
    }

    #[inline(always)]
    pub fn cfa(self, base: u64) -> u64 {
        base.wrapping_add(self.reach() + self.below())
            .wrapping_sub(Self::BIAS)
    }

    /// How far the return address lies above the rule's register, plus [`BIAS`](Self::BIAS).
    #[inline(always)]
    pub fn reach(self) -> u64 {
        self.0 >> 48
    }

    /// The same by a load of its own, which is two cycles sooner than a shift of the whole rule.
    #[inline(always)]
    pub fn load_reach(&self) -> u64 {
        let index = if cfg!(target_endian = "little") { 3 } else { 0 };
        // SAFETY: those are two bytes of `self`, and aligned. Only a volatile load is not merged with that of all eight.
        unsafe { (&raw const self.0).cast::<u16>().add(index).read_volatile() }.into()
    }

    /// Where the return address is.
    #[inline(always)]
    pub fn slot(self, cfa: u64) -> u64 {
        cfa.wrapping_sub(self.below())
    }

    /// How far the return address lies below the CFA.
    #[inline(always)]
    pub fn below(self) -> u64 {
        self.0 >> Self::BELOW & Self::MAX_BELOW
    }

    #[inline(always)]
    fn fp(self) -> i32 {
        ((self.0 as i16) << 2 >> 10).into()
    }

    /// Whether the caller's frame pointer is in a slot, or lost.
    #[inline(always)]
    pub fn saves_fp(self) -> bool {
        self.fp() != 0
    }

    /// The caller's frame pointer, under a rule that [saves](Self::saves_fp) or loses it.
    #[inline(always)]
    pub fn saved_fp(self, cfa: u64, read: impl FnOnce(u64) -> Option<u64>) -> Option<u64> {
        (self.fp() != Self::FP_LOST).then(|| read(self.fp_slot(cfa)))?
    }

    /// Where the caller's frame pointer is. If it is in no slot, an address no lower than the return address's.
    #[inline(always)]
    pub fn fp_slot(self, cfa: u64) -> u64 {
        self.slot(cfa).wrapping_add_signed((4 * self.fp()).into())
    }

    #[inline(always)]
    fn tag(self, at: u32) -> FunctionTag {
        FunctionTag((self.0 >> at & FunctionTag::MASK) as u16)
    }

    #[inline(always)]
    fn with_tag(self, at: u32, tag: FunctionTag) -> Self {
        Self(self.0 & !(FunctionTag::MASK << at) | tag.bits() << at)
    }

    /// The function that holds the rule's address.
    #[inline(always)]
    pub fn function(self) -> FunctionTag {
        self.tag(Self::FUNCTION)
    }

    #[inline(always)]
    pub fn with_function(self, function: FunctionTag) -> Self {
        self.with_tag(Self::FUNCTION, function)
    }

    /// At a return address, a function that the call is known to lead to.
    #[inline(always)]
    pub fn called(self) -> FunctionTag {
        self.tag(Self::CALLED)
    }

    #[inline(always)]
    pub fn with_called(self, called: FunctionTag) -> Self {
        self.with_tag(Self::CALLED, called)
    }

    /// [`FunctionTag::admits`], for the rules at a return address and in its `callee`. It has one branch, where two would be
    /// mispredicted: a quarter of all calls are indirect.
    #[inline(always)]
    pub fn admits(self, callee: Self) -> bool {
        let differs =
            (self.0 >> FunctionTag::BITS ^ callee.0) & FunctionTag::MASK << Self::FUNCTION;
        let is_direct = self.0 >> (Self::CALLED + 1) & FunctionTag::MASK >> 1;
        differs.min(is_direct) == 0
    }

    /// At a pc, the cross-checks that the rule has yet to pass, as two bits.
    #[inline(always)]
    pub fn pending(self) -> u8 {
        self.called().0 as u8
    }

    #[inline(always)]
    pub fn with_pending(self, checks: u8) -> Self {
        self.with_called(FunctionTag(checks.into()))
    }

    /// The bits for a `below` of so many bytes, if that fits.
    #[inline(always)]
    fn below_field(bytes: i32) -> Option<u64> {
        let bytes = u64::try_from(bytes).ok()?;
        (bytes & !Self::MAX_BELOW == 0).then_some(bytes << Self::BELOW)
    }

    #[inline]
    pub fn ending(end: End) -> Self {
        match end {
            End::Root => Self::only(Kind::Root, Method::Cfi),
            End::StackSwitch => Self::only(Kind::StackSwitch, Method::Cfi),
            _ => Self::FULL,
        }
    }

    /// The rule of a signal frame that has sp in the word below the pc, and the frame pointer at a distance
    /// `below` that, as the `sigcontext` of x86-64 and aarch64 does.
    pub fn signal(facts: &Facts, rule: ShortRule) -> Option<Self> {
        let slot = |recover| match recover {
            Recover::AtRegister { register, offset } if register == facts.sp => {
                u16::try_from(offset).ok()
            }
            _ => None,
        };
        let (pc, fp) = (slot(rule.return_address)?, slot(rule.fp)?);
        let sp = Cfa::Deref {
            register: facts.sp,
            offset: i32::from(pc) - 8,
            add: 0,
        };
        let fields = u64::from(pc) << 48 | Self::below_field(i32::from(pc) - i32::from(fp))?;
        (rule.cfa == sp).then_some(Self(Self::only(Kind::Signal, Method::Signal).0 | fields))
    }

    /// Where a rule of [`Kind::KeptSp`] has its caller's sp.
    pub const KEPT_SP: i32 = -24;

    /// The rule, if it is of that kind.
    pub fn keeping_sp(facts: &Facts, rule: ShortRule, method: Method) -> Option<Self> {
        let plain = Self::new(
            facts,
            ShortRule {
                sp: Recover::Same,
                ..rule
            },
            method,
        );
        (rule.sp == Recover::AtCfa(Self::KEPT_SP) && plain.is(Kind::Fp))
            .then_some(Self(plain.0 & !15 | Kind::KeptSp as u64))
    }

    /// Whether it is the rule at a return address that a call precedes.
    #[inline(always)]
    pub fn is_after_call(self) -> bool {
        self.0 as u8 & 15 < Kind::Signal as u8
    }

    /// The rule, or [`FULL`](Self::FULL) if it does not fit.
    #[inline(always)]
    pub fn new(facts: &Facts, rule: ShortRule, method: Method) -> Self {
        Self::fitted(facts, rule, method).unwrap_or(Self::FULL)
    }

    #[inline(always)]
    fn fitted(facts: &Facts, rule: ShortRule, method: Method) -> Option<Self> {
        let (kind, offset) = match rule.cfa {
            _ if rule.entered_by != EnteredBy::Call || rule.sp != Recover::Same => return None,
            Cfa::Register { register, offset } if register == facts.sp => (Kind::Sp, offset),
            Cfa::Register { register, offset } if register == facts.fp => (Kind::Fp, offset),
            Cfa::Deref {
                register,
                offset,
                add,
            } if register == facts.sp && add == facts.word.into() => (Kind::Indirect, offset),
            _ => return None,
        };
        let from_sp = kind == Kind::Sp;
        // Inside the frame: below the CFA and, as far as can be told yet, not below sp.
        let inside = |slot: i32| {
            ((-0x8000..0).contains(&slot) && (!from_sp || -slot <= offset)).then_some(slot)
        };
        let (kind, slot) = match rule.return_address {
            Recover::AtCfa(slot) => (kind, inside(slot)?),
            Recover::Register {
                register,
                offset: 0,
            } if from_sp && Some(register) == facts.lr => (Kind::Link, 0),
            _ => return None,
        };
        let fp = match rule.fp {
            Recover::Same => 0,
            Recover::Undefined => Self::FP_LOST,
            Recover::AtCfa(at) => match inside(at)? - slot {
                distance @ (-128..0 | 8..128) if distance % 4 == 0 => distance / 4,
                _ => return None,
            },
            _ => return None,
        };
        let reach = i32::from(u16::try_from(offset).ok()?) + slot + Self::BIAS as i32;
        let reach = u64::from(u16::try_from(reach).ok()?) << 48;
        let fields = (fp as u64 & 63) << 8 | Self::below_field(-slot)? | reach;
        Some(Self(Self::only(kind, method).0 | fields))
    }
}
