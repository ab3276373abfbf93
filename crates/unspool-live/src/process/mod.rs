//! The stacks of another process's threads.
//!
//! Each thread is stopped only while its registers and the top of its stack are copied, and is
//! walked when it runs again. If the walk reads memory that was not copied, as on another stack,
//! the thread is stopped again and that is copied too. So every trace comes from a single stop.

mod code;
mod copy;
mod procfs;
mod stop;

use std::io;

use unspool::{AddressSpace, End, OwnedTrace, Unwinder};
use unspool_elf::Binaries;

use self::copy::Plan;
use self::procfs::Maps;

/// How often one thread is stopped. From a cgo call to its goroutine, each pointer takes one.
const MAX_STOPS: usize = 8;

/// The call chain of each thread of a running process.
///
/// ```no_run
/// use unspool_elf::{Binaries, Search};
///
/// let binaries = Binaries::new(Search::new());
/// let process = unspool_live::Process::capture(4242, &binaries, &mut unspool::Unwinder::new())?;
/// for thread in process.threads() {
///     println!("{}: {:?}", thread.tid(), thread.trace().frames());
/// }
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Process {
    pid: u32,
    threads: Vec<Thread>,
    warnings: Vec<String>,
}

/// One thread of a [`Process`].
#[derive(Clone, Debug)]
pub struct Thread {
    tid: u32,
    comm: Vec<u8>,
    trace: OwnedTrace,
    space: AddressSpace,
}

impl Process {
    /// Stops each thread in turn with `ptrace`, and finds its call chain. The process runs on
    /// whatever happens, even if this one is killed, and loses no signal. As under any debugger, a
    /// few blocking calls such as `epoll_wait` return `EINTR`.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such process, and `PermissionDenied` if it may not be traced. The
    /// message says why, and what would allow it.
    pub fn capture(pid: u32, binaries: &Binaries, unwinder: &mut Unwinder) -> io::Result<Self> {
        let (pid, tids) = procfs::threads_of(pid)?;
        let mut process = Self {
            pid,
            threads: Vec::new(),
            warnings: Vec::new(),
        };
        let mut pending: Vec<_> = tids.iter().map(|&tid| (tid, Plan::default())).collect();
        let (mut before, mut refusal) = (Maps::read(pid, &tids)?, None);
        for _ in 0..MAX_STOPS {
            let mut copies = Vec::new();
            for (tid, plan) in std::mem::take(&mut pending) {
                let comm = procfs::comm(tid);
                match stop::copy_thread(tid, &plan, &before) {
                    Ok(Some(copy)) => copies.push((tid, comm, plan, copy)),
                    Ok(None) => {}
                    Err(error) => {
                        let error = procfs::explain(error, tid);
                        process.warnings.push(format!("thread {tid}: {error}"));
                        refusal.get_or_insert(error);
                    }
                }
            }
            // A process that has ended since can have changed nothing more.
            let after = Maps::read(pid, &tids).unwrap_or_else(|_| before.clone());
            let (mut space, has_changed) = after.address_space(&before, binaries);
            for (tid, comm, mut plan, copy) in copies {
                let trace = code::unwind(unwinder, &mut space, &copy, after.tid, binaries);
                let is_short = !matches!(trace.end(), End::Root | End::DepthLimit);
                if is_short && !copy.is_asleep && (plan.extend(&copy, &after) || has_changed) {
                    pending.push((tid, plan));
                }
                if copy.is_asleep {
                    process.warnings.push(format!(
                        "thread {tid}: it is asleep in the kernel and did not stop, so only its pc and sp are known"
                    ));
                }
                let space = space.clone();
                process.add(Thread {
                    tid,
                    comm,
                    trace,
                    space,
                });
            }
            if pending.is_empty() {
                break;
            }
            before = after;
        }
        match (process.threads.is_empty(), refusal) {
            (false, _) => Ok(process),
            (true, Some(error)) => Err(procfs::of_process(pid, &error)),
            (true, None) => Err(procfs::of_process(pid, &procfs::ended())),
        }
    }

    /// Adds a thread, or replaces the trace of its earlier stop.
    fn add(&mut self, thread: Thread) {
        let order = |thread: &Thread| (thread.tid != self.pid, thread.tid);
        match self.threads.binary_search_by_key(&order(&thread), order) {
            Ok(index) => self.threads[index] = thread,
            Err(index) => self.threads.insert(index, thread),
        }
    }

    /// The id of the process, even if that of one of its threads was given.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The threads, at least one: the first, and then by their ids. Those that ended meanwhile are left out.
    pub fn threads(&self) -> &[Thread] {
        &self.threads
    }

    /// A sentence for each thread that could not be stopped.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

impl Thread {
    /// The thread's id.
    pub fn tid(&self) -> u32 {
        self.tid
    }

    /// The thread's name.
    pub fn comm(&self) -> &[u8] {
        &self.comm
    }

    /// Its call chain.
    pub fn trace(&self) -> &OwnedTrace {
        &self.trace
    }

    /// The executable memory of the process when the thread was stopped, by which to name its frames.
    pub fn address_space(&self) -> &AddressSpace {
        &self.space
    }
}
