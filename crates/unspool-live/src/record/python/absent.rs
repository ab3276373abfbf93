//! Without the feature `python`, samples have only their native frames.

use std::sync::Arc;

use unspool::GeneratedCode;
use unspool_elf::Binaries;
use unspool_perf::{DetachedSample, Session};

use super::bpf::{Control, StackCopy};
use crate::python::{Calls, Python};

#[derive(Default)]
pub struct Pythons {}

impl Pythons {
    pub fn note_code(&mut self, _: u32, _: &[u8], _: &Session, _: Option<&Control>) {}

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
