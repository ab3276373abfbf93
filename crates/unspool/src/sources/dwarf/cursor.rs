//! Reads the numbers that CFI is made of.

use core::num::NonZero;

/// `DW_EH_PE_omit`: the value is not there.
pub(super) const OMITTED: u8 = 0xff;

/// A position in a section. Every read gives `None` past the end.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    /// What may still be read.
    rest: &'a [u8],
    /// The position past that.
    end: usize,
}

/// What an encoded pointer is relative to.
#[derive(Clone, Copy)]
pub(super) struct Bases {
    /// The module address of the section.
    pub section: u64,
    /// Bytes in an address.
    pub word: u8,
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    pub fn new(bytes: &'a [u8], position: usize) -> Self {
        Self {
            rest: bytes.get(position..).unwrap_or_default(),
            end: bytes.len(),
        }
    }

    #[inline(always)]
    pub fn position(&self) -> usize {
        self.end - self.rest.len()
    }

    #[inline(always)]
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    /// The position past the last byte that may be read.
    #[inline(always)]
    pub fn end(&self) -> usize {
        self.end
    }

    /// Moves past `length` bytes, and gives a cursor over only those.
    #[inline(always)]
    pub fn take(&mut self, length: u64) -> Option<Self> {
        let rest;
        (rest, self.rest) = self.rest.split_at_checked(length.try_into().ok()?)?;
        let end = self.position();
        Some(Self { rest, end })
    }

    /// Moves past a block that begins with its length.
    #[inline(always)]
    pub fn block(&mut self) -> Option<Self> {
        let length = self.uleb()?;
        self.take(length)
    }

    #[inline(always)]
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (&array, rest) = self.rest.split_first_chunk()?;
        self.rest = rest;
        Some(array)
    }

    /// The next byte, or zero at the end.
    #[inline(always)]
    pub fn peek(&self) -> u8 {
        self.rest.first().copied().unwrap_or(0)
    }

    #[inline(always)]
    pub fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_le_bytes)
    }

    /// Moves past this opcode and its unsigned operand, if they come next and take a byte each.
    #[inline(always)]
    pub fn short_operand_of(&mut self, opcode: u8) -> Option<u8> {
        match *self.rest {
            [first, operand @ ..0x80, ref rest @ ..] if first == opcode => {
                self.rest = rest;
                Some(operand)
            }
            _ => None,
        }
    }

    #[inline(always)]
    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline(always)]
    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline(always)]
    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    #[inline(always)]
    pub fn uleb(&mut self) -> Option<u64> {
        let value;
        (value, self.rest) = match *self.rest {
            [byte @ ..0x80, ref rest @ ..] => (byte.into(), rest),
            [low, high @ ..0x80, ref rest @ ..] => {
                (u64::from(low & 0x7f) | u64::from(high) << 7, rest)
            }
            _ => return self.by_gimli(false),
        };
        Some(value)
    }

    #[inline(always)]
    pub fn sleb(&mut self) -> Option<i64> {
        match self.peek() {
            ..0x80 => Some(((self.u8()? << 1) as i8 >> 1).into()),
            _ => Some(self.by_gimli(true)? as i64),
        }
    }

    /// The cursor is not lent to gimli, so that it can stay in registers.
    #[inline(always)]
    fn by_gimli(&mut self, is_signed: bool) -> Option<u64> {
        #[cold]
        #[inline(never)]
        fn read(bytes: &[u8], is_signed: bool) -> Option<(u64, NonZero<usize>)> {
            let mut slice = super::Slice::new(bytes, gimli::LittleEndian);
            let value = match is_signed {
                true => gimli::leb128::read::signed(&mut slice).ok()? as u64,
                false => gimli::leb128::read::unsigned(&mut slice).ok()?,
            };
            Some((value, NonZero::new(bytes.len() - slice.len())?))
        }
        let (value, length) = read(self.rest, is_signed)?;
        self.rest = self.rest.get(length.get()..)?;
        Some(value)
    }

    /// A number in one of the `DW_EH_PE` formats (LSB Core, "DWARF Exception Header Encoding").
    #[inline(always)]
    pub fn number(&mut self, encoding: u8, word: u8) -> Option<u64> {
        if encoding & 0x0f == 0x0b {
            return Some(self.u32()? as i32 as u64);
        }
        let value;
        (value, *self) = self.rarer_number(encoding, word)?;
        Some(value)
    }

    /// Linkers write signed 32-bit numbers nearly everywhere.
    #[inline(never)]
    fn rarer_number(mut self, encoding: u8, word: u8) -> Option<(u64, Self)> {
        let value = match (encoding & 0x0f, word) {
            (0x03, _) | (0x00 | 0x08, 4) => self.u32()?.into(),
            (0x04 | 0x0c, _) | (0x00 | 0x08, 8) => self.u64()?,
            (0x01, _) => self.uleb()?,
            (0x02, _) => self.u16()?.into(),
            (0x09, _) => self.sleb()? as u64,
            (0x0a, _) => self.u16()? as i16 as u64,
            _ => return None,
        };
        Some((value, self))
    }

    /// A module address that is absolute or relative to its own place.
    #[inline(always)]
    pub fn pointer(&mut self, encoding: u8, bases: Bases) -> Option<u64> {
        let base = match encoding & 0xf0 {
            0x00 => 0,
            0x10 => bases.section.wrapping_add(self.position() as u64),
            _ => return None,
        };
        let address = base.wrapping_add(self.number(encoding, bases.word)?);
        Some(if bases.word == 4 {
            address & 0xffff_ffff
        } else {
            address
        })
    }
}
