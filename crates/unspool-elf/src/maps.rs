//! The text of `/proc/PID/maps`.

use std::ops::Range;

use unspool::AddressSpace;

use crate::{Binaries, Identity, ImageHeaders};

/// One line of `/proc/PID/maps`.
#[derive(Clone, Debug)]
pub struct MapsEntry {
    range: Range<u64>,
    file_offset: u64,
    is_executable: bool,
    is_shared_or_writable: bool,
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

    /// Whether code there is generated: it is anonymous memory, or a memfd, shared memory or a deleted
    /// file that is mapped shared or writable, as no loader maps a binary.
    pub fn is_generated(&self) -> bool {
        !self.identity.is_file() || self.is_shared_or_writable && self.identity.is_nameless()
    }

    /// The path, the inode and the mapping. See [`Identity::is_file`].
    pub fn identity(&self) -> &Identity {
        &self.identity
    }
}

impl Binaries {
    /// Puts any executable mapping in an address space: a file or the vdso as its binary, and
    /// anonymous memory as generated code. Give it every one that the kernel reports, as a walk
    /// does not enter memory that it has not been told of.
    pub fn map(
        &self,
        space: &mut AddressSpace,
        range: Range<u64>,
        file_offset: u64,
        identity: Identity,
    ) {
        if identity.is_file() {
            let binary = self.get(identity.with_mapping(range.clone(), file_offset));
            space.map(range, file_offset, binary.handle().clone());
        } else {
            space.map_generated(range);
        }
    }

    /// The executable memory that a saved copy of `/proc/PID/maps` describes.
    pub fn address_space_from_maps(&self, text: &[u8]) -> AddressSpace {
        self.map_entries(parse_maps(text), |identity, _| identity)
    }

    pub(crate) fn map_entries(
        &self,
        entries: impl Iterator<Item = MapsEntry>,
        complete: impl Fn(Identity, Range<u64>) -> Identity,
    ) -> AddressSpace {
        let mut space = AddressSpace::new();
        let mut headers = ImageHeaders::default();
        for entry in entries {
            let stored =
                match entry.identity.is_file() && entry.is_executable && entry.is_generated() {
                    true => Identity::new("//anon"),
                    false => entry.identity,
                };
            let identity = complete(stored, entry.range.clone());
            headers.note(entry.range.clone(), entry.file_offset, &identity);
            if entry.is_executable {
                let code = headers.code_in(&entry.range, &identity, |header| self.get(header));
                let own = (entry.range, entry.file_offset, identity);
                for (range, file_offset, identity) in [own].into_iter().chain(code) {
                    self.map(&mut space, range, file_offset, identity);
                }
            }
        }
        space
    }
}

/// Reads the text of `/proc/PID/maps`, and skips the lines that describe no mapping.
pub fn parse_maps(text: &[u8]) -> impl Iterator<Item = MapsEntry> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let end = line_end(text);
    text.split(move |&byte| byte == end).filter_map(parse_line)
}

/// The byte that ends the lines of a text: CR if there is no LF, or only one at the very end.
/// Otherwise a CR can be part of a name.
pub fn line_end(text: &[u8]) -> u8 {
    match memchr::memchr(b'\n', text.trim_ascii()) {
        None if text.trim_ascii().contains(&b'\r') => b'\r',
        _ => b'\n',
    }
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
    let file_offset = hex(field()?)?;
    let (major, minor) = field()?.split_once(':')?;
    let (major, minor) = (hex(major)?.try_into().ok()?, hex(minor)?.try_into().ok()?);
    let inode = field()?.parse().ok()?;
    let identity = Identity::new(rest)
        .with_inode(major, minor, inode, 0)
        .with_mapping(range.clone(), file_offset);
    Some(MapsEntry {
        range,
        file_offset,
        is_executable: permissions.contains('x'),
        is_shared_or_writable: permissions.contains(['s', 'w']),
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
