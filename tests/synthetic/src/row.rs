//! The shape of a frame over a stretch of code: one row of a CFI table.

use unspool::Arch;

use crate::abi::Abi;
use crate::dice::Dice;
use crate::library::Variety;

/// How the canonical frame address is found. Distances are in words.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cfa {
    /// `cfa = sp + size`
    Sp,
    /// `cfa = register + distance`
    Register(u16, u64),
    /// `cfa = sp + size`, by an expression with arithmetic and a branch.
    Computed,
    /// `cfa = *sp`, as in a realigned frame.
    Stored,
}

/// Where the caller's value of a register is. A slot is counted in words below the CFA.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Slot(u64),
    /// A slot, given as an expression.
    ComputedSlot(u64),
    /// A slot that an epilogue has popped: the register holds the value again, and the CFI does not say so.
    Popped(u64),
    Register(u16),
    Undefined,
}

/// Where in a stack a row can be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Use {
    Call,
    /// Only at a sampled or interrupted instruction.
    Leaf,
    Root,
    SignalReturn,
}

#[derive(Clone, Debug)]
pub struct Row {
    pub usage: Use,
    pub cfa: Cfa,
    /// Words from sp to the CFA, before any `alloca`.
    pub size: u64,
    /// The registers that do not hold their caller's value, and the return address unless it is in the link register.
    pub places: Vec<(u16, Place)>,
    /// Whether the return address carries an aarch64 signature.
    pub signed: bool,
}

/// Frame sizes in words on both sides of the field widths that a packed rule might have.
const EDGE_SIZES: [u64; 10] = [15, 31, 63, 127, 255, 511, 1023, 4095, 8191, 32767];

impl Row {
    pub fn root(abi: &Abi) -> Self {
        let places = vec![(abi.return_column, Place::Undefined)];
        Self {
            usage: Use::Root,
            cfa: Cfa::Sp,
            size: 2,
            places,
            signed: false,
        }
    }

    /// A signal trampoline, whose frame holds every register.
    pub fn signal_return(abi: &Abi) -> Self {
        let saved = abi.registers().chain([abi.return_column]);
        let places = saved
            .zip(20..)
            .map(|(register, slot)| (register, Place::ComputedSlot(slot)))
            .collect();
        Self {
            usage: Use::SignalReturn,
            cfa: Cfa::Stored,
            size: 40,
            places,
            signed: false,
        }
    }

    pub fn generate(dice: &mut Dice, abi: &Abi, usage: Use, variety: Variety) -> Self {
        let exotic = variety == Variety::Everything;
        let is_leaf = usage == Use::Leaf;
        let mut row = Self {
            usage,
            cfa: Cfa::Sp,
            size: 0,
            places: Vec::new(),
            signed: false,
        };
        let padding = |dice: &mut Dice| match exotic && dice.one_in(24) {
            true => dice.pick(&EDGE_SIZES) - dice.below(4),
            false => dice.below(3),
        };

        if abi.has_link_register {
            row.signed = abi.arch == Arch::Aarch64 && dice.one_in(3);
            if is_leaf && dice.one_in(2) {
                row.size = dice.below(3) * 4;
                return row;
            }
            row.size += padding(dice);
        }
        row.save(dice, abi.return_column, exotic);
        let saved = dice.below(1 << abi.preserved.len());
        let mut free: Vec<u16> = Vec::new();
        for (bit, &register) in abi.preserved.iter().enumerate() {
            if saved >> bit & 1 == 1 {
                row.size += if exotic && dice.one_in(4) {
                    padding(dice)
                } else {
                    0
                };
                row.save(dice, register, exotic);
                free.push(register);
            }
        }

        if exotic && is_leaf && !abi.has_link_register && dice.one_in(4) {
            row.size = 1 + dice.below(row.size);
            for (_, place) in &mut row.places {
                if let Place::Slot(slot) | Place::ComputedSlot(slot) = *place
                    && slot > row.size
                {
                    *place = Place::Popped(slot);
                }
            }
            return row;
        }
        if is_leaf {
            free.extend(abi.scratch);
        }
        row.size += padding(dice);
        row.cfa = match dice.below(if exotic { 8 } else { 5 }) {
            3 | 4 if free.contains(&abi.frame_pointer()) => {
                Cfa::Register(free.remove(0), dice.below(row.size + 1))
            }
            5 if !free.is_empty() => Cfa::Register(
                free.remove(dice.index(free.len())),
                dice.below(row.size + 1),
            ),
            6 => Cfa::Computed,
            7 => Cfa::Stored,
            _ => Cfa::Sp,
        };
        row.size += u64::from(row.cfa == Cfa::Stored);
        if exotic && !free.is_empty() && dice.one_in(8) {
            let (holder, moved) = (dice.pick(&free), dice.index(row.places.len()));
            if row.places[moved].0 != holder {
                row.places[moved].1 = Place::Register(holder);
            }
        }
        if abi.has_link_register {
            row.size = row.size.next_multiple_of(2);
        }
        row
    }

    fn save(&mut self, dice: &mut Dice, register: u16, exotic: bool) {
        self.size += 1;
        let place = if exotic && dice.one_in(12) {
            Place::ComputedSlot
        } else {
            Place::Slot
        };
        self.places.push((register, place(self.size)));
    }

    pub fn place_of(&self, register: u16) -> Option<Place> {
        self.places
            .iter()
            .find(|(saved, _)| *saved == register)
            .map(|&(_, place)| place)
    }
}
