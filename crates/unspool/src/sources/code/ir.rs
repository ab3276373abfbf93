//! The little that code analysis needs to know of an instruction, in one form for every architecture.
//!
//! A lowering must be exact about three things: which general registers are written, what happens
//! to the stack, and where control goes. All else is in [`Instruction::clobbers`], or is left out.

use crate::sources::Image;

/// A general register by its DWARF number, below 32, or a temporary.
pub(crate) type Reg = u8;

/// A temporary, which holds a value within one instruction: an address, an operand or a target.
pub(crate) const T0: Reg = 32;
/// Another temporary.
pub(crate) const T1: Reg = 33;
/// Stands for any operand whose value is never known. Writing to it does nothing.
pub(crate) const UNTRACKED: Reg = 34;
/// The bit for the condition flags in a mask of registers.
pub(crate) const FLAGS: u64 = 1 << 62;

/// An address in memory, as a register and an offset.
pub(crate) type Place = (Reg, i32);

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
    pub const fn new(address: u64, mode: u32) -> Self {
        Self { address, mode }
    }

    /// A position on an architecture that has no modes.
    pub const fn at(address: u64) -> Self {
        Self::new(address, 0)
    }
}

/// The bytes in a value, negated if it is sign-extended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Width(i8);

impl Width {
    pub const fn new(size: u8, signed: bool) -> Self {
        Self(if signed { -(size as i8) } else { size as i8 })
    }

    pub fn size(self) -> u8 {
        self.0.unsigned_abs()
    }

    /// Extends the low bytes of a value.
    pub fn extend(self, value: u64) -> u64 {
        let unused = 64 - 8 * u32::from(self.size().clamp(1, 8));
        match self.0 {
            ..0 => ((value << unused) as i64 >> unused) as u64,
            _ => value << unused >> unused,
        }
    }
}

/// One effect on registers or memory. The register that it writes comes first.
///
/// Lower a jump table as the hardware runs it: add the index to the table's address, load, shift,
/// add, then [`Flow::JumpTo`]. The engine knows a table by that shape. A load from a constant
/// address, such as a literal pool, is best done by the lowering and given as [`Op::Constant`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Op {
    /// `to = from + offset`
    Move(Reg, Reg, i32),
    /// `to = value`, sign-extended from the word size.
    Constant(Reg, i64),
    /// `to = address`, a module address computed from the pc.
    Address(Reg, u64),
    /// `to = left + right`
    Add(Reg, Reg, Reg),
    /// `to = left - right`
    Subtract(Reg, Reg, Reg),
    /// `to = from & mask`. It aligns a stack or bounds an index.
    And(Reg, Reg, i64),
    /// `to = from << count`
    ShiftLeft(Reg, Reg, u8),
    /// `to` = the low bytes of `from`, extended.
    Extend(Reg, Reg, Width),
    /// `to = *place`, extended.
    Load(Reg, Place, Width),
    /// `*place = from`, of so many bytes.
    Store(Reg, Place, u8),
    /// Sets the flags that a [`Flow::Branch`] tests, in this instruction or a later one.
    Compare(Reg, Reg),
}

impl Op {
    /// The register that it writes, as a mask.
    pub fn writes(self) -> u64 {
        use Op::*;
        match self {
            Move(to, ..) | Constant(to, _) | Address(to, _) | Add(to, ..) | Load(to, ..) => 1 << to,
            Subtract(to, ..) | And(to, ..) | ShiftLeft(to, ..) | Extend(to, ..) => 1 << to,
            Store(..) | Compare(..) => 0,
        }
    }

