//! The text of `/proc/PID/maps`.

use std::ops::Range;

use crate::Identity;

/// One line of `/proc/PID/maps`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MapsEntry {
    /// The runtime addresses.
    pub range: Range<u64>,
    /// The offset in the file of the first byte.
    pub offset: u64,
    /// Whether code can run there.
    pub executable: bool,
    /// The path and the inode. See [`Identity::is_file`].
    pub identity: Identity,
}

/// Reads the text of `/proc/PID/maps`, and skips the lines that describe no mapping.
pub fn parse_maps(text: &[u8]) -> impl Iterator<Item = MapsEntry> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    text.split(|&byte| byte == b'\n').filter_map(parse_line)
}

/// `start-end permissions offset major:minor inode path`, as `show_map_vma` writes it.
fn parse_line(line: &[u8]) -> Option<MapsEntry> {
    let mut rest = line.strip_suffix(b"\r").unwrap_or(line).trim_ascii_start();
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
    let executable = field()?.contains('x');
    let offset = hex(field()?)?;
    let (major, minor) = field()?.split_once(':')?;
    let (major, minor) = (hex(major)?.try_into().ok()?, hex(minor)?.try_into().ok()?);
    let inode = field()?.parse().ok()?;
    let identity = Identity::new(rest).with_inode(major, minor, inode, 0);
    Some(MapsEntry {
        range,
        offset,
        executable,
        identity,
    })
}

/// `start-end` in hex, as in `maps` and in the names under `map_files`.
pub(crate) fn parse_range(text: &str) -> Option<Range<u64>> {
    let (start, end) = text.split_once('-')?;
    Some(hex(start)?..hex(end)?).filter(|range| !range.is_empty())
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x").unwrap_or(text), 16).ok()
}
