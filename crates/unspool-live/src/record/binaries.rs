//! Finding the binaries that stacks reach, and keeping a copy of each as soon as one does.
//!
//! The walk reads that copy and never the program's own file. A mapping of the original would keep its disk
//! space and its mount busy, and be of no use once the file is overwritten.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use unspool_elf::internal::open_regular;
use unspool_elf::{
    Attempt, BinaryFile, BuildId, ElfFile, Finder, Identity, Problem, Search, kernel_build_id,
    printable,
};

use super::cache::{Cache, Kept};
use super::roots::{Roots, lock, within};
use super::synthesize::kernel_text;
use super::vdso::Vdso32;
use super::versions::Versions;
use super::{records, system};

/// Linkers put the build id right after the program headers.
const HEADERS: u64 = 64 << 10;
/// The binaries that a warning names. It counts the others.
const MAX_NAMED: usize = 3;
const KALLSYMS: &str = "/proc/kallsyms";
/// About the size of that file, which states none.
const KALLSYMS_BYTES: u64 = 8 << 20;

pub struct Files {
    pub roots: Roots,
    pub vdso32: Vdso32,
    cache: Option<Cache>,
    /// It reads files into memory.
    search: Search,
    versions: Mutex<Versions>,
    found: Mutex<Vec<Found>>,
    /// The paths of what could not be kept, and the first reason.
    unkept: Mutex<Option<(Vec<Vec<u8>>, io::Error)>>,
}

/// A binary that the recording has yet to list.
pub struct Found {
    pub identity: Identity,
    pub build_id: Option<BuildId>,
    /// The id of its copy in the cache, if that is not the build id.
    pub copy: Option<BuildId>,
}

impl Files {
    pub fn new(cache: Option<PathBuf>) -> Self {
        Self {
            roots: Roots::new(),
            vdso32: Vdso32::default(),
            search: cache
                .iter()
                .fold(Search::new(), Search::buildid_dir)
                .copy_files(true),
            cache: cache.map(|folder| Cache { folder }),
            versions: Mutex::default(),
            found: Mutex::default(),
            unkept: Mutex::default(),
        }
    }

    pub fn take_found(&self) -> Vec<Found> {
        std::mem::take(&mut lock(&self.found))
    }

    /// The record, changed if it maps a later [version](super::versions) of a file.
    pub fn with_version<'a>(&self, record: &'a [u8]) -> Cow<'a, [u8]> {
        let is_binary = |(path, _): &(&[u8], _)| {
            !unspool_perf::internal::is_jitdump(path) && records::anonymous_code(record).is_none()
        };
        let Some((path, inode)) = records::code_without_build_id(record).filter(is_binary) else {
            return record.into();
        };
        let path = within(&self.roots.of_process(records::pid(record)).0, path);
        // A synthesized record has no timestamp, and describes the present.
        let age = match records::time(record) {
            0 => 0,
            time => system::record_time(Instant::now()).saturating_sub(time),
        };
        let minor = lock(&self.versions).note(inode, &path, Duration::from_nanos(age));
        records::with_minor(record, minor).into()
    }

    fn or_warn<T>(&self, path: &[u8], result: io::Result<T>) -> Option<T> {
        let note = |error| {
            let mut unkept = lock(&self.unkept);
            let (paths, _) = unkept.get_or_insert((Vec::new(), error));
            if paths.last().is_none_or(|last| last != path) {
                paths.push(path.to_vec());
            }
        };
        result.map_err(note).ok()
    }

    /// The usual case, which needs no memory: the file is at its path, or in the cache already.
    fn by_build_id(&self, identity: &Identity) -> Option<Kept> {
        let (cache, id, path) = (self.cache.as_ref()?, identity.build_id()?, identity.path());
        let wanted = |file: &ElfFile| identity.check(file).is_ok();
        let own_root = identity.pid().map(|pid| self.roots.of_process(pid).0);
        let mut roots = own_root.into_iter().chain(self.roots.others());
        let kept = roots
            .find_map(|root| open_build(&within(&root, path), id))
            .and_then(|original| {
                self.or_warn(path, cache.keep_file(&original, (path, id, "elf"), wanted))?
            });
        kept.or_else(|| {
            let file = cache.open(id, "elf").filter(wanted)?;
            Some(Kept { file, copy: None })
        })
    }

    /// For the vdso, a file without a build id, one that has been deleted, and one in another format.
    fn read(&self, identity: &Identity) -> Result<BinaryFile, Vec<Attempt>> {
        if let Some(vdso) = self.vdso32.find(identity) {
            return Ok(vdso.into());
        }
        let (pid, path) = (identity.pid().unwrap_or(0), identity.path());
        let root = self.roots.of_process(pid).0;
        // A file under an explicit root is not checked by its inode, so that is only for a process that has exited.
        let found = match root != Path::new("/") && path.starts_with(b"/") && is_gone(pid) {
            true => self.search.clone().symfs(&root).find_any(identity)?,
            false => self.search.find_any(identity)?,
        };
        match lock(&self.versions).is_overwritten(identity, &within(&root, path)) {
            true => Err(vec![Attempt::new(
                printable(path),
                "it has been overwritten since it was mapped",
            )]),
            false => Ok(found),
        }
    }

    /// Keeps a Windows binary, which has been read into memory.
    fn keep_foreign(&self, identity: &Identity, file: &BinaryFile) {
        let (cache, path) = (self.cache.as_ref(), identity.path());
        let cache = cache.filter(|_| file.as_elf().is_none());
        let copy = cache.and_then(|it| self.or_warn(path, it.keep_foreign(file.data(), path)));
        lock(&self.found).extend(copy.map(|copy| Found {
            identity: identity.clone(),
            build_id: None,
            copy: Some(copy),
        }));
    }

    /// Keeps the separate file that has a stripped binary's names, and gives the copy.
    fn keep_debug_file(&self, identity: &Identity, file: &ElfFile) -> Option<ElfFile> {
        let kept = || self.cache.as_ref()?.open(file.build_id()?, "debug");
        if let Some(kept) = kept() {
            return Some(kept);
        }
        // This search maps what it tries, for a moment. It would try the binary's own path too, which may be
        // overwritten just now, so it is told of a neighbour.
        let neighbour = Identity::new([identity.path(), b"\0"].concat());
        let neighbour = identity
            .pid()
            .into_iter()
            .fold(neighbour, |it, pid| it.with_process(pid, 0..0));
        let path = Search::new()
            .find_debug(&neighbour, file)?
            .path()?
            .to_owned();
        let keep = || {
            let (cache, id) = (self.cache.as_ref()?, file.build_id()?);
            let (original, place) = (open_regular(&path).ok()?, (identity.path(), id, "debug"));
            let kept = cache.keep_file(&original, place, |debug| debug.build_id() == Some(id));
            Some(self.or_warn(identity.path(), kept)??.file)
        };
        keep().or_else(|| ElfFile::read(&path).ok())
    }

    /// Keeps the kernel's symbols, once for each build. A reader allows for another boot's addresses.
    pub fn keep_kernel(&self) {
        let (Some(cache), Some(id)) = (&self.cache, kernel_build_id()) else {
            return;
        };
        let has_addresses = |path: &Path| kernel_text(path).map(|(address, _)| address != 0);
        if has_addresses(&cache.path(&id, "kallsyms")) < has_addresses(KALLSYMS.as_ref()) {
            let name = b"[kernel.kallsyms]";
            let staged = File::open(KALLSYMS).and_then(|it| cache.stage(it, KALLSYMS_BYTES));
            self.or_warn(
                name,
                staged.and_then(|it| cache.place(it, name, &id, "kallsyms")),
            );
        }
    }

    /// What could not be found or kept, summed up.
    pub fn warnings(&self, problems: &[Problem]) -> Vec<String> {
        let mut warnings: Vec<_> = match problems.len() {
            ..=MAX_NAMED => problems.iter().map(ToString::to_string).collect(),
            count => vec![format!(
                "{count} binaries were gone or changed before they could be read, so their stacks are cut: {}",
                some_of(problems.iter().map(|problem| problem.identity().path()))
            )],
        };
        if let (Some(cache), Some((paths, error))) = (&self.cache, &*lock(&self.unkept)) {
            warnings.push(format!(
                "cannot keep copies in {}: {error}. Names will last only while these stay as they are: {}",
                printable(cache.folder.as_os_str().as_encoded_bytes()),
                some_of(paths.iter().map(Vec::as_slice))
            ));
        }
        warnings
    }
}

