//! The memory that `unspool_backtrace` takes when it meets a new library.
//!
//! It does not come from `malloc`: the caller may be a `malloc` hook that holds a lock, or the
//! handler of a crash in `malloc`. All other allocations of the library go to the system's allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

/// The addresses that are reserved at the first use. Past them, `malloc` is called after all.
const RESERVED: usize = 1 << 30;
/// The largest page. A free block of this size or more gives its memory back.
const PAGE: usize = 64 << 10;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;
/// The first reserved address, or zero.
static START: AtomicUsize = AtomicUsize::new(0);
static HEAP: Mutex<Heap> = Mutex::new(Heap {
    used: 0,
    free: [0; 31],
});

/// Blocks whose sizes are powers of two.
struct Heap {
    used: usize,
    /// For each size, the address of a free block, which holds that of the next.
    free: [usize; 31],
}

fn block_size(layout: Layout) -> usize {
    layout
        .size()
        .max(layout.align())
        .max(16)
        .next_power_of_two()
}

fn is_ours(block: *mut u8) -> bool {
    let start = START.load(Relaxed);
    start != 0 && block.addr().wrapping_sub(start) < RESERVED
}

/// A block of the private heap, if this allocation should have one and can. From [`PAGE`] up it is zeroed.
#[inline]
fn private(layout: Layout) -> Option<*mut u8> {
    (unspool_live::is_loading() && layout.align() <= PAGE).then(|| take(block_size(layout)))?
}

#[cold]
fn take(size: usize) -> Option<*mut u8> {
    let mut heap = HEAP.lock().unwrap_or_else(PoisonError::into_inner);
    let free = heap.free.get_mut(size.ilog2() as usize)?;
    if *free != 0 {
        let block = with_exposed_provenance_mut::<usize>(*free);
        // SAFETY: a free block holds the address of the next.
        *free = unsafe { block.replace(0) };
        return Some(block.cast());
    }
    if START.load(Relaxed) == 0 {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: this maps new addresses.
        let start =
            unsafe { libc::mmap(null_mut(), RESERVED + PAGE, libc::PROT_NONE, flags, -1, 0) };
        (start != libc::MAP_FAILED).then_some(())?;
        START.store(start.expose_provenance().next_multiple_of(PAGE), Relaxed);
    }
    let (start, offset) = (
        START.load(Relaxed),
        heap.used.next_multiple_of(size.min(PAGE)),
    );
    let end = Some(offset + size).filter(|&end| end <= RESERVED)?;
    let (open, wanted) = (heap.used.next_multiple_of(PAGE), end.next_multiple_of(PAGE));
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let first = with_exposed_provenance_mut(start + open);
    // SAFETY: these pages are reserved and unused.
    if open < wanted && unsafe { libc::mprotect(first, wanted - open, access) } != 0 {
        return None;
    }
    heap.used = end;
    Some(with_exposed_provenance_mut(start + offset))
}

/// # Safety
///
/// [`take`] gave the block for this size, and it is no longer used.
#[cold]
unsafe fn give_back(block: *mut u8, size: usize) {
    let mut heap = HEAP.lock().unwrap_or_else(PoisonError::into_inner);
    let next = std::mem::replace(&mut heap.free[size.ilog2() as usize], block.addr());
    // SAFETY: the block is ours again, and a large one is whole pages.
    unsafe {
        // It fails in a process that has locked its memory.
        if size >= PAGE && libc::madvise(block.cast(), size, libc::MADV_DONTNEED) != 0 {
            block.write_bytes(0, size);
        }
        block.cast::<usize>().write(next);
    }
}

struct Allocator;

// SAFETY: each block is the system's, or one of `take`'s, which is as large and as aligned as was asked.
// The address tells which. In each method, the calls rely on the caller's own promises.
#[allow(clippy::undocumented_unsafe_blocks)]
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        private(layout).unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let Some(block) = private(layout) else {
            return unsafe { System.alloc_zeroed(layout) };
        };
        if block_size(layout) < PAGE {
            unsafe { block.write_bytes(0, layout.size()) };
        }
        block
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        match is_ours(block) {
            true => unsafe { give_back(block, block_size(layout)) },
            false => unsafe { System.dealloc(block, layout) },
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        unsafe {
            if !is_ours(block) {
                return System.realloc(block, layout, size);
            }
            let new = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !new.is_null() {
                new.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            new
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_aligned_and_reused_and_a_large_one_comes_back_zeroed() {
        for size in [16, 4096, PAGE, 4 * PAGE] {
            let (first, second) = (take(size).unwrap(), take(size).unwrap());
            assert!(is_ours(first) && first.addr().is_multiple_of(size.min(PAGE)));
            assert!(first.addr().abs_diff(second.addr()) >= size);
            // SAFETY: both blocks have this size.
            unsafe {
                first.write_bytes(1, size);
                give_back(second, size);
                give_back(first, size);
                assert_eq!((take(size), take(size)), (Some(first), Some(second)));
                let is_zeroed = std::slice::from_raw_parts(first, size)
                    .iter()
                    .all(|&byte| byte == 0);
                assert_eq!(is_zeroed, size >= PAGE);
            }
        }
        assert_eq!(take(RESERVED), None);
    }
}
