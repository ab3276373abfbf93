//! Where CPython keeps the fields that are read, on 64-bit machines.
//!
//! 3.10 to 3.12 have fixed offsets. Later versions start `_PyRuntime` with a table of their own, `_Py_DebugOffsets`.
//! A test of `unspool-cli` compares both with each version's headers.

use crate::field;

/// No struct that is read is larger.
pub const MAX_STRUCT: u32 = 512;
const COOKIE: &[u8] = b"xdebugpy";
/// The words of `_Py_DebugOffsets` that are searched. That of 3.15 has about 110.
const MAX_WORDS: usize = 512;
/// The last version that has been compared with its headers.
const NEWEST: u32 = 15;

/// Offsets in bytes. One that a version lacks is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Layout {
    /// The 12 of Python 3.12.
    pub minor: u32,
    pub runtime_interpreters: u32,
    pub interpreter_next: u32,
    pub interpreter_threads: u32,
    /// The thread's `pthread_t`. A thread state starts with `prev` and `next`.
    pub thread_id: u32,
    /// The innermost frame, unless the `_PyCFrame` has that.
    pub thread_frame: u32,
    pub thread_cframe: u32,
    /// `datastack_top`, which `datastack_limit` follows.
    pub thread_stack_top: u32,
    pub cframe_frame: u32,
    pub cframe_previous: u32,
    /// It ends before the frame's variables.
    pub frame_size: u32,
    pub frame_previous: u32,
    pub frame_code: u32,
    /// A pointer into the bytecode, or in 3.10 an index.
    pub frame_instruction: u32,
    pub frame_owner: u32,
    /// Which thread's copy of the bytecode the frame runs, in a free-threaded build.
    pub frame_copy: u32,
    /// Also where the bytecode starts, from 3.11 on.
    pub code_size: u32,
    pub code_name: u32,
    pub code_file: u32,
    pub code_lines: u32,
    pub code_first_line: u32,
    pub code_first_traceable: u32,
    /// `co_tlbc`: a count, and a pointer to each copy.
    pub code_copies: u32,
    /// `sizeof(PyObject)`. It ends with the type, and a length follows it in code, strings and bytes.
    pub object_size: u32,
    /// Where the characters of a compact string start, if they are ASCII and if not.
    pub ascii_size: u32,
    pub compact_size: u32,
    /// The lowest of the bits `kind:3, compact:1, ascii:1` in a string's state.
    pub kind_shift: u32,
}

impl Layout {
    /// That of a version with fixed offsets.
    pub fn fixed(minor: u32) -> Option<Self> {
        let common = Self {
            minor,
            object_size: 16,
            ascii_size: 48,
            compact_size: 72,
            kind_shift: 2,
            ..Self::default()
        };
        Some(match minor {
            10 => Self {
                runtime_interpreters: 32,
                interpreter_threads: 8,
                thread_id: 176,
                thread_frame: 24,
                thread_cframe: 48,
                cframe_previous: 8,
                frame_size: 104,
                frame_previous: 24,
                frame_code: 32,
                frame_instruction: 96,
                code_size: 128,
                code_name: 112,
                code_file: 104,
                code_lines: 120,
                code_first_line: 40,
                ..common
            },
            11 => Self {
                runtime_interpreters: 40,
                interpreter_threads: 16,
                thread_id: 152,
                thread_cframe: 56,
                thread_stack_top: 304,
                cframe_frame: 8,
                cframe_previous: 16,
                frame_size: 72,
                frame_previous: 48,
                frame_code: 32,
                frame_instruction: 56,
                frame_owner: 69,
                code_size: 184,
                code_name: 128,
                code_file: 112,
                code_lines: 136,
                code_first_line: 72,
                code_first_traceable: 168,
                ..common
            },
            12 => Self {
                runtime_interpreters: 40,
                interpreter_threads: 72,
                thread_id: 136,
                thread_cframe: 56,
                thread_stack_top: 240,
                cframe_previous: 8,
                frame_size: 72,
                frame_previous: 8,
                frame_instruction: 56,
                frame_owner: 70,
                code_size: 192,
                code_name: 128,
                code_file: 112,
                code_lines: 136,
                code_first_line: 68,
                code_first_traceable: 176,
                ascii_size: 40,
                compact_size: 56,
                ..common
            },
            _ => return None,
        })
    }

