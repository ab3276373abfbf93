//! Where queued records are: in a mapped file, or in the pool.

use super::mapped::MappedFiles;
use super::pool::Pool;
use crate::error::Cause;

/// Where one record is.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub offset: usize,
    /// The index of the file, or of the pool's chunk.
    pub holder: u32,
    pub size: u16,
    pub is_pooled: bool,
}

#[derive(Debug, Default)]
pub struct Store {
    pub mapped: MappedFiles,
    pub pool: Pool,
}

impl Store {
    /// A store for another pass over the mapped files.
    pub fn with_same_files(&self) -> Self {
        Self {
            mapped: self.mapped.clone(),
            pool: Pool::default(),
        }
    }

    /// The record that was just read from a source, or last [loaded](Self::load).
    #[inline]
    pub fn bytes(&self, place: Place) -> &[u8] {
        match place.is_pooled {
            true => self.pool.bytes(place),
            false => &self.mapped.bytes(place.holder)[place.offset..][..place.size.into()],
        }
    }

    /// Keeps a record until it is [released](Self::release).
    #[inline]
    pub fn hold(&mut self, place: Place) {
        if place.is_pooled {
            self.pool.hold(place.holder);
        }
    }

    #[inline]
    pub fn release(&mut self, place: Place) {
        if place.is_pooled {
            self.pool.release(place.holder);
        }
    }

    #[inline]
    pub fn load(&mut self, place: Place) -> Result<(), Cause> {
        if place.is_pooled {
            return self.pool.load(place).map_err(Cause::Temporary);
        }
        self.mapped
            .touch(place.holder, place.offset, place.size.into());
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        self.pool.is_full()
    }

    /// Starts fetching the registers and the top of the stack, which every walk reads.
    #[inline]
    pub fn prefetch(&self, place: Place) {
        let bytes = if place.is_pooled {
            self.pool.memory(place.holder)
        } else {
            self.mapped.bytes(place.holder)
        };
        let record = bytes.get(place.offset..).unwrap_or_default();
        let lines = record
            .iter()
            .take(usize::from(place.size).min(1024))
            .step_by(64);
        lines.for_each(|byte| unspool::internal::prefetch::line(byte));
    }
}
