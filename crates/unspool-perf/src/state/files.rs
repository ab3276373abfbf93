//! The binaries that a session's processes map.

use foldhash::{HashMap, HashSet};
use unspool_elf::{Binaries, Binary, BuildId, ElfFile, Identity};

/// Up to this many binaries stay open while nothing maps them, as they are likely to run again.
pub const MAX_IDLE_BINARIES: usize = 4096;

type FileOnDisk = ((u32, u32), u64, u64);

#[derive(Debug)]
pub struct Files {
    pub binaries: Binaries,
    /// The recording's table, by path.
    build_ids: HashMap<Box<[u8]>, Vec<BuildId>>,
    /// The first file that was mapped under each listed path: its device, inode and generation.
    first_files: HashMap<Box<[u8]>, FileOnDisk>,
    /// The first listed path under which a second file turned up.
    pub replaced: Option<String>,
    /// The binaries that this session asked for. Others may share the set.
    ours: HashSet<u64>,
    in_use: usize,
}

impl Files {
    pub fn new(binaries: Binaries) -> Self {
        Self {
            binaries,
            build_ids: HashMap::default(),
            first_files: HashMap::default(),
            replaced: None,
            ours: HashSet::default(),
            in_use: 0,
        }
    }

    pub fn get(&mut self, identity: Identity) -> Binary {
        let binary = self.binaries.get(identity);
        self.ours.insert(binary.id());
        binary
    }

    /// Adds an entry of the recording's table. `None` if the table is full.
    #[cfg(feature = "file")]
    pub fn list(&mut self, path: &[u8], id: BuildId) -> Option<()> {
        /// `perf inject --jit` lists one file for each function.
        const MAX_BUILD_IDS: usize = 1 << 20;
        const MAX_BUILDS_OF_A_PATH: usize = 64;

        if self.build_ids.len() >= MAX_BUILD_IDS {
            return None;
        }
        let ids = self.build_ids.entry(path.into()).or_default();
        if !ids.contains(&id) && ids.len() < MAX_BUILDS_OF_A_PATH {
            ids.push(id);
        }
        Some(())
    }

    pub fn listed(&self, path: &[u8]) -> &[BuildId] {
        self.build_ids.get(path).map_or(&[], Vec::as_slice)
    }

    /// perf makes its table when the recording ends, so the id is that of a path's last file.
    pub fn note_file(&mut self, path: &[u8], file: FileOnDisk) {
        if self.replaced.is_some() || self.listed(path).len() != 1 {
            return;
        }
        let ((device, inode, generation), first) =
            (file, *self.first_files.entry(path.into()).or_insert(file));
        // The mappings that perf makes up have no generation.
        let is_reused = generation != first.2 && generation != 0 && first.2 != 0;
        if device == first.0 && (inode != first.1 || is_reused) {
            self.replaced = Some(String::from_utf8_lossy(path).into_owned());
        }
    }

    /// The table's id for a mapping of code that ends at this offset in its file.
    ///
    /// Containers can have several builds under one path. The table does not say which process had
    /// which, but the size of the code often does.
    pub fn build_id_of(&mut self, identity: &Identity, end_offset: u64) -> Option<BuildId> {
        let mut ids = self.listed(identity.path()).to_vec();
        if ids.len() > 1 {
            ids.retain(|id| {
                let binary = self.get(identity.clone().with_build_id(id.clone()));
                binary
                    .file()
                    .is_none_or(|file| has_segment_ending_near(file, end_offset))
            });
        }
        ids.pop().filter(|_| ids.is_empty())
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

/// A mapping ends with the page in which its segment does.
fn has_segment_ending_near(file: &ElfFile, end_offset: u64) -> bool {
    const PAGE: u64 = 4096;
    let last_page = end_offset
        .checked_sub(PAGE)
        .and_then(|offset| file.module_address_of(offset));
    last_page.is_some_and(|address| file.bytes_at(address).len() as u64 <= PAGE)
}
