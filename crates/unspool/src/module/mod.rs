//! One binary's unwind data and code, with no load address.

mod builder;
mod function;
mod handle;
mod image;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;
use core::ops::Range;

pub use builder::ModuleBuilder;
pub use function::{Function, Role};
pub use handle::{ModuleHandle, Part};
pub(crate) use image::Image;

use crate::cfi::Table;
use crate::{Arch, Bytes};

/// One binary's unwind data, code, function starts and entry point.
///
/// A module is immutable and has no load address, so every process that maps the binary shares it.
/// A clone is another reference to the same module.
#[derive(Clone)]
pub struct Module(Arc<Contents>);

#[derive(Debug)]
struct Contents {
    #[cfg_attr(not(feature = "code-analysis"), allow(dead_code))]
    id: u64,
    arch: Arch,
    /// The executable ones first.
    segments: Vec<Segment>,
    code: Vec<Section>,
    data: Vec<Section>,
    stubs: Vec<Range<u64>>,
    eh_frame: Option<Table>,
    debug_frame: Option<Table>,
    arm_exidx: Option<Section>,
    arm_extab: Option<Section>,
    entry_point: Option<u64>,
    /// By rising address.
    functions: Vec<Function>,
}

#[derive(Debug)]
struct Segment {
    file_offset: u64,
    address: u64,
    size: u64,
    executable: bool,
}

/// Bytes, and the module address of the first.
#[derive(Debug)]
pub(crate) struct Section {
    pub address: u64,
    pub bytes: Bytes,
}

impl Section {
    fn new(address: u64, bytes: impl Into<Bytes>) -> Self {
        Self {
            address,
            bytes: bytes.into(),
        }
    }

    /// The bytes before and from a module address, if it lies in the section or at its end.
    #[inline]
    pub fn split_at(&self, address: u64) -> Option<(&[u8], &[u8])> {
        let offset = usize::try_from(address.checked_sub(self.address)?).ok()?;
        self.bytes.split_at_checked(offset)
    }
}

impl Module {
    /// Starts a module for code of this architecture.
    pub fn builder(arch: Arch) -> ModuleBuilder {
        ModuleBuilder::new(arch)
    }

    /// The architecture of the module's code.
    pub fn arch(&self) -> Arch {
        self.0.arch
    }

    /// The module address at which this byte of the file is loaded.
    #[inline]
    pub fn module_address_of(&self, file_offset: u64) -> Option<u64> {
        if self.0.segments.is_empty() {
            return Some(file_offset);
        }
        self.0.segments.iter().find_map(|segment| {
            let within = file_offset.checked_sub(segment.file_offset)?;
            (within < segment.size).then(|| segment.address.wrapping_add(within))
        })
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module")
            .field("arch", &self.0.arch)
            .finish_non_exhaustive()
    }
}
