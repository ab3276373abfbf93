//! Stopping one thread, so that nothing can leave it stopped.
//!
//! `PTRACE_SEIZE` and `PTRACE_INTERRUPT` send no signal, and the kernel lets a tracee go when the task
//! that traces it ends. So each stop has a [task of its own](super::tracer), and every way out of that,
//! a `SIGKILL` included, undoes it.

use std::io::{Error, ErrorKind, Result};
use std::ptr::without_provenance_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use unspool::register::aarch64::VG;
use unspool::{Arch, Registers};

use super::copy::{Copied, Plan};
use super::procfs::{self, Maps};
use super::{asleep, tracer, worker};
use crate::remote::clock;

/// A thread that has not stopped after so long is looked at: it may be in an uninterruptible sleep.
const PATIENCE: Duration = Duration::from_millis(20);
/// Any other is given this long to get a processor.
const MAX_WAIT: Duration = Duration::from_secs(10);

const NT_PRSTATUS: usize = 1;
const NT_ARM_SVE: usize = 0x405;
const NT_ARM_PAC_MASK: usize = 0x406;

/// `None` if the thread has ended.
pub(super) fn copy_thread(tid: u32, plan: &Plan, maps: &Maps) -> Result<Option<Copied>> {
    let (mut room, is_given_up) = (plan.make_room(maps), AtomicBool::new(false));
    let mut stop_and_copy = |read_extras: &mut (dyn FnMut(u64) + Send)| {
        let tracee = Tracee::stop(tid, &is_given_up)?;
        let registers = tracee.registers()?;
        plan.fill(&mut room, tid, &registers, maps);
        read_extras(registers.sp());
        Ok(registers)
    };
    let (began, time, mut instead) = (Instant::now(), clock::now(), None);
    let look = || {
        if instead.is_some() {
            return;
        }
        if procfs::has_ended(tid) || maps.is_gone() {
            instead = Some(Ok(None));
        } else if began.elapsed() > MAX_WAIT {
            instead = Some(Err(Error::new(ErrorKind::TimedOut, "it did not stop")));
        } else if procfs::status(tid, "State").is_some_and(|state| state == "D") {
            instead = asleep::copy(tid, plan, maps).map(|copy| Ok(Some(copy)));
        }
        is_given_up.store(instead.is_some(), Relaxed);
    };
    let (stopped, extras) = worker::run(plan.extras_reader(tid), |read_extras| {
        tracer::run(|| stop_and_copy(read_extras), PATIENCE, look)
    })?;
    match (stopped, instead) {
        (Ok(registers), _) => Ok(Some(Copied::new(registers, room, extras, time))),
        (Err(_), Some(instead)) => instead,
        // A zombie gives `EPERM`.
        (Err(error), _) if error.raw_os_error() == Some(libc::ESRCH) || procfs::has_ended(tid) => {
            Ok(None)
        }
        (Err(error), _) if error.kind() == ErrorKind::Unsupported => Err(Error::new(
            error.kind(),
            "its architecture cannot be unwound",
        )),
        (Err(error), _) => Err(error),
    }
}

/// A thread that this task traces. Nothing here allocates.
struct Tracee {
    tid: u32,
    /// The one that it was about to take when it stopped, or zero.
    signal: usize,
}

impl Tracee {
    /// The stop is asked for with `PTRACE_GETSIGINFO`, and not waited for. A `waitpid(-1)` elsewhere in the
    /// tracer's process can consume the notification. And waiting clears the thread's signal, which would be lost if
    /// we were killed.
    fn stop(tid: u32, is_given_up: &AtomicBool) -> Result<Self> {
        let mut tracee = Self { tid, signal: 0 };
        tracee.request(libc::PTRACE_SEIZE as _, 0, 0)?;
        tracee.request(libc::PTRACE_INTERRUPT as _, 0, 0)?;
        let began = Instant::now();
        let info = loop {
            // SAFETY: the struct is plain data, and is what this request writes.
            let (info, status) = unsafe {
                let mut info: libc::siginfo_t = std::mem::zeroed();
                let status = libc::ptrace(libc::PTRACE_GETSIGINFO, tid, 0usize, &raw mut info);
                (info, status)
            };
            if status == 0 {
                break info;
            }
            if is_given_up.load(Relaxed) || tracee.is_lost() {
                return Err(Error::from_raw_os_error(libc::ESRCH));
            }
            thread::sleep((began.elapsed() / 8).clamp(Duration::from_micros(1), PATIENCE / 16));
        };
        // Our interrupt and a group stop both have this in the second byte.
        if info.si_code >> 8 != libc::PTRACE_EVENT_STOP {
            tracee.signal = info.si_signo as usize;
        } else if info.si_signo == libc::SIGTRAP {
            #[cfg(target_arch = "x86_64")]
            tracee.resume_endless_wait();
        }
        Ok(tracee)
    }

