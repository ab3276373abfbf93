//! With our handler for `SIGBUS`, the host's own faults and signals go where they would without it.

use std::ffi::c_int;
use std::fs::File;
use std::hint::black_box;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{mem, ptr};

use unspool_elf::ElfFile;

use crate::image::Image;

const SIZE: usize = 1 << 20;
/// The status with which the host's handler exits.
const HANDLED: c_int = 42;

/// Runs `host` in a process of its own, in which `SIGBUS` has its default action.
fn in_child(host: impl FnOnce()) -> ExitStatus {
    // SAFETY: the child takes no lock but `malloc`'s, which the C library makes ready for it.
    unsafe {
        let (pid, mut status) = (libc::fork(), 0);
        if pid == 0 {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::signal(libc::SIGBUS, libc::SIG_DFL);
            let has_failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(host)).is_err();
            libc::_exit(has_failed.into());
        }
        libc::waitpid(pid, &mut status, 0);
        ExitStatus::from_raw(status)
    }
}

fn large_file() -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&Image::new(unspool::Arch::X86_64).bytes())
        .unwrap();
    file.set_len(SIZE as u64).unwrap();
    file
}

/// Reads a binary that has been truncated, and keeps it open.
fn fault_in_ours() -> ElfFile {
    let file = large_file();
    let binary = ElfFile::from_file(&file).unwrap();
    file.set_len(0).unwrap();
    assert_eq!(black_box(binary.data())[SIZE / 2], 0);
    binary
}

fn fault_in_hosts() {
    let file = large_file();
    // SAFETY: the fault is wanted.
    let map = unsafe { memmap2::Mmap::map(&file) }.unwrap();
    file.set_len(0).unwrap();
    black_box(black_box(&map)[SIZE / 2]);
}

/// Installs a handler, and gives the one before it.
fn install(handler: extern "C" fn(c_int, *mut libc::siginfo_t, *mut libc::c_void)) -> usize {
    // SAFETY: zeros are a valid action, and the handler has the type that the flag says.
    unsafe {
        let (mut new, mut old): (libc::sigaction, libc::sigaction) = mem::zeroed();
        (new.sa_sigaction, new.sa_flags) = (handler as usize, libc::SA_SIGINFO);
        libc::sigaction(libc::SIGBUS, &new, &mut old);
        old.sa_sigaction
    }
}

extern "C" fn exit_on_fault(_: c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // SAFETY: the kernel's `siginfo_t` has been passed on.
    unsafe { libc::_exit(HANDLED * c_int::from((*info).si_code == libc::BUS_ADRERR)) }
}

#[test]
fn a_host_without_a_handler_survives_our_faults_and_dies_of_its_own() {
    assert_eq!(in_child(|| drop(fault_in_ours())).code(), Some(0));
    for die in [fault_in_hosts, || {
        // SAFETY: it has no preconditions.
        assert_eq!(unsafe { libc::raise(libc::SIGBUS) }, 0)
    }] {
        let status = in_child(|| (fault_in_ours(), die()).1);
        assert_eq!(status.signal(), Some(libc::SIGBUS));
    }
}

#[test]
fn a_hosts_handler_gets_its_own_faults_and_none_of_ours() {
    for is_first in [true, false] {
        let set_up = || {
            let earlier = (!is_first).then(fault_in_ours);
            install(exit_on_fault);
            (earlier, fault_in_ours())
        };
        assert_eq!(in_child(|| drop(set_up())).code(), Some(0));
        assert_eq!(
            in_child(|| (set_up(), fault_in_hosts()).1).code(),
            Some(HANDLED)
        );
    }
}

#[test]
fn handlers_that_chain_to_each_other_make_no_circle() {
    static NEXT: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    extern "C" fn pass_on(signal: c_int, info: *mut libc::siginfo_t, context: *mut libc::c_void) {
        // SAFETY: the earlier handler is unspool's, which has this type.
        let next: extern "C" fn(_, _, _) = unsafe { mem::transmute(NEXT.get().copied().unwrap()) };
        next(signal, info, context);
    }
    let status = in_child(|| {
        fault_in_ours();
        NEXT.set(install(pass_on)).unwrap();
        fault_in_ours();
        fault_in_hosts();
    });
    assert_eq!(status.signal(), Some(libc::SIGBUS));
}

#[test]
fn a_thread_that_blocks_the_signal_gets_a_copy() {
    let status = in_child(|| {
        // SAFETY: the set is filled before it is used.
        unsafe {
            let mut all = mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_BLOCK, &all, ptr::null_mut());
        }
        // A large file is copied to a temporary one, unless that cannot be written. A small one is read into memory.
        for (size, limit) in [
            (SIZE, None),
            (33 * SIZE, None),
            (33 * SIZE, Some(SIZE as _)),
        ] {
            let file = large_file();
            file.set_len(size as u64).unwrap();
            if let Some(limit) = limit {
                let limit = libc::rlimit {
                    rlim_cur: limit,
                    rlim_max: limit,
                };
                // SAFETY: the call only reads the limit.
                unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) };
            }
            let binary = ElfFile::from_file(&file).unwrap();
            file.set_len(0).unwrap();
            assert!(
                binary.data().starts_with(b"\x7fELF") && black_box(binary.data())[size - 1] == 0
            );
        }
    });
    assert_eq!(status.code(), Some(0));
}
