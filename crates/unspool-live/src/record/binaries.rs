//! Finding the binaries of processes that are gone, and keeping those that no later reader could find.
//!
//! A process in a container may live for less than a round, and its files are seen only through
//! `/proc/PID/root` of a process that is still there. So the recorder holds on to each root that it sees.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use unspool::Bytes;
use unspool_elf::{Attempt, BinaryFile, BuildId, ElfFile, Finder, Identity, Link, Search};

const MAX_ROOTS: usize = 64;
/// Holding a root keeps its mounts busy, so it is let go this long after its processes.
const ROOT_LIFE: Duration = Duration::from_secs(2);
/// Of the files that stacks have reached. Past it they are not listed or kept.
const MAX_FOUND: usize = 8192;

pub struct Files {
    search: Search,
    own_root: Option<RootId>,
    roots: Mutex<Vec<Root>>,
    found: Mutex<Vec<Found>>,
}

/// The inode of the mount namespace, and the device and inode of the root folder.
type RootId = [u64; 3];

struct Root {
    id: RootId,
    /// The first process that was seen in it, which is likely to stay longest.
    pid: u32,
    seen: Instant,
    folder: File,
    /// Without this the mounts under the folder would go with the last process.
    _namespace: File,
}

pub struct Found {
    pub path: Vec<u8>,
    pub id: BuildId,
    /// Whether the kernel gave the id with the mapping.
    pub is_recorded: bool,
    data: Bytes,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn root_id(process: impl std::fmt::Display) -> Option<RootId> {
    let metadata = |name| fs::metadata(format!("/proc/{process}/{name}")).ok();
    let (namespace, folder) = (metadata("ns/mnt")?, metadata("root")?);
    Some([namespace.ino(), folder.dev(), folder.ino()])
}

impl Files {
    pub fn new(search: Search) -> Self {
        Self {
            search,
            own_root: root_id("self"),
            roots: Mutex::default(),
            found: Mutex::default(),
        }
    }

    /// Holds the root of a process, if it has one of its own.
    pub fn note_process(&self, pid: u32) {
        let Some(id) = root_id(pid).filter(|&id| Some(id) != self.own_root) else {
            return;
        };
        let (mut roots, seen) = (lock(&self.roots), Instant::now());
        let open = |name| File::open(format!("/proc/{pid}/{name}"));
        if let Some(root) = roots.iter_mut().find(|root| root.id == id) {
            root.seen = seen;
        } else if roots.len() < MAX_ROOTS
            && let (Ok(folder), Ok(_namespace)) = (open("root"), open("ns/mnt"))
        {
            roots.push(Root {
                id,
                pid,
                seen,
                folder,
                _namespace,
            });
        }
    }

    /// `now` is how far the records have been handled.
    pub fn release_roots(&self, now: Instant) {
        lock(&self.roots).retain_mut(|root| {
            if root.seen + ROOT_LIFE / 2 < now && root_id(root.pid) == Some(root.id) {
                root.seen = now;
            }
            now < root.seen + ROOT_LIFE
        });
    }

    pub fn take_found(&self) -> Vec<Found> {
        std::mem::take(&mut lock(&self.found))
    }

    /// Only a build id can show that a file under some root is the one that was mapped.
    fn find_in_roots(&self, identity: &Identity) -> Option<ElfFile> {
        identity.build_id()?;
        lock(&self.roots).iter().find_map(|root| {
            let folder = format!("/proc/self/fd/{}", root.folder.as_raw_fd());
            self.search.clone().symfs(folder).find(identity).ok()
        })
    }
}

impl Finder for Files {
    fn find(&self, identity: &Identity) -> Result<ElfFile, Vec<Attempt>> {
        let file = (self.search.find(identity))
            .or_else(|tried| self.find_in_roots(identity).ok_or(tried))?;
        let mut found = lock(&self.found);
        if let Some(id) = file.build_id()
            && !file.is_embedded()
            && identity.path().starts_with(b"/")
            && found.len() < MAX_FOUND
            && !found
                .iter()
                .any(|it| it.id == *id && it.path == identity.path())
        {
            found.push(Found {
                path: identity.path().to_vec(),
                id: id.clone(),
                is_recorded: identity.build_id().is_some(),
                data: file.data().clone(),
            });
        }
        Ok(file)
    }

    fn find_debug(&self, identity: &Identity, file: &ElfFile) -> Option<ElfFile> {
        self.search.find_debug(identity, file)
    }

    fn find_any(&self, identity: &Identity) -> Result<BinaryFile, Vec<Attempt>> {
        let elf = self.find(identity).map(BinaryFile::from);
        elf.or_else(|_| self.search.find_any(identity))
    }

    fn find_linked(&self, identity: &Identity, link: &Link<'_>) -> Option<ElfFile> {
        self.search.find_linked(identity, link)
    }
}

impl Found {
    /// Copies the file into perf's build-id cache, unless it is there or at its path: it was in a
    /// container, or has been deleted or rebuilt.
    pub fn keep_if_gone(&self, cache: &Path) -> io::Result<()> {
        let hex = self.id.to_string();
        let Some((head, tail)) = hex.split_at_checked(2).filter(|(_, tail)| !tail.is_empty())
        else {
            return Ok(());
        };
        let link = cache.join(".build-id").join(head).join(tail);
        let is_it =
            |path: &Path| ElfFile::open(path).is_ok_and(|file| file.build_id() == Some(&self.id));
        let path = Path::new(OsStr::from_bytes(&self.path));
        if is_it(path) || link.is_file() || is_it(&link.join("elf")) {
            return Ok(());
        }
        // perf names the folder by the whole path, but reaches it only by the link.
        let name = path.file_name().unwrap_or("binary".as_ref());
        let folder: PathBuf = ["[recorded]".as_ref(), name, hex.as_ref()].iter().collect();
        fs::create_dir_all(cache.join(&folder))?;
        fs::create_dir_all(cache.join(".build-id").join(head))?;
        let mut copy = tempfile::NamedTempFile::new_in(cache.join(&folder))?;
        io::Write::write_all(&mut copy, &self.data)?;
        copy.persist(cache.join(&folder).join("elf"))?;
        let _ = fs::remove_file(&link);
        symlink(Path::new("../..").join(folder), link)
    }
}