    /// Whether it has ended, or an exec has given its id to another thread. An exec waits for us to let go.
    fn is_lost(&self) -> bool {
        let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
        // SAFETY: the struct is plain data.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            libc::waitid(libc::P_PID, self.tid, &mut info, flags) != 0
                || [libc::CLD_EXITED, libc::CLD_KILLED, libc::CLD_DUMPED].contains(&info.si_code)
        }
    }

    /// Most calls that a stop interrupts start again by themselves, but these fail with `EINTR` (signal(7)).
    /// One that has no timeout is made to start again too, unless a handler runs first.
    #[cfg(target_arch = "x86_64")]
    fn resume_endless_wait(&self) {
        const ERESTARTNOHAND: isize = 514;
        let mut bytes = [0; size_of::<libc::user_regs_struct>()];
        // A 32-bit thread has fewer, and other numbers for its calls.
        let set = self.register_set(NT_PRSTATUS, &mut bytes);
        if !set.is_ok_and(|set| set.len() == size_of::<libc::user_regs_struct>()) {
            return;
        }
        let value = |index: i32| {
            i64::from_ne_bytes(std::array::from_fn(|at| bytes[8 * index as usize + at]))
        };
        let is_endless = match value(libc::ORIG_RAX) {
            libc::SYS_epoll_wait | libc::SYS_epoll_pwait => (value(libc::R10) as i32) < 0,
            libc::SYS_epoll_pwait2 | libc::SYS_semtimedop => value(libc::R10) == 0,
            libc::SYS_rt_sigtimedwait => value(libc::RDX) == 0,
            libc::SYS_io_getevents => value(libc::R8) == 0,
            number => number == libc::SYS_semop,
        };
        if is_endless && value(libc::RAX) == -i64::from(libc::EINTR) {
            let (place, result) = (8 * libc::RAX as usize, -ERESTARTNOHAND as usize);
            let _ = self.request(libc::PTRACE_POKEUSER as _, place, result);
        }
    }

    /// For the requests that take no pointer.
    fn request(&self, request: i64, address: usize, data: usize) -> Result<()> {
        // SAFETY: the kernel touches none of our memory for them.
        match unsafe { libc::ptrace(request as _, self.tid, address, data) } {
            0 => Ok(()),
            _ => Err(Error::last_os_error()),
        }
    }

    fn register_set<'a>(&self, kind: usize, bytes: &'a mut [u8]) -> Result<&'a [u8]> {
        let mut vector = libc::iovec {
            iov_base: bytes.as_mut_ptr().cast(),
            iov_len: bytes.len(),
        };
        let kind = without_provenance_mut::<u8>(kind);
        // SAFETY: the kernel writes no more than the vector's length, and then sets that.
        match unsafe { libc::ptrace(libc::PTRACE_GETREGSET, self.tid, kind, &raw mut vector) } {
            0 => Ok(&bytes[..vector.iov_len]),
            _ => Err(Error::last_os_error()),
        }
    }

    fn registers(&self) -> Result<Registers> {
        let mut bytes = [0; 1024];
        let mut registers =
            unspool_elf::traced_registers(self.register_set(NT_PRSTATUS, &mut bytes)?)
                .ok_or(ErrorKind::Unsupported)?;
        if registers.arch() == Arch::Aarch64 {
            let second_word = |kind| {
                let mut bytes = [0; 16];
                let set = self.register_set(kind, &mut bytes).ok()?;
                Some(u64::from_le_bytes(*set.get(8..)?.first_chunk()?))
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
}

impl Drop for Tracee {
    fn drop(&mut self) {
        // This fails if the thread has not stopped, or has been killed. The tracer's end does it then.
        let _ = self.request(libc::PTRACE_DETACH as _, 0, self.signal);
    }
}
