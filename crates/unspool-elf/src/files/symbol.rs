//! The name that a file gives to an address.

use std::borrow::Cow;

/// Makes a stored name readable, as `unspool_symbols::demangle` does. Among several names for one
/// function, perf chooses by their readable forms.
pub type Demangle = fn(&[u8]) -> Cow<'_, str>;

/// The named piece of code that holds an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symbol<'a> {
    name: &'a [u8],
    offset: u64,
}

impl<'a> Symbol<'a> {
    /// A longer name is cut to this. Deeply nested C++ templates reach some tens of KiB.
    pub const MAX_NAME: usize = 256 << 10;

    /// The symbol of this name, for an address that lies `offset` bytes into it.
    #[inline]
    pub fn new(name: &'a [u8], offset: u64) -> Self {
        let name = &name[..name.len().min(Self::MAX_NAME)];
        Self { name, offset }
    }

    /// The name as it is stored.
    #[inline]
    pub fn name(&self) -> &'a [u8] {
        self.name
    }

    /// How far into the symbol the address lies.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.offset
    }
}
