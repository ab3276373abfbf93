//! Without the feature `python`, samples have only their native frames.

use std::sync::Arc;

use unspool::GeneratedCode;
use unspool_elf::Binaries;
use unspool_perf::DetachedSample;

use super::bpf::{Control, StackCopy};
use crate::python::{Calls, Python};

pub fn announce(_: u32, _: &Control) {}

pub fn maps_interpreter(_: &[u8]) -> bool {
    false
}

#[derive(Default)]
pub struct Pythons {}

impl Pythons {
    pub fn forget(&mut self, _: u32) {}

    pub fn of_sleeper(
        &mut self,
        _: &DetachedSample,
        _: &Binaries,
        _: Option<&Control>,
    ) -> Option<Arc<Python>> {
        None
    }

    pub fn complete(
        &mut self,
        _: &mut DetachedSample,
        _: Option<StackCopy<'_>>,
        _: Option<&Control>,
        _: &Binaries,
    ) {
    }

    pub fn add_calls(&mut self, _: &mut DetachedSample, _: &Calls) {}

    pub fn new_names(&mut self) -> &[GeneratedCode] {
        &[]
    }

    pub fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}
