//! The section in which `unspool record` keeps what a recording's names need. `docs/file-format.md`
//! describes it. It is little-endian, as a jitdump file is.

use std::collections::BTreeMap;

use unspool::{Bytes, GeneratedCode};
use unspool_elf::{BuildId, Identity};

use super::{Cursor, Endian};

/// It travels among the features under this id, which no bit of the header stands for: `perf inject` crashes
/// on a bit that it does not know. In a file it lies after the last feature.
pub const FEATURE: u32 = u32::MAX;
const MAGIC: &[u8; 4] = b"USPL";
const VERSION: u32 = 1;
/// Those two, and the size of the entries.
const HEADER: usize = 16;

/// The most of the section that one record of a pipe carries.
const MAX_PART: usize = 32 << 10;

/// Lines of a process's perf map.
pub const PERF_MAP: u32 = 1;
/// Records of a process's jitdump file, named by its path. One without a name is the recorder's own.
pub const JITDUMP: u32 = 2;
/// The id under which the build-id cache has a binary, named by [`copy_name`].
pub const COPY: u32 = 3;
/// The time up to which the recording lasted, which may be long after its last record.
pub const END: u32 = 4;
/// What the addresses of interpreted frames stand for, named by the source file.
pub const INTERPRETED: u32 = 5;

/// The kind of an entry, its process or 0, and its name.
pub type Key = (u32, u32, Vec<u8>);

/// The entries of a recording.
#[derive(Debug, Default)]
pub struct Kept(BTreeMap<Key, Bytes>);

/// The path of a mapped file, a zero, and what else its mappings say of it.
pub fn copy_name(identity: &Identity) -> Vec<u8> {
    let (major, minor, inode, generation) = identity.inode().unwrap_or_default();
    let numbers = [major.into(), minor.into(), inode, generation].map(u64::to_le_bytes);
    let id = identity
        .build_id()
        .map_or(numbers.as_flattened(), BuildId::as_bytes);
    [identity.path(), &[0], id].concat()
}

/// The entry that a piece of interpreted code belongs in, and its part of the contents.
pub fn interpreted(code: &GeneratedCode) -> (Key, Vec<u8>) {
    let (address, name) = (code.range().start, code.name().unwrap_or_default());
    let (file, line) = code.line(address).unwrap_or_default();
    let numbers = [line, name.len() as u32].map(u32::to_le_bytes);
    let part = [&address.to_le_bytes(), numbers.as_flattened(), name].concat();
    ((INTERPRETED, 0, file.to_vec()), part)
}

/// The section as bodies of `FINISHED_ROUND` records, for a pipe. perf rejects an unknown feature or record type
/// there, but ignores the body of that record. Each body has the magic, the size of its part, and the part.
pub fn split_for_pipe(section: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let parts = section.chunks(MAX_PART);
    parts.map(|part| [&MAGIC[..], &(part.len() as u32).to_le_bytes(), part].concat())
}

/// The part of the section in such a body, if it has one.
pub fn part_in_pipe(body: &[u8]) -> Option<&[u8]> {
    let (size, rest) = body.strip_prefix(MAGIC)?.split_first_chunk()?;
    rest.get(..u32::from_le_bytes(*size) as usize)
}

/// The size that the section claims in these first bytes of it.
pub fn size(start: &[u8]) -> Option<u64> {
    let entries = Cursor::new(start, Endian::Little).at(HEADER - 8).u64()?;
    entries.checked_add(HEADER as u64)
}

impl Kept {
    /// The section at the start of these bytes, if there is one of our version. It may be cut short.
    pub fn find(bytes: &Bytes) -> Option<Option<Bytes>> {
        let mut cursor = Cursor::new(bytes, Endian::Little);
        if cursor.take(4)? != MAGIC || cursor.u32()? != VERSION {
            return None;
        }
        let size = cursor.u64().and_then(|size| cursor.skip(size, 1));
        Some(size.and_then(|entries| bytes.slice(0..entries.end)))
    }

    /// `None` if it is damaged.
    pub fn parse(contents: &Bytes) -> Option<Self> {
        let (mut cursor, mut entries) = (
            Cursor::new(contents, Endian::Little).at(HEADER),
            BTreeMap::new(),
        );
        while !cursor.rest().is_empty() {
            let [kind, pid, name, size] =
                [cursor.u32()?, cursor.u32()?, cursor.u32()?, cursor.u32()?];
            let key = (kind, pid, cursor.take(name.into())?.to_vec());
            entries.insert(key, contents.slice(cursor.skip(size.into(), 1)?)?);
        }
        Some(Self(entries))
    }

    pub fn write(entries: &BTreeMap<Key, Vec<u8>>) -> Vec<u8> {
        let mut out = [*MAGIC, VERSION.to_le_bytes(), [0; 4], [0; 4]].concat();
        for ((kind, pid, name), contents) in entries {
            let numbers = [*kind, *pid, name.len() as u32, contents.len() as u32];
            out.extend(numbers.into_iter().flat_map(u32::to_le_bytes));
            out.extend_from_slice(name);
            out.extend_from_slice(contents);
        }
        let size = (out.len() - HEADER) as u64;
        out[HEADER - 8..HEADER].copy_from_slice(&size.to_le_bytes());
        out
    }

    #[inline]
    pub fn perf_map(&self, pid: u32) -> Option<&Bytes> {
        self.0.get(&(PERF_MAP, pid, Vec::new()))
    }

    /// Each with its name.
    pub fn jitdumps(&self, pid: u32) -> impl Iterator<Item = (&[u8], &Bytes)> {
        let from = self.0.range((JITDUMP, pid, Vec::new())..);
        let ours = from.take_while(move |((kind, of, _), _)| (*kind, *of) == (JITDUMP, pid));
        ours.map(|((_, _, name), contents)| (&name[..], contents))
    }

    /// `None` if an entry is damaged. The pieces before that have been given.
    pub fn each_interpreted(&self, mut each: impl FnMut(GeneratedCode)) -> Option<()> {
        for ((_, _, file), contents) in self.0.iter().filter(|(key, _)| key.0 == INTERPRETED) {
            let (file, mut cursor) = (
                Bytes::from(file.clone()),
                Cursor::new(contents, Endian::Little),
            );
            while !cursor.rest().is_empty() {
                let (address, line, size) = (cursor.u64()?, cursor.u32()?, cursor.u32()?);
                let name = contents.slice(cursor.skip(size.into(), 1)?)?;
                let line = (!file.is_empty()).then(|| (0, file.clone(), line));
                each(
                    GeneratedCode::new(address..address.checked_add(1)?)
                        .with_name(name)
                        .with_lines(line),
                );
            }
        }
        Some(())
    }

    pub fn end_time(&self) -> Option<u64> {
        Cursor::new(self.0.get(&(END, 0, Vec::new()))?, Endian::Little).u64()
    }

    pub fn copy_of(&self, identity: &Identity) -> Option<BuildId> {
        Some(BuildId::new(self.0.get(&(COPY, 0, copy_name(identity)))?))
    }
}
