//! The states of an exploration's blocks, packed.
//!
//! A state takes over a kilobyte, but in nearly all of them most registers are unknown or untouched, and the
//! slots are those that the prologue filled.

use core::ops::Range;

use super::registers_in;
use super::state::{Circumstances, Slot, State};
use super::value::{Base, Value};
use crate::arch::Facts;
use crate::support::storage::{FixedVec, Storage};

/// Room for the registers and the slots of all states. No compiled function has come near either.
const MAX_VALUES: usize = 6 << 10;
const MAX_SLOTS: usize = 1 << 10;

#[derive(Clone, Copy)]
pub(super) struct Stored {
    /// The registers that have their first values, and those whose values are listed from `values` on.
    untouched: u32,
    listed: u32,
    values: u16,
    /// The slots listed from `slots` on that it has. Other states share the list.
    has_slot: u32,
    slots: u16,
    circumstances: Circumstances,
}

/// Both lists keep the capacity that they are made with, so nothing here allocates.
pub(super) struct Store {
    values: FixedVec<Value>,
    slots: FixedVec<Slot>,
    /// The slots of the last state that needed a list of its own.
    last_slots: Range<usize>,
}

impl Store {
    pub fn new(storage: &mut Storage) -> Self {
        Self {
            values: storage.vec(MAX_VALUES),
            slots: storage.vec(MAX_SLOTS),
            last_slots: 0..0,
        }
    }

    pub fn clear(&mut self) {
        self.values.clear();
        self.slots.clear();
        self.last_slots = 0..0;
    }

    /// `None` if there is no room. sp is always listed, as merging may give it a new value.
    pub fn add(&mut self, state: &State, facts: &Facts) -> Option<Stored> {
        let (sp, registers) = (facts.sp, facts.names.len().min(32) as u8);
        let (mut untouched, mut listed) = (0, 0_u32);
        for register in 0..registers {
            match state.get(register) {
                value if value == Base::first(register).value() && register != sp => {
                    untouched |= 1 << register
                }
                Value::Unknown if register != sp => {}
                _ => listed |= 1 << register,
            }
        }
        (self.values.len() + listed.count_ones() as usize <= MAX_VALUES).then_some(())?;
        if self.slots[self.last_slots.clone()] != *state.slots() {
            (self.slots.len() + state.slots().len() <= MAX_SLOTS).then_some(())?;
            self.last_slots = self.slots.len()..self.slots.len() + state.slots().len();
            self.slots.extend(state.slots().iter().copied());
        }
        let values = self.values.len() as u16;
        self.values
            .extend(registers_in(listed.into()).map(|register| state.get(register)));
        let (slots, has_slot) = (
            self.last_slots.start as u16,
            (1 << self.last_slots.len()) - 1,
        );
        Some(Stored {
            untouched,
            listed,
            values,
            has_slot,
            slots,
            circumstances: state.circumstances,
        })
    }

    pub fn load(&self, stored: &Stored, state: &mut State) {
        let untouched = registers_in(stored.untouched.into())
            .map(|register| (register, Base::first(register).value()));
        let listed = registers_in(stored.listed.into())
            .zip(self.values[stored.values.into()..].iter().copied());
        let slots = registers_in(stored.has_slot.into())
            .map(|index| self.slots[usize::from(stored.slots) + usize::from(index)]);
        state.restore(untouched.chain(listed), slots, stored.circumstances);
    }

    /// Puts in the place of a state what merging has made of it, which knows no register or slot that it did not.
    pub fn update(&mut self, stored: &mut Stored, state: &State) {
        for register in registers_in(stored.untouched.into()) {
            stored.untouched &= !(u32::from(state.get(register) == Value::Unknown) << register);
        }
        for (register, value) in
            registers_in(stored.listed.into()).zip(&mut self.values[stored.values.into()..])
        {
            *value = state.get(register);
        }
        for index in registers_in(stored.has_slot.into()) {
            let slot = &self.slots[usize::from(stored.slots) + usize::from(index)];
            stored.has_slot &= !(u32::from(!state.slots().contains(slot)) << index);
        }
        stored.circumstances = state.circumstances;
    }
}
