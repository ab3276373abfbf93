//! Following a thread state to its frames, and to the evaluator's records on the native stack.
//!
//! | Version | The record | Its frames |
//! |---|---|---|
//! | 3.10 | a `CFrame`, in a list of its own | one, in another list |
//! | 3.11, 3.12 | a `_PyCFrame`, in a list of its own | from its `current_frame` to that of the next record |
//! | 3.13 and later | an entry frame, in the list of frames | those since the last entry frame |
//!
//! A thread may have been stopped at any instruction, so the innermost links may be stale or not yet set.

use std::fmt;

use unspool::Memory;

use crate::calls::{Calls, Run, Unpaired};
use crate::circle::Circle;
use crate::code::Codes;
use crate::layout::MAX_STRUCT;
use crate::{Entry, Interpreter, field, read_struct, read_word};

const MAX_STEPS: usize = 1 << 20;
/// From this `owner` up, a frame is the interpreter's own, and runs no function.
const OWNED_BY_INTERPRETER: u64 = 3;
const OWNED_BY_GENERATOR: u64 = 1;
/// The size of a thread state of 3.10.
const THREAD_STATE_SIZE: u64 = 280;
/// In a frame of 3.10: `f_stackdepth`, which is -1 while it runs, and `f_gen`.
const STACK_DEPTH: u32 = 80;
const GENERATOR: u32 = 88;
/// A list that breaks off after so many sound frames was cut by a limit. One that is half linked breaks at once.
const SOUND_FRAMES: usize = 32;

/// Reads Python's frames. It caches what it has decoded, and one serves any number of processes.
#[derive(Default)]
pub struct Reader {
    codes: Codes,
}

impl Reader {
    /// A reader with an empty cache.
    pub fn new() -> Self {
        Self::default()
    }

    /// The frames of these [thread states](Interpreter::thread_states). Their threads must stand still, or `memory`
    /// must be a copy from one instant.
    pub fn read(&mut self, python: &Interpreter, memory: &dyn Memory, states: &[u64]) -> Calls {
        self.codes.begin_read();
        let mut walk = Walk {
            python,
            memory: &python.with_constants(memory),
            codes: &mut self.codes,
            calls: Calls::default(),
            steps: 0,
            suspended: Vec::new(),
        };
        for &state in states {
            match python.layout().minor {
                10 => walk.by_two_lists(state),
                11 | 12 => walk.by_cframes(state),
                _ => walk.by_entry_frames(state),
            };
        }
        walk.calls.runs.sort_by_key(|run| run.record);
        walk.calls
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").finish_non_exhaustive()
    }
}

struct Walk<'a> {
    python: &'a Interpreter,
    memory: &'a dyn Memory,
    codes: &'a mut Codes,
    calls: Calls,
    steps: usize,
    /// For [`Unpaired::suspended`].
    suspended: Vec<usize>,
}

