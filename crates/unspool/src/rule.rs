//! How to get from a frame to its caller: one row of CFI, whatever it was derived from.
//!
//! Registers go by their slots, which are their DWARF numbers (see `registers::slot_of`). On the
//! right-hand side of each equation, a register has the value that it has in the callee.

use crate::registers::SLOTS;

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

/// Where a DWARF expression lies in the section that its rule came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed(2))] // Keeps a `Recover` at eight bytes.
pub(crate) struct Expression {
    pub start: u32,
    pub length: u16,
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
    /// The caller was interrupted: its pc is exact, and its stack may be another.
    pub signal: bool,
}

impl Rule {
    /// A rule under which every register but sp keeps its value.
    pub const fn new(cfa: Cfa, return_address: Recover) -> Self {
        Self {
            cfa,
            return_address,
            registers: [Recover::Same; SLOTS],
            signal: false,
        }
    }
}

/// The part of a rule that packed rules are made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Outline {
    pub cfa: Cfa,
    pub return_address: Recover,
    pub fp: Recover,
    pub sp: Recover,
}
