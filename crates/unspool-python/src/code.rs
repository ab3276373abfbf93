//! Code objects: a function's name, its file and its lines.
//!
//! A code object may be freed, and another made at its address with its strings at theirs. So no address is trusted
//! from one read to the next: the strings and the line table are read again, and compared with those in the cache.

use std::sync::Arc;

use foldhash::HashMap;
use unspool::Memory;

use crate::layout::{Layout, MAX_STRUCT};
use crate::{Interpreter, field, lines, read_struct, read_word};

const MAX_STRING: u64 = 4096;
const MAX_TABLE: u64 = 1 << 20;
/// The start of a longer line table that the recorder's BPF program copies.
const SHORT_TABLE: u64 = 32 << 10;
/// The bytes of line tables that one read may copy and decode.
const BUDGET: usize = 256 << 20;
/// The instruction of a frame of 3.10 that is complete and has yet to run.
const NOT_STARTED: u32 = u32::MAX;
/// Past this the cache is emptied.
const MAX_CACHED_BYTES: usize = 64 << 20;

/// A Python function at one of its lines.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    function: Arc<Function>,
    line: u32,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Function {
    name: String,
    file: String,
}

impl Frame {
    /// The qualified name, such as `Class.method`. Python 3.10 keeps only the last part.
    pub fn name(&self) -> &str {
        &self.function.name
    }

    /// The source file, as it was given to the compiler. It is empty if it could not be read.
    pub fn file(&self) -> &str {
        &self.function.file
    }

    /// The line that is running, or 0 if the instruction has none.
    pub fn line(&self) -> u32 {
        self.line
    }
}

/// A string's characters as they are stored, in 1, 2 or 4 bytes each.
#[derive(Clone, Default, PartialEq)]
struct Text {
    width: usize,
    bytes: Vec<u8>,
}

impl Text {
    /// Reads a `str`. A compact one has its characters after its header. An instance of a subclass has a pointer there.
    fn read(&mut self, memory: &dyn Memory, layout: &Layout, address: u64) -> Option<()> {
        let mut buffer = [0; MAX_STRUCT as usize];
        let header = read_struct(memory, address, layout.ascii_size, &mut buffer)?;
        let state = field::<4>(header, layout.object_size + 16) >> layout.kind_shift;
        let after = |size: u32| address + u64::from(size);
        let (width, start) = match (state & 7, state >> 3 & 3) {
            (1, 0b11) => (1, after(layout.ascii_size)),
            (width @ (1 | 2 | 4), 0b01) => (width, after(layout.compact_size)),
            (width @ (1 | 2 | 4), 0b00 | 0b10) => {
                (width, read_word(memory, address, layout.compact_size)?)
            }
            _ => return None,
        };
        let length = field::<8>(header, layout.object_size).min(MAX_STRING / width);
        self.width = width as usize;
        read_bytes(memory, start, length * width, &mut self.bytes)
    }

