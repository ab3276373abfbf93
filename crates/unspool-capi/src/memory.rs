//! A process's memory, read through a callback.

use std::ffi::c_void;

use unspool::Memory;

use crate::boundary::{Outcome, growing, required, sized};

/// All the memory of a stopped thread's process. Unlike a copy of one stack, it lets a walk follow a
/// signal frame or a goroutine to another.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct unspool_memory {
    /// `sizeof(unspool_memory)`.
    pub size: usize,
    /// Fills `buffer` with `length` bytes from `address`. It returns false unless it could read them all.
    pub read: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            address: u64,
            buffer: *mut c_void,
            length: usize,
        ) -> bool,
    >,
    /// Passed to `read`. It may be NULL.
    pub context: *mut c_void,
}

growing!(unspool_memory up to context: *mut c_void);

struct Callback(unspool_memory);

impl Memory for Callback {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        // SAFETY: the caller of `memory_of` vouches for the function.
        let call = |read: unsafe extern "C" fn(_, _, *mut c_void, _) -> bool| unsafe {
            read(
                self.0.context,
                address,
                buffer.as_mut_ptr().cast(),
                buffer.len(),
            )
        };
        self.0.read.is_some_and(call)
    }
}

pub(crate) unsafe fn memory_of(memory: *const unspool_memory) -> Outcome<impl Memory> {
    // SAFETY: the header's rules.
    let memory = unsafe { sized(memory, "memory") }?;
    required(memory.read, "memory->read")?;
    Ok(Callback(memory))
}
