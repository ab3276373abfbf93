//! Converts between a symbolic state and an unwind rule, in both directions.

use super::state::State;
use super::value::{Base, Symbol, Value};
use crate::rule::{Cfa, Columns, EnteredBy, Recover, Rule, ShortRule};
use crate::sources::code::ir::{Reg, UNTRACKED};
use crate::sources::code::{Program, registers_in};

/// The most registers that an ABI has a call preserve.
const MAX_PRESERVED: usize = 12;

/// An unwind rule with only the columns that code analysis can recover.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame {
    /// The registers that it reads.
    pub inputs: u32,
    pub cfa: Cfa,
    pub return_address: Recover,
    /// The registers that a call preserves, by rising number.
    pub saved: [Recover; MAX_PRESERVED],
}

impl Frame {
    /// `locate` gives each preserved register's column.
    #[inline(always)]
    pub fn new(
        program: Program<'_>,
        cfa: Cfa,
        return_address: Recover,
        mut locate: impl FnMut(Reg) -> Recover,
    ) -> Self {
        let mut saved = [Recover::Same; MAX_PRESERVED];
        let mut inputs = cfa_input(cfa) | column_input(return_address, program.facts.sp);
        for (register, column) in registers_in(program.isa.preserved.into()).zip(&mut saved) {
            *column = match locate(register) {
                Recover::Register {
                    register: it,
                    offset: 0,
                } if it == register => Recover::Same,
                found => found,
            };
            inputs |= column_input(*column, register);
        }
        Self {
            inputs,
            cfa,
            return_address,
            saved,
        }
    }

    /// The frame that a table's row describes. It says nothing of the other registers.
    pub fn of_row(program: Program<'_>, rule: &ShortRule) -> Self {
        let locate = |register| match register == program.facts.fp {
            true => rule.fp,
            false => Recover::Undefined,
        };
        Self::new(program, rule.cfa, rule.return_address, locate)
    }

    fn columns(&self, program: Program<'_>) -> impl Iterator<Item = (Reg, Recover)> {
        registers_in(program.isa.preserved.into()).zip(self.saved.iter().copied())
    }

    pub fn fp(&self, program: Program<'_>) -> Recover {
        let lower = program.isa.preserved & ((1 << program.facts.fp) - 1);
        self.saved[lower.count_ones() as usize]
    }

    pub fn rule<R: Columns>(&self, program: Program<'_>) -> R {
        if let Some(from_short) = R::FROM_SHORT {
            return from_short(ShortRule {
                cfa: self.cfa,
                return_address: self.return_address,
                fp: self.fp(program),
                sp: Recover::Same,
                entered_by: EnteredBy::Call,
            });
        }
        let mut rule = Rule::new(self.cfa, self.return_address);
        let link = program.facts.lr.map(|lr| (lr, Recover::Undefined));
        for (register, column) in self.columns(program).chain(link) {
            rule.registers[usize::from(register)] = column;
        }
        R::from_rule(rule, program.facts)
    }

    /// Whether it is that of x86's `push %rbp; mov %rsp, %rbp`.
    pub fn is_by_frame_pointer(&self, program: Program<'_>) -> bool {
        let (facts, size) = (program.facts, 2 * i32::from(program.facts.word));
        facts.call_pushes()
            && self.cfa.offset_from(facts.fp) == Some(size)
            && self.return_address == Recover::AtCfa(-size / 2)
            && self.fp(program) == Recover::AtCfa(-size)
    }
}

fn bit(register: Reg) -> u32 {
    1_u32.checked_shl(register.into()).unwrap_or(0)
}

pub(super) fn cfa_input(cfa: Cfa) -> u32 {
    match cfa {
        Cfa::Register { register, .. } | Cfa::Deref { register, .. } => bit(register),
        Cfa::Expression(_) => 0,
    }
}

/// The register that the column of `home` reads, as a mask.
pub(super) fn column_input(column: Recover, home: Reg) -> u32 {
    match column {
        Recover::Same => bit(home),
        Recover::Register { register, .. } | Recover::AtRegister { register, .. } => bit(register),
        _ => 0,
    }
}

pub(super) fn below_cfa(program: Program<'_>, distance: i32) -> Value {
    Value::Symbol(program.first_cfa()).plus(-i64::from(distance))
}

