//! What stands in for the code analysis in a build without it.

use super::{Coverage, Image, Row, Source};
use crate::rule::{CodeAddress, Columns};

pub(crate) struct Scratch;

impl Scratch {
    pub fn new() -> Self {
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
