//! The mapped files of a recording, of which only the parts in use stay resident.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::sync::Arc;

use memmap2::Mmap;
use unspool::Bytes;

/// The most that one page fault can bring in: a huge page.
const WINDOW: usize = 2 << 20;
const MAX_WINDOWS: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct MappedFiles {
    /// Each with a flag for every window that may be resident.
    files: Vec<(Shared, Vec<bool>)>,
    /// Files and windows, the first touched first.
    resident: VecDeque<(usize, usize)>,
}

#[derive(Clone, Debug)]
struct Shared(Arc<Mmap>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl MappedFiles {
    pub fn add(&mut self, file: &File) -> io::Result<(u32, Bytes)> {
        // SAFETY: the bytes are only read, with checked bounds. Another process can still change
        // or truncate the file, which `Recording` documents.
        let map = Shared(Arc::new(unsafe { Mmap::map(file) }?));
        self.files
            .push((map.clone(), vec![false; map.0.len().div_ceil(WINDOW)]));
        Ok((self.files.len() as u32 - 1, Bytes::new(map)))
    }

    #[inline]
    pub fn bytes(&self, file: u32) -> &[u8] {
        &self.files[file as usize].0.0
    }

    /// Notes that some bytes are about to be read.
    #[inline]
    pub fn touch(&mut self, file: u32, offset: usize, size: usize) {
        for window in [offset / WINDOW, (offset + size) / WINDOW] {
            if self.files[file as usize].1.get(window) == Some(&false) {
                self.bring_in(file as usize, window);
            }
        }
    }

    fn bring_in(&mut self, file: usize, window: usize) {
        self.files[file].1[window] = true;
        self.resident.push_back((file, window));
        if self.resident.len() > MAX_WINDOWS
            && let Some((file, window)) = self.resident.pop_front()
        {
            let (Shared(_map), resident) = &mut self.files[file];
            resident[window] = false;
            #[cfg(unix)]
            // SAFETY: the mapping is shared and read-only, so the pages come back with the same
            // contents. If the advice fails they merely stay.
            let _ = unsafe {
                let start = window * WINDOW;
                _map.unchecked_advise_range(
                    memmap2::UncheckedAdvice::DontNeed,
                    start,
                    WINDOW.min(_map.len() - start),
                )
            };
        }
    }
}
