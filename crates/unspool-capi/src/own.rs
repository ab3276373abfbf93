//! This thread's backtrace.

use std::ffi::{c_int, c_void};

use unspool::{Frame, Trace};

use crate::boundary::{failure, guard, guard_in_handler, required, sized};
use crate::symbolizer::{unspool_names, unspool_symbolizer};
use crate::unspool_status::{self, UNSPOOL_ERROR_UNAVAILABLE};
use crate::unspool_trace;

/// As glibc's `backtrace`: stores up to `size` return addresses, from the one into the caller
/// outwards, and returns how many. It needs no set-up, works on any thread and stack, crosses signal
/// frames, and notices `dlopen` and `dlclose`. It never calls `malloc`, so a `malloc` hook may call
/// it. It may take the dynamic loader's lock: a profiler's signal handler should use
/// `unspool_trace_interrupted`. For Linux on x86-64 and aarch64, as are the next four.
#[unsafe(no_mangle)]
#[inline(never)]
pub unsafe extern "C" fn unspool_backtrace(buffer: *mut *mut c_void, size: c_int) -> c_int {
    let Some(size) = usize::try_from(size).ok().filter(|_| !buffer.is_null()) else {
        return 0;
    };
    let store = |trace: Trace<'_>| {
        let frames = callers(trace);
        let address =
            |frame: Frame| std::ptr::with_exposed_provenance_mut(frame.address() as usize);
        // By fours, which takes half the instructions.
        let (fours, rest) = frames.as_chunks::<4>();
        // SAFETY: the caller gives room for `size` addresses.
        unsafe {
            for (index, four) in fours.iter().enumerate() {
                buffer
                    .add(4 * index)
                    .cast::<[*mut c_void; 4]>()
                    .write(four.map(address));
            }
            for (index, &frame) in rest.iter().enumerate() {
                buffer.add(4 * fours.len() + index).write(address(frame));
            }
        }
        frames.len() as c_int
    };
    unspool_live::trace(size + 1, store).unwrap_or(0)
}

/// All but the first frame, which is the library's.
fn callers(trace: Trace<'_>) -> &[Frame] {
    trace.frames().get(1..).unwrap_or_default()
}

/// As `unspool_backtrace`, with each frame's method and the reason why the chain ends.
#[unsafe(no_mangle)]
#[inline(never)]
pub unsafe extern "C" fn unspool_trace_here(trace: *mut unspool_trace) -> unspool_status {
    // SAFETY: the header's rules.
    let capacity = match unsafe { sized(trace, "trace") } {
        Ok(trace) => trace.capacity,
        Err(failure) => return guard(|| Err(failure)),
    };
    // This is outside any closure, which could be a frame of its own.
    // SAFETY: as above.
    let filled = unspool_live::trace(capacity.saturating_add(1), |found| unsafe {
        (*trace).fill(callers(found), found.end(), found.end_address());
    });
    guard_in_handler(|| {
        filled.ok_or_else(|| failure(UNSPOOL_ERROR_UNAVAILABLE, "no unwinder can be had"))
    })
}

/// Loads all that `unspool_trace_interrupted` needs, for every thread. Call it again after a
/// `dlopen`, or when a JIT compiler has mapped more memory: until then a stack ends where it meets
/// that code.
#[unsafe(no_mangle)]
pub extern "C" fn unspool_prepare() {
    unspool_live::prepare();
}

/// Walks the stack that a signal interrupted, given the third argument of an `SA_SIGINFO` handler.
/// Safe in a signal handler on any thread: it does not allocate, lock, change `errno` or read memory
/// that could fault, and needs 2 KiB of stack. It gives `UNSPOOL_ERROR_UNAVAILABLE` before
/// `unspool_prepare`, or if more handlers are running than there are processors, plus two.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_trace_interrupted(
    context: *const c_void,
    trace: *mut unspool_trace,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard_in_handler(|| unsafe {
        let capacity = sized(trace, "trace")?.capacity;
        let context = required(context.cast::<unspool_live::Context>().as_ref(), "context")?;
        let fill =
            |found: Trace<'_>| (*trace).fill(found.frames(), found.end(), found.end_address());
        unspool_live::trace_interrupted(context, capacity, fill).ok_or_else(|| {
            failure(
                UNSPOOL_ERROR_UNAVAILABLE,
                "no unwinder is prepared and free",
            )
        })
    })
}

/// Names an address in what this process has loaded now, with inlined calls and lines whatever the
/// symbolizer's options. For a return address, pass one less.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_symbolize_own(
    symbolizer: *mut unspool_symbolizer,
    address: u64,
    names: *mut *const unspool_names,
) -> unspool_status {
    // SAFETY: the header's rules.
    unsafe { crate::symbolizer::answer(symbolizer, names, |_| Ok(unspool_live::names_at(address))) }
}
