//! What the text formats share.

use std::io::{self, Read};
use std::path::Path;

use unspool::Bytes;
use unspool_elf::Search;
use unspool_elf::internal::{line_end, open_regular};

/// The contents of a file of at most `limit` bytes. With a `search` it is mapped as that maps
/// binaries, which suits a file of which little is read.
pub(crate) fn load(path: &Path, limit: u64, search: Option<&Search>) -> io::Result<Bytes> {
    let file = open_regular(path)?;
    let size = file.metadata()?.len();
    if size > limit {
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            format!("larger than {} MiB", limit >> 20),
        ));
    }
    // A file under `/proc` has no size.
    let text = if let Some(search) = search.filter(|_| size > 0) {
        search.read(&file)?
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
    if line_end(&text) == b'\n' {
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

#[cfg(test)]
pub(crate) mod testing {
    pub fn seeded() -> proptest::test_runner::Config {
        proptest::test_runner::Config {
            cases: 24,
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        }
    }

    pub fn text(symbol: Option<unspool_elf::Symbol<'_>>) -> Option<String> {
        let name =
            |symbol: unspool_elf::Symbol<'_>| String::from_utf8_lossy(symbol.name()).into_owned();
        symbol.map(|symbol| format!("{}+{}", name(symbol), symbol.offset()))
    }
}
