//! What the text formats share.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use unspool::Bytes;

/// The size of a symbol file in text. A JVM that has run for weeks writes some hundreds of MiB.
const MAX_TEXT: u64 = 512 << 20;

fn open(path: &Path) -> io::Result<(File, u64)> {
    let file = unspool_elf::open_regular(path)?;
    let size = file.metadata()?.len();
    if size > MAX_TEXT {
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("larger than {} MiB", MAX_TEXT >> 20),
        ));
    }
    Ok((file, size))
}

/// For a file that is written once and of which little is read. One under `/proc` has no size.
pub(crate) fn map(path: &Path) -> io::Result<Bytes> {
    match open(path)? {
        (_, 0) => read(path).map(Bytes::from),
        // SAFETY: the bytes are only read, with checked bounds. Another process can still change or
        // truncate the file, which `Kallsyms::open` documents.
        (file, _) => unsafe { memmap2::Mmap::map(&file) }.map(Bytes::new),
    }
}

pub(crate) fn read(path: &Path) -> io::Result<Vec<u8>> {
    let (file, size) = open(path)?;
    let mut text = Vec::with_capacity(size as usize);
    file.take(MAX_TEXT).read_to_end(&mut text)?;
    Ok(text)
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
