//! Without the feature `python`, no process has an interpreter.

use std::sync::Arc;

use unspool::{AddressSpace, Frame, OwnedTrace};
use unspool_elf::Binaries;

#[derive(Default)]
pub struct Calls {}

pub enum Python {}

#[derive(Default)]
pub struct Interpreters {
    pub warnings: Vec<String>,
}

impl Interpreters {
    pub fn find(
        &mut self,
        _: Option<&[Frame]>,
        _: &AddressSpace,
        _: &Binaries,
        _: u32,
    ) -> Option<Arc<Python>> {
        None
    }
}

impl Python {
    pub fn read(&self, _: u32, _: u64, _: bool) -> Calls {
        match *self {}
    }

    pub fn add_frames(
        &self,
        _: &Calls,
        _: &mut OwnedTrace,
        _: usize,
        _: &mut AddressSpace,
    ) -> bool {
        match *self {}
    }
}
