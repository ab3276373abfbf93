//! What the analysis knows of one register or stack slot.

use crate::sources::code::ir::{Reg, Width};

/// Bases from here up name a place on the stack whose distance from the CFA is not known.
const OPAQUE: u16 = 0x100;

/// A value in terms of the registers and memory at the point where a pass began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)] // With that of `Base`, it leaves a `Value` room for its tag in sixteen bytes.
pub(crate) struct Symbol {
    pub base: Base,
    pub offset: i32,
}

/// A register's first value, then up to two loads: `*(*(root + path[0]) + path[1])`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Base {
    loads: Loads,
    root: u16,
    path: [i32; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
enum Loads {
    None,
    One,
    Two,
}

const _: () = assert!(size_of::<Value>() == 16);

impl Base {
    /// The return address, in a pass that began at a function's start.
    pub const RETURN_ADDRESS: Self = Self::named(0x40);
    /// What a call leaves in the link register.
    pub const STALE_LINK: Self = Self::named(0x41);

    const fn named(root: u16) -> Self {
        Self {
            root,
            loads: Loads::None,
            path: [0; 2],
        }
    }

    pub const fn first(register: Reg) -> Self {
        Self::named(register as u16)
    }

    /// The stack pointer that the instruction at `address` made by aligning or allocating.
    pub fn computed_at(address: u64) -> Self {
        Self::named(0x4000 | address as u16 & 0x3fff)
    }

    /// The stack pointer at an address that paths reach with different ones.
    pub fn merged_at(address: u64) -> Self {
        Self::named(0x8000 | address as u16)
    }

    /// The place that a register points to, where only a rule says that it points into the stack.
    pub fn assumed(register: Reg) -> Self {
        Self::named(OPAQUE + u16::from(register))
    }

    /// The register whose first value this is.
    pub fn register(self) -> Option<Reg> {
        (self.loads == Loads::None && self.root < 32).then_some(self.root as Reg)
    }

    pub fn is_opaque(self) -> bool {
        self.root >= OPAQUE
    }

    /// The address that this was loaded from.
    pub fn source(mut self) -> Option<Symbol> {
        self.loads = [None, Some(Loads::None), Some(Loads::One)][self.loads as usize]?;
        let offset = core::mem::take(&mut self.path[self.loads as usize]);
        Some(Symbol { base: self, offset })
    }

    pub const fn plus(self, offset: i32) -> Symbol {
        Symbol { base: self, offset }
    }

    pub const fn value(self) -> Value {
        Value::Symbol(self.plus(0))
    }
}

impl Symbol {
    /// What this address held when the pass began.
    pub fn first_contents(self) -> Option<Base> {
        let mut base = self.base;
        *base.path.get_mut(base.loads as usize)? = self.offset;
        base.loads = [Loads::One, Loads::Two][base.loads as usize];
        (base.root < 32).then_some(base)
    }

    /// A distance that does not fit wraps, which no real frame needs.
    pub fn plus(self, by: i32) -> Self {
        self.base.plus(self.offset.wrapping_add(by))
    }

    /// How far above `other` this is.
    pub fn above(self, other: Self) -> Option<i32> {
        (self.base == other.base).then(|| self.offset.wrapping_sub(other.offset))
    }

    /// The address of the word that this is an unchanged copy of.
    pub fn loaded_from(self) -> Option<Self> {
        self.base.source().filter(|_| self.offset == 0)
    }
}

/// An entry of a jump table, on its way to becoming a target: `(entry << shift) + plus`.
/// Addresses keep their low halves only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TableEntry {
    pub table: u32,
    pub plus: u32,
    /// Zero if unknown.
    pub count: u16,
    pub shift: u8,
    pub width: Width,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    Unknown,
    Symbol(Symbol),
    Constant(i64),
    /// A module address.
    Address(u64),
    /// The word at a module address, such as a GOT slot.
    Contents(u64),
    /// One of so many values from zero up, perhaps scaled.
    Index(u16),
    /// The low half of a table's address, plus such an index. The count is zero if unknown.
    InTable(u32, u16),
    Entry(TableEntry),
}

impl Value {
    pub fn symbol(self) -> Option<Symbol> {
        match self {
            Self::Symbol(symbol) => Some(symbol),
            _ => None,
        }
    }

    #[inline]
    pub fn plus(self, by: i64) -> Self {
        match self {
            _ if by == 0 => self,
            Self::Symbol(Symbol { base, offset }) => i32::try_from(by)
                .ok()
                .and_then(|by| offset.checked_add(by))
                .map_or(Self::Unknown, |offset| Self::Symbol(base.plus(offset))),
            Self::Constant(value) => Self::Constant(value.wrapping_add(by)),
            Self::Address(address) => Self::Address(address.wrapping_add_signed(by)),
            Self::InTable(table, count) => Self::InTable(table.wrapping_add(by as u32), count),
            Self::Entry(mut entry) => {
                entry.plus = entry.plus.wrapping_add(by as u32);
                Self::Entry(entry)
            }
            _ => Self::Unknown,
        }
    }

    pub fn add(self, other: Self) -> Self {
        use Value::{Address, Constant, Entry, InTable, Index};
        match (self, other) {
            (Constant(at), Index(count)) | (Index(count), Constant(at)) => {
                InTable(at as u32, count)
            }
            (Address(at), Index(count)) | (Index(count), Address(at)) => InTable(at as u32, count),
            (value, Constant(by)) | (Constant(by), value) => value.plus(by),
            (it @ Entry(_), Address(by)) | (Address(by), it @ Entry(_)) => it.plus(by as i64),
            (Address(table), _) | (_, Address(table)) => InTable(table as u32, 0),
            _ => Self::Unknown,
        }
    }

    pub fn shift_left(self, by: u8) -> Self {
        match self {
            Self::Constant(value) => Self::Constant(value.wrapping_shl(by.into())),
            Self::Index(_) => self,
            Self::Entry(it) if it.plus == 0 && it.shift == 0 && it.width.size() < 4 && by < 3 => {
                Self::Entry(TableEntry { shift: by, ..it })
            }
            _ => Self::Unknown,
        }
    }

    pub fn extend(self, width: Width) -> Self {
        match self {
            Self::Constant(value) => Self::Constant(width.extend(value as u64) as i64),
            Self::Index(_) => self,
            Self::Entry(entry) if entry.width.size() == width.size() && entry.plus == 0 => {
                Self::Entry(TableEntry { width, ..entry })
            }
            Self::Entry(entry) if entry.width.size() < width.size() => self,
            _ => Self::Unknown,
        }
    }
}
