//! The binaries that a session's processes map.

use foldhash::{HashMap, HashSet};
use unspool_elf::{Binaries, Binary, BuildId, Identity};

/// Up to this many binaries stay open while nothing maps them, as they are likely to run again.
pub const MAX_IDLE_BINARIES: usize = 4096;

#[derive(Debug)]
pub struct Files {
    pub binaries: Binaries,
    /// The recording's table, by path. `None` where it lists two builds under one path.
    pub build_ids: HashMap<Box<[u8]>, Option<BuildId>>,
    /// The binaries that this session asked for. Others may share the set.
    ours: HashSet<u64>,
    in_use: usize,
}

impl Files {
    pub fn new(binaries: Binaries) -> Self {
        Self {
            binaries,
            build_ids: HashMap::default(),
            ours: HashSet::default(),
            in_use: 0,
        }
    }

    pub fn get(&mut self, identity: Identity) -> Binary {
        let binary = self.binaries.get(identity);
        self.ours.insert(binary.id());
        binary
    }

    pub fn build_id(&self, path: &[u8]) -> Option<BuildId> {
        self.build_ids.get(path)?.clone()
    }

    /// Waits for the count to double, so that sweeping costs a constant for each binary.
    pub fn needs_sweep(&self) -> bool {
        self.ours.len() > 2 * self.in_use + MAX_IDLE_BINARIES
    }

    /// Lets go of the binaries that are not among those mapped.
    pub fn sweep<'a>(&mut self, mapped: impl Iterator<Item = &'a Binary>) {
        let mapped: HashSet<u64> = mapped.map(Binary::id).collect();
        self.binaries
            .retain(|binary| mapped.contains(&binary.id()) || !self.ours.contains(&binary.id()));
        self.in_use = mapped.len();
        self.ours = mapped;
    }
}
