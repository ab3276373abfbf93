//! The registers and the stack at one instruction, and what operations do to them.

use super::Program;
use super::ir::{Condition, Op, Reg, T1};
use super::value::{Base, EntryFormat, Symbol, TableEntry, Value};

const REGISTERS: usize = T1 as usize + 1;
/// Stack slots remembered at once. No ABI has more than 14 registers to save.
const MAX_SLOTS: usize = 20;

/// A word on the stack whose contents are known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slot {
    pub address: Symbol,
    pub value: Value,
}

/// A word of memory, as an instruction names it.
type MemoryOperand = (Reg, i32);

/// The operands of the comparison that set the flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Comparison {
    left: Reg,
    right: Reg,
    /// Where the left one came from, if it is a temporary.
    place: Option<MemoryOperand>,
    constant: Option<i64>,
}

/// The last call on a path that was made with the stack aligned. If a contradiction follows, the
/// likely cause is that this call does not return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Suspect {
    pub call: u64,
    pub sp: Symbol,
}

#[derive(Clone, Debug)]
pub(super) struct State {
    registers: [Value; REGISTERS],
    slots: [Slot; MAX_SLOTS],
    slot_count: u8,
    last_load: Option<MemoryOperand>,
    pub circumstances: Circumstances,
}

/// What a state has beside its registers and slots.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Circumstances {
    /// The exploration began at a function's start, so only what it stores is on the stack.
    from_start: bool,
    flags: Option<Comparison>,
    /// A word of memory that a comparison has just shown to be an index.
    bounded: Option<(MemoryOperand, Value)>,
    pub suspect: Option<Suspect>,
    /// A call that may not return was made with the stack out of alignment.
    pub misaligned: bool,
    /// A system call may have started a thread on another stack.
    pub cloned: bool,
}

impl State {
    /// The state at any instruction: each register and each word of memory stands for itself.
    pub fn anywhere() -> Self {
        let empty = Slot {
            address: Base::first(0).plus(0),
            value: Value::Unknown,
        };
        Self {
            registers: core::array::from_fn(|r| {
                if r < 32 {
                    Base::first(r as Reg).value()
                } else {
                    Value::Unknown
                }
            }),
            slots: [empty; MAX_SLOTS],
            slot_count: 0,
            last_load: None,
            circumstances: Circumstances::default(),
        }
    }

    /// The state at a function's first instruction.
    pub fn at_start(program: Program<'_>) -> Self {
        let mut state = Self::anywhere();
        state.circumstances.from_start = true;
        state.clobber(!program.kept_by_calls());
        let address = Base::RETURN_ADDRESS.value();
        match program.facts.lr {
            Some(lr) => state.set(lr, address),
            None => state.store(program, program.first_sp(), address, program.facts.word),
        }
        state
    }

    /// Makes it know only these registers and slots.
    pub fn restore(
        &mut self,
        registers: impl Iterator<Item = (Reg, Value)>,
        slots: impl Iterator<Item = Slot>,
        circumstances: Circumstances,
    ) {
        self.registers.fill(Value::Unknown);
        registers.for_each(|(register, value)| self.registers[usize::from(register)] = value);
        self.slot_count = 0;
        for (place, slot) in self.slots.iter_mut().zip(slots) {
            (*place, self.slot_count) = (slot, self.slot_count + 1);
        }
        (self.last_load, self.circumstances) = (None, circumstances);
    }

    pub fn get(&self, register: Reg) -> Value {
        *self
            .registers
            .get(usize::from(register))
            .unwrap_or(&Value::Unknown)
    }

    pub fn set(&mut self, register: Reg, value: Value) {
        if let Some(place) = self.registers.get_mut(usize::from(register)) {
            *place = value;
        }
        // A temporary is reused at once, and the comparison has what it needs of one.
        self.circumstances
            .flags
            .take_if(|flags| register < 32 && (flags.left == register || flags.right == register));
        self.circumstances
            .bounded
            .take_if(|((base, _), _)| *base == register);
    }

    pub fn sp(&self, program: Program<'_>) -> Option<Symbol> {
        self.get(program.facts.sp).symbol()
    }

    pub fn slots(&self) -> &[Slot] {
        &self.slots[..usize::from(self.slot_count)]
    }

    /// Whether the link register or a callee-saved one has been stored on the stack.
    pub fn has_saved(&self, program: Program<'_>) -> bool {
        let mut values = self.slots().iter().filter_map(|slot| slot.value.symbol());
        values.any(|Symbol { base, .. }| match base {
            Base::RETURN_ADDRESS => program.facts.lr.is_some(),
            _ => base
                .register()
                .is_some_and(|register| register != program.facts.sp),
        })
    }

