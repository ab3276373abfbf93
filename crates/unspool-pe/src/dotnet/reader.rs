//! The three ways in which .NET's files store a number.

/// A position in some bytes. It may lie past their end, where nothing can be read.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8], position: usize) -> Self {
        Self { bytes, position }
    }

    pub fn position(self) -> usize {
        self.position
    }

    pub fn ahead(self, distance: usize) -> Self {
        Self::new(self.bytes, self.position.saturating_add(distance))
    }

    /// The text up to a NUL, of which at most `limit` bytes are read.
    pub fn text(self, limit: usize) -> Option<&'a [u8]> {
        Some(crate::headers::until_nul(
            self.bytes.get(self.position..)?,
            limit,
        ))
    }

    /// Little-endian, of up to four bytes.
    pub fn fixed(&mut self, width: usize) -> Option<u32> {
        let bytes = self.bytes.get(self.position..)?.get(..width)?;
        self.position += width;
        Some(
            bytes
                .iter()
                .rfold(0, |value, &byte| value << 8 | u32::from(byte)),
        )
    }

    /// The metadata's form: big-endian, with the length in the top bits (ECMA-335 II.23.2).
    pub fn compressed(&mut self) -> Option<u32> {
        let first = self.fixed(1)?;
        let (top, more) = match first {
            0..0x80 => (first, 0),
            0x80..0xc0 => (first & 0x3f, 1),
            _ => (first & 0x1f, 3),
        };
        (0..more).try_fold(top, |value, _| Some(value << 8 | self.fixed(1)?))
    }

    /// ReadyToRun's form: little-endian, with a low 1 bit for each further byte. Gives its width too.
    fn native(&mut self) -> Option<(u32, u32)> {
        match self.ahead(0).fixed(1)?.trailing_ones() + 1 {
            length @ 1..=4 => Some((self.fixed(length as usize)? >> length, 7 * length)),
            5 => Some((self.fixed(1).and_then(|_| self.fixed(4))?, 32)),
            _ => None,
        }
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        Some(self.native()?.0)
    }

    pub fn signed(&mut self) -> Option<i32> {
        let (value, bits) = self.native()?;
        Some((value << (32 - bits)) as i32 >> (32 - bits))
    }
}
