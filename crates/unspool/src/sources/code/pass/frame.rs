//! From a state to the rule that it gives, and from a rule to a state of which it is true.

use super::state::State;
use super::value::{Base, Symbol, Value};
use crate::rule::{Cfa, Columns, Recover, Rule, ShortRule};
use crate::sources::code::ir::{Reg, UNTRACKED};
use crate::sources::code::{Program, registers_in};

/// The most registers that an ABI has a call preserve.
const MAX_PRESERVED: usize = 12;

/// A rule with only the columns that code can give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame {
    pub cfa: Cfa,
    pub return_address: Recover,
    /// The registers that a call preserves, by rising number.
    pub saved: [Recover; MAX_PRESERVED],
}

impl Frame {
    /// `locate` gives each preserved register's column.
    pub fn new(
        program: Program<'_>,
        cfa: Cfa,
        return_address: Recover,
        mut locate: impl FnMut(Reg) -> Recover,
    ) -> Self {
        let mut saved = [Recover::Same; MAX_PRESERVED];
        for (register, column) in registers_in(program.isa.preserved.into()).zip(&mut saved) {
            *column = Some(locate(register))
                .filter(|&it| it != Recover::in_register(register))
                .unwrap_or(Recover::Same);
        }
        Self {
            cfa,
            return_address,
            saved,
        }
    }

    /// The frame that a table's row describes. It says nothing of the other registers.
    pub fn of_row(program: Program<'_>, rule: &ShortRule) -> Self {
        let locate = |register| {
            if register == program.facts.fp {
                rule.fp
            } else {
                Recover::Undefined
            }
        };
        Self::new(program, rule.cfa, rule.return_address, locate)
    }

    fn columns(&self, program: Program<'_>) -> impl Iterator<Item = (Reg, Recover)> {
        registers_in(program.isa.preserved.into()).zip(self.saved)
    }

    pub fn rule(&self, program: Program<'_>) -> Rule {
        let mut rule = Rule::new(self.cfa, self.return_address);
        for (register, column) in self
            .columns(program)
            .chain(program.facts.lr.map(|lr| (lr, Recover::Undefined)))
        {
            rule.registers[usize::from(register)] = column;
        }
        rule
    }

    pub fn short(&self, program: Program<'_>) -> ShortRule {
        self.rule(program).short(program.facts)
    }

    /// The registers that it reads.
    pub fn inputs(&self, program: Program<'_>) -> u32 {
        let columns = self
            .columns(program)
            .map(|(register, column)| column_input(column, register));
        columns.fold(
            cfa_input(self.cfa) | column_input(self.return_address, program.facts.sp),
            |all, one| all | one,
        )
    }

    /// Whether it is that of x86's `push %rbp; mov %rsp, %rbp`.
    pub fn is_by_frame_pointer(&self, program: Program<'_>) -> bool {
        let (facts, size) = (program.facts, 2 * i32::from(program.facts.word));
        facts.call_pushes()
            && self.cfa.offset_from(facts.fp) == Some(size)
            && self.return_address == Recover::AtCfa(-size / 2)
            && self
                .columns(program)
                .any(|column| column == (facts.fp, Recover::AtCfa(-size)))
    }
}

pub(super) fn cfa_input(cfa: Cfa) -> u32 {
    match cfa {
        Cfa::Register { register, .. } | Cfa::Deref { register, .. } => {
            1_u32.checked_shl(register.into()).unwrap_or(0)
        }
        Cfa::Expression(_) => 0,
    }
}

