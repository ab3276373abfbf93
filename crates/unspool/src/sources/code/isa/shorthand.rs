//! Shorthand that the lowerings share.

use crate::sources::code::ir::{Condition, Instruction, Op, Reg};

impl Instruction {
    /// `to = from + offset`
    #[inline]
    pub(super) fn copy(&mut self, to: Reg, from: Reg, offset: i32) {
        self.push(Op::Move { to, from, offset });
    }

    /// `to = *(base + offset)`, zero-extended.
    #[inline]
    pub(super) fn load(&mut self, to: Reg, base: Reg, offset: i32, size: u8) {
        let signed = false;
        self.push(Op::Load {
            to,
            base,
            offset,
            size,
            signed,
        });
    }

    #[inline]
    pub(super) fn extend(&mut self, to: Reg, from: Reg, size: u8, signed: bool) {
        self.push(Op::Extend {
            to,
            from,
            size,
            signed,
        });
    }

    /// A register that holds `from << by`, which is `spare` unless there is no shift.
    #[inline]
    pub(super) fn shifted(&mut self, spare: Reg, from: Reg, by: u8) -> Reg {
        if by == 0 {
            return from;
        }
        self.push(Op::ShiftLeft {
            to: spare,
            from,
            by,
        });
        spare
    }
}

impl Condition {
    /// A condition code of ARM or aarch64.
    #[inline]
    pub(super) fn arm(code: u32) -> Self {
        match code {
            0 => Self::Equal,
            1 => Self::NotEqual,
            2 => Self::AboveOrEqual,
            3 => Self::Below,
            8 => Self::Above,
            9 => Self::BelowOrEqual,
            _ => Self::Other,
        }
    }
}
