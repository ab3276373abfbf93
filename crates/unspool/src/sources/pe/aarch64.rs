//! `.xdata` records, as Microsoft's "ARM64 exception handling" describes them.
//!
//! Each code stands for one instruction. A prologue's are listed last first and an epilogue's in
//! their own order, so at any instruction the codes that still apply are the end of a list.

use core::ops::Range;

use super::packed::Packed;
use super::{FunctionTable, RuntimeFunction};
use crate::arch::bits::{field, word};
use crate::rule::{Cfa, EnteredBy, Recover, Rule};
use crate::sources::Image;

pub(super) const FP: u8 = 29;
pub(super) const LR: u8 = 30;
const SP: u8 = 31;

/// The size of the function whose entry holds `data`.
pub(super) fn length(table: &FunctionTable, data: u32) -> Option<u64> {
    let instructions = match data & 3 {
        0 => word(table.xdata(data))? & 0x3ffff,
        _ => data >> 2 & 0x7ff,
    };
    Some(4 * u64::from(instructions))
}

/// The rule at `address`, which `function` holds, and the addresses over which it holds.
pub(super) fn rule(
    table: &FunctionTable,
    image: Image<'_>,
    function: &RuntimeFunction,
    address: u64,
) -> Option<(Rule, Range<u64>)> {
    let start = function.range.start;
    let index = |address: u64| ((address - start) / 4) as u32;
    let mut position = Position {
        index: index(address),
        range: 0..index(function.range.end),
    };
    let mut frame = Frame::new();
    match function.data & 3 {
        0 => undo_record(table.xdata(function.data), &mut position, &mut frame)?,
        3 => return None,
        _ => Packed::expand(function.data, image.code(start))?.undo(&mut position, &mut frame)?,
    }
    let address = |index: u32| start + 4 * u64::from(index);
    let range = address(position.range.start)..address(position.range.end);
    Some((frame.rule()?, range))
}

/// An instruction's index in its function, and those that may have the same rule.
pub(super) struct Position {
    index: u32,
    pub range: Range<u32>,
}

impl Position {
    /// How many instructions of this prologue or epilogue have run, if it is in it.
    pub fn within(&mut self, scope: Range<u32>) -> Option<u32> {
        if self.index < scope.start {
            self.range.end = self.range.end.min(scope.start);
        } else if self.index >= scope.end {
            self.range.start = self.range.start.max(scope.end);
        } else {
            self.range = self.index..self.index + 1;
            return Some(self.index - scope.start);
        }
        None
    }
}

fn undo_record(record: &[u8], position: &mut Position, frame: &mut Frame) -> Option<()> {
    let (header, end) = (word(record)?, position.range.end);
    let (version, has_one_epilogue) = (header >> 18 & 3, header >> 21 & 1 != 0);
    let (epilogues, code_words, rest) = match header >> 22 {
        _ if version != 0 => return None,
        0 => {
            let counts = word(&record[4..])?;
            (counts & 0xffff, counts >> 16 & 0xff, &record[8..])
        }
        counts => (counts & 0x1f, counts >> 5, &record[4..]),
    };
    let scope_words = if has_one_epilogue { 0 } else { epilogues };
    let (scopes, rest) = rest.split_at_checked(4 * scope_words as usize)?;
    let codes = rest.get(..4 * code_words as usize)?;

    let (prologue, _) = measure(codes)?;
    if let Some(done) = position.within(0..prologue) {
        return undo_codes(codes, prologue - done, frame);
    }
    // The one epilogue ends the function. Of several, only the last to begin can hold the position.
    let (scopes, _) = scopes.as_chunks::<4>();
    let scope = |bytes: &[u8; 4]| {
        let bits = u32::from_le_bytes(*bytes);
        (Some(bits & 0x3ffff), bits >> 22)
    };
    let next = scopes.partition_point(|bytes| scope(bytes).0 <= Some(position.index));
    let near = scopes[next.saturating_sub(1)..].iter().take(2).map(scope);
    for (start, first_code) in near.chain(has_one_epilogue.then_some((None, epilogues))) {
        let codes = codes.get(first_code as usize..)?;
        let (count, returns) = measure(codes)?;
        let length = count + u32::from(returns);
        let start = start.unwrap_or(end.saturating_sub(length));
        if let Some(done) = position.within(start..start + length) {
            return undo_codes(codes, done, frame);
        }
    }
    undo_codes(codes, 0, frame)
}

/// How many instructions a list of codes stands for, and whether a return follows them.
fn measure(mut codes: &[u8]) -> Option<(u32, bool)> {
    let mut count = 0;
    loop {
        match Code::read(&mut codes)? {
            Code::End => return Some((count, true)),
            Code::EndOfFragment => return Some((count, false)),
            code => count += u32::from(code.is_instruction()),
        }
    }
}

