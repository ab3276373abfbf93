//! The jump targets of one pass, each with the join of the states that paths bring to it.
//!
//! A state takes over a kilobyte. But in nearly all of them most registers are unknown or untouched, and the slots are
//! those that the prologue filled, so they are stored packed.

use core::ops::Range;

use super::state::{Path, Slot, State};
use super::value::{Base, Value};
use crate::sources::code::ir::{Position, Reg};
use crate::sources::code::rows::Mark;
use crate::sources::code::{Program, registers_in};
use crate::support::storage::{FixedVec, Storage};

/// A run of instructions from a jump target. It goes on past branches, up to the next target.
#[derive(Clone, Copy)]
pub(super) struct Block {
    untouched: u32,
    /// The registers whose values are listed from `values` on.
    listed: u32,
    values: u32,
    /// Of the `slot_count` slots from `slots` on, which other blocks share, those that it has.
    slots: u32,
    slot_count: u8,
    has_slot: u32,
    pub path: Path,
    is_waiting: bool,
    /// Another block had already run through here when this one was found.
    pub splits: bool,
    /// How many bytes its last run covered, and where the log has the marks of that run.
    pub length: u32,
    pub marks: (u32, u32),
}

/// A block's distance from the pass's origin, its mode, and its index.
type Key = (u64, u32, u32);

pub(super) struct Blocks {
    origin: u64,
    /// The worklist order: upwards from the origin, and then the blocks below it. For compiled code that is close to
    /// reverse postorder, so most of a block's predecessors run before it.
    keys: FixedVec<Key>,
    blocks: FixedVec<Block>,
    values: FixedVec<Value>,
    slots: FixedVec<Slot>,
    /// The slots of the last state that needed a list of its own.
    last_slots: Range<usize>,
    /// The place in `keys` of the block that is running.
    cursor: usize,
    waiting: u32,
}

impl Blocks {
    pub fn new(storage: &mut Storage, capacity: usize) -> Self {
        Self {
            origin: 0,
            keys: storage.vec(capacity),
            blocks: storage.vec(capacity),
            values: storage.vec(2 * capacity),
            slots: storage.vec(capacity / 4),
            last_slots: 0..0,
            cursor: 0,
            waiting: 0,
        }
    }

    pub fn clear(&mut self, origin: u64) {
        self.keys.clear();
        self.blocks.clear();
        self.values.clear();
        self.slots.clear();
        (self.origin, self.last_slots, self.cursor, self.waiting) = (origin, 0..0, 0, 0);
    }

    /// The index of the block at a position, or else the place for its key.
    #[inline]
    pub fn find(&self, position: Position) -> Result<usize, usize> {
        let wanted = (position.address.wrapping_sub(self.origin), position.mode);
        let place = self
            .keys
            .partition_point(|&(offset, mode, _)| (offset, mode) < wanted);
        match self.keys.get(place) {
            Some(&(offset, mode, index)) if (offset, mode) == wanted => Ok(index as usize),
            _ => Err(place),
        }
    }

    /// The address of the first block after `address`, which lies in the block that is running.
    #[inline]
    pub fn next_after(&self, address: u64) -> u64 {
        let mut later = self.keys[self.cursor..].iter().map(|key| key.0);
        let next = later.find(|&offset| offset > address.wrapping_sub(self.origin));
        let next = next.map_or(self.origin, |offset| offset.wrapping_add(self.origin));
        if next > address { next } else { u64::MAX }
    }

    #[inline]
    pub fn get(&mut self, index: usize) -> &mut Block {
        &mut self.blocks[index]
    }

