//! Finding a file that DWARF refers to: the shared file of `dwz`, a `.dwo` or a `.dwp`.

use std::fmt;
use std::path::{Path, PathBuf};

use super::Search;
use super::debug::SYSTEM_FOLDER;
use crate::files::open::{host_path, resolve_within};
use crate::{BuildId, ElfFile, Identity};

/// A reference from one file's DWARF to another file: the shared file of `dwz`, a `.dwo` or a `.dwp`.
#[derive(Clone, Copy)]
pub struct Link<'a> {
    /// The file that has the reference.
    pub holder: &'a ElfFile,
    /// The path as it is stored. A relative one counts from where the holder was when it was made.
    pub path: &'a [u8],
    /// The other file's build id, if the reference gives one.
    pub build_id: Option<&'a BuildId>,
    /// Whether a file is the one meant.
    pub accepts: &'a dyn Fn(&ElfFile) -> bool,
}

impl Link<'_> {
    /// Looks at the stored path, and for a file of that name beside the holder.
    fn follow(&self) -> Option<ElfFile> {
        let holder = self.holder.path().unwrap_or("".as_ref());
        let real = holder.canonicalize().unwrap_or_default();
        let mut places = self.as_seen_from(&real).chain(self.as_seen_from(holder));
        places.find_map(|path| self.open(&path))
    }

    fn as_seen_from(&self, holder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
        let path = host_path(self.path);
        let beside = path.file_name().map(|name| holder.with_file_name(name));
        let stored = holder.parent().unwrap_or(holder).join(path);
        [stored].into_iter().chain(beside)
    }

    fn open(&self, path: &Path) -> Option<ElfFile> {
        self.holder.open_alike(path).ok().filter(self.accepts)
    }
}

impl Search {
    pub(super) fn linked_file(&self, identity: &Identity, link: &Link<'_>) -> Option<ElfFile> {
        let (recorded, roots) = (identity.file_path(), self.roots(identity));
        let open = |path: PathBuf| link.open(&path);
        // The holder may be a copy in a cache. These are the places that it can have come from.
        let from_origin = || {
            let system = Path::new(SYSTEM_FOLDER);
            let origins = [
                recorded.clone(),
                recorded.with_file_name(".debug/file"),
                system.join(recorded.strip_prefix("/").unwrap_or(&recorded)),
                system.join(".build-id/00/file"),
            ];
            let paths = origins.iter().flat_map(|origin| link.as_seen_from(origin));
            let mut paths = paths.flat_map(|path| {
                let roots = roots.iter();
                roots.filter_map(move |root| resolve_within(root, &path).ok())
            });
            paths.find_map(open)
        };
        let by_id = || {
            let places = self.places_by_id(link.build_id?, &roots);
            places.into_iter().find_map(open)
        };
        let in_folders = || {
            let path = host_path(link.path);
            let mut folders = self.debug_dirs.iter().chain(&self.folders);
            folders.find_map(|folder| {
                let named = folder.named(path.file_name()?).iter();
                let of_build = link.build_id.into_iter();
                let of_build = of_build.flat_map(|id| folder.with_build_id(id));
                let mut paths = named.map(PathBuf::as_path).chain(of_build);
                paths.find_map(|path| link.open(path))
            })
        };
        link.follow()
            .or_else(from_origin)
            .or_else(by_id)
            .or_else(in_folders)
            .or_else(|| {
                self.download_debug_file(link.build_id?, link.holder)
                    .filter(link.accepts)
            })
    }
}

impl fmt::Debug for Link<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Link({:?})", String::from_utf8_lossy(self.path))
    }
}
