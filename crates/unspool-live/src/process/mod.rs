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
mod procfs;
#[cfg(feature = "record")]
pub(crate) mod sleepers;
mod stop;
mod tracer;
mod witness;
mod worker;

use std::time::Duration;
use std::{io, thread};

use unspool::{AddressSpace, End, GeneratedCode, OwnedTrace, Unwinder};
use unspool_elf::Binaries;

use self::asleep::Sleep;
use self::copy::{Copied, Plan};
use self::procfs::Maps;
use crate::python::Interpreters;
use crate::remote::hotspot::{Jvm, Library};

/// How often one thread is copied. From a cgo call to its goroutine, each pointer takes one.
const MAX_COPIES: usize = 10;
/// During an exec a process has no threads that live, or seems to refuse. So does a thread that another
/// tool is tracing for a moment. So a failure is retried this many times.
const MAX_FAILURES: u32 = 6;
/// The pause after the first failure. Each further one doubles it.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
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

/// A thread whose stack is still to be found.
struct Pending {
    tid: u32,
    /// At its last copy.
    state: char,
    /// Where it was last seen not to run, and in which state. A stop wakes it, and it may not be back by the next.
    sleep: Option<(Sleep, char)>,
    plan: Plan,
    /// Whether reading it asleep gave an incomplete stack.
    needs_stop: bool,
    copies: usize,
    failures: u32,
}

impl Pending {
    /// `None` if the thread has ended.
    fn copy(&mut self, maps: &Maps) -> io::Result<Option<Copied>> {
        let [state, tracer] =
            procfs::statuses(self.tid, ["State", "TracerPid"]).unwrap_or_default();
        let state = state.chars().next().unwrap_or('R');
        if !self.needs_stop
            && tracer == "0"
            && let Some(copy) = asleep::copy(self.tid, &self.plan, maps)
        {
            self.state = copy.asleep_in.unwrap_or(state);
            return Ok(Some(copy));
        }
        self.needs_stop = true;
        let sleep = Sleep::of(self.tid);
        let is_sleep_known = sleep.is_ok();
        if let (Ok(Some(sleep)), true) = (sleep, state != 'R') {
            self.sleep = Some((sleep, state));
        }
        let Some(copy) = stop::copy_thread(self.tid, &self.plan, maps)? else {
            return Ok(None);
        };
        self.state = copy.asleep_in.unwrap_or(match &self.sleep {
            Some((sleep, state)) if sleep.is_at(&copy.registers) => *state,
            _ if is_sleep_known => 'R',
            _ if self.copies == 0 => state,
            _ => self.state,
        });
        Ok(Some(copy))
    }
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
        let (mut pid, mut failures) = (pid, 0);
        for _ in 0..MAX_EXECS {
            let captured = procfs::threads_of(pid).and_then(|(leader, tids)| {
                // An exec ends all other threads.
                pid = leader;
                Self::of_program(pid, &tids, binaries, unwinder)
            });
            match captured {
                Ok(Some(process)) => return Ok(process),
                Ok(None) => {}
                Err(error)
                    if failures + 1 == MAX_FAILURES || error.kind() == io::ErrorKind::TimedOut =>
                {
                    return Err(error);
                }
                Err(_) => {
                    thread::sleep(FIRST_PAUSE * (1 << failures));
                    failures += 1;
                }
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
        let space = before.address_space(&before, binaries).0;
        let mut interpreters = Interpreters::default();
        let python = interpreters.find(None, &space, binaries, before.tid);
        let library = Library::find(&space, binaries);
        let mut jvm = library.and_then(|library| Jvm::read(&library, before.tid));
        // Listed after the mappings, they are the threads of the program that has those.
        let tids = &procfs::threads_of(pid)?.1;
        let pending = tids.iter().map(|&tid| Pending {
            tid,
            state: 'R',
            sleep: None,
            plan: Plan::with_python(python.clone()),
            needs_stop: false,
            copies: 0,
            failures: 0,
        });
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
                let mut trace =
                    code::unwind(unwinder, space, &copy, after.tid, binaries, jvm.as_mut());
                let is_out_of_step = copy.is_out_of_step(trace.as_trace(), space);
                thread.plan.reads_maps |= is_out_of_step;
                let mut lacks_names = jvm.as_ref().is_some_and(Jvm::lacks_names);
                for (address, piece) in jvm.iter_mut().flat_map(Jvm::take_names) {
                    space.add_code(
                        piece.unwrap_or_else(|| GeneratedCode::new(address..address + 1)),
                    );
                }
                if let Some(python) =
                    interpreters.find(Some(trace.frames()), space, binaries, after.tid)
                {
                    if thread.plan.switch_python(&python) {
                        copy.calls = Default::default();
                    }
                    if python.add_frames(&copy.calls, &mut trace, unwinder.max_depth(), space) {
                        lacks_names |= !std::mem::replace(&mut thread.plan.lacked_python, true);
                    }
                }
                let (tid, end) = (thread.tid, trace.end());
                thread.copies += 1;
                thread.plan.reads_maps |= thread.copies + 1 == MAX_COPIES;
                let is_amiss = lacks_names || is_out_of_step;
                let is_whole = matches!(end, End::Root | End::DepthLimit) && !is_amiss;
                let may_lack_code = has_changed && copy.maps.is_none();
                let can_improve =
                    !is_whole && (thread.plan.extend(&copy, &after) || may_lack_code || is_amiss);
                let is_last =
                    is_whole || thread.copies == MAX_COPIES || (thread.needs_stop && !can_improve);
                // A copy may be out of step with the mappings, as while a program is being loaded. Its
                // trace must not be the result if the thread ends before the next copy.
                if is_last || (end != End::Unmapped && !is_out_of_step) {
                    process.add(Thread {
                        tid,
                        comm,
                        state: thread.state,
                        trace,
                        space: space.clone(),
                    });
                }
                if !is_last {
                    thread.needs_stop |= !can_improve || thread.copies > MAX_COPIES / 2;
                    pending.push(thread);
                } else if copy.asleep_in.is_some() && !is_whole {
                    process.warnings.push(format!(
                        "thread {tid}: it is asleep in the kernel and did not stop, so most of its registers are unknown"
                    ));
                }
            }
            let mut pause = Duration::ZERO;
            for (mut thread, error) in refused {
                let (tid, is_passing) = (thread.tid, error.kind() != io::ErrorKind::TimedOut);
                if is_passing && thread.failures + 1 < MAX_FAILURES {
                    pause = pause.max(FIRST_PAUSE * (1 << thread.failures));
                    thread.failures += 1;
                    pending.push(thread);
                } else {
                    process.warnings.push(format!("thread {tid}: {error}"));
                }
            }
            thread::sleep(pause);
            before = after;
        }
        process.warnings.extend(interpreters.warnings);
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
