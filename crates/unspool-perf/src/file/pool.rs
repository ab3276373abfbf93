//! Room for records that come from a pipe or the decompressor, while they wait for their turn.
//!
//! Bytes are read straight into chunks, and a chunk is used again once all its records are done
//! with. When the ring buffers were so large that two rounds do not fit in memory, the newer chunks
//! wait in an unnamed temporary file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};

use super::store::Place;
use crate::error::Cause;

/// Several times the largest record, as one that is cut by the end of a chunk moves to the next.
pub const CHUNK: usize = 512 << 10;
const MAX_MEMORY_BYTES: usize = 32 << 20;
/// Where no temporary file can be written, memory is used up to this.
const MAX_MEMORY_BYTES_WITHOUT_DISK: usize = 512 << 20;
/// Past this the older half of the queue goes on, in order or not.
const MAX_SPILLED_BYTES: u64 = 4 << 30;

/// The limits above, and how the temporary file is made.
#[derive(Debug)]
pub struct Room {
    pub memory: usize,
    pub memory_without_disk: usize,
    pub spilled: u64,
    pub temporary: fn() -> io::Result<File>,
}

impl Default for Room {
    fn default() -> Self {
        Self {
            memory: MAX_MEMORY_BYTES,
            memory_without_disk: MAX_MEMORY_BYTES_WITHOUT_DISK,
            spilled: MAX_SPILLED_BYTES,
            temporary: tempfile::tempfile,
        }
    }
}

#[derive(Debug, Default)]
pub struct Pool {
    pub room: Room,
    /// What the decompressors of all sources have taken.
    #[cfg(feature = "zstd")]
    pub inflater_bytes: usize,
    chunks: Vec<Chunk>,
    unused: Vec<u32>,
    spare_memory: Vec<Box<[u8]>>,
    in_memory: usize,
    /// Each chunk has the place in it that its index gives.
    spill: Option<File>,
    /// The last record that was read back.
    loaded: Vec<u8>,
}

#[derive(Debug, Default)]
struct Chunk {
    /// Empty if it was spilled, or is unused.
    memory: Box<[u8]>,
    /// Its queued records, and the buffer that is filling it.
    users: u32,
}

impl Pool {
    #[inline]
    pub fn memory(&self, chunk: u32) -> &[u8] {
        &self.chunks[chunk as usize].memory
    }

    #[inline]
    pub fn bytes(&self, place: Place) -> &[u8] {
        self.memory(place.holder)
            .get(place.offset..place.offset + usize::from(place.size))
            .unwrap_or(&self.loaded)
    }

    #[inline]
    pub fn load(&mut self, place: Place) -> io::Result<()> {
        let Some(spill) = self
            .spill
            .as_mut()
            .filter(|_| self.chunks[place.holder as usize].memory.is_empty())
        else {
            return Ok(());
        };
        self.loaded.resize(place.size.into(), 0);
        spill.seek(SeekFrom::Start(
            u64::from(place.holder) * CHUNK as u64 + place.offset as u64,
        ))?;
        spill.read_exact(&mut self.loaded)
    }

    #[inline]
    pub fn hold(&mut self, chunk: u32) {
        self.chunks[chunk as usize].users += 1;
    }

    #[inline]
    pub fn release(&mut self, chunk: u32) {
        self.chunks[chunk as usize].users -= 1;
        if self.chunks[chunk as usize].users == 0 {
            self.free_memory(chunk);
            self.unused.push(chunk);
        }
    }

    pub fn is_full(&self) -> bool {
        (self.chunks.len() - self.unused.len() - self.in_memory) as u64 * CHUNK as u64
            >= self.room.spilled
    }

    fn free_memory(&mut self, chunk: u32) {
        let memory = std::mem::take(&mut self.chunks[chunk as usize].memory);
        if !memory.is_empty() {
            self.in_memory -= 1;
            self.spare_memory.push(memory);
        }
    }

    /// A new chunk that starts with some bytes of an old one.
    fn open(&mut self, carried: Option<(u32, std::ops::Range<usize>)>) -> u32 {
        let mut memory = self
            .spare_memory
            .pop()
            .unwrap_or_else(|| vec![0; CHUNK].into());
        if let Some((old, range)) = carried {
            memory[..range.len()].copy_from_slice(&self.memory(old)[range]);
        }
        let index = self.unused.pop().unwrap_or_else(|| {
            self.chunks.push(Chunk::default());
            self.chunks.len() as u32 - 1
        });
        self.chunks[index as usize] = Chunk { memory, users: 1 };
        self.in_memory += 1;
        index
    }

    /// Nothing more will be written to the chunk.
    fn close(&mut self, chunk: u32) -> io::Result<()> {
        self.release(chunk);
        if self.chunks[chunk as usize].users == 0 || self.in_memory * CHUNK <= self.room.memory {
            return Ok(());
        }
        match self.spill(chunk) {
            Err(_) if self.in_memory * CHUNK <= self.room.memory_without_disk => Ok(()),
            result => result,
        }
    }

    fn spill(&mut self, chunk: u32) -> io::Result<()> {
        let spill = match &mut self.spill {
            Some(spill) => spill,
            none => none.insert((self.room.temporary)()?),
        };
        spill.seek(SeekFrom::Start(u64::from(chunk) * CHUNK as u64))?;
        spill.write_all(&self.chunks[chunk as usize].memory)?;
        self.free_memory(chunk);
        Ok(())
    }
}

/// The bytes of one stream that have come in and are not yet cut into records.
#[derive(Debug)]
pub struct Buffer {
    chunk: u32,
    start: usize,
    end: usize,
}

impl Buffer {
    pub fn new(pool: &mut Pool) -> Self {
        Self {
            chunk: pool.open(None),
            start: 0,
            end: 0,
        }
    }

    #[inline]
    pub fn pending<'a>(&self, pool: &'a Pool) -> &'a [u8] {
        &pool.memory(self.chunk)[self.start..self.end]
    }

    #[cfg(feature = "zstd")]
    pub fn is_empty(&self) -> bool {
        self.start == self.end
    }

    #[inline]
    pub fn skip(&mut self, size: usize) {
        self.start += size;
    }

    #[inline]
    pub fn take(&mut self, size: usize) -> Place {
        self.start += size;
        Place {
            offset: self.start - size,
            holder: self.chunk,
            size: size as u16,
            is_pooled: true,
        }
    }

    /// Lets `produce` add bytes, and gives their count. Call it only when no whole record is pending.
    pub fn fill(
        &mut self,
        pool: &mut Pool,
        produce: impl FnOnce(&mut [u8]) -> Result<usize, Cause>,
    ) -> Result<usize, Cause> {
        if self.end == CHUNK {
            let old = self.chunk;
            *self = Self {
                chunk: pool.open(Some((old, self.start..self.end))),
                start: 0,
                end: self.end - self.start,
            };
            pool.close(old).map_err(Cause::Temporary)?;
        }
        let count = produce(&mut pool.chunks[self.chunk as usize].memory[self.end..])?;
        self.end += count;
        Ok(count)
    }
}
