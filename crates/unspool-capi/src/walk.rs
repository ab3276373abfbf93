//! The walk.

use std::ffi::c_void;

use unspool::{Snapshot, Unwinder};

use crate::boundary::{bytes, create, destroy, guard, guard_in_handler, required, sized};
use crate::memory::memory_of;
use crate::options::settings;
use crate::registers::stored;
use crate::{
    unspool_memory, unspool_options, unspool_registers, unspool_space, unspool_status,
    unspool_trace,
};

/// The caches and buffers of a walk. Keep one for each thread that unwinds, for all processes.
#[derive(Debug)]
pub struct unspool_unwinder(pub(crate) Unwinder);

/// Makes an unwinder.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_unwinder_new(
    options: *const unspool_options,
    out: *mut *mut unspool_unwinder,
) -> unspool_status {
    // SAFETY: the header's rules.
    unsafe {
        create(out, || {
            Ok(unspool_unwinder(Unwinder::with_options(
                settings(options)?.0,
            )))
        })
    }
}

/// Frees an unwinder.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_unwinder_free(unwinder: *mut unspool_unwinder) {
    // SAFETY: the header's rules.
    unsafe { destroy(unwinder) }
}

/// Starts loading into the processor's cache the parts of a stack that its walk is likely to read.
/// A profiler that has a queue of samples gains by calling this for the next one before it unwinds
/// the current.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_prefetch(
    unwinder: *mut unspool_unwinder,
    stack_address: u64,
    stack: *const c_void,
    stack_size: usize,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let snapshot = Snapshot::new(stack_address, bytes(stack, stack_size, "stack")?);
        required(unwinder.as_mut(), "unwinder")?
            .0
            .prefetch(snapshot);
        Ok(())
    })
}

/// Walks the stack whose `stack_size` bytes were copied from `stack_address`, usually the stack
/// pointer. It fails only on a wrong argument: a walk that stops early says why in `trace->end`.
/// It takes no lock and allocates nothing, so it is safe in a signal handler.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_unwind(
    unwinder: *mut unspool_unwinder,
    space: *const unspool_space,
    registers: *const unspool_registers,
    stack_address: u64,
    stack: *const c_void,
    stack_size: usize,
    trace: *mut unspool_trace,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard_in_handler(|| unsafe {
        sized(trace, "trace")?;
        let (unwinder, space) = (
            required(unwinder.as_mut(), "unwinder")?,
            required(space.as_ref(), "space")?,
        );
        let snapshot = Snapshot::new(stack_address, bytes(stack, stack_size, "stack")?);
        let found = unwinder
            .0
            .unwind(&space.space, stored(registers)?, snapshot);
        (*trace).fill(found.frames(), found.end(), found.end_address());
        Ok(())
    })
}

/// As `unspool_unwind`, but reads the stack through a callback. It is slower, and as safe in a
/// signal handler as that callback is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_unwind_memory(
    unwinder: *mut unspool_unwinder,
    space: *const unspool_space,
    registers: *const unspool_registers,
    memory: *const unspool_memory,
    trace: *mut unspool_trace,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard_in_handler(|| unsafe {
        sized(trace, "trace")?;
        let unwinder = &mut required(unwinder.as_mut(), "unwinder")?.0;
        let space = &required(space.as_ref(), "space")?.space;
        let found =
            unwinder.unwind_memory(space, stored(registers)?, &memory_of(memory)?, |_, _| ());
        (*trace).fill(found.frames(), found.end(), found.end_address());
        Ok(())
    })
}
