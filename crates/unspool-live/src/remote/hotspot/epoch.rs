//! Proof that what is read after a sample is what that sample ran.
//!
//! HotSpot frees compiled code and classes, and puts others at their addresses. But it frees nothing that a
//! thread was running until a pass over the stacks, begun or finished since, has found it on none. It
//! counts those passes. So if the count is the same before a sample and after a read, the read is of the
//! sample's code.

use super::structs::{Field, Peer, Structs, until_nul};
use crate::remote::clock;

/// The sweeper's passes until JDK 19, and the collector's marking cycles since. Only libjvm's symbol
/// table says where they are counted.
pub const SYMBOLS: [&str; 2] = [
    "_ZN14NMethodSweeper11_traversalsE",
    "_ZN9CodeCache9_gc_epochE",
];
/// JDK 20 and later start to count marking cycles here (`codeCache.cpp`).
const FIRST_GC_EPOCH: u64 = 2;
/// The default is 32 KiB, and the JVM allows no more than this.
const MAX_COUNTERS_SIZE: u64 = 2 << 20;

/// The time since the last pass that may have freed something.
#[derive(Clone)]
pub struct Epoch {
    /// Each only rises. `None` if this JVM does not show them all.
    counters: Option<Vec<Field>>,
    count: u64,
    /// When the count was first seen at its value. For the value that a JVM starts with, that is 0.
    since: u64,
    /// The count was still the same at this time.
    until: u64,
}

impl Epoch {
    /// Those of compiled code, and of classes.
    pub fn both(peer: Peer, structs: &Structs, symbol: impl Fn(&str) -> Option<u64>) -> [Self; 2] {
        // Any collection may unload classes, but few do.
        let collections = || {
            let heap = peer.pointer(structs.offset("Universe::_collectedHeap")?)?;
            let field = structs.field("CollectedHeap::_total_collections")?;
            let offset = heap.wrapping_add(field.offset);
            Some(Field { offset, ..field })
        };
        let unloaded = unloaded_classes(peer, structs);

        // The first is an `int` in some versions.
        let variable = |name, size| symbol(name).map(|offset| Field { offset, size });
        let sweeps = variable(SYMBOLS[0], 4);
        let markings = variable(SYMBOLS[1], 8);
        let has_sweeper = structs.offset("nmethod::_stack_traversal_mark").is_some();
        let by_collector = match markings {
            Some(markings) if !has_sweeper => Self::new(Some(vec![markings]), FIRST_GC_EPOCH),
            _ => Self::new(collections().map(|it| vec![it]), 0),
        };
        let classes = unloaded.map_or(by_collector.clone(), |it| Self::new(Some(vec![it]), 0));
        // The sweeper frees the code of an unloaded class early.
        let by_sweeper = (classes.counters.as_ref().zip(sweeps))
            .map(|(classes, sweeps)| vec![classes[0], sweeps]);
        match has_sweeper {
            true => [Self::new(by_sweeper, 0), classes],
            false => [by_collector, classes],
        }
    }

    fn new(counters: Option<Vec<Field>>, count: u64) -> Self {
        Self {
            counters,
            count,
            since: 0,
            until: 0,
        }
    }

    /// Reads the count. Whatever has run since the time that it gives has not been freed.
    pub fn read(&mut self, peer: Peer) -> u64 {
        let before = clock::now();
        let count = self.counters.as_ref().and_then(|counters| {
            let add = |sum: u64, &field| Some(sum.wrapping_add(peer.get(0, field)?));
            counters.iter().try_fold(0, add)
        });
        if count != Some(self.count) {
            (self.count, self.since) = (count.unwrap_or(u64::MAX), clock::now());
        }
        self.until = before;
        self.since
    }

    /// The same, but it is not read again if that has been done after `time`.
    pub fn read_after(&mut self, peer: Peer, time: u64) -> u64 {
        match self.until > time {
            true => self.since,
            false => self.read(peer),
        }
    }
}

/// One of the counters that `jstat` shows. They are absent with `-XX:-UsePerfData`.
fn unloaded_classes(peer: Peer, structs: &Structs) -> Option<Field> {
    let start = peer.pointer(structs.offset("PerfMemory::_start")?)?;
    let end = peer.pointer(structs.offset("PerfMemory::_top")?)?;
    let all = peer.bytes(start..end.min(start.checked_add(MAX_COUNTERS_SIZE)?))?;
    let number = |name, copy| Some(structs.field(name)?.of(copy)? as usize);
    let mut offset = number("PerfDataPrologue::entry_offset", &all)?;
    loop {
        let entry = all.get(offset..)?;
        let name = entry.get(number("PerfDataEntry::name_offset", entry)?..)?;
        if until_nul(name)? == b"java.cls.unloadedClasses" {
            let offset = offset.checked_add(number("PerfDataEntry::data_offset", entry)?)?;
            let offset = start.wrapping_add(offset as u64);
            return Some(Field { offset, size: 8 });
        }
        offset = offset.checked_add(number("PerfDataEntry::entry_length", entry)?.max(1))?;
    }
}
