//! Where a walk reads the stack from.

use core::fmt;

/// The memory of a stopped thread's process: a core dump, or a live process.
///
/// For a copy of the stack use [`Snapshot`], which is much faster.
pub trait Memory {
    /// Fills `buffer` from `address`. Returns false unless all of it could be read.
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool;
}

/// The little-endian integer of `size` bytes, up to eight, at `address`.
pub(crate) fn read_integer(memory: &dyn Memory, address: u64, size: u8) -> Option<u64> {
    let mut bytes = [0; 8];
    let is_read = memory.read(address, &mut bytes[..size.into()]);
    is_read.then_some(u64::from_le_bytes(bytes))
}

/// A copy of the top of a thread's stack.
#[derive(Clone, Copy)]
pub struct Snapshot<'a> {
    address: u64,
    bytes: &'a [u8],
}

impl<'a> Snapshot<'a> {
    /// `bytes` were copied from `address`, usually the stack pointer, upwards.
    #[inline]
    pub fn new(address: u64, bytes: &'a [u8]) -> Self {
        Self { address, bytes }
    }

    /// The address of the first byte.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The copied bytes.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }
}

impl Memory for Snapshot<'_> {
    #[inline]
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        let offset = address.checked_sub(self.address);
        let bytes = offset.and_then(|at| self.bytes.get(usize::try_from(at).ok()?..));
        let bytes = bytes.and_then(|bytes| bytes.get(..buffer.len()));
        bytes.map(|bytes| buffer.copy_from_slice(bytes)).is_some()
    }
}

impl fmt::Debug for Snapshot<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Snapshot({} bytes at {:#x})",
            self.bytes.len(),
            self.address
        )
    }
}
