//! Adding up samples into the rows of `unspool report`.

use std::collections::BTreeMap;

use clap::ValueEnum;
use foldhash::HashMap;
use unspool::{End, Frame};
use unspool_perf::Sample;

use super::paths::{normalized, shortest_unique};
use crate::names::{Function, Site, instance_name};
use crate::report::{Aggregate, Interner, Kind, Total};
use crate::stacks::{Format, Shown};
use crate::text::thread_name;

/// What a row or an address takes in a table that is growing, besides its text.
const ENTRY_BYTES: usize = 192;

const CPU_WAIT: &str = "[waiting for a CPU]";

/// The functions through which a runtime makes all its system calls or futex waits, so that they do not say which one
/// blocked: those of glibc, musl, the i386 vdso and Go.
const SYSTEM_CALL_STUBS: &[&str] = &[
    "__syscall_c",
    "__internal_syscall_cancel",
    "__libc_do_syscall",
    "__futex_abstimed_wait",
    "__GI___futex_abstimed_wait",
    "futex_wait",
    "__lll_lock_wait",
    "__GI___lll_lock_wait",
    "__cp_",
    "sccp",
    "__kernel_vsyscall",
    "syscall.Syscall",
    "syscall.RawSyscall",
    "runtime/internal/syscall.Syscall",
    "internal/runtime/syscall.Syscall",
    "internal/runtime/syscall/linux.Syscall",
];

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum By {
    Function,
    Line,
    Thread,
    Process,
    Binary,
}

impl By {
    pub fn is_task(self) -> bool {
        matches!(self, Self::Thread | Self::Process)
    }
}

/// What the rows are to the function that the user named.
#[derive(Clone, Copy, Debug)]
pub enum Relation {
    Caller,
    Callee,
}

#[derive(Default)]
pub struct Row {
    pub name: String,
    /// Its binary's file name, or a task's ids.
    pub owner: String,
    /// The periods of the samples that are charged to it.
    pub own: u128,
    /// Those of the samples that have it anywhere in their stack.
    pub total: u128,
    /// The last sample that counted in `total`, so that a recursion counts once.
    last_sample: u64,
    /// For an [instance](Key::Instance), the row of its name.
    parent: Option<u32>,
}

/// `dso` is the number of a binary's path.
#[derive(PartialEq, Eq, Hash)]
enum Key {
    Text {
        name: String,
        dso: u32,
    },
    /// One of the functions that have the `Text` of the row `parent`, or with no start their inlined calls. These
    /// rows are shown in place of that one if there are several functions.
    Instance {
        parent: u32,
        start: Option<u64>,
    },
    Line {
        file: String,
        line: u32,
        dso: u32,
    },
    Task {
        pid: i32,
        tid: Option<i32>,
    },
}

/// One function at one address.
#[derive(Clone, Copy)]
struct Call {
    row: u32,
    /// Whether it is the function whose callers or callees are listed.
    is_wanted: bool,
    /// Whether the row is an address, for lack of a symbol or a line.
    is_unnamed: bool,
    role: Role,
}

/// What a function has to do with a thread's leaving the CPU.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// The frame that stands for the time after a preemption.
    CpuWait,
    Scheduler,
    Kernel,
    SystemCallStub,
    Program,
}

pub struct Rows<'a> {
    by: By,
    relation: Option<(Relation, &'a str)>,
    is_off_cpu: bool,
    dsos: Interner<String>,
    keys: Interner<Key>,
    rows: Vec<Row>,
    /// The row for a stack that has no caller or callee of the wanted function.
    edge: u32,
    /// The functions of all addresses. A site is a range of them, the innermost first.
    calls: Vec<Call>,
    /// The current sample's, the innermost first.
    stack: Vec<Call>,
    samples: u64,
    /// The samples, and the sum of their periods, by how their stacks ended.
    pub ends: BTreeMap<End, Total>,
    /// The periods that are charged to code without a symbol or, by line, without a line.
    pub unnamed: u128,
    /// About the memory that all this takes.
    pub bytes: usize,
}