    /// Each block with its address, in the order of the keys.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &Block)> {
        let address = |key: &Key| key.0.wrapping_add(self.origin);
        (self.keys.iter()).map(move |key| (address(key), &self.blocks[key.2 as usize]))
    }

    /// What a block's state has in a register.
    #[inline]
    pub fn value(&self, index: usize, register: Reg) -> Value {
        let (block, bit) = (&self.blocks[index], 1 << register);
        match block.listed & bit {
            0 if block.untouched & bit != 0 => Base::first(register).value(),
            0 => Value::Unknown,
            _ => self.values[(block.values + (block.listed & (bit - 1)).count_ones()) as usize],
        }
    }

    /// Adds a block that waits to be run, at the place that [`find`](Self::find) gave. False if there is no room.
    pub fn insert(
        &mut self,
        program: Program<'_>,
        place: usize,
        position: Position,
        state: &mut State,
    ) -> bool {
        if self.keys.room() == 0 || self.values.room() < 32 {
            return false;
        }
        if state.stored_slots.is_none() && self.slots[self.last_slots.clone()] != *state.slots() {
            if self.slots.room() < state.slots().len() {
                return false;
            }
            self.last_slots = self.slots.len()..self.slots.len() + state.slots().len();
            self.slots.extend(state.slots().iter().copied());
        }
        let slots = *state
            .stored_slots
            .get_or_insert(self.last_slots.start as u32);
        // sp is always listed, as a join may give it a new value.
        let (sp, values) = (1 << program.facts.sp, self.values.len() as u32);
        let mut listed = state.listed as u32 | sp;
        for register in registers_in(listed.into()) {
            match state.get(register) {
                // Drop small constants: a loop counter would force a second iteration, and might seem to index a saved
                // register. Keep a zero frame pointer, which marks a new thread, and large constants: frame sizes.
                Value::Constant(-1024..=1024)
                    if register != program.facts.fp && state.path.from_start =>
                {
                    listed &= !(1 << register)
                }
                value => self.values.push(value),
            }
        }
        // The new block splits an earlier one, which must be executed again to propagate its state here.
        let (offset, mut splits) = (position.address.wrapping_sub(self.origin), false);
        let modes = if program.facts.state_bits == 0 { 1 } else { 4 };
        for &(start, _, index) in self.keys[..place].iter().rev().take(modes) {
            let earlier = &mut self.blocks[index as usize];
            if start < offset && offset - start < earlier.length.into() {
                self.waiting += u32::from(!core::mem::replace(&mut earlier.is_waiting, true));
                splits = true;
            }
        }
        // Or that block has been split already, and the part of it that holds this place has yet to run.
        splits |= place.checked_sub(1).is_some_and(|before| {
            let earlier = &self.blocks[self.keys[before].2 as usize];
            earlier.splits && earlier.length == 0
        });
        let mut path = state.path;
        path.watched *= u32::from(!state.is_stale());
        self.keys
            .insert(place, (offset, position.mode, self.blocks.len() as u32));
        self.blocks.push(Block {
            untouched: state.untouched as u32 & !sp,
            listed,
            values,
            slots,
            slot_count: state.slots().len() as u8,
            has_slot: (1 << state.slots().len()) - 1,
            path,
            is_waiting: true,
            splits,
            length: 0,
            marks: (0, 0),
        });
        self.cursor += usize::from(place <= self.cursor && self.keys.len() > 1);
        self.waiting += 1;
        true
    }

    /// The join: keeps the values on which a block's state and `other` agree, and queues the block if any was lost.
    /// sp is left as it is, unless a new one is given.
    pub fn join(&mut self, program: Program<'_>, index: usize, other: &State, sp: Option<Value>) {
        let block = &mut self.blocks[index];
        let slots = &self.slots[block.slots as usize..][..block.slot_count.into()];
        let mut changed = false;
        if other.stored_slots != Some(block.slots) || other.slots().len() != slots.len() {
            for slot in registers_in(block.has_slot.into()) {
                if !other.slots().contains(&slots[usize::from(slot)]) {
                    (block.has_slot, changed) = (block.has_slot & !(1 << slot), true);
                }
            }
        }
        // A rule reads a saved register from its slot, so no row depends on whether the register still has the value.
        let has_slot = block.has_slot;
        let is_saved = |value: Value| {
            other.path.from_start
                && registers_in(has_slot.into()).any(|slot| slots[usize::from(slot)].value == value)
        };
        let lost = block.untouched & !other.untouched as u32;
        changed |=
            !registers_in(lost.into()).all(|register| is_saved(Base::first(register).value()));
        block.untouched &= !lost;
        for (register, mine) in
            registers_in(block.listed.into()).zip(&mut self.values[block.values as usize..])
        {
            let both = match (*mine, other.get(register)) {
                _ if register == program.facts.sp => sp.unwrap_or(*mine),
                (Value::Index(mine), Value::Index(theirs)) => Value::Index(mine.max(theirs)),
                (mine, theirs) if mine == theirs => continue,
                _ => Value::Unknown,
            };
            changed |= both != *mine && !(*mine == Base::RETURN_ADDRESS.value() && is_saved(*mine));
            *mine = both;
        }
        let (path, theirs) = (&mut block.path, &other.path);
        if path.mark == Mark::Holds && theirs.mark != Mark::Holds {
            (path.mark, changed) = (theirs.mark, true);
        }
        changed |= path.misaligned & !theirs.misaligned
            | path.has_left & !theirs.has_left
            | !path.cloned & theirs.cloned;
        path.misaligned &= theirs.misaligned;
        path.has_left &= theirs.has_left;
        path.cloned |= theirs.cloned;
        if changed {
            path.watched = 0;
            self.waiting += u32::from(!core::mem::replace(&mut block.is_waiting, true));
        }
    }

    /// Loads the state of the next queued block, and gives its index and position. The worklist is scanned round-robin, so
    /// many back edges into one long block cost one more execution of it. The scan is charged to `steps`.
    pub fn take(&mut self, state: &mut State, steps: &mut u32) -> Option<(usize, Position)> {
        self.waiting = self.waiting.checked_sub(1)?;
        let mut order = (self.cursor + 1..self.keys.len())
            .chain(0..self.keys.len())
            .enumerate();
        let passed;
        (passed, self.cursor) =
            order.find(|&(_, place)| self.blocks[self.keys[place].2 as usize].is_waiting)?;
        *steps = steps.saturating_sub(passed as u32 / 16);
        let (offset, mode, index) = self.keys[self.cursor];
        let block = &mut self.blocks[index as usize];
        (block.is_waiting, block.length) = (false, 0);
        state.restore(block.untouched.into(), block.listed.into(), block.path);
        for (register, &value) in
            registers_in(block.listed.into()).zip(&self.values[block.values as usize..])
        {
            state.values[usize::from(register)] = value;
        }
        let stored =
            (block.has_slot.count_ones() == block.slot_count.into()).then_some(block.slots);
        if stored.is_none()
            || state.stored_slots != stored
            || state.slots().len() != block.slot_count.into()
        {
            let slots = registers_in(block.has_slot.into())
                .map(|slot| self.slots[block.slots as usize + usize::from(slot)]);
            state.set_slots(slots, stored);
        }
        let address = offset.wrapping_add(self.origin);
        Some((index as usize, Position::new(address, mode)))
    }
}
