//! Places from which a long FDE can be run again, so that its start is not decoded for every address.
//!
//! A function that passes arguments on the stack has a row for each push: some in cc1 have thousands.

use super::program::Mark;
use super::table::Found;

/// A run of this many bytes is worth a mark.
const LONG: usize = 192;
const KEPT: usize = 64;

pub(super) struct Marks {
    /// The table's id, which is never zero, and where the FDE's program starts.
    keys: [(u64, usize); KEPT],
    marks: [Mark<3>; KEPT],
    next: usize,
}

impl Marks {
    pub fn new() -> Self {
        Self {
            keys: [(0, 0); KEPT],
            marks: [Mark::EMPTY; KEPT],
            next: 0,
        }
    }

    /// The last mark in the FDE at or before a module address.
    #[inline(always)]
    pub fn before(&self, found: &Found<'_>, address: u64) -> Option<Mark<3>> {
        if found.fde.program.len() <= LONG {
            return None;
        }
        let marks = self.keys.iter().zip(&self.marks);
        marks
            .filter(|(known, mark)| **known == key(found) && mark.location <= address)
            .map(|(_, mark)| mark)
            .max_by_key(|mark| mark.location)
            .copied()
    }

    /// Keeps the mark at which a run ended, if it went far from where it began.
    #[inline]
    pub fn keep(&mut self, found: &Found<'_>, began: Option<Mark<3>>, ended: Mark<3>) {
        let start = began.map_or(found.fde.program.start, |mark| mark.position);
        if ended.position.saturating_sub(start) > LONG {
            (self.keys[self.next], self.marks[self.next]) = (key(found), ended);
            self.next = (self.next + 1) % KEPT;
        }
    }
}

#[inline]
fn key(found: &Found<'_>) -> (u64, usize) {
    (found.table.id, found.fde.program.start)
}
