//! The little that code analysis needs to know of an instruction, in one form for every architecture.
//!
//! A lowering must be exact about three things: which general registers are written, what happens
//! to the stack, and where control goes. All else is [`Op::Clobber`] or nothing.

use crate::sources::Image;

/// A general register by its DWARF number, below 32, or a temporary.
pub(crate) type Reg = u8;

/// A temporary, which holds a value within one instruction: an address, an operand or a target.
pub(crate) const T0: Reg = 32;
/// Another temporary.
pub(crate) const T1: Reg = 33;
/// A register whose value is never known.
pub(crate) const UNTRACKED: Reg = 34;

/// The most operations in one instruction: ARM's `ldm` of every register, with room to spare.
const MAX_OPS: usize = 20;

/// Where an instruction is, and what else the decoder must know to read it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    /// The module address, without state bits.
    pub address: u64,
    /// The decoder's own: Thumb state, the rest of an IT block, a condition known to hold.
    /// Paths merge only where their modes are equal. At a function's start, a return address or a
    /// computed target, it is the address's state bits, so bit 0 means Thumb.
    pub mode: u32,
}

impl Position {
    /// A position on an architecture that has no modes.
    pub const fn at(address: u64) -> Self {
        Self { address, mode: 0 }
    }
}

/// One effect on registers or memory. An instruction's operations run in order.
///
/// Lower a jump table as the hardware runs it: add the index to the table's address, load, shift,
/// add, then [`Flow::JumpTo`]. The engine knows a table by that shape. A load from a constant
/// address, such as a literal pool, is best done by the lowering and given as [`Op::Constant`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    /// `to = from + offset`
    Move { to: Reg, from: Reg, offset: i32 },
    /// `to = value`, sign-extended from the word size.
    Constant { to: Reg, value: i64 },
    /// `to = address`, a module address computed from the pc.
    Address { to: Reg, address: u64 },
    /// `to = left + right`
    Add { to: Reg, left: Reg, right: Reg },
    /// `to = left - right`
    Subtract { to: Reg, left: Reg, right: Reg },
    /// `to = from & mask`. It aligns a stack or bounds an index.
    And { to: Reg, from: Reg, mask: i64 },
    /// `to = from << by`
    ShiftLeft { to: Reg, from: Reg, by: u8 },
    /// `to` = the low `size` bytes of `from`, extended.
    Extend {
        to: Reg,
        from: Reg,
        size: u8,
        signed: bool,
    },
    /// `to = *(base + offset)`, of `size` bytes, extended.
    Load {
        to: Reg,
        base: Reg,
        offset: i32,
        size: u8,
        signed: bool,
    },
    /// `*(base + offset) = from`, of `size` bytes. `None` is anything but a general register.
    Store {
        from: Option<Reg>,
        base: Reg,
        offset: i32,
        size: u8,
    },
    /// Each register whose bit is set gets a value that is not followed.
    Clobber(u64),
    /// Sets the flags that a later [`Flow::Branch`] tests. Where one instruction compares and
    /// branches, it has both.
    Compare { left: Reg, right: Reg },
    /// Sets the flags in any other way.
    ClobberFlags,
}

impl Op {
    /// The registers that it writes.
    pub fn writes(self) -> u64 {
        match self {
            Self::Move { to, .. }
            | Self::Constant { to, .. }
            | Self::Address { to, .. }
            | Self::Add { to, .. }
            | Self::Subtract { to, .. }
            | Self::And { to, .. }
            | Self::ShiftLeft { to, .. }
            | Self::Extend { to, .. }
            | Self::Load { to, .. } => 1 << to,
            Self::Clobber(mask) => mask,
            Self::Store { .. } | Self::Compare { .. } | Self::ClobberFlags => 0,
        }
    }
}

/// When a branch is taken, in terms of the last [`Op::Compare`]. The orderings are unsigned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    Equal,
    NotEqual,
    Above,
    AboveOrEqual,
    Below,
    BelowOrEqual,
    /// Any other test, or one that does not use the flags.
    Other,
}

impl Condition {
    pub fn inverse(self) -> Self {
        match self {
            Self::Equal => Self::NotEqual,
            Self::NotEqual => Self::Equal,
            Self::Above => Self::BelowOrEqual,
            Self::AboveOrEqual => Self::Below,
            Self::Below => Self::AboveOrEqual,
            Self::BelowOrEqual => Self::Above,
            Self::Other => Self::Other,
        }
    }
}

