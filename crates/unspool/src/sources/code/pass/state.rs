//! The registers and the stack at one instruction, and the transfer function: what operations do to them.

use super::value::{Base, Symbol, TableEntry, Value};
use crate::sources::code::ir::{Condition, FLAGS, Instruction, Op, Place, Reg, UNTRACKED, Width};
use crate::sources::code::rows::Mark;
use crate::sources::code::{Program, registers_in};

/// Stack slots remembered at once. No ABI has more than 14 registers to save.
const MAX_SLOTS: usize = 20;
/// The bit that stands for the slots in a mask of registers.
const SLOTS: u64 = 1 << 63;

/// A word on the stack whose contents are known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot {
    pub address: Symbol,
    pub value: Value,
}

/// The operands of the comparison that set the flags.
#[derive(Clone, Copy, Debug)]
struct Comparison {
    left: Reg,
    right: Reg,
    /// Where the left one came from, if it is a temporary.
    place: Option<Place>,
    constant: Option<i64>,
}

/// The last call on a path that was made with an aligned stack. If the path later turns out inconsistent, the
/// likely cause is that this call does not return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Suspect {
    /// The low half of its address.
    pub call: u32,
    /// sp at the call, as an offset from a value of sp that is known to be aligned.
    pub height: Option<i32>,
}

/// What is known of the path that led to a state.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Path {
    /// Values are in terms of the caller's registers, so only what the path has stored is on the stack.
    pub from_start: bool,
    pub suspect: Option<Suspect>,
    /// A call that may not return was made with the stack out of alignment.
    pub misaligned: bool,
    /// A system call may have started a thread on another stack.
    pub cloned: bool,
    /// The path has made a tail call. It is followed only to find a return that validates the start.
    pub has_left: bool,
    /// The path has run an epilogue, and the popped slots have been discarded.
    pub has_popped: bool,
    /// Nothing but padding has run since a call, which may not have returned.
    pub is_after_call: bool,
    /// The path was seeded from a table's row; and whether it has written to the stack since.
    pub is_seeded: bool,
    pub has_stored: bool,
    /// The cached row for this state, and the registers that it depends on. If there are none, it must be recomputed.
    pub mark: Mark,
    pub watched: u32,
    /// The table's row that it was last compared with.
    pub claim: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct State {
    /// The registers that still hold their initial values, and those whose value is in `values`. The rest are unknown.
    pub(super) untouched: u64,
    pub(super) listed: u64,
    pub(super) values: [Value; UNTRACKED as usize],
    slots: [Slot; MAX_SLOTS],
    slot_count: u8,
    /// The index of an identical list of slots in the arena, which saves copying them into each block.
    pub(super) stored_slots: Option<u32>,
    /// The registers that have been written since the path's mark was made.
    changed: u64,
    last_load: Option<Place>,
    flags: Option<Comparison>,
    /// A word of memory that a bounds check has just limited, as in `cmpl $9, (%rdi); ja`.
    bounded: Option<(Place, Value)>,
    /// The registers written since the last comparison. Writing an operand invalidates `flags` and `bounded`.
    since_comparison: u64,
    pub path: Path,
}

impl State {
    /// The state at an arbitrary instruction: each register and each word of memory is a symbol for its own initial value.
    pub fn anywhere() -> Self {
        let empty = Slot {
            address: Base::first(0).plus(0),
            value: Value::Unknown,
        };
        Self {
            untouched: u32::MAX.into(),
            listed: 0,
            values: [Value::Unknown; UNTRACKED as usize],
            slots: [empty; MAX_SLOTS],
            slot_count: 0,
            stored_slots: None,
            changed: 0,
            last_load: None,
            flags: None,
            bounded: None,
            since_comparison: 0,
            path: Path::default(),
        }
    }

    /// Resets it to the state on entry to a function.
    pub fn enter_function(&mut self, program: Program<'_>) {
        self.reset(program.kept_by_calls(), true);
        let address = Base::RETURN_ADDRESS.value();
        match program.facts.lr {
            Some(lr) => self.set(lr, address),
            None => self.store(program, program.first_sp(), address, program.facts.word),
        }
    }

    /// Makes everything unknown, except that these registers hold their initial values.
    pub fn reset(&mut self, untouched: u64, from_start: bool) {
        self.restore(untouched, 0, Path::default());
        self.path.from_start = from_start;
        self.set_slots([].into_iter(), None);
    }

    /// Begins a block. The values of the `listed` registers are still to be filled in.
    #[inline]
    pub(super) fn restore(&mut self, untouched: u64, listed: u64, path: Path) {
        (self.untouched, self.listed, self.path) = (untouched, listed, path);
        (self.changed, self.flags, self.bounded) = (0, None, None);
    }