/// Undoes a list of codes, but for its first `skip` instructions.
fn undo_codes(mut codes: &[u8], mut skip: u32, frame: &mut Frame) -> Option<()> {
    loop {
        match Code::read(&mut codes)? {
            Code::End => return Some(()),
            code if skip > 0 => skip -= u32::from(code.is_instruction()),
            code => frame.undo(code)?,
        }
    }
}

/// What one instruction of a prologue did.
#[derive(Clone, Copy)]
pub(super) enum Code {
    /// `sp -= push`, then the general registers among those stored go to `sp + offset`.
    Store {
        registers: [Option<u8>; 2],
        offset: u32,
        push: u32,
    },
    /// Stores the two registers after those of the next code, in the two slots after theirs.
    StoreNext,
    /// `fp = sp + offset`
    SetFrame(u32),
    /// sp points at registers that the system saved.
    Context(&'static Context),
    /// The call has had its effect on the caller's sp, as with MSVC's `__security_pop_cookie`, so
    /// the caller counts as being at the instruction after it.
    CallIsOver,
    /// The codes that follow are those of the function that this fragment belongs to.
    EndOfFragment,
    End,
}

impl Code {
    pub const NOTHING: Self = Self::allocate(0);

    pub const fn allocate(push: u32) -> Self {
        Self::Store {
            registers: [None; 2],
            offset: 0,
            push,
        }
    }

    fn is_instruction(self) -> bool {
        matches!(
            self,
            Self::Store { .. } | Self::StoreNext | Self::SetFrame(_)
        )
    }

    /// Takes one code off the front. `None` for a reserved one, the kernel's trap frame and SVE's
    /// `alloc_z`, whose size depends on the processor.
    fn read(codes: &mut &[u8]) -> Option<Self> {
        let Some(&first) = codes.first() else {
            return Some(Self::End);
        };
        let length = match first {
            0xc0..=0xdf | 0xe2 => 2,
            0xe7 => 3,
            0xe0 => 4,
            _ => 1,
        };
        let bytes = codes.split_off(..length)?;
        let bits = bytes
            .iter()
            .fold(0, |bits, &byte| bits << 8 | u32::from(byte));
        let field = |from: u32, width: u32| field(bits, from, width);
        let x = |index: u32| Some(19 + index as u8);
        let pair = |index: u32| [x(index), x(index + 1)];
        let store = |registers, words: u32| Self::Store {
            registers,
            offset: 8 * words,
            push: 0,
        };
        let push = |registers, words: u32| Self::Store {
            registers,
            offset: 0,
            push: 8 * words,
        };
        let (record, vectors) = ([Some(FP), Some(LR)], [None; 2]);
        Some(match first {
            0x00..=0x1f => Self::allocate(16 * field(0, 5)),
            0x20..=0x3f => push(pair(0), field(0, 5)),
            0x40..=0x7f => store(record, field(0, 6)),
            0x80..=0xbf => push(record, field(0, 6) + 1),
            0xc0..=0xc7 => Self::allocate(16 * field(0, 11)),
            0xc8..=0xcb => store(pair(field(6, 4)), field(0, 6)),
            0xcc..=0xcf => push(pair(field(6, 4)), field(0, 6) + 1),
            0xd0..=0xd3 => store([x(field(6, 4)), None], field(0, 6)),
            0xd4..=0xd5 => push([x(field(5, 4)), None], field(0, 5) + 1),
            0xd6..=0xd7 => store([x(2 * field(6, 3)), Some(LR)], field(0, 6)),
            0xd8..=0xd9 | 0xdc..=0xdd => Self::NOTHING,
            0xda..=0xdb => push(vectors, field(0, 6) + 1),
            0xde => push(vectors, field(0, 5) + 1),
            0xe0 => Self::allocate(16 * field(0, 24)),
            0xe1 => Self::SetFrame(0),
            0xe2 => Self::SetFrame(8 * field(0, 8)),
            // `nop`, and `pacibsp`: the walk strips every return address of its signature.
            0xe3 | 0xfc => Self::NOTHING,
            0xe4 => Self::End,
            0xe5 => Self::EndOfFragment,
            0xe6 => Self::StoreNext,
            // `save_any_reg`, whose kinds are x, d, q and SVE registers.
            0xe7 => {
                let (is_pair, number, offset) = (field(14, 1), field(8, 5) as u8, field(0, 6));
                let general = [Some(number), (is_pair != 0).then_some(number + 1)];
                match (field(6, 2), field(13, 1) != 0) {
                    (0, false) => store(general, offset << is_pair),
                    (0, true) => push(general, 2 * offset + 2),
                    (1 | 2, true) => push(vectors, 2 * offset + 2),
                    _ => Self::NOTHING,
                }
            }
            0xe9 => Self::Context(&MACHINE_FRAME),
            0xea => Self::Context(&CONTEXT),
            0xeb => Self::Context(&EC_CONTEXT),
            0xec => Self::CallIsOver,
            _ => return None,
        })
    }
}

/// Where a structure holds the registers of the code that was interrupted.
pub(super) struct Context {
    pc: i32,
    /// Runs of registers, each with the offset of its first.
    runs: &'static [(Range<u8>, i32)],
}

static MACHINE_FRAME: Context = Context {
    pc: 8,
    runs: &[(SP..SP + 1, 0)],
};

/// `ARM64_NT_CONTEXT`
static CONTEXT: Context = Context {
    pc: 0x108,
    runs: &[(0..SP + 1, 8)],
};

/// `ARM64EC_NT_CONTEXT`, which has x86-64's layout. Only the registers that calls preserve are read.
static EC_CONTEXT: Context = Context {
    pc: 0xf8,
    runs: &[
        (27..28, 0x90),
        (SP..SP + 1, 0x98),
        (FP..FP + 1, 0xa0),
        (25..27, 0xa8),
        (19..23, 0xd8),
        (LR..LR + 1, 0x120),
    ],
};

/// The registers while a prologue is being undone, in terms of those that the frame has now.
pub(super) struct Frame {
    /// sp is this, plus `height`.
    base: Cfa,
    height: i32,
    /// `AtCfa` is reckoned from `base` until the end.
    registers: [Recover; 32],
    /// The caller's pc, if it is no return address.
    interrupted: Option<Recover>,
    /// How many `StoreNext` codes wait for the one that they follow.
    more_pairs: u8,
}

impl Frame {
    fn new() -> Self {
        Self {
            base: Cfa::Register {
                register: SP,
                offset: 0,
            },
            height: 0,
            registers: [Recover::Same; 32],
            interrupted: None,
            more_pairs: 0,
        }
    }

