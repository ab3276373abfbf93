//! Cutting one file or pipe into records.

use std::io::{self, Read};
use std::ops::Range;

use super::header::PIPE_HEADER_SIZE;
#[cfg(feature = "zstd")]
use super::inflate::Inflater;
use super::pool::Buffer;
use super::store::{Place, Store};
use crate::error::Cause;
use crate::wire::{Endian, Header, kind};

const RECORDS_AHEAD: usize = 4;

pub struct Source {
    input: Input,
    endian: Endian,
    /// The offset in the file of the first record, and of the next.
    start: u64,
    position: u64,
    is_cut: bool,
    #[cfg(feature = "zstd")]
    inflater: Option<Inflater>,
    /// Of the last record that had one.
    pub time: u64,
}

enum Input {
    Mapped {
        file: u32,
        end: usize,
    },
    Stream {
        reader: Box<dyn Read + Send>,
        buffer: Buffer,
    },
}

/// The header of the record at the start of some bytes, if all of the record is there.
#[inline]
pub fn whole_record(bytes: &[u8], endian: Endian, position: u64) -> Result<Option<Header>, Cause> {
    match Header::parse(bytes, endian) {
        Some(header) if header.size < Header::SIZE => Err(Cause::DamagedAt(
            position,
            "a record has an impossible size, so the rest cannot be read",
        )),
        header => Ok(header.filter(|header| header.size <= bytes.len())),
    }
}

impl Source {
    pub fn mapped(file: u32, records: Range<usize>, endian: Endian) -> Self {
        Self::new(
            Input::Mapped {
                file,
                end: records.end,
            },
            records.start,
            endian,
        )
    }

    /// `reader` is past the header.
    pub fn stream(reader: Box<dyn Read + Send>, store: &mut Store, endian: Endian) -> Self {
        Self::new(
            Input::Stream {
                reader,
                buffer: Buffer::new(&mut store.pool),
            },
            PIPE_HEADER_SIZE,
            endian,
        )
    }

    fn new(input: Input, start: usize, endian: Endian) -> Self {
        Self {
            input,
            endian,
            start: start as u64,
            position: start as u64,
            is_cut: false,
            #[cfg(feature = "zstd")]
            inflater: None,
            time: 0,
        }
    }

    pub fn bytes_read(&self) -> u64 {
        self.position - self.start
    }

    /// Whether it ended in the middle of a record.
    pub fn is_cut(&self) -> bool {
        self.is_cut
    }

    /// The next record, with compressed ones opened. The store has it until the next call.
    #[cfg(feature = "zstd")]
    #[inline]
    pub fn next(&mut self, store: &mut Store) -> Result<Option<(Place, Header)>, Cause> {
        loop {
            if let Some(inflater) = &mut self.inflater
                && let Some(record) = inflater.next(&mut store.pool, self.endian, self.position)?
            {
                return Ok(Some(record));
            }
            let Some((place, header)) = self.next_stored(store)? else {
                self.is_cut |= self.inflater.as_ref().is_some_and(Inflater::is_in_record);
                return Ok(None);
            };
            if !matches!(header.kind, kind::COMPRESSED | kind::COMPRESSED2) {
                return Ok(Some((place, header)));
            }
            let inflater = match &mut self.inflater {
                Some(inflater) => inflater,
                none => none.insert(Inflater::new(&mut store.pool)?),
            };
            store.load(place)?;
            inflater.push(store.bytes(place), header, self.endian, self.position)?;
            if !place.is_pooled && store.mapped.has_changed(Some(place.holder)) {
                return Ok(None);
            }
        }
    }

    #[cfg(not(feature = "zstd"))]
    pub fn next(&mut self, store: &mut Store) -> Result<Option<(Place, Header)>, Cause> {
        match self.next_stored(store)? {
            Some((
                _,
                Header {
                    kind: kind::COMPRESSED | kind::COMPRESSED2,
                    ..
                },
            )) => Err(Cause::Unsupported(
                "it was recorded with -z, and the feature `zstd` is off".to_owned(),
            )),
            record => Ok(record),
        }
    }

    #[inline]
    fn next_stored(&mut self, store: &mut Store) -> Result<Option<(Place, Header)>, Cause> {
        loop {
            let (endian, position) = (self.endian, self.position);
            let pending = self.pending(store);
            let has_part = !pending.is_empty();
            if let Some(header) = whole_record(pending, endian, position)? {
                // Each header tells where the next one is, so they would be fetched one after another. But most
                // samples have one size.
                if let Some(later_header) = pending.get(RECORDS_AHEAD * header.size) {
                    unspool::internal::prefetch::line(later_header);
                }
                self.position += header.size as u64;
                let place = match &mut self.input {
                    Input::Mapped { file, .. } => Place {
                        offset: position as usize,
                        holder: *file,
                        size: header.size as u16,
                        is_pooled: false,
                    },
                    Input::Stream { buffer, .. } => buffer.take(header.size),
                };
                return Ok(Some((place, header)));
            }
            if !self.fill(store)? {
                self.is_cut |= has_part;
                return Ok(None);
            }
        }
    }

    /// Reads the bytes that follow a record without counting in its size.
    pub fn read_payload(
        &mut self,
        store: &mut Store,
        mut length: u64,
        mut keep: Option<&mut Vec<u8>>,
    ) -> Result<(), Cause> {
        loop {
            let pending = self.pending(store);
            let count = length.min(pending.len() as u64) as usize;
            if let Some(keep) = &mut keep {
                keep.extend_from_slice(&pending[..count]);
            }
            if let Input::Stream { buffer, .. } = &mut self.input {
                buffer.skip(count);
            }
            self.position += count as u64;
            length -= count as u64;
            if length == 0 || !self.fill(store)? {
                self.is_cut |= length != 0;
                return Ok(());
            }
        }
    }

    #[inline]
    fn pending<'a>(&self, store: &'a mut Store) -> &'a [u8] {
        match &self.input {
            Input::Mapped { file, end } => {
                store
                    .mapped
                    .touch(*file, self.position as usize, Header::SIZE);
                &store.mapped.bytes(*file)[self.position as usize..*end]
            }
            Input::Stream { buffer, .. } => buffer.pending(&store.pool),
        }
    }

    /// Returns false if no more will come.
    fn fill(&mut self, store: &mut Store) -> Result<bool, Cause> {
        let Input::Stream { reader, buffer } = &mut self.input else {
            return Ok(false);
        };
        let read = |room: &mut [u8]| loop {
            match reader.read(room) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return Ok(result?),
            }
        };
        Ok(buffer.fill(&mut store.pool, read)? != 0)
    }
}
