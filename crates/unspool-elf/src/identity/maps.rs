//! The text of `/proc/PID/maps`.

use std::ops::Range;

use super::Identity;
use crate::files::text::{hex, line_end, without_bom};

/// One line of `/proc/PID/maps`.
#[derive(Clone, Debug)]
pub struct MapsEntry {
    range: Range<u64>,
    file_offset: u64,
    is_executable: bool,
    identity: Identity,
}

impl MapsEntry {
    /// The runtime addresses.
    pub fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    /// The offset in the file of the first byte.
    pub fn file_offset(&self) -> u64 {
        self.file_offset
    }

    /// Whether code can run there.
    pub fn is_executable(&self) -> bool {
        self.is_executable
    }

    /// The path, the inode and the mapping. [`Identity::backing`] tells a binary from generated code.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }
}

/// Reads the text of `/proc/PID/maps`, and skips the lines that describe no mapping.
pub fn parse_maps(text: &[u8]) -> impl Iterator<Item = MapsEntry> {
    let text = without_bom(text);
    let end = line_end(text);
    text.split(move |&byte| byte == end).filter_map(parse_line)
}

/// `start-end permissions offset major:minor inode path`, as `show_map_vma` writes it.
fn parse_line(line: &[u8]) -> Option<MapsEntry> {
    let mut rest = line.trim_ascii_start();
    while let [most @ .., b'\r' | b'\n'] = rest {
        rest = most;
    }
    let mut field = || {
        let end = rest
            .iter()
            .position(u8::is_ascii_whitespace)
            .unwrap_or(rest.len());
        let (field, after) = rest.split_at(end);
        rest = after.trim_ascii_start();
        str::from_utf8(field).ok()
    };
    let range = parse_range(field()?)?;
    let permissions = field()?;
    let file_offset = hex(field()?.as_bytes())?;
    let (major, minor) = field()?.split_once(':')?;
    let [major, minor] = [major, minor].map(|digits| hex(digits.as_bytes())?.try_into().ok());
    let inode = field()?.parse().ok()?;
    let identity = Identity::new(rest)
        .with_inode(major?, minor?, inode, 0)
        .with_mapping(range.clone(), file_offset)
        .with_shared_or_writable(permissions.contains(['s', 'w']));
    Some(MapsEntry {
        range,
        file_offset,
        is_executable: permissions.contains('x'),
        identity,
    })
}

/// `start-end` in hex, as in `maps` and in the names under `map_files`.
pub(crate) fn parse_range(text: &str) -> Option<Range<u64>> {
    let (start, end) = text.split_once('-')?;
    Some(hex(start.as_bytes())?..hex(end.as_bytes())?).filter(|range| !range.is_empty())
}
