//! Writing the two forms of a recording whose snapshots have become callchains.

use std::collections::BTreeMap;
use std::io::{self, Seek, Write};

use unspool::Bytes;

use super::header::{FEATURE_BITS, FILE_HEADER_SIZE, MAGIC, PIPE_HEADER_SIZE, SECTION_SIZE};
use super::metadata::{self, BUILD_ID, DIR_FORMAT, EVENT_DESC, TRACING_DATA};
use crate::Event;
use crate::wire::attr::{Attr, field, offset};
use crate::wire::{Cursor, Endian, Header, kind};

const BRANCH_STACK: u32 = 15;
const AUXTRACE: u32 = 18;
const STAT: u32 = 19;
const COMPRESSED: u32 = 27;
/// The features that describe the input's container, and not the copy's.
const DROPPED: [u32; 3] = [AUXTRACE, DIR_FORMAT, COMPRESSED];
const EXCLUDE_CALLCHAIN_USER: u32 = 22;
const MAX_BODY: usize = u16::MAX as usize - Header::SIZE - 7;

/// The events and features are all those known so far. A pipe can add to them at any time.
pub trait Writer {
    fn start(&mut self) -> io::Result<()>;
    fn write(
        &mut self,
        records: &[u8],
        events: &[Event],
        features: &[(u32, Bytes)],
    ) -> io::Result<()>;
    fn finish(&mut self, events: &[Event], features: &[(u32, Bytes)]) -> io::Result<()>;
}

pub fn record_header(kind: u32, misc: u16, body_size: usize) -> Vec<u8> {
    [
        &kind.to_ne_bytes()[..],
        &misc.to_ne_bytes(),
        &((Header::SIZE + body_size) as u16).to_ne_bytes(),
    ]
    .concat()
}

fn words(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_ne_bytes).collect()
}

fn padded(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    bytes
}

/// Makes an event that took snapshots into one that took whole callchains, with their labels.
pub fn rewrite_attr(bytes: &mut [u8]) {
    let Some(attr) = Attr::parse(bytes, Endian::HOST)
        .ok()
        .filter(|attr| attr.has(field::STACK_USER))
    else {
        return;
    };
    let sample_type =
        attr.sample_type & !(field::REGS_USER | field::STACK_USER) | field::CALLCHAIN | field::RAW;
    bytes[offset::SAMPLE_TYPE..][..8].copy_from_slice(&sample_type.to_ne_bytes());
    let bit = if Endian::HOST == Endian::Little {
        EXCLUDE_CALLCHAIN_USER % 8
    } else {
        7 - EXCLUDE_CALLCHAIN_USER % 8
    };
    bytes[offset::FLAGS + EXCLUDE_CALLCHAIN_USER as usize / 8] &= !(1 << bit);
    bytes[..attr.size]
        .iter_mut()
        .take(offset::STACK_USER + 4)
        .skip(offset::REGS_USER)
        .for_each(|byte| *byte = 0);
}

/// The contents of a feature in the copy. EVENT_DESC repeats the attributes.
fn feature(id: u32, contents: &[u8]) -> Vec<u8> {
    let mut copy = contents.to_vec();
    let mut rewrite_all = |mut cursor: Cursor<'_>| {
        let (count, attr_size) = (cursor.u32()?, cursor.u32()?);
        (0..count).try_for_each(|_| {
            rewrite_attr(&mut copy[cursor.skip(attr_size.into(), 1)?]);
            let id_count = cursor.u32()?;
            metadata::string(&mut cursor)?;
            cursor.skip(id_count.into(), 8).map(drop)
        })
    };
    if id == EVENT_DESC {
        rewrite_all(Cursor::new(contents, Endian::HOST));
    }
    copy
}

/// The header, the records, the features, and last the events, which a pipe may give late.
pub struct FileWriter<W> {
    output: W,
    data_size: u64,
}

impl<W> FileWriter<W> {
    pub fn new(output: W) -> Self {
        Self {
            output,
            data_size: 0,
        }
    }
}

impl<W: Write + Seek> Writer for FileWriter<W> {
    fn start(&mut self) -> io::Result<()> {
        self.output.write_all(&[0; FILE_HEADER_SIZE])
    }

    fn write(&mut self, records: &[u8], _: &[Event], _: &[(u32, Bytes)]) -> io::Result<()> {
        self.data_size += records.len() as u64;
        self.output.write_all(records)
    }

