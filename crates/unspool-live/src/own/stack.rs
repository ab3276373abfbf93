//! Reading a stack without the risk of a fault.
//!
//! Two stacks have known bounds, and are read directly: the calling thread's, and the first thread's. On any other,
//! such as a fiber's, each page is tested in each walk, since it may have been freed since the last.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::system::{self, PAGE, is_all_readable, is_readable, page_of};

/// The lowest page of the first thread's stack that a walk has met, and its top. Zeros until then.
static FIRST_LOW: AtomicU64 = AtomicU64::new(0);
static FIRST_TOP: AtomicU64 = AtomicU64::new(0);
/// Where in a thread's descriptor its [block](block_at) is recorded. Zero until that is found.
static BLOCK_OFFSET: AtomicU64 = AtomicU64::new(0);
/// The last descriptor that had no such record, as the first thread's has not.
static WITHOUT_BLOCK: AtomicU64 = AtomicU64::new(0);

/// The part of some stack that a walk has found to be readable.
#[derive(Clone, Copy)]
pub(super) struct Window {
    low: u64,
    /// At how many addresses from there a word can be read.
    words: u64,
    /// Whether a stack with known bounds is read without tests.
    trusts_bounds: bool,
}

impl Window {
    /// One that tests every page, of any stack.
    pub const NONE: Self = Self {
        low: 0,
        words: 0,
        trusts_bounds: false,
    };

    /// The stack of the calling function, from its frame upwards.
    #[inline(always)]
    pub fn here() -> Self {
        let sp = sp();
        Self::new(page_of(sp)..top_of(sp).unwrap_or(page_of(sp) + PAGE))
    }

    #[inline(always)]
    fn new(range: Range<u64>) -> Self {
        Self {
            low: range.start,
            words: (range.end - range.start).saturating_sub(7),
            trusts_bounds: true,
        }
    }

    #[inline(always)]
    pub fn word(&mut self, address: u64) -> Option<u64> {
        self.word_at_once(address).or_else(|| {
            self.move_to(address).then_some(())?;
            // SAFETY: the window has moved to the word.
            Some(unsafe { system::read(address) })
        })
    }

    /// The word, if it lies in the window as that is.
    #[inline(always)]
    pub fn word_at_once(&self, address: u64) -> Option<u64> {
        // SAFETY: the word lies in the window.
        (address.wrapping_sub(self.low) < self.words).then(|| unsafe { system::read(address) })
    }

    /// Guard pages lie at the bottom of a stack, so above a readable page all of a known one is readable.
    #[cold]
    #[inline(never)]
    fn move_to(&mut self, address: u64) -> bool {
        let end = address.saturating_add(8);
        let is_readable = is_all_readable(address..end);
        if is_readable {
            let known = self.trusts_bounds.then(|| top_of(address)).flatten();
            let top = known.unwrap_or(0).max(page_of(end - 1) + PAGE);
            // A frame may lie across two pages, so the last one is kept if this is the next.
            if page_of(address).wrapping_sub(self.low) > self.words + 7 {
                self.low = page_of(address);
            }
            self.words = top - self.low - 7;
        }
        is_readable
    }
}

/// An address in the caller's frame.
#[inline(always)]
pub(super) fn sp() -> u64 {
    let local = std::mem::MaybeUninit::<u64>::uninit();
    local.as_ptr().addr() as u64
}

/// The top of the stack that holds a readable address, if that is one of the two whose bounds are known.
#[inline(always)]
pub(super) fn top_of(address: u64) -> Option<u64> {
    let (low, top) = (FIRST_LOW.load(Relaxed), FIRST_TOP.load(Relaxed));
    if low != 0 && (low..top).contains(&address) {
        return Some(top);
    }
    // SAFETY: this has no precondition.
    let descriptor = unsafe { libc::pthread_self() } as u64;
    let offset = BLOCK_OFFSET.load(Relaxed);
    // SAFETY: another descriptor has had that field, and all have one size.
    match (offset != 0).then(|| unsafe { block_at(descriptor, offset) }) {
        Some(Some(base)) if (base..descriptor).contains(&address) => Some(descriptor),
        Some(Some(_)) => grow_first(address),
        _ => grow_first(address).or_else(|| find_block(descriptor, address)),
    }
}

