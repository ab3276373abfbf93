//! The lines of Python functions that a recording's interpreted frames stand for. All its processes share them.

use foldhash::HashMap;
use unspool::GeneratedCode;
use unspool_elf::internal::interpreted_dso;

use crate::{Location, Region};

/// By the address that such a frame has.
#[derive(Clone, Debug, Default)]
pub struct Interpreted(HashMap<u64, GeneratedCode>);

impl Interpreted {
    pub fn add(&mut self, code: GeneratedCode) {
        // That bounds their number.
        if interpreted_dso(&code).is_some() {
            self.0.insert(code.range().start, code);
        }
    }

    pub fn locate(&self, address: u64) -> Option<Location<'_>> {
        let code = self.0.get(&address)?;
        Some(Location {
            region: Region::Interpreted(code),
            dso: interpreted_dso(code)?,
            offset: 0,
        })
    }
}
