//! Lowers an x86 instruction that has been taken apart.

use super::encoding::{self, BYTE, Encoding, Form, Kind, REG, RM, VVVV, Window};
use crate::sources::Image;
use crate::sources::code::ir::*;

/// Registers as instructions number them. The first and the fourth have the same numbers in DWARF.
const AX: u8 = 0;
const CX: u8 = 1;
const DX: u8 = 2;
const BX: u8 = 3;
const SP: u8 = 4;
const BP: u8 = 5;
const SI: u8 = 6;
const DI: u8 = 7;
const R11: u8 = 11;

/// `call *%gs:0x10`, by which 32-bit C libraries enter the kernel through the vdso.
pub(super) const CALL_KERNEL: [u8; 7] = [0x65, 0xff, 0x15, 0x10, 0, 0, 0];

/// An instruction has at most one immediate, and one operand in memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Operand {
    Register(Reg),
    Immediate,
    Memory,
}

use Operand::{Immediate, Memory, Register};

/// `WORD` is 8 in 64-bit mode, and else 4.
pub(super) struct Lowering<'a, const WORD: u8> {
    pub image: Image<'a>,
    pub bytes: &'a Window,
    pub it: &'a Encoding,
    pub out: &'a mut Instruction,
}

impl<const WORD: u8> Lowering<'_, WORD> {
    /// `None` if the encoding is invalid after all.
    #[inline(always)]
    pub fn lower(&mut self) -> Option<()> {
        let (it, next) = (self.it, self.out.next.address);
        self.out.clobbers = FLAGS * u64::from(it.form & encoding::FLAGS == encoding::FLAGS);
        match it.kind {
            Kind::Plain => self.other(it.form),
            Kind::MoveToRm => self.assign(self.rm(), self.reg()),
            Kind::MoveToReg => self.assign(self.reg(), self.rm()),
            Kind::MoveImmediate => self.assign(self.rm(), Immediate),
            Kind::LoadAddress => {
                it.rm().is_none().then_some(())?;
                let (to, (from, offset)) = (Self::dwarf(it.reg()), self.address());
                self.pad_if(to, (from, offset, it.size) == (to, 0, WORD));
                self.result(to, Op::Move(to, from, offset));
            }
            Kind::Arithmetic => {
                let (operation, first, second) = match (it.opcode as u8 >> 3, it.opcode & 6) {
                    (8.., _) => (it.operation(), self.rm(), Immediate),
                    (operation, 0) => (operation, self.rm(), self.reg()),
                    (operation, 2) => (operation, self.reg(), self.rm()),
                    (operation, _) => (operation, Register(AX), Immediate),
                };
                self.arithmetic(operation, first, second);
            }
            Kind::Push => self.push(self.rm()),
            Kind::Pop => self.pop(self.rm()),
            Kind::Branch => {
                use Condition::*;
                let unsigned = [Below, AboveOrEqual, Equal, NotEqual, BelowOrEqual, Above];
                let condition = unsigned.get(usize::from(it.opcode & 15).wrapping_sub(2));
                self.out.flow = Flow::Branch(*condition.unwrap_or(&Other), self.target());
            }
            Kind::Jump => self.out.flow = Flow::Jump(self.target()),
            // A call to a `pop` just after it only reads the pc.
            Kind::Call if self.immediate() == 0 && is_pop(self.image.code(next)) => {
                self.out.push(Op::Address(T0, next));
                self.push(Register(T0));
            }
            Kind::Call => self.out.flow = Flow::Call(self.target()),
            Kind::Return => {
                self.pop(Register(T0));
                self.out.flow = match self.image.code_before(next) {
                    // A retpoline has just put its target there.
                    [.., 0x89, modrm, 0x24, 0xc3] if modrm & 0xc7 == 4 => Flow::JumpTo(T0),
                    _ => Flow::Return(T0, self.immediate() as u16),
                };
            }
            Kind::Nop => self.out.flow = Flow::Padding,
            Kind::Other => return self.less_common(),
        }
        Some(())
    }

    #[inline(never)]
    fn less_common(&mut self) -> Option<()> {
        let (it, sp, fp) = (self.it, Self::dwarf(SP), Self::dwarf(BP));
        let (size, is_register) = (self.size(), it.rm().is_some());
        match (it.opcode, it.operation()) {
            _ if it.has_new_destination => self.with_new_destination(),
            (0xc6 | 0xc7, 0) => self.assign(self.rm(), Immediate),
            (0xc1 | 0xd1, 4 | 6) if is_register => {
                let count = if it.opcode == 0xc1 {
                    self.immediate()
                } else {
                    1
                };
                let to = Self::dwarf(it.rm()?);
                self.result(to, Op::ShiftLeft(to, to, count as u8 & (8 * size - 1)));
            }
            (0x63, _) if WORD == 8 => self.extend(4, true),
            (0x1b6 | 0x1b7, _) => self.extend(1 + (it.opcode as u8 & 1), false),
            (0x1be | 0x1bf, _) => self.extend(1 + (it.opcode as u8 & 1), true),
            (0x98, _) if size == 8 => self.out.extend(AX, AX, 4, true),
            (0x90, _) if it.rm() == Some(AX) => self.pad_if(AX, it.prefix != 0xf3),
            (0x90..=0x97, _) => self.exchange(self.rm(), AX),
            (0x87, _) => self.exchange(self.rm(), it.reg()),

            (0x68 | 0x6a, _) => self.push(Immediate),
            (0xff, 6) => self.push(self.rm()),
            (0x8f, 0) => self.pop(self.rm()),
            (0x06 | 0x0e | 0x16 | 0x1e | 0x9c | 0x1a0 | 0x1a8, _) => self.push(Register(UNTRACKED)),
            (0x07 | 0x17 | 0x1f | 0x9d | 0x1a1 | 0x1a9, _) => self.pop(Register(UNTRACKED)),
            (0x60, _) => (0..8).for_each(|register| self.push(Register(register))),
            (0x61, _) => [DI, SI, BP, T0, BX, DX, CX, AX]
                .into_iter()
                .for_each(|to| self.pop(Register(to))),
            (0xc8, _) if self.immediate() >> 16 == 0 => {
                self.push(Register(fp));
                self.out.copy(fp, sp, 0);
                self.out.copy(sp, sp, -(self.immediate() as i32));
            }
            (0xc8, _) => self.clobber([SP, BP]),
            (0xc9, _) => {
                self.out.copy(sp, fp, 0);
                self.pop(Register(fp));
            }

            // `loop`, `jrcxz` and `xbegin`.
            (0xe0..=0xe3, _) | (0xc7, 7) if is_register => {
                self.clobber([if it.opcode == 0xc7 { AX } else { CX }]);
                self.out.flow = Flow::Branch(Condition::Other, self.target());
            }
            (0xff, 2) if WORD == 4 && self.bytes.starts_with(&CALL_KERNEL) => {
                self.system_call([AX])
            }
            (0xff, 2) => self.out.flow = Flow::CallTo(self.read(self.rm(), WORD, T0)),
            (0xff, 4) => {
                let register = self.read(self.rm(), WORD, T0);
                self.out.flow = self.jump_through_got().unwrap_or(Flow::JumpTo(register));
            }
            // APX's `jmpabs`, whose target is no module address.
            (0xd5, _) => self.out.flow = Flow::JumpTo(UNTRACKED),
            (0xcd, _) if self.immediate() as u8 == 0x80 => self.system_call([AX]),
            (0x105, _) if WORD == 8 => self.system_call([AX, CX, R11]),
            (0x105, _) => self.system_call([AX, CX]),
            (0x134, _) => self.system_call([AX]),
            // Traps, `hlt`, and transfers to another segment.
            (0xca..=0xcf | 0xf1 | 0xf4 | 0x107 | 0x10b | 0x135 | 0x1b9 | 0x1ff, _)
            | (0xff, 3 | 5) => self.out.flow = Flow::Stop,

            (0x8f | 0xfe | 0xff, 2..) | (0x8f | 0xc6 | 0xc7, 1..=6) | (0x1ba, 0..=3) => {
                return None;
            }
            // `test`, `bt`, `xabort`, and `lldt` and its like only read.
            (0xf6 | 0xf7, 0 | 1) | (0x1ba, 4) | (0xc6, 7) | (0x100, 2..) => self.other(0),
            // `mul`, `div` and `cmpxchg8b`.
            (0xf6 | 0xf7, 4..) | (0x1c7, 1) => self.other(encoding::AX | encoding::DX),
            // `inc`, `dec` and `bswap`.
            (0x40..=0x4f | 0xff | 0x1c8..=0x1cf, _) => {
                self.out.clobber(FLAGS);
                self.other(RM);
            }
            // Strings.
            (0x6c..=0x6f | 0xa4..=0xaf, _) => match it.opcode & !1 {
                0x6e | 0xac => self.clobber([CX, SI, AX]),
                0xa4 | 0xa6 => self.clobber([CX, SI, DI]),
                _ => self.clobber([CX, DI]),
            },
            // `fnstsw`, `xgetbv` and its group, `cpuid` and PadLock.
            (0xdf, 4) if is_register => self.clobber([AX]),
            (0x101, _) if is_register => self.clobber([AX, CX, DX]),
            (0x137 | 0x1a2, _) => self.clobber([AX, BX, CX, DX]),
            (0x1a6 | 0x1a7, _) => self.clobber([AX, CX, DX, SI, DI]),
            // `rdrand`, `rdfsbase`, `rdssp`, and the moves and conversions from a vector register.
            (0x1c7, 6 | 7) | (0x1ae, 0 | 1) => self.other(RM),
            (0x11e, 1) if it.prefix == 0xf3 => self.other(RM),
            (0x17e, _) if it.prefix != 0xf3 => self.other(RM),
            (0x12c | 0x12d, _) if it.prefix >= 0xf2 => self.other(REG),
            _ => self.other(it.form),
        }
        Some(())
    }

    fn system_call<const N: usize>(&mut self, clobbered: [u8; N]) {
        self.clobber(clobbered);
        self.out.flow = Flow::SystemCall(AX);
    }

    /// An instruction whose result is not followed, and which writes the registers that `form` says.
    #[inline(always)]
    fn other(&mut self, form: Form) {
        // The check of CFI learns from this where a function keeps constants among its code.
        if WORD == 8 && self.it.is_offset() {
            self.address();
        }
        if form & encoding::WRITES != 0 {
            self.clobber_by(form);
        }
    }

    fn clobber_by(&mut self, form: Form) {
        let it = self.it;
        let has_high_bytes = it.form & BYTE != 0 && !it.has_rex;
        let low = if has_high_bytes { 3 } else { 31 };
        let bit = |flag: Form, number: u8| u64::from(form & flag == flag) << Self::dwarf(number);
        let named = bit(REG, it.reg() & low) | it.rm().map_or(0, |rm| bit(RM, rm & low));
        let fixed = bit(encoding::AX, AX) | bit(encoding::CX, CX) | bit(encoding::DX, DX);
        self.out.clobber(named | bit(VVVV, it.vvvv) | fixed);
    }

    /// APX's `push2` and `pop2`, and its instructions with three operands.
    #[cold]
    fn with_new_destination(&mut self) {
        let it = self.it;
        let pair = [Register(Self::dwarf(it.vvvv)), self.rm()];
        match (it.opcode, it.operation()) {
            (0xff, 6) => pair.into_iter().for_each(|from| self.push(from)),
            (0x8f, 0) => pair.into_iter().for_each(|to| self.pop(to)),
            // For `imul` by a constant and `setcc`, that bit only clears the result's upper part.
            (0x69 | 0x6b, _) => self.clobber([it.reg()]),
            (0x140..=0x14f, _) if it.prefix == 0xf2 => self.clobber_by(RM),
            _ => self.clobber([it.vvvv]),
        }
    }

    #[inline(always)]
    fn assign(&mut self, to: Operand, from: Operand) {
        let size = self.size();
        match (to, from) {
            (Memory, Register(from)) => self.store(from, size),
            (Memory | Immediate, _) => self.store(UNTRACKED, size),
            // The number of a system call is sometimes set in `%al` alone.
            (Register(AX), Immediate) if size == 1 => {
                self.out.extend(AX, AX, 2, false);
                self.out.push(Op::And(AX, AX, 0xff00));
                self.out.copy(AX, AX, self.immediate() as i32 & 0xff);
            }
            _ if size < 4 && self.it.form & REG == REG => self.clobber_by(REG),
            _ if size < 4 => self.clobber_by(RM),
            (Register(to), Register(from)) if size < WORD => self.out.extend(to, from, 4, false),
            (Register(to), Register(from)) if to == from => self.pad_if(to, true),
            (Register(to), Register(from)) => self.out.copy(to, from, 0),
            (Register(to), Immediate) if size < WORD => self
                .out
                .push(Op::Constant(to, self.immediate() & 0xffff_ffff)),
            (Register(to), _) => _ = self.read(from, size, to),
        }
    }

    /// The `operation` counts from `add` to `cmp`.
    #[inline(always)]
    fn arithmetic(&mut self, operation: u8, first: Operand, second: Operand) {
        let size = self.size();
        let to = match (operation, first) {
            // Reading memory may take both temporaries, and APX's `ccmp` may not compare.
            (7, _) if second == Memory || self.it.is_promoted => return,
            (7, _) => {
                let (left, right) = (self.read(first, size, T0), self.read(second, size, T1));
                self.out.clobbers = 0;
                return self.out.push(Op::Compare(left, right));
            }
            _ if size < 4 => return self.clobber_by(self.it.form),
            (_, Register(to)) => to,
            _ => return,
        };
        let by = || Some(self.immediate() as i32).filter(|&by| by != i32::MIN);
        let op = match (operation, (second == Immediate).then(by).flatten()) {
            (5 | 6, _) if first == second => return self.out.push(Op::Constant(to, 0)),
            (0, Some(by)) => Op::Move(to, to, by),
            (5, Some(by)) => Op::Move(to, to, -by),
            (0, None) => Op::Add(to, to, self.read(second, size, T0)),
            (5, None) => Op::Subtract(to, to, self.read(second, size, T0)),
            (4, _) if second == Immediate => Op::And(to, to, self.immediate()),
            // LLVM's speculative load hardening sets bits in sp only on paths that were mispredicted.
            (1, None) if to == Self::dwarf(SP) => Op::Move(to, to, 0),
            _ => return self.out.clobber(1 << to),
        };
        self.result(to, op);
    }

    /// `movzx` or `movsx`, of `size` bytes.
    fn extend(&mut self, size: u8, signed: bool) {
        let (to, width) = (Self::dwarf(self.it.reg()), Width::new(size, signed));
        let op = match self.it.rm() {
            Some(from) => Op::Extend(to, self.register(from, size), width),
            None => Op::Load(to, self.address(), width),
        };
        self.result(to, op);
    }

    /// Adds the operation that writes a register, and cuts its result to the size of the operands.
    #[inline(always)]
    fn result(&mut self, to: Reg, op: Op) {
        self.out.push(op);
        match self.it.size {
            2 => self.out.clobber(1 << to),
            4 if WORD == 8 => self.out.extend(to, to, 4, false),
            _ => {}
        }
    }

    /// Assemblers pad with instructions that copy a register to itself.
    #[inline(always)]
    fn pad_if(&mut self, register: Reg, changes_nothing: bool) {
        if changes_nothing && register != UNTRACKED {
            self.out.flow = Flow::Padding;
        }
    }

    fn exchange(&mut self, first: Operand, number: u8) {
        let (second, size) = (Self::dwarf(number), self.it.size);
        match first {
            Register(first) if size < WORD => self.out.clobber(1 << first | 1 << second),
            Register(first) if first == second => self.pad_if(first, true),
            Register(first) => {
                self.out.copy(T0, second, 0);
                self.out.copy(second, first, 0);
                self.out.copy(first, T0, 0);
            }
            _ if self.is_indexed() => self.out.clobber(1 << second),
            // `xchg %eax, (%esp)` then `ret` is how the 32-bit resolver jumps to what it found.
            _ => {
                self.read(Memory, size, T1);
                self.store(second, size);
                self.out.copy(second, T1, 0);
            }
        }
    }

    /// A jump through a GOT slot is a tail call.
    fn jump_through_got(&mut self) -> Option<Flow> {
        let (slot, length) = (self.it.memory(self.bytes)?, self.it.length);
        // 32-bit PLT stubs have the GOT in ebx, and are told from other jumps by what is around them.
        let is_stub = matches!(
            self.image.code(self.out.next.address),
            [0x68 | 0x90 | 0xcc | 0, ..] | [0x66, 0x90 | 0x0f, ..] | [0x0f, 0x1f, ..]
        );
        let in_got = slot.base.is_none() || WORD == 4 && slot.base == Some(BX) && is_stub;
        (in_got && slot.index.is_none()).then_some(())?;
        // The first PLT entry pushes the slot before this one, on top of its caller's index.
        // The resolver takes both off.
        let start = self.out.next.address.wrapping_sub(length.into());
        if let [.., 0xff, 0x35 | 0xb3, a, b, c, d] = *self.image.code_before(start) {
            let moved = i32::from(length) * i32::from(WORD == 8 && self.it.is_offset());
            let pushed = i32::from_le_bytes([a, b, c, d]).wrapping_sub(moved);
            if pushed.wrapping_add(WORD.into()) == slot.offset {
                let sp = Self::dwarf(SP);
                self.out.copy(sp, sp, 2 * i32::from(WORD));
            }
        }
        Some(Flow::TailCall)
    }

    /// Pushes and pops move a whole word, unless a prefix says otherwise. It has no say for `ret` or `leave`.
    #[inline(always)]
    fn slot_size(&self) -> u8 {
        let is_narrow = self.it.size == 2 && !matches!(self.it.opcode, 0xc2..=0xc9 | 0xe8);
        if is_narrow { 2 } else { WORD }
    }

    fn push(&mut self, from: Operand) {
        let (sp, size) = (Self::dwarf(SP), self.slot_size());
        let (from, offset) = (self.read(from, size, T0), -i32::from(size));
        self.out.push(Op::Store(from, (sp, offset), size));
        self.out.copy(sp, sp, offset);
    }

    fn pop(&mut self, to: Operand) {
        let (sp, size) = (Self::dwarf(SP), self.slot_size());
        let holder = match to {
            Register(to) if to != sp => to,
            _ => T1,
        };
        self.out.load(holder, sp, 0, size);
        self.out.copy(sp, sp, size.into());
        match to {
            Register(to) if to == sp => self.out.copy(sp, T1, 0),
            Memory if !self.is_indexed() => self.store(T1, size),
            _ => {}
        }
    }

    #[inline(always)]
    fn store(&mut self, from: Reg, size: u8) {
        let place = self.address();
        self.out.push(Op::Store(from, place, size));
    }

    /// Gives the register that holds an operand, which is `spare` unless it is one already.
    #[inline(always)]
    fn read(&mut self, operand: Operand, size: u8, spare: Reg) -> Reg {
        let op = match operand {
            Register(register) => return register,
            Immediate => Op::Constant(spare, self.immediate()),
            Memory => Op::Load(spare, self.address(), Width::new(size, false)),
        };
        self.out.push(op);
        spare
    }

    fn is_indexed(&self) -> bool {
        (self.it.memory(self.bytes)).is_some_and(|it| it.index.is_some())
    }

    /// The address of the operand in memory. If that is indexed, it takes both temporaries.
    fn address(&mut self) -> Place {
        let Some(memory) = self.it.memory(self.bytes) else {
            return (UNTRACKED, 0);
        };
        let (base, offset) = match (memory.base, memory.index, memory.offset) {
            (Some(base), _, offset) => (Self::dwarf(base), offset),
            (None, Some((index, by)), 0) => {
                return (self.out.shifted(T0, Self::dwarf(index), by), 0);
            }
            (None, _, offset) => {
                let origin = self.out.next.address * u64::from(WORD == 8 && self.it.is_offset());
                let address = origin.wrapping_add_signed(offset.into());
                self.out
                    .push(Op::Address(T0, address & u64::MAX >> (64 - 8 * WORD)));
                (T0, 0)
            }
        };
        let Some((index, by)) = memory.index else {
            return (base, offset);
        };
        let scaled = self.out.shifted(T1, Self::dwarf(index), by);
        self.out.push(Op::Add(T0, base, scaled));
        (T0, offset)
    }

    #[inline(always)]
    fn immediate(&self) -> i64 {
        self.it.immediate(self.bytes)
    }

    #[inline(always)]
    fn target(&self) -> Position {
        Position::at(self.out.next.address.wrapping_add_signed(self.immediate()))
    }

    #[inline(always)]
    fn size(&self) -> u8 {
        let is_byte = self.it.form & BYTE != 0;
        if is_byte { 1 } else { self.it.size }
    }

    #[inline(always)]
    fn reg(&self) -> Operand {
        Register(self.register(self.it.reg(), self.size()))
    }

    #[inline(always)]
    fn rm(&self) -> Operand {
        (self.it.rm()).map_or(Memory, |it| Register(self.register(it, self.size())))
    }

    #[inline(always)]
    fn register(&self, number: u8, size: u8) -> Reg {
        if size == 1 && !self.it.has_rex && number >= 4 {
            return UNTRACKED;
        }
        Self::dwarf(number)
    }

    /// No call preserves APX's r16 to r31, and no sample has them.
    #[inline(always)]
    fn dwarf(number: u8) -> Reg {
        static NUMBERS: [[Reg; 16]; 2] = [
            [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15],
            [UNTRACKED; 16],
        ];
        match WORD == 4 && number < 8 {
            true => number,
            false => NUMBERS.as_flattened()[usize::from(number % 32)],
        }
    }

    fn clobber<const N: usize>(&mut self, numbers: [u8; N]) {
        for number in numbers {
            self.out.clobber(1 << Self::dwarf(number));
        }
    }
}

fn is_pop(code: &[u8]) -> bool {
    matches!(code, [0x58..=0x5f, ..] | [0x41, 0x58..=0x5f, ..])
}
