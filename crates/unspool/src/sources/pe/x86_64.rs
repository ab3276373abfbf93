//! `UNWIND_INFO`, as Microsoft's "x64 exception handling" describes it.
//!
//! The codes list a prologue's instructions, last first. Nothing describes an epilogue: the ABI
//! restricts its form instead, so that an unwinder can read it.

use core::ops::Range;

use super::epilogue::{self, Exit};
use super::{FunctionTable, RuntimeFunction};
use crate::arch::bits::word;
use crate::rule::{Cfa, CodeAddress, EnteredBy, Recover, Rule};
use crate::sources::Image;

/// DWARF's number for each register, in the order of the instruction encoding, which the codes use.
const REGISTERS: [u8; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
const SP: u8 = 7;

/// How many entries may be chained, which is Windows' own limit.
const MAX_CHAIN: usize = 32;
/// How many direct jumps in a row are followed to their target.
const MAX_JUMPS: usize = 4;
/// How far ahead the next epilogue is looked for, to tell how far a rule holds.
const MAX_LOOKAHEAD: usize = 64;

/// The rule at `address`, which `function` holds, and some addresses at which it holds.
pub(super) fn rule(
    table: &FunctionTable,
    image: Image<'_>,
    function: &RuntimeFunction,
    address: CodeAddress,
) -> Option<(Rule, Range<u64>)> {
    let at = address.lookup_address();
    let mut frame = Frame::new();
    if address.is_exact() && frame.run_epilogue(table, image, at)? {
        return Some((frame.rule()?, 0..0));
    }
    let end = frame.undo_prologue(table, function, at)?;
    // A call's neighbours are seldom wanted, so it is not worth the search.
    let code = image.code(at);
    let ahead = if address.is_exact() {
        code.len().min(MAX_LOOKAHEAD)
    } else {
        0
    };
    let plain = (1..ahead).find(|&skip| epilogue::read(&code[skip..], |_| {}).is_some());
    Some((
        frame.rule()?,
        at..end.min(at + plain.unwrap_or(ahead) as u64),
    ))
}

/// A frame's layout, as it is found from sp upwards. A height is a distance from sp.
struct Frame {
    height: i32,
    /// Where each register was saved, by its DWARF number.
    saved: [Option<Slot>; 16],
    /// The frame register, its distance from the fixed part of the frame, and that part's height.
    base: Option<(u8, i32, i32)>,
    /// The processor pushed rip, cs, rflags and rsp, and not a return address.
    is_interrupted: bool,
}

#[derive(Clone, Copy)]
enum Slot {
    Height(i32),
    /// From the bottom of the fixed part of the frame, whose height a later code may tell.
    FromBase(i32),
}

impl Frame {
    fn new() -> Self {
        Self {
            height: 0,
            saved: [None; 16],
            base: None,
            is_interrupted: false,
        }
    }

    fn release(&mut self, size: u32) -> Option<()> {
        self.height = self.height.checked_add_unsigned(size)?;
        Some(())
    }

    fn save(&mut self, register: u8, slot: Slot) {
        self.saved[usize::from(REGISTERS[usize::from(register & 15)])] = Some(slot);
    }

    fn pop(&mut self, register: u8) -> Option<()> {
        self.save(register, Slot::Height(self.height));
        self.release(8)
    }

    /// Follows the code at `at` out of its function. False if it is no epilogue.
    ///
    /// A direct jump may be a tail call, or lead to another part of the same function, such as
    /// GCC's `.cold` parts. It changes no register, so the rule at its target settles that.
    fn run_epilogue(
        &mut self,
        table: &FunctionTable,
        image: Image<'_>,
        mut at: u64,
    ) -> Option<bool> {
        for jumps in 0..MAX_JUMPS {
            let code = image.code(at);
            if epilogue::read(code, |_| {}).is_none() {
                if jumps == 0 {
                    return Some(false);
                }
                break;
            }
            let mut fits = Some(());
            let exit = epilogue::read(code, |step| {
                fits = fits.and(match step {
                    epilogue::Step::Pop(register) => self.pop(register),
                    epilogue::Step::Release(size) => self.release(size),
                });
            });
            match fits.and(exit)? {
                Exit::Jump(distance) => at = at.wrapping_add_signed(distance),
                exit => {
                    self.is_interrupted = exit == Exit::Interrupted;
                    return Some(true);
                }
            }
        }
        if let Some(function) = table.search(at).0 {
            self.undo_prologue(table, &function, at)?;
        }
        Some(true)
    }

    /// Undoes as much of the prologue as has run at `at`, and the whole of those that it is chained
    /// to. Gives the address up to which just as much has run.
    fn undo_prologue(
        &mut self,
        table: &FunctionTable,
        function: &RuntimeFunction,
        at: u64,
    ) -> Option<u64> {
        const CHAINED: u8 = 4 << 3;
        let (mut next, mut data) = (function.range.end, function.data);
        let (bottom, mut is_own) = (self.height, true);
        for _ in 0..MAX_CHAIN {
            // An odd address is that of another entry, which stands for this one.
            let parent = if data & 1 != 0 {
                table.xdata(data - 1)
            } else {
                let (&[flags, prologue, count, frame], rest) =
                    table.xdata(data).split_first_chunk()?;
                let mut codes = rest.get(..2 * usize::from(count))?;
                while let [end, ..] = *codes {
                    let code = Code::read(&mut codes, flags & 7, frame)?;
                    let end = function.range.start + u64::from(end.min(prologue));
                    if is_own && at < end {
                        next = next.min(end);
                    } else {
                        self.undo(code)?;
                    }
                }
                if flags & CHAINED == 0 {
                    self.base.get_or_insert((SP, -bottom, bottom));
                    return matches!(flags & 7, 1 | 2).then_some(next);
                }
                rest.get(2 * usize::from(count).next_multiple_of(2)..)?
            };
            (data, is_own) = (word(parent.get(8..)?)?, false);
        }
        None
    }

    fn undo(&mut self, code: Code) -> Option<()> {
        match code {
            Code::Push(register) => self.pop(register)?,
            Code::Allocate(size) => self.release(size)?,
            Code::Save(register, offset) => {
                self.save(register, Slot::FromBase(offset.try_into().ok()?));
            }
            Code::SetFrame(register, offset) => {
                let register = REGISTERS[usize::from(register)];
                self.base = Some((register, offset.try_into().ok()?, self.height));
            }
            Code::MachineFrame { error_code } => {
                self.release(8 * u32::from(error_code))?;
                self.is_interrupted = true;
            }
            Code::None => {}
        }
        Some(())
    }

    fn rule(&self) -> Option<Rule> {
        let (register, distance, base) = self.base.unwrap_or((SP, 0, 0));
        let top = self.height.checked_add(8)?;
        let offset = (top - base).checked_sub(distance)?;
        let mut rule = Rule::new(Cfa::Register { register, offset }, Recover::AtCfa(-8));
        for (recover, slot) in rule.registers.iter_mut().zip(self.saved) {
            *recover = match slot {
                None => Recover::Same,
                Some(Slot::Height(height)) => Recover::AtCfa(height - top),
                Some(Slot::FromBase(offset)) => Recover::AtCfa(offset + (base - top)),
            };
        }
        if self.is_interrupted {
            rule.registers[usize::from(SP)] = Recover::AtCfa(16);
            rule.entered_by = EnteredBy::Signal;
        }
        Some(rule)
    }
}

/// What one instruction of a prologue did. Registers have the numbers of the instruction encoding.
#[derive(Clone, Copy)]
enum Code {
    Push(u8),
    Allocate(u32),
    /// A register, and its slot from the bottom of the fixed part of the frame.
    Save(u8, u32),
    /// The frame register, and how far above that bottom it points.
    SetFrame(u8, u32),
    MachineFrame {
        error_code: bool,
    },
    /// Nothing that a walk tracks: a vector register, or version 2's list of epilogues.
    None,
}

impl Code {
    /// Takes one code off the front. `frame` is the header's byte for the frame register.
    fn read(codes: &mut &[u8], version: u8, frame: u8) -> Option<Self> {
        let &[_, operation, ref operands @ ..] = *codes else {
            return None;
        };
        let info = operation >> 4;
        let near = || Some(u32::from(u16::from_le_bytes(*operands.first_chunk()?)));
        let far = || word(operands);
        let (code, slots) = match operation & 15 {
            0 => (Self::Push(info), 1),
            1 if info == 0 => (Self::Allocate(8 * near()?), 2),
            1 => (Self::Allocate(far()?), 3),
            2 => (Self::Allocate(8 * u32::from(info) + 8), 1),
            3 => (Self::SetFrame(frame & 15, (frame & 0xf0).into()), 1),
            4 => (Self::Save(info, 8 * near()?), 2),
            5 => (Self::Save(info, far()?), 3),
            6 if version == 2 => (Self::None, 1),
            6 | 8 => (Self::None, 2),
            7 | 9 => (Self::None, 3),
            10 => {
                let error_code = info != 0;
                (Self::MachineFrame { error_code }, 1)
            }
            // `UWOP_SET_FPREG_LARGE`, which .NET adds outside Windows.
            11 => (Self::SetFrame(frame & 15, far()?.checked_mul(16)?), 3),
            _ => return None,
        };
        *codes = codes.get(2 * slots..)?;
        Some(code)
    }
}