    pub(super) fn set_slots(&mut self, slots: impl Iterator<Item = Slot>, stored: Option<u32>) {
        (self.slot_count, self.stored_slots) = (0, stored);
        for (place, slot) in self.slots.iter_mut().zip(slots) {
            (*place, self.slot_count) = (slot, self.slot_count + 1);
        }
    }

    #[inline(always)]
    pub fn get(&self, register: Reg) -> Value {
        let bit = 1 << (register % 64);
        match self.values.get(usize::from(register)) {
            Some(&value) if self.listed & bit != 0 => value,
            _ if self.untouched & bit != 0 => Base::first(register).value(),
            _ => Value::Unknown,
        }
    }

    #[inline(always)]
    pub fn set(&mut self, register: Reg, value: Value) {
        let bit = 1 << (register % 64);
        self.clobber(bit);
        match (value, self.values.get_mut(usize::from(register))) {
            (Value::Unknown, _) | (_, None) => {}
            (Value::Symbol(symbol), _) if symbol == Base::first(register).plus(0) => {
                self.untouched |= bit
            }
            (_, Some(place)) => (*place, self.listed) = (value, self.listed | bit),
        }
    }

    #[inline(always)]
    pub fn clobber(&mut self, mask: u64) {
        (self.untouched, self.listed) = (self.untouched & !mask, self.listed & !mask);
        self.changed |= mask;
        self.since_comparison |= mask;
    }

    /// The comparison that the flags and the registers still hold.
    #[inline(always)]
    fn flags(&self) -> Option<Comparison> {
        // A temporary is reused at once, and the comparison has what it needs of one.
        let inputs = |it: &Comparison| (1 << it.left | 1 << it.right) & u64::from(u32::MAX) | FLAGS;
        (self.flags).filter(|it| inputs(it) & self.since_comparison == 0)
    }

    #[inline(always)]
    fn bounded(&self) -> Option<(Place, Value)> {
        (self.bounded).filter(|((base, _), _)| self.since_comparison >> base & 1 == 0)
    }

    #[inline]
    pub fn sp(&self, program: Program<'_>) -> Option<Symbol> {
        self.get(program.facts.sp).symbol()
    }

    #[inline]
    pub fn slots(&self) -> &[Slot] {
        &self.slots[..usize::from(self.slot_count)]
    }

    pub fn has_slot_with(&self, value: Value) -> bool {
        self.slots().iter().any(|slot| slot.value == value)
    }

    /// Whether a register or slot that the path's cached row depends on has changed.
    #[inline(always)]
    pub fn is_stale(&self) -> bool {
        self.path.watched == 0 || self.changed & (u64::from(self.path.watched) | SLOTS) != 0
    }

    pub fn set_mark(&mut self, mark: Mark, watched: u32) {
        (self.path.mark, self.path.watched, self.changed) = (mark, watched, 0);
    }

    /// Whether the link register or a callee-saved one has been stored on the stack.
    pub fn has_saved(&self, program: Program<'_>) -> bool {
        let mut values = self.slots().iter().filter_map(|slot| slot.value.symbol());
        values.any(|it| match it.base.register() {
            Some(register) => register != program.facts.sp,
            None => it.base == Base::RETURN_ADDRESS && program.facts.lr.is_some(),
        })
    }

    /// Whether every register that a call preserves is as it was at first.
    pub fn is_untouched(&self, program: Program<'_>) -> bool {
        u64::from(program.isa.preserved) & !self.untouched == 0
            && self.sp(program) == Some(program.first_sp())
    }

    /// Whether a register is a known distance from the first sp.
    pub fn points_into_frame(&self, program: Program<'_>, register: Reg) -> bool {
        (self.get(register).symbol()).is_some_and(|it| it.base == program.first_sp().base)
    }

    /// The lowest register that holds a value.
    pub fn holder_of(&self, value: Value) -> Option<Reg> {
        let own = value.symbol().and_then(|it| it.base.register());
        let untouched = own.map_or(0, |it| self.untouched & 1 << it);
        registers_in((self.listed | untouched) & u64::from(u32::MAX))
            .find(|&it| self.get(it) == value)
    }

    /// The transfer function: executes the instruction at `address`, apart from its effect on control flow.
    #[inline(always)]
    pub fn run(&mut self, program: Program<'_>, instruction: &Instruction, address: u64) {
        self.last_load = None;
        for op in instruction.ops() {
            self.apply(program, op, address);
        }
        self.clobber(instruction.clobbers);
        if self.changed >> program.facts.sp & 1 != 0 && self.sp(program).is_none() {
            self.set(program.facts.sp, Base::computed_at(address).value());
        }
    }

