//! Copying a thread as it sleeps in the kernel, without stopping it.
//!
//! A stop would wake it, and make calls such as `epoll_wait` fail with `EINTR`. One that is in an
//! uninterruptible sleep, as on a dead file server or in `vfork`, cannot be stopped at all. But its
//! `syscall` file has few of its registers: the arguments of the call, sp and the pc.

use std::fs::{self, File};
use std::io::{self, Read};

use unspool::{Arch, Registers};

use super::copy::{Copied, Plan};
use super::procfs::{self, Maps};

/// Where a thread that does not run has entered the kernel.
#[derive(PartialEq)]
pub(super) struct Sleep {
    /// Empty outside a system call, as in a page fault.
    arguments: Vec<u64>,
    sp: u64,
    pc: u64,
}

impl Sleep {
    /// `None` if the thread runs.
    pub fn of(tid: u32) -> io::Result<Option<Self>> {
        // It says `running`, or has the number of the call and then the registers.
        let text = fs::read_to_string(format!("/proc/{tid}/syscall"))?;
        let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let words: Vec<_> = text.split_whitespace().filter_map(hex).collect();
        let sleep = words.split_last_chunk().map(|(arguments, &[sp, pc])| Self {
            arguments: arguments.to_vec(),
            sp,
            pc,
        });
        Ok(sleep)
    }

    /// Whether a stopped thread is here. To restart a call, the kernel sets the pc back by one instruction.
    pub fn is_at(&self, registers: &Registers) -> bool {
        self.sp == registers.sp() && self.pc.wrapping_sub(registers.pc()) <= 4
    }

    /// On x86, `vfork` keeps its return address in an argument register, and the sixth argument of a
    /// 32-bit call is the frame pointer. Elsewhere no unwind rule needs an argument.
    fn registers(&self, arch: Arch) -> Registers {
        let numbers: &[u16] = match arch {
            // The DWARF numbers of rdi, rsi, rdx, r10, r8 and r9.
            Arch::X86_64 => &[5, 4, 1, 10, 8, 9],
            // Those of ebx, ecx, edx, esi, edi and ebp.
            Arch::X86 => &[3, 1, 2, 6, 7, 5],
            _ => &[],
        };
        let mut registers = Registers::new(arch, self.pc, self.sp);
        for (&number, &value) in numbers.iter().zip(&self.arguments) {
            registers.set(number, value);
        }
        registers
    }
}

/// `None` unless it slept from before the copy until after it.
pub(super) fn copy(tid: u32, plan: &Plan, maps: &Maps) -> Option<Copied> {
    // One that ran and fell asleep again has switched.
    let status = || {
        let names = [
            "State",
            "voluntary_ctxt_switches",
            "nonvoluntary_ctxt_switches",
        ];
        procfs::statuses(tid, names)
    };
    let [state, switches @ ..] = status()?;
    // A zombie has zeros, and so has a worker of `io_uring`, which runs no user code.
    let sleep = Sleep::of(tid).ok()?.filter(|sleep| sleep.pc != 0)?;
    let mut copy = plan.carry_out(tid, sleep.registers(arch_of(tid)?), maps);
    copy.asleep_in = state.chars().next();
    (Sleep::of(tid).ok()?? == sleep && status()?[1..] == switches).then_some(copy)
}

/// By the class of the program's ELF file: a kernel runs programs of its own machine, in one or two sizes.
fn arch_of(tid: u32) -> Option<Arch> {
    let mut header = [0; 5];
    let mut file = File::open(format!("/proc/{tid}/exe")).ok()?;
    file.read_exact(&mut header).ok()?;
    match (std::env::consts::ARCH, header.strip_prefix(b"\x7fELF")?) {
        ("x86_64" | "x86", [1]) => Some(Arch::X86),
        ("x86_64" | "x86", [2]) => Some(Arch::X86_64),
        ("aarch64" | "arm", [1]) => Some(Arch::Arm),
        ("aarch64" | "arm", [2]) => Some(Arch::Aarch64),
        ("riscv64", [2]) => Some(Arch::Riscv64),
        _ => None,
    }
}
