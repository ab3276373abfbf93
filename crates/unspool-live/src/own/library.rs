//! The file that names the addresses of a loaded object.
//!
//! Unlike a walk, this is asked of any address at any time, while another thread may be unloading its library. So the
//! kernel copies all that is read of it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libc::{Elf64_Ehdr, Elf64_Phdr, PT_GNU_EH_FRAME, PT_NOTE};
use unspool::Memory;
use unspool_elf::{Binary, ElfFile, Identity, Search};

use super::loader::{self, Record};
use super::object::{Object, header_table};
use super::system::{OwnMemory, PAGE, Pipe, page_of};

/// A library's file is copied up to this size, and mapped beyond it. A plugin is often rebuilt in place once it is
/// unloaded, and a mapping of it would then fault.
const MAX_COPIED: u64 = 32 << 20;

/// Where an object is, and what tells it from another that has lain there.
#[derive(PartialEq)]
pub(super) struct Sighting {
    start: u64,
    is_program: bool,
    has_build_id: bool,
    /// The bytes of its program headers.
    headers: Vec<u8>,
    /// Its notes and, if they hold no build id, the table of its functions. Each with its offset in the file.
    evidence: Vec<(u64, Vec<u8>)>,
    /// The path as the loader has it.
    name: Option<PathBuf>,
    /// Without a build id, that of the file there: another build may differ in nothing but its names.
    stamp: Option<Stamp>,
}

/// A file's device, inode, size and time of change.
type Stamp = [u64; 5];

fn stamp_of(path: &Path) -> Option<Stamp> {
    let it = fs::metadata(path).ok()?;
    Some([
        it.dev(),
        it.ino(),
        it.len(),
        it.mtime() as u64,
        it.mtime_nsec() as u64,
    ])
}

/// The start of the object at an address, and whether it stays loaded.
pub(super) fn locate(address: u64) -> Option<(u64, bool)> {
    match Object::program().filter(|program| program.holds(address)) {
        Some(program) => Some((program.start, true)),
        None => loader::find(address).map(|loaded| (loaded.start, loaded.is_permanent())),
    }
}

impl Sighting {
    pub fn at(address: u64) -> Option<Self> {
        let memory = Copier::new();
        let program = Object::program().filter(|program| program.holds(address));
        let loaded = loader::find(address).filter(|_| program.is_none());
        let (start, table) = match program {
            Some(program) => (program.start, program.header_table()),
            None => {
                let start = loaded?.start;
                let header = memory.items(start..start + size_of::<Elf64_Ehdr>() as u64)?;
                (start, header_table(start, header.first()?)?)
            }
        };
        let headers = memory.bytes(table)?;
        let parsed = items(&headers);
        let object = Object::new(start, &parsed)?;
        let copy = |kind| {
            let segments = object
                .segments(kind)
                .filter(|(_, range)| object.is_in_file(range));
            segments.filter_map(|(header, range)| Some((header.p_offset, memory.bytes(range)?)))
        };
        let mut evidence: Vec<_> = copy(PT_NOTE).collect();
        let has_build_id = evidence
            .iter()
            .any(|(_, notes)| notes.windows(8).any(|kind| kind == b"\x03\0\0\0GNU\0"));
        evidence.extend(copy(PT_GNU_EH_FRAME).take(usize::from(!has_build_id)));
        let name = match loaded.map(|loaded| loaded.record) {
            Some(Record::LinkMap(link_map)) => memory.loaders_name(link_map),
            _ => None,
        };
        let stamp = match name.as_deref().filter(|_| !has_build_id) {
            Some(name) if name.is_relative() => {
                mapping_at(start).and_then(|(path, _)| stamp_of(&path))
            }
            name => name.and_then(stamp_of),
        };
        Some(Self {
            start,
            is_program: program.is_some(),
            has_build_id,
            headers,
            evidence,
            name,
            stamp,
        })
    }