    #[inline(always)]
    fn apply(&mut self, program: Program<'_>, op: &Op, address: u64) {
        let known = self.listed | self.untouched;
        let is_unknown = |register: Reg| known >> (register % 64) & 1 == 0;
        let (to, value) = match *op {
            // Fast path: most instructions have only unknown operands.
            Op::Move(to, from, _) | Op::Extend(to, from, _) | Op::ShiftLeft(to, from, _)
                if is_unknown(from) =>
            {
                return self.clobber(1 << to);
            }
            Op::Add(to, left, right) if is_unknown(left) && is_unknown(right) => {
                return self.clobber(1 << to);
            }
            Op::Store(_, (base, _), _) if is_unknown(base) => return,
            Op::Move(to, from, offset) => (to, self.get(from).plus(offset.into())),
            Op::Constant(to, value) => return self.set(to, Value::Constant(value)),
            Op::Address(to, address) => return self.set(to, Value::Address(address)),
            Op::Add(to, left, right) => (to, self.get(left).add(self.get(right))),
            Op::Subtract(to, left, right) => match self.get(right) {
                Value::Constant(by) => (to, self.get(left).plus(by.wrapping_neg())),
                _ => (to, Value::Unknown),
            },
            Op::ShiftLeft(to, from, by) => (to, self.get(from).shift_left(by)),
            Op::Extend(to, from, width) if width.size() >= program.facts.word => {
                (to, self.get(from))
            }
            Op::Extend(to, from, width) => (to, self.get(from).extend(width)),
            Op::And(to, from, mask) => match self.get(from) {
                Value::Constant(value) => (to, Value::Constant(value & mask)),
                Value::Symbol(_) if mask < 0 => (to, Base::computed_at(address).value()),
                // `and $7` bounds a switch's index. A mask of 0xff or more is only a zero extension.
                _ if (1..0xff).contains(&mask) && (mask + 1).count_ones() == 1 => {
                    (to, Value::Index(mask as u16 + 1))
                }
                _ => (to, Value::Unknown),
            },
            Op::Load(to, place, width) => {
                self.last_load = (place.0 < 32).then_some(place);
                match self.bounded() {
                    Some((bounded, index)) if bounded == place => (to, index),
                    _ if is_unknown(place.0) => return self.clobber(1 << to),
                    _ => (to, self.load(program, place, width)),
                }
            }
            Op::Store(from, (base, offset), size) => {
                if let Value::Symbol(address) = self.get(base).plus(offset.into()) {
                    self.store(program, address, self.get(from), size);
                }
                return;
            }
            Op::Compare(left, right) => {
                let constant = match self.get(right) {
                    Value::Constant(value) => Some(value),
                    _ => None,
                };
                let place = self.last_load.filter(|_| left >= 32);
                self.flags = Some(Comparison {
                    left,
                    right,
                    place,
                    constant,
                });
                return (self.bounded, self.since_comparison) = (self.bounded(), 0);
            }
        };
        self.set(to, value);
    }

    #[inline(always)]
    fn load(&self, program: Program<'_>, (base, offset): Place, width: Width) -> Value {
        let is_whole = width.size() == program.facts.word;
        match self.get(base).plus(offset.into()) {
            Value::Symbol(address) if is_whole => self.contents(address),
            Value::Address(address) if is_whole => Value::Contents(address),
            Value::InTable(table, count) => Value::Entry(TableEntry {
                table,
                count,
                width,
                shift: 0,
                plus: 0,
            }),
            _ => Value::Unknown,
        }
    }

    /// The word at a place.
    pub fn word_at(&self, program: Program<'_>, place: Place) -> Value {
        self.load(program, place, Width::new(program.facts.word, false))
    }

    /// The word at an address on the stack.
    #[inline]
    pub fn contents(&self, address: Symbol) -> Value {
        match self.slots().iter().find(|slot| slot.address == address) {
            Some(slot) => slot.value,
            None if self.path.from_start => Value::Unknown,
            None => address.first_contents().map_or(Value::Unknown, Base::value),
        }
    }

