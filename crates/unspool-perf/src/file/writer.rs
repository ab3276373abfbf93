//! Writing the two forms of a recording whose snapshots have become callchains.

use std::collections::BTreeMap;
use std::io::{self, Seek, SeekFrom, Write};

use unspool::Bytes;

use super::header::{FEATURE_BITS, FILE_HEADER_SIZE, MAGIC, PIPE_HEADER_SIZE, SECTION_SIZE};
use super::metadata::{self, BUILD_ID, DIR_FORMAT, EVENT_DESC, TRACING_DATA};
use crate::Event;
use crate::wire::attr::{Attr, field, offset};
use crate::wire::{Cursor, Endian, Header, kept, kind};

const BRANCH_STACK: u32 = 15;
const AUXTRACE: u32 = 18;
const STAT: u32 = 19;
const COMPRESSED: u32 = 27;
/// The features that describe the input's container, and not the copy's.
const DROPPED: [u32; 3] = [AUXTRACE, DIR_FORMAT, COMPRESSED];
const EXCLUDE_CALLCHAIN_USER: u32 = 22;
const MAX_BODY: usize = u16::MAX as usize - Header::SIZE - 7;

/// The events and features are all those known so far. A pipe can add to them at any time.
pub trait Form {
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

pub fn words(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_ne_bytes).collect()
}

pub fn padded(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    bytes
}

/// Makes an event that took snapshots into one that took whole callchains, with their labels.
fn rewrite_attr(bytes: &mut [u8]) {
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

fn attr_with_chains(event: &Event) -> Vec<u8> {
    let mut bytes = event.attr().to_vec();
    rewrite_attr(&mut bytes);
    bytes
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

/// The header, the events, the records and the features. More records may follow a `finish`.
#[derive(Debug)]
pub struct FileWriter<W> {
    pub output: W,
    pub data_size: u64,
    data_start: u64,
    /// How many events there are in front of the records, and their table.
    front: (usize, EventTable),
    /// Whether the output stands at the end of the records.
    is_appending: bool,
}

/// The size of an entry, and the table's offset and size.
type EventTable = [u64; 3];

/// The ids of the events and then their table, to be written at `offset`.
fn event_table(events: &[Event], offset: u64) -> (Vec<u8>, EventTable) {
    let attr_size = events.iter().map(|it| it.attr().len()).max().unwrap_or(0);
    let (mut ids, mut table) = (Vec::new(), Vec::new());
    for event in events {
        let mut attr = attr_with_chains(event);
        attr.resize(attr_size, 0);
        attr[offset::SIZE..][..4].copy_from_slice(&(attr_size as u32).to_ne_bytes());
        table.extend(attr);
        table.extend(words([
            offset + ids.len() as u64,
            size_of_val(event.ids()) as u64,
        ]));
        ids.extend(words(event.ids().iter().copied()));
    }
    let place = [
        (attr_size + SECTION_SIZE) as u64,
        offset + ids.len() as u64,
        table.len() as u64,
    ];
    ([ids, table].concat(), place)
}

impl<W: Write + Seek> FileWriter<W> {
    pub fn new(output: W) -> Self {
        Self {
            output,
            data_size: 0,
            data_start: 0,
            front: Default::default(),
            is_appending: false,
        }
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.output.seek(SeekFrom::Start(offset))?;
        self.output.write_all(bytes)
    }

    fn write_header(&mut self, events: EventTable, features: [u64; 4]) -> io::Result<()> {
        let start = [u64::from_le_bytes(*MAGIC), FILE_HEADER_SIZE as u64];
        let data = [self.data_start, self.data_size, 0, 0];
        self.write_at(0, &words([&start[..], &events, &data, &features].concat()))
    }
}

impl<W: Write + Seek> Form for FileWriter<W> {
    fn write(&mut self, records: &[u8], events: &[Event], _: &[(u32, Bytes)]) -> io::Result<()> {
        if self.data_start == 0 {
            let (bytes, table) = event_table(events, FILE_HEADER_SIZE as u64);
            self.write_at(FILE_HEADER_SIZE as u64, &bytes)?;
            self.front = (events.len(), table);
            self.data_start = (FILE_HEADER_SIZE + bytes.len()) as u64;
        }
        if !std::mem::take(&mut self.is_appending) {
            // The features lie where the records will, so for now the file has none.
            self.write_header(self.front.1, [0; 4])?;
            self.write_at(self.data_start + self.data_size, &[])?;
        }
        self.output.write_all(records)?;
        (self.data_size, self.is_appending) = (self.data_size + records.len() as u64, true);
        Ok(())
    }

    fn finish(&mut self, events: &[Event], features: &[(u32, Bytes)]) -> io::Result<()> {
        self.is_appending = false;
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
        let end = self.data_start + self.data_size;
        let (mut tail, mut bits) = (Vec::new(), [0; 4]);
        let mut position = end + (sections.len() * SECTION_SIZE) as u64;
        for (&id, contents) in &sections {
            tail.extend(words([position, contents.len() as u64]));
            position += contents.len() as u64;
            bits[id as usize / 64] |= 1 << (id % 64);
        }
        sections.values().for_each(|it| tail.extend_from_slice(it));
        let kept = features.iter().find(|(id, _)| *id == kept::FEATURE);
        tail.extend_from_slice(kept.map_or(&[], |(_, contents)| contents));
        // A pipe may have given more events after its first records.
        let (late, table) = match events.len() == self.front.0 {
            true => (Vec::new(), self.front.1),
            false => event_table(events, end + tail.len() as u64),
        };
        tail.extend(late);
        self.write_at(end, &tail)?;
        self.write_header(table, bits)?;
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
        let body = [attr_with_chains(event), words(event.ids().iter().copied())].concat();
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
            kept::FEATURE => kept::split_for_pipe(contents)
                .try_for_each(|body| self.record(kind::FINISHED_ROUND, 0, &padded(body))),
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

impl<W: Write> Form for PipeWriter<W> {
    fn write(
        &mut self,
        records: &[u8],
        events: &[Event],
        features: &[(u32, Bytes)],
    ) -> io::Result<()> {
        if self.events_written == 0 {
            let header = [u64::from_le_bytes(*MAGIC), PIPE_HEADER_SIZE as u64];
            self.output.write_all(&words(header))?;
        }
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
