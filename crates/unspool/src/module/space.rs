//! Which module is mapped where in one process.

use core::ops::Range;

use crate::ModuleHandle;
use crate::support::id::Counter;
use crate::support::range_map::{RangeMap, Trim};

static VERSIONS: Counter = Counter::new();

/// The executable memory of one process.
///
/// It behaves as the kernel's does: a new mapping trims or splits those that it covers. A clone,
/// as at a fork, shares its mappings until either side changes them.
#[derive(Clone, Debug, Default)]
pub struct AddressSpace {
    /// Equal in two address spaces only if their mappings are.
    version: u64,
    mappings: RangeMap<Mapping>,
}

/// One range of executable memory.
#[derive(Clone, Debug)]
pub struct Mapping {
    range: Range<u64>,
    file_offset: u64,
    module: Option<ModuleHandle>,
}

impl AddressSpace {
    /// An address space with nothing mapped.
    pub fn new() -> Self {
        Self::default()
    }

    /// Maps a binary's code, from `file_offset` on, at these runtime addresses.
    pub fn map(&mut self, range: Range<u64>, file_offset: u64, module: ModuleHandle) {
        self.insert(Mapping {
            range,
            file_offset,
            module: Some(module),
        });
    }

    /// Maps executable memory that has no module, such as a JIT compiler's output. The walk can
    /// cross it only by frame pointers.
    pub fn map_generated(&mut self, range: Range<u64>) {
        self.insert(Mapping {
            range,
            file_offset: 0,
            module: None,
        });
    }

    /// Forgets what was mapped at these addresses. Call it too for memory that is mapped as data.
    pub fn unmap(&mut self, range: Range<u64>) {
        if self.mappings.remove(range) {
            self.version = VERSIONS.next();
        }
    }

    /// The mapping that holds a runtime address.
    #[inline]
    pub fn lookup(&self, address: u64) -> Option<&Mapping> {
        Some(self.mappings.get(address)?.1)
    }

    /// Every mapping, by rising address.
    pub fn mappings(&self) -> impl ExactSizeIterator<Item = &Mapping> {
        self.mappings.iter().map(|(_, mapping)| mapping)
    }

    #[inline]
    pub(crate) fn version(&self) -> u64 {
        self.version
    }

    fn insert(&mut self, mapping: Mapping) {
        if !mapping.range.is_empty() {
            self.version = VERSIONS.next();
            self.mappings.insert(mapping.range(), mapping);
        }
    }
}

impl Trim for Mapping {
    fn trim(&mut self, left: Range<u64>) {
        (self.file_offset, self.range) = (self.file_offset_of(left.start), left);
    }
}

impl Mapping {
    /// The runtime addresses.
    #[inline]
    pub fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    /// The offset in the file of the first byte.
    #[inline]
    pub fn file_offset(&self) -> u64 {
        self.file_offset
    }

    /// The offset in the file of the byte at a runtime address in this mapping.
    #[inline]
    pub fn file_offset_of(&self, address: u64) -> u64 {
        self.file_offset
            .wrapping_add(address.wrapping_sub(self.range.start))
    }

    /// What is mapped. `None` for generated code.
    #[inline]
    pub fn module(&self) -> Option<&ModuleHandle> {
        self.module.as_ref()
    }
}
