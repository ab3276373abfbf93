//! The system calls that the standard library lacks.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{fs, io, mem};

use crate::remote::clock;

/// The result of a system call that gives nothing.
pub fn check(result: libc::c_int) -> io::Result<()> {
    match result {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// The result of a system call that opens something.
///
/// # Safety
///
/// `result` must be negative, or a descriptor that nothing else owns.
pub unsafe fn descriptor(result: libc::c_long) -> io::Result<OwnedFd> {
    match result {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the caller vouches for it.
        _ => Ok(unsafe { OwnedFd::from_raw_fd(result as i32) }),
    }
}

pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// A number under `/proc/sys/kernel`.
pub fn kernel_setting(name: &str) -> Option<i64> {
    let text = fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?;
    text.trim().parse().ok()
}

/// The CPUs that are online, whichever of them this process may use: the recorded one may use others.
pub fn online_cpus() -> io::Result<Vec<u32>> {
    const LIST: &str = "/sys/devices/system/cpu/online";
    let text =
        fs::read_to_string(LIST).map_err(|error| io::Error::other(format!("{LIST}: {error}")))?;
    parse_cpus(&text).ok_or_else(|| io::Error::other(format!("{LIST} is no list of CPUs")))
}

/// A list such as `0-3,8`.
fn parse_cpus(text: &str) -> Option<Vec<u32>> {
    let mut cpus = Vec::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend((first.parse::<u16>().ok()?..=last.parse().ok()?).map(u32::from));
    }
    Some(cpus)
}

/// The type of each CPU's PMU, on a processor with several kinds of core. `devices` lists the PMUs, and
/// those of cores have a file `cpus`.
pub fn hybrid_pmus(devices: &Path) -> HashMap<u32, u32> {
    let read = |pmu: fs::DirEntry| {
        let text = |name| fs::read_to_string(pmu.path().join(name)).ok();
        let (cpus, kind) = (
            parse_cpus(&text("cpus")?)?,
            text("type")?.trim().parse().ok()?,
        );
        Some(cpus.into_iter().map(move |cpu| (cpu, kind)))
    };
    let pmus = fs::read_dir(devices).into_iter().flatten().flatten();
    let pmus: Vec<_> = pmus.filter_map(read).collect();
    match pmus.len() {
        ..2 => HashMap::new(),
        _ => pmus.into_iter().flatten().collect(),
    }
}

/// A moment as the records give it.
pub fn record_time(moment: Instant) -> u64 {
    clock::now().saturating_sub(moment.elapsed().as_nanos() as u64)
}

/// The bytes that an ordinary user may still write to a file's file system, and its size.
pub fn free_space(file: &File) -> io::Result<[u64; 2]> {
    // SAFETY: `statvfs` is integers, and the call gets a valid pointer to it.
    unsafe {
        let mut status: libc::statvfs = mem::zeroed();
        check(libc::fstatvfs(file.as_raw_fd(), &mut status))?;
        Ok([status.f_bavail as u64, status.f_blocks as u64]
            .map(|it| it.saturating_mul(status.f_frsize as u64)))
    }
}

/// The limit on descriptors before we first raised it.
static FILE_LIMIT: OnceLock<libc::rlimit> = OnceLock::new();

/// Lets this process open as many files as its hard limit allows.
pub fn raise_file_limit() {
    // SAFETY: `rlimit` is two integers, and both calls get a valid pointer to it.
    unsafe {
        let mut limit: libc::rlimit = mem::zeroed();
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 && limit.rlim_cur < limit.rlim_max
        {
            FILE_LIMIT.get_or_init(|| limit);
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}

/// Has a command start with the limit that we were given. A program that uses `select` relies on it.
pub fn with_given_file_limit(command: &mut Command) -> &mut Command {
    let Some(&limit) = FILE_LIMIT.get() else {
        return command;
    };
    // SAFETY: `setrlimit` is a plain system call, so it may be made between fork and exec.
    unsafe { command.pre_exec(move || check(libc::setrlimit(libc::RLIMIT_NOFILE, &limit))) }
}

/// The numbers after `name:` in a task's `status`.
pub fn status(tid: u32, name: &str) -> Vec<u32> {
    let text = fs::read(format!("/proc/{tid}/status")).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let value = text
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    let words = value.unwrap_or_default().split_whitespace();
    words.filter_map(|word| word.parse().ok()).collect()
}

/// Waits until one of these can be read, a signal comes, or the time is up. Returns what happened to
/// any of them, as `POLLIN` and its like.
pub fn poll<'a>(files: impl Iterator<Item = BorrowedFd<'a>>, timeout: Duration) -> i16 {
    let entry = |file: BorrowedFd<'_>| libc::pollfd {
        fd: file.as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    let mut entries: Vec<_> = files.map(entry).collect();
    // SAFETY: the pointer and the count are those of the vector.
    unsafe {
        libc::poll(
            entries.as_mut_ptr(),
            entries.len() as _,
            timeout.as_millis() as i32,
        )
    };
    entries.iter().fold(0, |all, entry| all | entry.revents)
}

/// Tells when a process has ended, and leaves it for its parent to reap.
pub struct ExitWatch {
    pid: u32,
    /// There is none before Linux 5.3.
    pidfd: Option<OwnedFd>,
}

impl ExitWatch {
    pub fn new(pid: u32) -> Self {
        // SAFETY: the call takes two integers and gives a new descriptor.
        let pidfd = unsafe { descriptor(libc::syscall(libc::SYS_pidfd_open, pid, 0)) }.ok();
        Self { pid, pidfd }
    }

    pub fn has_exited(&self) -> bool {
        match &self.pidfd {
            Some(pidfd) => {
                poll(
                    [std::os::fd::AsFd::as_fd(pidfd)].into_iter(),
                    Duration::ZERO,
                ) != 0
            }
            None => fs::read(format!("/proc/{}/status", self.pid)).map_or(true, |status| {
                let status = String::from_utf8_lossy(&status);
                status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n")
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cpu_of_a_hybrid_processor_has_its_own_pmu() {
        let devices = tempfile::tempdir().unwrap();
        let add = |name, files: &[(&str, &str)]| {
            let pmu = devices.path().join(name);
            fs::create_dir(&pmu).unwrap();
            files
                .iter()
                .for_each(|(name, text)| fs::write(pmu.join(name), text).unwrap());
            hybrid_pmus(devices.path())
        };
        add("uncore_imc", &[("type", "12\n"), ("cpumask", "0\n")]);
        assert!(add("cpu_core", &[("type", "4\n"), ("cpus", "0-1\n")]).is_empty());
        assert_eq!(
            add("cpu_atom", &[("type", "10\n"), ("cpus", "2\n")]),
            HashMap::from([(0, 4), (1, 4), (2, 10)])
        );
    }

    #[test]
    fn a_list_of_cpus_may_have_gaps() {
        assert_eq!(parse_cpus("0-2,5,8-9\n"), Some(vec![0, 1, 2, 5, 8, 9]));
        assert_eq!(parse_cpus(""), None);
    }

    #[test]
    fn an_exit_is_seen_before_the_process_is_reaped_also_without_a_pidfd() {
        let mut child = Command::new("sleep").arg("60").spawn().unwrap();
        let pid = child.id();
        let watches = [ExitWatch::new(pid), ExitWatch { pid, pidfd: None }];
        assert!(!watches.iter().any(ExitWatch::has_exited));
        child.kill().unwrap();
        while !watches.iter().all(ExitWatch::has_exited) {
            std::thread::yield_now();
        }
        assert!(child.try_wait().unwrap().is_some());
    }
}
