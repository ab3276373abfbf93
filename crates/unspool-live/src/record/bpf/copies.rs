//! Reading the program's ring (`Documentation/bpf/ringbuf.rst`), and finding each sample's copy in it.
//!
//! A copy is walked where it lies. Its room is given back once all before it have been used.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};
use std::{io, slice};

use memmap2::{MmapOptions, MmapRaw};
use unspool::Registers;

use super::StackCopy;
use super::layout::Header;
use crate::record::system::page_size;

/// The flags in the length that precedes each record.
const BUSY: u32 = 1 << 31;
const DISCARDED: u32 = 1 << 30;
const PREFIX: u64 = 8;
/// A sample follows its copy within microseconds, unless the kernel lost it.
const PATIENCE: Duration = Duration::from_millis(200);

pub struct Copies {
    /// Our position.
    consumer: MmapRaw,
    /// The kernel's position, and after that page the ring twice, so that no record is split.
    producer: MmapRaw,
    size: u64,
    /// The records that have not been given back, and where the last of them ends.
    entries: VecDeque<Entry>,
    end: u64,
}

struct Entry {
    position: u64,
    seen: Instant,
    is_used: bool,
}

impl Copies {
    pub fn map(ring: BorrowedFd<'_>, size: usize) -> io::Result<Self> {
        let page = page_size();
        Ok(Self {
            consumer: MmapOptions::new().len(page).map_raw(&ring)?,
            producer: MmapOptions::new()
                .offset(page as u64)
                .len(page + 2 * size)
                .map_raw_read_only(&ring)?,
            size: size as u64,
            entries: VecDeque::new(),
            end: 0,
        })
    }

    /// The copy that belongs to a sample, which must come after the last one of its CPU.
    ///
    /// The program lets no sample through without a copy, but the kernel may lose the sample. Nor do the
    /// two share an id, so this takes the CPU's nearest in time, if it has the same registers.
    pub fn take(&mut self, cpu: u32, time: u64, registers: &Registers) -> Option<StackCopy<'_>> {
        self.free(|_| false);
        let mut nearest = None;
        for index in 0..self.entries.len() {
            let entry = &self.entries[index];
            let copy = self.copy_at(entry.position).filter(|_| !entry.is_used);
            let Some(header) = copy.map(|copy| copy.header).filter(|it| it.cpu == cpu) else {
                continue;
            };
            let distance = time.abs_diff(time.max(header.start_time).min(header.end_time));
            let is_later = header.end_time >= time;
            match nearest {
                Some((_, least)) if least <= distance => break,
                Some((orphan, _)) => self.entries[orphan as usize].is_used = true,
                None => {}
            }
            nearest = Some((index as u32, distance));
            if is_later {
                break;
            }
        }
        let index = nearest?.0 as usize;
        let position = self.entries[index].position;
        let header = self.copy_at(position)?.header;
        if (header.sp, header.pc) != (registers.sp(), registers.pc()) {
            return None;
        }
        self.entries[index].is_used = true;
        self.copy_at(position)
    }

    /// Every sample that perf's rings held at `drained` has been handled.
    pub fn end_round(&mut self, drained: Instant) {
        self.free(|entry| entry.seen + PATIENCE < drained);
    }

    /// Notes the new records, and gives back the oldest while they are of no more use.
    fn free(&mut self, is_orphan: impl Fn(&Entry) -> bool) {
        let produced = position(&self.producer).load(Acquire);
        let mut now = None;
        while self.end < produced {
            self.entries.push_back(Entry {
                position: self.end,
                seen: *now.get_or_insert_with(Instant::now),
                is_used: false,
            });
            let size = self.length_at(self.end) & !(BUSY | DISCARDED);
            self.end += PREFIX + u64::from(size).next_multiple_of(8);
        }
        while let Some(entry) = self.entries.front()
            && (entry.is_used
                || self.length_at(entry.position) & DISCARDED != 0
                || is_orphan(entry) && self.length_at(entry.position) & BUSY == 0)
        {
            self.entries.pop_front();
        }
        let oldest = self
            .entries
            .front()
            .map_or(self.end, |entry| entry.position);
        position(&self.consumer).store(oldest, Release);
    }

    fn pointer_to(&self, position: u64) -> *const u8 {
        let offset = self.consumer.len() + (position & (self.size - 1)) as usize;
        self.producer.as_ptr().wrapping_add(offset)
    }

    fn length_at(&self, position: u64) -> u32 {
        // SAFETY: a record starts here, aligned to 8, with a word that the kernel changes atomically.
        unsafe { &*self.pointer_to(position).cast::<AtomicU32>() }.load(Acquire)
    }

    /// `None` while the program is writing it.
    fn copy_at(&self, position: u64) -> Option<StackCopy<'_>> {
        let length = self.length_at(position);
        if length & (BUSY | DISCARDED) != 0 || (length as usize) < size_of::<Header>() {
            return None;
        }
        let start = self.pointer_to(position).wrapping_add(PREFIX as usize);
        // SAFETY: the record is in the mapping, as it is no longer than the ring. It is submitted, so
        // nothing writes to it until `free`, which needs `&mut self`. A header is integers, aligned to 8.
        let (header, record) = unsafe {
            (
                &*start.cast(),
                slice::from_raw_parts(start, length as usize),
            )
        };
        let body = &record[size_of::<Header>()..];
        Some(StackCopy { header, body })
    }
}

fn position(page: &MmapRaw) -> &AtomicU64 {
    // SAFETY: each of the two mappings starts with a position, which both sides use atomically.
    unsafe { &*page.as_ptr().cast() }
}
