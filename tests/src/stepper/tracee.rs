//! The system calls behind the stepper.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{fs, io, mem, ptr};

use anyhow::{Context, Result, ensure};
use libc::{c_int, c_uint, pid_t};
use unspool::Arch;

use super::calls::Instruction;

/// The registers of a stopped thread.
#[derive(Clone, Copy)]
pub struct Cpu(libc::user_regs_struct);

impl Cpu {
    pub fn arch(&self) -> Arch {
        // `__USER32_CS` in the kernel's segment.h.
        if self.0.cs == 0x23 {
            Arch::X86
        } else {
            Arch::X86_64
        }
    }

    pub fn word_size(&self) -> usize {
        if self.arch() == Arch::X86 { 4 } else { 8 }
    }

    pub fn pc(&self) -> u64 {
        self.0.rip
    }

    pub fn sp(&self) -> u64 {
        self.0.rsp
    }

    /// Whether a system call made in this state is `sigreturn` or `rt_sigreturn`.
    pub fn is_sigreturn(&self) -> bool {
        matches!((self.word_size(), self.0.rax), (8, 15) | (4, 119 | 173))
    }

    pub fn dwarf_registers(&self) -> Vec<(u16, u64)> {
        let r = &self.0;
        if self.arch() == Arch::X86 {
            let values = [r.rax, r.rcx, r.rdx, r.rbx, r.rsp, r.rbp, r.rsi, r.rdi];
            return (0..).zip(values.map(|value| value & 0xffff_ffff)).collect();
        }
        let low = [r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp];
        let high = [r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15];
        (0..).zip(low.into_iter().chain(high)).collect()
    }
}

/// Why a thread stopped.
pub enum Stop {
    Stepped,
    Signal(c_int),
    Exec,
    Spawned { child: Tracee, is_thread: bool },
    Gone { status: c_int },
}

/// A traced thread.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tracee(pid_t);

