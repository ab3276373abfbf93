//! aarch64's packed unwind data: a few counts in a `.pdata` entry, which imply a canonical prologue
//! and one epilogue at the function's end.

use super::aarch64::{Code, FP, Frame, LR, Position};
use crate::arch::bits::{field, word};

/// The longest prologue: a signature, 16 general and 8 vector registers, 8 arguments, and a frame.
const MAX_INSTRUCTIONS: usize = 1 + 8 + 4 + 4 + 4;
/// The most that one `sub sp` of a prologue takes.
const MAX_STEP: u32 = 4080;

/// The prologue that an entry implies.
pub(super) struct Packed {
    /// In the order in which they run, each with whether the epilogue undoes it.
    instructions: [(Code, bool); MAX_INSTRUCTIONS],
    count: usize,
    /// What the next store must take from sp, since the first one makes room for all.
    unreserved: u32,
    /// It is a part of a function's body, with neither prologue nor epilogue.
    is_fragment: bool,
}

impl Packed {
    /// `code` is the function's, and may be empty.
    pub fn expand(data: u32, code: &[u8]) -> Option<Self> {
        let field = |from: u32, width: u32| field(data, from, width);
        let (general, chain) = (field(16, 4), field(21, 2));
        let (saves_link, is_signed, has_record) = (chain == 1, chain == 2, chain >= 2);
        let vectors = field(13, 3) + field(13, 3).min(1);
        let words = general + u32::from(saves_link);

        // No code describes a push of x19 with lr, or of the first arguments. MSVC makes room for
        // the former with a `sub`, and stores the latter after the prologue. Older versions of LLVM
        // push both, so the first instruction tells.
        let first = code.get(4 * usize::from(is_signed)..).and_then(word);
        let pushes_pair = |pair: u32| first.is_some_and(|first| first & 0xffc0_7fff == pair);
        let homes = field(20, 1) != 0 && (words + vectors > 0 || pushes_pair(0xa980_07e0));
        let saved = (8 * (words + vectors) + 64 * u32::from(homes)).next_multiple_of(16);
        let locals = (16 * field(23, 9)).checked_sub(saved)?;
        let mut prologue = Self {
            instructions: [(Code::NOTHING, true); MAX_INSTRUCTIONS],
            count: usize::from(is_signed),
            unreserved: saved,
            is_fragment: data & 3 == 2,
        };
        if general == 1 && saves_link && !pushes_pair(0xa980_7bf3) {
            prologue.store([None; 2], 0)?;
        }

        let register = |index: u32| match index {
            _ if index < general => Some(19 + index as u8),
            _ => (index < words).then_some(LR),
        };
        for index in (0..words).step_by(2) {
            prologue.store([register(index), register(index + 1)], 8 * index)?;
        }
        for _ in 0..vectors.div_ceil(2) {
            prologue.store([None; 2], 0)?;
        }
        for _ in 0..4 * u32::from(homes) {
            match prologue.unreserved {
                0 => prologue.add(Code::NOTHING, false)?,
                _ => prologue.store([None; 2], 0)?,
            }
        }

        prologue.unreserved = locals;
        if !has_record || locals > 512 {
            for size in [locals.min(MAX_STEP), locals.saturating_sub(MAX_STEP)] {
                prologue.unreserved = size;
                if size > 0 {
                    prologue.store([None; 2], 0)?;
                }
            }
        }
        if has_record {
            prologue.store([Some(FP), Some(LR)], 0)?;
            prologue.add(Code::SetFrame(0), false)?;
        }
        Some(prologue)
    }

    fn store(&mut self, registers: [Option<u8>; 2], offset: u32) -> Option<()> {
        let push = core::mem::take(&mut self.unreserved);
        let code = Code::Store {
            registers,
            offset,
            push,
        };
        self.add(code, true)
    }

    fn add(&mut self, code: Code, is_in_epilogue: bool) -> Option<()> {
        *self.instructions.get_mut(self.count)? = (code, is_in_epilogue);
        self.count += 1;
        Some(())
    }

    /// Undoes what is in effect at `position`.
    pub fn undo(&self, position: &mut Position, frame: &mut Frame) -> Option<()> {
        let (all, end) = (&self.instructions[..self.count], position.range.end);
        let epilogue = all
            .iter()
            .rev()
            .filter(|(_, is_in_epilogue)| *is_in_epilogue);
        let mut undo = |&(code, _): &(Code, bool)| frame.undo(code);
        if self.is_fragment {
            return all.iter().rev().try_for_each(undo);
        }
        if let Some(done) = position.within(0..self.count as u32) {
            return all[..done as usize].iter().rev().try_for_each(undo);
        }
        // It ends with the return.
        let length = epilogue.clone().count() as u32 + 1;
        match position.within(end.saturating_sub(length)..end) {
            Some(done) => epilogue.skip(done as usize).try_for_each(&mut undo),
            None => all.iter().rev().try_for_each(undo),
        }
    }
}
