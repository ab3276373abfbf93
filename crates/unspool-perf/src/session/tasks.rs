//! Threads and processes, through their forks, execs and exits.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::state::image::Image;
use crate::wire::sideband::Task;

/// The threads that are kept after their exit. A CPU-wide event samples a task for a moment
/// longer, and a set-uid exec reports an exit for a task that lives on.
const MAX_EXITED: usize = 1024;
/// Past any of these the threads that have exited go. Exits can be lost, so if that is not enough,
/// those that were idle longest are forgotten.
const MAX_THREADS: usize = 262_144;
const MAX_MAPPINGS: usize = 1 << 20;
const MAX_COUNTERS: usize = 1 << 20;
/// The kernel's names have 15 bytes, and those of its workers 63.
const MAX_COMM: usize = 64;

#[derive(Debug, Default)]
pub struct Tasks {
    threads: HashMap<i32, Thread>,
    processes: HashMap<i32, Process>,
    /// Thread ids with the tick of their exit, oldest first.
    exited: VecDeque<(i32, u64)>,
    tick: u64,
    /// Whether exited threads stay for as long as there is room. `perf record --off-cpu` writes
    /// most of its samples at the very end.
    pub keeps_exited: bool,
    mappings: MappingCount,
    /// Over all threads.
    counters: usize,
    pub forgotten: u64,
}

#[derive(Debug)]
pub struct Thread {
    pub pid: i32,
    pub comm: Arc<[u8]>,
    /// Changes whenever the thread's stack is a new one: at a fork, an exec and an exit.
    pub stack_id: u64,
    is_named: bool,
    last_seen: u64,
    exit: Option<u64>,
    /// The last value of each inherited counter, by id. Each thread counts on its own.
    counters: HashMap<u64, u64>,
}

#[derive(Debug, Default)]
pub struct Process {
    pub image: Image,
    /// The image that an exec is replacing. The user registers are the old program's until it ends.
    pub before_exec: Option<Image>,
    /// Whether the vdso has been mapped since the exec, which is the last of its steps to be reported.
    pub has_vdso: bool,
    /// Present once it has mapped generated code.
    pub generated: Option<Box<crate::jit::Sources>>,
    threads: HashSet<i32>,
    /// What `Tasks::mappings` holds for its two images.
    counted: [Share; 2],
}

/// The mappings of all processes. Those that forks still share count once, as they are kept once.
#[derive(Debug, Default)]
struct MappingCount {
    total: usize,
    /// By edition, the images that have it.
    holders: HashMap<usize, usize>,
}

/// An image's edition, and its number of mappings.
type Share = (usize, usize);

impl MappingCount {
    fn recount(&mut self, process: &mut Process) {
        let now = [Some(&process.image), process.before_exec.as_ref()]
            .map(|image| image.map_or((0, 0), |image| (image.edition(), image.len())));
        for (old, new) in std::mem::replace(&mut process.counted, now)
            .into_iter()
            .zip(now)
        {
            self.replace(old, new);
        }
    }

    fn replace(&mut self, old: Share, new: Share) {
        if old == new {
            return;
        }
        if new.1 != 0 {
            let holders = self.holders.entry(new.0).or_default();
            self.total += if *holders == 0 { new.1 } else { 0 };
            *holders += 1;
        }
        if let Some(holders) = self.holders.get_mut(&old.0) {
            *holders -= 1;
            if *holders == 0 {
                self.holders.remove(&old.0);
                self.total -= old.1;
            }
        }
    }
}

impl Thread {
    pub fn has_exited(&self) -> bool {
        self.exit.is_some()
    }

    fn new(task: Task, last_seen: u64) -> Self {
        let comm = if task.tid == 0 {
            "swapper".to_owned()
        } else {
            format!(":{}", task.tid)
        };
        Self {
            pid: task.pid,
            comm: comm.as_bytes().into(),
            stack_id: last_seen,
            is_named: false,
            last_seen,
            exit: None,
            counters: HashMap::default(),
        }
    }
}

