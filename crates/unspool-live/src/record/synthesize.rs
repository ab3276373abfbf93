//! The records that the recorder synthesizes, as perf does, for what the kernel does not report: mostly what
//! was there before the recording began.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use perf_event_open_sys::bindings as abi;
use unspool_elf::{BuildId, Finder, Search, parse_maps};

use super::records::{self, ANONYMOUS, kind};

const USER: u32 = abi::PERF_RECORD_MISC_USER;
/// The kernel's `BUILD_ID_SIZE_MAX`.
const MAX_BUILD_ID: usize = 20;
/// A path in a record has at most `PATH_MAX` bytes.
const MAX_PATH: usize = 4096;

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

fn halves(halves: &[u32]) -> Vec<u8> {
    halves.iter().flat_map(|half| half.to_ne_bytes()).collect()
}

/// A record of these parts, padded to a multiple of 8, and then the trailer.
fn build(kind: u32, misc: u32, parts: &[&[u8]], trailer: &[u8]) -> Vec<u8> {
    let header = [
        &kind.to_ne_bytes()[..],
        &(misc as u16).to_ne_bytes(),
        &[0; 2],
    ];
    let mut record = [header.concat(), parts.concat()].concat();
    record.resize(record.len().next_multiple_of(8), 0);
    record.extend_from_slice(trailer);
    records::set_size(&mut record);
    record
}

/// With no time a record takes effect at once, and with no id it belongs to the first event.
fn trailer(pid: u32, tid: u32, time: u64, event_id: u64) -> Vec<u8> {
    [halves(&[pid, tid]), words(&[time, 0, event_id])].concat()
}

fn untimed(kind: u32, misc: u32, parts: &[&[u8]]) -> Vec<u8> {
    build(kind, misc, parts, &trailer(0, 0, 0, 0))
}

/// The total of all losses, those that the kernel's own records told of included.
pub fn lost_samples(count: u64, event_id: u64) -> Vec<u8> {
    let trailer = trailer(0, 0, 0, event_id);
    build(kind::LOST_SAMPLES, 0, &[&words(&[count])], &trailer)
}

/// The sample and the switch record of a thread that goes to sleep. The sample has no frames yet.
pub fn sleep(pid: u32, tid: u32, time: u64, pc: u64, event_id: u64) -> [Vec<u8>; 2] {
    // The CPU and the period, and then no chain, no registers and no stack.
    let rest = words(&[time, 0, 1, 0, 0, 0]);
    let sample: [&[u8]; 3] = [&words(&[event_id, pc]), &halves(&[pid, tid]), &rest];
    let out = abi::PERF_RECORD_MISC_SWITCH_OUT;
    [
        build(kind::SAMPLE, USER, &sample, &[]),
        build(kind::SWITCH, out, &[], &trailer(pid, tid, time, 0)),
    ]
}

/// Where the kernel and its modules lie. The addresses are 0 for a user who may not know them.
pub fn kernel() -> Vec<Vec<u8>> {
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

    let (text, name) = kernel_text("/proc/kallsyms".as_ref()).unwrap_or((0, "_text"));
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
        untimed(
            kind::MMAP,
            abi::PERF_RECORD_MISC_KERNEL,
            &[&halves(&[u32::MAX, 0]), &place, name.as_bytes(), &[0]],
        )
    };
    [image].into_iter().chain(modules).map(record).collect()
}

/// The address and the name of the symbol at the start of the kernel's code, by a copy of `kallsyms`.
pub fn kernel_text(kallsyms: &std::path::Path) -> Option<(u64, &'static str)> {
    let lines = BufReader::new(File::open(kallsyms).ok()?).lines();
    lines.map_while(Result::ok).find_map(|line| {
        let is_named = |name: &&str| line.split(' ').nth(2) == Some(name);
        let name = ["_text", "_stext"].into_iter().find(is_named)?;
        Some((u64::from_str_radix(line.split(' ').next()?, 16).ok()?, name))
    })
}

