//! A row of a [`RuleTable`](super::RuleTable), in the form that the API gives it.

use core::fmt;
use core::ops::Range;

use crate::lookup::Equations;
use crate::module::Place;
use crate::rule::{Cfa, EnteredBy, Recover, Rule, ShortRule};
use crate::{Arch, End, Method};

/// What holds over a range of module addresses. It prints as equations, such as
/// `cfa=rsp+16 ra=[cfa-8] rbp=[cfa-16]`, as the name of an end, or as `full_walk`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableRow {
    pub(super) range: Range<u64>,
    pub(super) action: Action,
    pub(super) method: Option<Method>,
}

impl TableRow {
    /// The module addresses.
    pub fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    /// What an unwinder is to do there.
    pub fn action(&self) -> Action {
        self.action
    }

    /// What the row rests on, and so the method of the caller's frame. `None` if it rests on nothing.
    pub fn method(&self) -> Option<Method> {
        self.method
    }
}

/// How a walk goes on from a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// To the caller that these give. If the row's method is [`Method::Signal`], that frame was interrupted: its pc is
    /// looked up as it is, and its stack may be another.
    Step(Formulas),
    /// Not at all.
    End(End),
    /// In a way that takes more than these formulas, and that only an [`Unwinder`](crate::Unwinder)
    /// can follow: to another stack, or by a DWARF expression.
    FullWalk,
}

/// How to get the caller's sp, pc and frame pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Formulas {
    arch: Arch,
    cfa: Cfa,
    return_address: Recover,
    fp: Recover,
}

impl Formulas {
    /// `None` if the three formulas would not say all that the rule does.
    #[inline]
    pub(super) fn new(arch: Arch, rule: &ShortRule) -> Option<Self> {
        let facts = arch.facts();
        let is_plain = rule.entered_by != EnteredBy::StackSwitch
            && matches!(
                rule.sp,
                Recover::Same | Recover::Undefined | Recover::CfaPlus(0)
            )
            && Formula::of_cfa(rule.cfa).is_some()
            && Formula::of(rule.return_address).is_some();
        let is_fp_plain = match rule.fp {
            Recover::Expression(_) | Recover::AtExpression(_) => false,
            // A realigning function's CFI finds the slot by the frame pointer even after popping
            // that. The walk tells by where the slot would lie.
            Recover::AtRegister { register, .. } if register != facts.sp => {
                matches!(rule.cfa, Cfa::Deref { .. })
            }
            _ => true,
        };
        (is_plain && is_fp_plain).then_some(Self {
            arch,
            cfa: rule.cfa,
            return_address: rule.return_address,
            fp: rule.fp,
        })
    }

    /// The canonical frame address, which is the caller's sp. Its base is never [`Base::Cfa`].
    pub fn cfa(&self) -> Formula {
        Formula::of_cfa(self.cfa).unwrap_or(Formula::CFA)
    }

    /// The caller's pc. It may have a signature on aarch64, and the Thumb bit on ARM.
    pub fn return_address(&self) -> Formula {
        Formula::of(self.return_address).unwrap_or(Formula::CFA)
    }

    /// The caller's frame pointer. `None` if it is lost.
    pub fn frame_pointer(&self) -> Option<Formula> {
        let own = Recover::in_register(self.arch.facts().fp);
        Formula::of(if self.fp == Recover::Same {
            own
        } else {
            self.fp
        })
    }

    /// The DWARF number of the register that counts as the frame pointer.
    pub fn frame_pointer_number(&self) -> u16 {
        self.arch.facts().fp.into()
    }
}

/// `base + offset` or, if it [is loaded](Self::is_loaded), `*(base + offset) + addend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Formula {
    base: Base,
    offset: i32,
    /// Present if the value is loaded.
    addend: Option<i32>,
}

/// What a [`Formula`] starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Base {
    /// The value of [`Formulas::cfa`].
    Cfa,
    /// The register with this DWARF number, as it is in the frame being left. Only sp and the frame
    /// pointer are known above the first frame.
    Register(u16),
}

impl Formula {
    const CFA: Self = Self {
        base: Base::Cfa,
        offset: 0,
        addend: None,
    };

    fn of_cfa(cfa: Cfa) -> Option<Self> {
        let (register, offset, addend) = match cfa {
            Cfa::Register { register, offset } => (register, offset, None),
            Cfa::Deref {
                register,
                offset,
                add,
            } => (register, offset, Some(add)),
            Cfa::Expression(_) => return None,
        };
        let base = Base::Register(register.into());
        Some(Self {
            base,
            offset,
            addend,
        })
    }

    fn of(recover: Recover) -> Option<Self> {
        let (base, offset, addend) = match recover {
            Recover::AtCfa(offset) => (Base::Cfa, offset, Some(0)),
            Recover::CfaPlus(offset) => (Base::Cfa, offset, None),
            Recover::Register { register, offset } => {
                (Base::Register(register.into()), offset, None)
            }
            Recover::AtRegister { register, offset } => {
                (Base::Register(register.into()), offset, Some(0))
            }
            _ => return None,
        };
        Some(Self {
            base,
            offset,
            addend,
        })
    }

    /// What it starts from.
    pub fn base(&self) -> Base {
        self.base
    }

    /// What is added to the base.
    pub fn offset(&self) -> i32 {
        self.offset
    }

    /// Whether that sum is the address of a word, which is to be read.
    pub fn is_loaded(&self) -> bool {
        self.addend.is_some()
    }

    /// What is added to the word that was read. It is 0 in all but some formulas for the CFA.
    pub fn addend(&self) -> i32 {
        self.addend.unwrap_or(0)
    }
}

impl fmt::Display for TableRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.action {
            Action::Step(formulas) => formulas.fmt(f),
            Action::End(end) => end.fmt(f),
            Action::FullWalk => f.write_str("full_walk"),
        }
    }
}

impl fmt::Display for Formulas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_equations(f, self.arch, self.cfa, self.return_address, self.fp)
    }
}

/// Writes three columns that have no expression, as an explanation of a walk does.
pub(super) fn write_equations(
    f: &mut fmt::Formatter<'_>,
    arch: Arch,
    cfa: Cfa,
    return_address: Recover,
    fp: Recover,
) -> fmt::Result {
    let (facts, place) = (arch.facts(), Place::Unmapped);
    let mut rule = Rule::new(cfa, return_address);
    rule.registers[usize::from(facts.fp)] = fp;
    write!(
        f,
        "{}",
        Equations {
            arch,
            place,
            rule: &rule
        }
    )?;
    // Those leave out a register that is lost, just as one that is unchanged.
    match fp {
        Recover::Undefined => write!(f, " {}=undefined", facts.names[usize::from(facts.fp)]),
        _ => Ok(()),
    }
}
