//! The stacks of another process.

use std::ffi::{c_char, c_void};
use std::io::ErrorKind;

use unspool::Unwinder;
use unspool_live::Process;

use crate::boundary::{failure, guard, required, sized};
use crate::options::{binaries, settings};
use crate::unspool_status::{self, UNSPOOL_ERROR_IO, UNSPOOL_ERROR_PERMISSION};
use crate::{unspool_options, unspool_space, unspool_trace};

/// A thread of another process, which is valid during the callback that is given it.
#[derive(Debug)]
#[repr(C)]
#[non_exhaustive]
pub struct unspool_thread {
    /// The library's `sizeof(unspool_thread)`, which tells what fields it has.
    pub size: usize,
    /// The thread's id.
    pub tid: u32,
    /// Its name. It does not end in a NUL.
    pub comm: *const c_char,
    /// The length of the name.
    pub comm_length: usize,
    /// Your trace, filled with its frames.
    pub trace: *const unspool_trace,
    /// What the process had mapped, for `unspool_symbolize`.
    pub space: *const unspool_space,
}

/// Takes one thread. It must not throw, or leave by `longjmp`.
pub type unspool_thread_callback =
    Option<unsafe extern "C" fn(thread: *const unspool_thread, context: *mut c_void)>;

/// Stops each thread of another process for as long as it takes to copy its stack. When all run
/// again, fills `trace` and calls `callback` for each. The process runs on whatever happens, even if
/// this one is killed. For Linux.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_process_stacks(
    pid: u32,
    options: *const unspool_options,
    trace: *mut unspool_trace,
    callback: unspool_thread_callback,
    context: *mut c_void,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        sized(trace, "trace")?;
        let (callback, binaries) = (required(callback, "callback")?, binaries(options)?);
        let mut unwinder = Unwinder::with_options(settings(options)?.0);
        let process =
            Process::capture(pid, &binaries, &mut unwinder).map_err(|error| {
                match error.kind() {
                    ErrorKind::PermissionDenied => failure(UNSPOOL_ERROR_PERMISSION, error),
                    _ => failure(UNSPOOL_ERROR_IO, error),
                }
            })?;
        for thread in process.threads() {
            let found = thread.trace();
            (*trace).fill(found.frames(), found.end(), found.end_address());
            let space = unspool_space::new(
                thread.address_space().clone(),
                &binaries,
                Some(process.pid()),
            );
            let thread = unspool_thread {
                size: size_of::<unspool_thread>(),
                tid: thread.tid(),
                comm: thread.comm().as_ptr().cast(),
                comm_length: thread.comm().len(),
                trace,
                space: &space,
            };
            callback(&thread, context);
        }
        Ok(())
    })
}