    /// Forgets the callee-saved registers that have been saved, but for a frame pointer in use.
    pub fn forget_saved(&mut self, program: Program<'_>) {
        let kept = super::derive::has_frame_record(program, self).then_some(program.facts.fp);
        for register in super::registers_in(program.isa.preserved.into()) {
            let first = Base::first(register).value();
            if Some(register) != kept && self.slots().iter().any(|slot| slot.value == first) {
                self.set(register, Value::Unknown);
            }
        }
    }

    /// Whether every register that a call preserves is as it was at first.
    pub fn is_untouched(&self, program: Program<'_>) -> bool {
        super::registers_in(program.kept_by_calls())
            .all(|register| self.get(register) == Base::first(register).value())
    }

    pub fn holds_return_address(&self) -> bool {
        let address = Base::RETURN_ADDRESS.value();
        self.registers.contains(&address) || self.slots().iter().any(|slot| slot.value == address)
    }

    fn clobber(&mut self, mask: u64) {
        for register in super::registers_in(mask & ((1 << REGISTERS) - 1)) {
            self.set(register, Value::Unknown);
        }
    }

    /// Runs the operations of the instruction at `address`.
    pub fn run(&mut self, program: Program<'_>, ops: &[Op], address: u64) {
        self.last_load = None;
        for &op in ops {
            self.apply(program, op, address);
        }
        if self.sp(program).is_none() {
            self.set(program.facts.sp, Base::computed_at(address).value());
        }
    }

    fn apply(&mut self, program: Program<'_>, op: Op, address: u64) {
        let (to, value) = match op {
            Op::Move { to, from, offset } => (to, self.get(from).plus(offset.into())),
            Op::Constant { to, value } => (to, Value::Constant(value)),
            Op::Address { to, address } => (to, Value::Address(address)),
            Op::Add { to, left, right } => (to, self.get(left).add(self.get(right))),
            Op::Subtract { to, left, right } => (to, self.get(left).subtract(self.get(right))),
            Op::ShiftLeft { to, from, by } => (to, self.get(from).shift_left(by)),
            Op::Extend { to, from, size, .. } if size >= program.facts.word => (to, self.get(from)),
            Op::Extend {
                to,
                from,
                size,
                signed,
            } => (to, self.get(from).extend(size, signed)),
            Op::And { to, from, mask } => match self.get(from) {
                Value::Constant(value) => (to, Value::Constant(value & mask)),
                Value::Symbol(_) if mask < 0 => (to, Base::computed_at(address).value()),
                // Masks that only cut a value to a byte or more say nothing of a table's size.
                _ if (1..0xff).contains(&mask) && (mask + 1).count_ones() == 1 => (
                    to,
                    Value::Index {
                        count: mask as u16 + 1,
                    },
                ),
                _ => (to, Value::Unknown),
            },
            Op::Load {
                to,
                base,
                offset,
                size,
                signed,
            } => {
                self.last_load = (base < 32).then_some((base, offset));
                (to, self.load(program, (base, offset), size, signed))
            }
            Op::Store {
                from,
                base,
                offset,
                size,
            } => {
                if let Value::Symbol(address) = self.get(base).plus(offset.into()) {
                    self.store(
                        program,
                        address,
                        from.map_or(Value::Unknown, |from| self.get(from)),
                        size,
                    );
                }
                return;
            }
            Op::Clobber(mask) => return self.clobber(mask),
            Op::Compare { left, right } => {
                let constant = match self.get(right) {
                    Value::Constant(value) => Some(value),
                    _ => None,
                };
                let place = self.last_load.filter(|_| left >= 32);
                self.circumstances.flags = Some(Comparison {
                    left,
                    right,
                    place,
                    constant,
                });
                return;
            }
            Op::ClobberFlags => {
                self.circumstances.flags = None;
                return;
            }
        };
        self.set(to, value);
    }

    pub fn load(
        &self,
        program: Program<'_>,
        place: MemoryOperand,
        size: u8,
        signed: bool,
    ) -> Value {
        if let Some((_, index)) = self
            .circumstances
            .bounded
            .filter(|&(bounded, _)| bounded == place)
        {
            return index;
        }
        let whole = size == program.facts.word;
        match self.get(place.0).plus(place.1.into()) {
            Value::Symbol(address) if whole => {
                match self.slots().iter().find(|slot| slot.address == address) {
                    Some(slot) => slot.value,
                    None if self.circumstances.from_start => Value::Unknown,
                    None => address.first_contents().map_or(Value::Unknown, Base::value),
                }
            }
            Value::Address(address) if whole => Value::Contents(address),
            Value::InTable { table, count } => Value::Entry(TableEntry {
                table,
                count,
                format: EntryFormat::new(size, signed),
                shift: 0,
                plus: 0,
            }),
            _ => Value::Unknown,
        }
    }