/// Where control goes once the operations have run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    /// To the next instruction.
    Next,
    /// To the next instruction, from one that assemblers use as padding.
    Padding,
    Jump(Position),
    /// To the target if the condition holds, else to the next instruction.
    Branch(Condition, Position),
    /// A call by the ABI. Its operations leave out the pushing or linking of the return address:
    /// the engine applies the whole call. A link into another register, as in RISC-V's millicode,
    /// is an [`Op::Address`] and a `Jump`.
    Call(Position),
    /// A call to the address in a register.
    CallTo(Reg),
    /// A jump to the address in a register: a switch, a tail call or, if the register turns out to
    /// hold the return address, a return.
    JumpTo(Reg),
    /// A jump that is sure to leave for another function's first instruction, as a PLT stub's does.
    /// A stub that enters the lazy resolver also undoes, in its operations, what it pushed for it.
    TailCall,
    /// A return to the address in `to`, after which `pops` bytes of arguments leave the stack.
    Return {
        to: Reg,
        pops: u16,
    },
    /// A system call. The operations run *after* its number is read from this register.
    SystemCall(Reg),
    /// Control goes no further: a trap or a halt.
    Stop,
}

/// A lowered instruction.
#[derive(Clone, Debug)]
pub(crate) struct Instruction {
    ops: [Op; MAX_OPS],
    count: u8,
    pub flow: Flow,
    /// The instruction that follows in memory, in the mode that holds if this one ran.
    pub next: Position,
    /// For conditional execution: when the instruction runs, and where control goes, with nothing
    /// done, when it does not. The two modes can record the outcome, so that later instructions
    /// under the same condition agree with it.
    pub guard: Option<(Condition, Position)>,
}

impl Instruction {
    /// An instruction that does nothing.
    pub const fn new() -> Self {
        Self {
            ops: [Op::ClobberFlags; MAX_OPS],
            count: 0,
            flow: Flow::Next,
            next: Position::at(0),
            guard: None,
        }
    }

    /// Makes it do nothing again.
    pub fn clear(&mut self) {
        self.count = 0;
        self.flow = Flow::Next;
        self.guard = None;
    }

    #[inline]
    pub fn push(&mut self, op: Op) {
        match self.ops.get_mut(usize::from(self.count)) {
            Some(free) => {
                *free = op;
                self.count += 1;
            }
            None => self.ops[MAX_OPS - 1] = Op::Clobber(u64::MAX),
        }
    }

    /// Whether control can go on to the next instruction.
    pub fn runs_on(&self) -> bool {
        use Flow::*;
        self.guard.is_some()
            || !matches!(
                self.flow,
                Jump(_) | JumpTo(_) | TailCall | Return { .. } | Stop
            )
    }

    /// The registers that it writes.
    pub fn writes(&self) -> u64 {
        self.ops().iter().fold(0, |mask, op| mask | op.writes())
    }

    pub fn ops(&self) -> &[Op] {
        &self.ops[..usize::from(self.count)]
    }
}

/// An instruction set and its calling convention. Sets of registers are masks by DWARF number.
#[derive(Clone, Copy)]
pub(crate) struct Isa {
    /// Lowers the instruction at a position, which the bytes begin with, into a cleared `Instruction`, and sets its `next`.
    /// False if there is no valid instruction. It may look at neighbouring code, and must not allocate.
    pub decode: fn(Image<'_>, &[u8], Position, &mut Instruction) -> bool,
    /// The target of the direct call that these bytes would be, if they began an instruction at
    /// this position. It is run over every aligned offset of much code, so it must be quick.
    pub call_target: fn(&[u8], Position) -> Option<Position>,
    /// Finds the call that ends at a return address: calls back with each position at which one
    /// may begin.
    pub calls_before: fn(Image<'_>, Position, &mut dyn FnMut(Position)),
    /// Calls back with each mode in which the instruction at an exact pc may be running. The
    /// answers in all of them must agree.
    pub modes_at: fn(Image<'_>, u64, &mut dyn FnMut(u32)),
    /// What the mode has after a jump or a return, beside its state bits.
    pub mode_after_exit: u32,
    /// Instructions begin at multiples of this.
    pub alignment: u8,
    /// The registers that a call preserves, without sp and the link register.
    pub preserved: u32,
    /// The CFA, and sp before a call, are multiples of this.
    pub stack_alignment: u8,
    /// Whether a function that cannot be read may take any number of arguments off the stack.
    pub callees_pop_arguments: bool,
    /// The numbers of the system calls that do not return: exit, exit_group and the sigreturns.
    pub final_system_calls: &'static [i64],
    /// The numbers of clone and clone3, from which a new thread comes out on another stack.
    pub clone_system_calls: &'static [i64],
}