    fn decode(&self) -> String {
        let character = |unit: &[u8]| {
            let number = unit
                .iter()
                .rev()
                .fold(0, |sum, &byte| sum << 8 | u32::from(byte));
            char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        self.bytes
            .chunks(self.width.max(1))
            .map(character)
            .collect()
    }
}

fn read_bytes(memory: &dyn Memory, address: u64, size: u64, bytes: &mut Vec<u8>) -> Option<()> {
    bytes.resize(size as usize, 0);
    (size == 0 || memory.read(address, bytes)).then_some(())
}

/// All that a code object's frames are named by.
#[derive(Clone, Default, PartialEq)]
struct Contents {
    minor: u32,
    name: Text,
    file: Text,
    first_line: u32,
    table: Vec<u8>,
}

impl Contents {
    fn read(
        &mut self,
        memory: &dyn Memory,
        layout: &Layout,
        code: &[u8],
        budget: &mut usize,
    ) -> Option<()> {
        self.minor = layout.minor;
        self.first_line = field::<4>(code, layout.code_first_line) as u32;
        self.name
            .read(memory, layout, field::<8>(code, layout.code_name))?;
        if self
            .file
            .read(memory, layout, field::<8>(code, layout.code_file))
            .is_none()
        {
            self.file.bytes.clear();
        }
        let table = field::<8>(code, layout.code_lines);
        let size = read_word(memory, table, layout.object_size).unwrap_or(0);
        let size = size.min(MAX_TABLE).min(*budget as u64);
        *budget -= size as usize;
        let start = table.wrapping_add(u64::from(layout.object_size) + 16);
        let mut read = |size| read_bytes(memory, start, size, &mut self.table);
        if read(size).or_else(|| read(size.min(SHORT_TABLE))).is_none() {
            self.table.clear();
        }
        Some(())
    }
}

/// The fields of a code object that tell what to make of a frame.
#[derive(Clone, Copy)]
pub struct Header {
    /// In code units. 3.10 keeps it elsewhere.
    pub length: u64,
    /// A frame is half built until it has reached this instruction.
    pub first_traceable: u64,
    /// The address of `co_tlbc`.
    pub copies: u64,
    /// Whether it is `_Py_InitCleanup`, which 3.13 runs below an inlined `__init__`, and hides.
    pub is_shim: bool,
}

struct Cached {
    contents: Contents,
    function: Arc<Function>,
    header: Header,
    /// By instruction.
    lines: HashMap<u32, u32>,
    /// The read in which it was last compared with memory.
    read: u64,
}

/// The code objects that have been met, by address.
#[derive(Default)]
pub struct Codes {
    cache: HashMap<u64, Cached>,
    cached_bytes: usize,
    scratch: Contents,
    read: u64,
    budget: usize,
}

impl Codes {
    /// Memory may have changed since the last read.
    pub fn begin_read(&mut self) {
        self.read += 1;
        self.budget = BUDGET;
    }

    /// `None` unless there is a code object with a name at this address.
    pub fn header(
        &mut self,
        python: &Interpreter,
        memory: &dyn Memory,
        address: u64,
    ) -> Option<Header> {
        if self.cached_bytes > MAX_CACHED_BYTES {
            (self.cache, self.cached_bytes) = Default::default();
        }
        if let Some(cached) = self.cache.get(&address).filter(|it| it.read == self.read) {
            return Some(cached.header);
        }
        let (layout, mut buffer) = (python.layout(), [0; MAX_STRUCT as usize]);
        let code = read_struct(memory, address, layout.code_size, &mut buffer)?;
        if field::<8>(code, layout.object_size - 8) != python.code_type() {
            return None;
        }
        self.scratch.read(memory, layout, code, &mut self.budget)?;
        let header = Header {
            length: field::<8>(code, layout.object_size),
            first_traceable: match layout.code_first_traceable {
                0 => 0,
                offset => field::<4>(code, offset),
            },
            copies: field::<8>(code, layout.code_copies),
            is_shim: self.scratch.name.bytes == b"__init__"
                && self.scratch.file == self.scratch.name,
        };
        match self.cache.get_mut(&address) {
            Some(cached) if cached.contents == self.scratch => {
                (cached.header, cached.read) = (header, self.read)
            }
            _ => self.insert(address, header),
        }
        Some(header)
    }

    fn insert(&mut self, address: u64, header: Header) {
        let contents = self.scratch.clone();
        let (name, file) = (contents.name.decode(), contents.file.decode());
        self.cached_bytes +=
            size_of::<Cached>() + contents.table.len() + 2 * (name.len() + file.len());
        let cached = Cached {
            contents,
            function: Arc::new(Function { name, file }),
            header,
            lines: HashMap::default(),
            read: self.read,
        };
        self.cache.insert(address, cached);
    }

    /// A frame of the code object whose [`header`](Self::header) was read last.
    pub fn frame(&mut self, address: u64, instruction: u32) -> Option<Frame> {
        let cached = self.cache.get_mut(&address)?;
        let Contents {
            minor,
            first_line,
            table,
            ..
        } = &cached.contents;
        let line = match cached.lines.get(&instruction) {
            Some(&line) => line,
            None if instruction == NOT_STARTED => *first_line,
            None if self.budget < table.len() => 0,
            None => {
                self.budget -= table.len();
                self.cached_bytes += 16;
                let line = lines::line(*minor, table, *first_line, instruction).unwrap_or(0);
                *cached.lines.entry(instruction).or_insert(line)
            }
        };
        let function = cached.function.clone();
        Some(Frame { function, line })
    }
}
