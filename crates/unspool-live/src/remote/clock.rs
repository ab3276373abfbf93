//! The clock of perf's records, by which a read of a process is placed before or after a sample.

use std::sync::LazyLock;
use std::time::Duration;
use std::{fs, mem};

/// The nanoseconds of `CLOCK_MONOTONIC`, outside any time namespace.
pub fn now() -> u64 {
    static OFFSET: LazyLock<i64> = LazyLock::new(|| {
        let text = fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        let line = text.lines().find(|line| line.starts_with("monotonic"));
        let words = line.unwrap_or_default().split_whitespace();
        let numbers = words.filter_map(|word| word.parse::<i64>().ok());
        numbers.fold(0, |seconds, next| seconds * 1_000_000_000 + next)
    });
    let offset = *OFFSET;
    // SAFETY: `timespec` is integers, and the call gets a valid pointer to it.
    let now = unsafe {
        let mut now: libc::timespec = mem::zeroed();
        libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now);
        Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
    };
    (now.as_nanos() as u64).saturating_add_signed(-offset)
}
