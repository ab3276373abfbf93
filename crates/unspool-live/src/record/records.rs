//! The little that the recorder reads or changes of the kernel's records (`include/uapi/linux/perf_event.h`).

use std::borrow::Cow;
use std::ffi::CStr;
use std::ops::Range;

use perf_event_open_sys::bindings as abi;
use unspool_elf::{Backing, Identity};

use super::attr::offset;
use super::versions::Inode;

pub const HEADER: usize = size_of::<abi::perf_event_header>();

pub mod kind {
    pub use perf_event_open_sys::bindings::{
        PERF_RECORD_COMM as COMM, PERF_RECORD_EXIT as EXIT, PERF_RECORD_FORK as FORK,
        PERF_RECORD_LOST_SAMPLES as LOST_SAMPLES, PERF_RECORD_MMAP as MMAP,
        PERF_RECORD_MMAP2 as MMAP2, PERF_RECORD_SAMPLE as SAMPLE, PERF_RECORD_SWITCH as SWITCH,
        PERF_RECORD_THROTTLE as THROTTLE,
    };
}

/// In an MMAP2: the range, the offset, what identifies the file, the protection and flags, and the path.
const RANGE: usize = HEADER + 8;
const FILE_OFFSET: usize = RANGE + 16;
const FILE_ID: usize = FILE_OFFSET + 8;
const PROTECTION: usize = FILE_ID + 24;
const PATH: usize = PROTECTION + 8;

/// The kernel's name for memory that has no file.
pub const ANONYMOUS: &[u8] = b"//anon";

/// 0 if the record is too short.
pub fn word(record: &[u8], offset: usize) -> u64 {
    let bytes = record.get(offset..).and_then(<[u8]>::first_chunk);
    bytes.map_or(0, |bytes| u64::from_ne_bytes(*bytes))
}

/// 0 if the record is too short.
pub fn half(record: &[u8], offset: usize) -> u32 {
    let bytes = record.get(offset..).and_then(<[u8]>::first_chunk);
    bytes.map_or(0, |bytes| u32::from_ne_bytes(*bytes))
}

pub fn kind_and_size(record: &[u8]) -> (u32, usize) {
    (
        half(record, 0),
        u16::from_ne_bytes([record[6], record[7]]).into(),
    )
}

pub fn set_size(record: &mut [u8]) {
    let size = record.len() as u16;
    record[6..HEADER].copy_from_slice(&size.to_ne_bytes());
}

pub fn time(record: &[u8]) -> u64 {
    match half(record, 0) {
        kind::SAMPLE => word(record, offset::TIME),
        _ => word(record, record.len().saturating_sub(offset::TIME_FROM_END)),
    }
}

/// The process of a sample, a mapping, a COMM, a FORK, an EXIT or a SWITCH.
pub fn pid(record: &[u8]) -> u32 {
    match half(record, 0) {
        kind::SAMPLE => half(record, offset::PID),
        _ => half(record, HEADER),
    }
}

/// The addresses and context markers in a sample's chain, which the kernel finds by frame pointers.
pub fn callchain(sample: &[u8]) -> impl Iterator<Item = u64> {
    let entries = sample.get(offset::CALLCHAIN + 8..).unwrap_or_default();
    let count = word(sample, offset::CALLCHAIN) as usize;
    entries.chunks_exact(8).take(count).map(|it| word(it, 0))
}

/// The thread of a sample, a FORK, an EXIT or a SWITCH.
pub fn tid(record: &[u8]) -> u32 {
    match half(record, 0) {
        kind::SAMPLE => half(record, offset::TID),
        kind::SWITCH => half(record, HEADER + 4),
        _ => half(record, HEADER + 8),
    }
}

fn has_flag(record: &[u8], of_kind: u32, flag: u32) -> bool {
    half(record, 0) == of_kind && u32::from(u16::from_ne_bytes([record[4], record[5]])) & flag != 0
}

pub fn is_exec(record: &[u8]) -> bool {
    has_flag(record, kind::COMM, abi::PERF_RECORD_MISC_COMM_EXEC)
}

/// Whether it is the SWITCH of a thread that leaves its CPU of its own accord.
pub fn falls_asleep(record: &[u8]) -> bool {
    has_flag(record, kind::SWITCH, abi::PERF_RECORD_MISC_SWITCH_OUT)
        && !has_flag(
            record,
            kind::SWITCH,
            abi::PERF_RECORD_MISC_SWITCH_OUT_PREEMPT,
        )
}

/// Whether it tells of a mapping that is not executable.
fn is_data(record: &[u8]) -> bool {
    has_flag(record, kind::MMAP2, abi::PERF_RECORD_MISC_MMAP_DATA)
}

