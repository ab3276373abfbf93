//! Tests of this process's backtraces, and of another's.

#![cfg(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]

mod handler;
mod heap;
mod own;
mod plugin;
#[cfg(feature = "names")]
mod process;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The tests share the process's libraries, handlers and unwinders, so they take turns.
fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

type Handler = extern "C" fn(i32, &libc::siginfo_t, &unspool_live::Context);

fn install(handler: Handler) {
    // SAFETY: the struct is whole, and the handler has the type that `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = handler as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
    }
}

extern "C" fn raise() {
    // SAFETY: the test has installed a handler.
    unsafe { libc::raise(libc::SIGUSR1) };
}

/// Runs `body` with `stack` as the alternate stack, or with none if that is empty.
fn with_alternate_stack(stack: &mut [u8], body: impl FnOnce()) {
    let flags = if stack.is_empty() {
        libc::SS_DISABLE
    } else {
        0
    };
    let new = libc::stack_t {
        ss_sp: stack.as_mut_ptr().cast(),
        ss_flags: flags,
        ss_size: stack.len(),
    };
    let mut old = new;
    // SAFETY: the memory is borrowed until the old stack is back.
    assert_eq!(unsafe { libc::sigaltstack(&new, &mut old) }, 0);
    body();
    // SAFETY: as above.
    unsafe { libc::sigaltstack(&old, std::ptr::null_mut()) };
}
