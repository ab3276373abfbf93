//! What ARM and Thumb instructions do, apart from how each state encodes them.

use super::{IP, LR, Mode, PC, SP};
use crate::arch::bits::{field, word, word_before};
use crate::sources::Image;
use crate::sources::code::ir::{Flow, Instruction, Op, Position, Reg, T0, T1};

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
        if kind == 0 {
            Self::Register(register, by as u8)
        } else {
            Self::Unknown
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
    pub fn at(base: Reg, offset: Operand) -> Self {
        Self {
            base,
            offset,
            adds: true,
            before: true,
            writes_back: false,
        }
    }

    /// With the P, U and W bits where most 32-bit encodings have them.
    pub fn indexed(word: u32, offset: Operand) -> Self {
        Self {
            base: register(word, 16),
            offset,
            adds: bit(word, 23),
            before: bit(word, 24),
            writes_back: bit(word, 21) || !bit(word, 24),
        }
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
        Position {
            address: self.pc().wrapping_add_signed(offset.into()),
            mode: self.mode.thumb.into(),
        }
    }

    pub fn source(&mut self, register: Reg, spare: Reg) -> Reg {
        if register != PC {
            return register;
        }
        self.out.push(Op::Address {
            to: spare,
            address: self.pc(),
        });
        spare
    }

    fn value(&mut self, operand: Operand) -> Reg {
        match operand {
            Operand::Immediate(value) => self.out.push(Op::Constant {
                to: T1,
                value: (value as i32).into(),
            }),
            Operand::Register(register, by) => {
                let from = self.source(register, T1);
                return self.out.shifted(T1, from, by);
            }
            Operand::Unknown => self.out.push(Op::Clobber(1 << T1)),
        }
        T1
    }

    /// Gives these registers values that are not followed. To name pc here is unpredictable.
    pub fn clobber(&mut self, registers: &[Reg]) -> Option<()> {
        let mask = registers
            .iter()
            .fold(0, |mask, register| mask | 1 << register);
        self.out.push(Op::Clobber(mask));
        (mask & 1 << PC == 0).then_some(())
    }

    fn sum(&mut self, to: Reg, left: Reg, operand: Operand, adds: bool) {
        if let Operand::Immediate(amount) = operand {
            let offset = if adds { amount } else { amount.wrapping_neg() } as i32;
            return match left {
                PC => self.out.push(Op::Address {
                    to,
                    address: (self.pc() & !3).wrapping_add_signed(offset.into()),
                }),
                _ => self.out.copy(to, left, offset),
            };
        }
        let (left, right) = (self.source(left, T0), self.value(operand));
        self.out.push(if adds {
            Op::Add { to, left, right }
        } else {
            Op::Subtract { to, left, right }
        });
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
            self.out.push(Op::Compare { left, right });
        } else if sets_flags {
            self.out.push(Op::ClobberFlags);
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
            (MoveNot, Operand::Immediate(value)) => self.out.push(Op::Constant {
                to,
                value: (!value as i32).into(),
            }),
            (Add | Subtract, _) => self.sum(to, rn, operand, operation == Add),
            (And | BitClear, Operand::Immediate(mask)) => {
                let mask = if operation == And { mask } else { !mask } as i32;
                let from = self.source(rn, T0);
                self.out.push(Op::And {
                    to,
                    from,
                    mask: mask.into(),
                });
            }
            _ => self.out.push(Op::Clobber(1 << to)),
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
        self.out.push(Op::And {
            to,
            from: to,
            mask: 0xffff,
        });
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
            LR => Flow::Return { to: LR, pops: 0 },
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
        let Address {
            mut base,
            offset: index,
            adds,
            before,
            writes_back,
        } = address;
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
            let (to, signed) = (
                if register == PC { T0 } else { register },
                access == Access::LoadSigned,
            );
            let from = Some(register).filter(|&from| from != PC);
            self.out.push(if loads {
                Op::Load {
                    to,
                    base,
                    offset,
                    size,
                    signed,
                }
            } else {
                Op::Store {
                    from,
                    base,
                    offset,
                    size,
                }
            });
            offset += i32::from(size);
        }
        if writes_back && !early {
            self.sum(address.base, address.base, index, adds);
        }
        if loads && registers == [PC] {
            self.loaded_pc(address)
        } else {
            Some(())
        }
    }

    fn literal(&mut self, registers: &[Reg], offset: i32, size: u8) -> Option<()> {
        let address = (self.pc() & !3).wrapping_add_signed(offset.into());
        match (registers, word(self.image.code(address))) {
            ([PC], _) => self.out.flow = Flow::TailCall,
            (&[to], Some(value)) if size == 4 => self.out.push(Op::Constant {
                to,
                value: (value as i32).into(),
            }),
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
            (SP, _) => self.out.flow = Flow::Return { to: T0, pops: 0 },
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

    /// `ldm` and `stm`, of the registers in `list`. The address's offset is not used.
    pub fn multiple(&mut self, loads: bool, list: u32, address: Address) -> Option<()> {
        let Address {
            mut base,
            adds,
            before,
            writes_back,
            ..
        } = address;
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
        base = T1;
        for register in (0..=PC).filter(|&register| bit(list, register.into())) {
            match (loads, register) {
                (true, PC) => self.out.load(T0, base, offset, 4),
                (true, _) => self.out.load(register, base, offset, 4),
                (false, _) => self.out.push(Op::Store {
                    from: Some(register).filter(|&from| from != PC),
                    base,
                    offset,
                    size: 4,
                }),
            }
            offset += 4;
        }
        if writes_back && (loads || bit(list, address.base.into())) {
            self.out.copy(address.base, T1, change);
        }
        if loads && bit(list, PC.into()) {
            self.out.flow = Flow::Return { to: T0, pops: 0 };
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
            0b10000.. if loads && bit(word, 4) && rt == PC => self.out.push(Op::ClobberFlags),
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
        if register(word, 0) == PC {
            Some(())
        } else {
            self.clobber(&[register(word, 16)])
        }
    }
}
