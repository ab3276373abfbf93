//! The events of a session, and which one a record belongs to.

use std::sync::Arc;

use foldhash::HashMap;

use crate::error::Cause;
use crate::event_name::{default_name, without_core_pmu};
use crate::wire::attr::{Attr, field, flag};
use crate::wire::switch::Layout;
use crate::wire::{Cursor, Endian, Header, kind};

/// Recording every tracepoint of a kernel takes about 3,000.
pub(crate) const MAX_EVENTS: usize = 16_384;
/// There is one id for each event and CPU, or thread.
pub(crate) const MAX_IDS: usize = 4 << 20;
/// The kernel refuses attributes larger than a page.
pub(crate) const MAX_ATTR_SIZE: usize = 4096;

const SOFTWARE: u32 = 1;
const CPU_CLOCK: u64 = 0;
const TASK_CLOCK: u64 = 1;
const CONTEXT_SWITCHES: u64 = 3;

/// What was counted, such as `cycles`, and what its samples hold.
#[derive(Clone, Debug)]
pub struct Event {
    index: usize,
    name: String,
    common_name: Option<String>,
    /// Whether it is that of `perf record --off-cpu`.
    pub(crate) is_off_cpu: bool,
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

    /// The name under which its samples add up with those of the other kinds of core. On a hybrid
    /// processor perf opens `cycles:P` as `cpu_core/cycles/P` and `cpu_atom/cycles/P`, and both give
    /// `cycles:P` here. Any other event gives its [`name`](Self::name).
    #[inline]
    pub fn common_name(&self) -> &str {
        self.common_name.as_ref().unwrap_or(&self.name)
    }

    /// Whether its periods are nanoseconds: it is a clock, or the time asleep of `perf record --off-cpu`.
    pub fn counts_time(&self) -> bool {
        let is_clock =
            self.attr.kind == SOFTWARE && matches!(self.attr.config, CPU_CLOCK | TASK_CLOCK);
        is_clock || self.is_off_cpu
    }

    pub(crate) fn is_sched_switch(&self) -> bool {
        self.is_tracepoint() && self.name.starts_with("sched:sched_switch")
    }

    /// Whether a thread is sampled as it leaves the processor.
    pub(crate) fn samples_switches(&self) -> bool {
        self.is_sched_switch() || (self.attr.kind, self.attr.config) == (SOFTWARE, CONTEXT_SWITCHES)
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
        self.attr.has(field::CALLCHAIN | field::STACK_USER) || self.is_off_cpu
    }

    /// Whether each sample has a period of its own, and not the one that the event was given.
    #[inline]
    pub fn has_period(&self) -> bool {
        self.attr.has(field::PERIOD | field::READ) || self.is_off_cpu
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
    /// By their names without the kind of core, the first events to have them.
    first_of_name: HashMap<String, usize>,
    /// Whether any is that of `perf record --off-cpu`.
    pub has_off_cpu: bool,
    pub sched_switch: Option<Layout>,
}

impl Events {
    pub fn new() -> Self {
        Self {
            endian: Endian::HOST,
            list: Arc::default(),
            by_id: HashMap::default(),
            id_count: 0,
            first_of_name: HashMap::default(),
            has_off_cpu: false,
            sched_switch: None,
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
            common_name: None,
            is_off_cpu: false,
            attr,
            attr_bytes: bytes[..attr.size].into(),
            ids,
        });
        Ok(index)
    }

    #[cfg_attr(not(feature = "file"), allow(dead_code))]
    pub fn rename(&mut self, index: usize, name: String) {
        const BPF_OUTPUT: u64 = 10;
        let list = Arc::make_mut(&mut self.list);
        let Some(event) = list.get_mut(index).filter(|event| event.name != name) else {
            return;
        };
        if let Some(old) = without_core_pmu(&event.name) {
            self.first_of_name.remove(&old);
        }
        // As perf's `evsel__is_offcpu_event`.
        event.is_off_cpu =
            name == "offcpu-time" && (event.attr.kind, event.attr.config) == (SOFTWARE, BPF_OUTPUT);
        self.has_off_cpu |= event.is_off_cpu;
        (event.name, event.common_name) = (name, None);
        if let Some(common) = without_core_pmu(&event.name) {
            let first = *self.first_of_name.entry(common.clone()).or_insert(index);
            if list[first].name != list[index].name {
                list[first].common_name = Some(common.clone());
                list[index].common_name = Some(common);
            }
        }
    }

    /// The one event that tells of sleeps, so that a recording with several counts each once.
    pub fn of_sleeps(&self) -> Option<usize> {
        let first = |test: fn(&Event) -> bool| self.list.iter().position(test);
        first(|event| event.is_off_cpu)
            .or_else(|| first(|event| event.samples_switches() && event.has_callchain()))
            .or_else(|| first(Event::samples_switches))
    }

    /// The event that tells of sleeps and their ends, if another was asked for first.
    pub fn beside_profile(&self) -> Option<&Event> {
        let event = &self.list[self.of_sleeps().filter(|&index| index != 0)?];
        let has_ends = |event: &Event| event.attr.flag(flag::CONTEXT_SWITCH);
        (event.is_off_cpu || self.list.iter().any(has_ends)).then_some(event)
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

    /// The thread in the trailer of a record other than a sample.
    pub fn tid_of(&self, record: Cursor<'_>, header: Header) -> Option<i32> {
        let trailer = self
            .of_record(record, header)?
            .attr
            .trailer_position(header)?;
        record.at(trailer + 4).i32()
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