    fn store(&mut self, program: Program<'_>, address: Symbol, value: Value, size: u8) {
        let word = program.facts.word;
        let overlap = 1 - i32::from(word)..i32::from(size);
        self.circumstances.bounded = None;
        self.retain(|slot| {
            !slot
                .address
                .above(address)
                .is_some_and(|distance| overlap.contains(&distance))
        });
        if size != word || !matches!(value, Value::Symbol(_) | Value::Address(_)) {
            return;
        }
        if self.slots().len() == MAX_SLOTS {
            // A saved register matters more than a spilled one, and one that was popped is done with.
            let sp = self.sp(program);
            let saved = |value: Value| {
                value.symbol().is_some_and(|symbol| {
                    let register = symbol.base.register().filter(|_| symbol.offset == 0);
                    symbol.base == Base::RETURN_ADDRESS
                        || register.is_some_and(|r| {
                            program.kept_by_calls() >> r & 1 != 0 || Some(r) == program.facts.lr
                        })
                })
            };
            let popped = |slot: &Slot| {
                sp.and_then(|sp| slot.address.above(sp))
                    .is_some_and(|distance| distance < 0)
            };
            self.retain(|slot| saved(slot.value) && !popped(slot));
        }
        if let Some(free) = self.slots.get_mut(usize::from(self.slot_count)) {
            *free = Slot { address, value };
            self.slot_count += 1;
        }
    }

    fn retain(&mut self, mut keep: impl FnMut(&Slot) -> bool) {
        let mut kept = 0;
        for index in 0..usize::from(self.slot_count) {
            if keep(&self.slots[index]) {
                self.slots[kept] = self.slots[index];
                kept += 1;
            }
        }
        self.slot_count = kept as u8;
    }

    /// Forgets what a callee may change.
    pub fn enter_call(&mut self, program: Program<'_>) {
        self.clobber(!program.kept_by_calls());
        self.circumstances.flags = None;
        self.circumstances.bounded = None;
        if let Some(sp) = self.sp(program) {
            self.retain(|slot| slot.address.above(sp).is_none_or(|distance| distance >= 0));
        }
    }

    /// Learns from a condition that holds on the path taken.
    pub fn assume(&mut self, program: Program<'_>, condition: Condition) {
        self.circumstances.bounded = None;
        let Some(Comparison {
            left,
            right,
            place,
            constant,
        }) = self.circumstances.flags
        else {
            return;
        };
        let (sp, first_fp) = (program.facts.sp, Base::first(program.facts.fp).value());
        let count = match (condition, constant) {
            // A loop that probes the stack page by page ends when sp meets a register.
            (Condition::Equal, None) if left == sp || right == sp => {
                let other = if left == sp { right } else { left };
                if let (Value::Symbol(_), true) = (self.get(other), other < 32) {
                    self.set(sp, self.get(other));
                }
                return;
            }
            (Condition::Below, Some(limit)) => limit,
            (Condition::BelowOrEqual, Some(limit)) => limit.saturating_add(1),
            _ => return,
        };
        match (Value::index_below(count), place) {
            (Some(index), Some(place)) => self.circumstances.bounded = Some((place, index)),
            // The caller's frame pointer is worth more than the size of a switch. OpenSSL's inner AES-GCM loop
            // compares it, as it is handed its count of rounds in rbp.
            (Some(_), None) if self.get(left) == first_fp => {}
            (Some(index), None) if left < 32 && left != sp => {
                self.registers[usize::from(left)] = index
            }
            _ => {}
        }
    }

    /// Keeps what this state and another agree on, but for sp, which is left as it is. True if
    /// anything changed.
    pub fn merge(&mut self, program: Program<'_>, other: &Self) -> bool {
        let mut changed = false;
        for (register, (mine, theirs)) in self.registers[..program.facts.names.len().min(32)]
            .iter_mut()
            .zip(&other.registers)
            .enumerate()
        {
            if *mine != Value::Unknown
                && mine != theirs
                && register != usize::from(program.facts.sp)
            {
                let both = match (*mine, *theirs) {
                    (Value::Index { count: a }, Value::Index { count: b }) => {
                        Value::Index { count: a.max(b) }
                    }
                    _ => Value::Unknown,
                };
                changed |= both != *mine;
                *mine = both;
            }
        }
        let before = self.slot_count;
        self.retain(|slot| other.slots().contains(slot));
        changed |= before != self.slot_count;
        changed |= self
            .circumstances
            .flags
            .take_if(|flags| Some(*flags) != other.circumstances.flags)
            .is_some();
        changed |= self
            .circumstances
            .bounded
            .take_if(|bounded| Some(*bounded) != other.circumstances.bounded)
            .is_some();
        changed |= (self.circumstances.misaligned && !other.circumstances.misaligned)
            || (other.circumstances.cloned && !self.circumstances.cloned);
        self.circumstances.misaligned &= other.circumstances.misaligned;
        self.circumstances.cloned |= other.circumstances.cloned;
        changed
    }
}
