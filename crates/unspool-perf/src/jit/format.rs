//! The records of a jitdump file, as `tools/perf/Documentation/jitdump-specification.txt` in Linux
//! has them. Where that and `perf inject --jit` differ, runtimes write for the program.

use std::ops::Range;

use unspool::Arch;

use crate::wire::{Cursor, Endian, until_nul};

pub const HEADER_SIZE: usize = 40;
pub const PREFIX_SIZE: usize = 16;
/// The size of a record. The largest are WebAssembly functions of some MiB.
pub const MAX_RECORD: usize = 64 << 20;

const MAGIC: u32 = 0x4a69_5444;
/// `JITDUMP_FLAGS_ARCH_TIMESTAMP`.
const COUNTS_CYCLES: u64 = 1;
/// What V8 puts in the header's padding.
const V8_MARK: u32 = 0xdead_beef;

#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// Where the first record starts.
    pub size: usize,
    pub arch: Option<Arch>,
    /// Whether times are the processor's cycle counter, and not `CLOCK_MONOTONIC`.
    pub counts_cycles: bool,
    is_v8: bool,
}

impl Header {
    pub fn parse(bytes: &[u8; HEADER_SIZE]) -> Result<Self, &'static str> {
        let half = |at| Cursor::new(bytes, Endian::Little).at(at).u32().unwrap_or(0);
        if half(0) == MAGIC.swap_bytes() {
            return Err("it is big-endian");
        }
        if half(0) != MAGIC {
            return Err("it is not a jitdump file");
        }
        if half(4) > 2 {
            return Err("it is of a version later than 2");
        }
        Ok(Self {
            size: (half(8) as usize).max(HEADER_SIZE),
            // ELF's `e_machine`.
            arch: match half(12) {
                3 => Some(Arch::X86),
                40 => Some(Arch::Arm),
                62 => Some(Arch::X86_64),
                183 => Some(Arch::Aarch64),
                243 => Some(Arch::Riscv64),
                _ => None,
            },
            counts_cycles: u64::from(half(32)) & COUNTS_CYCLES != 0,
            is_v8: half(16) == V8_MARK,
        })
    }

    /// How far the addresses in a table of lines lie past their instructions.
    ///
    /// perf's first ELF files had each line that much too early, the size of the header before the
    /// code. So V8, LLVM and Dart add it, and the JVM's agent and Erlang do not. V8 signs its files.
    /// LLVM's first line starts with the code, and a shifted table may also reach past the end.
    pub fn line_shift(&self, code: &Range<u64>, lines: &[Line<'_>]) -> u64 {
        let shift = match self.arch.map(Arch::word_size) {
            Some(4) if self.is_v8 => 0x34,
            _ => 0x40,
        };
        let addresses = || lines.iter().map(|line| line.address);
        let first = addresses().min().unwrap_or(0).saturating_sub(code.start);
        let overruns = addresses().any(|address| address > code.end);
        if self.is_v8 || first == shift || first > shift && overruns {
            shift
        } else {
            0
        }
    }
}

/// The header of a file that has names and no code.
#[cfg(feature = "file")]
pub fn header() -> Vec<u8> {
    let mut header = [MAGIC, 1, HEADER_SIZE as u32]
        .map(u32::to_le_bytes)
        .concat();
    header.resize(HEADER_SIZE, 0);
    header
}

/// A [`Record::Load`] without its code.
#[cfg(feature = "file")]
pub fn load(time: u64, range: Range<u64>, name: &[u8]) -> Vec<u8> {
    let size = range.end.saturating_sub(range.start);
    let words = [0, time, 0, range.start, range.start, size, 0].map(u64::to_le_bytes);
    let mut record = [words.as_flattened(), until_nul(name), &[0]].concat();
    let size = record.len() as u32;
    record[4..8].copy_from_slice(&size.to_le_bytes());
    record
}

/// The size of a record, and its time.
pub fn prefix(bytes: &[u8]) -> Option<(usize, u64)> {
    let mut cursor = Cursor::new(bytes, Endian::Little).at(4);
    Some((cursor.u32()? as usize, cursor.u64()?))
}

#[derive(Debug)]
pub enum Record<'a> {
    Load {
        range: Range<u64>,
        name: &'a [u8],
        /// Empty if the record does not hold it.
        code: &'a [u8],
    },
    Move {
        from: u64,
        to: Range<u64>,
    },
    /// For the next `Load` at this address.
    Lines {
        start: u64,
        lines: Vec<Line<'a>>,
    },
    /// The `.eh_frame` of the next `Load`.
    Unwinding(&'a [u8]),
    Other,
}

#[derive(Debug)]
pub struct Line<'a> {
    pub address: u64,
    pub file: &'a [u8],
    pub number: u32,
}

impl<'a> Record<'a> {
    /// `None` if the record does not hold what its type needs.
    pub fn parse(record: &'a [u8]) -> Option<Self> {
        let record = Cursor::new(record, Endian::Little);
        let mut cursor = record.at(PREFIX_SIZE);
        Some(match record.at(0).u32()? {
            0 => {
                let [_task, _vma, start, size, _index] = words(&mut cursor)?;
                let name = until_nul(cursor.rest());
                let code = cursor.rest().get(name.len() + 1..)?;
                let length = usize::try_from(size).ok()?;
                Self::Load {
                    range: start..start.checked_add(size)?,
                    name,
                    code: code.get(..length).unwrap_or_default(),
                }
            }
            1 => {
                let [_task, _vma, from, to, size] = words(&mut cursor)?;
                Self::Move {
                    from,
                    to: to..to.checked_add(size)?,
                }
            }
            2 => {
                let [start, count] = words(&mut cursor)?;
                let mut file = &[][..];
                let lines = (0..count).map_while(|_| {
                    let (address, number, _column) = (cursor.u64()?, cursor.u32()?, cursor.u32()?);
                    let name = until_nul(cursor.rest());
                    cursor.take(name.len() as u64 + 1)?;
                    // This one byte stands for the name before.
                    if name != b"\xff" {
                        file = name;
                    }
                    Some(Line {
                        address,
                        file,
                        number,
                    })
                });
                Self::Lines {
                    start,
                    lines: lines.collect(),
                }
            }
            4 => {
                // `.eh_frame_hdr` comes last, though the specification has it first.
                let [size, header_size, _mapped] = words(&mut cursor)?;
                Self::Unwinding(cursor.take(size.checked_sub(header_size)?)?)
            }
            _ => Self::Other,
        })
    }
}

fn words<const N: usize>(cursor: &mut Cursor<'_>) -> Option<[u64; N]> {
    let mut words = [0; N];
    for word in &mut words {
        *word = cursor.u64()?;
    }
    Some(words)
}
