//! Telling the program where CPython is, and reading what it has copied of that. See `bpf/python.h`.

use std::fs;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use foldhash::HashMap;
use unspool::Memory;
use unspool_python::Interpreter;
use unspool_python::internal::layout_of;

use super::layout::{CHUNK, Header, PYTHON_SLOTS, PYTHON_WAYS};
use super::{Control, StackCopy};
use crate::record::records::word;
use crate::remote::clock;

/// What the program's `program_of` gives for a process. It takes the right to read the process.
pub fn program_of(pid: u32) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name, which is the second field, may hold anything.
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    let mut fields = std::str::from_utf8(fields)
        .ok()?
        .split_whitespace()
        .skip(24);
    let mut number = || fields.next()?.parse::<u64>().ok().filter(|&it| it != 0);
    let (end_code, start_stack) = (number()?, number()?);
    Some(start_stack ^ end_code << 16)
}

impl Control {
    /// Has the program copy Python's frames in this run of a program, and in its forks.
    pub fn add_python(&self, program: u64, python: &Interpreter) {
        let slots =
            &self.shared().pythons[(program % PYTHON_SLOTS as u64) as usize..][..PYTHON_WAYS];
        let with = |wanted| {
            slots
                .iter()
                .find(|slot| slot.program.load(Relaxed) == wanted)
        };
        // Most slots are of programs that have ended. One that lives is added again at its next sample.
        let slot = with(program).or_else(|| with(0));
        let slot = slot.unwrap_or_else(|| &slots[(clock::now() >> 10) as usize % PYTHON_WAYS]);
        if (slot.program.load(Relaxed), slot.runtime.load(Relaxed)) == (program, python.runtime()) {
            return;
        }
        slot.program.store(0, SeqCst);
        slot.runtime.store(python.runtime(), SeqCst);
        slot.code_type.store(python.code_type(), SeqCst);
        // SAFETY: a `Layout` is `repr(C)`, and all its fields are `u32`. The compiler compares the sizes.
        let layout: [u32; 27] = unsafe { std::mem::transmute(layout_of(python)) };
        for (place, offset) in slot.layout.iter().zip(layout) {
            place.store(offset, SeqCst);
        }
        slot.program.store(program, SeqCst);
    }
}

/// What was copied of an interpreter's memory at a sample.
#[derive(Default)]
pub struct Pieces<'a> {
    /// Those of the sampled thread.
    pub states: Vec<u64>,
    by_address: HashMap<u64, &'a [u8]>,
}

impl<'a> StackCopy<'a> {
    /// The run of a program that the sample is of.
    pub fn program(&self) -> u64 {
        self.header.program
    }

    /// How often the thread had left its CPU.
    pub fn switches(&self) -> u64 {
        self.header.switches
    }

    /// `None` if the program did not know of this interpreter.
    pub fn pieces(&self, python: &Interpreter) -> Option<Pieces<'a>> {
        if self.header.python_runtime != python.runtime() {
            return None;
        }
        let [start, end] = [self.header.pieces_start, self.header.pieces_end]
            .map(|it| (it as usize).saturating_sub(size_of::<Header>()));
        let (mut rest, mut pieces) = (self.body.get(start..end)?, Pieces::default());
        pieces.by_address.reserve((rest.len() / 64).min(1024));
        while let Some(head) = rest.split_off(..16) {
            let (address, size) = (word(head, 0), word(head, 8).min(CHUNK) as usize);
            let bytes = &rest.split_off(..size.next_multiple_of(8))?[..size];
            if size == 0 {
                pieces.states.push(address);
            }
            let known = pieces.by_address.entry(address).or_default();
            if size > known.len() {
                *known = bytes;
            }
        }
        Some(pieces)
    }
}

/// A read must start where a piece does, and may go on into the pieces that follow that in memory.
impl Memory for Pieces<'_> {
    fn read(&self, mut address: u64, mut buffer: &mut [u8]) -> bool {
        while !buffer.is_empty() {
            let Some(piece @ [_, ..]) = self.by_address.get(&address) else {
                return false;
            };
            let size = piece.len().min(buffer.len());
            buffer[..size].copy_from_slice(&piece[..size]);
            (address, buffer) = (address.wrapping_add(size as u64), &mut buffer[size..]);
        }
        true
    }
}
