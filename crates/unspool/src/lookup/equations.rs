//! A rule written out for people, such as `cfa=rsp+16 ra=[cfa-8] rbp=[cfa-16]`.

use core::fmt;

use crate::Arch;
use crate::module::Place;
use crate::rule::{Cfa, Expression, Recover, Rule};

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

    fn expression(&self, f: &mut fmt::Formatter<'_>, expression: Expression) -> fmt::Result {
        let bytes = self.place.expression(expression);
        f.write_str("expr(")?;
        for byte in bytes.unwrap_or_default() {
            write!(f, "{byte:02x}")?;
        }
        f.write_str(")")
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
                f.write_str("[")?;
                self.expression(f, expression)?;
                f.write_str("]")
            }
            Recover::Expression(expression) => self.expression(f, expression),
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
            Cfa::Expression(expression) => self.expression(f, expression)?,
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
