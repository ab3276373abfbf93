//! A rule written out for people, such as `cfa=rsp+16 ra=[cfa-8] rbp=[cfa-16]`.

use alloc::string::String;
use core::fmt;

use crate::Arch;
use crate::module::Place;
use crate::rule::{Cfa, Expression, Recover, Rule};
use crate::sources::dwarf::infix;

pub(crate) struct Equations<'a> {
    pub arch: Arch,
    pub place: Place<'a>,
    pub rule: &'a Rule,
}

impl Equations<'_> {
    fn name(&self, slot: u8) -> &'static str {
        self.arch
            .facts()
            .names
            .get(usize::from(slot))
            .unwrap_or(&"?")
    }

    /// That of a register begins with the CFA on its stack.
    fn expression(&self, expression: Expression, of_register: bool) -> String {
        let bytes = self.place.expression(expression).unwrap_or_default();
        infix::text(self.arch, bytes, of_register)
    }

    fn recover(&self, f: &mut fmt::Formatter<'_>, name: &str, recover: Recover) -> fmt::Result {
        write!(f, " {name}=")?;
        match recover {
            Recover::Same => f.write_str(name),
            Recover::Undefined => f.write_str("undefined"),
            Recover::AtCfa(offset) => write!(f, "[cfa{offset:+}]"),
            Recover::CfaPlus(offset) => write!(f, "cfa{offset:+}"),
            Recover::Register {
                register,
                offset: 0,
            } => f.write_str(self.name(register)),
            Recover::Register { register, offset } => {
                write!(f, "{}{offset:+}", self.name(register))
            }
            Recover::AtRegister { register, offset } => {
                write!(f, "[{}{offset:+}]", self.name(register))
            }
            Recover::AtExpression(expression) => {
                write!(f, "[{}]", self.expression(expression, true))
            }
            Recover::Expression(expression) => f.write_str(&self.expression(expression, true)),
        }
    }
}

impl fmt::Display for Equations<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("cfa=")?;
        match self.rule.cfa {
            Cfa::Register { register, offset } => write!(f, "{}{offset:+}", self.name(register))?,
            Cfa::Deref {
                register,
                offset,
                add,
            } => {
                write!(f, "[{}{offset:+}]{add:+}", self.name(register))?;
            }
            Cfa::Expression(expression) => f.write_str(&self.expression(expression, false))?,
        }
        self.recover(f, "ra", self.rule.return_address)?;
        for (name, &recover) in self.arch.facts().names.iter().zip(&self.rule.registers) {
            if !matches!(recover, Recover::Same | Recover::Undefined) {
                self.recover(f, name, recover)?;
            }
        }
        Ok(())
    }
}
