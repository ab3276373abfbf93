//! Turns a state into a rule.

use super::ir::Reg;
use super::state::State;
use super::value::{Base, Symbol, Value};
use super::{Program, registers_in};
use crate::rule::{Cfa, Recover, Rule};

/// The rule at an instruction, from the state that a function's start leads to there.
pub(super) fn from_start(program: Program<'_>, state: &State) -> Option<Rule> {
    let cfa = program.first_cfa();
    let sp = state.sp(program)?;
    // What lies below sp is not in a snapshot, and a signal may have overwritten it.
    let slots = || {
        state
            .slots()
            .iter()
            .filter(move |slot| slot.address.above(sp).is_none_or(|height| height >= 0))
    };
    let cfa_rule = match anchor(program, state, cfa) {
        Some((register, offset)) => Cfa::Register { register, offset },
        None => slots().find_map(|slot| {
            let add = cfa.above(slot.value.symbol()?)?;
            let (register, offset) = anchor(program, state, slot.address)?;
            Some(Cfa::Deref {
                register,
                offset,
                add,
            })
        })?,
    };
    let locate = |value: Value, home: Option<Reg>| {
        // Any call on a path that was not seen overwrites the link register, and leaves its slot alone.
        let is_saved_link = home == program.facts.lr && slots().any(|slot| slot.value == value);
        if !is_saved_link && home.is_some_and(|home| state.get(home) == value) {
            return home.map(Recover::in_register);
        }
        let mut copies = slots().filter(|slot| slot.value == value);
        let saved = copies.find_map(|slot| match slot.address.above(cfa) {
            Some(offset) => Some(Recover::AtCfa(offset)),
            None => anchor(program, state, slot.address)
                .map(|(register, offset)| Recover::AtRegister { register, offset }),
        });
        let moved = || (0..32).find(|&register| state.get(register) == value);
        saved.or_else(|| moved().map(Recover::in_register))
    };
    let return_address = locate(Base::RETURN_ADDRESS.value(), program.facts.lr)?;
    Some(rule(program, cfa_rule, return_address, |register| {
        locate(Base::first(register).value(), Some(register))
    }))
}

/// A register that `address` is a known distance from, and that distance.
fn anchor(program: Program<'_>, state: &State, address: Symbol) -> Option<(Reg, i32)> {
    let (sp, fp) = (program.facts.sp, program.facts.fp);
    // A frame pointer holds even if sp moves on a path that was not seen, or in a callee.
    let first = if has_frame_record(program, state) {
        [fp, sp]
    } else {
        [sp, fp]
    };
    let mut registers = first
        .into_iter()
        .chain(registers_in(program.isa.preserved.into()))
        .chain(0..32);
    registers.find_map(|register| Some((register, address.above(state.get(register).symbol()?)?)))
}

/// Whether the frame pointer is set up as the ABI describes.
pub(super) fn has_frame_record(program: Program<'_>, state: &State) -> bool {
    let fp = program.facts.fp;
    let offset = program
        .facts
        .frame_record
        .map_or(0, |record| record.cfa + record.fp);
    state.load(program, (fp, offset), program.facts.word, false) == Base::first(fp).value()
}

/// The rule at the instruction where an exploration began, from the state in which it returns
/// to `target`, with sp at `cfa`.
pub(super) fn from_return(
    program: Program<'_>,
    state: &State,
    target: Value,
    mut cfa: Symbol,
) -> Option<Rule> {
    let target = target.symbol()?;
    if program.facts.call_pushes() {
        match target.loaded_from() {
            // The call put it just below the CFA, wherever the code has moved it since.
            Some(slot) => {
                cfa = slot
                    .base
                    .plus(slot.offset.checked_add(program.facts.word.into())?)
            }
            // It has been popped already. If not, this is a jump that only looks like a return.
            None if cfa.above(program.first_sp())? <= 0 => {}
            None => return None,
        }
    }
    let cfa_rule = match cfa.base.source() {
        None => Cfa::Register {
            register: cfa.base.register()?,
            offset: cfa.offset,
        },
        Some(slot) => Cfa::Deref {
            register: slot.base.register()?,
            offset: slot.offset,
            add: cfa.offset,
        },
    };
    let locate = |value: Symbol| match value.loaded_from() {
        // Nothing lay below sp. The path has stored something unknown there itself.
        Some(slot)
            if slot
                .above(program.first_sp())
                .is_some_and(|height| height < 0) =>
        {
            None
        }
        None => Some(Recover::Register {
            register: value.base.register()?,
            offset: value.offset,
        }),
        Some(slot) => match slot.above(cfa) {
            Some(offset) => Some(Recover::AtCfa(offset)),
            None => Some(Recover::AtRegister {
                register: slot.base.register()?,
                offset: slot.offset,
            }),
        },
    };
    let return_address = locate(target).filter(|_| target.offset == 0)?;
    Some(rule(program, cfa_rule, return_address, |register| {
        locate(state.get(register).symbol()?)
    }))
}

fn rule(
    program: Program<'_>,
    cfa: Cfa,
    return_address: Recover,
    locate: impl Fn(Reg) -> Option<Recover>,
) -> Rule {
    let mut rule = Rule::new(cfa, return_address);
    for register in registers_in(program.isa.preserved.into()) {
        rule.registers[usize::from(register)] = match locate(register) {
            Some(Recover::Register {
                register: from,
                offset: 0,
            }) if from == register => Recover::Same,
            found => found.unwrap_or(Recover::Undefined),
        };
    }
    if let Some(lr) = program.facts.lr {
        rule.registers[usize::from(lr)] = Recover::Undefined;
    }
    rule
}
