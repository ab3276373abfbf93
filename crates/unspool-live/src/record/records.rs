//! The little that the recorder reads of records itself, and those that it makes up for what was there
//! before it began (`include/uapi/linux/perf_event.h`).

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::ops::Range;

use super::attr::offset;

pub const HEADER: usize = 8;

pub mod kind {
    pub const MMAP: u32 = 1;
    pub const COMM: u32 = 3;
    pub const FORK: u32 = 7;
    pub const SAMPLE: u32 = 9;
    pub const MMAP2: u32 = 10;
    pub const LOST_SAMPLES: u32 = 13;
    pub const FINISHED_ROUND: u32 = 68;
}

pub const KERNEL: u16 = 1;
pub const USER: u16 = 2;
/// In a mapping, that it is not executable. In a COMM, that it comes from an exec.
const DATA_OR_EXEC: u16 = 1 << 13;
/// In an MMAP2.
const INODE: usize = 48;
const PATH: usize = 72;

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

/// The process of a mapping, a COMM, a FORK or an EXIT.
pub fn pid(record: &[u8]) -> u32 {
    half(record, HEADER)
}

/// The thread of a FORK or an EXIT.
pub fn tid(record: &[u8]) -> u32 {
    half(record, HEADER + 8)
}

fn has_flag(record: &[u8], of_kind: u32) -> bool {
    half(record, 0) == of_kind && u16::from_ne_bytes([record[4], record[5]]) & DATA_OR_EXEC != 0
}

pub fn is_exec(record: &[u8]) -> bool {
    has_flag(record, kind::COMM)
}

/// Whether it tells of plain memory that is not executable. An allocator makes thousands of these. And a
/// JIT compiler that makes its code writable for a moment has not removed the frames that are in it.
pub fn is_anonymous_data(record: &[u8]) -> bool {
    has_flag(record, kind::MMAP2) && word(record, INODE) == 0
}

/// The addresses of a mapping of executable memory that has no file, and is not the kernel's own.
pub fn anonymous_code(record: &[u8]) -> Option<Range<u64>> {
    let (start, path) = (word(record, HEADER + 8), record.get(PATH..)?);
    (half(record, 0) == kind::MMAP2
        && !has_flag(record, kind::MMAP2)
        && (path.starts_with(b"//anon") || path.starts_with(b"[anon")))
    .then(|| start..start.saturating_add(word(record, HEADER + 16)))
}

/// A record of these parts, padded to a multiple of 8.
pub fn build(kind: u32, misc: u16, parts: &[&[u8]]) -> Vec<u8> {
    let mut record = [
        &kind.to_ne_bytes()[..],
        &misc.to_ne_bytes(),
        &[0; 2],
        &parts.concat(),
    ]
    .concat();
    record.resize(record.len().next_multiple_of(8), 0);
    set_size(&mut record);
    record
}

/// One that ends as the kernel's do. With no time it takes effect at once, and with no id it belongs to
/// the first event.
fn made_up(kind: u32, misc: u16, parts: &[&[u8]]) -> Vec<u8> {
    let mut record = build(kind, misc, parts);
    record.extend([0; offset::TRAILER]);
    set_size(&mut record);
    record
}

pub fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

pub fn halves(halves: &[u32]) -> Vec<u8> {
    halves.iter().flat_map(|half| half.to_ne_bytes()).collect()
}

/// The total of all losses, those that the kernel's own records told of included.
pub fn lost_samples(count: u64, event_id: u64) -> Vec<u8> {
    build(
        kind::LOST_SAMPLES,
        0,
        &[&words(&[count, 0, 0, 0, event_id])],
    )
}

/// Where the kernel and its modules lie. The addresses are 0 for a user who may not know them.
pub fn describe_kernel() -> Vec<Vec<u8>> {
    let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
    let modules = fs::read_to_string("/proc/modules").unwrap_or_default();
    let module = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [name, size, _, _, _, start, ..] => {
            Some((hex(start)?, size.parse().ok()?, 0, format!("[{name}]")))
        }
        _ => None,
    };
    let modules: Vec<_> = modules
        .lines()
        .filter_map(module)
        .filter(|it| it.0 != 0)
        .collect();

    let symbols = File::open("/proc/kallsyms").map(|file| BufReader::new(file).lines());
    let mut symbols = symbols.into_iter().flatten().map_while(Result::ok);
    let reference = symbols.find_map(|line| {
        let name = ["_text", "_stext"]
            .into_iter()
            .find(|name| line.split(' ').nth(2) == Some(name))?;
        Some((hex(line.split(' ').next()?)?, name))
    });
    let (text, name) = reference.unwrap_or((0, "_text"));
    let above = modules
        .iter()
        .map(|module| module.0)
        .filter(|&start| start > text);
    let size = if text == 0 {
        0
    } else {
        above.min().unwrap_or(u64::MAX) - text
    };
    let image = (text, size, text, format!("[kernel.kallsyms]{name}"));

    let record = |(start, size, offset, name): (u64, u64, u64, String)| {
        let place = words(&[start, size, offset]);
        made_up(
            kind::MMAP,
            KERNEL,
            &[&halves(&[u32::MAX, 0]), &place, name.as_bytes(), &[0]],
        )
    };
    [image].into_iter().chain(modules).map(record).collect()
}

pub fn threads_of(pid: u32) -> io::Result<Vec<u32>> {
    let entries = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    Ok(entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect())
}

/// The names of a running process's threads, and its mappings.
pub fn describe_process(pid: u32, threads: &[u32]) -> Vec<Vec<u8>> {
    let read = |tid: u32, name| fs::read(format!("/proc/{pid}/task/{tid}/{name}")).ok();
    let comm = |&tid: &u32| {
        let name = read(tid, "comm")?;
        Some(made_up(
            kind::COMM,
            USER,
            &[&halves(&[pid, tid]), name.strip_suffix(b"\n")?, &[0]],
        ))
    };
    // A first thread that has exited shows no mappings.
    let maps = threads
        .iter()
        .find_map(|&tid| read(tid, "maps").filter(|maps| !maps.is_empty()));
    let maps = maps.unwrap_or_default();
    let mappings = maps
        .split(|&byte| byte == b'\n')
        .filter_map(|line| mapping(pid, line));
    threads.iter().filter_map(comm).chain(mappings).collect()
}

/// An MMAP2 from `start-end permissions offset major:minor inode path`.
fn mapping(pid: u32, line: &[u8]) -> Option<Vec<u8>> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || str::from_utf8(fields.next()?).ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let ((start, end), permissions, offset) = (field()?.split_once('-')?, field()?, field()?);
    let ((major, minor), inode) = (field()?.split_once(':')?, field()?.parse().ok()?);
    let path = fields
        .next()
        .map(<[u8]>::trim_ascii_start)
        .filter(|path| !path.is_empty());

    let has = |letter| u32::from(permissions.contains(letter));
    let parts: [&[u8]; 7] = [
        &halves(&[pid, pid]),
        &words(&[
            hex(start)?,
            hex(end)?.checked_sub(hex(start)?)?,
            hex(offset)?,
        ]),
        &halves(&[hex(major)? as u32, hex(minor)? as u32]),
        &words(&[inode, 0]),
        &halves(&[
            has('r') | has('w') << 1 | has('x') << 2,
            has('s') | has('p') << 1,
        ]),
        path.unwrap_or(b"//anon"),
        &[0],
    ];
    let misc = if has('x') == 1 {
        USER
    } else {
        USER | DATA_OR_EXEC
    };
    (line.len() < 8192).then(|| made_up(kind::MMAP2, misc, &parts))
}
