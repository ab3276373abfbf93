//! jitdump files, and a finder that has them.

use std::path::PathBuf;

use unspool_elf::{Attempt, ElfFile, Finder, Identity};

use super::{Out, Programs};

/// A jitdump file under construction.
#[derive(Clone)]
pub struct Jitdump(pub Vec<u8>);

impl Default for Jitdump {
    fn default() -> Self {
        Self::new()
    }
}

impl Jitdump {
    /// For x86-64.
    pub fn new() -> Self {
        Self::with(0, 0)
    }

    pub fn with(padding: u32, flags: u64) -> Self {
        let header = Out::default().u32(0x4a69_5444).u32(1).u32(40).u32(62);
        Self(header.u32(padding).u32(10).words(&[0, flags]).bytes)
    }

    pub fn record(self, kind: u32, time: u64, body: Out) -> Self {
        let out = Out::default().raw(&self.0).u32(kind);
        let out = out.u32(16 + body.bytes.len() as u32).words(&[time]);
        Self(out.raw(&body.bytes).bytes)
    }

    pub fn load(self, time: u64, address: u64, name: &str, code: &[u8]) -> Self {
        let body = Out::default().words(&[0, address, address, code.len() as u64, time]);
        self.record(0, time, body.raw(name.as_bytes()).raw(&[0]).raw(code))
    }

    pub fn move_code(self, time: u64, from: u64, to: u64, size: usize) -> Self {
        let body = Out::default().words(&[0, to, from, to, size as u64, 0]);
        self.record(1, time, body)
    }

    /// The lines of the next piece: an address, a file and a number for each.
    pub fn lines(self, time: u64, address: u64, lines: &[(u64, &[u8], u32)]) -> Self {
        let start = Out::default().words(&[address, lines.len() as u64]);
        let body = lines.iter().fold(start, |out, &(address, file, number)| {
            out.words(&[address]).u32(number).u32(0).raw(file).raw(&[0])
        });
        self.record(2, time, body)
    }
}

/// Finds the [`Programs`], and other files by their names in one folder.
pub struct WithData(pub PathBuf);

impl Finder for WithData {
    fn find(&self, identity: &Identity) -> Result<ElfFile, Vec<Attempt>> {
        Programs.find(identity)
    }

    fn find_data(&self, identity: &Identity) -> Result<PathBuf, Vec<Attempt>> {
        let recorded = String::from_utf8_lossy(identity.path());
        let path = self.0.join(recorded.rsplit('/').next().unwrap());
        match path.exists() {
            true => Ok(path),
            false => Err(vec![Attempt::new("the folder", "it is not there")]),
        }
    }
}
