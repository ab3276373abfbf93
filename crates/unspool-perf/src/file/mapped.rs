//! The mapped files of a recording, of which only the parts in use stay resident.

use std::collections::VecDeque;
use std::fs::File;
use std::path::Path;
use std::{fmt, io};

use unspool::Bytes;
use unspool::internal::Check;
use unspool_elf::internal::Mapped;

/// The most that one page fault can bring in: a huge page.
const WINDOW: usize = 2 << 20;
const MAX_WINDOWS: usize = 16;

#[derive(Clone, Debug, Default)]
pub struct MappedFiles {
    files: Vec<MappedFile>,
    /// Files and windows, the first touched first.
    resident: VecDeque<(usize, usize)>,
}

#[derive(Clone)]
struct MappedFile {
    map: Mapped,
    bytes: Bytes,
    /// A flag for every window that may be resident.
    resident: Vec<bool>,
}

impl fmt::Debug for MappedFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes.fmt(f)
    }
}

impl MappedFiles {
    /// Maps a file, which was opened at `path`.
    pub fn add(&mut self, file: &File, path: Option<&Path>) -> io::Result<(u32, Bytes)> {
        let map = Mapped::new(file, path, true)?;
        let bytes = map.bytes();
        self.files.push(MappedFile {
            map,
            bytes: bytes.clone(),
            resident: vec![false; bytes.len().div_ceil(WINDOW)],
        });
        Ok((self.files.len() as u32 - 1, bytes))
    }

    #[inline]
    pub fn bytes(&self, file: u32) -> &[u8] {
        &self.files[file as usize].bytes
    }

    /// Whether this file, or else any, has changed under its mapping.
    #[inline]
    pub fn has_changed(&self, file: Option<u32>) -> bool {
        match file {
            Some(file) => self.files[file as usize].bytes.has_changed(Check::Recent),
            None => self.files.iter().any(|it| it.bytes.has_changed(Check::Now)),
        }
    }

    /// Notes that some bytes are about to be read.
    #[inline]
    pub fn touch(&mut self, file: u32, offset: usize, size: usize) {
        for window in [offset / WINDOW, (offset + size) / WINDOW] {
            if self.files[file as usize].resident.get(window) == Some(&false) {
                self.bring_in(file as usize, window);
            }
        }
    }

    fn bring_in(&mut self, file: usize, window: usize) {
        self.files[file].resident[window] = true;
        self.resident.push_back((file, window));
        if self.resident.len() > MAX_WINDOWS
            && let Some((file, window)) = self.resident.pop_front()
        {
            let file = &mut self.files[file];
            file.resident[window] = false;
            file.map
                .release_pages(window * WINDOW..(window + 1) * WINDOW);
        }
    }
}