    fn finish(&mut self, events: &[Event], features: &[(u32, Bytes)]) -> io::Result<()> {
        let mut sections: BTreeMap<u32, Vec<u8>> = BTreeMap::new();
        for (id, contents) in features
            .iter()
            .filter(|(id, _)| *id < FEATURE_BITS && !DROPPED.contains(id))
        {
            match *id {
                BUILD_ID => sections.entry(*id).or_default().extend_from_slice(contents),
                // A pipe ends its features with an empty one, which is no feature.
                _ if contents.is_empty() && ![BRANCH_STACK, STAT].contains(id) => {}
                _ => drop(sections.insert(*id, feature(*id, contents))),
            }
        }
        let base =
            FILE_HEADER_SIZE as u64 + self.data_size + (sections.len() * SECTION_SIZE) as u64;
        let mut tail = Vec::new();
        let mut append = |bytes: &[u8]| {
            tail.extend_from_slice(bytes);
            [base + (tail.len() - bytes.len()) as u64, bytes.len() as u64]
        };
        let feature_table = words(sections.values().flat_map(|contents| append(contents)));

        let attr_size = events
            .iter()
            .map(|event| event.attr().len())
            .max()
            .unwrap_or(0);
        let mut event_table = Vec::new();
        for event in events {
            let mut attr = event.attr_with_chains();
            attr.resize(attr_size, 0);
            attr[offset::SIZE..][..4].copy_from_slice(&(attr_size as u32).to_ne_bytes());
            event_table.extend(attr);
            event_table.extend(words(append(&words(event.ids().iter().copied()))));
        }
        let attrs = append(&event_table);

        let mut bits = [0u64; 4];
        sections
            .keys()
            .for_each(|&id| bits[id as usize / 64] |= 1 << (id % 64));
        let sizes = [
            u64::from_le_bytes(*MAGIC),
            FILE_HEADER_SIZE as u64,
            (attr_size + SECTION_SIZE) as u64,
        ];
        let data = [FILE_HEADER_SIZE as u64, self.data_size];
        self.output.write_all(&feature_table)?;
        self.output.write_all(&tail)?;
        self.output.rewind()?;
        self.output
            .write_all(&words([&sizes[..], &attrs, &data, &[0, 0], &bits].concat()))?;
        self.output.flush()
    }
}

/// A short header, then records, with the metadata as records too.
pub struct PipeWriter<W> {
    output: W,
    events_written: usize,
    features_written: usize,
}

impl<W: Write> PipeWriter<W> {
    pub fn new(output: W) -> Self {
        Self {
            output,
            events_written: 0,
            features_written: 0,
        }
    }

    fn record(&mut self, kind: u32, misc: u16, body: &[u8]) -> io::Result<()> {
        self.output
            .write_all(&[&record_header(kind, misc, body.len()), body].concat())
    }

    fn event(&mut self, event: &Event) -> io::Result<()> {
        let body = [event.attr_with_chains(), words(event.ids().iter().copied())].concat();
        if body.len() > MAX_BODY {
            return Err(io::Error::other(
                "an event has more ids than a pipe can carry; write to a file",
            ));
        }
        self.record(kind::ATTR, 0, &body)
    }

    fn feature(&mut self, id: u32, mut contents: &[u8]) -> io::Result<()> {
        match id {
            TRACING_DATA => {
                let data = padded(contents.to_vec());
                self.record(
                    kind::TRACING_DATA,
                    0,
                    &padded((data.len() as u32).to_ne_bytes().to_vec()),
                )?;
                self.output.write_all(&data)
            }
            BUILD_ID => {
                while let Some(header) = Header::parse(contents, Endian::HOST)
                    && let Some(body) = contents.get(Header::SIZE..header.size)
                {
                    self.record(kind::BUILD_ID, header.misc, body)?;
                    contents = &contents[header.size..];
                }
                Ok(())
            }
            // perf too leaves out of a pipe what does not fit in a record.
            _ if DROPPED.contains(&id) || contents.len() > MAX_BODY - 8 => Ok(()),
            _ => self.record(
                kind::FEATURE,
                0,
                &padded([words([id.into()]), feature(id, contents)].concat()),
            ),
        }
    }
}

impl<W: Write> Writer for PipeWriter<W> {
    fn start(&mut self) -> io::Result<()> {
        self.output.write_all(&words([
            u64::from_le_bytes(*MAGIC),
            PIPE_HEADER_SIZE as u64,
        ]))
    }

    fn write(
        &mut self,
        records: &[u8],
        events: &[Event],
        features: &[(u32, Bytes)],
    ) -> io::Result<()> {
        events[self.events_written..]
            .iter()
            .try_for_each(|event| self.event(event))?;
        features[self.features_written..]
            .iter()
            .try_for_each(|(id, contents)| self.feature(*id, contents))?;
        (self.events_written, self.features_written) = (events.len(), features.len());
        self.output.write_all(records)?;
        self.output.flush()
    }

    fn finish(&mut self, _: &[Event], _: &[(u32, Bytes)]) -> io::Result<()> {
        Ok(())
    }
}
