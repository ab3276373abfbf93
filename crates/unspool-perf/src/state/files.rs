//! The binaries that a session's processes map.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use unspool_elf::{Binaries, Binary, BuildId, ElfFile, Identity};

use crate::wire::kept::Kept;

/// Up to this many binaries stay open while nothing maps them, as they are likely to run again.
pub const MAX_IDLE_BINARIES: usize = 4096;

/// What is known of the binaries, as [`weight`] counts it: about 200,000 with ordinary paths.
/// `perf inject --jit` makes one for each function.
const MAX_WEIGHT: usize = 256 << 20;

/// What files may take that have been opened since the last were closed, with their unwind tables.
/// That is some ten million functions.
const MAX_OPEN_BYTES: usize = 256 << 20;

type FileOnDisk = ((u32, u32), u64, u64);

#[derive(Debug)]
pub struct Files {
    pub binaries: Binaries,
    /// The recording's table, by path.
    build_ids: HashMap<Box<[u8]>, Vec<BuildId>>,
    /// What `unspool record` has kept for the names.
    pub kept: Option<Arc<Kept>>,
    /// The first file that was mapped under each listed path: its device, inode and generation.
    first_files: HashMap<Box<[u8]>, FileOnDisk>,
    /// The first listed path under which a second file turned up.
    pub replaced: Option<String>,
    /// When the recording was last written to.
    pub recorded: Option<std::time::SystemTime>,
    /// The binaries that this session asked for. Others may share the set.
    ours: HashSet<u64>,
    in_use: usize,
    weight: usize,
    /// What the open files took when the last were closed.
    kept_open: usize,
    /// The entries of the table, and the bytes of their paths.
    #[cfg(feature = "file")]
    listed: (usize, usize),
}

impl Files {
    pub fn new(binaries: Binaries) -> Self {
        Self {
            binaries,
            build_ids: HashMap::default(),
            kept: None,
            first_files: HashMap::default(),
            replaced: None,
            recorded: None,
            ours: HashSet::default(),
            in_use: 0,
            weight: 0,
            kept_open: 0,
            #[cfg(feature = "file")]
            listed: (0, 0),
        }
    }

    pub fn get(&mut self, identity: Identity) -> Binary {
        let binary = self.binaries.get(identity);
        if self.ours.insert(binary.id()) {
            self.weight += weight(&binary);
        }
        binary
    }

    /// Adds an entry of the recording's table. `None` if the table is full.
    #[cfg(feature = "file")]
    pub fn list(&mut self, path: &[u8], id: BuildId) -> Option<()> {
        /// `perf inject --jit` lists one file for each function.
        const MAX_BUILD_IDS: usize = 1 << 20;
        const MAX_PATH_BYTES: usize = 64 << 20;
        const MAX_BUILDS_OF_A_PATH: usize = 64;

        self.listed = (self.listed.0 + 1, self.listed.1 + path.len());
        if self.listed.0 > MAX_BUILD_IDS || self.listed.1 > MAX_PATH_BYTES {
            return None;
        }
        let ids = self
            .build_ids
            .entry(path.into())
            .or_insert_with(|| Vec::with_capacity(1));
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
        self.ours.len() > 2 * self.in_use + MAX_IDLE_BINARIES || self.is_full()
    }

    #[inline]
    pub fn has_too_many_open(&self) -> bool {
        self.binaries.open_bytes() > self.kept_open.saturating_add(MAX_OPEN_BYTES)
    }

    /// Takes our open binaries, other than those to `keep`, out of the set, and gives their ids. Asking
    /// for one again gives a new binary that is not open.
    pub fn retire_open(&mut self, keep: &HashSet<u64>) -> HashSet<u64> {
        let mut retired = HashSet::default();
        self.binaries.retain(|binary| {
            let goes =
                binary.is_open() && !keep.contains(&binary.id()) && self.ours.remove(&binary.id());
            if goes {
                self.weight = self.weight.saturating_sub(weight(binary));
                retired.insert(binary.id());
            }
            !goes
        });
        retired
    }

    pub fn note_closed(&mut self) {
        self.kept_open = self.binaries.open_bytes();
    }

    pub fn is_full(&self) -> bool {
        self.weight > MAX_WEIGHT
    }

    /// Whether it will be long before it is full again.
    pub fn has_room(&self) -> bool {
        self.weight <= MAX_WEIGHT / 4 * 3
    }

    /// Lets go of the binaries that are not among those mapped.
    pub fn sweep<'a>(&mut self, in_use: impl Iterator<Item = &'a Binary>) {
        let mut mapped = HashSet::default();
        self.weight = in_use
            .filter(|binary| mapped.insert(binary.id()))
            .map(weight)
            .sum();
        self.binaries
            .retain(|binary| mapped.contains(&binary.id()) || !self.ours.contains(&binary.id()));
        self.in_use = mapped.len();
        self.ours = mapped;
    }
}

/// About the bytes that a binary takes before it is opened. Its identity is kept up to three times.
fn weight(binary: &Binary) -> usize {
    let identity = binary.identity();
    1024 + 3 * (identity.path().len() + identity.kernel_release().map_or(0, str::len))
}

/// A mapping ends with the page in which its segment does.
fn has_segment_ending_near(file: &ElfFile, end_offset: u64) -> bool {
    const PAGE: u64 = 4096;
    let last_page = end_offset
        .checked_sub(PAGE)
        .and_then(|offset| file.module_address_of(offset));
    last_page.is_some_and(|address| file.bytes_at(address).len() as u64 <= PAGE)
}
