//! The binaries that a profiler has met, each opened once and only when it is needed.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use unspool::{AddressSpace, Mapping, ModuleHandle, Part};

use crate::file::opened::{OpenFiles, Opened};
use crate::identity::Key;
use crate::problem::printable;
use crate::{Attempt, ElfFile, Finder, ForeignFile, Identity, Link, Problem};

/// The problems that are kept until [`Binaries::take_problems`] is called.
const MAX_PROBLEMS: usize = 10_000;
/// The ELF images that are told apart in one file. A large APK has a few hundred libraries.
const MAX_IMAGES: usize = 1024;

/// Every binary of a recording or a machine. Clones share their contents, across threads too.
#[derive(Clone)]
pub struct Binaries {
    source: Arc<Source>,
    known: Arc<Mutex<Known>>,
}

struct Source {
    finder: Box<dyn Finder>,
    problems: Mutex<Vec<Problem>>,
    files: Arc<OpenFiles>,
}

#[derive(Default)]
struct Known {
    /// Several where the mappings show different images, as in an archive of libraries.
    by_key: HashMap<Key, Vec<Binary>>,
    by_handle: HashMap<u64, Binary>,
    /// Those of the binaries that have been forgotten.
    warnings: BTreeSet<String>,
}

/// No update here can be left half done, so a panic elsewhere does not spoil the data.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Binaries {
    /// An empty set, whose files `finder` will look for.
    pub fn new(finder: impl Finder + 'static) -> Self {
        let source = Source {
            finder: Box::new(finder),
            problems: Mutex::default(),
            files: Arc::default(),
        };
        Self {
            source: Arc::new(source),
            known: Arc::default(),
        }
    }

    /// The binary of this identity, which is the same for every process. No file is opened.
    pub fn get(&self, mut identity: Identity) -> Binary {
        let mut known = lock(&self.known);
        let images = known
            .by_key
            .get(&identity.key)
            .map_or(&[][..], Vec::as_slice);
        let is_same = |image: &&Binary| image.identity().is_same_image(&identity);
        if let Some(binary) = images.iter().find(is_same).or(images.get(MAX_IMAGES - 1)) {
            if identity.process.is_some() && binary.0.file.get().is_none() {
                identity.mapping = binary.identity().mapping.clone();
                *lock(&binary.0.latest) = Some(identity);
            }
            return binary.clone();
        }
        let binary = Binary(Arc::new(Entry {
            identity,
            latest: Mutex::default(),
            handle: ModuleHandle::new(),
            source: self.source.clone(),
            file: OnceLock::new(),
            debug_file: OnceLock::new(),
            foreign_file: OnceLock::new(),
        }));
        known
            .by_key
            .entry(binary.identity().key.clone())
            .or_insert_with(|| Vec::with_capacity(1))
            .push(binary.clone());
        known.by_handle.insert(binary.id(), binary.clone());
        binary
    }

    /// What the finder [says](Finder::find_data) of a jitdump file or a perf map.
    #[doc(hidden)]
    pub fn find_data(&self, identity: &Identity) -> Result<std::path::PathBuf, Vec<Attempt>> {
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
        self.for_each_open_file(ElfFile::release_pages);
    }

    /// What made stacks or names worse though the binary was found, a line each: a copy that is cut
    /// short or does not fit the mappings, a debug file that could not be had, a section that could
    /// not be decompressed.
    pub fn warnings(&self) -> Vec<String> {
        let mut all = lock(&self.known).warnings.clone();
        self.for_each_open_file(|file| all.extend(file.warnings()));
        all.iter().map(|warning| printable(warning)).collect()
    }

    fn for_each_open_file(&self, visit: impl FnMut(&ElfFile)) {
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
                    .extend(binary.open_files().flat_map(ElfFile::warnings));
            }
        }
    }
}

impl fmt::Debug for Binaries {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Binaries({})", lock(&self.known).by_handle.len())
    }
}

/// One mapped file, which is looked for on first use. A clone is another reference to it.
#[derive(Clone)]
pub struct Binary(Arc<Entry>);

struct Entry {
    identity: Identity,
    /// The identity with the last process to map the file, which is the likeliest to be alive.
    latest: Mutex<Option<Identity>>,
    handle: ModuleHandle,
    source: Arc<Source>,
    file: FileCell,
    debug_file: FileCell,
    foreign_file: OnceLock<Option<ForeignFile>>,
}

/// A file as it was found, and what is shared with all that have the same contents.
type FileCell = OnceLock<Option<(ElfFile, Arc<Opened>)>>;

