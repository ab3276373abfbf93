//! One step at a time.

use std::ffi::c_void;

use unspool::{CodeAddress, Memory, Snapshot};

use crate::boundary::{Outcome, bytes, growing, guard_in_handler, required, sized};
use crate::memory::memory_of;
use crate::registers::stored;
use crate::trace::{end_number, method_number};
use crate::{unspool_memory, unspool_registers, unspool_space, unspool_status, unspool_unwinder};

/// One frame of a stack, with its registers. To start, fill in `registers`. To cross a frame in your
/// own way, as an interpreter's, fill them in again and set `is_return_address`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct unspool_cursor {
    /// `sizeof(unspool_cursor)`.
    pub size: usize,
    /// The frame's registers. In one that is making a call, they are those that a callee preserves.
    pub registers: unspool_registers,
    /// Whether the frame is making a call: its pc is the return address, and its sp as it will be
    /// after the return.
    pub is_return_address: bool,
    /// The `unspool_method` by which the last step found the frame.
    pub method: u8,
    /// Zero if the last step moved. Else the `unspool_end` that says why it could not.
    pub end: u32,
    /// The address that `end` concerns.
    pub end_address: u64,
    /// The pc or return address of the frame that the last step found.
    pub address: u64,
    /// Its stack pointer.
    pub stack_pointer: u64,
}

growing!(unspool_cursor up to stack_pointer: u64);

/// Moves a cursor to its caller, or sets its `end`. The other arguments are as for `unspool_unwind`,
/// and it is as safe in a signal handler. Limit the number of steps: a damaged stack can lead in a
/// circle through a signal frame.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_step(
    unwinder: *mut unspool_unwinder,
    space: *const unspool_space,
    cursor: *mut unspool_cursor,
    stack_address: u64,
    stack: *const c_void,
    stack_size: usize,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard_in_handler(|| unsafe {
        let snapshot = Snapshot::new(stack_address, bytes(stack, stack_size, "stack")?);
        step(unwinder, space, cursor, &snapshot)
    })
}

/// As `unspool_step`, but reads the stack through a callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_step_memory(
    unwinder: *mut unspool_unwinder,
    space: *const unspool_space,
    cursor: *mut unspool_cursor,
    memory: *const unspool_memory,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard_in_handler(|| unsafe { step(unwinder, space, cursor, &memory_of(memory)?) })
}

unsafe fn step(
    unwinder: *mut unspool_unwinder,
    space: *const unspool_space,
    cursor: *mut unspool_cursor,
    memory: &dyn Memory,
) -> Outcome {
    // SAFETY: the header's rules.
    unsafe {
        sized(cursor, "cursor")?;
        let (cursor, unwinder) = (&mut *cursor, required(unwinder.as_mut(), "unwinder")?);
        let space = &required(space.as_ref(), "space")?.space;
        let history = *cursor.registers.history();
        let registers = stored(&cursor.registers)?;
        let mut walk = match cursor.is_return_address {
            true => unwinder.0.cursor_at_return(space, registers, memory),
            false => unwinder.0.cursor(space, registers, memory),
        };
        walk.resume(history);
        let stepped = walk.step();
        cursor.end = stepped.err().map_or(0, end_number).into();
        cursor.end_address = walk.end_address().unwrap_or(0);
        if let Ok(frame) = stepped {
            cursor.registers = walk.registers().into();
            *cursor.registers.history() = walk.history();
            cursor.is_return_address = matches!(frame.code_address(), CodeAddress::Return(_));
            cursor.method = method_number(frame.method());
            (cursor.address, cursor.stack_pointer) = (frame.address(), walk.registers().sp());
        }
        Ok(())
    }
}

/// Stores the register with this DWARF number in `value`. It is false if that is not known.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_registers_get(
    registers: *const unspool_registers,
    number: u16,
    value: *mut u64,
) -> bool {
    // SAFETY: the header's rules.
    let (registers, value) = unsafe { (stored(registers).ok(), value.as_mut()) };
    let found = registers.and_then(|registers| registers.get(number));
    found
        .zip(value)
        .map(|(found, value)| *value = found)
        .is_some()
}
