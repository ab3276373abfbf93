//! Reading a file to which its process may still be writing.

use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;

use unspool_elf::internal::open_regular;

/// How much more than was asked for is read at once.
const READ_AHEAD: usize = 64 << 10;

/// The unread end of a file. It holds no descriptor, as a recording can have thousands of processes.
#[derive(Debug)]
pub struct Tail {
    path: PathBuf,
    /// The offset in the file of the buffer's end.
    offset: u64,
    buffer: Vec<u8>,
    consumed: usize,
}

impl Tail {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            offset: 0,
            buffer: Vec::new(),
            consumed: 0,
        }
    }

    /// A file that is all in memory.
    pub fn of_bytes(bytes: &[u8]) -> Self {
        Self {
            offset: bytes.len() as u64,
            buffer: bytes.to_vec(),
            ..Self::new(PathBuf::new())
        }
    }

    /// The unread bytes: at least `count` of them, unless the file has no more for now.
    pub fn peek(&mut self, count: usize) -> io::Result<&[u8]> {
        if self.buffer.len() - self.consumed < count && self.has_grown() {
            self.buffer = self.buffer.split_off(std::mem::take(&mut self.consumed));
            let mut file = open_regular(&self.path)?;
            file.seek(SeekFrom::Start(self.offset))?;
            let wanted = count - self.buffer.len() + READ_AHEAD;
            self.offset += file.take(wanted as u64).read_to_end(&mut self.buffer)? as u64;
        }
        Ok(&self.buffer[self.consumed..])
    }

    /// Passes over bytes that [`peek`](Self::peek) gave.
    pub fn consume(&mut self, count: usize) {
        self.consumed += count;
        if self.consumed == self.buffer.len() {
            (self.buffer, self.consumed) = (Vec::new(), 0);
        }
    }

    /// Where in the file the unread bytes start.
    pub fn position(&self) -> u64 {
        self.offset - (self.buffer.len() - self.consumed) as u64
    }

    /// A file that has been deleted since it was found has ended.
    fn has_grown(&self) -> bool {
        let is_longer = |file: std::fs::Metadata| file.len() > self.offset;
        !self.path.as_os_str().is_empty() && self.path.metadata().is_ok_and(is_longer)
    }
}
