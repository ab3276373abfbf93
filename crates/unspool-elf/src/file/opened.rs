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

use object::elf;
use unspool::Module;

use super::ElfFile;
use crate::binaries::lock;
use crate::open::SMALL_FILE;

/// What a mapped file counts as. A process may have only some 65,000 mappings.
const MAPPING_BYTES: usize = 16 << 10;
/// The parsed headers of an ordinary file.
const HEADER_BYTES: usize = 2 << 10;
/// The files that one is compared with. Only those that are alike at both ends come into question.
const MAX_COMPARED: usize = 8;

static IDS: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
pub(crate) struct OpenFiles {
    by_fingerprint: Mutex<HashMap<u64, Vec<Weak<Opened>>>>,
    bytes: AtomicUsize,
}

/// One file's contents, and the modules that were made of them.
pub(crate) struct Opened {
    /// No other ever has it.
    pub id: usize,
    file: ElfFile,
    inode: Option<Inode>,
    fingerprint: u64,
    main: OnceLock<Option<Module>>,
    /// By the id of the debug file, which may be found from one path and not from another.
    debug: Mutex<Vec<(Option<usize>, Option<Module>)>>,
    bytes: AtomicUsize,
    set: Arc<OpenFiles>,
}

/// The device, the number, and the time of the last write.
type Inode = (u64, u64, std::time::SystemTime);

impl OpenFiles {
    /// About the memory that the files and their modules take.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Finds or adds a file's contents. The file keeps its own path, but gives up its copy of them.
    pub fn add(self: &Arc<Self>, mut file: ElfFile) -> (ElfFile, Arc<Opened>) {
        let (fingerprint, inode) = (file.fingerprint(), file.inode());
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
            other.file.layout().extent == file.layout().extent
                && (inode.is_some() && other.inode == inode
                    || other.file.data()[..] == file.data()[..])
        };
        if let Some(twin) = alike.find(is_same) {
            if let Some(own) = Arc::get_mut(&mut file.0) {
                (own.data, own.mapped) = (twin.file.0.data.clone(), twin.file.0.mapped.clone());
            }
            return (file, twin);
        }
        let opened = Arc::new(Opened {
            id: IDS.fetch_add(1, Relaxed),
            file: file.clone(),
            inode,
            fingerprint,
            main: OnceLock::new(),
            debug: Mutex::default(),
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
    pub fn main(&self) -> Option<Module> {
        let load = || {
            // Without a search table the module makes one.
            if self
                .file
                .layout()
                .segments_of(elf::PT_GNU_EH_FRAME)
                .next()
                .is_none()
            {
                self.count(self.file.unpacked_size(".eh_frame"));
            }
            self.file.module()
        };
        self.main.get_or_init(load).clone()
    }

    pub fn debug(&self, debug_file: Option<&Self>) -> Option<Module> {
        let (mut modules, id) = (lock(&self.debug), debug_file.map(|debug| debug.id));
        if let Some((_, module)) = modules.iter().find(|(other, _)| *other == id) {
            return module.clone();
        }
        let debug_file = debug_file.map(|debug| &debug.file);
        let module = self.file.debug_module(debug_file);
        for file in [&self.file].into_iter().chain(debug_file) {
            self.count(
                file.symbol_bytes()
                    .saturating_add(file.unpacked_size(".debug_frame")),
            );
        }
        modules.push((id, module.clone()));
        module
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

impl ElfFile {
    /// About the memory that an index of its symbols takes, or with `with_dwarf` of its lines and
    /// inlined calls too, together with what of the file that keeps alive.
    #[doc(hidden)]
    pub fn table_bytes(&self, with_dwarf: bool) -> usize {
        const DWARF: [&str; 3] = [".debug_info", ".debug_line", ".debug_str"];
        let dwarf = DWARF
            .iter()
            .filter(|_| with_dwarf)
            .map(|name| self.unpacked_size(name));
        dwarf
            .chain([self.symbol_bytes()])
            .fold(self.own_bytes(), usize::saturating_add)
    }

    /// A large file is copied only where the user has asked for that, and then does not count.
    fn own_bytes(&self) -> usize {
        let size = self.data().len();
        HEADER_BYTES
            + if size as u64 <= SMALL_FILE {
                size
            } else {
                MAPPING_BYTES
            }
    }

    /// An entry of an index is no larger than the symbol. xz packs symbols about five to one.
    fn symbol_bytes(&self) -> usize {
        let sizes = [(".symtab", 1), (".dynsym", 1), (".gnu_debugdata", 8)];
        let sizes = sizes.map(|(name, factor)| self.unpacked_size(name).saturating_mul(factor));
        sizes.into_iter().fold(0, usize::saturating_add)
    }

    /// Of the size and both ends, which hold the build id and the section headers.
    fn fingerprint(&self) -> u64 {
        const END: usize = 4096;
        let (data, mut hasher) = (self.data(), DefaultHasher::new());
        hasher.write_usize(data.len());
        hasher.write_u64(self.layout().extent.start);
        hasher.write(&data[..data.len().min(END)]);
        hasher.write(&data[data.len().saturating_sub(END)..]);
        hasher.finish()
    }

    /// Only of a file that is mapped, which keeps the number from being given to another.
    fn inode(&self) -> Option<Inode> {
        let metadata = self.0.mapped.as_ref().and(self.path())?.metadata().ok()?;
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
}
