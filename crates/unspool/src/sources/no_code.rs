//! What stands in for the code analysis in a build without it.

#[path = "code/results.rs"]
mod results;

pub(crate) use results::{CallTarget, Run};

use super::{Coverage, Image, Row, Source};
use crate::rule::{CodeAddress, Columns, Memory, Registers};
use crate::support::storage::Storage;

pub(crate) struct Scratch;

impl Scratch {
    pub fn new_in(_: &mut Storage) -> Self {
        Self
    }
}

pub(crate) enum Code {
    Analysis,
    WithoutSymbols,
}

impl Source for Code {
    fn function(&self, _: Image<'_>, _: u64) -> Coverage {
        Coverage::Gap(0..0)
    }

    fn row<R: Columns>(
        &self,
        _: Image<'_>,
        _: &mut super::Scratch,
        _: CodeAddress,
    ) -> Option<Row<R>> {
        None
    }
}

pub(crate) fn call_stays_in_module(_: Image<'_>, _: u64) -> bool {
    false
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