    /// Reads `_Py_DebugOffsets`.
    ///
    /// The table is a run of words with no names, and each version inserts more. So each struct's part is found by its
    /// shape, after the part before it. A table that lacks one of the shapes is refused.
    pub fn described(table: &[u8]) -> Option<Self> {
        let words = table.strip_prefix(COOKIE)?.chunks_exact(8).take(MAX_WORDS);
        let words = words.map(|word| field::<8>(word, 0).min(1 << 30) as u32);
        let words: Vec<u32> = words.collect();
        let (start, mut rest) = words.split_first_chunk()?;
        let [
            version,
            free_threaded,
            _,
            _,
            runtime_interpreters,
            _,
            _,
            interpreter_next,
            interpreter_threads,
        ] = *start;
        let minor = version >> 16 & 0xff;
        let has_copies = free_threaded != 0 && minor >= 14;

        // prev, next, interp, current_frame
        let [.., thread_frame] = find(&mut rest, |[prev, next, interpreter, _]| {
            [prev, next, interpreter] == [0, 8, 16]
        })?;
        let [thread_id, ..] = find(&mut rest, |[id, native_id, chunk, status]| {
            native_id == id + 8 && chunk > native_id && status < thread_frame
        })?;
        let [
            frame_previous,
            frame_code,
            frame_instruction,
            frame_size,
            frame_owner,
        ] = find(
            &mut rest,
            |[previous, code, instruction, variables, owner]| {
                [previous, code] == [8, 0] && instruction + 8 <= owner && owner < variables
            },
        )?;
        // After the stack pointer.
        let frame_copy = if has_copies { *rest.get(1)? } else { 0 };
        let [
            code_file,
            _,
            code_name,
            code_lines,
            code_first_line,
            ..,
            code_size,
        ] = find(
            &mut rest,
            |[file, name, qualified, lines, first, _, _, _, end]| {
                [name, qualified, lines] == [file + 8, file + 16, file + 24]
                    && first < end
                    && lines + 32 < end
            },
        )?;
        let code_copies = if has_copies { *rest.first()? } else { 0 };
        let [object_size, _] = find(&mut rest, |[size, kind]| size == kind + 8 && kind != 0)?;
        // Bytes, and then strings.
        find(&mut rest, |[_, length, start]| {
            [length, start] == [object_size, object_size + 16]
        })?;
        let [.., ascii_size] = find(&mut rest, |[state, length, size]| {
            [state, length] == [object_size + 16, object_size] && size > state
        })?;

        let layout = Self {
            minor,
            runtime_interpreters,
            interpreter_next,
            interpreter_threads,
            thread_id,
            thread_frame,
            frame_size,
            frame_previous,
            frame_code,
            frame_instruction,
            frame_owner,
            frame_copy,
            code_size,
            code_name,
            code_file,
            code_lines,
            code_first_line,
            // The table lacks it. Only `co_extra` and `co_tlbc` lie between it and the bytecode.
            code_first_traceable: match minor {
                ..=NEWEST => code_size - if has_copies { 24 } else { 16 },
                _ => 0,
            },
            code_copies,
            object_size,
            ascii_size,
            compact_size: ascii_size + 16,
            // Free-threaded builds give `interned` a byte of its own from 3.14 on.
            kind_shift: if has_copies { 8 } else { 2 },
            ..Self::default()
        };
        let fits = [frame_size, code_size, layout.compact_size]
            .iter()
            .all(|&size| size <= MAX_STRUCT);
        (version >> 24 == 3
            && minor >= 13
            && fits
            && frame_copy < frame_size
            && code_copies < code_size)
            .then_some(layout)
    }
}

/// The first words that have a shape. Those after them are left.
fn find<const N: usize>(words: &mut &[u32], fits: impl Fn([u32; N]) -> bool) -> Option<[u32; N]> {
    loop {
        let (&first, rest) = words.split_first_chunk()?;
        if fits(first) {
            *words = rest;
            return Some(first);
        }
        *words = &words[1..];
    }
}
