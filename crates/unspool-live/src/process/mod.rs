//! The stacks of another process's threads.
//!
//! A sleeping thread is read as it sleeps, if that gives its whole stack. Any other is stopped only while
//! its registers and the top of its stack are copied, and is walked when it runs again. If the walk reads
//! memory that was not copied, as on another stack, the thread is stopped again and that is copied too.
//! So every trace comes from a single stop. If the mappings were not those of that instant, they are read
//! during the next stop too.

mod asleep;
mod code;
mod copy;
mod pending;
mod procfs;
#[cfg(feature = "record")]
pub(crate) mod sleepers;
mod stop;
mod tracer;
mod walker;
mod witness;
mod worker;

use std::time::Duration;
use std::{io, thread};

use unspool::{AddressSpace, OwnedTrace, Unwinder};
use unspool_elf::Binaries;

use self::pending::{Pending, Retries, Verdict};
use self::procfs::Maps;
use self::walker::Walker;

/// How often to begin again because the process has run another program.
const MAX_EXECS: u32 = 32;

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
    state: char,
    trace: OwnedTrace,
    space: AddressSpace,
}

impl Process {
    /// Finds the call chain of each thread in turn, and stops it with `ptrace` where that is needed. The
    /// process runs on whatever happens, even if this one is killed, and loses no signal. In a thread
    /// that has to be stopped, a few calls with a timeout, such as `epoll_wait`, return `EINTR`.
    ///
    /// # Errors
    ///
    /// `NotFound` if there is no such process, and `PermissionDenied` if it may not be traced. The
    /// message says why, and what would allow it. `Interrupted` if it does nothing but exec.
    pub fn capture(pid: u32, binaries: &Binaries, unwinder: &mut Unwinder) -> io::Result<Self> {
        let (mut pid, mut retries) = (pid, Retries::default());
        for _ in 0..MAX_EXECS {
            let captured = procfs::threads_of(pid).and_then(|(leader, tids)| {
                // An exec ends all other threads.
                pid = leader;
                Self::of_program(pid, &tids, binaries, unwinder)
            });
            match captured {
                Ok(Some(process)) => return Ok(process),
                Ok(None) => {}
                Err(error) => thread::sleep(retries.pause_after(&error).ok_or(error)?),
            }
        }
        let error = io::Error::new(io::ErrorKind::Interrupted, "it keeps calling exec");
        Err(procfs::of_process(pid, &error))
    }

    /// `None` if an exec or the exit came before the threads were copied.
    fn of_program(
        pid: u32,
        tids: &[u32],
        binaries: &Binaries,
        unwinder: &mut Unwinder,
    ) -> io::Result<Option<Self>> {
        let mut process = Self {
            pid,
            threads: Vec::new(),
            warnings: Vec::new(),
        };
        let mut before = Maps::read(pid, tids)?;
        let (mut walker, plan) = Walker::new(&before, binaries, unwinder);
        // Listed after the mappings, they are the threads of the program that has those.
        let tids = &procfs::threads_of(pid)?.1;
        let pending = tids.iter().map(|&tid| Pending::new(tid, plan.clone()));
        let mut pending: Vec<_> = pending.collect();
        while !pending.is_empty() {
            let (mut copies, mut refused) = (Vec::new(), Vec::new());
            for mut thread in pending.drain(..) {
                let comm = procfs::comm(thread.tid);
                match thread.copy(&before) {
                    Ok(copy) => copies.extend(copy.map(|copy| (thread, comm, copy))),
                    Err(error) => {
                        let error = procfs::explain(error, thread.tid);
                        refused.push((thread, error));
                    }
                }
            }
            let after = Maps::read(pid, tids).ok();
            // These copies may be of another program than the mappings. Earlier ones stand.
            if before.is_gone() {
                return Ok(Some(process).filter(|process| !process.threads.is_empty()));
            }
            if copies.is_empty() && process.threads.is_empty() {
                let error = refused.pop().map_or_else(procfs::ended, |(_, error)| error);
                return Err(procfs::of_process(pid, &error));
            }
            // An exec or an exit ends the threads first. What was mapped since `before` is then unknown.
            let (is_stale, after) = (after.is_none(), after.unwrap_or_else(|| before.clone()));
            let (mut shared, has_changed) = after.address_space(&before, binaries);
            let has_changed = has_changed || is_stale;
            for (mut thread, comm, mut copy) in copies {
                let mut own = copy.maps.as_mut().map(|maps| {
                    // Its binaries are opened later, when the thread may have ended.
                    maps.tid = after.tid;
                    maps.address_space(maps, binaries).0
                });
                let space = own.as_mut().unwrap_or(&mut shared);
                let walked = walker.walk(&mut copy, &mut thread.plan, space, after.tid);
                let (tid, verdict) = (
                    thread.tid,
                    thread.judge(&walked, &copy, &after, has_changed),
                );
                if verdict != Verdict::Discarded {
                    process.add(Thread {
                        tid,
                        comm,
                        state: thread.state,
                        trace: walked.trace,
                        space: space.clone(),
                    });
                }
                match verdict {
                    Verdict::Provisional | Verdict::Discarded => pending.push(thread),
                    Verdict::Last if copy.asleep_in.is_some() => process.warnings.push(format!(
                        "thread {tid}: it is asleep in the kernel and did not stop, so most of its registers are unknown"
                    )),
                    Verdict::Last | Verdict::Whole => {}
                }
            }
            let mut pause = Duration::ZERO;
            for (mut thread, error) in refused {
                if let Some(own) = thread.retries.pause_after(&error) {
                    pause = pause.max(own);
                    pending.push(thread);
                } else {
                    process
                        .warnings
                        .push(format!("thread {}: {error}", thread.tid));
                }
            }
            thread::sleep(pause);
            before = after;
        }
        process.warnings.extend(walker.interpreters.warnings);
        Ok(Some(process))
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

    /// A sentence for each thread that could not be stopped, and for a Python whose frames cannot be read.
    pub fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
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

    /// The letter by which `ps` gives its state at that point of its stack, such as `R` for running, `S` for
    /// sleeping, `D` for an uninterruptible sleep or `T` for stopped.
    pub fn state(&self) -> char {
        self.state
    }

    /// Its call chain. With the feature `python` it has Python's functions too, as frames of
    /// [`Method::Interpreted`](unspool::Method::Interpreted).
    pub fn trace(&self) -> &OwnedTrace {
        &self.trace
    }

    /// The executable memory of the process when the thread was stopped, by which to name its frames.
    pub fn address_space(&self) -> &AddressSpace {
        &self.space
    }
}
