//! A walk's system calls, and reading memory by its address.
//!
//! They are `rt_sigprocmask`, and seldom `mmap` or `futex`, which a sandbox allows to any program that has threads. A pipe
//! is used only where CFI has been registered, and for names.

use std::ops::Range;
use std::ptr::{NonNull, with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use libc::{SYS_futex, SYS_rt_sigprocmask};
use unspool::Memory;

use super::machine::system_call;

/// The smallest page of any machine. Whether a byte can be read holds for so many around it.
pub(super) const PAGE: u64 = 4096;

#[inline(always)]
pub(super) fn page_of(address: u64) -> u64 {
    address & !(PAGE - 1)
}

/// A probe: whether the page of an address can be read now. A page of a file that has been truncated cannot.
///
/// `rt_sigprocmask` copies the set before it looks at `how`, so with an invalid `how` it does
/// nothing but tell a bad address (`EFAULT`) from a good one (`EINVAL`).
#[inline]
pub(super) fn is_readable(address: u64) -> bool {
    // SAFETY: the kernel checks the address, and changes nothing.
    let status = unsafe { system_call(SYS_rt_sigprocmask, [u64::MAX, page_of(address), 0, 8]) };
    match -status as i32 {
        libc::EINVAL => true,
        libc::EFAULT => false,
        // A filter has refused the call.
        _ => matches!(compare(page_of(address), 0), 0 | libc::EAGAIN),
    }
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

/// Pages that have been found readable, each in the place that its number picks.
pub(super) struct Probed<const N: usize>([u64; N]);

impl<const N: usize> Probed<N> {
    #[inline(always)]
    pub fn new() -> Self {
        Self([0; N])
    }

    /// As [`is_all_readable`], with no second probe of a page.
    #[inline(always)]
    pub fn has(&mut self, range: Range<u64>) -> bool {
        let mut page = page_of(range.start);
        while page < range.end {
            let known = &mut self.0[(page / PAGE) as usize % N];
            if page == 0 || *known != page && !is_readable(page) {
                return false;
            }
            (*known, page) = (page, page + PAGE);
        }
        true
    }
}

/// Whether the four bytes at an address surely differ from `value`, or are gone. The kernel compares them, so another
/// thread may unmap them at any moment. No thread is woken or moved.
#[inline]
pub(super) fn differs(address: u64, value: u32) -> bool {
    matches!(compare(address, value), libc::EAGAIN | libc::EFAULT)
}

/// The kernel's error in comparing them, or zero if they are equal.
#[inline]
fn compare(address: u64, value: u32) -> i32 {
    let operation = (libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG) as u64;
    // SAFETY: with counts of zero it only reads, and checks the address.
    let status =
        unsafe { system_call(SYS_futex, [address, operation, 0, 0, address, value.into()]) };
    -status as i32
}

/// This process's memory. Each read probes its pages, so it faults only if another thread unmaps them at that moment.
#[derive(Debug)]
pub struct OwnMemory(());

impl OwnMemory {
    /// # Safety
    ///
    /// No other thread unmaps or writes the bytes that are being read.
    pub const unsafe fn new() -> Self {
        Self(())
    }
}

impl Memory for OwnMemory {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        let range = address..address.saturating_add(buffer.len() as u64);
        let is_readable = is_all_readable(range.clone());
        if is_readable {
            for (at, byte) in range.zip(buffer) {
                // SAFETY: the probe, and the promise made to `new`.
                *byte = unsafe { read(at) };
            }
        }
        is_readable
    }
}

/// Copies memory that another thread may unmap at any moment. A `write` fails at a bad address, where a load would fault.
///
/// It has no destructor, like all else in a walk.
pub(super) struct Pipe([i32; 2]);

impl Pipe {
    pub fn open() -> Option<Self> {
        let (mut ends, flags) = ([0; 2], (libc::O_CLOEXEC | libc::O_NONBLOCK) as u64);
        // SAFETY: the kernel writes two descriptors.
        let status = unsafe { system_call(libc::SYS_pipe2, [exposed(&raw mut ends), flags]) };
        (status == 0).then_some(Self(ends))
    }

    pub fn close(&self) {
        for end in self.0 {
            // SAFETY: the descriptor is this pipe's.
            unsafe { system_call(libc::SYS_close, [end as u64]) };
        }
    }
}

impl Memory for Pipe {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        let ([reader, writer], mut done) = (self.0.map(|end| end as u64), 0);
        while let rest @ [_, ..] = &mut buffer[done..] {
            // One page is written whole or not at all, and a pipe has room for it.
            let at = address.wrapping_add(done as u64);
            let length = (PAGE - at % PAGE).min(rest.len() as u64);
            // SAFETY: the kernel checks the address, and writes no more than the buffer has room for.
            let is_copied = unsafe {
                system_call(libc::SYS_write, [writer, at, length]) == length as i64
                    && system_call(libc::SYS_read, [reader, exposed(rest), length]) == length as i64
            };
            if !is_copied {
                return false;
            }
            done += length as usize;
        }
        true
    }
}

/// A pointer as an argument of a system call.
#[inline(always)]
fn exposed<T: ?Sized>(pointer: *mut T) -> u64 {
    pointer.expose_provenance() as u64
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
fn change_mask(how: i32, mut set: u64) -> u64 {
    let mut old = 0u64;
    let arguments = [how as u64, exposed(&raw mut set), exposed(&raw mut old), 8];
    // SAFETY: both sets have the kernel's size.
    unsafe { system_call(SYS_rt_sigprocmask, arguments) };
    old
}

/// An entry of the auxiliary vector. They are copied at the first call, as the vector lies on the main thread's stack,
/// in a page that the program may protect.
#[inline]
pub(super) fn auxiliary(kind: libc::c_ulong) -> u64 {
    const KINDS: [libc::c_ulong; 5] = [
        libc::AT_BASE,
        libc::AT_ENTRY,
        libc::AT_PHNUM,
        libc::AT_RANDOM,
        libc::AT_PHDR,
    ];
    static VALUES: [AtomicU64; 5] = [const { AtomicU64::new(0) }; 5];
    // The last is never zero.
    if VALUES[4].load(Acquire) == 0 {
        for (kind, value) in KINDS.into_iter().zip(&VALUES) {
            // SAFETY: this has no precondition.
            value.store(unsafe { libc::getauxval(kind) }, Release);
        }
    }
    KINDS
        .iter()
        .position(|&known| known == kind)
        .map_or(0, |index| VALUES[index].load(Relaxed))
}

/// New zeroed pages for a `T`.
#[inline]
pub(super) fn map<T>() -> Option<NonNull<T>> {
    let access = (libc::PROT_READ | libc::PROT_WRITE) as u64;
    let flags =
        (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_STACK) as u64;
    let arguments = [0, size_of::<T>() as u64, access, flags, u64::MAX];
    // SAFETY: this maps new memory.
    let start = unsafe { system_call(libc::SYS_mmap, arguments) };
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
            [exposed(pages.as_ptr()), size_of::<T>() as u64],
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
