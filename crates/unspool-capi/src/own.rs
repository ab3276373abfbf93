//! This thread's backtrace.
//!
//! glibc cancels a thread by unwinding its stack from whatever instruction it is at, and ends the process if that lies
//! in a function with a landing pad. So the functions that walk are `C-unwind`, and neither catch nor drop anything.

use std::arch::naked_asm;
use std::ffi::{c_int, c_void};

use unspool::Trace;

use crate::boundary::{failure, guard_in_handler, required, sized};
use crate::symbolizer::{unspool_names, unspool_symbolizer};
use crate::unspool_status::{self, UNSPOOL_ERROR_UNAVAILABLE, UNSPOOL_OK};
use crate::unspool_trace;

/// As glibc's `backtrace`: stores up to `size` return addresses, from the one into the caller
/// outwards, and returns how many. It needs no set-up, and serves on any thread and stack, in a
/// `malloc` hook, in a signal handler and in the child of a `fork`. It never calls `malloc`, waits,
/// opens a file or changes `errno`, and needs 2 KiB of stack. All that holds for the next three too.
/// These five functions and `unspool_symbolize_own` are for Linux on x86-64 and aarch64.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub unsafe extern "C-unwind" fn unspool_backtrace(buffer: *mut *mut c_void, size: c_int) -> c_int {
    // A jump leaves no frame of its own.
    #[cfg(target_arch = "x86_64")]
    naked_asm!(".cfi_startproc", "jmp {0}", ".cfi_endproc", sym unspool_live::backtrace);
    #[cfg(target_arch = "aarch64")]
    naked_asm!(".cfi_startproc", "hint #34", "b {0}", ".cfi_endproc", sym unspool_live::backtrace);
}

/// As `unspool_backtrace`, with each frame's method and the reason why the chain ends. It gives
/// `UNSPOOL_ERROR_UNAVAILABLE` if 1,024 walks are running, or no memory can be mapped for one more.
#[unsafe(no_mangle)]
#[inline(never)]
pub unsafe extern "C-unwind" fn unspool_trace_here(trace: *mut unspool_trace) -> unspool_status {
    // SAFETY: the header's rules.
    let capacity = match unsafe { capacity_of(trace) } {
        Ok(capacity) => capacity,
        Err(status) => return status,
    };
    // The first frame is this function's.
    // SAFETY: as above.
    let filled = unspool_live::trace(capacity.saturating_add(1), |found| unsafe {
        (*trace).fill(
            found.frames().get(1..).unwrap_or_default(),
            found.end(),
            found.end_address(),
        );
    });
    filled.map_or_else(unavailable, |()| UNSPOOL_OK)
}

/// As `unspool_trace_here`, for the stack that a signal interrupted. `context` is the third argument
/// of an `SA_SIGINFO` handler.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn unspool_trace_interrupted(
    context: *const c_void,
    trace: *mut unspool_trace,
) -> unspool_status {
    // SAFETY: the header's rules.
    let (capacity, context) = match unsafe {
        (
            capacity_of(trace),
            context.cast::<unspool_live::Context>().as_ref(),
        )
    } {
        (Ok(capacity), Some(context)) => (capacity, context),
        (Ok(_), None) => return no_context(),
        (Err(status), _) => return status,
    };
    // SAFETY: as above.
    let fill = |found: Trace<'_>| unsafe {
        (*trace).fill(found.frames(), found.end(), found.end_address())
    };
    unspool_live::trace_interrupted(context, capacity, fill)
        .map_or_else(unavailable, |()| UNSPOOL_OK)
}

/// The start of the function that holds an address of one of this thread's frames, or 0 if it has no
/// CFI. For a return address, pass one less.
#[unsafe(no_mangle)]
pub extern "C-unwind" fn unspool_function_start(address: u64) -> u64 {
    unspool_live::function_start(address).unwrap_or(0)
}

/// Takes note of the libraries that are loaded, where the C library has no `_dl_find_object`: musl,
/// and glibc before 2.35. Elsewhere it does nothing. A portable program calls it after each `dlopen`,
/// outside any signal handler. A library that was loaded since is crossed by its code, not its CFI.
#[unsafe(no_mangle)]
pub extern "C" fn unspool_prepare() {
    unspool_live::prepare();
}

#[inline(always)]
unsafe fn capacity_of(trace: *const unspool_trace) -> Result<usize, unspool_status> {
    #[cold]
    #[inline(never)]
    unsafe fn of_any_size(trace: *const unspool_trace) -> Result<usize, unspool_status> {
        let mut capacity = 0;
        let status = guard_in_handler(|| {
            // SAFETY: the header's rules.
            capacity = unsafe { sized(trace, "trace") }?.capacity;
            Ok(())
        });
        if status == UNSPOOL_OK {
            Ok(capacity)
        } else {
            Err(status)
        }
    }
    // SAFETY: the header's rules. Every version of the struct begins with its size.
    unsafe {
        match !trace.is_null() && (*trace).size == size_of::<unspool_trace>() {
            true => Ok((*trace).capacity),
            false => of_any_size(trace),
        }
    }
}

#[cold]
#[inline(never)]
fn unavailable() -> unspool_status {
    guard_in_handler(|| {
        Err(failure(
            UNSPOOL_ERROR_UNAVAILABLE,
            "there is no memory for another walk",
        ))
    })
}

#[cold]
#[inline(never)]
fn no_context() -> unspool_status {
    guard_in_handler(|| required(None, "context"))
}

/// Names an address in what this process has loaded now, with inlined calls and lines whatever the
/// symbolizer's options. For a return address, pass one less. It allocates, locks and opens files.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_symbolize_own(
    symbolizer: *mut unspool_symbolizer,
    address: u64,
    names: *mut *const unspool_names,
) -> unspool_status {
    // SAFETY: the header's rules.
    unsafe { crate::symbolizer::answer(symbolizer, names, |_| Ok(unspool_live::names_at(address))) }
}
