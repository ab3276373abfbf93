//! What stands in for the code analysis in a build without it.

use super::Image;
pub(crate) use super::code_results::*;
use crate::rule::{CodeAddress, Memory, Registers, ShortRule};
use crate::support::storage::Storage;

pub(crate) struct Scratch;

impl Scratch {
    pub fn new_in(_: &mut Storage) -> Self {
        Self
    }

    pub fn for_sweep(_: u64) -> Self {
        Self
    }

    pub fn set_quirk(&mut self, _: fn(Image<'_>, u64) -> TransferQuirk) {}

    pub fn is_throttled(&self) -> bool {
        false
    }
}

pub(crate) fn row<R>(_: &mut Scratch, _: Image<'_>, _: CodeAddress) -> Option<CodeRow<R>> {
    None
}

pub(crate) fn following_row(_: &Scratch, _: Image<'_>, _: u64) -> Option<CodeRow<ShortRule>> {
    None
}

pub(crate) use row as row_without_symbols;

pub(crate) fn verify(
    _: &mut Scratch,
    _: Image<'_>,
    _: &core::ops::Range<u64>,
    _: &mut Claims,
    _: &mut Report,
) -> bool {
    false
}

pub(crate) struct Worklist;

impl Worklist {
    pub fn new(_: &mut Storage, _: usize) -> Self {
        Self
    }
}

pub(crate) fn quick_reach(
    _: &mut super::Scratch,
    _: &mut Worklist,
    _: Image<'_>,
    _: u64,
    _: &dyn Fn(&core::ops::Range<u64>) -> bool,
) -> Option<Reach> {
    None
}

pub(crate) fn is_cold_part(_: &mut super::Scratch, _: Image<'_>, _: u64) -> bool {
    false
}

pub(crate) fn direct_call(_: Image<'_>, _: u64) -> Option<u64> {
    None
}

pub(crate) fn leaves_stack(_: Image<'_>, _: u64) -> bool {
    false
}

pub(crate) fn follow_sp(_: Image<'_>, _: u64, _: u32) -> Option<Run> {
    None
}

pub(crate) fn call_target(
    _: Image<'_>,
    _: u64,
    _: u64,
    _: &Registers,
    _: &dyn Memory,
) -> Option<CallTarget> {
    None
}

pub(crate) fn may_return(_: &mut Scratch, _: Image<'_>, _: CodeAddress) -> bool {
    true
}
