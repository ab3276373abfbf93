//! One mapped file, which is looked for when it is first needed.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use unspool::internal::Check;
use unspool::{ModuleHandle, Part};

use super::opened::{OpenFiles, Opened};
use super::problem::Problem;
use crate::files::lock;
use crate::files::mapped::with_sigbus_unblocked;
use crate::{Attempt, BinaryFile, ElfFile, Finder, Identity, Link};

/// The problems that are kept until they are taken.
pub(super) const MAX_PROBLEMS: usize = 10_000;

/// What the binaries of one set share.
pub(super) struct Source {
    pub finder: Box<dyn Finder>,
    pub problems: Mutex<Vec<Problem>>,
    pub files: Arc<OpenFiles>,
}

impl Source {
    pub fn new(finder: impl Finder + 'static) -> Arc<Self> {
        Arc::new(Self {
            finder: Box::new(finder),
            problems: Mutex::default(),
            files: Arc::default(),
        })
    }
}

/// One mapped file of any format, which is looked for on first use. A clone is another reference to it.
#[derive(Clone)]
pub struct Binary(Arc<Entry>);

struct Entry {
    identity: Identity,
    /// The identity with the last process to map the file, which is the likeliest to be alive.
    latest: Mutex<Option<Identity>>,
    /// Whether `is_found` has failed since `latest` changed.
    is_missed: AtomicBool,
    handle: ModuleHandle,
    source: Arc<Source>,
    file: OnceLock<Option<Found>>,
    debug_file: OnceLock<Option<Found>>,
}

/// A file as it was found, and what is shared with all that have the same contents.
type Found = (BinaryFile, Arc<Opened>);

/// Equal for two binaries whose files, and whose debug files, have the same contents. What is made from
/// those can be kept under it, once for all their paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ContentsId(usize, Option<usize>);

impl Binary {
    pub(super) fn new(identity: Identity, source: Arc<Source>) -> Self {
        Self(Arc::new(Entry {
            identity,
            latest: Mutex::default(),
            is_missed: AtomicBool::new(false),
            handle: ModuleHandle::new(),
            source,
            file: OnceLock::new(),
            debug_file: OnceLock::new(),
        }))
    }

    /// The binary of a file that is already open, in no set. `finder` looks for its debug files.
    pub fn of_file(
        identity: Identity,
        file: impl Into<BinaryFile>,
        finder: impl Finder + 'static,
    ) -> Self {
        let binary = Self::new(identity, Source::new(finder));
        binary.keep(file.into());
        binary
    }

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

    /// The file. If it cannot be had, [`Binaries::problems`](super::Binaries::problems) says why.
    pub fn contents(&self) -> Option<&BinaryFile> {
        Some(&self.opened()?.0)
    }

    /// The [`contents`](Self::contents), if they are in the ELF format.
    pub fn file(&self) -> Option<&ElfFile> {
        self.contents()?.as_elf()
    }

    /// The separate debug file, if there is one.
    pub fn debug_file(&self) -> Option<&ElfFile> {
        self.opened_debug()?.0.as_elf()
    }

    /// A file that the DWARF of this binary, or of its debug file, refers to.
    pub fn linked_file(&self, link: &Link<'_>) -> Option<ElfFile> {
        self.0.source.finder.find_linked(&self.latest(), link)
    }

    /// The module address at which this byte of the file is loaded.
    pub fn module_address_of(&self, file_offset: u64) -> Option<u64> {
        self.contents()?.module_address_of(file_offset)
    }

    /// Looks for the file, and says whether it can be had. If not, no problem is reported: this is for a
    /// mapping that may be of no binary at all.
    pub fn is_found(&self) -> bool {
        if self.0.file.get().is_none() && !self.0.is_missed.load(Relaxed) {
            match self.find() {
                Ok(file) => self.keep(file),
                Err(_) => self.0.is_missed.store(true, Relaxed),
            }
        }
        self.is_open()
    }

    /// Whether the file has been looked for and found.
    pub fn is_open(&self) -> bool {
        matches!(self.0.file.get(), Some(Some(_)))
    }

    /// Looks for the file and the debug file, and identifies their contents. `None` if there is no file.
    pub fn contents_id(&self) -> Option<ContentsId> {
        let debug = self.opened_debug().map(|(_, debug)| debug.id);
        Some(ContentsId(self.opened()?.1.id, debug))
    }

    /// Fills this part of the handle, or marks it absent.
    pub fn load(&self, part: Part) {
        if self.handle().is_filled(part) {
            return;
        }
        let module = || {
            self.opened().and_then(|(_, file)| {
                let debug = (part == Part::Debug).then(|| self.opened_debug()).flatten();
                let module = file.module(part, debug.map(|(_, debug)| &**debug));
                match debug {
                    Some((debug, _)) if debug.data().has_changed(Check::Now) => {
                        file.module(part, None)
                    }
                    _ => module,
                }
            })
        };
        self.handle().fill(part, with_sigbus_unblocked(module));
    }

    fn keep(&self, file: BinaryFile) {
        let add = || Some(self.0.source.files.add(file));
        self.0.file.get_or_init(add);
    }

    fn opened(&self) -> Option<&Found> {
        let find = || {
            let file = self.find().map_err(|tried| self.report(tried)).ok()?;
            Some(self.0.source.files.add(file))
        };
        self.0.file.get_or_init(find).as_ref()
    }

    fn opened_debug(&self) -> Option<&Found> {
        let find = || {
            let file = self.file()?;
            let debug = self.0.source.finder.find_debug(&self.latest(), file)?;
            file.accepts_debug_file(&debug)
                .then(|| self.0.source.files.add(debug.into()))
        };
        self.0.debug_file.get_or_init(find).as_ref()
    }

    pub(super) fn open_files(&self) -> impl Iterator<Item = &BinaryFile> {
        let cells = [&self.0.file, &self.0.debug_file].into_iter();
        let found = cells.filter_map(OnceLock::get).flatten();
        found.map(|(file, _)| file)
    }

    /// Takes the process of another mapping as the one through which to look for the file.
    pub(super) fn note_mapped_again(&self, mut identity: Identity) {
        if identity.process.is_some() && self.0.file.get().is_none() {
            identity.mapping = self.identity().mapping.clone();
            let mut latest = lock(&self.0.latest);
            if identity.pid() != latest.as_ref().unwrap_or(self.identity()).pid() {
                self.0.is_missed.store(false, Relaxed);
            }
            *latest = Some(identity);
        }
    }

    fn latest(&self) -> Identity {
        let latest = lock(&self.0.latest);
        latest.as_ref().unwrap_or(self.identity()).clone()
    }

    /// The finder may be the user's, so what it gives is checked.
    fn find(&self) -> Result<BinaryFile, Vec<Attempt>> {
        let file = self.0.source.finder.find_any(&self.latest())?;
        let refusal = |reason: String| vec![Attempt::of_file(file.as_elf(), &reason)];
        self.identity().check_binary(&file).map_err(refusal)?;
        Ok(file)
    }

    /// Reports that the file, though it was found, has turned out to be another.
    pub(crate) fn refuse(&self, reason: &str) {
        self.report(Vec::from_iter(
            self.file().map(|file| Attempt::of_file(file, reason)),
        ));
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
        let path = String::from_utf8_lossy(self.identity().path());
        write!(f, "Binary({path:?})")
    }
}
