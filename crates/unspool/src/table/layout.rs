//! Where a module's code lies, and how it divides into entries and instructions.

use core::ops::Range;

use crate::Module;
#[cfg(feature = "analysis")]
use crate::sources::code::linear;
use crate::sources::{Coverage, Image, Source};
use crate::support::overlap;

/// One instruction, as far as a sweep needs it.
#[derive(Clone, Copy)]
pub(super) struct Stride {
    pub end: u64,
    pub is_valid: bool,
    pub is_nop: bool,
    pub saves_link: bool,
    /// Whether the instruction after it is sure to be run too, unless it branches.
    pub falls_through: bool,
    /// If it is a call, its return address with the state bits.
    pub returns_to: Option<u64>,
    /// If these bytes may also be what linkers put between functions, where that would end.
    pub fill_end: Option<u64>,
}

impl Stride {
    #[cfg(feature = "analysis")]
    pub fn at(image: Image<'_>, address: u64) -> Self {
        let shape = linear::shape(image, address);
        let returns_to = shape
            .is_call
            .then(|| return_address(image, shape.end))
            .flatten();
        Self {
            end: shape.end,
            is_valid: shape.is_valid,
            is_nop: shape.is_nop,
            saves_link: shape.saves_link,
            falls_through: shape.runs_on && !shape.is_call,
            returns_to,
            fill_end: shape.fill_end,
        }
    }

    /// With no decoder, each byte may begin an instruction or end a call.
    #[cfg(not(feature = "analysis"))]
    pub fn at(image: Image<'_>, address: u64) -> Self {
        let is_x86 = image.arch().is_x86();
        let end = (address | u64::from(!is_x86)).saturating_add(1);
        Self {
            end,
            is_valid: true,
            is_nop: false,
            saves_link: false,
            falls_through: true,
            returns_to: return_address(image, end).filter(|_| !is_x86),
            fill_end: None,
        }
    }
}

fn return_address(image: Image<'_>, end: u64) -> Option<u64> {
    let addresses = [end | image.arch().facts().state_bits, end];
    addresses
        .into_iter()
        .find(|&address| image.follows_call(address))
}

/// The entry that holds an address, or else the gap that all the tables leave around it.
pub(super) fn coverage(image: Image<'_>, address: u64) -> Coverage {
    let mut gap = 0..u64::MAX;
    for table in image.tables() {
        match table.function(image, address) {
            Coverage::Gap(own) => gap = overlap(&gap, &own),
            entry => return entry,
        }
    }
    Coverage::Gap(gap)
}

/// The first run of instructions that holds an address or lies after it.
pub(super) fn text_from(module: &Module, address: u64) -> Range<u64> {
    let later = module
        .text()
        .filter(|text| text.end > address && !text.is_empty());
    later
        .min_by_key(|text| text.start)
        .unwrap_or(u64::MAX..u64::MAX)
}
