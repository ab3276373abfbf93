//! Events and their records, laid out as `include/uapi/linux/perf_event.h` describes them.

use super::{AFTER_CALL, IN_WORK, Out, frame_words};

pub const IP: u64 = 1;
pub const TID: u64 = 1 << 1;
pub const TIME: u64 = 1 << 2;
pub const ADDR: u64 = 1 << 3;
pub const READ: u64 = 1 << 4;
pub const CALLCHAIN: u64 = 1 << 5;
pub const ID: u64 = 1 << 6;
pub const CPU: u64 = 1 << 7;
pub const PERIOD: u64 = 1 << 8;
pub const STREAM_ID: u64 = 1 << 9;
pub const RAW: u64 = 1 << 10;
pub const BRANCH_STACK: u64 = 1 << 11;
pub const REGS_USER: u64 = 1 << 12;
pub const STACK_USER: u64 = 1 << 13;
pub const DATA_SRC: u64 = 1 << 15;
pub const IDENTIFIER: u64 = 1 << 16;

pub const IN_KERNEL: u64 = -128i64 as u64;
pub const IN_USER: u64 = -512i64 as u64;
pub const DEFERRED: u64 = -640i64 as u64;

const USE_CLOCKID: u64 = 1 << 25;

pub const KERNEL_MODE: u16 = 1;
pub const USER_MODE: u16 = 2;
/// MMAP_DATA, COMM_EXEC, FORK_EXEC or SWITCH_OUT.
pub const VARIANT: u16 = 1 << 13;

pub const BASE: u64 = 0x5555_0000_0000;
pub const SP: u64 = 0x7ffc_0000_1000;
pub const KERNEL_TEXT: u64 = 0xffff_ffff_8100_0000;
pub const DATA_SOURCE: u64 = 0x1234_5678;

/// A pid and a tid.
pub type Task = (i32, i32);
/// The process that most tests are about.
pub const P: Task = (10, 10);

/// An event, and the builder of its records.
#[derive(Clone)]
pub struct Attr {
    pub kind: u32,
    pub config: u64,
    pub size: usize,
    pub id: u64,
    pub fields: u64,
    pub flags: u64,
    pub read_format: u64,
    pub branch_type: u64,
    pub mask: u64,
    pub big: bool,
}

/// A sample.
#[derive(Clone, Default)]
pub struct Spec {
    pub task: Task,
    pub time: u64,
    pub mode: u16,
    pub ip: u64,
    pub read: Vec<u64>,
    pub chain: Vec<u64>,
    /// The payload, if the event has one. Twelve bytes of filling stand in for an empty one.
    pub raw: Vec<u8>,
    pub branches: Vec<u64>,
    pub abi: u64,
    /// By perf's number. The others hold 1000 plus theirs.
    pub registers: Vec<(u32, u64)>,
    pub stack: Vec<u64>,
    /// Old contents of the ring buffer, after the bytes that were copied.
    pub stale: Vec<u64>,
}

impl Spec {
    /// A sample in `work` of the program with this path, loaded at `base`.
    pub fn in_program(task: Task, time: u64, path: &str, base: u64) -> Self {
        let mut stack = vec![0; frame_words(path).unwrap().into()];
        stack.extend([base + AFTER_CALL, 0]);
        let ip = base + IN_WORK;
        Self {
            task,
            time,
            mode: USER_MODE,
            ip,
            abi: 2,
            registers: vec![(7, SP), (8, ip)],
            stack,
            ..Self::default()
        }
    }

    /// The same, interrupted in the kernel.
    pub fn in_kernel(self) -> Self {
        Self {
            mode: KERNEL_MODE,
            ip: KERNEL_TEXT + 0x10,
            chain: vec![IN_KERNEL, KERNEL_TEXT + 0x10, KERNEL_TEXT + 0x21],
            ..self
        }
    }
}