/// Describes running processes, and reads the build id of a file once however many map it.
#[derive(Default)]
pub struct Processes {
    /// By device and inode.
    build_ids: HashMap<[u64; 3], Option<BuildId>>,
}

impl Processes {
    /// The names of a process's threads, and its code.
    pub fn describe(&mut self, pid: u32, threads: &[u32]) -> Vec<Vec<u8>> {
        let read = |tid: u32, name| fs::read(format!("/proc/{pid}/task/{tid}/{name}")).ok();
        let comm = |&tid: &u32| {
            let name = read(tid, "comm")?;
            let parts: [&[u8]; 3] = [&halves(&[pid, tid]), name.strip_suffix(b"\n")?, &[0]];
            Some(untimed(kind::COMM, USER, &parts))
        };
        // A first thread that has exited shows no mappings.
        let maps = |&tid: &u32| Some((tid, read(tid, "maps").filter(|maps| !maps.is_empty())?));
        let (tid, maps) = threads.iter().find_map(maps).unwrap_or_default();
        let lines = maps.split(|&byte| byte == b'\n');
        let mappings = lines.filter_map(|line| self.mapping(pid, tid, line));
        threads.iter().filter_map(comm).chain(mappings).collect()
    }

    /// An MMAP2 from `start-end permissions offset major:minor inode path`. As the kernel's, it has the
    /// file's build id if there is one, so that two builds under one path are told apart.
    fn mapping(&mut self, pid: u32, tid: u32, line: &[u8]) -> Option<Vec<u8>> {
        let entry = parse_maps(line).next()?;
        let (range, path) = (entry.range(), entry.identity().path());
        let is_needed =
            entry.is_executable() || records::is_windows_header(path, entry.file_offset());
        if !is_needed || path.len() > MAX_PATH {
            return None;
        }
        let mut fields = line.split(|&byte| byte == b' ').map(str::from_utf8);
        let (permissions, device) = (fields.nth(1)?.ok()?, fields.nth(1)?.ok()?);
        let ((major, minor), inode) = (device.split_once(':')?, fields.next()?.ok()?.parse().ok()?);
        let hex = |text| u32::from_str_radix(text, 16).ok();
        let (major, minor) = (hex(major)?, hex(minor)?);

        let read_id = || {
            let identity = entry.identity().clone().with_process(tid, range.clone());
            Search::new().find(&identity).ok()?.build_id().cloned()
        };
        let id = match entry.is_executable() && entry.identity().backing().is_file() && inode != 0 {
            true => (self.build_ids.entry([major.into(), minor.into(), inode]))
                .or_insert_with(read_id)
                .as_ref(),
            false => None,
        };
        let (misc, file) = match id
            .map(BuildId::as_bytes)
            .filter(|id| id.len() <= MAX_BUILD_ID)
        {
            Some(id) => {
                let mut field = [&[id.len() as u8, 0, 0, 0], id].concat();
                field.resize(4 + MAX_BUILD_ID, 0);
                (abi::PERF_RECORD_MISC_MMAP_BUILD_ID, field)
            }
            None => (
                abi::PERF_RECORD_MISC_MMAP_DATA * u32::from(!entry.is_executable()),
                [halves(&[major, minor]), words(&[inode, 0])].concat(),
            ),
        };
        let bits = |letters: &[(char, i32)]| {
            let given = letters.iter().filter(|(it, _)| permissions.contains(*it));
            given.fold(0, |all, (_, bit)| all | *bit as u32)
        };
        let parts: [&[u8]; 6] = [
            &halves(&[pid, pid]),
            &words(&[range.start, range.end - range.start, entry.file_offset()]),
            &file,
            &halves(&[
                bits(&[
                    ('r', libc::PROT_READ),
                    ('w', libc::PROT_WRITE),
                    ('x', libc::PROT_EXEC),
                ]),
                bits(&[('s', libc::MAP_SHARED), ('p', libc::MAP_PRIVATE)]),
            ]),
            if path.is_empty() { ANONYMOUS } else { path },
            &[0],
        ];
        Some(untimed(kind::MMAP2, USER | misc, &parts))
    }
}