/// Whether it tells of plain memory that is not executable. An allocator makes thousands of these. And a
/// JIT compiler that makes its code writable for a moment has not removed the frames that are in it.
pub fn is_anonymous_data(record: &[u8]) -> bool {
    is_data(record) && !backing(record).is_file()
}

fn backing(record: &[u8]) -> Backing {
    let is_shared_or_writable = half(record, PROTECTION) & libc::PROT_WRITE as u32 != 0
        || half(record, PROTECTION + 4) & libc::MAP_SHARED as u32 != 0;
    let identity = Identity::new(path(record)).with_shared_or_writable(is_shared_or_writable);
    identity.backing()
}

pub fn range(record: &[u8]) -> Range<u64> {
    let start = word(record, RANGE);
    start..start.saturating_add(word(record, RANGE + 8))
}

fn path(record: &[u8]) -> &[u8] {
    let path = CStr::from_bytes_until_nul(record.get(PATH..).unwrap_or_default());
    path.map_or(&[], CStr::to_bytes)
}

/// The path of a mapping of executable memory.
pub fn code_path(record: &[u8]) -> Option<&[u8]> {
    (half(record, 0) == kind::MMAP2 && !is_data(record)).then(|| path(record))
}

/// The path and the inode of a mapping of code, if the kernel found no build id in its file.
pub fn code_without_build_id(record: &[u8]) -> Option<(&[u8], Inode)> {
    let (path, number) = (code_path(record)?, word(record, FILE_ID + 8));
    let (major, minor) = (half(record, FILE_ID), half(record, FILE_ID + 4));
    (number != 0 && !has_flag(record, kind::MMAP2, abi::PERF_RECORD_MISC_MMAP_BUILD_ID))
        .then(|| (path, (major, minor, number, word(record, FILE_ID + 16))))
}

/// Such a mapping with another minor number.
pub fn with_minor(record: &[u8], minor: u32) -> Vec<u8> {
    [
        &record[..FILE_ID + 4],
        &minor.to_ne_bytes(),
        &record[FILE_ID + 8..],
    ]
    .concat()
}

/// The addresses of a mapping that is for a JIT compiler's output. Those of an executable stack are left out,
/// as every pointer into it would pass for a return address.
pub fn anonymous_code(record: &[u8]) -> Option<Range<u64>> {
    let is_stack = code_path(record)?.starts_with(b"[stack");
    (!is_stack && backing(record) == Backing::Generated).then(|| range(record))
}

/// Whether a mapping of data is the header of a Windows binary, by which a reader knows the code that Wine
/// has read into anonymous memory.
pub fn is_windows_header(path: &[u8], file_offset: u64) -> bool {
    const ENDINGS: [&[u8]; 7] = [b"exe", b"dll", b"drv", b"sys", b"ocx", b"pyd", b"node"];
    let ending = path.rsplit(|&byte| byte == b'.').next().unwrap_or_default();
    file_offset == 0 && ENDINGS.iter().any(|it| it.eq_ignore_ascii_case(ending))
}

/// The record as the file gets it. Of a mapped data file it shows only that no code is there any more.
pub fn without_private_path(record: &[u8]) -> Cow<'_, [u8]> {
    if !is_data(record)
        || record.len() < PATH + offset::TRAILER
        || is_windows_header(path(record), word(record, FILE_OFFSET))
    {
        return record.into();
    }
    let trailer = &record[record.len() - offset::TRAILER..];
    let mut blank = [&record[..PATH], ANONYMOUS, &[0; 2], trailer].concat();
    blank[FILE_OFFSET..PROTECTION].fill(0);
    let misc = abi::PERF_RECORD_MISC_USER | abi::PERF_RECORD_MISC_MMAP_DATA;
    blank[4..6].copy_from_slice(&(misc as u16).to_ne_bytes());
    set_size(&mut blank);
    blank.into()
}

/// Gives a sample that was taken [without its period](super::attr::Attr::for_kernel) the usual layout.
pub fn with_period(record: &[u8], period: u64) -> Vec<u8> {
    let mut record = record.to_vec();
    if record.len() >= offset::CALLCHAIN {
        record.copy_within(offset::PERIOD..offset::CALLCHAIN, offset::CPU);
        record[offset::PERIOD..offset::CALLCHAIN].copy_from_slice(&period.to_ne_bytes());
    }
    record
}

/// The sample with its period multiplied by a weight.
pub fn with_weight(record: &[u8], weight: u64) -> Vec<u8> {
    let period = word(record, offset::PERIOD).saturating_mul(weight);
    let (before, after) = (&record[..offset::PERIOD], &record[offset::CALLCHAIN..]);
    [before, &period.to_ne_bytes(), after].concat()
}
