//! The binaries that a profiler has met, each opened once and only when it is needed.

mod binary;
mod opened;
mod problem;

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use unspool::{AddressSpace, Mapping, ModuleHandle, Part};

pub use self::binary::{Binary, ContentsId};
use self::binary::{MAX_PROBLEMS, Source};
pub use self::problem::Problem;
use crate::files::lock;
use crate::identity::Key;
use crate::{Attempt, BinaryFile, ElfFile, Finder, Identity};

/// The ELF images that are told apart in one file. A large APK has a few hundred libraries.
const MAX_IMAGES: usize = 1024;

/// Every binary of a recording or a machine. Clones share their contents, across threads too.
#[derive(Clone)]
pub struct Binaries {
    source: Arc<Source>,
    known: Arc<Mutex<Known>>,
}

#[derive(Default)]
struct Known {
    /// Several where the mappings show different images, as in an archive of libraries.
    by_key: HashMap<Key, Vec<Binary>>,
    by_handle: HashMap<u64, Binary>,
    /// Those of the binaries that have been forgotten.
    warnings: BTreeSet<String>,
}

impl Binaries {
    /// An empty set, whose files `finder` will look for.
    pub fn new(finder: impl Finder + 'static) -> Self {
        Self {
            source: Source::new(finder),
            known: Arc::default(),
        }
    }

    /// The binary of this identity, which is the same for every process. No file is opened.
    pub fn get(&self, identity: Identity) -> Binary {
        let mut known = lock(&self.known);
        let images = known
            .by_key
            .get(&identity.key)
            .map_or(&[][..], Vec::as_slice);
        let is_same = |image: &&Binary| image.identity().is_same_image(&identity);
        if let Some(binary) = images.iter().find(is_same).or(images.get(MAX_IMAGES - 1)) {
            binary.note_mapped_again(identity);
            return binary.clone();
        }
        let binary = Binary::new(identity, self.source.clone());
        known
            .by_key
            .entry(binary.identity().key.clone())
            .or_insert_with(|| Vec::with_capacity(1))
            .push(binary.clone());
        known.by_handle.insert(binary.id(), binary.clone());
        binary
    }

    /// What the finder [says](Finder::find_data) of a jitdump file or a perf map.
    pub fn find_data(&self, identity: &Identity) -> Result<PathBuf, Vec<Attempt>> {
        self.source.finder.find_data(identity)
    }

    /// The binary that a mapping's handle stands for.
    pub fn by_handle(&self, handle: &ModuleHandle) -> Option<Binary> {
        lock(&self.known).by_handle.get(&handle.id()).cloned()
    }

    /// The binary that holds a runtime address of `space`, and the offset in its file.
    pub fn locate(&self, space: &AddressSpace, address: u64) -> Option<(Binary, u64)> {
        let mapping = space.lookup(address)?;
        Some((
            self.by_handle(mapping.module()?)?,
            mapping.file_offset_of(address),
        ))
    }

    /// Fills the part of a handle that a walk wanted, or marks it absent, so that the next walk
    /// gets further.
    pub fn load(&self, handle: &ModuleHandle, part: Part) {
        match self.by_handle(handle) {
            Some(binary) => binary.load(part),
            None => handle.fill(part, None),
        }
    }

    /// Loads all that is mapped in `space`, for walks that cannot stop to load, as in a signal
    /// handler.
    pub fn load_all(&self, space: &AddressSpace) {
        for handle in space.mappings().filter_map(Mapping::module) {
            self.load(handle, Part::Main);
            self.load(handle, Part::Debug);
        }
    }

    /// The binaries that were needed and could not be used, each once, in the order met.
    pub fn problems(&self) -> Vec<Problem> {
        lock(&self.source.problems).clone()
    }

    /// Removes and returns the problems so far, for a profiler that reports them as it runs.
    pub fn take_problems(&self) -> Vec<Problem> {
        std::mem::take(&mut lock(&self.source.problems))
    }

    /// About the memory that the open files take, with what walks have loaded from them. One build
    /// counts once, under however many paths. It falls when [`retain`](Self::retain) closes files.
    #[inline]
    pub fn open_bytes(&self) -> usize {
        self.source.files.bytes()
    }

    /// Takes the pages of large mapped files out of this process's resident memory. They stay in
    /// the kernel's cache and come back when they are read, so nothing else changes.
    pub fn release_pages(&self) {
        self.for_each_open_file(|file| file.as_elf().into_iter().for_each(ElfFile::release_pages));
    }

    /// What made stacks or names worse though the binary was found, a line each: a copy that is cut
    /// short or does not fit the mappings, a debug file that could not be had, a section that could
    /// not be decompressed.
    pub fn warnings(&self) -> Vec<String> {
        let mut all = lock(&self.known).warnings.clone();
        self.for_each_open_file(|file| all.extend(file.warnings()));
        all.into_iter().collect()
    }

    fn for_each_open_file(&self, visit: impl FnMut(&BinaryFile)) {
        let known = lock(&self.known);
        let binaries = known.by_handle.values();
        binaries.flat_map(Binary::open_files).for_each(visit);
    }

    /// Forgets the binaries that `keep` rejects, such as those that no process maps any more.
    /// Their files are closed when the last clone of the binary and of its handle is gone.
    pub fn retain(&self, mut keep: impl FnMut(&Binary) -> bool) {
        let mut all: Vec<_> = lock(&self.known).by_handle.values().cloned().collect();
        all.retain(|binary| !keep(binary));
        let mut known = lock(&self.known);
        for binary in all {
            known.by_handle.remove(&binary.id());
            let key = &binary.identity().key;
            if let Some(images) = known.by_key.get_mut(key) {
                images.retain(|image| image.id() != binary.id());
                if images.is_empty() {
                    known.by_key.remove(key);
                }
            }
            if known.warnings.len() < MAX_PROBLEMS {
                known
                    .warnings
                    .extend(binary.open_files().flat_map(BinaryFile::warnings));
            }
        }
    }
}

impl fmt::Debug for Binaries {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Binaries({})", lock(&self.known).by_handle.len())
    }
}
