//! Which module is mapped where in one process.

use core::ops::Range;

use super::pieces::Pieces;
use crate::support::id::Counter;
use crate::support::overlap;
use crate::support::range_map::{RangeMap, Trim};
use crate::{GeneratedCode, ModuleHandle, Part};

static VERSIONS: Counter = Counter::new();

/// The executable memory of one process.
///
/// It behaves as the kernel's does: a new mapping trims or splits those that it covers. A clone,
/// as at a fork, shares its mappings until either side changes them.
///
/// Give it a JIT compiler's memory too, by [`map_generated`](Self::map_generated). A walk ends with
/// [`Unmapped`](crate::End::Unmapped) in a gap: that may as well hold a library with no frame
/// pointers, where following one would skip callers.
#[derive(Clone, Debug, Default)]
pub struct AddressSpace {
    /// Equal in two address spaces only if their mappings and pieces are.
    version: u64,
    mappings: RangeMap<Mapping>,
    pieces: Pieces,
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
        self.retire_code(range.clone());
        self.insert(Mapping::new(range, file_offset, Some(module)));
    }

    /// Maps executable memory that has no module, such as a JIT compiler's output. The walk can
    /// cross it only by frame pointers, but for the [pieces](Self::add_code) in it, which stay.
    pub fn map_generated(&mut self, range: Range<u64>) {
        self.insert(Mapping::new(range, 0, None));
    }

    /// Forgets what was mapped at these addresses. Call it too for memory that is mapped as data.
    pub fn unmap(&mut self, range: Range<u64>) {
        self.retire_code(range.clone());
        if self.mappings.remove(range) {
            self.renew();
        }
    }

    /// Lays a piece of generated code over whatever is mapped there, and retires the pieces that it
    /// overlaps.
    ///
    /// Neither this nor [`retire_code`](Self::retire_code) copies the other pieces, even from a clone.
    /// An unwinder keeps all the rules that it knows.
    pub fn add_code(&mut self, code: GeneratedCode) {
        let range = code.range();
        if range.is_empty() {
            return;
        }
        self.retire_code(range.clone());
        self.pieces.insert(code);
        self.renew();
    }

    /// Removes every piece that has a byte at these addresses, and gives the span that they had.
    pub fn retire_code(&mut self, range: Range<u64>) -> Option<Range<u64>> {
        let removed = core::iter::from_fn(|| self.pieces.remove_last(&range));
        let span = removed.reduce(|higher, lower| lower.start..higher.end)?;
        self.renew();
        Some(span)
    }

    /// The piece of generated code that holds a runtime address.
    #[inline]
    pub fn code_at(&self, address: u64) -> Option<&GeneratedCode> {
        self.pieces.get(address)
    }

    /// Whether it has any piece of generated code.
    #[inline]
    pub fn has_code(&self) -> bool {
        !self.pieces.is_empty()
    }

    /// The mapping that holds a runtime address. A piece of generated code counts as one.
    #[inline]
    pub fn lookup(&self, address: u64) -> Option<&Mapping> {
        match self.code_at(address) {
            Some(piece) => Some(&piece.mapping),
            None => Some(self.mappings.get(address)?.1),
        }
    }

    /// [`lookup`](Self::lookup), and the addresses around this one for which it gives the same.
    pub(crate) fn lookup_range(&self, address: u64) -> Option<(&Mapping, Range<u64>)> {
        if let Some(piece) = self.code_at(address) {
            return Some((&piece.mapping, piece.range()));
        }
        let (range, mapping) = self.mappings.get(address)?;
        Some((mapping, overlap(&range, &self.pieces.gap(address))))
    }

    /// The address after the highest mapping or piece.
    pub(crate) fn end(&self) -> u64 {
        let highest = self.mappings.within(0..u64::MAX).next();
        highest
            .map_or(0, |(range, _)| range.end)
            .max(self.pieces.gap(u64::MAX).start)
    }

    /// Every mapping, by rising address, without the pieces of generated code.
    pub fn mappings(&self) -> impl ExactSizeIterator<Item = &Mapping> {
        self.mappings.iter().map(|(_, mapping)| mapping)
    }

    #[inline]
    pub(crate) fn version(&self) -> u64 {
        self.version
    }

    fn renew(&mut self) {
        self.version = VERSIONS.next();
    }

    fn insert(&mut self, mapping: Mapping) {
        if !mapping.range.is_empty() {
            self.renew();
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
    pub(super) fn new(range: Range<u64>, file_offset: u64, module: Option<ModuleHandle>) -> Self {
        Self {
            range,
            file_offset,
            module,
        }
    }

    /// Whether it holds generated code, with or without its bytes.
    pub(crate) fn is_generated(&self) -> bool {
        let is_made = |handle: &ModuleHandle| {
            let main = handle.get(Part::Main).flatten();
            main.is_some_and(|main| main.0.binary.is_generated)
        };
        self.module.as_ref().is_none_or(is_made)
    }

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

    /// What is mapped. `None` for generated code whose bytes are not known.
    #[inline]
    pub fn module(&self) -> Option<&ModuleHandle> {
        self.module.as_ref()
    }
}
