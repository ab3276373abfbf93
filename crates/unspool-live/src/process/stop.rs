//! Stopping one thread, so that nothing can leave it stopped.
//!
//! `PTRACE_SEIZE` and `PTRACE_INTERRUPT` send no signal, and the kernel lets a tracee go when the
//! *thread* that traces it ends. So each stop has a thread of its own, and every way out of that,
//! a `SIGKILL` included, undoes it.

use std::io::{Error, ErrorKind, Result};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use unspool::register::aarch64::VG;
use unspool::{Arch, Registers};

use super::copy::{Copied, Plan};
use super::procfs::{self, Maps};

/// A thread that has not stopped after so long is looked at: it may be in an uninterruptible sleep.
const PATIENCE: Duration = Duration::from_millis(20);
/// Any other is given this long to get a processor.
const MAX_WAIT: Duration = Duration::from_secs(10);

const NT_PRSTATUS: usize = 1;
const NT_ARM_SVE: usize = 0x405;
const NT_ARM_PAC_MASK: usize = 0x406;

/// `None` if the thread has ended.
pub(super) fn copy_thread(tid: u32, plan: &Plan, maps: &Maps) -> Result<Option<Copied>> {
    let (sender, receiver) = mpsc::channel();
    let tracer = {
        let (plan, maps) = (plan.clone(), maps.clone());
        thread::Builder::new().spawn(move || drop(sender.send(stop_and_copy(tid, &plan, &maps))))?
    };
    // A tracer that is given up on lets its thread go when that wakes, or when we exit.
    let began = Instant::now();
    let result = loop {
        match receiver.recv_timeout(PATIENCE) {
            Ok(result) => break result,
            Err(RecvTimeoutError::Timeout) if began.elapsed() < MAX_WAIT => {
                if let Some(copy) = copy_asleep(tid, plan, maps) {
                    return Ok(Some(copy));
                }
            }
            Err(_) => return Err(Error::new(ErrorKind::TimedOut, "it did not stop")),
        }
    };
    let _ = tracer.join();
    match result {
        Ok(copy) => Ok(Some(copy)),
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(None),
        // A zombie gives `EPERM`.
        Err(_)
            if matches!(
                procfs::status(tid, "State").as_deref(),
                None | Some("Z" | "X")
            ) =>
        {
            Ok(None)
        }
        // So does a sleeper for which an earlier tracer of ours still waits.
        Err(error) => copy_asleep(tid, plan, maps).map(Some).ok_or(error),
    }
}

fn stop_and_copy(tid: u32, plan: &Plan, maps: &Maps) -> Result<Copied> {
    let request = |request, data: usize| {
        // SAFETY: none of these requests takes a pointer.
        match unsafe {
            libc::ptrace(
                request,
                tid,
                null_mut::<u8>(),
                without_provenance_mut::<u8>(data),
            )
        } {
            0 => Ok(()),
            _ => Err(Error::last_os_error()),
        }
    };
    request(libc::PTRACE_SEIZE, 0)?;
    request(libc::PTRACE_INTERRUPT, 0)?;
    let signal = wait_for_stop(tid)?;
    let copy = registers(tid).map(|registers| plan.carry_out(tid, registers, maps));
    // This fails only if the thread has been killed.
    let _ = request(libc::PTRACE_DETACH, signal);
    copy
}

/// Gives the signal that the thread was about to take when it stopped, or zero.
///
/// The stop is not consumed. Consuming it clears that signal, which would be lost if we were killed.
fn wait_for_stop(tid: u32) -> Result<usize> {
    let flags = libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT | libc::__WALL;
    // SAFETY: the struct is plain data, and the status is valid for a child's event.
    let (code, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        while libc::waitid(libc::P_PID, tid, &mut info, flags) != 0 {
            let error = Error::last_os_error();
            if error.kind() != ErrorKind::Interrupted {
                return Err(error);
            }
        }
        (info.si_code, info.si_status())
    };
    match code {
        // Our interrupt and a group stop both have `PTRACE_EVENT_STOP` in the second byte.
        libc::CLD_TRAPPED if status >> 8 == 0 => Ok(status as usize),
        libc::CLD_TRAPPED | libc::CLD_STOPPED => Ok(0),
        _ => Err(Error::from_raw_os_error(libc::ESRCH)),
    }
}

fn registers(tid: u32) -> Result<Registers> {
    let set = |kind: usize, size: usize| {
        let mut bytes = vec![0u8; size];
        let mut vector = libc::iovec {
            iov_base: bytes.as_mut_ptr().cast(),
            iov_len: size,
        };
        // SAFETY: the kernel writes no more than the vector's length, and then sets that.
        let status = unsafe {
            libc::ptrace(
                libc::PTRACE_GETREGSET,
                tid,
                without_provenance_mut::<u8>(kind),
                &mut vector,
            )
        };
        bytes.truncate(vector.iov_len);
        if status == 0 {
            Ok(bytes)
        } else {
            Err(Error::last_os_error())
        }
    };
    let mut registers = unspool_elf::traced_registers(&set(NT_PRSTATUS, 1024)?)
        .ok_or_else(|| Error::new(ErrorKind::Unsupported, "its architecture cannot be unwound"))?;
    if registers.arch() == Arch::Aarch64 {
        let second_word = |kind| {
            Some(u64::from_le_bytes(
                *set(kind, 16).ok()?.get(8..)?.first_chunk()?,
            ))
        };
        // `user_pac_mask.insn_mask`
        if let Some(mask) = second_word(NT_ARM_PAC_MASK) {
            registers.set_pointer_auth_mask(mask);
        }
        // `user_sve_header.vl`, in bytes
        if let Some(word) = second_word(NT_ARM_SVE) {
            registers.set(VG, (word & 0xffff) / 8);
        }
    }
    Ok(registers)
}

/// Copies a thread that is in an uninterruptible sleep, as on a dead file server or in `vfork`.
/// Its `syscall` file ends with its sp and pc, and is the same afterwards if it has not moved.
fn copy_asleep(tid: u32, plan: &Plan, maps: &Maps) -> Option<Copied> {
    let call = || {
        procfs::status(tid, "State").filter(|state| state == "D")?;
        fs::read_to_string(format!("/proc/{tid}/syscall")).ok()
    };
    let before = call()?;
    let mut words = before
        .split_whitespace()
        .rev()
        .map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
    let (pc, sp) = (words.next()??, words.next()??);
    let arch = unspool_elf::ElfFile::open(format!("/proc/{tid}/exe"))
        .ok()?
        .arch()?;
    let mut copy = plan.carry_out(tid, Registers::new(arch, pc, sp), maps);
    copy.is_asleep = true;
    (call()? == before).then_some(copy)
}
