//! The result of a lookup.

/// A longer name is cut, as it is in an ELF file.
const MAX_NAME: usize = 256 << 10;

pub(crate) fn cut(name: &[u8]) -> &[u8] {
    &name[..name.len().min(MAX_NAME)]
}

/// Takes a function's name as it is stored, its source file and its line.
pub(crate) type Visit<'a> = &'a mut dyn FnMut(Option<&[u8]>, Option<&str>, Option<u32>);

/// The named piece of code that holds an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symbol<'a> {
    pub(crate) name: &'a [u8],
    pub(crate) offset: u64,
    pub(crate) module: Option<&'a [u8]>,
}

impl<'a> Symbol<'a> {
    pub(crate) fn new(name: &'a [u8], offset: u64) -> Self {
        Self {
            name: cut(name),
            offset,
            module: None,
        }
    }

    /// The name as it is stored. [`demangle`](crate::demangle()) makes it readable.
    pub fn name(&self) -> &'a [u8] {
        self.name
    }

    /// How far into the symbol the address lies.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// For a symbol of a kernel module, the module's name in brackets, such as `[ext4]`.
    pub fn kernel_module(&self) -> Option<&'a [u8]> {
        self.module
    }
}