/// The start of the memory that holds a thread's stack, if these two words of its descriptor give it.
///
/// `pthread_getattr_np` allocates and locks. But `pthread_self` points to the thread's descriptor, which lies at the
/// top of that memory, and has its start and size side by side: glibc's `stackblock` and `stackblock_size`, musl's
/// `map_base` and `map_size`. Their place varies, so they are known by describing a block that ends just above.
///
/// # Safety
///
/// The words are readable.
#[inline(always)]
unsafe fn block_at(descriptor: u64, offset: u64) -> Option<u64> {
    /// On aarch64 the thread-local storage lies above the descriptor.
    const MAX_ABOVE: u64 = if cfg!(target_arch = "aarch64") {
        1 << 20
    } else {
        16 << 10
    };
    const SIZES: Range<u64> = 8 << 10..1 << 40;
    // SAFETY: the caller's promise.
    let (base, size): (u64, u64) = unsafe {
        (
            system::read(descriptor + offset),
            system::read(descriptor + offset + 8),
        )
    };
    let ends_above =
        (offset + 16..MAX_ABOVE).contains(&base.wrapping_add(size).wrapping_sub(descriptor));
    (ends_above && SIZES.contains(&size) && base < descriptor).then_some(base)
}

#[cold]
#[inline(never)]
fn find_block(descriptor: u64, address: u64) -> Option<u64> {
    /// glibc's fields lie at 0x690 on x86-64.
    const MAX_OFFSET: u64 = 0x800;
    if WITHOUT_BLOCK.load(Relaxed) == descriptor {
        return None;
    }
    let end = match is_readable(descriptor + MAX_OFFSET) {
        true => MAX_OFFSET,
        false => PAGE - descriptor % PAGE,
    };
    for offset in (8..end.saturating_sub(15)).step_by(8) {
        // SAFETY: the words lie in the descriptor's page, or in the next, which is readable.
        if let Some(base) = unsafe { block_at(descriptor, offset) } {
            BLOCK_OFFSET.store(offset, Relaxed);
            return (base..descriptor).contains(&address).then_some(descriptor);
        }
    }
    WITHOUT_BLOCK.store(descriptor, Relaxed);
    None
}

/// Extends what is known of the first thread's stack down to an address, if no gap lies between.
///
/// The kernel puts the bytes of `AT_RANDOM` at the top of that stack, never shrinks it, and keeps other mappings away
/// from its lower end. The pages are tested upwards, since a read just below the stack would make it grow.
#[cold]
#[inline(never)]
fn grow_first(address: u64) -> Option<u64> {
    /// Other mappings begin at least twice as far below the top.
    const MAX_GROWTH: u64 = 64 << 20;
    let mut top = FIRST_TOP.load(Relaxed);
    if top == 0 {
        top = system::auxiliary(libc::AT_RANDOM);
        FIRST_TOP.store(top, Relaxed);
    }
    let low = match FIRST_LOW.load(Relaxed) {
        0 => top,
        low => low,
    };
    if low.wrapping_sub(address) > MAX_GROWTH
        || !is_all_readable(page_of(address) + PAGE..page_of(low))
    {
        return None;
    }
    FIRST_LOW.store(page_of(address), Relaxed);
    Some(top)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_threads_bounds_are_those_that_the_c_library_reports() {
        let test = || {
            let (mut attributes, mut low, mut size) =
                (std::mem::MaybeUninit::uninit(), std::ptr::null_mut(), 0);
            // SAFETY: the attributes are used once they are initialised.
            unsafe {
                assert_eq!(
                    libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()),
                    0
                );
                libc::pthread_attr_getstack(attributes.as_ptr(), &mut low, &mut size);
            }
            let (low, top) = (low.addr() as u64, top_of(sp()).unwrap());
            assert!((sp()..low + size as u64).contains(&top));
            assert_eq!(top_of(low), Some(top));
            assert_ne!(top_of(low - (1 << 20)), Some(top));
            assert_eq!(Window::here().word(low - 8), None, "the guard page");
        };
        std::thread::spawn(test).join().unwrap();
    }
}
