//! An ELF image inside another file, such as a library in an APK.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use object::elf;

use super::ElfFile;
use crate::files::error::Cause;
use crate::files::open::{Access, contents};

/// An image that is mapped in place begins on a page.
const PAGE: usize = 4096;
/// How far before a mapping its image may begin. A browser has 100 MiB before its code.
const MAX_DISTANCE: u64 = 256 << 20;

impl ElfFile {
    /// The image that holds byte `offset` of a file: the file itself, or one that is stored in it.
    /// Either way its file offsets count from the start of the file, as those of mappings do.
    pub(crate) fn around(
        mut file: &File,
        path: Option<&Path>,
        access: Access,
        offset: u64,
    ) -> Result<Self, Cause> {
        let outer = Self::of_open(file, path, access);
        let outer_end = match &outer {
            Ok(outer) => outer.layout().extent.end,
            Err(Cause::NotElf | Cause::Compressed(_)) => 1,
            Err(_) => return outer,
        };
        if offset >= file.metadata()?.len() {
            return outer;
        }
        let lowest = outer_end.max(offset.saturating_sub(MAX_DISTANCE));
        let mut whole = None;
        for start in (lowest..=offset & !(PAGE as u64 - 1)).rev().step_by(PAGE) {
            let mut magic = [0; 4];
            file.seek(SeekFrom::Start(start))?;
            if file.read_exact(&mut magic).is_err() || magic != elf::ELFMAG {
                continue;
            }
            let bytes = match whole.take() {
                Some(bytes) => bytes,
                None => file.rewind().and_then(|()| contents(file, path, access))?,
            };
            let outer_id = outer.as_ref().ok().and_then(|outer| outer.build_id());
            // A library can hold ELF files as data, and those end before its code.
            match Self::parse_at(bytes.clone(), start, outer_id, path, access) {
                Ok(inner) if offset < inner.layout().extent.end => return Ok(inner),
                _ => whole = Some(bytes),
            }
        }
        outer
    }
}
