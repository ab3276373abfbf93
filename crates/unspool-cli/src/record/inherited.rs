//! What this process was given by its parent and must pass on, so that a command runs as it does alone.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

/// A bit for each of the signals 1 to 31 that was ignored. An exec keeps that, and resets any handler.
static IGNORED: AtomicU64 = AtomicU64::new(0);
/// A bit for each of the three standard descriptors that was closed.
static CLOSED: AtomicU64 = AtomicU64::new(0);

/// Before `main`, Rust ignores `SIGPIPE` and opens `/dev/null` for each of those descriptors. So the
/// loader calls this first.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE: extern "C" fn() = note;

extern "C" fn note() {
    // SAFETY: `sigaction` is plain data, and with no new action the call only fills it in.
    let is_ignored = |signal| unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    };
    // SAFETY: the request only asks for a descriptor's flags.
    let is_closed = |descriptor| unsafe { libc::fcntl(descriptor, libc::F_GETFD) } < 0;
    IGNORED.store(
        (1..32).map(|it| u64::from(is_ignored(it)) << it).sum(),
        Relaxed,
    );
    CLOSED.store(
        (0..3).map(|it| u64::from(is_closed(it)) << it).sum(),
        Relaxed,
    );
}

pub fn was_ignored(signal: i32) -> bool {
    IGNORED.load(Relaxed) >> signal & 1 != 0
}

/// Has the command start as this process did, whatever that has changed since.
pub fn pass_on(command: &mut Command) {
    let restore = || {
        for signal in (1..32).filter(|&signal| was_ignored(signal)) {
            // SAFETY: no handler is installed.
            unsafe { libc::signal(signal, libc::SIG_IGN) };
        }
        for descriptor in (0..3).filter(|it| CLOSED.load(Relaxed) >> it & 1 != 0) {
            // SAFETY: the child uses its standard descriptors no more before its exec.
            unsafe { libc::close(descriptor) };
        }
        Ok(())
    };
    // SAFETY: it makes only calls that are allowed between fork and exec. And the default action for
    // `SIGCHLD` is no handler either: while that is ignored, the kernel discards a child's exit status.
    unsafe {
        command.pre_exec(restore);
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
    }
}