    /// The registers that it may compute an address from, as a mask.
    pub fn sources(self) -> u64 {
        use Op::*;
        match self {
            Move(_, from, _) | And(_, from, _) => 1 << from,
            Load(_, (base, _), _) | Store(_, (base, _), _) => 1 << base,
            Add(_, left, right) | Subtract(_, left, right) => 1 << left | 1 << right,
            _ => 0,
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
    /// A condition code of ARM or aarch64.
    #[cfg(any(feature = "analysis-aarch64", feature = "analysis-arm"))]
    pub fn arm(code: u32) -> Self {
        use Condition::*;
        match code {
            0..=3 => [Equal, NotEqual, AboveOrEqual, Below][code as usize],
            8 => Above,
            9 => BelowOrEqual,
            _ => Other,
        }
    }

    pub fn inverse(self) -> Self {
        use Condition::*;
        match self {
            Equal => NotEqual,
            NotEqual => Equal,
            Above => BelowOrEqual,
            AboveOrEqual => Below,
            Below => AboveOrEqual,
            BelowOrEqual => Above,
            Other => Other,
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
    /// A return to the address in a register, after which so many bytes of arguments leave the stack.
    Return(Reg, u16),
    /// A system call, whose number is in this register before the instruction runs.
    SystemCall(Reg),
    /// Control goes no further: a trap or a halt.
    Stop,
}

/// A lowered instruction.
#[derive(Clone, Debug)]
pub(crate) struct Instruction {
    ops: [Op; MAX_OPS],
    count: u8,
    /// The registers, and the [`FLAGS`], that get values which are not followed, once the operations have run in order.
    pub clobbers: u64,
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
            ops: [Op::Compare(0, 0); MAX_OPS],
            count: 0,
            clobbers: 0,
            flow: Flow::Next,
            next: Position::at(0),
            guard: None,
        }
    }

    /// Makes it do nothing again.
    pub fn clear(&mut self) {
        (self.count, self.clobbers, self.flow, self.guard) = (0, 0, Flow::Next, None);
    }

    #[inline(always)]
    pub fn push(&mut self, op: Op) {
        match self.ops.get_mut(usize::from(self.count)) {
            Some(free) => (*free, self.count) = (op, self.count + 1),
            None => self.clobbers = u64::MAX,
        }
    }

    #[inline(always)]
    pub fn clobber(&mut self, mask: u64) {
        self.clobbers |= mask;
    }

    /// `to = from + offset`
    #[inline(always)]
    pub fn copy(&mut self, to: Reg, from: Reg, offset: i32) {
        self.push(Op::Move(to, from, offset));
    }

    /// `to = *(base + offset)`, zero-extended.
    #[inline(always)]
    pub fn load(&mut self, to: Reg, base: Reg, offset: i32, size: u8) {
        self.push(Op::Load(to, (base, offset), Width::new(size, false)));
    }

    #[inline(always)]
    pub fn extend(&mut self, to: Reg, from: Reg, size: u8, signed: bool) {
        self.push(Op::Extend(to, from, Width::new(size, signed)));
    }

    /// A register that holds `from << by`, which is `spare` unless there is no shift.
    #[inline]
    pub fn shifted(&mut self, spare: Reg, from: Reg, by: u8) -> Reg {
        if by == 0 {
            return from;
        }
        self.push(Op::ShiftLeft(spare, from, by));
        spare
    }

    pub fn is_call(&self) -> bool {
        matches!(self.flow, Flow::Call(_) | Flow::CallTo(_))
    }

    /// Whether control can go on to the next instruction.
    pub fn runs_on(&self) -> bool {
        use Flow::*;
        let leaves = matches!(
            self.flow,
            Jump(_) | JumpTo(_) | TailCall | Return(..) | Stop
        );
        self.guard.is_some() || !leaves
    }

    /// The registers that it writes.
    pub fn writes(&self) -> u64 {
        let written = self.ops().iter().map(|op| op.writes());
        written.fold(self.clobbers & !FLAGS, |all, one| all | one)
    }

    /// Whether any of its operations passes a test.
    #[inline]
    pub fn has(&self, test: impl Fn(Op) -> bool) -> bool {
        self.ops().iter().any(|&op| test(op))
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
    /// The numbers of the system calls that do not return: exit, exit_group and the sigreturns.
    pub final_system_calls: &'static [i64],
    /// The numbers of clone and clone3, from which a new thread comes out on another stack.
    pub clone_system_calls: &'static [i64],
}
