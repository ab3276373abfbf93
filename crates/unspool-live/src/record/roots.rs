//! Reaching the files of a process that has a root of its own, also for a moment after it has gone.
//!
//! A process in a container may live for less than a round, and its files are seen only through
//! `/proc/PID/root` of a process that is still there. So the recorder holds on to each container's root.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::system;

const MAX_ROOTS: usize = 64;
/// How often it is asked whether a root's processes still live.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Roots {
    own: Option<View>,
    list: Mutex<Vec<Root>>,
}

/// What decides where a process's files are, and what it calls itself.
#[derive(Clone, Copy, PartialEq, Eq)]
struct View {
    mount_namespace: u64,
    pid_namespace: u64,
    /// The device and the inode.
    root: (u64, u64),
}

struct Root {
    view: View,
    folder: PathBuf,
    /// The descriptor that `folder` leads through, and the namespace, without which the mounts under it
    /// would go with the last process.
    held: Option<Arc<[File; 2]>>,
    processes: HashMap<u32, Process>,
}

struct Process {
    /// Its id in its own namespace.
    inner_pid: u32,
    checked: Instant,
    is_gone: bool,
}

impl View {
    fn of(process: impl std::fmt::Display) -> Option<Self> {
        let metadata = |name| fs::metadata(format!("/proc/{process}/{name}")).ok();
        Some(Self {
            mount_namespace: metadata("ns/mnt")?.ino(),
            pid_namespace: metadata("ns/pid").map_or(0, |namespace| namespace.ino()),
            root: metadata("root").map(|root| (root.dev(), root.ino()))?,
        })
    }
}

/// A recorded path under a directory.
pub fn within(folder: &Path, path: &[u8]) -> PathBuf {
    folder.join(OsStr::from_bytes(path.strip_prefix(b"/").unwrap_or(path)))
}

impl Roots {
    pub fn new() -> Self {
        Self {
            own: View::of("self"),
            list: Mutex::default(),
        }
    }

    /// Takes note of a process, if it sees other files or ids than we do.
    pub fn note(&self, pid: u32) {
        let Some(view) = View::of(pid).filter(|&view| Some(view) != self.own) else {
            return;
        };
        let mut list = lock(&self.list);
        if list.len() < MAX_ROOTS && list.iter().all(|root| root.view != view) {
            let root = self.open(pid, view, &list);
            list.extend(root);
        }
        let process = || Process {
            inner_pid: system::status(pid, "NSpid").pop().unwrap_or(pid),
            checked: Instant::now(),
            is_gone: false,
        };
        if let Some(root) = list.iter_mut().find(|root| root.view == view) {
            root.processes.entry(pid).or_insert_with(process);
        }
    }

    /// A descriptor keeps its file system from being unmounted, so a `chroot` is reached by its path where
    /// the top of its namespace is known.
    fn open(&self, pid: u32, view: View, known: &[Root]) -> Option<Root> {
        let link = |name| format!("/proc/{pid}/{name}");
        let path = fs::read_link(link("root")).ok()?;
        let mut same = known
            .iter()
            .filter(|it| it.view.mount_namespace == view.mount_namespace);
        let by_path = |top: &Path, held| {
            let folder = within(top, path.as_os_str().as_bytes());
            let is_it = fs::metadata(&folder).is_ok_and(|it| (it.dev(), it.ino()) == view.root);
            is_it.then_some((folder, held))
        };
        let reached = match self.own {
            Some(own) if own.mount_namespace == view.mount_namespace => by_path("/".as_ref(), None),
            _ => same.find_map(|top| by_path(&top.folder, top.held.clone())),
        };
        let (folder, held) = reached.or_else(|| {
            let held = [
                File::open(link("root")).ok()?,
                File::open(link("ns/mnt")).ok()?,
            ];
            let folder = format!("/proc/self/fd/{}", held[0].as_raw_fd());
            Some((folder.into(), Some(Arc::new(held))))
        })?;
        Some(Root {
            view,
            folder,
            held,
            processes: HashMap::new(),
        })
    }

    /// Lets go of the roots whose processes were gone before `now`, which is how far the records have
    /// been handled.
    pub fn release(&self, now: Instant) {
        lock(&self.list).retain_mut(|root| {
            root.processes.retain(|&pid, process| {
                if now < process.checked + CHECK_INTERVAL {
                    return true;
                }
                process.checked = Instant::now();
                !std::mem::replace(&mut process.is_gone, View::of(pid) != Some(root.view))
            });
            !root.processes.is_empty()
        });
    }

    /// The root of a process, living or just gone, and the id by which it knows itself.
    pub fn of_process(&self, pid: u32) -> (PathBuf, u32) {
        let list = lock(&self.list);
        let known = list
            .iter()
            .rev()
            .find_map(|root| Some((root.folder.clone(), root.processes.get(&pid)?.inner_pid)));
        known.unwrap_or(("/".into(), pid))
    }

    /// The roots other than our own.
    pub fn others(&self) -> Vec<PathBuf> {
        lock(&self.list)
            .iter()
            .map(|root| root.folder.clone())
            .collect()
    }
}
