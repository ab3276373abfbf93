//! Reading this process's memory without the risk of a fault. All of it is safe in a signal handler.

use std::cell::RefCell;
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance, with_exposed_provenance_mut};

use unspool::Memory;

/// The smallest page of any machine. Whether a byte can be read holds for so many around it.
pub(super) const PAGE: usize = 4096;

/// Runs `body`, and leaves `errno` as it was. The code that a handler interrupts may be about to read it.
pub(super) fn keeping_errno<R>(body: impl FnOnce(&dyn Fn() -> i32) -> R) -> R {
    // SAFETY: this has no precondition.
    let place = unsafe { libc::__errno_location() };
    // SAFETY: it is this thread's `errno`.
    let errno = || unsafe { place.read() };
    let (before, result) = (errno(), body(&errno));
    // SAFETY: as above.
    unsafe { place.write(before) };
    result
}

/// Whether the page of an address can be read now.
///
/// `rt_sigprocmask` copies the set before it looks at `how`, so with an invalid `how` it does
/// nothing but tell a bad address (`EFAULT`) from a good one (`EINVAL`).
pub(super) fn is_readable(address: usize) -> bool {
    let page = address & !(PAGE - 1);
    keeping_errno(|errno| {
        // SAFETY: the kernel checks the address, and changes nothing.
        let status = unsafe {
            libc::syscall(
                libc::SYS_rt_sigprocmask,
                -1,
                page,
                null_mut::<u64>(),
                8usize,
            )
        };
        status == -1 && errno() == libc::EINVAL
    })
}

/// Copies bytes that lie within one page, if they can be read.
///
/// The kernel does the copy, so another thread may unmap the page at any moment. Where that call is
/// missing or forbidden, as under QEMU, the page is tested first.
pub(super) fn copy(address: usize, buffer: &mut [u8]) -> bool {
    let vector = |iov_base| libc::iovec {
        iov_base,
        iov_len: buffer.len(),
    };
    let remote = vector(with_exposed_provenance_mut(address));
    let local = libc::iovec {
        iov_base: buffer.as_mut_ptr().cast(),
        ..remote
    };
    keeping_errno(|errno| {
        // Not the pid: the first thread may have ended.
        // SAFETY: the kernel writes no more than the buffer, and checks the other address.
        let copied =
            unsafe { libc::process_vm_readv(super::thread::id(), &local, 1, &remote, 1, 0) };
        if copied >= 0 || errno() == libc::EFAULT || !is_readable(address) {
            return copied == buffer.len() as isize;
        }
        // SAFETY: the page is readable.
        unsafe { copy_in_place(address, buffer) };
        true
    })
}

/// Reads memory that may be uninitialised or changing, and so must not be borrowed.
unsafe fn copy_in_place(address: usize, buffer: &mut [u8]) {
    for (address, byte) in (address..).zip(buffer) {
        // SAFETY: the caller knows that these bytes are readable.
        *byte = unsafe { with_exposed_provenance::<u8>(address).read_volatile() };
    }
}

/// Whether these bytes are at an address now.
pub(super) fn holds(mut address: usize, mut bytes: &[u8]) -> bool {
    let mut buffer = [0; PAGE];
    while !bytes.is_empty() {
        let (piece, rest) = bytes.split_at(bytes.len().min(PAGE - address % PAGE));
        let buffer = &mut buffer[..piece.len()];
        if !copy(address, buffer) || buffer != piece {
            return false;
        }
        (address, bytes) = (address + piece.len(), rest);
    }
    true
}

/// All of this process's memory, for a walk that begins on or leads to another stack than the thread's.
pub(super) struct OwnMemory {
    stack: Range<usize>,
    /// The page that was last copied, and its address.
    page: RefCell<(Option<usize>, [u8; PAGE])>,
}

impl OwnMemory {
    /// # Safety
    ///
    /// `stack` is readable for as long as this is used.
    pub unsafe fn new(stack: Range<usize>) -> Self {
        Self {
            stack,
            page: RefCell::new((None, [0; PAGE])),
        }
    }
}

impl Memory for OwnMemory {
    fn read(&self, address: u64, mut buffer: &mut [u8]) -> bool {
        let mut address = address as usize;
        if self.stack.contains(&address) && buffer.len() <= self.stack.end - address {
            // SAFETY: the promise made to `new`.
            unsafe { copy_in_place(address, buffer) };
            return true;
        }
        let (copied, page) = &mut *self.page.borrow_mut();
        while !buffer.is_empty() {
            let (start, within) = (address & !(PAGE - 1), address % PAGE);
            if *copied != Some(start) {
                *copied = copy(start, page).then_some(start);
            }
            if copied.is_none() {
                return false;
            }
            let (piece, rest) = buffer.split_at_mut(buffer.len().min(PAGE - within));
            piece.copy_from_slice(&page[within..][..piece.len()]);
            (address, buffer) = (address + piece.len(), rest);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_crosses_pages_and_stops_at_one_that_is_protected() {
        const LARGE: usize = 64 << 10;
        let (flags, access) = (
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
            libc::PROT_READ | libc::PROT_WRITE,
        );
        // SAFETY: the mapping is this test's own, and no range is promised.
        let (start, memory) = unsafe {
            let start = libc::mmap(null_mut(), 2 * LARGE, access, flags, -1, 0).cast::<u8>();
            start.add(PAGE - 2).cast::<[u8; 4]>().write([1, 2, 3, 4]);
            libc::mprotect(start.add(LARGE).cast(), LARGE, libc::PROT_NONE);
            (start.expose_provenance(), OwnMemory::new(0..0))
        };
        let mut bytes = [0; 4];
        assert!(memory.read((start + PAGE - 2) as u64, &mut bytes));
        assert_eq!(bytes, [1, 2, 3, 4]);
        assert!(holds(start + PAGE - 2, &bytes) && !holds(start + PAGE - 1, &bytes));
        for address in [0, start + LARGE - 2, start + LARGE, usize::MAX - 1] {
            assert!(!memory.read(address as u64, &mut bytes), "{address:#x}");
        }
        assert!(is_readable(start) && !is_readable(start + LARGE) && !is_readable(0));
    }
}
