//! Copying a thread as it sleeps in the kernel, without stopping it.
//!
//! A stop would wake it, and make calls such as `epoll_wait` fail with `EINTR`. One that is in an
//! uninterruptible sleep, as on a dead file server or in `vfork`, cannot be stopped at all. But of its
//! registers only the pc and sp can be had, at the end of its `syscall` file.

use std::fs::{self, File};
use std::io::Read;

use unspool::{Arch, Registers};

use super::copy::{Copied, Plan};
use super::procfs::{self, Maps};

/// `None` unless it slept from before the copy until after it.
pub(super) fn copy(tid: u32, plan: &Plan, maps: &Maps) -> Option<Copied> {
    // The file says `running` for a thread that is not asleep. One that ran and fell asleep again
    // has switched.
    let call = || fs::read_to_string(format!("/proc/{tid}/syscall")).ok();
    let switches = || {
        let names = ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"];
        procfs::statuses(tid, names)
    };
    let before = (switches()?, call()?);
    let mut words = (before.1.split_whitespace().rev())
        .map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
    let (pc, sp) = (words.next()??, words.next()??);
    // A zombie has zeros, and so has a worker of `io_uring`, which runs no user code.
    if pc == 0 {
        return None;
    }
    let mut copy = plan.carry_out(tid, Registers::new(arch_of(tid)?, pc, sp), maps);
    copy.is_asleep = true;
    (call()? == before.1 && switches()? == before.0).then_some(copy)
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
