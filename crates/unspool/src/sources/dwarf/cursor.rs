//! Reads the numbers that CFI is made of.

/// `DW_EH_PE_omit`: the value is not there.
pub(super) const OMITTED: u8 = 0xff;

/// A position in a section. Every read gives `None` past the end.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    /// The section up to the end of what may be read.
    bytes: &'a [u8],
    pub position: usize,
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
        Self { bytes, position }
    }

    #[inline(always)]
    pub fn rest(&self) -> &'a [u8] {
        self.bytes.get(self.position..).unwrap_or_default()
    }

    /// The position past the last byte that may be read.
    #[inline(always)]
    pub fn end(&self) -> usize {
        self.bytes.len()
    }

    /// Moves past `length` bytes, and gives a cursor over only those.
    #[inline(always)]
    pub fn take(&mut self, length: u64) -> Option<Self> {
        let end = self.position.checked_add(length.try_into().ok()?)?;
        let taken = Self::new(self.bytes.get(..end)?, self.position);
        self.position = end;
        Some(taken)
    }

    /// Moves past a block that begins with its length.
    #[inline(always)]
    pub fn block(&mut self) -> Option<Self> {
        let length = self.uleb()?;
        self.take(length)
    }

    #[inline(always)]
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let array = *self.bytes.get(self.position..)?.first_chunk()?;
        self.position += N;
        Some(array)
    }

    /// The next byte, or zero at the end.
    #[inline(always)]
    pub fn peek(&self) -> u8 {
        self.bytes.get(self.position).copied().unwrap_or(0)
    }

    #[inline(always)]
    pub fn u8(&mut self) -> Option<u8> {
        let byte = *self.bytes.get(self.position)?;
        self.position += 1;
        Some(byte)
    }

    /// Moves past this opcode and its unsigned operand, if they come next and take a byte each.
    #[inline(always)]
    pub fn short_operand_of(&mut self, opcode: u8) -> Option<u8> {
        let mut ahead = *self;
        let pair = ahead.u16().filter(|pair| pair & 0x80ff == opcode.into())?;
        *self = ahead;
        Some((pair >> 8) as u8)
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
        match self.u8()? {
            byte @ ..0x80 => Some(byte.into()),
            low if (1..0x80).contains(&self.peek()) => {
                Some(u64::from(low & 0x7f) | u64::from(self.u8()?) << 7)
            }
            _ => self.reread(gimli::leb128::read::unsigned),
        }
    }

    #[inline(always)]
    pub fn sleb(&mut self) -> Option<i64> {
        match self.u8()? {
            byte @ ..0x80 => Some(((byte << 1) as i8 >> 1).into()),
            _ => self.reread(gimli::leb128::read::signed),
        }
    }

    /// Reads a number whose first byte has just been passed. The cursor is not lent to gimli, so
    /// that it can stay in registers.
    #[inline(always)]
    fn reread<T>(&mut self, read: impl Fn(&mut super::Slice<'a>) -> gimli::Result<T>) -> Option<T> {
        let mut slice = super::Slice::new(&self.bytes[self.position - 1..], gimli::LittleEndian);
        let value = read(&mut slice).ok()?;
        self.position = self.bytes.len() - slice.len();
        Some(value)
    }

    /// A number in one of the `DW_EH_PE` formats (LSB Core, "DWARF Exception Header Encoding").
    #[inline(always)]
    pub fn number(&mut self, encoding: u8, word: u8) -> Option<u64> {
        Some(match (encoding & 0x0f, word) {
            (0x0b, _) => self.u32()? as i32 as u64,
            (0x03, _) | (0x00 | 0x08, 4) => self.u32()?.into(),
            (0x04 | 0x0c, _) | (0x00 | 0x08, 8) => self.u64()?,
            (0x01, _) => self.uleb()?,
            (0x02, _) => self.u16()?.into(),
            (0x09, _) => self.sleb()? as u64,
            (0x0a, _) => self.u16()? as i16 as u64,
            _ => return None,
        })
    }

    /// A module address that is absolute or relative to its own place.
    #[inline(always)]
    pub fn pointer(&mut self, encoding: u8, bases: Bases) -> Option<u64> {
        let base = match encoding & 0xf0 {
            0x00 => 0,
            0x10 => bases.section.wrapping_add(self.position as u64),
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
