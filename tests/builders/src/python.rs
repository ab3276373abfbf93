//! The memory of a thread that runs CPython, in the layout of any version.

use unspool::{AddressSpace, Arch, Frame, Memory, Registers, Snapshot, Unwinder, register};
use unspool_python::internal::{Layout, interpreter};
use unspool_python::{Entry, Reader};

/// Of the memory, which starts with `_PyRuntime`.
pub const BASE: u64 = 0x10_0000;
const CODE_TYPE: u64 = 0x7000;
const EVALUATOR: u64 = 0x40_0000;
/// The size of a native frame, and the room for any struct.
const BLOCK: u64 = 512;
const FIRST_LINE: u64 = 10;

/// That of 3.10, 3.11 or 3.12, or one with the entry frames of the later versions.
pub fn layout(minor: u32) -> Layout {
    Layout::fixed(minor).unwrap_or_else(|| Layout {
        minor,
        thread_frame: 72,
        thread_cframe: 0,
        thread_stack_top: 0,
        ..Layout::fixed(12).unwrap()
    })
}

pub struct Image {
    pub bytes: Vec<u8>,
    pub layout: Layout,
    /// The address of each function's frame and of its code, from the innermost.
    pub frames: Vec<(u64, u64)>,
    pub state: u64,
    native: Vec<Frame>,
    space: AddressSpace,
}

impl Image {
    /// Each call of the evaluator runs some of these functions, all from the innermost. Each is at line 11 of `a.py`.
    pub fn new(layout: Layout, calls: &[&[&str]]) -> Self {
        let mut image = Self {
            bytes: Vec::new(),
            layout,
            frames: Vec::new(),
            state: 0,
            native: Vec::new(),
            space: AddressSpace::new(),
        };
        let [runtime, main, state] = [(); 3].map(|()| image.block());
        // The root one, clear of the fields that are read.
        let mut cframe = state + 256;
        image.state = state;
        image.set(runtime, layout.runtime_interpreters, main);
        image.set(main, layout.interpreter_threads, state);
        let records = image.add_native_stack(calls.len());

        let mut frame = 0;
        for (&record, names) in records.iter().zip(calls).rev() {
            if layout.minor >= 12 {
                let entry = record + 64;
                image.set(entry, layout.frame_previous, frame);
                image.write(entry + u64::from(layout.frame_owner), &[3]);
                frame = entry;
            }
            for name in names.iter().rev() {
                frame = image.add_frame(name, frame);
            }
            image.set(record, layout.cframe_frame, frame);
            image.set(record, layout.cframe_previous, cframe);
            cframe = record;
        }
        image.frames.reverse();
        for (offset, value) in [(layout.thread_frame, frame), (layout.thread_cframe, cframe)] {
            if offset != 0 {
                image.set(state, offset, value);
            }
        }
        image
    }

    /// Frames of the evaluator that frame pointers link, and one more. Gives an address in each of the former.
    fn add_native_stack(&mut self, calls: usize) -> Vec<u64> {
        let frames: Vec<_> = (0..=calls).map(|_| self.block()).collect();
        for (depth, &frame) in frames[..calls].iter().enumerate() {
            self.set(frame, BLOCK as u32 - 16, frame + 2 * BLOCK - 16);
            self.set(
                frame,
                BLOCK as u32 - 8,
                EVALUATOR + if depth + 1 < calls { 8 } else { 0x800 },
            );
        }
        self.space.map_generated(EVALUATOR..EVALUATOR + 0x1000);
        let mut registers = Registers::new(Arch::X86_64, EVALUATOR + 8, frames[0]);
        registers.set(register::x86_64::RBP, frames[0] + BLOCK - 16);
        let snapshot = Snapshot::new(frames[0], &self.bytes[(frames[0] - BASE) as usize..]);
        self.native = Unwinder::new()
            .unwind(&self.space, &registers, snapshot)
            .frames()
            .to_vec();
        frames[..calls].to_vec()
    }

    fn add_frame(&mut self, name: &str, previous: u64) -> u64 {
        let (layout, [frame, code, name_object, file, table]) =
            (self.layout, [(); 5].map(|()| self.block()));
        self.set_string(name_object, name);
        self.set_string(file, "a.py");
        // Eight instructions on the second line.
        self.set(table, layout.object_size, 2);
        let entry = if layout.minor == 10 {
            [16, 1]
        } else {
            [0x80 | 13 << 3 | 7, 2]
        };
        self.write(table + u64::from(layout.object_size) + 16, &entry);
        for (offset, value) in [
            (layout.object_size - 8, CODE_TYPE),
            (layout.object_size, 8),
            (layout.code_first_line, FIRST_LINE),
            (layout.code_name, name_object),
            (layout.code_file, file),
            (layout.code_lines, table),
        ] {
            self.set(code, offset, value);
        }
        let instruction = if layout.minor == 10 {
            3
        } else {
            code + u64::from(layout.code_size) + 6
        };
        self.set(frame, layout.frame_previous, previous);
        self.set(frame, layout.frame_code, code);
        self.set(frame, layout.frame_instruction, instruction);
        self.frames.push((frame, code));
        frame
    }

    fn block(&mut self) -> u64 {
        self.bytes.extend([0; BLOCK as usize]);
        BASE + self.bytes.len() as u64 - BLOCK
    }

    fn write(&mut self, address: u64, bytes: &[u8]) {
        self.bytes[(address - BASE) as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    pub fn set(&mut self, address: u64, offset: u32, value: u64) {
        self.write(address + u64::from(offset), &value.to_le_bytes());
    }

    /// Makes a compact string of ASCII.
    pub fn set_string(&mut self, address: u64, text: &str) {
        self.set(address, self.layout.object_size, text.len() as u64);
        self.set(
            address,
            self.layout.object_size + 16,
            0x19 << self.layout.kind_shift,
        );
        self.write(address + u64::from(self.layout.ascii_size), text.as_bytes());
    }

    /// The whole stack, from the innermost: `|` for a native frame, `?` for missing ones, and `NAME:LINE`.
    pub fn stack(&self, reader: &mut Reader) -> String {
        let python = interpreter(self.layout, BASE, CODE_TYPE, EVALUATOR..EVALUATOR + 0x100);
        let memory: &dyn Memory = &Snapshot::new(BASE, &self.bytes);
        let calls = reader.read(&python, memory, &python.thread_states(memory).all());
        let entries = calls.among(&self.native, &python, &self.space);
        let text = entries.iter().map(|entry| match entry {
            Entry::Native(_) => "|".to_owned(),
            Entry::Python(frame) => format!("{}:{}", frame.name(), frame.line()),
            Entry::Missing => "?".to_owned(),
        });
        text.collect::<Vec<_>>().join(" ")
    }
}
