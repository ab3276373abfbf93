//! What ARM and Thumb instructions do, apart from how each state encodes them.

use super::{IP, LR, Mode, PC, SP};
use crate::arch::bits::{field, word, word_before};
use crate::sources::Image;
use crate::sources::code::ir::*;

/// The second operand of an operation, or the offset of an address.
#[derive(Clone, Copy)]
pub(super) enum Operand {
    Immediate(u32),
    /// A register, shifted left.
    Register(Reg, u8),
    /// A register shifted in any other way.
    Unknown,
}

impl Operand {
    /// A register under a shift of type `kind`, of which 0 is to the left.
    pub fn shifted(register: Reg, kind: u32, by: u32) -> Self {
        match kind {
            0 => Self::Register(register, by as u8),
            _ => Self::Unknown,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operation {
    Move,
    MoveNot,
    Add,
    Subtract,
    And,
    BitClear,
    Compare,
    /// Sets only the flags.
    Test,
    Other,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Load,
    LoadSigned,
    Store,
}

impl Access {
    pub fn of(loads: bool) -> Self {
        if loads { Self::Load } else { Self::Store }
    }
}

/// An addressing mode.
#[derive(Clone, Copy)]
pub(super) struct Address {
    pub base: Reg,
    pub offset: Operand,
    pub adds: bool,
    /// The offset applies before the access.
    pub before: bool,
    pub writes_back: bool,
}

impl Address {
    /// `[base, offset]`
    pub fn at(base: Reg, offset: Operand) -> Self {
        Self::new(base, offset, [true, true, false])
    }

    /// With the manual's P, U and W bits.
    pub fn new(base: Reg, offset: Operand, [before, adds, writes_back]: [bool; 3]) -> Self {
        Self {
            base,
            offset,
            adds,
            before,
            writes_back,
        }
    }

    /// With those where most 32-bit encodings have them.
    pub fn indexed(word: u32, offset: Operand) -> Self {
        let bits = [
            bit(word, 24),
            bit(word, 23),
            bit(word, 21) || !bit(word, 24),
        ];
        Self::new(register(word, 16), offset, bits)
    }
}

pub(super) fn register(word: u32, at: u32) -> Reg {
    field(word, at, 4) as Reg
}

pub(super) fn bit(word: u32, at: u32) -> bool {
    word >> at & 1 == 1
}

pub(super) struct Lowering<'a> {
    pub image: Image<'a>,
    pub address: u64,
    pub mode: Mode,
    /// The mode of the next instruction.
    pub next: Mode,
    pub condition: u32,
    pub out: &'a mut Instruction,
}

impl Lowering<'_> {
    /// What reading pc gives.
    pub fn pc(&self) -> u64 {
        self.address
            .wrapping_add(if self.mode.thumb { 4 } else { 8 })
    }

    pub fn relative(&self, offset: i32) -> Position {
        Position::new(
            self.pc().wrapping_add_signed(offset.into()),
            self.mode.thumb.into(),
        )
    }

    pub fn source(&mut self, register: Reg, spare: Reg) -> Reg {
        if register != PC {
            return register;
        }
        self.out.push(Op::Address(spare, self.pc()));
        spare
    }

    fn value(&mut self, operand: Operand) -> Reg {
        match operand {
            Operand::Immediate(value) => self.out.push(Op::Constant(T1, (value as i32).into())),
            Operand::Register(register, by) => {
                let from = self.source(register, T1);
                return self.out.shifted(T1, from, by);
            }
            Operand::Unknown => return UNTRACKED,
        }
        T1
    }

    /// Gives these registers values that are not followed. To name pc here is unpredictable.
    pub fn clobber(&mut self, registers: &[Reg]) -> Option<()> {
        (registers.iter()).for_each(|register| self.out.clobber(1 << register));
        (!registers.contains(&PC)).then_some(())
    }

    /// pc as an operand of `adr` or of a load: aligned, and with an offset.
    fn aligned_pc(&self, offset: i32) -> u64 {
        (self.pc() & !3).wrapping_add_signed(offset.into())
    }

    fn sum(&mut self, to: Reg, left: Reg, operand: Operand, adds: bool) {
        if let Operand::Immediate(amount) = operand {
            let offset = if adds { amount } else { amount.wrapping_neg() } as i32;
            return match left {
                PC => self.out.push(Op::Address(to, self.aligned_pc(offset))),
                _ => self.out.copy(to, left, offset),
            };
        }
        let (left, right) = (self.source(left, T0), self.value(operand));
        let operation = if adds { Op::Add } else { Op::Subtract };
        self.out.push(operation(to, left, right));
    }

    /// `rd = rn operation operand`
    pub fn data(
        &mut self,
        operation: Operation,
        rd: Reg,
        rn: Reg,
        operand: Operand,
        sets_flags: bool,
    ) -> Option<()> {
        use Operation::*;
        if operation == Compare || (operation == Subtract && sets_flags) {
            let (left, right) = (self.source(rn, T0), self.value(operand));
            self.out.push(Op::Compare(left, right));
        } else if sets_flags {
            self.out.clobber(FLAGS);
        }
        let to = if rd == PC { T0 } else { rd };
        match (operation, operand) {
            (Compare | Test, _) => return Some(()),
            // A return from an exception.
            _ if rd == PC && sets_flags => return None,
            (Move, Operand::Register(from, 0)) if rd == PC => return self.jump(from),
            (Move, Operand::Register(from, 0)) if from == rd && !sets_flags => {
                self.out.flow = Flow::Padding
            }
            (Move, _) => {
                let from = self.value(operand);
                self.out.copy(to, from, 0);
            }
            (MoveNot, Operand::Immediate(value)) => {
                self.out.push(Op::Constant(to, (!value as i32).into()))
            }
            (Add | Subtract, _) => self.sum(to, rn, operand, operation == Add),
            (And | BitClear, Operand::Immediate(mask)) => {
                let mask = if operation == And { mask } else { !mask } as i32;
                let from = self.source(rn, T0);
                self.out.push(Op::And(to, from, mask.into()));
            }
            _ => self.out.clobber(1 << to),
        }
        if rd == PC {
            // In Thumb state, arithmetic on pc stays in Thumb state.
            if self.mode.thumb {
                self.out.copy(T0, T0, 1);
            }
            return self.jump(T0);
        }
        Some(())
    }

    /// `movt`, whose low half is followed only where it is a constant.
    pub fn move_top(&mut self, to: Reg, top: u32) -> Option<()> {
        self.out.push(Op::And(to, to, 0xffff));
        self.data(Operation::Add, to, to, Operand::Immediate(top << 16), false)
            .filter(|()| to != PC)
    }

    /// The ARM instruction this many before the current one.
    fn previous(&self, count: usize) -> u32 {
        let before = word_before(self.image.code_before(self.address), 4 * (count - 1));
        before.filter(|_| !self.mode.thumb).unwrap_or(0)
    }

    /// A write of `target` to pc.
    pub fn jump(&mut self, target: Reg) -> Option<()> {
        self.out.flow = match target {
            // Before ARMv5, a call through a register began with `mov lr, pc`.
            _ if self.previous(1) == self.condition << 28 | 0x01a0_e00f => {
                Flow::CallTo(self.source(target, T0))
            }
            LR => Flow::Return(LR, 0),
            PC => Flow::Jump(Position::at(self.pc() & !3)),
            // The lazy resolver, which starts with lr on the stack, ends `pop {.., lr}; bx ip`.
            IP if self.previous(1) & 0xffff_c000 == 0xe8bd_4000 => Flow::TailCall,
            _ => Flow::JumpTo(target),
        };
        Some(())
    }

    /// Loads or stores one register, or two that are neighbours in memory.
    pub fn transfer(
        &mut self,
        access: Access,
        size: u8,
        registers: &[Reg],
        address: Address,
    ) -> Option<()> {
        let (mut base, index, adds) = (address.base, address.offset, address.adds);
        let (before, writes_back) = (address.before, address.writes_back);
        let loads = access != Access::Store;
        if (writes_back && base == PC)
            || (registers.contains(&PC) && registers.len() * usize::from(size) != 4)
        {
            return None;
        }
        let mut offset = match index {
            _ if !before => 0,
            Operand::Immediate(amount) if adds => amount as i32,
            Operand::Immediate(amount) => -(amount as i32),
            _ => {
                self.sum(T0, base, index, adds);
                base = T0;
                0
            }
        };
        if base == PC {
            return self.literal(registers, offset, size).filter(|()| loads);
        }
        if loads && registers.len() > 1 && registers[0] == base {
            self.out.copy(T0, base, 0);
            base = T0;
        }
        // sp falls before a store and rises after a load, so that no slot is ever below it.
        let early = writes_back && before && !loads && base == SP;
        if early {
            self.sum(SP, SP, index, adds);
            offset = 0;
        }
        for &register in registers {
            self.access(access, register, (base, offset), size);
            offset += i32::from(size);
        }
        if writes_back && !early {
            self.sum(address.base, address.base, index, adds);
        }
        match loads && registers == [PC] {
            true => self.loaded_pc(address),
            false => Some(()),
        }
    }

    /// What is loaded into pc goes to [`T0`].
    fn access(&mut self, access: Access, register: Reg, place: Place, size: u8) {
        let width = Width::new(size, access == Access::LoadSigned);
        self.out.push(match (access, register) {
            (Access::Store, PC) => Op::Store(UNTRACKED, place, size),
            (Access::Store, _) => Op::Store(register, place, size),
            (_, PC) => Op::Load(T0, place, width),
            _ => Op::Load(register, place, width),
        });
    }

    fn literal(&mut self, registers: &[Reg], offset: i32, size: u8) -> Option<()> {
        match (registers, word(self.image.code(self.aligned_pc(offset)))) {
            ([PC], _) => self.out.flow = Flow::TailCall,
            (&[to], Some(value)) if size == 4 => {
                self.out.push(Op::Constant(to, (value as i32).into()))
            }
            _ => self.clobber(registers)?,
        }
        Some(())
    }

    fn loaded_pc(&mut self, address: Address) -> Option<()> {
        self.jump(T0)?;
        if self.out.flow != Flow::JumpTo(T0) {
            return Some(());
        }
        match (address.base, address.offset) {
            (SP, _) => self.out.flow = Flow::Return(T0, 0),
            // The ABI's PLT entries jump through ip.
            (IP, Operand::Immediate(_)) => self.out.flow = Flow::TailCall,
            // The first entry pushes lr, which the lazy resolver pops, and jumps through it.
            (LR, Operand::Immediate(_)) if address.writes_back => {
                self.out.load(LR, SP, 0, 4);
                self.out.copy(SP, SP, 4);
                self.out.flow = Flow::TailCall;
            }
            _ => {}
        }
        Some(())
    }

    /// `ldm` and `stm` in their 32-bit encodings.
    pub fn wide_multiple(&mut self, word: u32) -> Option<()> {
        let bits = [24, 23, 21].map(|at| bit(word, at));
        self.multiple(bit(word, 20), word & 0xffff, register(word, 16), bits)
    }

    /// `ldm` and `stm`, of the registers in `list`, with the P, U and W bits.
    pub fn multiple(&mut self, loads: bool, list: u32, base: Reg, bits: [bool; 3]) -> Option<()> {
        let [before, adds, writes_back] = bits;
        if list == 0 || base == PC {
            return None;
        }
        let span = 4 * list.count_ones() as i32;
        let change = if adds { span } else { -span };
        let mut offset = change.min(0) + 4 * i32::from(adds == before);
        self.out.copy(T1, base, 0);
        if writes_back && !loads && !bit(list, base.into()) {
            self.out.copy(base, base, change);
        }
        for register in (0..=PC).filter(|&register| bit(list, register.into())) {
            self.access(Access::of(loads), register, (T1, offset), 4);
            offset += 4;
        }
        if writes_back && (loads || bit(list, base.into())) {
            self.out.copy(base, T1, change);
        }
        if loads && bit(list, PC.into()) {
            self.out.flow = Flow::Return(T0, 0);
        }
        Some(())
    }

    pub fn system_call(&mut self) -> Option<()> {
        self.out.flow = Flow::SystemCall(7);
        self.clobber(&[0])
    }

    pub fn go(&mut self, flow: Flow) -> Option<()> {
        self.out.flow = flow;
        Some(())
    }

    /// VFP and the system coprocessors, which both states encode alike in the low 28 bits.
    pub fn coprocessor(&mut self, word: u32) -> Option<()> {
        let (rn, rt, loads) = (register(word, 16), register(word, 12), bit(word, 20));
        // 8 to 11 are floating point and SIMD. User code reads 14 and 15 for its thread pointer and timers.
        if !matches!(field(word, 8, 4), 8..=11 | 14 | 15) {
            return None;
        }
        match field(word, 21, 5) {
            0b00000 => return None,
            0b00010 if loads => return self.clobber(&[rt, rn]),
            0b10000.. if loads && bit(word, 4) && rt == PC => self.out.clobber(FLAGS),
            0b10000.. if loads && bit(word, 4) => return self.clobber(&[rt]),
            0b00010 | 0b10000.. => {}
            _ if bit(word, 21) => {
                let amount = Operand::Immediate(4 * field(word, 0, 8));
                self.sum(rn, rn, amount, bit(word, 23));
                return (rn != PC).then_some(());
            }
            _ => {}
        }
        Some(())
    }

    /// NEON's `vld` and `vst`. Their base moves unless the offset register is 15.
    pub fn vector_transfer(&mut self, word: u32) -> Option<()> {
        match register(word, 0) {
            PC => Some(()),
            _ => self.clobber(&[register(word, 16)]),
        }
    }
}
