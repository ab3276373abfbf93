//! The files that a set of binaries has open: each build once, and what memory they take.
//!
//! A build system runs one program from hundreds of sandboxes, and each container has its own path
//! to one libc. Those are different binaries, since they are found and shown by their paths, but
//! all that is made from their bytes is shared. Equal build ids do not prove equal bytes, so files
//! are the same only if they are one inode or compare equal.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use unspool::internal::Check;
use unspool::{Module, Part};

use crate::BinaryFile;
use crate::files::lock;

/// The files that one is compared with. Only those that are alike at both ends come into question.
const MAX_COMPARED: usize = 8;

static IDS: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
pub(super) struct OpenFiles {
    by_fingerprint: Mutex<HashMap<u64, Vec<Weak<Opened>>>>,
    bytes: AtomicUsize,
}

/// One file's contents, and the modules that were made of them.
pub(super) struct Opened {
    /// No other ever has it.
    pub id: usize,
    file: BinaryFile,
    inode: Option<Inode>,
    fingerprint: u64,
    modules: Mutex<Vec<(Key, Made)>>,
    bytes: AtomicUsize,
    set: Arc<OpenFiles>,
}

/// A part, and the id of the debug file, which may be found from one path and not from another.
type Key = (Part, Option<usize>);
type Made = Arc<OnceLock<Option<Module>>>;

/// The device, the number, and the time of the last write.
type Inode = (u64, u64, std::time::SystemTime);

impl OpenFiles {
    /// About the memory that the files and their modules take.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Finds or adds a file's contents. The file keeps its own path, but gives up its copy of them.
    pub fn add(self: &Arc<Self>, mut file: BinaryFile) -> (BinaryFile, Arc<Opened>) {
        let (fingerprint, inode) = (fingerprint(&file), inode(&file));
        // Neither the comparison nor the drop of an `Opened` may happen under the lock.
        let alike = lock(&self.by_fingerprint)
            .get(&fingerprint)
            .cloned()
            .unwrap_or_default();
        let mut alike = alike
            .iter()
            .rev()
            .filter_map(Weak::upgrade)
            .take(MAX_COMPARED);
        let is_same = |other: &Arc<Opened>| {
            other.file.image_offset() == file.image_offset()
                && (inode.is_some() && other.inode == inode
                    || other.file.data()[..] == file.data()[..])
                && !other.file.data().has_changed(Check::Now)
        };
        if let Some(twin) = alike.find(is_same) {
            file.share_data(&twin.file);
            return (file, twin);
        }
        let opened = Arc::new(Opened {
            id: IDS.fetch_add(1, Relaxed),
            file: file.clone(),
            inode,
            fingerprint,
            modules: Mutex::default(),
            bytes: AtomicUsize::new(0),
            set: self.clone(),
        });
        opened.count(file.own_bytes());
        let mut all = lock(&self.by_fingerprint);
        all.entry(fingerprint)
            .or_default()
            .push(Arc::downgrade(&opened));
        (file, opened)
    }
}

impl Opened {
    pub fn module(&self, part: Part, debug_file: Option<&Self>) -> Option<Module> {
        let key = (part, debug_file.map(|debug| debug.id));
        // Each part is made outside the lock, so that a slow one does not hold up another.
        let mut modules = lock(&self.modules);
        let known = modules.iter().find(|(other, _)| *other == key);
        let cell = known.map(|(_, cell)| cell.clone()).unwrap_or_else(|| {
            let cell = Made::default();
            modules.push((key, cell.clone()));
            cell
        });
        drop(modules);
        let load = || {
            let file = (self.file).with_debug_file(debug_file.and_then(|it| it.file.as_elf()));
            self.count(file.elf_binary().map_or(0, |elf| elf.module_bytes(part)));
            file.module(part)
        };
        cell.get_or_init(load).clone()
    }

    fn count(&self, bytes: usize) {
        // The sizes come from headers, which may claim anything.
        let bytes = bytes.min(usize::MAX >> 8);
        self.bytes.fetch_add(bytes, Relaxed);
        self.set.bytes.fetch_add(bytes, Relaxed);
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        self.set.bytes.fetch_sub(*self.bytes.get_mut(), Relaxed);
        let mut all = lock(&self.set.by_fingerprint);
        if let Some(alike) = all.get_mut(&self.fingerprint) {
            alike.retain(|other| other.strong_count() != 0);
            if alike.is_empty() {
                all.remove(&self.fingerprint);
            }
        }
    }
}

/// Of the size and both ends, which hold the build id and the section headers.
fn fingerprint(file: &BinaryFile) -> u64 {
    const END: usize = 4096;
    let (data, mut hasher) = (file.data(), DefaultHasher::new());
    hasher.write_usize(data.len());
    hasher.write_u64(file.image_offset());
    hasher.write(&data[..data.len().min(END)]);
    hasher.write(&data[data.len().saturating_sub(END)..]);
    hasher.finish()
}

/// Only of a file that is mapped, which keeps the number from being given to another.
fn inode(file: &BinaryFile) -> Option<Inode> {
    let mapped = file.as_elf().filter(|file| file.is_mapped())?;
    let metadata = mapped.path()?.metadata().ok()?;
    #[cfg(unix)]
    let number = {
        use std::os::unix::fs::MetadataExt;
        Some((metadata.dev(), metadata.ino()))
    };
    #[cfg(not(unix))]
    let number = None;
    let (device, number) = number?;
    Some((device, number, metadata.modified().ok()?))
}