impl<'a> Rows<'a> {
    pub fn new(by: By, relation: Option<(Relation, &'a str)>, is_off_cpu: bool) -> Self {
        let mut rows = Self {
            by,
            relation,
            is_off_cpu,
            dsos: Interner::default(),
            keys: Interner::default(),
            rows: Vec::new(),
            edge: 0,
            calls: Vec::new(),
            stack: Vec::new(),
            samples: 0,
            ends: BTreeMap::new(),
            unnamed: 0,
            bytes: 0,
        };
        let name = match relation {
            Some((Relation::Callee, _)) => "[self]",
            _ => "[no caller]",
        };
        let dso = rows.dso("");
        rows.edge = rows.row(Key::Text {
            name: name.to_owned(),
            dso,
        });
        rows
    }

    /// Counts the sample whose frames have just been added.
    pub fn count(&mut self, sample: &Sample<'_>, end: End) {
        self.ends.entry(end).or_default().add(sample.period());
        self.samples += 1;
        let period = u128::from(sample.period().max(1));
        let task = self.by.is_task().then(|| self.task(sample));
        let mut add = |row: u32, is_own: bool| {
            let mut next = Some(row);
            while let Some(row) = next.map(|row| &mut self.rows[row as usize]) {
                row.own += if is_own { period } else { 0 };
                if std::mem::replace(&mut row.last_sample, self.samples) != self.samples {
                    row.total += period;
                }
                next = row.parent;
            }
        };
        if let Some(task) = task {
            return add(task, true);
        }
        let stack = &self.stack;
        let charged = if self.is_off_cpu { blocked(stack) } else { 0 };
        for (depth, call) in stack.iter().enumerate() {
            let is_charged = depth == charged;
            match self.relation {
                None => add(call.row, is_charged),
                Some(_) if !call.is_wanted => {}
                Some((Relation::Caller, _)) => {
                    let caller = stack.get(depth + 1);
                    add(caller.map_or(self.edge, |it| it.row), is_charged);
                }
                Some((Relation::Callee, _)) if is_charged || depth == 0 => {
                    add(self.edge, is_charged);
                }
                Some((Relation::Callee, _)) => add(stack[depth - 1].row, depth - 1 == charged),
            }
        }
        if stack.get(charged).is_some_and(|call| call.is_unnamed) {
            self.unnamed += period;
        }
        self.stack.clear();
    }

    /// The rows that have any samples, in no order.
    pub fn finish(self, full_source_path: bool) -> Vec<Row> {
        let (keys, dsos) = (self.keys.into_values(), self.dsos.into_values());
        let short_dsos = shortest_unique(dsos.iter().map(String::as_str));
        let short_files = shortest_unique(keys.iter().filter_map(|key| match key {
            Key::Line { file, .. } => Some(file.as_str()),
            _ => None,
        }));
        let mut functions = HashMap::<_, u32>::default();
        for key in &keys {
            if let Key::Instance { parent, start } = key {
                *functions.entry(*parent).or_default() += u32::from(start.is_some());
            }
        }
        let is_split = |row: u32| functions.get(&row).is_some_and(|&count| count > 1);
        let owner = |dso: u32| short_dsos[dsos[dso as usize].as_str()].to_owned();
        let rows = (0..).zip(&keys).zip(self.rows);
        let rows = rows.filter(|(_, row)| row.total != 0);
        let rows = rows.filter_map(|((number, key), row)| {
            let (name, owner) = match *key {
                Key::Text { .. } if is_split(number) => return None,
                Key::Text { ref name, dso } => (name.clone(), owner(dso)),
                Key::Instance { parent, start } => match &keys[parent as usize] {
                    Key::Text { name, dso } if is_split(parent) => {
                        let path = &dsos[*dso as usize];
                        (instance_name(name, path, start), owner(*dso))
                    }
                    _ => return None,
                },
                Key::Line {
                    ref file,
                    line,
                    dso,
                } => match full_source_path {
                    true => (format!("{file}:{line}"), owner(dso)),
                    false => (format!("{}:{line}", short_files[&**file]), owner(dso)),
                },
                Key::Task { pid, tid: None } => (row.name, pid.to_string()),
                Key::Task {
                    pid,
                    tid: Some(tid),
                } => (row.name, format!("{pid}/{tid}")),
            };
            Some(Row { name, owner, ..row })
        });
        rows.collect()
    }

    fn dso(&mut self, path: &str) -> u32 {
        self.dsos.numbers.get(path).copied().unwrap_or_else(|| {
            self.bytes += ENTRY_BYTES + path.len();
            self.dsos.number(path.to_owned())
        })
    }

    fn row(&mut self, key: Key) -> u32 {
        let (text, parent) = match &key {
            Key::Text { name, .. } | Key::Line { file: name, .. } => (name.len(), None),
            Key::Instance { parent, .. } => (0, Some(*parent)),
            Key::Task { .. } => (0, None),
        };
        let number = self.keys.number(key);
        if number as usize == self.rows.len() {
            self.rows.push(Row {
                parent,
                ..Row::default()
            });
            self.bytes += ENTRY_BYTES + 2 * text;
        }
        number
    }

    /// The row of a sample's thread or process. It has the name of its last sample, as after an exec.
    fn task(&mut self, sample: &Sample<'_>) -> u32 {
        let (tid, comm) = match self.by {
            By::Thread => (Some(sample.tid()), sample.comm()),
            _ => (None, sample.process_comm()),
        };
        let pid = sample.pid();
        let row = self.row(Key::Task { pid, tid });
        (*thread_name(comm)).clone_into(&mut self.rows[row as usize].name);
        row
    }

    /// A function's row, and whether that lacks a name. Code whose function or line is not known gets a
    /// row for each address, as in perf: one row for all of it would pass for the hottest.
    fn key(&self, site: &Site, function: &Function, dso: u32) -> (Key, bool) {
        let (name, is_unnamed) = match (self.by, &function.name, &function.source) {
            (By::Binary, ..) => (site.dso.clone(), false),
            (By::Line, _, Some((file, line))) => {
                let (file, line) = (normalized(file), *line);
                return (Key::Line { file, line, dso }, false);
            }
            // Such a frame, as `[waiting for a CPU]` is, stands for no code.
            (_, Some(name), _) if name.starts_with('[') && site.start.is_none() => {
                (name.clone(), false)
            }
            (By::Line, Some(name), None) => (format!("{name}+{:#x}", site.offset), true),
            (_, Some(name), _) => (name.clone(), site.is_named_by_start),
            (_, None, _) => (format!("{:#x}", site.dso_offset), true),
        };
        (Key::Text { name, dso }, is_unnamed)
    }
}

impl Aggregate for Rows<'_> {
    fn restart(&mut self) {
        (self.ends, self.unnamed) = Default::default();
        for row in &mut self.rows {
            (row.own, row.total) = (0, 0);
        }
    }
}

