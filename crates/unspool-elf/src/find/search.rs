//! The standard finder: its options, and the order of the places.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use unspool::Bytes;

use super::candidates::{Candidates, Trust};
#[cfg(feature = "debuginfod")]
use super::debuginfod::Debuginfod;
use super::folder::Folder;
use super::{Attempt, Finder, Link, memory, perfconfig, vdso};
use crate::files::open::{Access, contents};
use crate::{BinaryFile, BuildId, ElfFile, Error, Identity};

/// How much of each code segment is compared, to tell two programs with one build id apart.
const COMPARED_CODE: u64 = 64 << 10;

/// The standard [`Finder`]. It looks in perf's build-id cache, the directories that you give, the
/// recorded path, the live process and debuginfod, and takes the first file that fits.
#[derive(Clone, Debug)]
#[must_use]
pub struct Search {
    pub(super) cache: Option<PathBuf>,
    /// Whether the cache was named for this recording, and is not just this machine's own.
    pub(super) is_cache_given: bool,
    pub(super) symfs: Option<PathBuf>,
    pub(super) folders: Vec<Arc<Folder>>,
    pub(super) debug_dirs: Vec<Arc<Folder>>,
    pub(super) access: Access,
    #[cfg(feature = "debuginfod")]
    pub(super) debuginfod: Debuginfod,
}

impl Search {
    /// A search of this machine alone, with the build-id cache in `~/.debug`.
    pub fn new() -> Self {
        Self {
            cache: std::env::home_dir().map(|home| home.join(".debug")),
            is_cache_given: false,
            symfs: None,
            folders: Vec::new(),
            debug_dirs: Vec::new(),
            access: Access::Map,
            #[cfg(feature = "debuginfod")]
            debuginfod: Debuginfod::default(),
        }
    }

    /// Like [`new`](Self::new), but also follows `PERF_BUILDID_DIR`, `buildid.dir` in perf's
    /// configuration and, with the `debuginfod` feature, the variables of
    /// debuginfod-client-config(7) and those that name proxies.
    pub fn from_env() -> Self {
        let default = Self::new();
        let named = std::env::var_os("PERF_BUILDID_DIR").filter(|folder| !folder.is_empty());
        Self {
            cache: named
                .map(PathBuf::from)
                .or_else(perfconfig::buildid_dir)
                .or(default.cache),
            #[cfg(feature = "debuginfod")]
            debuginfod: Debuginfod::from_env(),
            ..default
        }
    }