    pub fn store(&mut self, program: Program<'_>, address: Symbol, value: Value, size: u8) {
        let word = program.facts.word;
        self.bounded = None;
        // A store through a pointer from the caller is assumed not to alias this frame.
        if self.path.from_start
            && address.base != program.first_sp().base
            && !address.base.is_opaque()
        {
            return;
        }
        let overlap = 1 - i32::from(word)..i32::from(size);
        self.path.has_stored = true;
        let is_hit = |slot: &Slot| {
            slot.address
                .above(address)
                .is_some_and(|it| overlap.contains(&it))
        };
        self.retain(|slot| !is_hit(slot));
        // Only 32-bit code is so short of registers that it spills the addresses of its tables.
        let is_pushed = || self.sp(program).and_then(|sp| address.above(sp)) == Some(-8);
        let is_kept = match value {
            Value::Address(_) => word == 4 || !self.path.from_start || is_pushed(),
            _ => value.symbol().is_some(),
        };
        if size != word || !is_kept {
            return;
        }
        if self.slots().len() == MAX_SLOTS {
            // Make room by evicting spills and popped slots. Saved registers stay.
            let (sp, kept) = (
                self.sp(program),
                program.kept_by_calls() | program.link_mask(),
            );
            let is_saved = |value| {
                value == Base::RETURN_ADDRESS.value()
                    || registers_in(kept).any(|it| value == Base::first(it).value())
            };
            self.retain(|slot| is_saved(slot.value) && !slot.is_below(sp));
        }
        if let Some(free) = self.slots.get_mut(usize::from(self.slot_count)) {
            *free = Slot { address, value };
            (self.slot_count, self.stored_slots) = (self.slot_count + 1, None);
            self.changed |= SLOTS;
        }
    }

    #[inline]
    fn retain(&mut self, keep: impl Fn(&Slot) -> bool) {
        while let Some(index) = self.slots().iter().position(|slot| !keep(slot)) {
            self.slots
                .copy_within(index + 1..self.slot_count.into(), index);
            (self.slot_count, self.stored_slots) = (self.slot_count - 1, None);
            self.changed |= SLOTS;
        }
    }

    /// Discards popped slots before a possible tail call. Otherwise the next function's frame would cover them, and
    /// appear to have saved registers there.
    pub fn forget_popped(&mut self, program: Program<'_>) {
        if self.is_untouched(program) {
            let count = self.slot_count;
            self.retain(|slot| !slot.is_below(Some(program.first_sp())));
            self.path.has_popped |= self.slot_count < count;
        }
    }

    /// Forgets what a callee may change: what lies below sp, and all registers but those that it `keeps`.
    pub fn enter_call(&mut self, program: Program<'_>, keeps: u64) {
        self.clobber(!(keeps | SLOTS));
        self.bounded = None;
        let sp = self.sp(program);
        self.retain(|slot| !slot.is_below(sp));
    }

    /// What a register must hold, on a path where this condition does.
    #[inline]
    pub fn implied(&self, program: Program<'_>, condition: Condition) -> Option<(Reg, Value)> {
        let (flags, sp) = (self.flags()?, program.facts.sp);
        let (left, right) = (flags.left, flags.right);
        // A loop that probes the stack page by page ends when sp meets a register.
        if condition == Condition::Equal && flags.constant.is_none() && (left == sp || right == sp)
        {
            let other = if left == sp { right } else { left };
            let value = self.get(other).symbol().filter(|_| other < 32)?;
            return Some((sp, Value::Symbol(value)));
        }
        // A caller's value is never replaced by a switch bound, as the rule needs it. OpenSSL's inner AES-GCM loop, for
        // one, gets its count of rounds in rbp and compares that.
        let is_callers = self.path.from_start || left == program.facts.fp;
        let protected = self.untouched * u64::from(is_callers);
        let index = flags.index_if(condition)?;
        (left < 32 && (protected | 1 << sp) >> left & 1 == 0).then_some((left, index))
    }

    /// Calls `then` with one register temporarily set to a value.
    pub fn supposing<T>(
        &mut self,
        (to, value): (Reg, Value),
        then: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let before = (self.get(to), self.changed, self.since_comparison);
        self.set(to, value);
        let result = then(self);
        self.set(to, before.0);
        (self.changed, self.since_comparison) = (before.1, before.2);
        result
    }

    /// Refines the state with a branch condition that holds on this path.
    #[inline]
    pub fn assume(&mut self, program: Program<'_>, condition: Condition) {
        let (flags, written) = (self.flags(), self.since_comparison);
        if let Some((register, value)) = self.implied(program, condition) {
            self.set(register, value);
        }
        self.since_comparison = written;
        self.bounded = flags.and_then(|it| it.place.zip(it.index_if(condition)));
    }
}

impl Comparison {
    /// What the left operand is, where a condition holds.
    #[inline]
    fn index_if(self, condition: Condition) -> Option<Value> {
        let count = match condition {
            Condition::Below => self.constant?,
            Condition::BelowOrEqual => self.constant?.saturating_add(1),
            _ => return None,
        };
        u16::try_from(count).ok().map(Value::Index)
    }
}

impl Slot {
    /// Whether it has been popped, or lies in the red zone.
    #[inline]
    pub fn is_below(&self, sp: Option<Symbol>) -> bool {
        sp.and_then(|sp| self.address.above(sp))
            .is_some_and(|height| height < 0)
    }
}
