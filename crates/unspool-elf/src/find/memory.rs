//! Binaries that only the memory of a running process still has: a library that was deleted or upgraded, whose
//! entry in `map_files` takes a capability to open, and the vdso of a 32-bit process, which is not ours.

use std::error::Error;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};

use unspool::Memory;

use super::candidates::Candidates;
use crate::identity::kernel::kernel_release;
use crate::{ElfFile, Identity, MapsEntry, parse_maps};

/// A vdso has a few pages.
const MAX_VDSO: u64 = 1 << 20;

struct ProcessMemory(File);

impl Memory for ProcessMemory {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        let mut file = &self.0;
        file.seek(SeekFrom::Start(address)).is_ok() && file.read_exact(buffer).is_ok()
    }
}

pub(super) fn of_process(candidates: &mut Candidates<'_>) -> Option<ElfFile> {
    let identity = candidates.identity;
    let (pid, range) = identity.process.as_ref()?;
    let is_local_vdso = identity.is_vdso() && identity.kernel_release() == Some(&kernel_release());
    let is_lost = is_local_vdso || identity.inode().is_some() && !identity.is_vdso();
    let maps = is_lost.then(|| fs::read(format!("/proc/{pid}/maps")).ok())??;
    // The pid of a recording may now be another process's.
    let inode = |it: &Identity| it.inode().map(|(.., number, _)| number).unwrap_or(0);
    let is_same = |it: &MapsEntry| {
        let mapped = it.identity();
        mapped.file_path() == identity.file_path() && inode(mapped) == inode(identity)
    };
    let entries = parse_maps(&maps).filter(|it| is_same(it) && it.range().start <= range.start);
    let entries: Vec<_> = entries.collect();
    // A file that is still at its path has been refused there, as one that was overwritten in place.
    let mapping = entries
        .last()
        .filter(|it| it.range().contains(&range.start))?;
    (is_local_vdso || mapping.identity().is_deleted()).then_some(())?;
    let header = entries.iter().rfind(|it| it.file_offset() == 0)?;
    let path = format!("/proc/{pid}/mem");
    let file = read(&path, header).and_then(|file| Ok(identity.check(&file).map(|()| file)?));
    file.map_err(|reason| candidates.refuse(&path, reason)).ok()
}

fn read(path: &str, header: &MapsEntry) -> Result<ElfFile, Box<dyn Error>> {
    let (memory, range) = (ProcessMemory(File::open(path)?), header.range());
    if !header.identity().is_vdso() {
        let file = ElfFile::from_memory(&memory, range.start)?;
        let name = header.identity().file_path();
        file.warn(format_args!(
            "{} has been deleted and was read from memory, which has only its exported names",
            name.display()
        ));
        return Ok(file);
    }
    // It is mapped whole, with its section headers.
    let mut bytes = vec![0; MAX_VDSO.min(range.end - range.start) as usize];
    (memory.read(range.start, &mut bytes).then_some(())).ok_or("it cannot be read")?;
    Ok(ElfFile::from_bytes(bytes)?)
}