/// The register that the column of `home` reads, as a mask.
pub(super) fn column_input(column: Recover, home: Reg) -> u32 {
    match column {
        Recover::Same => 1 << home,
        Recover::Register { register, .. } | Recover::AtRegister { register, .. } => {
            1_u32.checked_shl(register.into()).unwrap_or(0)
        }
        _ => 0,
    }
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
        let mut saved = [None; 33];
        for slot in slots().rev() {
            let column = match slot.value {
                Value::Symbol(Symbol {
                    base: Base::RETURN_ADDRESS,
                    offset: 0,
                }) => Some(32),
                Value::Symbol(Symbol { base, offset: 0 }) => base.register(),
                _ => None,
            };
            let Some(column) = column else { continue };
            let by_register = || {
                let (register, offset) = self.anchor(program, slot.address, u64::MAX)?;
                Some(Recover::AtRegister { register, offset })
            };
            let place = &mut saved[usize::from(column)];
            *place = slot
                .address
                .above(cfa)
                .map(Recover::AtCfa)
                .or_else(by_register)
                .or(*place);
        }
        let locate = |column: Reg, value: Value, home: Option<Reg>| {
            let holder = || {
                home.filter(|&home| self.get(home) == value)
                    .or_else(|| self.holder_of(value))
            };
            saved[usize::from(column)].or_else(|| holder().map(Recover::in_register))
        };
        let return_address = locate(32, Base::RETURN_ADDRESS.value(), program.facts.lr)?;
        Some(Frame::new(program, cfa_rule, return_address, |register| {
            locate(register, Base::first(register).value(), Some(register))
                .unwrap_or(Recover::Undefined)
        }))
    }

    /// A register among these that `address` is a known distance from, and that distance.
    fn anchor(&self, program: Program<'_>, address: Symbol, among: u64) -> Option<(Reg, i32)> {
        let (sp, fp) = (program.facts.sp, program.facts.fp);
        // A frame pointer holds even if sp moves on a path that was not seen, or in a callee.
        let first = if self.has_frame_record(program) {
            [fp, sp]
        } else {
            [sp, fp]
        };
        let (known, preserved) = (
            self.listed & among & u64::from(u32::MAX),
            u64::from(program.isa.preserved),
        );
        let mut registers = first
            .into_iter()
            .chain(registers_in(known & preserved))
            .chain(registers_in(known & !preserved));
        registers
            .find_map(|register| Some((register, address.above(self.get(register).symbol()?)?)))
    }

    /// Whether the frame pointer is set up as the ABI describes.
    pub fn has_frame_record(&self, program: Program<'_>) -> bool {
        let fp = program.facts.fp;
        let offset = program
            .facts
            .frame_record
            .map_or(0, |record| record.cfa + record.fp);
        self.load(program, (fp, offset), program.facts.word, false) == Base::first(fp).value()
    }

    /// How far above the true CFA a rule puts it, if that can be told.
    pub fn error_of(&self, program: Program<'_>, cfa: Cfa) -> Option<i32> {
        let value = match cfa {
            Cfa::Register { register, offset } => self.get(register).plus(offset.into()),
            Cfa::Deref {
                register,
                offset,
                add,
            } => self
                .load(program, (register, offset), program.facts.word, false)
                .plus(add.into()),
            Cfa::Expression(_) => Value::Unknown,
        };
        value.symbol()?.above(program.first_cfa())
    }

    /// Makes it know just what a rule says.
    pub fn believe(&mut self, program: Program<'_>, frame: &Frame) {
        self.reset(0, true);
        self.set(program.facts.sp, Base::assumed(program.facts.sp).value());
        match frame.cfa {
            Cfa::Register { register, offset } => self.set(
                register,
                Value::Symbol(program.first_cfa()).plus(-i64::from(offset)),
            ),
            Cfa::Deref {
                register,
                offset,
                add,
            } => {
                let value = Value::Symbol(program.first_cfa()).plus(-i64::from(add));
                self.put(
                    program,
                    Recover::AtRegister { register, offset },
                    register,
                    value,
                );
            }
            Cfa::Expression(_) => {}
        }
        self.put(
            program,
            frame.return_address,
            UNTRACKED,
            Base::RETURN_ADDRESS.value(),
        );
        for (register, column) in frame.columns(program) {
            self.put(program, column, register, Base::first(register).value());
        }
        self.path.has_stored = false;
    }

    /// Puts a value where the column of `home` says that it is.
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