    /// Takes the build-id cache from this directory, which may be an unpacked `perf archive`.
    pub fn buildid_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.cache = Some(folder.into());
        self.is_cache_given = true;
        self
    }

    /// Looks for recorded paths under this copy of the recorded machine's root. No path and no
    /// symbolic link leads out of it.
    pub fn symfs(mut self, root: impl Into<PathBuf>) -> Self {
        self.symfs = Some(root.into());
        self
    }

    /// Adds a directory that holds binaries at any depth. They are found by build id, else by name.
    pub fn binaries(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folders.push(Arc::new(Folder::new(folder.into())));
        self
    }

    /// Adds a directory of debug files, laid out like `/usr/lib/debug` or in any other way.
    pub fn debug_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.debug_dirs.push(Arc::new(Folder::new(folder.into())));
        self
    }

    /// Copies files into memory in place of mapping them. One that is overwritten later then still gives its
    /// frames and names, and no handler for `SIGBUS` is installed. See [`ElfFile::open`].
    pub fn copy_files(mut self, copy: bool) -> Self {
        self.access = if copy { Access::Copy } else { Access::Map };
        self
    }

    /// The directory of the build-id cache, if there is one.
    pub fn cache_dir(&self) -> Option<&Path> {
        self.cache.as_deref()
    }

    /// The file that the build-id cache holds for a build under `name`, such as `kallsyms`.
    pub fn cached(&self, id: &BuildId, name: &str) -> Option<PathBuf> {
        Some(self.cache_entry(id, name)?).filter(|path| path.is_file())
    }

    /// Opens the binary at a path, as [`BinaryFile::open_all`] does, and finds its debug file.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Vec<BinaryFile>, Error> {
        let path = path.as_ref();
        let real = path.canonicalize().unwrap_or(path.to_owned());
        let identity = Identity::new(real.as_os_str().as_encoded_bytes());
        let complete = |file: BinaryFile| {
            let debug_file = file
                .as_elf()
                .and_then(|elf| self.debug_file(&identity, elf));
            file.with_debug_file(debug_file.as_ref())
        };
        let files = BinaryFile::load(path, self.access)?;
        Ok(files.into_iter().map(complete).collect())
    }

    /// The contents of a regular file, mapped or [copied](Self::copy_files) as a binary would be.
    pub fn read(&self, file: &File) -> io::Result<Bytes> {
        Ok(contents(file, None, self.access)?.0)
    }

    /// Where the cache has or would have it. An entry links to a directory of files, or in the layout
    /// of perf before 4.8, to the one file.
    pub(super) fn cache_entry(&self, id: &BuildId, name: &str) -> Option<PathBuf> {
        let entry = by_build_id(self.cache.as_ref()?, id, "");
        Some(if entry.is_dir() {
            entry.join(name)
        } else {
            entry
        })
    }

    /// The ELF file or the places that were tried, and the PE or Mach-O file that was met there.
    fn search(&self, identity: &Identity) -> (Result<ElfFile, Vec<Attempt>>, Option<BinaryFile>) {
        let mut candidates = Candidates::new(identity, self.access);
        let mut found = self.try_places(&mut candidates);
        let foreign = candidates.foreign.take();
        if found.is_none() && foreign.is_none() {
            found = self.download(&mut candidates);
            if found.is_none() && !identity.is_vdso() {
                found = memory::of_process(&mut candidates);
            }
        }
        (candidates.finish(found), foreign)
    }

    fn try_places(&self, candidates: &mut Candidates<'_>) -> Option<ElfFile> {
        let identity = candidates.identity;
        let name = if identity.is_vdso() { "vdso" } else { "elf" };
        let cached = (identity.key.copy.as_ref())
            .or(identity.build_id())
            .and_then(|id| self.cache_entry(id, name));
        let cached = cached.and_then(|path| candidates.path(&path, Trust::Given));
        let is_cached = cached.is_some();
        cached
            .or_else(|| {
                self.folders
                    .iter()
                    .find_map(|folder| folder.find_binary(candidates))
            })
            .map(|copy| self.copy_or_original(candidates, copy, is_cached))
            .or_else(|| {
                if identity.is_vdso() {
                    vdso::own(candidates)
                        .or_else(|| memory::of_process(candidates))
                        .or_else(|| vdso::cached(self, candidates))
                } else {
                    self.by_path(candidates)
                }
            })
    }

    /// Two small programs with one build id can fit the same mapping. If the file at the recorded
    /// path has other code than the copy, it wins where it is the recorded inode, or where perf
    /// cached the copy from another path.
    fn copy_or_original(
        &self,
        candidates: &mut Candidates<'_>,
        copy: ElfFile,
        is_cached: bool,
    ) -> ElfFile {
        let identity = candidates.identity;
        let has_id =
            identity.build_id().is_some() && !identity.is_vdso() && identity.key.copy.is_none();
        let original = has_id.then(|| candidates.at_recorded_path()).flatten();
        let Some((original, is_proven)) = original.filter(|(file, _)| !has_same_code(file, &copy))
        else {
            return copy;
        };
        let recorded = identity.file_path();
        // An entry is `<cache>/<path>/<build id>/elf`.
        let real = copy.path().and_then(|path| path.canonicalize().ok());
        let is_from_there = real.is_some_and(|real| {
            let path = recorded.strip_prefix("/").unwrap_or(&recorded);
            real.ancestors().any(|folder| folder.ends_with(path))
        });
        const FLAW: &str = "it has the same build id, but other code";
        if (is_proven || is_cached && !is_from_there && self.symfs.is_none())
            && let Some(original) = candidates.path(&recorded, Trust::Given)
        {
            candidates.pass_over(&copy, FLAW);
            return original;
        }
        candidates.pass_over(&original, FLAW);
        copy
    }

    fn by_path(&self, candidates: &mut Candidates<'_>) -> Option<ElfFile> {
        let path = candidates.identity.file_path();
        if let Some(root) = &self.symfs {
            // This machine's file of that name is probably another, so it needs proof.
            return candidates
                .within(root, &path, Trust::Given)
                .or_else(|| candidates.path(&path, Trust::IfProven))
                .or_else(|| candidates.live_process());
        }
        // A container has its own file at the same path, so its process comes before a guess.
        candidates
            .path(&path, Trust::IfProven)
            .or_else(|| candidates.live_process())
            .or_else(|| candidates.path(&path, Trust::UnlessReplaced))
    }

    #[cfg(not(feature = "debuginfod"))]
    fn download(&self, _hunt: &mut Candidates<'_>) -> Option<ElfFile> {
        None
    }

    #[cfg(feature = "debuginfod")]
    fn download(&self, candidates: &mut Candidates<'_>) -> Option<ElfFile> {
        let identity = candidates.identity;
        let check = |file: &ElfFile| identity.check_kind(file);
        let id = identity.build_id()?;
        let fetched = self.debuginfod.fetch(id, "executable", self.access, &check);
        let judged = fetched
            .map_err(|failure| failure.attempts)
            .and_then(|file| {
                let refusal = |reason: String| vec![Attempt::of_file(&file, &reason)];
                candidates.judge(file.clone(), false).map_err(refusal)
            });
        judged
            .map_err(|attempts| candidates.attempts.extend(attempts))
            .ok()
    }
}

