//! Adding to perf's build-id cache, where perf, hotspot and unspool look for a recording's binaries:
//!
//! ```text
//! ~/.debug/usr/bin/app/0123abcd/elf                   also `debug`, `vdso` or `kallsyms`
//! ~/.debug/.build-id/01/23abcd -> ../../usr/bin/app/0123abcd
//! ```
//!
//! perf makes hard links, through which a `cp` over the program also overwrites the cache. We make copies,
//! which share their blocks with the original where the file system can do that.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Component, Path, PathBuf};

use tempfile::NamedTempFile;
use unspool_elf::{BuildId, ElfFile};

use super::system;

/// The room that a copy must leave on its disk, which may be the program's too. A small one must stay half empty.
const SPARE_BYTES: u64 = 256 << 20;
/// perf's `BUILD_ID_SIZE`. It cuts a longer id.
const MAX_ID: usize = 20;

pub struct Cache {
    pub folder: PathBuf,
}

/// A file of the cache. No one writes to it, so it is safe to map.
pub struct Kept {
    pub file: ElfFile,
    /// The id that it is kept under, if that cannot be its build id.
    pub copy: Option<BuildId>,
}

impl Cache {
    fn link(&self, id: &BuildId) -> PathBuf {
        let hex = hex(id);
        let (head, tail) = hex.split_at(hex.len().min(2));
        self.folder.join(".build-id").join(head).join(tail)
    }

    pub fn path(&self, id: &BuildId, name: &str) -> PathBuf {
        self.link(id).join(name)
    }

    fn is_hard_link(&self, id: &BuildId, name: &str) -> bool {
        fs::metadata(self.path(id, name)).is_ok_and(|file| file.nlink() > 1)
    }

    /// The file of this build, if it is whole and still has that id.
    pub fn open(&self, id: &BuildId, name: &str) -> Option<ElfFile> {
        let file = match self.is_hard_link(id, name) {
            true => ElfFile::read(self.path(id, name)),
            false => ElfFile::open(self.path(id, name)),
        };
        let has_id = |file: &ElfFile| file.build_id().is_some_and(|it| it.matches(id));
        file.ok()
            .filter(|file| has_id(file) && file.check_whole().is_ok())
    }

    /// Keeps a file that claims this build id, unless the copy turns out not to be `wanted`.
    pub fn keep_file(
        &self,
        original: &File,
        (path, id, name): (&[u8], &BuildId, &str),
        wanted: impl Fn(&ElfFile) -> bool,
    ) -> io::Result<Option<Kept>> {
        let metadata = original.metadata()?;
        // A copy has the time of its original, so that the next recording need not read either.
        let stamp = |file: &Metadata| (file.len(), file.modified().ok());
        let is_copy = |kept: Metadata| kept.nlink() == 1 && stamp(&kept) == stamp(&metadata);
        if fs::metadata(self.path(id, name)).is_ok_and(is_copy)
            && let Some(file) = self.open(id, name).filter(&wanted)
        {
            return Ok(Some(Kept { file, copy: None }));
        }
        let staged = self.stage(original, metadata.len())?;
        staged.as_file().set_modified(metadata.modified()?)?;
        match ElfFile::open(staged.path()) {
            Ok(file) if wanted(&file) && file.check_whole().is_ok() => {
                self.admit(&file, Some(staged), path, name).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Keeps a file that has been read into memory.
    pub fn keep_bytes(&self, file: &ElfFile, path: &[u8], name: &str) -> io::Result<Kept> {
        self.admit(file, None, path, name)
    }

    /// Keeps a binary in another format, and gives the hash that it is kept under.
    pub fn keep_foreign(&self, contents: &[u8], path: &[u8]) -> io::Result<BuildId> {
        let (id, size) = (hash(contents), contents.len() as u64);
        if !fs::metadata(self.path(&id, "elf")).is_ok_and(|kept| kept.len() == size) {
            self.place(self.stage(contents, size)?, path, &id, "elf")?;
        }
        Ok(id)
    }

    /// A build id may be missing, and some build systems give every program the same one. Such a file is
    /// kept under a hash of its contents.
    fn admit(
        &self,
        new: &ElfFile,
        staged: Option<NamedTempFile>,
        path: &[u8],
        name: &str,
    ) -> io::Result<Kept> {
        let old = new.build_id().and_then(|id| self.open(id, name));
        let has_other_code =
            |old: &ElfFile| old.section(".text").as_deref() != new.section(".text").as_deref();
        let own_id = new
            .build_id()
            .filter(|_| !old.as_ref().is_some_and(has_other_code));
        let id = own_id.cloned().unwrap_or_else(|| hash(new.data()));
        let copy = own_id.is_none().then(|| id.clone());
        let old = match own_id {
            Some(_) => old,
            None => ElfFile::open(self.path(&id, name)).ok(),
        };
        // Of one build, the larger file is the one that has not been stripped.
        let is_better = |old: &ElfFile| match old.data().len().cmp(&new.data().len()) {
            std::cmp::Ordering::Equal => staged.is_none() && !self.is_hard_link(&id, name),
            order => order.is_gt(),
        };
        if let Some(file) = old.filter(is_better) {
            return Ok(Kept { file, copy });
        }
        let staged = match staged {
            Some(staged) => staged,
            None => self.stage(&new.data()[..], new.data().len() as u64)?,
        };
        self.place(staged, path, &id, name)?;
        let file = ElfFile::open(self.path(&id, name)).map_err(io::Error::other)?;
        Ok(Kept { file, copy })
    }

    /// Copies a file of about this size to a temporary one, which is deleted unless it is [placed](Self::place).
    pub fn stage(&self, mut contents: impl Read, size: u64) -> io::Result<NamedTempFile> {
        fs::create_dir_all(&self.folder)?;
        // Its error would name a file that the user has never heard of.
        let mut staged = NamedTempFile::new_in(&self.folder).map_err(|error| error.kind())?;
        let [free, whole] = system::free_space(staged.as_file())?;
        // Some file systems state no size.
        if whole != 0 && free < size.saturating_add(SPARE_BYTES.min(whole / 2)) {
            return Err(io::Error::other("its disk is nearly full"));
        }
        io::copy(&mut contents, staged.as_file_mut())?;
        Ok(staged)
    }

    /// Makes it the build's file of this name, in one step. `path` is the one in the recording.
    pub fn place(
        &self,
        staged: NamedTempFile,
        path: &[u8],
        id: &BuildId,
        name: &str,
    ) -> io::Result<()> {
        let link = self.link(id);
        if !link.is_dir() {
            let path = Path::new(OsStr::from_bytes(path)).components();
            let folder: PathBuf = path
                .filter(|it| matches!(it, Component::Normal(_)))
                .collect();
            let folder = folder.join(hex(id));
            fs::create_dir_all(self.folder.join(&folder))?;
            fs::create_dir_all(link.with_file_name(""))?;
            let _ = fs::remove_file(&link);
            // Another recorder may have been faster.
            if let Err(error) = symlink(Path::new("../..").join(folder), &link)
                && !link.is_dir()
            {
                return Err(error);
            }
        }
        staged.persist(link.join(name))?;
        Ok(())
    }
}

fn hex(id: &BuildId) -> String {
    let bytes = id.as_bytes();
    BuildId::new(&bytes[..bytes.len().min(MAX_ID)]).to_string()
}

fn hash(contents: &[u8]) -> BuildId {
    let mut hasher = DefaultHasher::new();
    hasher.write(contents);
    BuildId::new(
        &[
            hasher.finish().to_be_bytes(),
            (contents.len() as u64).to_be_bytes(),
        ]
        .concat(),
    )
}
