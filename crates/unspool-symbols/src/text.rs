//! What the text formats share.

use std::io::{self, Read};
use std::path::Path;

use unspool::Bytes;

/// The contents of a file of at most `limit` bytes. Mapping suits one of which little is read.
pub(crate) fn load(path: &Path, limit: u64, may_map: bool) -> io::Result<Bytes> {
    let file = unspool_elf::open_regular(path)?;
    let size = file.metadata()?.len();
    if size > limit {
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("larger than {} MiB", limit >> 20),
        ));
    }
    // A file under `/proc` has no size.
    let text = if may_map && size > 0 {
        unspool_elf::map_or_read(&file)?
    } else {
        let mut text = Vec::new();
        text.try_reserve_exact(size as usize)?;
        file.take(limit).read_to_end(&mut text)?;
        text.into()
    };
    if matches!(*text, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "it is UTF-16; save it as UTF-8",
        ));
    }
    Ok(text)
}

/// The same text, with LF in place of CR if that is what ends its lines.
pub(crate) fn with_line_feeds(text: Bytes) -> Bytes {
    if unspool_elf::line_end(&text) == b'\n' {
        return text;
    }
    let swap = |&byte| if byte == b'\r' { b'\n' } else { byte };
    text.iter().map(swap).collect::<Vec<_>>().into()
}

/// The line that `text` begins with, without its `\n`.
pub(crate) fn first_line(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(b'\n', text).unwrap_or(text.len())]
}

/// Each line, with its position in `text`.
pub(crate) fn lines(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let (at, line) = (
            next,
            first_line(text.get(next..).filter(|rest| !rest.is_empty())?),
        );
        next += line.len() + 1;
        Some((at, line))
    })
}

/// Splits off a leading hexadecimal number, with or without `0x`, and trims the rest.
pub(crate) fn hex_field(line: &[u8]) -> Option<(u64, &[u8])> {
    let line = line
        .strip_prefix("\u{feff}".as_bytes())
        .unwrap_or(line)
        .trim_ascii();
    let line = line
        .strip_prefix(b"0x")
        .or_else(|| line.strip_prefix(b"0X"))
        .unwrap_or(line);
    let (digits, rest) = line.split_at(memchr::memchr2(b' ', b'\t', line)?);

    Some((
        u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?,
        rest.trim_ascii_start(),
    ))
}
