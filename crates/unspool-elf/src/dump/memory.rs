//! The memory that a core dump holds.

use object::elf;
use unspool::internal::Check;
use unspool::{Bytes, Memory};

use crate::ElfFile;
use crate::files::elf::layout::Segment;

/// How much of a mapping is taken for its headers: the largest page.
const FIRST_PAGE: usize = 64 << 10;

pub(super) struct Dumped {
    file: ElfFile,
    /// One for each mapping, by rising address. A dump leaves out the bytes of most mapped files.
    segments: Vec<Segment>,
}

impl Dumped {
    pub fn new(file: &ElfFile) -> Self {
        let mut segments: Vec<_> = file.layout().segments_of(elf::PT_LOAD).copied().collect();
        segments.sort_by_key(|segment| segment.address);
        Self {
            file: file.clone(),
            segments,
        }
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    pub fn segment_at(&self, address: u64) -> Option<&Segment> {
        let after = self
            .segments
            .partition_point(|segment| segment.address <= address);
        self.segments[..after]
            .last()
            .filter(|segment| address - segment.address < segment.memory_size)
    }

    /// The bytes from `address` to the end of what its mapping has in the dump.
    pub fn bytes_at(&self, address: u64) -> Option<Bytes> {
        let segment = self.segment_at(address)?;
        let within = address - segment.address;
        self.file.share(
            segment.offset.checked_add(within)?,
            segment.file_size.checked_sub(within)?,
        )
    }

    /// The `size` bytes from `address`, which may lie in several mappings.
    pub fn range(&self, address: u64, size: u64) -> Option<Bytes> {
        let (first, size) = (self.bytes_at(address)?, usize::try_from(size).ok()?);
        first.slice(0..size).or_else(|| {
            let mut bytes = vec![0; Some(size).filter(|&size| size <= self.file.data().len())?];
            self.read(address, &mut bytes).then(|| bytes.into())
        })
    }

    /// The headers of the binary that is mapped from `address` on. By default a dump has the first
    /// page of each, so that it can be identified.
    pub fn headers_at(&self, address: u64) -> Option<ElfFile> {
        let bytes = self.bytes_at(address)?;
        ElfFile::from_bytes(bytes.slice(0..bytes.len().min(FIRST_PAGE))?).ok()
    }

    pub fn has_changed(&self, check: Check) -> bool {
        self.file.data().has_changed(check)
    }
}

impl Memory for Dumped {
    fn read(&self, mut address: u64, mut buffer: &mut [u8]) -> bool {
        while !buffer.is_empty() {
            let Some(bytes) = self.bytes_at(address) else {
                return false;
            };
            let (now, rest) = buffer.split_at_mut(bytes.len().min(buffer.len()));
            now.copy_from_slice(&bytes[..now.len()]);
            (address, buffer) = (address.wrapping_add(now.len() as u64), rest);
        }
        !self.has_changed(Check::Memory)
    }
}
