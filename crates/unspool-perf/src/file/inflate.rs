//! `perf record -z`: one zstd stream, cut into pieces with no regard for the records in it.

use zstd::zstd_safe::{DCtx, InBuffer, OutBuffer};

use super::pool::{Buffer, CHUNK, Pool};
use super::source::whole_record;
use super::store::Place;
use crate::error::Cause;
use crate::wire::{Cursor, Endian, Header, kind};

/// What one piece, of 64 KiB at most, may grow to. Stacks shrink by a few hundred times at best.
const MAX_INFLATED_BYTES: usize = 512 << 20;
/// What the decompressors may take together. `--threads` needs one for each file, of 1.5 MiB at
/// perf's default level and 129 MiB at its highest.
const MAX_INFLATER_BYTES: usize = 768 << 20;

pub struct Inflater {
    decoder: DCtx<'static>,
    /// What the decoder has added to the pool's count.
    counted: usize,
    piece: Vec<u8>,
    consumed: usize,
    produced: usize,
    /// The decoder has given all that it can without another piece.
    is_drained: bool,
    output: Buffer,
}

impl Inflater {
    pub fn new(pool: &mut Pool) -> Result<Self, Cause> {
        count(pool, CHUNK)?;
        Ok(Self {
            decoder: DCtx::try_create().ok_or(Cause::Io(std::io::ErrorKind::OutOfMemory.into()))?,
            counted: 0,
            piece: Vec::new(),
            consumed: 0,
            produced: 0,
            is_drained: true,
            output: Buffer::new(pool),
        })
    }

    /// Takes the next piece. COMPRESSED2 gives its length, since it is padded.
    pub fn push(
        &mut self,
        record: &[u8],
        header: Header,
        endian: Endian,
        position: u64,
    ) -> Result<(), Cause> {
        let mut cursor = Cursor::new(record, endian).at(Header::SIZE);
        let piece = match header.kind {
            kind::COMPRESSED2 => cursor.u64().and_then(|length| cursor.take(length)),
            _ => Some(cursor.rest()),
        };
        piece
            .ok_or(Cause::DamagedAt(
                position,
                "a compressed record is shorter than it says",
            ))?
            .clone_into(&mut self.piece);
        (self.consumed, self.produced, self.is_drained) = (0, 0, false);
        Ok(())
    }

    /// `None` when the next piece is needed. perf never ends the frame, so we do not wait for that.
    pub fn next(
        &mut self,
        pool: &mut Pool,
        endian: Endian,
        position: u64,
    ) -> Result<Option<(Place, Header)>, Cause> {
        loop {
            if let Some(header) = whole_record(self.output.pending(pool), endian, position)? {
                return Ok(Some((self.output.take(header.size), header)));
            }
            if self.is_drained {
                return Ok(None);
            }
            self.produced += self.output.fill(pool, |room| {
                let mut input = InBuffer::around(&self.piece[self.consumed..]);
                let mut output = OutBuffer::around(room);
                self.decoder
                    .decompress_stream(&mut output, &mut input)
                    .map_err(|_| {
                        Cause::DamagedAt(position, "the compressed records cannot be decompressed")
                    })?;
                self.consumed += input.pos();
                self.is_drained =
                    self.consumed == self.piece.len() && output.pos() < output.capacity();
                Ok(output.pos())
            })?;
            let growth = self.decoder.sizeof().saturating_sub(self.counted);
            self.counted += growth;
            count(pool, growth)?;
            if self.produced > MAX_INFLATED_BYTES {
                return Err(Cause::Limit(
                    MAX_INFLATED_BYTES,
                    "bytes from one compressed record",
                ));
            }
        }
    }

    pub fn is_in_record(&self) -> bool {
        !self.output.is_empty()
    }
}

fn count(pool: &mut Pool, bytes: usize) -> Result<(), Cause> {
    pool.inflater_bytes = pool.inflater_bytes.saturating_add(bytes);
    if pool.inflater_bytes > MAX_INFLATER_BYTES {
        return Err(Cause::Limit(
            MAX_INFLATER_BYTES,
            "bytes for decompressing its files at once; record with fewer --threads or a lower -z",
        ));
    }
    Ok(())
}
