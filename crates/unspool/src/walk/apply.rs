//! The full step: one rule, applied to every register.

use crate::module::Place;
use crate::rule::{Cfa, EnteredBy, Expression, Recover, Rule, read_integer};
use crate::sources::dwarf::expression::{self, Operand};
use crate::{Memory, Registers};

/// Why a rule gave no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Unreadable(u64),
    RegisterMissing,
    Damaged,
}

/// A frame, and all that its rule may read.
pub(crate) struct Callee<'a> {
    pub registers: &'a Registers,
    pub memory: &'a dyn Memory,
    pub place: Place<'a>,
}

impl Callee<'_> {
    /// The caller's registers. Its pc has lost its signature and keeps its state bits. A register
    /// that cannot be recovered is unknown, which matters only if a later rule needs it.
    pub fn caller(&self, rule: &Rule) -> Result<Registers, Fault> {
        let (callee, facts) = (self.registers, self.registers.arch().facts());
        let cfa = callee.wrap(match rule.cfa {
            Cfa::Register { register, offset } => self.sum(register, offset)?,
            Cfa::Deref {
                register,
                offset,
                add,
            } => self
                .word(self.sum(register, offset)?)?
                .wrapping_add_signed(add.into()),
            Cfa::Expression(expression) => self.evaluate(expression, None)?,
        });
        let mut caller = callee.clone();
        caller.set_pc(self.recover(rule.return_address, cfa)? & callee.address_bits());
        for (slot, &recover) in (0..).zip(&rule.registers) {
            match recover {
                Recover::Same | Recover::Undefined if slot == facts.sp => {
                    caller.set_slot(slot, Some(cfa));
                }
                _ if slot == facts.sp => caller.set_slot(slot, Some(self.recover(recover, cfa)?)),
                Recover::Same => {}
                _ if self.is_back_in_place(rule, slot, cfa) => {}
                _ => caller.set_slot(slot, self.recover(recover, cfa).ok()),
            }
        }
        // Returning consumes the link register, so its value in the caller is unknown.
        if let (Some(lr), Recover::Register { register, .. } | Recover::AtRegister { register, .. }) =
            (facts.lr, rule.return_address)
            && register == lr
            && rule.entered_by != EnteredBy::Signal
        {
            caller.set_slot(lr, None);
        }
        Ok(caller)
    }

    /// Whether an epilogue has already restored a register that the rule still locates in a slot. For a CFA that is an
    /// offset from sp, the CFI decoder has done this.
    fn is_back_in_place(&self, rule: &Rule, slot: u8, cfa: u64) -> bool {
        let (sp, sp_slot) = (self.registers.sp(), self.registers.arch().facts().sp);
        let from_sp = rule.cfa.offset_from(sp_slot).is_some();
        let has_frame = rule.entered_by != EnteredBy::Signal
            && rule.registers[usize::from(sp_slot)] == Recover::Same;
        match rule.registers[usize::from(slot)] {
            Recover::AtCfa(offset) => {
                has_frame && !from_sp && (self.at(cfa, offset)..cfa).contains(&sp.wrapping_sub(1))
            }
            // A realigning function finds its slots by the frame pointer, even after popping that.
            Recover::AtRegister { register, offset } if register != sp_slot => {
                has_frame
                    && self
                        .sum(register, offset)
                        .is_ok_and(|at| !(sp..cfa).contains(&at))
            }
            _ => false,
        }
    }

    #[inline(never)]
    fn recover(&self, recover: Recover, cfa: u64) -> Result<u64, Fault> {
        match recover {
            Recover::Same | Recover::Undefined => Err(Fault::Damaged),
            Recover::AtCfa(offset) => self.word(self.at(cfa, offset)),
            Recover::CfaPlus(offset) => Ok(self.at(cfa, offset)),
            Recover::Register { register, offset } => self.sum(register, offset),
            Recover::AtRegister { register, offset } => self.word(self.sum(register, offset)?),
            Recover::AtExpression(expression) => self.word(self.evaluate(expression, Some(cfa))?),
            Recover::Expression(expression) => self.evaluate(expression, Some(cfa)),
        }
    }

    fn evaluate(&self, expression: Expression, cfa: Option<u64>) -> Result<u64, Fault> {
        let bytes = self.place.expression(expression).ok_or(Fault::Damaged)?;
        let value =
            expression::evaluate(self.registers.arch(), bytes, cfa, |operand| match operand {
                Operand::Register(number) => {
                    self.registers.get(number).ok_or(Fault::RegisterMissing)
                }
                Operand::Memory { address, size } => self.read(address, size),
            });
        value?
            .map(|value| self.registers.wrap(value))
            .ok_or(Fault::Damaged)
    }

    fn sum(&self, register: u8, offset: i32) -> Result<u64, Fault> {
        Ok(self.at(
            self.registers
                .slot(register)
                .ok_or(Fault::RegisterMissing)?,
            offset,
        ))
    }

    fn at(&self, base: u64, offset: i32) -> u64 {
        self.registers.wrap(base.wrapping_add_signed(offset.into()))
    }

    fn word(&self, address: u64) -> Result<u64, Fault> {
        self.read(address, self.registers.arch().facts().word)
    }

    fn read(&self, address: u64, size: u8) -> Result<u64, Fault> {
        read_integer(self.memory, address, size).ok_or(Fault::Unreadable(address))
    }
}