impl Binary {
    /// A number that no other binary has: that of its handle.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.handle.id()
    }

    /// What was known of the file when it was first met.
    #[inline]
    pub fn identity(&self) -> &Identity {
        &self.0.identity
    }

    /// The handle to put in every mapping of the file.
    #[inline]
    pub fn handle(&self) -> &ModuleHandle {
        &self.0.handle
    }

    /// The ELF file. If it cannot be had, and is no [foreign file](Self::foreign_file) either,
    /// [`Binaries::problems`] says why.
    pub fn file(&self) -> Option<&ElfFile> {
        Some(&self.opened()?.0)
    }

    /// The file, if it is in the PE or the Mach-O format.
    pub fn foreign_file(&self) -> Option<&ForeignFile> {
        if let Some(Some(_)) = self.0.file.get() {
            return None;
        }
        let find = || self.0.source.finder.find_foreign(&self.latest());
        self.0.foreign_file.get_or_init(find).as_ref()
    }

    /// The module address at which this byte of the file is loaded, whatever its format.
    pub fn module_address_of(&self, file_offset: u64) -> Option<u64> {
        match self.file() {
            Some(file) => file.module_address_of(file_offset),
            None => self.foreign_file()?.module_address_of(file_offset),
        }
    }

    /// Whether the [`file`](Self::file) can be had. If not, no problem is reported.
    #[doc(hidden)]
    pub fn is_found(&self) -> bool {
        match self.0.file.get() {
            Some(file) => file.is_some(),
            None => self.find().is_ok(),
        }
    }

    /// The separate debug file, if there is one.
    pub fn debug_file(&self) -> Option<&ElfFile> {
        Some(&self.opened_debug()?.0)
    }

    /// Whether its file has been looked for and found.
    #[doc(hidden)]
    pub fn is_open(&self) -> bool {
        self.open_files().next().is_some()
    }

    /// Equal for two binaries whose files, and whose debug files, have the same contents. It looks
    /// for both. `None` if there is no file.
    #[doc(hidden)]
    pub fn contents_id(&self) -> Option<(usize, Option<usize>)> {
        let debug = self.opened_debug().map(|(_, debug)| debug.id);
        Some((self.opened()?.1.id, debug))
    }

    fn opened(&self) -> Option<&(ElfFile, Arc<Opened>)> {
        let fail = |attempts| {
            if self.foreign_file().is_none() {
                self.report(attempts);
            }
        };
        let find = || {
            let file = self.find().map_err(fail).ok()?;
            Some(self.0.source.files.add(file))
        };
        self.0.file.get_or_init(find).as_ref()
    }

    fn opened_debug(&self) -> Option<&(ElfFile, Arc<Opened>)> {
        let find = || {
            let file = self.file()?;
            let debug = self.0.source.finder.find_debug(&self.latest(), file)?;
            file.accepts_debug_file(&debug)
                .then(|| self.0.source.files.add(debug))
        };
        self.0.debug_file.get_or_init(find).as_ref()
    }

    /// A file that the DWARF of this binary, or of its debug file, refers to.
    #[doc(hidden)]
    pub fn linked_file(&self, link: &Link<'_>) -> Option<ElfFile> {
        self.0.source.finder.find_linked(&self.latest(), link)
    }

    /// Fills this part of the handle, or marks it absent.
    pub fn load(&self, part: Part) {
        if self.handle().is_filled(part) {
            return;
        }
        let module = self.opened().and_then(|(_, file)| match part {
            Part::Main => file.main(),
            Part::Debug => file.debug(self.opened_debug().map(|(_, debug)| &**debug)),
            _ => None,
        });
        let module = module.or_else(|| self.foreign_file()?.module(part));
        self.handle().fill(part, module);
    }

    fn open_files(&self) -> impl Iterator<Item = &ElfFile> {
        let files = [&self.0.file, &self.0.debug_file];
        files
            .into_iter()
            .filter_map(OnceLock::get)
            .flatten()
            .map(|(file, _)| file)
    }

    fn latest(&self) -> Identity {
        lock(&self.0.latest)
            .as_ref()
            .unwrap_or(self.identity())
            .clone()
    }

    /// The finder may be the user's, so what it gives is checked.
    fn find(&self) -> Result<ElfFile, Vec<Attempt>> {
        let file = self.0.source.finder.find(&self.latest())?;
        self.identity()
            .check(&file)
            .map_err(|reason| vec![Attempt::of_file(&file, &reason)])?;
        Ok(file)
    }

    /// Reports that the file, though it was found, has turned out to be another.
    pub(crate) fn refuse(&self, reason: &str) {
        self.report(
            self.file()
                .map(|file| Attempt::of_file(file, reason))
                .into_iter()
                .collect(),
        );
    }

    fn report(&self, attempts: Vec<Attempt>) {
        let mut problems = lock(&self.0.source.problems);
        // One file can be met under several identities.
        let is_told = |told: &Problem| {
            let (theirs, ours) = (&told.identity, self.identity());
            (theirs.path(), theirs.build_id(), &told.attempts)
                == (ours.path(), ours.build_id(), &attempts)
        };
        if problems.len() < MAX_PROBLEMS && !problems.iter().any(is_told) {
            problems.push(Problem {
                identity: self.identity().clone(),
                attempts,
            });
        }
    }
}

impl fmt::Debug for Binary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Binary({:?})",
            String::from_utf8_lossy(self.identity().path())
        )
    }
}