impl Tasks {
    #[inline]
    pub fn thread(&self, tid: i32) -> Option<&Thread> {
        self.threads.get(&tid)
    }

    #[inline]
    pub fn process(&self, pid: i32) -> Option<&Process> {
        self.processes.get(&pid)
    }

    /// The mappings of a process, or those that its exec is replacing.
    #[inline]
    pub fn image(&self, pid: i32, before_exec: bool) -> Option<&Image> {
        let process = self.process(pid)?;
        match before_exec {
            true => process.before_exec.as_ref(),
            false => Some(&process.image),
        }
    }

    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.processes
            .values()
            .flat_map(|process| process.before_exec.iter().chain([&process.image]))
    }

    /// The thread and its process, which are made up if no record has told of them.
    #[inline]
    pub fn enter(&mut self, task: Task) -> (&mut Thread, &mut Process) {
        let is_full = |tasks: &Self| {
            tasks.threads.len() >= MAX_THREADS || tasks.mappings.total > MAX_MAPPINGS
        };
        if is_full(self) {
            self.make_room(is_full, |tasks| {
                tasks.threads.len() <= MAX_THREADS / 4 * 3
                    && tasks.mappings.total <= MAX_MAPPINGS / 4 * 3
            });
        }
        // The kernel gives -1 for an id of a task that has been reaped.
        let pid = match self.threads.get(&task.tid) {
            Some(thread) if thread.pid == task.pid || task.pid == -1 && task.tid != -1 => {
                thread.pid
            }
            _ => {
                self.remove_thread(task.tid);
                task.pid
            }
        };
        self.tick += 1;
        let process = self.processes.entry(pid).or_default();
        let thread = self.threads.entry(task.tid).or_insert_with(|| {
            process.threads.insert(task.tid);
            Thread::new(Task { pid, ..task }, self.tick)
        });
        thread.last_seen = self.tick;
        (thread, process)
    }

    /// Changes the mappings of a task's process.
    pub fn edit<T>(&mut self, task: Task, change: impl FnOnce(&mut Process) -> T) -> T {
        let pid = self.enter(task).0.pid;
        let process = self.processes.entry(pid).or_default();
        let result = change(process);
        self.mappings.recount(process);
        result
    }

    /// Changes every image, and those that share their mappings only once.
    pub fn edit_images(&mut self, mut change: impl FnMut(&mut Image)) {
        let mut changed: HashMap<usize, Image> = HashMap::default();
        for process in self.processes.values_mut() {
            for image in process.before_exec.iter_mut().chain([&mut process.image]) {
                let new = changed.entry(image.edition()).or_insert_with(|| {
                    let mut new = image.clone();
                    change(&mut new);
                    new
                });
                if new.edition() != image.edition() {
                    *image = new.clone();
                }
            }
            self.mappings.recount(process);
        }
    }

    /// Changes the counters of a thread.
    #[inline]
    pub fn count(&mut self, task: Task, change: impl FnOnce(&mut HashMap<u64, u64>)) {
        let counters = &mut self.enter(task).0.counters;
        let before = counters.len();
        change(counters);
        let added = counters.len() - before;
        self.counters += added;
        if self.counters > MAX_COUNTERS {
            self.make_room(
                |tasks| tasks.counters > MAX_COUNTERS,
                |tasks| tasks.counters <= MAX_COUNTERS / 4 * 3,
            );
        }
    }

    pub fn rename(&mut self, task: Task, name: &[u8]) {
        let (thread, _) = self.enter(task);
        thread.comm = name[..name.len().min(MAX_COMM)].into();
        thread.is_named = true;
    }

    /// The task's own ids say whether it is a thread. Old kernels gave a thread the wrong parent.
    pub fn fork(&mut self, task: Task, parent: Task, inherits_mappings: bool) {
        let is_process = task.pid == task.tid;
        let creator_pid = if is_process { parent.pid } else { task.pid };
        let creator = [parent.tid, creator_pid]
            .into_iter()
            .filter_map(|tid| self.thread(tid))
            .find(|thread| thread.pid == creator_pid);
        let comm = creator
            .filter(|thread| thread.is_named)
            .map(|thread| thread.comm.clone());
        if is_process {
            let image = self
                .process(parent.pid)
                .filter(|_| inherits_mappings)
                .map(|parent| parent.image.clone());
            self.remove_threads(task.pid, None);
            self.edit(task, |process| process.image = image.unwrap_or_default());
        }
        let (thread, _) = self.enter(task);
        let old = std::mem::replace(thread, Thread::new(task, thread.last_seen));
        if let Some(comm) = comm {
            (thread.comm, thread.is_named) = (comm, true);
        }
        self.counters -= old.counters.len();
    }

    /// Every other thread is gone. The one that called exec has taken the leader's id.
    pub fn exec(&mut self, task: Task) {
        let (thread, _) = self.enter(task);
        (thread.exit, thread.stack_id) = (None, thread.last_seen);
        self.remove_threads(task.pid, Some(task.tid));
        self.edit(task, |process| {
            process.before_exec = Some(std::mem::take(&mut process.image));
            process.has_vdso = false;
            process.generated = None;
        });
    }

    pub fn exit(&mut self, task: Task) {
        let (thread, _) = self.enter(task);
        let tick = thread.last_seen;
        (thread.exit, thread.stack_id) = (Some(tick), tick);
        self.exited.push_back((task.tid, tick));
        if self.exited.len()
            > if self.keeps_exited {
                MAX_THREADS
            } else {
                MAX_EXITED
            }
        {
            self.remove_first_exited();
        }
    }

    /// Returns false if there is none. An id may have come back to life since its exit.
    fn remove_first_exited(&mut self) -> bool {
        let Some((tid, tick)) = self.exited.pop_front() else {
            return false;
        };
        if self
            .thread(tid)
            .is_some_and(|thread| thread.exit == Some(tick))
        {
            self.remove_thread(tid);
        }
        true
    }

    fn remove_threads(&mut self, pid: i32, except: Option<i32>) {
        let threads = self
            .process(pid)
            .into_iter()
            .flat_map(|process| &process.threads);
        for tid in threads
            .copied()
            .filter(|&tid| Some(tid) != except)
            .collect::<Vec<_>>()
        {
            self.remove_thread(tid);
        }
        if let Some(process) = self.processes.get_mut(&pid) {
            process.threads.shrink_to_fit();
        }
    }

    /// A process goes with its last thread.
    fn remove_thread(&mut self, tid: i32) {
        let Some(thread) = self.threads.remove(&tid) else {
            return;
        };
        self.counters -= thread.counters.len();
        let Some(process) = self.processes.get_mut(&thread.pid) else {
            return;
        };
        process.threads.remove(&tid);
        if process.threads.is_empty() {
            for share in process.counted {
                self.mappings.replace(share, (0, 0));
            }
            self.processes.remove(&thread.pid);
        }
    }

    /// Lets go of the threads that have exited. If there are none, forgets the idlest threads until
    /// a quarter of the mappings are gone.
    pub fn forget_some_mappings(&mut self) {
        if self.exited.is_empty() {
            let kept = self.mappings.total / 4 * 3;
            return self.make_room(|_| true, |tasks| tasks.mappings.total <= kept);
        }
        while self.remove_first_exited() {}
    }

    /// Finding the idlest threads takes a sort, so they go until there is room for long.
    #[cold]
    fn make_room(&mut self, is_full: impl Fn(&Self) -> bool, is_enough: impl Fn(&Self) -> bool) {
        while is_full(self) && self.remove_first_exited() {}
        if !is_full(self) {
            return;
        }
        let mut by_age: Vec<_> = self
            .threads
            .iter()
            .map(|(&tid, thread)| (thread.last_seen, tid))
            .collect();
        by_age.sort_unstable();
        for (_, tid) in by_age {
            if is_enough(self) {
                break;
            }
            self.remove_thread(tid);
            self.forgotten += 1;
        }
    }
}
