//! `perf record --tail-synthesize`, which `--overwrite` implies.
//!
//! perf describes the kernel, and the processes that were already running, in records that it makes
//! up and that have no time. They normally open the file. With this option they close it, and read
//! in that order, every sample would lack its mappings. So they are looked for and queued first.
//!
//! They show the machine as it was at the end. What the recording saw arrive is left out, so that
//! an early sample is not unwound with a later program.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::HashSet;
use foldhash::fast::FixedState;

use super::Recording;
use super::source::Source;
use super::store::Place;
use crate::wire::sideband::{Mmap, Sideband};
use crate::wire::{Cursor, Header, Mode, kind};

/// As many as the mappings that a session keeps.
const MAX_RECORDS: usize = 1 << 20;

/// Whether a record without a time is one of those that describe the machine.
pub fn is_description(header: Header) -> bool {
    use kind::*;
    matches!(header.kind, MMAP | MMAP2 | COMM | FORK | KSYMBOL)
}

impl Recording {
    /// Queues the description at the end of a mapped file, if that is where it is.
    pub(super) fn queue_tail(&mut self, file: u32, records: Range<usize>) {
        let mut tail: Vec<(Place, Option<i32>)> = Vec::new();
        // By process, path and start, the end of each mapping and its index in `tail`.
        let owner = |mmap: &Mmap<'_>| FixedState::default().hash_one((mmap.task.pid, mmap.path));
        let mut mappings = BTreeMap::new();
        let mut has_begun = false;
        self.scan(file, records.clone(), |place, header, record, is_timed| {
            has_begun |= is_timed;
            if is_timed || place.is_pooled || !is_description(header) {
                // perf lists its threads in every description, even one with nothing else.
                return has_begun || header.kind != kind::THREAD_MAP;
            }
            let pid = match Sideband::parse(record, header) {
                Some(Sideband::Mmap(mmap)) if mmap.mode == Mode::User => {
                    mappings.insert(
                        (owner(&mmap), mmap.range.start),
                        (mmap.range.end, tail.len()),
                    );
                    Some(mmap.task.pid)
                }
                Some(Sideband::Comm { task, .. } | Sideband::Fork { task, .. }) => Some(task.pid),
                _ => None,
            };
            tail.extend(has_begun.then_some((place, pid)));
            // Only the name of the command that perf starts comes first even then.
            (has_begun || header.kind == kind::COMM) && tail.len() < MAX_RECORDS
        });
        let Some(((first, _), (last, _))) = tail.first().zip(tail.last()) else {
            return;
        };
        self.tail = first.offset..last.offset + 1;

        let mut unchanged: HashSet<i32> = tail.iter().filter_map(|&(_, pid)| pid).collect();
        let mut remapped = HashSet::default();
        self.scan(file, records, |_, header, record, is_timed| {
            match Sideband::parse(record, header).filter(|_| is_timed) {
                Some(Sideband::Comm { task, is_exec, .. }) if is_exec => {
                    _ = unchanged.remove(&task.pid)
                }
                Some(Sideband::Fork { task, .. }) if task.pid == task.tid => {
                    _ = unchanged.remove(&task.pid)
                }
                Some(Sideband::Mmap(mmap)) => {
                    let (owner, range) = (owner(&mmap), mmap.range);
                    while let Some((&key, &(end, index))) =
                        mappings.range((owner, 0)..(owner, range.end)).next_back()
                        && end > range.start
                    {
                        mappings.remove(&key);
                        remapped.insert(index);
                    }
                }
                _ => {}
            }
            !unchanged.is_empty()
        });
        for (index, (place, pid)) in tail.into_iter().enumerate() {
            if pid.is_none_or(|pid| unchanged.contains(&pid)) && !remapped.contains(&index) {
                self.order.push(place, None);
            }
        }
    }

    /// Shows `each` the records and whether they have a time, until it returns false. Damage ends
    /// the scan quietly, as the reading proper will report it.
    fn scan(
        &mut self,
        file: u32,
        records: Range<usize>,
        mut each: impl FnMut(Place, Header, Cursor<'_>, bool) -> bool,
    ) {
        let events = &self.session.events;
        let mut store = self.store.with_same_files();
        let mut source = Source::mapped(file, records, events.endian);
        while let Ok(Some((place, header))) = source.next(&mut store) {
            let bytes = store.bytes(place);
            let record = Cursor::new(bytes, events.endian);
            if !each(
                place,
                header,
                record,
                events.time_of(bytes, header).is_some(),
            ) {
                return;
            }
            if header.kind == kind::AUXTRACE {
                let length = record.at(Header::SIZE).u64().unwrap_or(0);
                let _ = source.read_payload(&mut store, length, None);
            }
        }
    }
}
