//! All that a walk asks of the kernel: `rt_sigprocmask`, and seldom `mmap` or `futex`. A sandbox allows those to any
//! program that has threads. And reading memory by its address.

use std::ops::Range;
use std::ptr::{NonNull, with_exposed_provenance, with_exposed_provenance_mut};

use super::machine::system_call;

/// The smallest page of any machine. Whether a byte can be read holds for so many around it.
pub(super) const PAGE: u64 = 4096;

#[inline(always)]
pub(super) fn page_of(address: u64) -> u64 {
    address & !(PAGE - 1)
}

/// Whether the page of an address can be read now. A page of a file that has been truncated cannot.
///
/// `rt_sigprocmask` copies the set before it looks at `how`, so with an invalid `how` it does
/// nothing but tell a bad address (`EFAULT`) from a good one (`EINVAL`).
#[inline]
pub(super) fn is_readable(address: u64) -> bool {
    // SAFETY: the kernel checks the address, and changes nothing.
    let status = unsafe {
        system_call(
            libc::SYS_rt_sigprocmask,
            [u64::MAX, page_of(address), 0, 8, 0, 0],
        )
    };
    status == -i64::from(libc::EINVAL)
}

/// Whether every byte of a range can be read now.
#[inline]
pub(super) fn is_all_readable(range: Range<u64>) -> bool {
    let mut page = page_of(range.start);
    // The kernel's half is never readable, so this cannot wrap.
    while page < range.end && is_readable(page) {
        page += PAGE;
    }
    page >= range.end
}

/// Whether the four bytes at an address surely differ from `value`, or are gone. The kernel compares them, so another
/// thread may unmap them at any moment. No thread is woken or moved.
#[inline]
pub(super) fn differs(address: u64, value: u32) -> bool {
    let operation = (libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG) as u64;
    // SAFETY: with counts of zero it only reads, and checks the address.
    let status = unsafe {
        system_call(
            libc::SYS_futex,
            [address, operation, 0, 0, address, value.into()],
        )
    };
    status == -i64::from(libc::EAGAIN) || status == -i64::from(libc::EFAULT)
}

/// Blocks the signals of a set, glibc's own two among them if they are in it. Gives the old mask.
#[inline]
pub(super) fn block_signals(set: u64) -> u64 {
    change_mask(libc::SIG_BLOCK, set)
}

#[inline]
pub(super) fn restore_signals(mask: u64) {
    change_mask(libc::SIG_SETMASK, mask);
}

#[inline]
fn change_mask(how: i32, set: u64) -> u64 {
    let mut old = 0u64;
    let sets = [
        (&raw const set).expose_provenance(),
        (&raw mut old).expose_provenance(),
    ];
    // SAFETY: both sets have the kernel's size.
    unsafe {
        system_call(
            libc::SYS_rt_sigprocmask,
            [how as u64, sets[0] as u64, sets[1] as u64, 8, 0, 0],
        )
    };
    old
}

/// New zeroed pages for a `T`.
#[inline]
pub(super) fn map<T>() -> Option<NonNull<T>> {
    let access = (libc::PROT_READ | libc::PROT_WRITE) as u64;
    let flags =
        (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_STACK) as u64;
    // SAFETY: this maps new memory.
    let start = unsafe {
        system_call(
            libc::SYS_mmap,
            [0, size_of::<T>() as u64, access, flags, u64::MAX, 0],
        )
    };
    NonNull::new(with_exposed_provenance_mut(start.max(0) as usize))
}

/// # Safety
///
/// [`map`] gave these pages, and nothing uses them any more.
pub(super) unsafe fn unmap<T>(pages: NonNull<T>) {
    // SAFETY: the caller's promise.
    unsafe {
        system_call(
            libc::SYS_munmap,
            [pages.addr().get() as u64, size_of::<T>() as u64, 0, 0, 0, 0],
        )
    };
}

/// An integer at any alignment, in memory that others may be changing.
///
/// # Safety
///
/// Its bytes are readable.
#[inline(always)]
pub(super) unsafe fn read<T: Copy>(address: u64) -> T {
    #[derive(Clone, Copy)]
    #[repr(C, packed)]
    struct Unaligned<T>(T);
    // SAFETY: the caller's promise.
    unsafe {
        with_exposed_provenance::<Unaligned<T>>(address as usize)
            .read_volatile()
            .0
    }
}

/// # Safety
///
/// The range stays readable while the bytes are used.
#[inline]
pub(super) unsafe fn bytes<'a>(range: Range<u64>) -> &'a [u8] {
    let start = with_exposed_provenance(range.start as usize);
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(start, (range.end - range.start) as usize) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_that_is_protected_or_gone_is_known_without_a_fault() {
        const LARGE: u64 = 64 << 10;
        let pages = map::<[u8; 2 * LARGE as usize]>().unwrap();
        let start = pages.addr().get() as u64;
        // SAFETY: the mapping is this test's own.
        unsafe {
            libc::mprotect(
                pages.as_ptr().byte_add(LARGE as usize).cast(),
                LARGE as usize,
                libc::PROT_NONE,
            )
        };
        assert!(
            is_all_readable(start + 1..start + LARGE) && !is_all_readable(start..start + LARGE + 1)
        );
        assert!(!is_readable(0) && !is_readable(u64::MAX));
        assert!(!differs(start, 0) && differs(start, 1) && differs(start + LARGE, 0));
    }
}
