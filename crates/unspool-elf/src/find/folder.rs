//! A directory of binaries that the user gave, in any layout.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use walkdir::WalkDir;

use super::candidates::{Candidates, Trust};
use crate::{BuildId, ElfFile};

/// The entries of one directory, with those of its subfolders, that are looked at.
const MAX_ENTRIES: usize = 1_000_000;

/// Its files are listed, and later opened for their build ids, only when a lookup needs that.
#[derive(Debug)]
pub(super) struct Folder {
    root: PathBuf,
    max_entries: usize,
    names: OnceLock<HashMap<OsString, Vec<PathBuf>>>,
    /// By the first bytes of the build id, which padding and cutting leave alone.
    builds: OnceLock<HashMap<u64, Vec<(BuildId, PathBuf)>>>,
}

fn prefix(id: &BuildId) -> u64 {
    let bytes = id.as_bytes().iter().chain(&[0; 8]).take(8);
    bytes.fold(0, |prefix, &byte| prefix << 8 | u64::from(byte))
}

impl Folder {
    pub fn new(root: PathBuf) -> Self {
        Self {
            root,
            max_entries: MAX_ENTRIES,
            names: OnceLock::new(),
            builds: OnceLock::new(),
        }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn find_binary(&self, candidates: &mut Candidates<'_>) -> Option<ElfFile> {
        let recorded = candidates.identity.file_path();
        let Some(id) = candidates.identity.build_id() else {
            return self.by_name(&recorded, candidates);
        };
        // The usual case needs no listing.
        let named = recorded
            .file_name()
            .and_then(|name| candidates.path(&self.root.join(name), Trust::Given));
        named
            .or_else(|| {
                self.with_build_id(id)
                    .find_map(|path| candidates.path(path, Trust::Given))
            })
            .or_else(|| {
                candidates.refuse(self.root.display(), "it holds no binary with this build id");
                None
            })
    }

    /// The files of this name, at any depth.
    pub fn named(&self, name: &OsStr) -> &[PathBuf] {
        self.names().get(name).map_or(&[], Vec::as_slice)
    }

    /// The files of one build: the binary, its debug file, or both.
    pub fn with_build_id<'a>(&'a self, id: &'a BuildId) -> impl Iterator<Item = &'a Path> {
        let builds = self.builds.get_or_init(|| {
            let mut paths: Vec<_> = self.names().values().flatten().collect();
            paths.sort();
            let mut builds = HashMap::<_, Vec<_>>::new();
            for path in paths {
                if let Some(id) = ElfFile::open(path)
                    .ok()
                    .and_then(|file| file.build_id().cloned())
                {
                    builds
                        .entry(prefix(&id))
                        .or_default()
                        .push((id, path.clone()));
                }
            }
            builds
        });
        let candidates = builds.get(&prefix(id)).into_iter().flatten();
        candidates
            .filter(|(found, _)| found.matches(id))
            .map(|(_, path)| path.as_path())
    }

    /// Of the files with this name, takes the one whose path ends most like the recorded one, or
    /// failing that the least deep. It does not choose between different files that tie.
    fn by_name(&self, recorded: &Path, candidates: &mut Candidates<'_>) -> Option<ElfFile> {
        let name = recorded.file_name()?;
        let Some(paths) = self.names().get(name) else {
            return candidates.path(&self.root.join(name), Trust::Given);
        };
        let rank = |path: &Path| {
            let common = path
                .iter()
                .rev()
                .zip(recorded.iter().rev())
                .take_while(|(a, b)| a == b)
                .count();
            (Reverse(common), path.iter().count())
        };
        let mut paths: Vec<_> = paths.iter().map(|path| (rank(path), path)).collect();
        paths.sort();
        for equals in paths.chunk_by(|a, b| a.0 == b.0) {
            let files: Vec<_> = equals
                .iter()
                .filter_map(|(_, path)| candidates.path(path, Trust::Given))
                .collect();
            let Some((first, others)) = files.split_first() else {
                continue;
            };
            if others
                .iter()
                .all(|other| other.data()[..] == first.data()[..])
            {
                return Some(first.clone());
            }
            candidates.refuse(
                self.root.display(),
                "it holds different files of that name, and no build id tells them apart",
            );
            break;
        }
        None
    }

    fn names(&self) -> &HashMap<OsString, Vec<PathBuf>> {
        self.names.get_or_init(|| {
            let mut names = HashMap::<_, Vec<_>>::new();
            let entries = WalkDir::new(&self.root)
                .into_iter()
                .take(self.max_entries)
                .flatten();
            for entry in entries.filter(|entry| !entry.file_type().is_dir()) {
                names
                    .entry(entry.file_name().to_owned())
                    .or_default()
                    .push(entry.into_path());
            }
            names
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_so_many_entries_are_listed() {
        let root = tempfile::tempdir().unwrap();
        for name in ["a", "b", "c", "d"] {
            std::fs::write(root.path().join(name), "").unwrap();
        }
        // The root is an entry too.
        let folder = Folder {
            max_entries: 3,
            ..Folder::new(root.path().into())
        };
        assert_eq!(folder.names().len(), 2);
    }
}