impl Attr {
    /// As for `perf record -e cpu-clock --call-graph dwarf` on x86-64.
    pub fn dwarf() -> Self {
        let fields = IP | TID | TIME | PERIOD | CALLCHAIN | REGS_USER | STACK_USER | DATA_SRC;
        let (sample_id_all, exclude_guest) = (1 << 18, 1 << 20);
        let flags = sample_id_all | exclude_guest;
        Self {
            kind: 1,
            config: 0,
            size: 128,
            id: 7,
            fields,
            flags,
            read_format: 0,
            branch_type: 0,
            mask: 0xff_0fff,
            big: false,
        }
    }

    /// As for `perf record -e cpu-clock -g`.
    pub fn chains() -> Self {
        Self {
            fields: IP | TID | TIME | PERIOD | CALLCHAIN,
            ..Self::dwarf()
        }
    }

    pub fn with(self, fields: u64) -> Self {
        Self {
            fields: self.fields | fields,
            ..self
        }
    }

    /// As with `perf record -k 1`.
    pub fn monotonic(self) -> Self {
        Self {
            flags: self.flags | USE_CLOCKID,
            ..self
        }
    }

    pub fn out(&self) -> Out {
        Out::new(self.big)
    }

    pub fn bytes(&self) -> Vec<u8> {
        let flags = if self.big {
            self.flags.reverse_bits()
        } else {
            self.flags
        };
        let out = self.out().u32(self.kind).u32(self.size as u32).words(&[
            self.config,
            4000,
            self.fields,
            self.read_format,
            flags,
        ]);
        let mut bytes = out
            .words(&[0, 0, 0, self.branch_type, self.mask])
            .u32(8192)
            .u32((self.flags & USE_CLOCKID != 0).into())
            .bytes;
        bytes.resize(self.size, 0);
        bytes
    }

    fn word(&self, out: Out, field: u64, value: u64) -> Out {
        out.when(self.fields & field != 0, |out| out.words(&[value]))
    }

    fn task_and_time(&self, out: Out, task: Task, time: u64) -> Out {
        self.word(
            out.when(self.fields & TID != 0, |out| {
                out.u32(task.0 as u32).u32(task.1 as u32)
            }),
            TIME,
            time,
        )
    }

    fn ids_and_cpu(&self, out: Out) -> Out {
        self.word(self.word(out, ID, self.id), STREAM_ID, 99)
            .when(self.fields & CPU != 0, |out| out.u32(3).u32(0))
    }

    pub fn sample(&self, spec: &Spec) -> Vec<u8> {
        let has = |field| self.fields & field != 0;
        let out = self.word(self.word(self.out(), IDENTIFIER, self.id), IP, spec.ip);
        let out =
            self.ids_and_cpu(self.word(self.task_and_time(out, spec.task, spec.time), ADDR, 0xadd));
        let mut out = self
            .word(out, PERIOD, 250)
            .when(has(READ), |out| out.words(&spec.read));
        out = out.when(has(CALLCHAIN), |out| {
            out.words(&[spec.chain.len() as u64]).words(&spec.chain)
        });
        let raw = if spec.raw.is_empty() {
            &[0xee; 12]
        } else {
            &spec.raw[..]
        };
        out = out.when(has(RAW), |out| out.u32(raw.len() as u32).raw(raw));
        if has(BRANCH_STACK) {
            let count = spec.branches.len() / 3;
            out = out
                .words(&[count as u64])
                .when(self.branch_type & 1 << 17 != 0, |out| out.words(&[5]));
            out = out
                .words(&spec.branches)
                .when(self.branch_type & 1 << 19 != 0, |out| {
                    out.words(&vec![9; count])
                });
        }
        out = self.word(out, REGS_USER, spec.abi);
        for bit in
            (0..64).filter(|bit| has(REGS_USER) && spec.abi != 0 && self.mask >> bit & 1 != 0)
        {
            let value = spec.registers.iter().find(|(number, _)| *number == bit);
            out = out.words(&[value.map_or(1000 + u64::from(bit), |(_, value)| *value)]);
        }
        let size = 8 * (spec.stack.len() + spec.stale.len()) as u64;
        out = self
            .word(out, STACK_USER, size)
            .when(has(STACK_USER) && size != 0, |out| {
                out.words(&spec.stack)
                    .words(&spec.stale)
                    .words(&[8 * spec.stack.len() as u64])
            });
        self.word(out, DATA_SRC, DATA_SOURCE).record(9, spec.mode)
    }

