//! What `/proc` says of a process, and why one may not be traced.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{Error, ErrorKind, Result};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use unspool::AddressSpace;
use unspool_elf::{Binaries, MapsEntry, parse_maps};

/// The first word after `name:` in a thread's `status`.
pub(super) fn status(tid: u32, name: &str) -> Option<String> {
    statuses(tid, [name]).map(|[value]| value)
}

/// The same for several names, at one moment.
pub(super) fn statuses<const N: usize>(tid: u32, names: [&str; N]) -> Option<[String; N]> {
    let text = fs::read(format!("/proc/{tid}/status")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let values = names.iter().filter_map(|name| {
        let mut lines = text.lines();
        let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
        value.split_whitespace().next().map(str::to_owned)
    });
    values.collect::<Vec<_>>().try_into().ok()
}

pub(super) fn has_ended(tid: u32) -> bool {
    matches!(status(tid, "State").as_deref(), None | Some("Z" | "X"))
}

pub(super) fn comm(tid: u32) -> Vec<u8> {
    let mut comm = fs::read(format!("/proc/{tid}/comm")).unwrap_or_default();
    comm.pop();
    comm
}

/// The process that a thread belongs to, and all its threads.
pub(super) fn threads_of(tid: u32) -> Result<(u32, Vec<u32>)> {
    let none = || {
        of_process(
            tid,
            &Error::new(ErrorKind::NotFound, "there is no such process"),
        )
    };
    let pid = status(tid, "Tgid")
        .and_then(|pid| pid.parse().ok())
        .ok_or_else(none)?;
    if pid == std::process::id() {
        return Err(of_process(
            pid,
            &Error::new(
                ErrorKind::InvalidInput,
                "a process cannot stop its own threads",
            ),
        ));
    }
    let entries = fs::read_dir(format!("/proc/{pid}/task")).map_err(|_| none())?;
    let tids = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    Ok((pid, tids.collect()))
}

pub(super) fn of_process(pid: u32, error: &Error) -> Error {
    Error::new(error.kind(), format!("process {pid}: {error}"))
}

pub(super) fn ended() -> Error {
    Error::new(ErrorKind::NotFound, "it has ended, or is a kernel thread")
}

/// Explains why ptrace was probably denied. The kernel gives the same code for all of them.
pub(super) fn explain(error: Error, tid: u32) -> Error {
    if error.kind() != ErrorKind::PermissionDenied {
        return error;
    }
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let tracer = status(tid, "TracerPid").filter(|tracer| tracer != "0");
    let cause = match (tracer, scope.trim()) {
        (Some(tracer), _) => format!("process {tracer} is already tracing it"),
        (_, "3") => "kernel.yama.ptrace_scope is 3, which forbids all tracing until the next boot"
            .to_owned(),
        _ if status(tid, "Uid") != status(std::process::id(), "Uid") => {
            "it belongs to another user; run as that user, or as root with CAP_SYS_PTRACE"
                .to_owned()
        }
        (_, scope @ ("1" | "2")) => {
            format!("kernel.yama.ptrace_scope is {scope}; run as root, or set that to 0")
        }
        _ => "it is not dumpable, or a security policy forbids ptrace; that takes CAP_SYS_PTRACE"
            .to_owned(),
    };
    Error::new(error.kind(), format!("no permission to trace it: {cause}"))
}

/// The mappings of a process at one moment.
#[derive(Clone)]
pub(super) struct Maps {
    /// The thread that they were read through. The first has none if it has left before the others.
    pub tid: u32,
    /// By rising address.
    entries: Arc<[MapsEntry]>,
    /// Those of them that are executable and map a file.
    pub code_files: Arc<[MapsEntry]>,
    /// Its `mem` file, which stays with the memory that the process had when it was opened.
    memory: Option<Arc<File>>,
}

impl Maps {
    pub fn read(pid: u32, tids: &[u32]) -> Result<Self> {
        for &tid in tids {
            let memory = File::open(format!("/proc/{tid}/mem")).ok().map(Arc::new);
            match fs::read(format!("/proc/{tid}/maps")) {
                Ok(text) if !text.is_empty() => {
                    let entries: Arc<[_]> = parse_maps(&text).collect();
                    return Ok(Self {
                        tid,
                        code_files: entries.iter().filter(is_code_file).cloned().collect(),
                        entries,
                        memory,
                    });
                }
                // The files of a thread that is ending belong to root.
                Err(error) if error.kind() == ErrorKind::PermissionDenied && !has_ended(tid) => {
                    return Err(of_process(pid, &explain(error, tid)));
                }
                _ => {}
            }
        }
        Err(of_process(pid, &ended()))
    }

    /// Whether the address space that they describe is gone, after an exec or the exit. Then `mem_rw` in the
    /// kernel gives no bytes, where it otherwise gives some or an error.
    pub fn is_gone(&self) -> bool {
        (self.memory.as_ref()).is_some_and(|memory| matches!(memory.read_at(&mut [0], 0), Ok(0)))
    }

    /// The mapping that holds an address, with the anonymous ones that follow it without a gap: `mlock` or
    /// `madvise` on a part of a stack splits its mapping.
    pub fn range_at(&self, address: u64) -> Option<Range<u64>> {
        let next = self
            .entries
            .partition_point(|entry| entry.range().end <= address);
        let (first, rest) = self.entries[next..].split_first()?;
        let mut range = Some(first.range()).filter(|range| range.contains(&address))?;
        for entry in rest {
            // Of the kernel's own mappings, `[vvar]` follows the main stack.
            let path = entry.identity().path();
            let is_plain = !entry.identity().backing().is_file() && !path.starts_with(b"[v");
            if entry.range().start != range.end || !is_plain {
                break;
            }
            range.end = entry.range().end;
        }
        Some(range)
    }

    /// The executable memory, without the files that have been mapped since `before`, and whether
    /// there are any. A thread that was stopped in between may have had other code there.
    pub fn address_space(&self, before: &Self, binaries: &Binaries) -> (AddressSpace, bool) {
        let (old, new) = (before.files(), self.files());
        let is_steady =
            |entry: &&MapsEntry| !entry.identity().backing().is_file() || old.contains(&key(entry));
        let steady = self.entries.iter().filter(is_steady).cloned();
        (
            binaries.address_space_of_entries(self.tid, steady),
            old != new,
        )
    }

    fn files(&self) -> HashSet<Key<'_>> {
        self.code_files.iter().map(key).collect()
    }
}

fn is_code_file(entry: &&MapsEntry) -> bool {
    entry.is_executable() && entry.identity().backing().is_file()
}

/// A mapping's addresses, and the offset, path and inode of its file.
type Key<'a> = (Range<u64>, u64, &'a [u8], Option<(u32, u32, u64, u64)>);

fn key(entry: &MapsEntry) -> Key<'_> {
    let file = entry.identity();
    (
        entry.range(),
        entry.file_offset(),
        file.path(),
        file.inode(),
    )
}