fn has_same_code(a: &ElfFile, b: &ElfFile) -> bool {
    /// A segment may begin with the ELF header, which `strip` changes.
    const HEADER: u64 = 64;
    let segments = a.code_segments();
    segments == b.code_segments()
        && segments.iter().all(|&[offset, _, size]| {
            let size = size.saturating_sub(HEADER * u64::from(offset == 0));
            let (start, size) = (offset.max(HEADER), size.min(COMPARED_CODE));
            a.span(start, size) == b.span(start, size)
        })
}

/// `directory/.build-id/ab/cdef…`, under whichever spelling of the id exists.
pub(super) fn by_build_id(folder: &Path, id: &BuildId, suffix: &str) -> PathBuf {
    let path = |hex: &str| {
        let (head, tail) = hex.split_at(hex.len().min(2));
        folder
            .join(".build-id")
            .join(head)
            .join(format!("{tail}{suffix}"))
    };
    let mut paths = id.spellings().into_iter().map(|hex| path(&hex));
    paths
        .find(|path| path.exists())
        .unwrap_or_else(|| path(&id.to_string()))
}

impl Default for Search {
    fn default() -> Self {
        Self::new()
    }
}

impl Finder for Search {
    fn find(&self, identity: &Identity) -> Result<ElfFile, Vec<Attempt>> {
        self.search(identity).0
    }

    fn find_data(&self, identity: &Identity) -> Result<PathBuf, Vec<Attempt>> {
        self.data_file(identity)
    }

    fn find_debug(&self, identity: &Identity, file: &ElfFile) -> Option<ElfFile> {
        self.debug_file(identity, file)
    }

    fn find_any(&self, identity: &Identity) -> Result<BinaryFile, Vec<Attempt>> {
        let (elf, foreign) = self.search(identity);
        elf.map(BinaryFile::from)
            .or_else(|tried| foreign.ok_or(tried))
    }

    fn find_linked(&self, identity: &Identity, link: &Link<'_>) -> Option<ElfFile> {
        self.linked_file(identity, link)
    }
}
