//! The records that describe tasks and mappings.

use std::ops::Range;

use super::{Cursor, Header, Mode, kind, until_nul};

/// By record type: MMAP_DATA, COMM_EXEC, FORK_EXEC or SWITCH_OUT.
const MISC_VARIANT: u32 = 13;
const MISC_MMAP_BUILD_ID: u32 = 14;
const MISC_SWITCH_OUT_PREEMPT: u32 = 14;
const MAP_SHARED: u32 = 1;
const PROT_WRITE: u32 = 2;
const PROT_READ_WRITE: u32 = 3;
const PROT_ALL: u32 = 7;
const KSYMBOL_UNREGISTER: u16 = 1;
/// The kernel's `PATH_MAX`, which bounds every name in a record.
const MAX_NAME: usize = 4096;

#[derive(Debug)]
pub enum Sideband<'a> {
    Mmap(Mmap<'a>),
    Comm {
        task: Task,
        name: &'a [u8],
        is_exec: bool,
    },
    /// `is_made_up`: perf describes a task that ran before the recording began.
    Fork {
        task: Task,
        parent: Task,
        is_made_up: bool,
    },
    Exit(Task),
    /// The thread in the record's trailer leaves a processor, or gets one.
    Switch {
        is_out: bool,
        is_preempted: bool,
    },
    Lost(u64),
    LostSamples(u64),
    /// A `name` of `None` removes the symbol.
    KernelSymbol {
        range: Range<u64>,
        name: Option<&'a [u8]>,
    },
    DeferredCallchain {
        cookie: u64,
        chain: Range<usize>,
    },
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Task {
    pub pid: i32,
    pub tid: i32,
}

#[derive(Debug)]
pub struct Mmap<'a> {
    pub mode: Mode,
    pub task: Task,
    pub range: Range<u64>,
    pub file_offset: u64,
    pub executable: bool,
    pub is_shared_or_writable: bool,
    pub file: FileId<'a>,
    pub path: &'a [u8],
}

#[derive(Debug)]
pub enum FileId<'a> {
    Unknown,
    Inode {
        major: u32,
        minor: u32,
        number: u64,
        generation: u64,
    },
    BuildId(&'a [u8]),
}

impl<'a> Sideband<'a> {
    /// `None` if the record is damaged.
    pub fn parse(record: Cursor<'a>, header: Header) -> Option<Self> {
        let mut cursor = record.at(Header::SIZE);
        let variant = header.has(MISC_VARIANT);
        Some(match header.kind {
            kind::MMAP | kind::MMAP2 => Self::Mmap(Mmap::parse(cursor, header)?),
            kind::COMM => {
                let task = Task {
                    pid: cursor.i32()?,
                    tid: cursor.i32()?,
                };
                Self::Comm {
                    task,
                    name: name(cursor)?,
                    is_exec: variant,
                }
            }
            kind::FORK | kind::EXIT => {
                let [pid, ppid, tid, ptid] =
                    [cursor.i32()?, cursor.i32()?, cursor.i32()?, cursor.i32()?];
                let (task, parent) = (
                    Task { pid, tid },
                    Task {
                        pid: ppid,
                        tid: ptid,
                    },
                );
                match header.kind {
                    kind::FORK => Self::Fork {
                        task,
                        parent,
                        is_made_up: variant,
                    },
                    _ => Self::Exit(task),
                }
            }
            kind::SWITCH | kind::SWITCH_CPU_WIDE => Self::Switch {
                is_out: variant,
                is_preempted: header.has(MISC_SWITCH_OUT_PREEMPT),
            },
            kind::LOST => Self::Lost(cursor.at(Header::SIZE + 8).u64()?),
            kind::LOST_SAMPLES => Self::LostSamples(cursor.u64()?),
            kind::KSYMBOL => {
                let (start, length, _, flags) =
                    (cursor.u64()?, cursor.u32()?, cursor.u16()?, cursor.u16()?);
                Self::KernelSymbol {
                    range: start..start.saturating_add(length.into()),
                    name: Some(name(cursor)?).filter(|_| flags & KSYMBOL_UNREGISTER == 0),
                }
            }
            kind::CALLCHAIN_DEFERRED => {
                let (cookie, count) = (cursor.u64()?, cursor.u64()?);
                Self::DeferredCallchain {
                    cookie,
                    chain: cursor.skip(count, 8)?,
                }
            }
            _ => Self::Other,
        })
    }
}

impl<'a> Mmap<'a> {
    fn parse(mut cursor: Cursor<'a>, header: Header) -> Option<Self> {
        let task = Task {
            pid: cursor.i32()?,
            tid: cursor.i32()?,
        };
        let (start, length, file_offset) = (cursor.u64()?, cursor.u64()?, cursor.u64()?);
        let mut executable = !header.has(MISC_VARIANT);
        let mut file = FileId::Unknown;
        let mut is_shared_or_writable = false;
        if header.kind == kind::MMAP2 {
            file = if header.has(MISC_MMAP_BUILD_ID) {
                let bytes = cursor.take(24)?;
                FileId::BuildId(bytes[4..].get(..bytes[0].into())?)
            } else {
                let (major, minor) = (cursor.u32()?, cursor.u32()?);
                FileId::Inode {
                    major,
                    minor,
                    number: cursor.u64()?,
                    generation: cursor.u64()?,
                }
            };
            let (protection, flags) = (cursor.u32()?, cursor.u32()?);
            is_shared_or_writable = flags & MAP_SHARED != 0 || protection & PROT_WRITE != 0;
            // `perf inject --jit` puts the file's mode here, and makes up the inode's generation.
            match (protection, &mut file) {
                (1..=PROT_READ_WRITE, _) => executable = false,
                (0..=PROT_ALL, _) => {}
                (_, FileId::Inode { generation, .. }) => *generation = 0,
                _ => {}
            }
        }
        let range = start..start.saturating_add(length);
        Some(Self {
            mode: header.mode(),
            task,
            range,
            file_offset,
            executable,
            is_shared_or_writable,
            file,
            path: name(cursor)?,
        })
    }
}

fn name(cursor: Cursor<'_>) -> Option<&[u8]> {
    Some(until_nul(cursor.rest())).filter(|name| name.len() <= MAX_NAME)
}
