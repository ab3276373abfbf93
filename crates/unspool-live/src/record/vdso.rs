//! The vdso of 32-bit processes. The kernel gives them all the same one, which is not ours and is no file.

use std::fs;
use std::sync::OnceLock;

use unspool_elf::{ElfFile, Identity, parse_maps};

use super::records;
use crate::remote;

const NAME: &[u8] = b"[vdso]";
const LOW_END: u64 = 1 << 32;

#[derive(Default)]
pub struct Vdso32(OnceLock<ElfFile>);

impl Vdso32 {
    /// Reads it when a record tells of it, as that process may be gone before a walk needs it.
    pub fn note(&self, record: &[u8]) {
        if records::code_path(record) == Some(NAME) && records::range(record).end <= LOW_END {
            self.read_from(records::pid(record));
        }
    }

    /// Reads it from this process, if that is 32-bit and still there, unless that has been done.
    fn read_from(&self, pid: u32) -> Option<&ElfFile> {
        if let Some(file) = self.0.get() {
            return Some(file);
        }
        let maps = fs::read(format!("/proc/{pid}/maps")).ok()?;
        let vdso = parse_maps(&maps).find(|entry| entry.identity().path() == NAME)?;
        let range = Some(vdso.range()).filter(|range| range.end <= LOW_END)?;
        let file = ElfFile::from_bytes(remote::read(pid, range).ok()?).ok()?;
        (file.arch()?.word_size() == 4).then(|| self.0.get_or_init(|| file))
    }

    /// The vdso, if it matches the identity.
    pub fn find(&self, identity: &Identity) -> Option<ElfFile> {
        let is_it = identity.path() == NAME && identity.arch()?.word_size() == 4;
        is_it.then(|| self.read_from(identity.pid()?).cloned())?
    }
}
