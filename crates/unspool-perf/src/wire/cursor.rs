//! Reading fields that need not be aligned, in the recording's byte order.

use std::ffi::CStr;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endian {
    Little,
    Big,
}

impl Endian {
    pub const HOST: Self = if cfg!(target_endian = "big") {
        Self::Big
    } else {
        Self::Little
    };
}

/// A position in some bytes. Every read gives `None` past their end.
#[derive(Clone, Copy, Debug)]
pub struct Cursor<'a> {
    bytes: &'a [u8],
    position: usize,
    endian: Endian,
}

macro_rules! integers {
    ($($name:ident),*) => {$(
        #[inline]
        pub fn $name(&mut self) -> Option<$name> {
            let bytes = *self.rest().first_chunk()?;
            self.position += size_of::<$name>();
            Some(match self.endian {
                Endian::Little => $name::from_le_bytes(bytes),
                Endian::Big => $name::from_be_bytes(bytes),
            })
        }
    )*};
}

impl<'a> Cursor<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8], endian: Endian) -> Self {
        Self {
            bytes,
            position: 0,
            endian,
        }
    }

    #[inline]
    pub fn at(self, position: usize) -> Self {
        Self { position, ..self }
    }

    #[inline]
    pub fn position(&self) -> usize {
        self.position
    }

    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.bytes.get(self.position..).unwrap_or_default()
    }

    integers!(u16, u32, i32, u64);

    /// Reads a word that is only there under a condition.
    #[inline]
    pub fn u64_if(&mut self, present: bool) -> Option<Option<u64>> {
        if present {
            self.u64().map(Some)
        } else {
            Some(None)
        }
    }

    /// Steps over `count` items of `size` bytes, and says where they are.
    #[inline]
    pub fn skip(&mut self, count: u64, size: usize) -> Option<Range<usize>> {
        let length = usize::try_from(count).ok()?.checked_mul(size)?;
        self.rest().get(..length)?;
        self.position += length;
        Some(self.position - length..self.position)
    }

    #[inline]
    pub fn take(&mut self, length: u64) -> Option<&'a [u8]> {
        self.bytes.get(self.skip(length, 1)?)
    }

    /// The 64-bit words in a range of the bytes.
    #[inline]
    pub fn words(self, range: Range<usize>) -> impl Iterator<Item = u64> + Clone + use<'a> {
        let mut part = Self::new(self.bytes.get(range).unwrap_or_default(), self.endian);
        std::iter::from_fn(move || part.u64())
    }
}

pub fn until_nul(bytes: &[u8]) -> &[u8] {
    CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes)
}
