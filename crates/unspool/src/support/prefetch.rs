//! A hint to the processor's cache.

/// Starts loading `N` cache lines from `pointer` on.
#[inline(always)]
pub fn lines<const N: usize>(pointer: *const u8) {
    for index in 0..N {
        line(pointer.wrapping_add(64 * index));
    }
}

/// Starts loading the cache line at `pointer`, which need not be valid.
#[inline(always)]
pub fn line(pointer: *const u8) {
    #[cfg(all(target_arch = "x86_64", target_feature = "sse"))]
    // SAFETY: a prefetch neither faults nor changes memory, whatever the address.
    unsafe {
        use core::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(pointer.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        core::arch::asm!("prfm pldl1keep, [{}]", in(reg) pointer, options(nostack, readonly, preserves_flags));
    }
    let _ = pointer;
}
