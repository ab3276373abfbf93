//! Names as text. They come from the recorded machine and may hold any bytes.

use std::borrow::Cow;

pub use unspool_elf::printable;

/// A thread's name. A blank one would shift the columns after it, so it is `[]`, as in folded stacks.
pub fn thread_name(comm: &[u8]) -> Cow<'_, str> {
    match printable(comm) {
        name if name.trim().is_empty() => "[]".into(),
        name => name,
    }
}

/// The last part of a recorded path.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// A sample's time, to the nanosecond.
pub fn seconds(time: u64) -> String {
    format!("{}.{:09}", time / 1_000_000_000, time % 1_000_000_000)
}

/// A length of time, to three or four digits.
pub fn duration(nanoseconds: u64) -> String {
    let units = [(1_000_000_000, "s"), (1_000_000, "ms"), (1_000, "µs")];
    let Some((unit, name)) = units.into_iter().find(|&(unit, _)| nanoseconds >= unit) else {
        return format!("{nanoseconds} ns");
    };
    let decimals = if nanoseconds / unit < 100 { 2 } else { 1 };
    format!("{:.decimals$} {name}", nanoseconds as f64 / unit as f64)
}