impl Tracee {
    /// Starts `command`, stopped before its first instruction.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let trace_me = || match Self(0).request(libc::PTRACE_TRACEME, 0, 0) {
            true => Ok(()),
            false => Err(io::Error::last_os_error()),
        };
        // SAFETY: the closure makes one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(trace_me) };
        let child = command.stdin(Stdio::null()).stdout(Stdio::null()).spawn();
        let tracee = Self(
            child
                .with_context(|| format!("cannot trace {command:?}"))?
                .id() as pid_t,
        );
        ensure!(
            matches!(tracee.wait(), Some(Stop::Stepped)),
            "{command:?} did not stop at its start"
        );
        let options = libc::PTRACE_O_TRACECLONE
            | libc::PTRACE_O_TRACEFORK
            | libc::PTRACE_O_TRACEVFORK
            | libc::PTRACE_O_TRACEEXEC
            | libc::PTRACE_O_EXITKILL;
        tracee.request(libc::PTRACE_SETOPTIONS, 0, options as u64);
        Ok(tracee)
    }

    pub fn id(self) -> u32 {
        self.0 as u32
    }

    /// Makes a request that touches none of our memory.
    fn request(self, request: c_uint, address: u64, data: u64) -> bool {
        // SAFETY: no caller passes a request that takes a pointer into this process.
        unsafe { libc::ptrace(request as _, self.0, address, data) == 0 }
    }

    pub fn step(self, signal: c_int) {
        self.request(libc::PTRACE_SINGLESTEP, 0, signal as u64);
    }

    pub fn kill(self) {
        // SAFETY: takes no pointer. The thread has not been reaped, so the id is still its own.
        unsafe { libc::kill(self.0, libc::SIGKILL) };
    }

    pub fn wait(self) -> Option<Stop> {
        Self::wait_for(self.0).map(|(_, stop)| stop)
    }

    /// Waits for any tracee of the calling thread, and leaves other threads' children alone.
    pub fn wait_any() -> Option<(Self, Stop)> {
        Self::wait_for(-1)
    }

    fn wait_for(id: pid_t) -> Option<(Self, Stop)> {
        let mut status = 0;
        // SAFETY: `status` outlives the call.
        let tracee =
            Self(unsafe { libc::waitpid(id, &mut status, libc::__WALL | libc::__WNOTHREAD) });
        let stop = match (status >> 16, libc::WSTOPSIG(status)) {
            _ if tracee.0 < 0 => return None,
            _ if !libc::WIFSTOPPED(status) => Stop::Gone { status },
            (0, libc::SIGTRAP) => Stop::Stepped,
            (0, signal) => Stop::Signal(signal),
            (libc::PTRACE_EVENT_EXEC, _) => Stop::Exec,
            (event, _) => {
                let mut child: libc::c_ulong = 0;
                // SAFETY: the request writes one unsigned long.
                unsafe { libc::ptrace(libc::PTRACE_GETEVENTMSG, tracee.0, 0usize, &raw mut child) };
                Stop::Spawned {
                    child: Self(child as pid_t),
                    is_thread: event == libc::PTRACE_EVENT_CLONE,
                }
            }
        };
        Some((tracee, stop))
    }

    pub fn cpu(self) -> Option<Cpu> {
        // SAFETY: the struct is all integers, and the request writes exactly one of it.
        unsafe {
            let mut registers: libc::user_regs_struct = mem::zeroed();
            (libc::ptrace(libc::PTRACE_GETREGS, self.0, 0usize, &raw mut registers) == 0)
                .then_some(Cpu(registers))
        }
    }

    /// As many of `size` bytes as are mapped.
    pub fn read(self, address: u64, size: usize) -> Vec<u8> {
        let mut bytes = vec![0; size];
        let local = libc::iovec {
            iov_base: bytes.as_mut_ptr().cast(),
            iov_len: size,
        };
        let remote = libc::iovec {
            iov_base: ptr::without_provenance_mut(address as usize),
            iov_len: size,
        };
        // SAFETY: `local` describes `bytes`, and `remote` is only used in the other process.
        let count = unsafe { libc::process_vm_readv(self.0, &local, 1, &remote, 1, 0) };
        bytes.truncate(count.max(0) as usize);
        bytes
    }

    pub fn word(self, address: u64, size: usize) -> u64 {
        little_endian(&self.read(address, size))
    }

    pub fn instruction(self, cpu: &Cpu) -> Instruction {
        Instruction::classify(&self.read(cpu.pc(), 16), cpu.word_size())
    }

    /// Lets the dynamic loader run freely, up to the program's entry point. No call is in progress there.
    pub fn run_to_entry_point(self) -> Result<()> {
        let size = self.cpu().context("the program is gone")?.word_size();
        let vector = fs::read(format!("/proc/{}/auxv", self.0))?;
        let pair = vector
            .chunks_exact(2 * size)
            .find(|pair| little_endian(&pair[..size]) == libc::AT_ENTRY);
        let entry = little_endian(&pair.context("the program has no AT_ENTRY")?[size..]);
        let code = self.word(entry, 8);
        ensure!(
            self.request(libc::PTRACE_POKETEXT, entry, code & !0xff | 0xcc),
            "cannot set a breakpoint"
        );
        self.request(libc::PTRACE_CONT, 0, 0);
        ensure!(
            matches!(self.wait(), Some(Stop::Stepped)),
            "the program did not reach its entry point"
        );
        self.request(libc::PTRACE_POKETEXT, entry, code);
        self.request(
            libc::PTRACE_POKEUSER,
            mem::offset_of!(libc::user_regs_struct, rip) as u64,
            entry,
        );
        Ok(())
    }
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .rev()
        .fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// Keeps the calling thread and its children on one CPU, where a step needs no wake-up of another.
pub struct OneCpu(libc::cpu_set_t);

impl OneCpu {
    pub fn pin() -> Self {
        // SAFETY: the sets are plain bits, and each call is given their size.
        unsafe {
            let (mut before, mut one) = (mem::zeroed(), mem::zeroed());
            libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut before);
            libc::CPU_SET(libc::sched_getcpu().max(0) as usize, &mut one);
            libc::sched_setaffinity(0, size_of::<libc::cpu_set_t>(), &one);
            Self(before)
        }
    }
}

impl Drop for OneCpu {
    fn drop(&mut self) {
        // SAFETY: the call is given the set's size.
        unsafe { libc::sched_setaffinity(0, size_of::<libc::cpu_set_t>(), &self.0) };
    }
}
