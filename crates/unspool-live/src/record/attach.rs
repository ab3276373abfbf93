//! Finding and following the threads of processes that already run.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::{fs, io};

use super::capture::Setup;
use super::records::{self, kind};
use super::{Error, system};

/// How often the threads are listed. One that starts meanwhile inherits the events if its creator has them,
/// and a FORK says so. If not, the next listing has it.
const MAX_LISTINGS: usize = 8;

/// What was asked for.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// These processes, each by the id of any of its threads.
    Processes(&'a [u32]),
    Threads(&'a [u32]),
}

/// What is being followed.
pub struct Attached {
    /// The processes that were asked for, or whose threads were.
    pub given: Vec<u32>,
    /// The threads that have events of their own, by process.
    pub threads: BTreeMap<u32, Vec<u32>>,
    pub warning: Option<String>,
}

pub fn attach(
    setup: &mut Setup,
    target: Target<'_>,
    with_children: bool,
) -> Result<Attached, Error> {
    let (Target::Processes(ids) | Target::Threads(ids)) = target;
    let process_of = |&id: &u32| Some(*system::status(id, "Tgid").first()?);
    // `pgrep` may well list a process that has gone since.
    let (found, gone): (Vec<u32>, Vec<u32>) = ids.iter().partition(|id| process_of(id).is_some());
    let given: Vec<u32> = found.iter().filter_map(process_of).collect();

    let mut threads = BTreeMap::<u32, Vec<u32>>::new();
    let (mut known, mut refused) = (HashSet::new(), HashSet::new());
    for _ in 0..MAX_LISTINGS {
        let listed: Vec<(u32, u32)> = match target {
            Target::Threads(_) => given.iter().copied().zip(found.iter().copied()).collect(),
            Target::Processes(_) if with_children => threads_of(&with_descendants(&given)),
            Target::Processes(_) => threads_of(&given),
        };
        let forks = setup
            .drain()
            .filter(|it| records::kind_and_size(it).0 == kind::FORK);
        known.extend(forks.filter(|_| with_children).map(records::tid));
        let count = known.len();
        for (pid, tid) in listed.into_iter().filter(|&(_, tid)| known.insert(tid)) {
            setup.jvms.attach(pid, tid);
            if !threads.contains_key(&pid) {
                setup.announce_python(pid);
            }
            setup.drain_if_due();
            match setup.follow(tid) {
                Ok(()) => threads.entry(pid).or_default().push(tid),
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                // A server may have given its workers to another user.
                Err(error)
                    if error.kind() == io::ErrorKind::PermissionDenied && !given.contains(&pid) =>
                {
                    refused.insert(pid);
                }
                Err(error) => return Err(setup.explain(&error)),
            }
        }
        if known.len() == count {
            break;
        }
    }

    let list = |ids: &[u32]| {
        ids.iter()
            .map(u32::to_string)
            .collect::<Vec<_>>()
            .join(", ")
    };
    if threads.is_empty() {
        return Err(Error::new(format_args!(
            "there is no process {}",
            list(ids)
        )));
    }
    let warnings = [
        (!gone.is_empty()).then(|| format!("there is no process {}", list(&gone))),
        (!refused.is_empty()).then(|| {
            let count = refused.len();
            format!(
                "{count} child processes are another user's and were left out, as that needs root"
            )
        }),
    ];
    Ok(Attached {
        given,
        threads,
        warning: warnings
            .into_iter()
            .flatten()
            .reduce(|one, other| format!("{one}; {other}")),
    })
}

fn numbers_in(folder: &str) -> impl Iterator<Item = u32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Each thread after its process.
fn threads_of(processes: &[u32]) -> Vec<(u32, u32)> {
    let threads = |&pid: &u32| numbers_in(&format!("/proc/{pid}/task")).map(move |tid| (pid, tid));
    processes.iter().flat_map(threads).collect()
}

/// Parents come first, so that they pass the events on. This process is no one's child here: recording it
/// would record the handling of its own samples.
fn with_descendants(processes: &[u32]) -> Vec<u32> {
    // Not every kernel has `/proc/PID/task/TID/children`.
    let mut children = HashMap::<u32, Vec<u32>>::new();
    for pid in numbers_in("/proc").filter(|&pid| pid != std::process::id()) {
        children
            .entry(parent_of(pid).unwrap_or(0))
            .or_default()
            .push(pid);
    }
    let (mut all, mut next) = (processes.to_vec(), 0);
    while let Some(pid) = all.get(next) {
        all.extend(children.remove(pid).unwrap_or_default());
        next += 1;
    }
    all
}

/// From `pid (name) state ppid ...`, where the name may hold anything.
fn parent_of(pid: u32) -> Option<u32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let rest = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(rest)
        .ok()?
        .split_whitespace()
        .nth(1)?
        .parse()
        .ok()
}
