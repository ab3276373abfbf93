//! Finding a binary's separate debug file.

use std::path::{Path, PathBuf};

use super::Search;
use super::search::by_build_id;
use crate::files::open::{host_path, resolve_within};
use crate::{BuildId, ElfFile, Identity};

pub(super) const SYSTEM_FOLDER: &str = "/usr/lib/debug";

impl Search {
    pub(super) fn debug_file(&self, identity: &Identity, file: &ElfFile) -> Option<ElfFile> {
        let link = file.debug_link();
        let open = |path: PathBuf| {
            let debug = ElfFile::load(&path, self.access).ok()?;
            // A build id settles it. The checksum reads the whole file, so it serves only without.
            let checked = || {
                link.as_ref()
                    .is_some_and(|(_, sum)| crc32fast::hash(debug.data()) == *sum)
            };
            let fits = file.accepts_debug_file(&debug) && (file.build_id().is_some() || checked());
            let debug = fits.then_some(debug)?;
            match debug.check_whole().and_then(|()| check_text(&debug, file)) {
                Ok(()) => adds_to(&debug, file).then_some(debug),
                // The search may come by the binary itself, whose flaws have been told.
                Err(_) if debug.path() == file.path() => None,
                Err(flaw) => {
                    file.warn(format_args!("not using {}: {flaw}", path.display()));
                    None
                }
            }
        };
        let roots = self.roots(identity);
        let by_id = || {
            self.places_by_id(file.build_id()?, &roots)
                .into_iter()
                .find_map(open)
        };
        let by_link = || {
            self.places_by_link(&link.as_ref()?.0, identity, file, &roots)
                .into_iter()
                .find_map(open)
        };
        let in_folders = || {
            let id = file.build_id()?;
            let mut paths = self
                .folders
                .iter()
                .chain(&self.debug_dirs)
                .flat_map(|folder| folder.with_build_id(id));
            paths.find_map(|path| open(path.to_owned()))
        };
        // A stripped copy may have been found first, with the original still where it was built.
        let original = || file.build_id().and_then(|_| open(identity.file_path()));
        by_id()
            .or_else(by_link)
            .or_else(in_folders)
            .or_else(original)
            .or_else(|| {
                let id = file.build_id().filter(|_| !has_dwarf(file))?;
                let debug = self.download_debug_file(id, file)?;
                let warn = |flaw| file.warn(format_args!("not using its download: {flaw}"));
                check_text(&debug, file).map_err(warn).ok().map(|()| debug)
            })
    }

    /// The file systems that may have a debug directory of their own.
    pub(super) fn roots(&self, identity: &Identity) -> Vec<PathBuf> {
        let process = identity.pid().map(|pid| format!("/proc/{pid}/root").into());
        self.symfs
            .iter()
            .cloned()
            .chain(["/".into()])
            .chain(process)
            .collect()
    }

    pub(super) fn places_by_id(&self, id: &BuildId, roots: &[PathBuf]) -> Vec<PathBuf> {
        let given = self
            .debug_dirs
            .iter()
            .map(|folder| by_build_id(folder.root(), id, ".debug"));
        let system = by_build_id(SYSTEM_FOLDER.as_ref(), id, ".debug");
        let system = roots
            .iter()
            .filter_map(|root| resolve_within(root, &system).ok());
        self.cache_entry(id, "debug")
            .into_iter()
            .chain(given)
            .chain(system)
            .collect()
    }

    /// The places of gdb's manual, "Debugging Information in Separate Files", and the given directories.
    fn places_by_link(
        &self,
        name: &[u8],
        identity: &Identity,
        file: &ElfFile,
        roots: &[PathBuf],
    ) -> Vec<PathBuf> {
        let (name, recorded) = (host_path(name), identity.file_path());
        let Some(name) = name.file_name() else {
            return Vec::new();
        };
        let beside = |binary: &Path| {
            [
                binary.with_file_name(name),
                binary.with_file_name(".debug").join(name),
            ]
        };
        let linked = recorded.with_file_name(name);
        let in_system = Path::new(SYSTEM_FOLDER).join(linked.strip_prefix("/").unwrap_or(&linked));

        let mut places: Vec<_> = file.path().into_iter().flat_map(beside).collect();
        for folder in self.debug_dirs.iter().chain(&self.folders) {
            places.extend(resolve_within(folder.root(), &linked));
            places.push(folder.root().join(name));
        }
        for root in roots {
            let paths = beside(&recorded).into_iter().chain([in_system.clone()]);
            places.extend(paths.filter_map(|path| resolve_within(root, &path).ok()));
        }
        places
    }

    #[cfg(not(feature = "debuginfod"))]
    pub(super) fn download_debug_file(&self, _id: &BuildId, _user: &ElfFile) -> Option<ElfFile> {
        None
    }

    /// Servers lack most binaries, so only a failure of another kind is a warning on `user`.
    #[cfg(feature = "debuginfod")]
    pub(super) fn download_debug_file(&self, id: &BuildId, user: &ElfFile) -> Option<ElfFile> {
        let check = |debug: &ElfFile| debug.check_build_id(id);
        let fetched = self.debuginfod.fetch(id, "debuginfo", self.access, &check);
        let tell = |failure: super::debuginfod::Failure| {
            for attempt in failure.attempts.iter().filter(|_| !failure.is_miss) {
                user.warn(format_args!("cannot download a debug file from {attempt}"));
            }
        };
        fetched.map_err(tell).ok()
    }
}

/// Tells the debug file of another program with the same build id. `patchelf` moves file offsets,
/// but leaves the addresses of code alone.
fn check_text(debug: &ElfFile, file: &ElfFile) -> Result<(), String> {
    let text = |file: &ElfFile| file.section_range(".text").filter(|text| !text.is_empty());
    match (text(debug), text(file)) {
        (Some(theirs), Some(ours)) if theirs != ours => {
            Err(format!("its .text is at {theirs:#x?}, not {ours:#x?}"))
        }
        _ => Ok(()),
    }
}

/// The binary itself has the right build id too, and is of no use as its own debug file.
fn adds_to(debug: &ElfFile, file: &ElfFile) -> bool {
    let has_symbols = |file: &ElfFile| file.symbols().next().is_some();
    debug.is_debug_only()
        || has_symbols(debug) && !has_symbols(file)
        || has_dwarf(debug) && !has_dwarf(file)
}

fn has_dwarf(file: &ElfFile) -> bool {
    [".debug_info", ".zdebug_info"]
        .iter()
        .any(|name| file.section_range(name).is_some())
}
