//! The header of a recording, and the tables that it points to.

use std::ops::Range;

use crate::error::Cause;
use crate::event::Events;
use crate::wire::attr::FIRST_SIZE;
use crate::wire::{Cursor, Endian};

pub const MAGIC: &[u8; 8] = b"PERFILE2";
pub const PIPE_HEADER_SIZE: usize = 16;
pub const FILE_HEADER_SIZE: usize = 104;
/// The header as it was before it had feature bits.
const OLD_HEADER_SIZE: usize = 72;
pub const SECTION_SIZE: usize = 16;
pub const FEATURE_BITS: u32 = 256;

const FOREIGN: [(&[u8], &str); 8] = [
    (
        b"PERFFILE",
        "it is in the first format of perf, which is obsolete",
    ),
    (
        b"\x1f\x8b",
        "it is compressed with gzip; decompress it first",
    ),
    (
        b"\x28\xb5\x2f\xfd",
        "it is compressed with zstd; decompress it first",
    ),
    (b"\xfd7zXZ", "it is compressed with xz; decompress it first"),
    (b"BZh", "it is compressed with bzip2; decompress it first"),
    (
        b"\x04\x22\x4d\x18",
        "it is compressed with lz4; decompress it first",
    ),
    (b"PK\x03\x04", "it is a zip archive; unpack it first"),
    (b"\x7fELF", "it is an ELF file"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Seekable, with tables before and after the records.
    File,
    /// Nothing but records. It is often saved to a file.
    Pipe,
}

impl Form {
    pub fn of(start: &[u8]) -> Result<(Self, Endian), Cause> {
        let endian = match start.first_chunk() {
            Some(MAGIC) => Endian::Little,
            Some(b"2ELIFREP") => Endian::Big,
            _ if start.is_empty() => return Err(Cause::Foreign("it is empty")),
            _ => {
                let known = FOREIGN.iter().find(|(magic, _)| start.starts_with(magic));
                return Err(Cause::Foreign(
                    known.map_or("it does not start with PERFILE2", |(_, what)| what),
                ));
            }
        };
        match Cursor::new(start, endian).at(MAGIC.len()).u64() {
            None => Err(Cause::Damaged("it is cut short in its header")),
            Some(size) if size == PIPE_HEADER_SIZE as u64 => Ok((Self::Pipe, endian)),
            Some(size) if size >= OLD_HEADER_SIZE as u64 => Ok((Self::File, endian)),
            Some(_) => Err(Cause::Damaged("its header has an impossible size")),
        }
    }
}

/// `struct perf_file_section`.
#[derive(Clone, Copy, Debug)]
pub struct Section {
    pub offset: u64,
    pub size: u64,
}

impl Section {
    fn parse(cursor: &mut Cursor<'_>) -> Option<Self> {
        Some(Self {
            offset: cursor.u64()?,
            size: cursor.u64()?,
        })
    }

    /// `None` unless all of it is in the file.
    pub fn within(self, file: &[u8]) -> Option<Range<usize>> {
        let end = self
            .offset
            .checked_add(self.size)
            .filter(|&end| end <= file.len() as u64)?;
        Some(self.offset as usize..end as usize)
    }
}

/// `struct perf_file_header`.
#[derive(Debug)]
pub struct FileHeader {
    endian: Endian,
    entry_size: u64,
    attrs: Section,
    pub data: Section,
    features: [u64; 4],
}

impl FileHeader {
    pub fn parse(file: &[u8], endian: Endian) -> Result<Self, Cause> {
        let parse = |mut cursor: Cursor<'_>| {
            let (size, entry_size) = (cursor.u64()?, cursor.u64()?);
            let (attrs, data, _event_types) = (
                Section::parse(&mut cursor)?,
                Section::parse(&mut cursor)?,
                Section::parse(&mut cursor)?,
            );
            let mut features = [0; 4];
            for word in &mut features {
                *word = cursor.u64_if(size >= FILE_HEADER_SIZE as u64)?.unwrap_or(0);
            }
            // A 32-bit machine wrote the bits in words of that size. The lowest always has some.
            if endian == Endian::Big && features[0] as u32 == 0 {
                features = features.map(|word| word.rotate_left(32));
            }
            Some(Self {
                endian,
                entry_size,
                attrs,
                data,
                features,
            })
        };
        parse(Cursor::new(file, endian).at(MAGIC.len()))
            .ok_or(Cause::Damaged("it is cut short in its header"))
    }

    pub fn has_feature(&self, id: u32) -> bool {
        self.features[id as usize / 64] >> (id % 64) & 1 != 0
    }

    /// Each entry of the table is an event's attributes, then the section of its ids.
    pub fn read_events(&self, file: &[u8], events: &mut Events) -> Result<(), Cause> {
        let outside = || Cause::Damaged("its table of events is cut short or lies outside it");
        let table = &file[self.attrs.within(file).ok_or_else(outside)?];
        let entry_size = usize::try_from(self.entry_size)
            .ok()
            .filter(|&size| size >= FIRST_SIZE + SECTION_SIZE);
        let entry_size = entry_size.ok_or(Cause::Damaged(
            "the entries in its table of events have an impossible size",
        ))?;
        for entry in table.chunks_exact(entry_size) {
            let (attr, ids) = entry.split_at(entry_size - SECTION_SIZE);
            let ids =
                Section::parse(&mut Cursor::new(ids, self.endian)).and_then(|ids| ids.within(file));
            events.add(
                attr,
                Cursor::new(file, self.endian).words(ids.ok_or_else(outside)?),
            )?;
        }
        Ok(())
    }

    /// Each feature that the header announces, and where it is if the file has it.
    pub fn features(&self, file: &[u8], table: usize) -> Vec<(u32, Option<Range<usize>>)> {
        let mut cursor = Cursor::new(file, self.endian).at(table);
        let ids = (0..FEATURE_BITS).filter(|&id| self.has_feature(id));
        ids.map(|id| {
            (
                id,
                Section::parse(&mut cursor).and_then(|section| section.within(file)),
            )
        })
        .collect()
    }
}