impl State {
    /// The rule at an instruction, if this state is in terms of the caller's registers.
    pub fn frame(&self, program: Program<'_>) -> Option<Frame> {
        let (cfa, sp) = (program.first_cfa(), self.sp(program));
        // What lies below sp is not in a snapshot, and a signal may have overwritten it.
        let slots = || self.slots().iter().filter(move |slot| !slot.is_below(sp));
        let in_register = |among| {
            self.anchor(program, cfa, among)
                .map(|(register, offset)| Cfa::Register { register, offset })
        };
        let in_slot = || {
            slots().find_map(|slot| {
                let add = cfa.above(slot.value.symbol()?)?;
                let (register, offset) = self.anchor(program, slot.address, u64::MAX)?;
                Some(Cfa::Deref {
                    register,
                    offset,
                    add,
                })
            })
        };
        let cfa_rule = in_register(program.kept_by_calls())
            .or_else(in_slot)
            .or_else(|| in_register(u64::MAX))?;
        // As in CFI, a saved register is read from its slot even while it has not changed. Of several, the first is the one that was saved.
        let (mut saved, link) = ([Recover::Undefined; 33], Base::RETURN_ADDRESS.value());
        for slot in slots().rev() {
            let column = match slot.value.symbol().filter(|it| it.offset == 0) {
                Some(it) if it.base == Base::RETURN_ADDRESS => 32,
                it => it.and_then(|it| it.base.register()).unwrap_or(Reg::MAX),
            };
            match (saved.get_mut(usize::from(column)), slot.address.above(cfa)) {
                (None, _) => {}
                (Some(found), Some(offset)) => *found = Recover::AtCfa(offset),
                (Some(found), None) => {
                    let place = self.anchor(program, slot.address, u64::MAX);
                    *found = place.map_or(*found, |(register, offset)| Recover::AtRegister {
                        register,
                        offset,
                    });
                }
            }
        }
        let return_address = match (saved[32], program.facts.lr) {
            (Recover::Undefined, Some(lr)) if self.get(lr) == link => Recover::in_register(lr),
            (Recover::Undefined, _) => Recover::in_register(self.holder_of(link)?),
            (slot, _) => slot,
        };
        let locate = |register| match saved[usize::from(register)] {
            Recover::Undefined if self.untouched >> register & 1 != 0 => Recover::Same,
            Recover::Undefined => (self.holder_of(Base::first(register).value()))
                .map_or(Recover::Undefined, Recover::in_register),
            slot => slot,
        };
        Some(Frame::new(program, cfa_rule, return_address, locate))
    }

    /// A register among these that `address` is a known distance from, and that distance.
    #[inline]
    fn anchor(&self, program: Program<'_>, address: Symbol, among: u64) -> Option<(Reg, i32)> {
        let distance = |register| Some((register, address.above(self.get(register).symbol()?)?));
        let (by_sp, by_fp) = (distance(program.facts.sp), distance(program.facts.fp));
        // The frame pointer is preferred: it stays valid if a callee or an unexplored path moves sp.
        let first = by_fp.filter(|_| by_sp.is_none() || self.has_frame_record(program));
        first.or(by_sp).or_else(|| {
            let known = self.listed & among & u64::from(u32::MAX);
            let preserved = known & u64::from(program.isa.preserved);
            (registers_in(preserved).chain(registers_in(known & !preserved))).find_map(distance)
        })
    }

    /// Whether the frame pointer is set up as the ABI describes.
    pub fn has_frame_record(&self, program: Program<'_>) -> bool {
        let (fp, record) = (program.facts.fp, program.facts.frame_record);
        let offset = record.map_or(0, |record| record.cfa + record.fp);
        self.word_at(program, (fp, offset)) == Base::first(fp).value()
    }

    /// The CFA that a rule computes less the true one, if both are offsets from one symbol.
    pub fn error_of(&self, program: Program<'_>, cfa: Cfa) -> Option<i32> {
        let value = match cfa {
            Cfa::Register { register, offset } => self.get(register).plus(offset.into()),
            Cfa::Deref {
                register,
                offset,
                add,
            } => self.word_at(program, (register, offset)).plus(add.into()),
            Cfa::Expression(_) => Value::Unknown,
        };
        value.symbol()?.above(program.first_cfa())
    }

    /// Resets the state to what a rule describes.
    pub fn seed_from(&mut self, program: Program<'_>, frame: &Frame) {
        self.reset(0, true);
        self.set(program.facts.sp, Base::assumed(program.facts.sp).value());
        match frame.cfa {
            Cfa::Register { register, offset } => self.set(register, below_cfa(program, offset)),
            Cfa::Deref {
                register,
                offset,
                add,
            } => {
                let column = Recover::AtRegister { register, offset };
                self.put(program, column, register, below_cfa(program, add));
            }
            Cfa::Expression(_) => {}
        }
        let return_address = Base::RETURN_ADDRESS.value();
        self.put(program, frame.return_address, UNTRACKED, return_address);
        for (register, column) in frame.columns(program) {
            self.put(program, column, register, Base::first(register).value());
        }
        self.path.has_stored = false;
    }

    /// Stores a value in the register or slot that `column`, the rule for the register `home`, names.
    pub fn put(&mut self, program: Program<'_>, column: Recover, home: Reg, value: Value) {
        let address = match column {
            Recover::Same => return self.set(home, value),
            Recover::Register { register, offset } => {
                return self.set(register, value.plus(-i64::from(offset)));
            }
            Recover::AtCfa(offset) => Value::Symbol(program.first_cfa()).plus(offset.into()),
            Recover::AtRegister { register, offset } => {
                if self.get(register).symbol().is_none() {
                    self.set(register, Base::assumed(register).value());
                }
                self.get(register).plus(offset.into())
            }
            _ => return,
        };
        if let Value::Symbol(address) = address {
            self.store(program, address, value, program.facts.word);
        }
    }
}
