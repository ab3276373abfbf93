//! Which module is mapped where in one process.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use core::ops::Range;

use crate::ModuleHandle;
use crate::id::Counter;

static VERSIONS: Counter = Counter::new();

/// The executable memory of one process.
///
/// It behaves as the kernel's does: a new mapping trims or splits those that it covers. A clone,
/// as at a fork, shares its mappings until either side changes them.
#[derive(Clone, Debug, Default)]
pub struct AddressSpace {
    /// Equal in two address spaces only if their mappings are.
    version: u64,
    /// By start address. None is empty, and none overlaps another.
    mappings: Arc<BTreeMap<u64, Mapping>>,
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
        while let Some(start) = self.last_within(&range).map(|mapping| mapping.range.start) {
            let mappings = self.edit();
            let Some(old) = mappings.remove(&start) else {
                break;
            };
            if range.end < old.range.end {
                let right = Mapping {
                    range: range.end..old.range.end,
                    file_offset: old.file_offset_of(range.end),
                    module: old.module.clone(),
                };
                mappings.insert(range.end, right);
            }
            if start < range.start {
                mappings.insert(
                    start,
                    Mapping {
                        range: start..range.start,
                        ..old
                    },
                );
            }
        }
    }

    /// The mapping that holds a runtime address.
    #[inline]
    pub fn lookup(&self, address: u64) -> Option<&Mapping> {
        let (_, mapping) = self.mappings.range(..=address).next_back()?;
        (address < mapping.range.end).then_some(mapping)
    }

    /// Every mapping, by rising address.
    pub fn mappings(&self) -> impl ExactSizeIterator<Item = &Mapping> {
        self.mappings.values()
    }

    #[inline]
    pub(crate) fn version(&self) -> u64 {
        self.version
    }

    fn insert(&mut self, mapping: Mapping) {
        if !mapping.range.is_empty() {
            self.unmap(mapping.range());
            self.edit().insert(mapping.range.start, mapping);
        }
    }

    fn last_within(&self, range: &Range<u64>) -> Option<&Mapping> {
        let (_, mapping) = self.mappings.range(..range.end).next_back()?;
        (!range.is_empty() && range.start < mapping.range.end).then_some(mapping)
    }

    fn edit(&mut self) -> &mut BTreeMap<u64, Mapping> {
        self.version = VERSIONS.next();
        Arc::make_mut(&mut self.mappings)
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