    /// A sample in `/bin/N` at [`BASE`].
    pub fn work(&self, task: Task, time: u64, path: &str) -> Vec<u8> {
        self.sample(&Spec::in_program(task, time, path, BASE))
    }

    /// Any record but a sample.
    pub fn sideband(&self, kind: u32, misc: u16, body: Out, task: Task, time: u64) -> Vec<u8> {
        self.word(
            self.ids_and_cpu(self.task_and_time(body, task, time)),
            IDENTIFIER,
            self.id,
        )
        .record(kind, misc)
    }

    fn task(&self, task: Task) -> Out {
        self.out().u32(task.0 as u32).u32(task.1 as u32)
    }

    /// An MMAP2 of `[start, length, file offset]`.
    pub fn mmap(
        &self,
        task: Task,
        time: u64,
        place: [u64; 3],
        executable: bool,
        path: &str,
    ) -> Vec<u8> {
        let (misc, protection) = if executable { (0, 5) } else { (VARIANT, 1) };
        let body = self
            .task(task)
            .words(&place)
            .words(&[0; 3])
            .u32(protection)
            .u32(2)
            .text(path);
        self.sideband(10, USER_MODE | misc, body, task, time)
    }

    /// An executable mapping with `MAP_SHARED`.
    pub fn mmap_shared(&self, task: Task, time: u64, place: [u64; 3], path: &str) -> Vec<u8> {
        let body = self.task(task).words(&place).words(&[0; 3]).u32(5).u32(1);
        self.sideband(10, USER_MODE, body.text(path), task, time)
    }

    /// Maps the whole of a program at [`BASE`].
    pub fn load(&self, task: Task, time: u64, path: &str) -> Vec<u8> {
        self.mmap(task, time, [BASE, 0x3000, 0], true, path)
    }

    pub fn kernel_mmap(&self, place: [u64; 3], path: &str) -> Vec<u8> {
        self.sideband(
            1,
            KERNEL_MODE,
            self.task((-1, 0)).words(&place).text(path),
            (0, 0),
            0,
        )
    }

    pub fn comm(&self, task: Task, time: u64, name: &str) -> Vec<u8> {
        self.sideband(3, 0, self.task(task).text(name), task, time)
    }

    pub fn exec(&self, task: Task, time: u64, name: &str) -> Vec<u8> {
        self.sideband(3, VARIANT, self.task(task).text(name), task, time)
    }

    pub fn task_record(
        &self,
        kind: u32,
        misc: u16,
        task: Task,
        parent: Task,
        time: u64,
    ) -> Vec<u8> {
        let body = self
            .task((task.0, parent.0))
            .u32(task.1 as u32)
            .u32(parent.1 as u32)
            .words(&[time]);
        self.sideband(kind, misc, body, task, time)
    }

    pub fn fork(&self, task: Task, parent: Task, time: u64) -> Vec<u8> {
        self.task_record(7, 0, task, parent, time)
    }

    pub fn exit(&self, task: Task, time: u64) -> Vec<u8> {
        self.task_record(4, 0, task, (1, 1), time)
    }

    /// A thread gets a processor, or with [`VARIANT`] leaves it.
    pub fn switch(&self, task: Task, time: u64, misc: u16) -> Vec<u8> {
        self.sideband(14, misc, self.out(), task, time)
    }

    pub fn lost(&self, time: u64, count: u64) -> Vec<u8> {
        self.sideband(2, 0, self.out().words(&[self.id, count]), (0, 0), time)
    }

    pub fn kernel_symbol(&self, start: u64, name: &str, is_removed: bool) -> Vec<u8> {
        let body = self
            .out()
            .words(&[start])
            .u32(0x100)
            .u16(1)
            .u16(is_removed.into())
            .text(name);
        self.sideband(17, 0, body, (0, 0), 1)
    }

    pub fn deferred_chain(&self, task: Task, time: u64, cookie: u64, chain: &[u64]) -> Vec<u8> {
        self.sideband(
            22,
            USER_MODE,
            self.out().words(&[cookie, chain.len() as u64]).words(chain),
            task,
            time,
        )
    }
}