impl Walk<'_> {
    fn word(&self, address: u64, offset: u32) -> Option<u64> {
        read_word(self.memory, address, offset)
    }

    fn step(&mut self, circle: &mut Circle, address: u64) -> Option<u64> {
        self.steps += 1;
        circle.visit(address).filter(|_| self.steps <= MAX_STEPS)
    }

    fn by_two_lists(&mut self, state: u64) -> Option<()> {
        let (layout, start) = (self.python.layout(), self.calls.entries.len());
        let first = self.word(state, layout.thread_frame)?;
        let has_all_frames = self.add_until(first, 0, 0..0).is_some();
        let (mut records, mut circle) = (Vec::new(), Circle::default());
        let mut cframe = self.word(state, layout.thread_cframe)?;
        // The last is in the thread state, and its own link is never set.
        while cframe.wrapping_sub(state) >= THREAD_STATE_SIZE
            && let Some(previous) = (self.step(&mut circle, cframe))
                .and_then(|it| self.word(it, layout.cframe_previous))
        {
            records.push(std::mem::replace(&mut cframe, previous));
        }
        let suspended = std::mem::take(&mut self.suspended);
        let has_all_records = cframe.wrapping_sub(state) < THREAD_STATE_SIZE;
        let (entries, is_whole) = (
            start..self.calls.entries.len(),
            has_all_frames && has_all_records,
        );
        if is_whole || entries.len() >= SOUND_FRAMES {
            self.calls.unpaired.push(Unpaired {
                records,
                suspended,
                entries,
                is_whole,
            });
        }
        Some(())
    }

    fn by_cframes(&mut self, state: u64) -> Option<()> {
        let (layout, mut circle) = (self.python.layout(), Circle::default());
        let mut record = self.word(state, layout.thread_cframe)?;
        // A record is linked before its `current_frame` is set, which may then be that of an earlier call.
        let popped = self.word(state, layout.thread_stack_top)?
            ..self.word(state, layout.thread_stack_top + 8)?;
        loop {
            self.step(&mut circle, record)?;
            let (first, outer) = (
                self.word(record, layout.cframe_frame)?,
                self.word(record, layout.cframe_previous)?,
            );
            if outer == 0 {
                return Some(());
            }
            let start = self.calls.entries.len();
            // Memory that was copied up to a limit lacks the outer record.
            let end = self.word(outer, layout.cframe_frame).unwrap_or(u64::MAX);
            if self.add_until(first, end, popped.clone()).is_none() {
                self.break_off(start);
            }
            let entries = start..self.calls.entries.len();
            self.calls.runs.push(Run { record, entries });
            record = outer;
        }
    }

    fn by_entry_frames(&mut self, state: u64) -> Option<()> {
        let mut frame = self.word(state, self.python.layout().thread_frame)?;
        let (mut start, mut circle, mut last_record) =
            (self.calls.entries.len(), Circle::default(), 0);
        while frame != 0 {
            let Some((previous, is_record)) =
                self.step(&mut circle, frame).and_then(|it| self.add(it))
            else {
                self.break_off(start);
                let entries = start..self.calls.entries.len();
                // No record was reached, so the next call of the evaluator has to stand for it.
                let record = last_record;
                self.calls
                    .cut
                    .extend((entries.len() > 1).then_some(Run { record, entries }));
                return None;
            };
            if is_record {
                let entries = start..self.calls.entries.len();
                (start, last_record) = (entries.end, frame);
                self.calls.runs.push(Run {
                    record: frame,
                    entries,
                });
            }
            frame = previous;
        }
        Some(())
    }

    /// The list of the frames since `start` has broken off.
    fn break_off(&mut self, start: usize) {
        let entries = &mut self.calls.entries;
        let sound = entries[start..]
            .iter()
            .take_while(|it| matches!(it, Entry::Python(_)));
        if sound.count() < SOUND_FRAMES {
            entries.truncate(start);
        }
        entries.push(Entry::Missing);
    }

    /// Adds the frames from `frame` up to `end`. `None` if the list does not lead there.
    fn add_until(&mut self, mut frame: u64, end: u64, popped: std::ops::Range<u64>) -> Option<()> {
        let (mut circle, mut ends_in_record) = (Circle::default(), frame == end);
        while frame != end {
            self.step(&mut circle, frame)?;
            let start = self.calls.entries.len();
            let (previous, is_record) = self.add(frame)?;
            if popped.contains(&frame) {
                self.calls.entries[start..].fill(Entry::Missing);
            }
            (frame, ends_in_record) = (previous, is_record);
        }
        // A generator that yields may be unlinked while it is still the current frame. 3.12 has entry frames to tell.
        (ends_in_record || self.python.layout().minor < 12).then_some(())
    }

    /// Adds a frame. Gives the next, and whether this one is an entry frame. `None` if it cannot be read.
    fn add(&mut self, address: u64) -> Option<(u64, bool)> {
        let (layout, mut buffer) = (self.python.layout(), [0; MAX_STRUCT as usize]);
        let frame = read_struct(self.memory, address, layout.frame_size, &mut buffer)?;
        let is_record =
            layout.minor >= 12 && field::<1>(frame, layout.frame_owner) >= OWNED_BY_INTERPRETER;
        if layout.minor == 10
            && field::<8>(frame, GENERATOR) != 0
            && field::<4>(frame, STACK_DEPTH) as i32 >= 0
        {
            self.suspended.push(self.calls.entries.len());
        }
        if !is_record {
            let entry = self.entry(frame).unwrap_or(Some(Entry::Missing));
            self.calls.entries.extend(entry);
        }
        Some((field::<8>(frame, layout.frame_previous), is_record))
    }

    /// `None` if the frame is half built or cannot be verified, and `Some(None)` if Python itself hides it.
    fn entry(&mut self, frame: &[u8]) -> Option<Option<Entry>> {
        let layout = self.python.layout();
        // From 3.14 on, a reference has a tag in its low bits.
        let code = field::<8>(frame, layout.frame_code) & !3;
        let header = self.codes.header(self.python, self.memory, code)?;
        if header.is_shim && layout.minor >= 13 {
            return Some(None);
        }
        let instruction = if layout.minor == 10 {
            field::<4>(frame, layout.frame_instruction) as u32
        } else {
            let bytecode = match field::<4>(frame, layout.frame_copy) {
                copy @ 1.. if layout.frame_copy != 0 => {
                    self.word(header.copies.checked_add(8 * copy)?, 8)?
                }
                _ => code + u64::from(layout.code_size),
            };
            let index = field::<8>(frame, layout.frame_instruction).checked_sub(bytecode)? / 2;
            let is_generator = field::<1>(frame, layout.frame_owner) == OWNED_BY_GENERATOR;
            let is_running =
                index < header.length && (is_generator || index >= header.first_traceable);
            u32::try_from(index).ok().filter(|_| is_running)?
        };
        Some(Some(Entry::Python(self.codes.frame(code, instruction)?)))
    }
}
