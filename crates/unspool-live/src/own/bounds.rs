//! The bounds of the calling thread's stack and of the main thread's, found without a lock, a file or thread-local storage.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::system::{self, PAGE, is_all_readable, is_readable, page_of};

/// The lowest page of the main thread's stack that a walk has met, and its top. Zeros until then.
static MAIN_LOW: AtomicU64 = AtomicU64::new(0);
static MAIN_TOP: AtomicU64 = AtomicU64::new(0);
/// Where in a thread's descriptor its [block](block_at) is recorded. Zero until that is found.
static BLOCK_OFFSET: AtomicU64 = AtomicU64::new(0);
/// The last descriptor that had no such record, as the main thread's has not.
static WITHOUT_BLOCK: AtomicU64 = AtomicU64::new(0);

/// An address in the caller's frame.
#[inline(always)]
pub(super) fn sp() -> u64 {
    let local = std::mem::MaybeUninit::<u64>::uninit();
    local.as_ptr().addr() as u64
}

/// The top of the stack that holds a readable address, if that is one of the two whose bounds are known.
#[inline(always)]
pub(super) fn top_of(address: u64) -> Option<u64> {
    let (low, top) = (MAIN_LOW.load(Relaxed), MAIN_TOP.load(Relaxed));
    if low != 0 && (low..top).contains(&address) {
        return Some(top);
    }
    // SAFETY: this has no precondition.
    let descriptor = unsafe { libc::pthread_self() } as u64;
    let offset = BLOCK_OFFSET.load(Relaxed);
    // SAFETY: another descriptor has had that field, and all have one size.
    match (offset != 0).then(|| unsafe { block_at(descriptor, offset) }) {
        Some(Some(base)) if (base..descriptor).contains(&address) => Some(descriptor),
        Some(Some(_)) => grow_main(address),
        _ => grow_main(address).or_else(|| find_block(descriptor, address)),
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
    const MIN_SIZE: u64 = 8 << 10;
    // SAFETY: the caller's promise.
    let [base, size]: [u64; 2] = unsafe { system::read(descriptor + offset) };
    let ends_above =
        (offset + 16..MAX_ABOVE).contains(&base.wrapping_add(size).wrapping_sub(descriptor));
    // Where addresses have 39 bits, a zero and a pointer into the descriptor would pass for a start and a size.
    (ends_above && (MIN_SIZE..base).contains(&size) && base < descriptor).then_some(base)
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

/// Extends what is known of the main thread's stack down to an address, if no gap lies between.
///
/// The kernel puts the bytes of `AT_RANDOM` at the top of that stack, never shrinks it, and keeps other mappings away
/// from its lower end. The pages are tested upwards, since a read just below the stack would make it grow.
#[cold]
#[inline(never)]
fn grow_main(address: u64) -> Option<u64> {
    /// Other mappings begin at least twice as far below the top.
    const MAX_GROWTH: u64 = 64 << 20;
    let mut top = MAIN_TOP.load(Relaxed);
    if top == 0 {
        top = system::auxiliary(libc::AT_RANDOM);
        MAIN_TOP.store(top, Relaxed);
    }
    let low = match MAIN_LOW.load(Relaxed) {
        0 => top,
        low => low,
    };
    if low.wrapping_sub(address) > MAX_GROWTH
        || !is_all_readable(page_of(address) + PAGE..page_of(low))
    {
        return None;
    }
    MAIN_LOW.store(page_of(address), Relaxed);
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
        };
        std::thread::spawn(test).join().unwrap();
    }
}
