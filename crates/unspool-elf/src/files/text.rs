//! Text from other machines and programs: reading its lines and numbers, and printing it safely.

use std::borrow::Cow;

/// A name or a path as one line that a terminal prints and does not obey. Control characters are
/// escaped, and bytes that are not UTF-8 are replaced.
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

/// The byte that ends the lines of a text: CR if there is no LF, or only one at the very end.
/// Otherwise a CR can be part of a name.
pub fn line_end(text: &[u8]) -> u8 {
    match memchr::memchr(b'\n', text.trim_ascii()) {
        None if text.trim_ascii().contains(&b'\r') => b'\r',
        _ => b'\n',
    }
}

/// A hexadecimal number, with or without `0x`.
#[inline]
pub(crate) fn hex(digits: &[u8]) -> Option<u64> {
    let ([b'0', b'x' | b'X', digits @ ..] | digits) = digits;
    u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

/// Splits a hexadecimal number off the start of a line, and trims the rest.
#[inline]
pub fn hex_field(line: &[u8]) -> Option<(u64, &[u8])> {
    let line = without_bom(line).trim_ascii();
    let (digits, rest) = line.split_at(memchr::memchr2(b' ', b'\t', line)?);
    Some((hex(digits)?, rest.trim_ascii_start()))
}

#[inline]
pub(crate) fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}