impl Format for Rows<'_> {
    type Site = (u32, u32);

    fn add_site(&mut self, site: Site, sample: &Sample<'_>, frame: &Frame) -> Self::Site {
        let (start, kind) = (self.calls.len() as u32, Kind::of(sample, frame));
        let dso = self.dso(&site.dso);
        for (depth, function) in site.functions().enumerate() {
            if self.by.is_task() {
                break;
            }
            let (key, is_unnamed) = self.key(&site, function, dso);
            let label = site.label(function);
            let start = site.start.filter(|_| depth == site.inlined.len());
            let is_wanted = self.relation.is_some_and(|(_, wanted)| {
                let has_version = |rest: &str| rest.starts_with('@') && rest != "@plt";
                wanted == label
                    || label.strip_prefix(wanted).is_some_and(has_version)
                    || matches!(&key, Key::Text { name, .. } if name == wanted)
                    || wanted == instance_name(&label, &site.dso, start)
            });
            let is_by_name = self.by != By::Binary && matches!(key, Key::Text { .. });
            let (mut row, role) = (self.row(key), Role::of(&label, kind));
            if is_by_name && kind == Kind::Native && function.name.is_some() {
                let known = self.rows.len();
                row = self.row(Key::Instance { parent: row, start });
                self.bytes += (self.rows.len() - known) * label.len();
            }
            self.calls.push(Call {
                row,
                is_wanted,
                is_unnamed,
                role,
            });
            self.bytes += size_of::<Call>();
        }
        self.bytes += ENTRY_BYTES / 2;
        (start, self.calls.len() as u32)
    }

    #[inline]
    fn add_frame(&mut self, _: Shown, (start, end): Self::Site) {
        self.stack.extend(&self.calls[start as usize..end as usize]);
    }
}

impl Role {
    fn of(name: &str, kind: Kind) -> Self {
        let is_stub = || SYSTEM_CALL_STUBS.iter().any(|stub| name.starts_with(stub));
        match kind {
            _ if name == CPU_WAIT => Self::CpuWait,
            Kind::Kernel if name.contains("schedule") => Self::Scheduler,
            Kind::Kernel => Self::Kernel,
            _ if name == "syscall" || is_stub() => Self::SystemCallStub,
            _ => Self::Program,
        }
    }
}

/// The depth of the call that blocked. Every sleep ends in the scheduler, so it is the program's innermost
/// function or, in a kernel thread, the one that called the scheduler.
fn blocked(stack: &[Call]) -> usize {
    let first = |role| stack.iter().position(|call| call.role == role);
    let in_kernel = || {
        let scheduler = stack.iter().rposition(|it| it.role == Role::Scheduler)?;
        Some((scheduler + 1).min(stack.len() - 1))
    };
    let in_program = [Role::CpuWait, Role::Program, Role::SystemCallStub]
        .into_iter()
        .find_map(first);
    in_program.or_else(in_kernel).unwrap_or(0)
}
