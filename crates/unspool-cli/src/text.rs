//! Names as text. They come from the recorded machine and may hold any bytes.

use std::borrow::Cow;

/// Bytes as one line that a terminal prints and does not obey: control characters are escaped.
pub fn printable(bytes: &[u8]) -> Cow<'_, str> {
    // This has no branch for each byte, and nearly every name passes it.
    let is_plain = bytes
        .iter()
        .fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~'));
    let text = str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed);
    // XML forbids the last two.
    let is_control = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    if is_plain || !text.contains(is_control) {
        return text;
    }
    let mut escaped = String::new();
    for c in text.chars() {
        if is_control(c) {
            escaped.extend(c.escape_default())
        } else {
            escaped.push(c)
        }
    }
    Cow::Owned(escaped)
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
