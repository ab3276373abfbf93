//! Places from which a long FDE can be run again, so that its start is not decoded for every address.
//!
//! A function that passes arguments on the stack has a row for each push: some in cc1 have thousands.

use super::program::Checkpoint;
use super::table::Fde;

/// A run of this many bytes is worth a checkpoint.
const LONG: usize = 192;
const KEPT: usize = 64;

pub(super) struct Checkpoints {
    /// The table's id, which is never zero, and where the FDE's program starts.
    keys: [(u64, usize); KEPT],
    checkpoints: [Checkpoint<3>; KEPT],
    next: usize,
}

impl Checkpoints {
    pub fn new() -> Self {
        Self {
            keys: [(0, 0); KEPT],
            checkpoints: [Checkpoint::EMPTY; KEPT],
            next: 0,
        }
    }

    /// The last checkpoint in the FDE at or before a module address.
    #[inline(always)]
    pub fn before(&self, fde: &Fde<'_>, address: u64) -> Option<Checkpoint<3>> {
        if fde.program.len() <= LONG {
            return None;
        }
        let checkpoints = self.keys.iter().zip(&self.checkpoints);
        checkpoints
            .filter(|(known, checkpoint)| **known == key(fde) && checkpoint.location <= address)
            .map(|(_, checkpoint)| checkpoint)
            .max_by_key(|checkpoint| checkpoint.location)
            .copied()
    }

    /// Keeps the checkpoint at which a run ended, if it went far from where it began.
    #[inline]
    pub fn keep(&mut self, fde: &Fde<'_>, began: Option<Checkpoint<3>>, ended: Checkpoint<3>) {
        let start = began.map_or(fde.program.start, |checkpoint| checkpoint.position);
        if ended.position.saturating_sub(start) > LONG {
            (self.keys[self.next], self.checkpoints[self.next]) = (key(fde), ended);
            self.next = (self.next + 1) % KEPT;
        }
    }
}

#[inline]
fn key(fde: &Fde<'_>) -> (u64, usize) {
    (fde.table.id, fde.program.start)
}
