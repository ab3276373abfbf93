#![doc = include_str!("../README.md")]
//!
//! # How frames are placed
//!
//! Each call of CPython's evaluator, `_PyEval_EvalFrameDefault`, keeps a record in its native frame and links it to the
//! Python frames that it runs. A native trace has each frame's stack pointer, so the record's address tells the frame.
//!
//! # Limits
//!
//! | What | Limit | Past it |
//! |---|---|---|
//! | Thread states | 65,536 | The oldest threads get [`Entry::Missing`] |
//! | Frames in one [`Reader::read`] | 1,048,576 | The outer ones are missing |
//! | A name or a path | 4,096 bytes | It is cut |
//! | A function's line table | 1 MiB, and 256 MiB in one `read` | The line is 0 |
//! | Distinct lines in a [`Table`] | 262,144, or 32 MiB of names | New ones are missing |

#![forbid(unsafe_code)]

mod calls;
mod circle;
mod code;
mod interpreter;
mod layout;
mod lines;
mod reader;
mod table;

pub use calls::{Calls, Entry};
pub use code::Frame;
pub use interpreter::{Finder, Interpreter, ThreadStates, Unsupported};
pub use reader::Reader;
pub use table::Table;

/// For the recorder's BPF program, which copies what a [`Reader`] will ask for, and for tests. It is not stable.
#[doc(hidden)]
pub mod internal {
    use std::ops::Range;

    use crate::Interpreter;
    pub use crate::interpreter::is_interpreter_path;
    pub use crate::layout::Layout;

    /// The offsets that an interpreter is read by.
    pub fn layout_of(python: &Interpreter) -> Layout {
        *python.layout()
    }

    /// An interpreter that has no file, by the runtime addresses of its symbols.
    pub fn interpreter(
        layout: Layout,
        runtime: u64,
        code_type: u64,
        evaluator: Range<u64>,
    ) -> Interpreter {
        Interpreter::from_parts(layout, runtime, code_type, evaluator)
    }
}

use unspool::Memory;

/// The little-endian integer of `N` bytes at an offset, or 0 if it is not all there.
fn field<const N: usize>(bytes: &[u8], offset: u32) -> u64 {
    let mut word = [0; 8];
    if let Some(bytes) = bytes.get(offset as usize..offset as usize + N) {
        word[..N].copy_from_slice(bytes);
    }
    u64::from_le_bytes(word)
}

/// The word at an offset in a struct.
fn read_word(memory: &dyn Memory, address: u64, offset: u32) -> Option<u64> {
    let mut word = [0; 8];
    let is_read = address != 0 && memory.read(address.checked_add(offset.into())?, &mut word);
    is_read.then_some(u64::from_le_bytes(word))
}

/// The first `size` bytes of a struct.
fn read_struct<'a>(
    memory: &dyn Memory,
    address: u64,
    size: u32,
    buffer: &'a mut [u8; layout::MAX_STRUCT as usize],
) -> Option<&'a [u8]> {
    let bytes = buffer.get_mut(..size as usize)?;
    let is_pointer = address != 0 && address.is_multiple_of(8) && address < 1 << 63;
    (is_pointer && memory.read(address, bytes)).then_some(bytes)
}