    fn is_of(&self, file: &ElfFile) -> bool {
        let has = |offset: u64, bytes: &[u8]| {
            file.data()
                .get(offset as usize..)
                .is_some_and(|rest| rest.starts_with(bytes))
        };
        // A tool such as patchelf moves segments, and keeps the build id.
        let header = file.data().get(..size_of::<Elf64_Ehdr>());
        let header = items::<Elf64_Ehdr>(header.unwrap_or_default()).pop();
        header.is_some_and(|header| has(header.e_phoff, &self.headers))
            && self.evidence.iter().all(|(at, bytes)| has(*at, bytes))
    }
}

pub(super) struct Library {
    pub sighting: Sighting,
    headers: Vec<Elf64_Phdr>,
    source: OnceLock<Source>,
    binary: OnceLock<Binary>,
}

#[derive(Clone)]
struct Source {
    file: ElfFile,
    /// The path to show.
    name: Vec<u8>,
    /// For a mapped file that can be rewritten, its path and what it was.
    mapped: Option<(PathBuf, Stamp)>,
}

impl Library {
    pub fn new(sighting: Sighting) -> Self {
        Self {
            headers: items(&sighting.headers),
            sighting,
            source: OnceLock::new(),
            binary: OnceLock::new(),
        }
    }

    /// Whether its file has been rewritten under our mapping.
    pub fn is_spoilt(&self) -> bool {
        let mapped = self.source.get().and_then(|source| source.mapped.as_ref());
        mapped.is_some_and(|(path, then)| {
            stamp_of(path).is_some_and(|now| now[..2] == then[..2] && now != *then)
        })
    }

    /// Its binary, and the offset in that of a runtime address.
    pub fn binary_at(&self, address: u64) -> Option<(Binary, u64)> {
        let (load, range) = Object::new(self.sighting.start, &self.headers)?.load_at(address)?;
        let offset = load.p_offset + (address - range.start);
        if let Some(binary) = self.binary.get() {
            return (!self.is_spoilt()).then(|| (binary.clone(), offset));
        }
        let source = self.open().filter(|_| !self.is_spoilt())?;
        let binary = Binary::of_file(Identity::new(source.name), source.file, Search::new());
        // A binary remembers that it found no debug file.
        if self.source.get().is_some() && has_descriptors() {
            _ = self.binary.set(binary.clone());
        }
        Some((binary, offset))
    }

    /// Takes hold of the file, which may be gone once the library is.
    pub fn hold(&self) {
        self.open();
    }

    fn open(&self) -> Option<Source> {
        if let Some(source) = self.source.get() {
            return Some(source.clone());
        }
        let mapping = mapping_at(self.sighting.start);
        let shown = mapping
            .as_ref()
            .map(|(path, _)| path.clone())
            .or_else(|| self.sighting.name.clone());
        // `/proc/self` is the first thread's, and empty once that has exited. Only root can open `map_files`.
        let program = ["/proc/thread-self/exe", "/proc/self/exe"].map(PathBuf::from);
        let program = program.into_iter().filter(|_| self.sighting.is_program);
        // The loader's path may lead to another build by now, which only a build id would tell.
        let is_trusted = self.sighting.has_build_id || mapping.is_none();
        let loaders = self.sighting.name.clone().filter(|_| is_trusted);
        let link = mapping
            .map(|(_, it)| format!("/proc/self/map_files/{:x}-{:x}", it.start, it.end).into());
        let others = [shown.clone(), loaders, link].into_iter().flatten();
        let mut paths = (program.map(|path| (path, true))).chain(others.map(|path| (path, false)));
        let found = paths.find_map(|(path, is_running)| {
            // The kernel lets no one write to a file that it runs.
            let stamp = stamp_of(&path)?;
            let is_mapped = is_running || stamp[2] > MAX_COPIED;
            let file = match is_mapped {
                true => ElfFile::open(&path),
                false => ElfFile::read(&path),
            };
            let file = file.ok().filter(|file| self.sighting.is_of(file))?;
            Some((file, (is_mapped && !is_running).then_some((path, stamp))))
        });
        let is_final = found.is_some() || has_descriptors();
        let (file, mapped) = found.or_else(|| Some((self.image()?, None)))?;
        let name = shown
            .unwrap_or("[unknown]".into())
            .into_os_string()
            .into_encoded_bytes();
        let source = Source { file, name, mapped };
        if is_final {
            _ = self.source.set(source.clone());
        }
        Some(source)
    }