    pub fn undo(&mut self, code: Code) -> Option<()> {
        let more_pairs = core::mem::take(&mut self.more_pairs);
        match code {
            Code::Store {
                registers: [first, second],
                offset,
                push,
            } => {
                let following = (1..=2 * more_pairs).map(|count| second.map(|last| last + count));
                for (register, index) in [first, second].into_iter().chain(following).zip(0..) {
                    // A run that passes the general registers goes on in the vector registers.
                    if let Some(register @ ..=LR) = register {
                        let slot = self.height.checked_add_unsigned(offset + 8 * index)?;
                        self.registers[usize::from(register)] = Recover::AtCfa(slot);
                    }
                }
                self.height = self.height.checked_add_unsigned(push)?;
            }
            Code::StoreNext => self.more_pairs = (more_pairs + 1).min(16),
            Code::SetFrame(offset) => {
                self.leave_base();
                self.base = match self.registers[usize::from(FP)] {
                    Recover::Same => Cfa::Register {
                        register: FP,
                        offset: 0,
                    },
                    Recover::AtRegister { register, offset } => Cfa::Deref {
                        register,
                        offset,
                        add: 0,
                    },
                    _ => return None,
                };
                self.height = -(offset as i32);
            }
            Code::Context(context) => {
                let slot = |offset| self.height.checked_add(offset).map(Recover::AtCfa);
                self.interrupted = Some(slot(context.pc)?);
                for (registers, offset) in context.runs {
                    for (register, index) in registers.clone().zip(0..) {
                        self.registers[usize::from(register)] = slot(offset + 8 * index)?;
                    }
                }
            }
            Code::CallIsOver => self.interrupted = Some(self.link()),
            Code::EndOfFragment | Code::End => {}
        }
        Some(())
    }

    /// Ties the slots that were found so far to the old base, which is about to change.
    fn leave_base(&mut self) {
        for recover in self.registers.iter_mut().chain(&mut self.interrupted) {
            *recover = match (*recover, self.base) {
                (Recover::AtCfa(offset), Cfa::Register { register, .. }) => {
                    Recover::AtRegister { register, offset }
                }
                (Recover::AtCfa(_), _) => Recover::Undefined,
                (other, _) => other,
            };
        }
    }

    /// Where the link register's first value is.
    fn link(&self) -> Recover {
        match self.registers[usize::from(LR)] {
            Recover::Same => Recover::in_register(LR),
            saved => saved,
        }
    }

    fn rule(&self) -> Option<Rule> {
        let from_cfa = |recover| match recover {
            Recover::AtCfa(slot) => slot.checked_sub(self.height).map(Recover::AtCfa),
            other => Some(other),
        };
        let mut cfa = self.base;
        if let Cfa::Register { offset: add, .. } | Cfa::Deref { add, .. } = &mut cfa {
            *add = self.height;
        }
        let pc = from_cfa(self.interrupted.unwrap_or(self.link()))?;
        // In a rule, that would mark a root.
        let mut rule = Rule::new(cfa, (pc != Recover::Undefined).then_some(pc)?);
        for (recover, found) in rule.registers.iter_mut().zip(self.registers) {
            *recover = from_cfa(found)?;
        }
        match self.interrupted {
            Some(_) => rule.entered_by = EnteredBy::Signal,
            None => rule.registers[usize::from(LR)] = Recover::Undefined,
        }
        Some(rule)
    }
}
