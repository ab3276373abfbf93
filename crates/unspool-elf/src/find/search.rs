//! The standard finder: its options, and the order of the places.

use std::path::{Path, PathBuf};
use std::sync::Arc;

#[cfg(feature = "debuginfod")]
use super::debuginfod::Debuginfod;
use super::folder::Folder;
use super::hunt::{Hunt, Trust};
use super::{Attempt, Finder, vdso};
use crate::open::Access;
use crate::{BuildId, ElfFile, Identity};

/// The standard [`Finder`]. It looks in perf's build-id cache, the folders that you give, the
/// recorded path, the live process and debuginfod, and takes the first file that fits.
#[derive(Clone, Debug)]
#[must_use]
pub struct Search {
    cache: Option<PathBuf>,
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
            symfs: None,
            folders: Vec::new(),
            debug_dirs: Vec::new(),
            access: Access::Map,
            #[cfg(feature = "debuginfod")]
            debuginfod: Debuginfod::default(),
        }
    }

    /// Like [`new`](Self::new), but also follows `PERF_BUILDID_DIR` and, with the `debuginfod`
    /// feature, `DEBUGINFOD_URLS`, `DEBUGINFOD_CACHE_PATH`, `DEBUGINFOD_TIMEOUT`,
    /// `DEBUGINFOD_MAXTIME` and `DEBUGINFOD_MAXSIZE`.
    pub fn from_env() -> Self {
        let search = Self {
            #[cfg(feature = "debuginfod")]
            debuginfod: Debuginfod::from_env(),
            ..Self::new()
        };
        match std::env::var_os("PERF_BUILDID_DIR") {
            Some(folder) if !folder.is_empty() => search.buildid_dir(folder),
            _ => search,
        }
    }

    /// Takes the build-id cache from this folder, which may be an unpacked `perf archive`.
    pub fn buildid_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.cache = Some(folder.into());
        self
    }

    /// Looks for recorded paths under this copy of the recorded machine's root. No path and no
    /// symbolic link leads out of it.
    pub fn symfs(mut self, root: impl Into<PathBuf>) -> Self {
        self.symfs = Some(root.into());
        self
    }

    /// Adds a folder that holds binaries at any depth. They are found by build id, else by name.
    pub fn binaries(mut self, folder: impl Into<PathBuf>) -> Self {
        self.folders.push(Arc::new(Folder::new(folder.into())));
        self
    }

    /// Adds a folder of debug files, laid out like `/usr/lib/debug` or in any other way.
    pub fn debug_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.debug_dirs.push(Arc::new(Folder::new(folder.into())));
        self
    }

    /// Copies files into memory in place of mapping them, so that nothing done to one later can
    /// harm this process. See [`ElfFile::open`].
    pub fn copy_files(mut self, copy: bool) -> Self {
        self.access = if copy { Access::Copy } else { Access::Map };
        self
    }

    /// The file that the build-id cache holds for a build under `name`, such as `kallsyms`.
    #[doc(hidden)]
    pub fn cached(&self, id: &BuildId, name: &str) -> Option<PathBuf> {
        Some(self.cache_entry(id, name)?).filter(|path| path.is_file())
    }

    /// What [`copy_files`](Self::copy_files) was given.
    #[doc(hidden)]
    pub fn copies_files(&self) -> bool {
        self.access == Access::Copy
    }

    /// Where the cache has or would have it. An entry links to a folder of files, or in the layout
    /// of perf before 4.8, to the one file.
    pub(super) fn cache_entry(&self, id: &BuildId, name: &str) -> Option<PathBuf> {
        let entry = by_build_id(self.cache.as_ref()?, id, "");
        Some(if entry.is_dir() {
            entry.join(name)
        } else {
            entry
        })
    }

    fn hunt(&self, hunt: &mut Hunt<'_>) -> Option<ElfFile> {
        let identity = hunt.identity;
        let name = if identity.is_vdso() { "vdso" } else { "elf" };
        let cached = identity
            .build_id()
            .and_then(|id| self.cache_entry(id, name));
        cached
            .and_then(|path| hunt.path(&path, Trust::Given))
            .or_else(|| {
                self.folders
                    .iter()
                    .find_map(|folder| folder.find_binary(hunt))
            })
            .or_else(|| {
                if identity.is_vdso() {
                    vdso::own(hunt)
                } else {
                    self.by_path(hunt)
                }
            })
            .or_else(|| self.download(hunt))
    }

    fn by_path(&self, hunt: &mut Hunt<'_>) -> Option<ElfFile> {
        let path = hunt.identity.file_path();
        if let Some(root) = &self.symfs {
            // This machine's file of that name is probably another, so it needs proof.
            return hunt
                .within(root, &path, Trust::Given)
                .or_else(|| hunt.path(&path, Trust::IfProven))
                .or_else(|| hunt.live_process());
        }
        // A container has its own file at the same path, so its process comes before a guess.
        hunt.path(&path, Trust::IfProven)
            .or_else(|| hunt.live_process())
            .or_else(|| hunt.path(&path, Trust::UnlessReplaced))
    }

    #[cfg(not(feature = "debuginfod"))]
    fn download(&self, _hunt: &mut Hunt<'_>) -> Option<ElfFile> {
        None
    }

    #[cfg(feature = "debuginfod")]
    fn download(&self, hunt: &mut Hunt<'_>) -> Option<ElfFile> {
        let identity = hunt.identity;
        let check = |file: &ElfFile| identity.check(file);
        self.debuginfod.fetch(
            identity.build_id()?,
            "executable",
            self.access,
            &check,
            &mut hunt.attempts,
        )
    }
}

/// `folder/.build-id/ab/cdef…`, under whichever spelling of the id exists.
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
        let mut hunt = Hunt {
            identity,
            access: self.access,
            attempts: Vec::new(),
        };
        self.hunt(&mut hunt).ok_or(hunt.attempts)
    }

    fn find_debug(&self, identity: &Identity, file: &ElfFile) -> Option<ElfFile> {
        self.debug_file(identity, file)
    }
}