    /// As much of the file as is loaded, which has the exported names. The vdso has no other file.
    fn image(&self) -> Option<ElfFile> {
        let file = ElfFile::from_memory(&Copier::new(), self.sighting.start).ok()?;
        let is_still_there = Sighting::at(self.sighting.start)
            .is_some_and(|now| now.evidence == self.sighting.evidence);
        is_still_there.then_some(file)
    }
}

/// Whether a file could be opened now. A failure for want of descriptors must not be remembered.
fn has_descriptors() -> bool {
    let error = File::open("/").err().and_then(|error| error.raw_os_error());
    !matches!(error, Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}

/// The kernel's path of the file that is mapped at an address. Unlike the loader's, it does not depend on the working directory.
fn mapping_at(address: u64) -> Option<(PathBuf, Range<u64>)> {
    ["/proc/self/maps", "/proc/thread-self/maps"]
        .into_iter()
        .find_map(|maps| {
            let maps = fs::read(maps).ok()?;
            let entry =
                unspool_elf::parse_maps(&maps).find(|entry| entry.range().contains(&address))?;
            Some((
                OsStr::from_bytes(entry.identity().path()).into(),
                entry.range(),
            ))
        })
}

/// The structs of integers that these bytes hold.
fn items<T: Copy>(bytes: &[u8]) -> Vec<T> {
    // SAFETY: each chunk has the size of one, and this file reads only ELF's headers and words.
    bytes
        .chunks_exact(size_of::<T>())
        .map(|item| unsafe { item.as_ptr().cast::<T>().read_unaligned() })
        .collect()
}

/// Copies this process's memory through a pipe. Without descriptors for one, each page is probed and read.
struct Copier(Option<Pipe>);

impl Copier {
    fn new() -> Self {
        Self(Pipe::open())
    }

    fn bytes(&self, range: Range<u64>) -> Option<Vec<u8>> {
        /// The sizes come from headers that may be garbage.
        const MAX_SIZE: u64 = 256 << 20;
        let size = range
            .end
            .checked_sub(range.start)
            .filter(|&size| size <= MAX_SIZE)?;
        let mut bytes = vec![0; size as usize];
        self.read(range.start, &mut bytes).then_some(bytes)
    }

    fn items<T: Copy>(&self, range: Range<u64>) -> Option<Vec<T>> {
        Some(items(&self.bytes(range)?))
    }

    /// `l_name`, the second word of a `struct link_map`.
    fn loaders_name(&self, link_map: u64) -> Option<PathBuf> {
        let start = *self.items::<u64>(link_map + 8..link_map + 16)?.first()?;
        let next = page_of(start).checked_add(PAGE)?;
        let mut name = self.bytes(start..next)?;
        if !name.contains(&0) {
            name.extend(self.bytes(next..next + PAGE)?);
        }
        let name = name
            .split(|&byte| byte == 0)
            .next()
            .filter(|name| !name.is_empty())?;
        Some(OsStr::from_bytes(name).into())
    }
}

impl Memory for Copier {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        match &self.0 {
            Some(pipe) => pipe.read(address, buffer),
            // SAFETY: only an unloading between the probe and the read could fault, and there is no safer way left.
            None => unsafe { OwnMemory::new() }.read(address, buffer),
        }
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        self.0.iter().for_each(Pipe::close);
    }
}
