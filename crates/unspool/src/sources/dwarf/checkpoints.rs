//! Places from which a long FDE can be run again, so that its start is not decoded for every address.
//!
//! A function that passes arguments on the stack has a row for each push: some in cc1 have thousands.

use super::short::State;
use super::table::Fde;
use crate::support::slots;
use crate::support::storage::{FixedVec, Storage};

/// A run of this many bytes is worth a checkpoint.
pub(super) const LONG: usize = 96;
/// An FDE's checkpoints are all in one of the groups.
const GROUPS: usize = 8;
const IN_GROUP: usize = 8;

/// The table's id, which is never zero, and where the FDE's program starts.
type Key = (u64, usize);

pub(super) struct Checkpoints {
    groups: FixedVec<[(Key, State); IN_GROUP]>,
    next: usize,
}

impl Checkpoints {
    pub fn new(storage: &mut Storage) -> Self {
        Self {
            groups: storage.vec(GROUPS),
            next: 0,
        }
    }

    /// The last checkpoint in the FDE at or before a module address.
    #[inline(never)]
    pub fn before(&self, fde: &Fde<'_>, address: u64) -> Option<State> {
        let (key, group) = place(fde);
        let earlier = self
            .groups
            .get(group)?
            .iter()
            .filter(|(known, state)| *known == key && state.location <= address);
        earlier
            .max_by_key(|(_, state)| state.location)
            .map(|&(_, state)| state)
    }

    #[inline(never)]
    pub fn keep(&mut self, fde: &Fde<'_>, state: State) {
        let (key, group) = place(fde);
        self.next = (self.next + 1) % IN_GROUP;
        self.groups.filled(Default::default)[group][self.next] = (key, state);
    }
}

fn place(fde: &Fde<'_>) -> (Key, usize) {
    (
        (fde.table.id, fde.program.start),
        slots::index(fde.program.start as u64, GROUPS),
    )
}
