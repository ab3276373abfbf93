//! The result of a walk, in arrays that the caller owns.

use std::ffi::{CStr, c_char};

use unspool::{End, Frame, Method};

/// Why a walk stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[non_exhaustive]
pub enum unspool_end {
    /// One that this header does not know.
    UNSPOOL_END_OTHER = 0,
    /// The stack is complete.
    UNSPOOL_END_ROOT = 1,
    /// The next frame lies beyond the copied bytes.
    UNSPOOL_END_SNAPSHOT_EXHAUSTED = 2,
    /// The next frame is on another stack.
    UNSPOOL_END_STACK_SWITCH = 3,
    /// Nothing leads to the caller for certain.
    UNSPOOL_END_NO_UNWIND_INFO = 4,
    /// The CFI is damaged or its result impossible.
    UNSPOOL_END_BAD_UNWIND_INFO = 5,
    /// The last frame's binary could not be used.
    UNSPOOL_END_MODULE_MISSING = 6,
    /// The pc, or the next return address, is not in executable memory.
    UNSPOOL_END_UNMAPPED = 7,
    /// The rule needs a register whose value is not known.
    UNSPOOL_END_REGISTER_MISSING = 8,
    /// The next frame would not lie above the last.
    UNSPOOL_END_NO_PROGRESS = 9,
    /// There are more frames than `max_depth`, or than the trace has room for.
    UNSPOOL_END_DEPTH_LIMIT = 10,
    /// The sample has no user stack to walk.
    UNSPOOL_END_NO_USER_STACK = 11,
}

/// In the order of their numbers, from 1.
const ENDS: [(End, &CStr); 11] = [
    (End::Root, c"root"),
    (End::SnapshotExhausted, c"snapshot_exhausted"),
    (End::StackSwitch, c"stack_switch"),
    (End::NoUnwindInfo, c"no_unwind_info"),
    (End::BadUnwindInfo, c"bad_unwind_info"),
    (End::ModuleMissing, c"module_missing"),
    (End::Unmapped, c"unmapped"),
    (End::RegisterMissing, c"register_missing"),
    (End::NoProgress, c"no_progress"),
    (End::DepthLimit, c"depth_limit"),
    (End::NoUserStack, c"no_user_stack"),
];

/// How a frame was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[non_exhaustive]
pub enum unspool_method {
    /// One that this header does not know.
    UNSPOOL_METHOD_OTHER = 0,
    /// It is the pc of the registers.
    UNSPOOL_METHOD_SAMPLED = 1,
    /// From its callee's unwind tables. Exact.
    UNSPOOL_METHOD_CFI = 2,
    /// From the registers that the kernel saved for a signal. Exact.
    UNSPOOL_METHOD_SIGNAL = 3,
    /// From its callee's machine code. Exact.
    UNSPOOL_METHOD_CODE = 4,
    /// From its callee's frame pointer. A frame that keeps none may have been skipped.
    UNSPOOL_METHOD_FRAME_POINTER = 5,
    /// From a chain that the kernel recorded.
    UNSPOOL_METHOD_RECORDED = 6,
    /// From another sample of the same thread.
    UNSPOOL_METHOD_STITCHED = 7,
    /// A Python function. Its address is no code's, and is only for naming it.
    UNSPOOL_METHOD_INTERPRETED = 8,
}

/// In the order of their numbers, from 1.
const METHODS: [(Method, &CStr); 8] = [
    (Method::Sampled, c"sampled"),
    (Method::Cfi, c"cfi"),
    (Method::Signal, c"signal"),
    (Method::Code, c"code"),
    (Method::FramePointer, c"frame_pointer"),
    (Method::Recorded, c"recorded"),
    (Method::Stitched, c"stitched"),
    (Method::Interpreted, c"interpreted"),
];

#[inline]
fn number_of<T: PartialEq>(table: &[(T, &CStr)], value: T) -> u8 {
    table
        .iter()
        .position(|(known, _)| *known == value)
        .map_or(0, |index| index as u8 + 1)
}

pub(crate) fn end_number(end: End) -> u8 {
    number_of(&ENDS, end)
}

pub(crate) fn method_number(method: Method) -> u8 {
    number_of(&METHODS, method)
}

fn name_of<T>(table: &[(T, &'static CStr)], number: u32) -> *const c_char {
    table
        .get((number as usize).wrapping_sub(1))
        .map_or(c"other", |(_, name)| name)
        .as_ptr()
}

/// The name of an `unspool_end`, such as "snapshot_exhausted".
#[unsafe(no_mangle)]
pub extern "C" fn unspool_end_name(end: u32) -> *const c_char {
    name_of(&ENDS, end)
}

/// The name of an `unspool_method`, such as "frame_pointer".
#[unsafe(no_mangle)]
pub extern "C" fn unspool_method_name(method: u32) -> *const c_char {
    name_of(&METHODS, method)
}

/// A call chain, from the sampled frame outwards. You give the arrays that you want, each with room
/// for `capacity` frames, and leave the others NULL. A walk sets the last three fields.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct unspool_trace {
    /// `sizeof(unspool_trace)`.
    pub size: usize,
    /// How many frames each array has room for.
    pub capacity: usize,
    /// Each frame's pc or return address.
    pub addresses: *mut u64,
    /// The addresses to find names and lines by: a pc as it is, a return address minus one.
    pub lookup_addresses: *mut u64,
    /// Each frame's stack pointer, or zero if it is unknown.
    pub stack_pointers: *mut u64,
    /// Each frame's `unspool_method`.
    pub methods: *mut u8,
    /// How many frames were stored.
    pub count: usize,
    /// An `unspool_end`.
    pub end: u32,
    /// The address that `end` concerns.
    pub end_address: u64,
}

crate::boundary::growing!(unspool_trace up to end_address: u64);

impl unspool_trace {
    /// The arrays must be as the struct says.
    #[inline]
    pub(crate) unsafe fn fill(&mut self, mut frames: &[Frame], mut end: End, mut end_address: u64) {
        if frames.len() > self.capacity {
            frames = &frames[..self.capacity];
            (end, end_address) = (End::DepthLimit, frames.last().map_or(0, Frame::address));
        }
        // SAFETY: each array is NULL or has room for `capacity` frames.
        unsafe {
            column(self.addresses, frames, Frame::address);
            column(self.lookup_addresses, frames, Frame::lookup_address);
            column(self.stack_pointers, frames, |frame| {
                frame.stack_pointer().unwrap_or(0)
            });
            column(self.methods, frames, |frame| {
                number_of(&METHODS, frame.method())
            });
        }
        (self.count, self.end, self.end_address) =
            (frames.len(), number_of(&ENDS, end).into(), end_address);
    }
}

#[inline]
unsafe fn column<T>(array: *mut T, frames: &[Frame], value: impl Fn(&Frame) -> T) {
    if !array.is_null() {
        for (index, frame) in frames.iter().enumerate() {
            // SAFETY: the caller gives room for every frame.
            unsafe { array.add(index).write(value(frame)) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_are_those_of_the_core_and_none_is_left_out() {
        assert!(
            ENDS.iter()
                .all(|(end, name)| name.to_str() == Ok(end.name()))
        );
        assert!(
            METHODS
                .iter()
                .all(|(method, name)| name.to_str() == Ok(method.name()))
        );
        assert!(End::ALL.iter().all(|&end| number_of(&ENDS, end) != 0));
        assert_eq!(METHODS.map(|(method, _)| method), Method::ALL);
    }
}
