//! How to get from a frame to its caller: one row of CFI, whatever it was derived from. Beside it
//! are the things that a rule reads and gives: registers, memory, addresses and frames.
//!
//! Registers go by their slots, which are their DWARF numbers (see `registers::slot_of`). On the
//! right-hand side of each equation, a register has the value that it has in the callee.

mod frame;
mod labels;
mod memory;
mod packed;
pub(crate) mod registers;
mod saved;

pub use frame::{CodeAddress, Frame};
pub use labels::{End, Method};
pub(crate) use memory::read_integer;
pub use memory::{Memory, Snapshot};
pub(crate) use packed::{FunctionTag, Kind, Packed};
pub use registers::Registers;
pub(crate) use saved::Saved;

use crate::arch::Facts;
use registers::SLOTS;

/// How to compute the canonical frame address: the caller's sp, unless sp has a rule of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cfa {
    /// `cfa = register + offset`
    Register { register: u8, offset: i32 },
    /// `cfa = *(register + offset) + add`
    Deref { register: u8, offset: i32, add: i32 },
    /// `cfa = expression()`
    Expression(Expression),
}

impl Cfa {
    /// The offset, if the CFA is a fixed distance from `base`.
    #[inline]
    pub fn offset_from(self, base: u8) -> Option<i32> {
        match self {
            Self::Register { register, offset } if register == base => Some(offset),
            _ => None,
        }
    }
}

/// How to get a value of the caller's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Recover {
    /// The register has not changed. For sp, `value = cfa`.
    Same,
    /// The value is lost. For the return address, this marks a root.
    Undefined,
    /// `value = *(cfa + offset)`
    AtCfa(i32),
    /// `value = cfa + offset`
    CfaPlus(i32),
    /// `value = register + offset`
    Register { register: u8, offset: i32 },
    /// `value = *(register + offset)`
    AtRegister { register: u8, offset: i32 },
    /// `value = *expression(cfa)`
    AtExpression(Expression),
    /// `value = expression(cfa)`
    Expression(Expression),
}

impl Recover {
    /// `value = register`
    #[inline]
    pub const fn in_register(register: u8) -> Self {
        Self::Register {
            register,
            offset: 0,
        }
    }
}

/// Where a DWARF expression lies in the section that its rule came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed(2))] // Keeps a `Recover` at eight bytes.
pub(crate) struct Expression {
    pub start: u32,
    pub length: u16,
}

/// How control came from the caller to a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EnteredBy {
    /// The caller's pc is a return address, and its frame lies above this one.
    Call,
    /// The caller was interrupted. Its pc is the running instruction, and its stack may be another.
    Signal,
    /// The caller's pc is a return address, but this frame's code has moved sp to another stack.
    StackSwitch,
}

/// Everything needed to step from one instruction's frame to its caller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rule {
    pub cfa: Cfa,
    /// The caller's pc. One that is still in the link register is a `Recover::Register`.
    pub return_address: Recover,
    /// The caller's registers. A call destroys the link register, so that one is `Undefined`
    /// in all but signal frames.
    pub registers: [Recover; SLOTS],
    pub entered_by: EnteredBy,
}

impl Rule {
    /// The rule of a called frame in which every register but sp keeps its value.
    pub const fn new(cfa: Cfa, return_address: Recover) -> Self {
        Self {
            cfa,
            return_address,
            registers: [Recover::Same; SLOTS],
            entered_by: EnteredBy::Call,
        }
    }

    /// The rule at a function's first instruction.
    pub fn at_entry(facts: &Facts) -> Self {
        let (register, offset) = (facts.sp, facts.entry_cfa());
        let mut rule = Self::new(Cfa::Register { register, offset }, Recover::AtCfa(-offset));
        if let Some(lr) = facts.lr {
            rule.return_address = Recover::in_register(lr);
            rule.registers[usize::from(lr)] = Recover::Undefined;
        }
        rule
    }

    /// The rule of a frame that keeps a frame pointer as the ABI describes, if it does describe one.
    pub fn by_frame_pointer(facts: &Facts) -> Option<Self> {
        let record = facts.frame_record?;
        let (register, offset) = (record.register, record.cfa);
        let mut rule = Self::new(
            Cfa::Register { register, offset },
            Recover::AtCfa(record.return_address),
        );
        // Nothing says where the other registers were saved.
        rule.registers.fill(Recover::Undefined);
        rule.registers[usize::from(facts.sp)] = Recover::Same;
        rule.registers[usize::from(register)] = Recover::AtCfa(record.fp);
        Some(rule)
    }
}

/// A rule with only the columns that nearly every walk can do with. It is much quicker to decode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ShortRule {
    pub cfa: Cfa,
    pub return_address: Recover,
    pub fp: Recover,
    pub sp: Recover,
    pub entered_by: EnteredBy,
}

/// The columns that the caller of a lookup wants: a [`Rule`] or a [`ShortRule`].
pub(crate) trait Columns: Sized {
    /// Present if a short rule is enough, so that a source can spare itself the other columns.
    const FROM_SHORT: Option<fn(ShortRule) -> Self>;

    fn from_rule(rule: Rule, facts: &Facts) -> Self;

    fn short(&self, facts: &Facts) -> ShortRule;
}

impl Columns for Rule {
    const FROM_SHORT: Option<fn(ShortRule) -> Self> = None;

    #[inline]
    fn from_rule(rule: Rule, _: &Facts) -> Self {
        rule
    }

    #[inline]
    fn short(&self, facts: &Facts) -> ShortRule {
        ShortRule {
            cfa: self.cfa,
            return_address: self.return_address,
            fp: self.registers[usize::from(facts.fp)],
            sp: self.registers[usize::from(facts.sp)],
            entered_by: self.entered_by,
        }
    }
}

impl Columns for ShortRule {
    const FROM_SHORT: Option<fn(ShortRule) -> Self> = Some(|short| short);

    #[inline]
    fn from_rule(rule: Rule, facts: &Facts) -> Self {
        rule.short(facts)
    }

    #[inline]
    fn short(&self, _: &Facts) -> ShortRule {
        *self
    }
}
