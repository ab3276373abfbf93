//! Without the feature `python`, no process has an interpreter.

use std::sync::Arc;

use unspool::{AddressSpace, OwnedTrace};
use unspool_elf::Binaries;

#[derive(Default)]
pub struct Calls {}

pub enum Python {}

impl Python {
    pub fn find(_: &AddressSpace, _: &Binaries, _: u32, _: &mut Vec<String>) -> Option<Arc<Self>> {
        None
    }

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
