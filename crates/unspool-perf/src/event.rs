//! The events of a session, and which one a record belongs to.

use std::sync::Arc;

use foldhash::HashMap;

use crate::error::Cause;
use crate::event_name::default_name;
use crate::wire::attr::{Attr, field, flag};
use crate::wire::{Cursor, Endian, Header, kind};

/// Recording every tracepoint of a kernel takes about 3,000.
pub(crate) const MAX_EVENTS: usize = 16_384;
/// There is one id for each event and CPU, or thread.
pub(crate) const MAX_IDS: usize = 4 << 20;
/// The kernel refuses attributes larger than a page.
pub(crate) const MAX_ATTR_SIZE: usize = 4096;

/// What was counted, such as `cycles`, and what its samples hold.
#[derive(Clone, Debug)]
pub struct Event {
    index: usize,
    name: String,
    pub(crate) attr: Attr,
    attr_bytes: Box<[u8]>,
    ids: Box<[u64]>,
}

impl Event {
    /// Its place in [`Session::events`](crate::Session::events).
    #[inline]
    pub fn index(&self) -> usize {
        self.index
    }

    /// The name in the recording, or else one made from its attributes, as perf would.
    #[inline]
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its `perf_event_attr`, in the byte order of the recorded machine.
    pub fn attr(&self) -> &[u8] {
        &self.attr_bytes
    }

    /// The ids that its records carry.
    pub fn ids(&self) -> &[u64] {
        &self.ids
    }

    /// Whether its samples hold a chain or a stack. If not, each has only its sampled frame.
    #[inline]
    pub fn has_callchain(&self) -> bool {
        self.attr.has(field::CALLCHAIN | field::STACK_USER)
    }

    /// Whether each sample has a period of its own, and not the one that the event was given.
    #[inline]
    pub fn has_period(&self) -> bool {
        self.attr.has(field::PERIOD | field::READ)
    }

    /// Whether it is a tracepoint.
    #[inline]
    pub fn is_tracepoint(&self) -> bool {
        self.attr.kind == 2
    }

    /// The bytes of stack that it asks for with each sample. A snapshot may be shorter.
    #[inline]
    pub fn snapshot_size(&self) -> Option<u32> {
        self.attr
            .has(field::STACK_USER)
            .then_some(self.attr.stack_size)
    }
}

#[derive(Debug)]
pub(crate) struct Events {
    pub endian: Endian,
    /// Shared with the samples that were detached.
    pub list: Arc<Vec<Event>>,
    by_id: HashMap<u64, usize>,
    id_count: usize,
}

impl Events {
    pub fn new() -> Self {
        Self {
            endian: Endian::HOST,
            list: Arc::default(),
            by_id: HashMap::default(),
            id_count: 0,
        }
    }

    pub fn add(&mut self, bytes: &[u8], ids: impl Iterator<Item = u64>) -> Result<usize, Cause> {
        let attr = Attr::parse(bytes, self.endian)?;
        let ids: Box<[u64]> = ids.take(MAX_IDS + 1).collect();
        let index = self.list.len();
        for (count, limit, what) in [
            (index + 1, MAX_EVENTS, "events"),
            (self.id_count + ids.len(), MAX_IDS, "event ids"),
            (attr.size, MAX_ATTR_SIZE, "bytes in an event's attributes"),
        ] {
            if count > limit {
                return Err(Cause::Limit(limit, what));
            }
        }
        self.id_count += ids.len();
        self.by_id.extend(ids.iter().map(|&id| (id, index)));
        Arc::make_mut(&mut self.list).push(Event {
            index,
            name: default_name(&attr),
            attr,
            attr_bytes: bytes[..attr.size].into(),
            ids,
        });
        Ok(index)
    }

    #[cfg(feature = "file")]
    pub fn rename(&mut self, index: usize, name: String) {
        if let Some(event) = Arc::make_mut(&mut self.list).get_mut(index) {
            event.name = name;
        }
    }

    #[inline]
    pub fn index_of(&self, id: u64) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    /// All events hold their id at one place, or no reader could find it (`evlist__event2evsel`).
    #[inline]
    pub fn of_record(&self, record: Cursor<'_>, header: Header) -> Option<&Event> {
        let first = self.list.first()?;
        let Some(position) = first
            .attr
            .id_position(header)
            .filter(|_| self.list.len() > 1)
        else {
            return Some(first);
        };
        let id = record.at(position).u64()?;
        match self.index_of(id) {
            Some(index) => self.list.get(index),
            // perf lays out the records that it makes up as for the first event.
            None => (id == 0 || header.kind != kind::SAMPLE).then_some(first),
        }
    }

    /// `None` for a record that takes effect at once.
    #[inline]
    pub fn time_of(&self, record: &[u8], header: Header) -> Option<u64> {
        if header.kind >= kind::FIRST_OF_TOOL {
            return None;
        }
        let record = Cursor::new(record, self.endian);
        // Samples cannot be moved past mappings that have no time.
        let attr = Some(&self.of_record(record, header)?.attr)
            .filter(|attr| attr.flag(flag::SAMPLE_ID_ALL))?;
        record
            .at(attr.time_position(header)?)
            .u64()
            .filter(|&time| time != 0 && time != u64::MAX)
    }
}
