//! Where a walk reads the stack from.

use core::fmt;
use core::marker::PhantomData;
use core::ops::Range;

/// The memory of a stopped thread's process: a core dump, or a live process.
///
/// For a copy of the stack use [`Snapshot`], which is faster.
pub trait Memory {
    /// Fills `buffer` from `address`. Returns false unless all of it could be read.
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool;
}

/// The little-endian integer of `size` bytes, up to eight, at `address`.
#[inline]
pub(crate) fn read_integer(memory: &dyn Memory, address: u64, size: u8) -> Option<u64> {
    let mut bytes = [0; 8];
    let is_read = memory.read(address, &mut bytes[..size.into()]);
    is_read.then_some(u64::from_le_bytes(bytes))
}

/// A copy of the top of a thread's stack.
#[derive(Clone, Copy)]
pub struct Snapshot<'a> {
    address: u64,
    /// A pointer and not a slice, as a stack that is read in place changes meanwhile.
    start: *const u8,
    length: usize,
    is_in_place: bool,
    bytes: PhantomData<&'a [u8]>,
}

// SAFETY: it only reads, and either is a shared slice or has the promise of `in_place`, which holds on any thread.
unsafe impl<'a> Send for Snapshot<'a> {}
// SAFETY: as above.
unsafe impl<'a> Sync for Snapshot<'a> {}

impl<'a> Snapshot<'a> {
    /// `bytes` were copied from `address`, usually the stack pointer, upwards.
    #[inline]
    pub fn new(address: u64, bytes: &'a [u8]) -> Self {
        let (start, length) = (bytes.as_ptr(), bytes.len());
        Self {
            address,
            start,
            length,
            is_in_place: false,
            bytes: PhantomData,
        }
    }

    /// These addresses of this process's own memory, which the walk reads where they are.
    ///
    /// # Safety
    ///
    /// All of them must stay readable for as long as the snapshot is in use, as a thread's own stack above its
    /// stack pointer does.
    #[inline]
    pub unsafe fn in_place(addresses: Range<u64>) -> Self {
        let start = core::ptr::with_exposed_provenance(addresses.start as usize);
        // SAFETY: the caller's promise.
        unsafe {
            Self::from_raw(
                addresses.start,
                start,
                addresses.end.saturating_sub(addresses.start) as usize,
            )
        }
    }

    /// # Safety
    ///
    /// `length` bytes from `start` must be readable while it is in use.
    #[inline]
    pub(crate) unsafe fn from_raw(address: u64, start: *const u8, length: usize) -> Self {
        Self {
            address,
            start,
            length,
            is_in_place: true,
            bytes: PhantomData,
        }
    }

    /// The address of the first byte.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The copied bytes. A stack that is read [in place](Self::in_place) has none.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        match self.is_in_place {
            true => &[],
            // SAFETY: these are the parts of the slice that `new` was given.
            false => unsafe { core::slice::from_raw_parts(self.start, self.length) },
        }
    }

    /// The first byte, and how many can be read from there.
    #[inline]
    pub(crate) fn raw(&self) -> (*const u8, usize) {
        (self.start, self.length)
    }
}

impl Memory for Snapshot<'_> {
    #[inline]
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        let offset = address
            .checked_sub(self.address)
            .and_then(|offset| usize::try_from(offset).ok());
        let Some(offset) =
            offset.filter(|&offset| self.length.checked_sub(offset) >= Some(buffer.len()))
        else {
            return false;
        };
        // SAFETY: the bytes lie within the snapshot. In place, they may overlap the buffer.
        unsafe {
            self.start
                .wrapping_add(offset)
                .copy_to(buffer.as_mut_ptr(), buffer.len())
        };
        true
    }
}

impl fmt::Debug for Snapshot<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Snapshot({} bytes at {:#x})", self.length, self.address)
    }
}
