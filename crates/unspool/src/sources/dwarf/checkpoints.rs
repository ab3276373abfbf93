//! Places from which a long FDE can be run again, so that its start is not decoded for every address.
//!
//! A function that passes arguments on the stack has a row for each push: some in cc1 have thousands.

use super::short::State;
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

    /// Moves `state` on to the last checkpoint in the FDE at or before a module address, if there is one.
    #[inline(never)]
    pub fn resume(&self, key: Key, address: u64, state: &mut State) {
        for (known, kept) in self.groups.get(group_of(key)).into_iter().flatten() {
            if *known == key && (state.location..=address).contains(&kept.location) {
                *state = *kept;
            }
        }
    }

    #[inline(never)]
    pub fn keep(&mut self, key: Key, state: State) {
        self.next = (self.next + 1) % IN_GROUP;
        self.groups.filled(Default::default)[group_of(key)][self.next] = (key, state);
    }
}

fn group_of((_, program): Key) -> usize {
    slots::index(program as u64, GROUPS)
}