impl Finder for Files {
    fn find(&self, identity: &Identity) -> Result<ElfFile, Vec<Attempt>> {
        let file = self.find_any(identity)?;
        let not_elf = || vec![Attempt::new(printable(identity.path()), "not an ELF file")];
        file.as_elf().cloned().ok_or_else(not_elf)
    }

    fn find_any(&self, identity: &Identity) -> Result<BinaryFile, Vec<Attempt>> {
        let Kept { file, copy } = match self.by_build_id(identity) {
            Some(kept) => kept,
            None => {
                let found = self.read(identity)?;
                let (path, is_vdso) = (identity.path(), identity.path().starts_with(b"["));
                // An image from a process's memory lacks the file's symbols, and must not stand for it in the cache.
                let is_sound = |file: &&ElfFile| {
                    (is_vdso || file.path().is_some())
                        && !file.is_embedded()
                        && file.check_whole().is_ok()
                };
                let Some(file) = found.as_elf().filter(is_sound).cloned() else {
                    self.keep_foreign(identity, &found);
                    return Ok(found);
                };
                let name = if is_vdso { "vdso" } else { "elf" };
                let keep = |cache: &Cache| self.or_warn(path, cache.keep_bytes(&file, path, name));
                (self.cache.as_ref().and_then(keep)).unwrap_or(Kept { file, copy: None })
            }
        };
        if self.cache.is_some() && copy.is_none() && file.section_range(".debug_info").is_none() {
            self.keep_debug_file(identity, &file);
        }
        lock(&self.found).push(Found {
            identity: identity.clone(),
            build_id: file.build_id().cloned(),
            copy,
        });
        Ok(file.into())
    }

    fn find_debug(&self, identity: &Identity, file: &ElfFile) -> Option<ElfFile> {
        self.keep_debug_file(identity, file)
    }
}

fn is_gone(pid: u32) -> bool {
    fs::metadata(format!("/proc/{pid}/root")).is_err()
}

/// The file at a path, if its headers have this build id.
fn open_build(path: &Path, id: &BuildId) -> Option<File> {
    let (mut file, mut headers) = (open_regular(path).ok()?, Vec::new());
    file.by_ref().take(HEADERS).read_to_end(&mut headers).ok()?;
    file.rewind().ok()?;
    let is_it = ElfFile::from_bytes(headers).ok()?.build_id()?.matches(id);
    is_it.then_some(file)
}

/// `a, b, c and 7 more`.
fn some_of<'a>(paths: impl ExactSizeIterator<Item = &'a [u8]>) -> String {
    let rest = paths.len().saturating_sub(MAX_NAMED);
    let named = paths
        .take(MAX_NAMED)
        .map(printable)
        .collect::<Vec<_>>()
        .join(", ");
    match rest {
        0 => named,
        _ => format!("{named} and {rest} more"),
    }
}
