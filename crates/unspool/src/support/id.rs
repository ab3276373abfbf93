//! Numbers that are never used twice, so that a cached answer can never be stale.

use core::sync::atomic::{AtomicU64, Ordering};

/// Hands out 1, 2, 3 and so on.
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub const fn new() -> Self {
        Self(AtomicU64::new(1))
    }

    pub fn next(&self) -> u64 {
        self.0.fetch_add(1, Ordering::Relaxed)
    }
}
