//! One binary's unwind data and code, with no load address, and the address spaces that map it.

mod builder;
mod generated;
mod handle;
mod learnt;
mod pieces;
mod segment;
mod site;
mod space;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::ops::Range;

pub use builder::ModuleBuilder;
pub use generated::GeneratedCode;
pub use handle::{ModuleHandle, Part};
pub(crate) use learnt::Learner;
pub use segment::{Segment, translate};
pub(crate) use site::{Place, Places, Site, Wanted};
pub use space::{AddressSpace, Mapping};

use crate::sources::{Binary, Image};
use crate::support::overlap;
use crate::{Arch, Bytes};

const ALL: Range<u64> = 0..u64::MAX;

/// One binary's unwind data, code, function starts and entry point.
///
/// A module is immutable and has no load address, so every process that maps the binary shares it.
/// A clone is another reference to the same module.
#[derive(Clone)]
pub struct Module(Arc<Contents>);

#[derive(Debug)]
struct Contents {
    /// The executable ones first.
    segments: Vec<Segment>,
    /// The parts of the code that are instructions. Empty if all of it may be.
    text: Vec<Range<u64>>,
    binary: Binary,
}

impl Module {
    /// Starts a module for code of this architecture.
    pub fn builder(arch: Arch) -> ModuleBuilder {
        ModuleBuilder::new(arch)
    }

    /// Starts a module for code that a process made as it ran, and that lay at this runtime address.
    /// Its module addresses are those runtime addresses, and its file offset 0 is the first byte.
    ///
    /// Add its [`functions`](ModuleBuilder::functions) and its CFI if you know them. Where neither
    /// the CFI nor the code gives a rule, the frame pointer is tried, as it is in no binary.
    pub fn generated(arch: Arch, address: u64, code: impl Into<Bytes>) -> ModuleBuilder {
        let code = code.into();
        ModuleBuilder::new(arch)
            .mark_generated()
            .segment(0, address, code.len() as u64, true)
            .code(address, code)
    }

    /// The architecture of the module's code.
    pub fn arch(&self) -> Arch {
        self.0.binary.arch
    }

    #[inline]
    pub(crate) fn image(&self) -> Image<'_> {
        self.with_debug(None)
    }

    #[inline]
    pub(crate) fn with_debug<'a>(&'a self, debug: Option<&'a Self>) -> Image<'a> {
        Image::new(&self.0.binary, debug.map(|debug| &debug.0.binary))
    }

    /// The file offsets around this one over which [`module_address_of`](Self::module_address_of) is linear.
    #[inline]
    pub(crate) fn segment_around(&self, file_offset: u64) -> Range<u64> {
        let mut around = 0..u64::MAX;
        for segment in &self.0.segments {
            let (start, end) = (
                segment.file_offset,
                segment.file_offset.saturating_add(segment.size),
            );
            match file_offset {
                offset if offset < start => around.end = around.end.min(start),
                offset if offset >= end => around.start = around.start.max(end),
                _ => return overlap(&around, &(start..end)),
            }
        }
        around
    }

    /// The module addresses that hold instructions, in no order.
    pub(crate) fn text(&self) -> impl Iterator<Item = Range<u64>> {
        let code = self.0.binary.code.iter();
        let code = code.map(|it| it.address..it.address.saturating_add(it.bytes.len() as u64));
        let text = if self.0.text.is_empty() {
            &[ALL][..]
        } else {
            &self.0.text
        };
        code.flat_map(move |code| text.iter().map(move |text| overlap(text, &code)))
    }

    /// The module address at which this byte of the file is loaded.
    #[inline]
    pub fn module_address_of(&self, file_offset: u64) -> Option<u64> {
        if self.0.segments.is_empty() {
            return Some(file_offset);
        }
        translate(self.0.segments.iter().copied(), file_offset)
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module")
            .field("arch", &self.arch())
            .finish_non_exhaustive()
    }
}
