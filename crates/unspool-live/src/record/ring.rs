//! perf's ring buffers, one for each CPU, and the merging of their records into time order.

use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;
use std::{io, slice};

use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings::perf_event_mmap_page;

use super::attr::{self, Attr, flag, offset};
use super::records::{self, kind, word};
use super::{Error, events, system};

const HEAD: usize = offset_of!(perf_event_mmap_page, data_head);
const TAIL: usize = offset_of!(perf_event_mmap_page, data_tail);

/// The size that is asked for: 128 snapshots, or 8,000 samples that have none.
const WITH_SNAPSHOTS: usize = 8 << 20;
const WITHOUT_SNAPSHOTS: usize = 2 << 20;
/// All rings together, unless that leaves each less than [`USUAL`].
const MAX_TOTAL: usize = 256 << 20;
/// What `perf_event_mlock_kb` gives every user for each CPU.
const USUAL: usize = 512 << 10;
/// Room for one snapshot and its neighbours.
const LEAST: usize = 128 << 10;

pub struct Ring {
    pub cpu: u32,
    /// An event that counts nothing, so that the ring outlives any thread that writes to it.
    owner: OwnedFd,
    memory: MmapRaw,
    page: usize,
}

impl Ring {
    /// Rings as large as this user may lock in memory.
    pub fn open_all(cpus: &[u32], has_snapshots: bool) -> Result<Vec<Self>, Error> {
        let wanted = if has_snapshots {
            WITH_SNAPSHOTS
        } else {
            WITHOUT_SNAPSHOTS
        };
        let mut size = (MAX_TOTAL / cpus.len().next_power_of_two()).clamp(USUAL, wanted);
        loop {
            match cpus.iter().map(|&cpu| Self::open(cpu, size)).collect() {
                Ok(rings) => return Ok(rings),
                Err(_) if size > LEAST => size /= 2,
                Err(error) => {
                    return Err(Error::new(format_args!(
                        "cannot map perf's buffers: {error}. Raise `ulimit -l` or \
                         kernel.perf_event_mlock_kb, or end another recording"
                    )));
                }
            }
        }
    }

    fn open(cpu: u32, size: usize) -> io::Result<Self> {
        let mut attr = Attr::new(attr::DUMMY);
        attr.exclude(flag::EXCLUDE_KERNEL);
        let owner = events::open(&attr, events::THIS_THREAD, cpu)?;
        let page = system::page_size();
        let memory = MmapOptions::new().len(page + size).map_raw(&owner)?;
        Ok(Self {
            cpu,
            owner,
            memory,
            page,
        })
    }

    fn position(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the first page holds the two positions, which both sides use atomically.
        unsafe { &*self.memory.as_ptr().add(offset).cast() }
    }

    /// Appends bytes that lie between the tail and the head.
    fn copy(&self, position: u64, length: usize, out: &mut Vec<u8>) {
        let size = self.memory.len() - self.page;
        let start = position as usize & (size - 1);
        let first = length.min(size - start);
        for (offset, length) in [(start, first), (0, (length - first).min(size))] {
            // SAFETY: the bytes are in the mapping, and the kernel leaves them alone until the tail moves.
            let bytes = unsafe {
                slice::from_raw_parts(self.memory.as_ptr().add(self.page + offset), length)
            };
            out.extend_from_slice(bytes);
        }
    }

    fn drain(&self, batch: &mut Batch) {
        let head = self.position(HEAD).load(Acquire);
        let mut position = self.position(TAIL).load(Relaxed);
        while position < head {
            let start = batch.bytes.len();
            self.copy(position, records::HEADER, &mut batch.bytes);
            let (kind, size) = records::kind_and_size(&batch.bytes[start..]);
            // The kernel makes room for a whole snapshot, however little of the stack it can copy.
            let unused = match kind {
                kind::SAMPLE => self.unused_room(position, size, &mut batch.bytes),
                _ => None,
            };
            batch.bytes.truncate(start);
            self.copy(
                position,
                size - unused.map_or(0, |(_, bytes)| bytes + 8),
                &mut batch.bytes,
            );
            if let Some((size_field, bytes)) = unused {
                self.copy(position + size as u64 - 8, 8, &mut batch.bytes);
                let record = &mut batch.bytes[start..];
                let room = word(record, size_field) - bytes as u64;
                record[size_field..][..8].copy_from_slice(&room.to_ne_bytes());
                records::set_size(record);
            }
            let record = &batch.bytes[start..];
            let time = match kind {
                kind::SAMPLE => word(record, offset::TIME),
                _ => word(record, size.saturating_sub(offset::TIME_FROM_END)),
            };
            batch.records.push((time, start..batch.bytes.len()));
            position += size.max(records::HEADER) as u64;
        }
        self.position(TAIL).store(head, Release);
    }

    /// Where a sample states the room for its snapshot, and how much of that to leave out.
    fn unused_room(
        &self,
        position: u64,
        size: usize,
        scratch: &mut Vec<u8>,
    ) -> Option<(usize, usize)> {
        let mut word_at = |offset: usize| {
            (offset + 8 <= size).then(|| {
                self.copy(position + offset as u64, 8, scratch);
                word(scratch, scratch.len() - 8) as usize
            })
        };
        let abi = offset::CALLCHAIN + 8 + 8 * word_at(offset::CALLCHAIN)?;
        let registers = if word_at(abi)? == 0 {
            0
        } else {
            attr::REGISTERS.count_ones()
        };
        // On aarch64 a hardware event may have VG too. The room is what lies between its two sizes.
        let (size_field, room) = [registers, registers + 1].into_iter().find_map(|count| {
            let size_field = abi + 8 + 8 * count as usize;
            let room = word_at(size_field).filter(|&room| room != 0)?;
            (size.checked_sub(size_field + 16) == Some(room)).then_some((size_field, room))
        })?;
        let kept = word_at(size - 8)?.next_multiple_of(8).max(8);
        Some((size_field, room.checked_sub(kept)?))
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owner.as_fd()
    }
}

/// Records in time order.
pub struct Batch {
    bytes: Vec<u8>,
    records: Vec<(u64, Range<usize>)>,
    /// When the rings were read.
    pub drained: Instant,
}

impl Batch {
    pub fn new() -> Self {
        Self {
            bytes: Vec::new(),
            records: Vec::new(),
            drained: Instant::now(),
        }
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn records(&self) -> impl Iterator<Item = &[u8]> {
        self.records
            .iter()
            .map(|(_, range)| &self.bytes[range.clone()])
    }

    /// Adds what the rings hold.
    pub fn drain(&mut self, rings: &[Ring]) {
        self.drained = Instant::now();
        rings.iter().for_each(|ring| ring.drain(self));
        self.records.sort_by_key(|(time, _)| *time);
    }

    /// Drains the rings, and returns the records that are safe to handle: none of them depends on a record still unread.
    ///
    /// While one ring is read, a thread can map code on a CPU whose ring has had its turn, and be sampled
    /// in it on the next. But whatever led to a record of one pass is in its ring by the second.
    pub fn next_round(&mut self, rings: &[Ring]) -> Self {
        self.drain(rings);
        let settled = self.records.last().map_or(0, |(time, _)| *time);
        self.drain(rings);
        let mut ready = std::mem::replace(self, Self::new());
        let count = ready.records.partition_point(|(time, _)| *time <= settled);
        for (time, range) in ready.records.drain(count..) {
            let start = self.bytes.len();
            self.bytes.extend_from_slice(&ready.bytes[range]);
            self.records.push((time, start..self.bytes.len()));
        }
        ready
    }
}
