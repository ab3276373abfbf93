//! Lowers a decoded x86 instruction.

use super::decode::{Decoded, Kind, Memory, Operand};
use crate::sources::Image;
use crate::sources::code::ir::{Flow, Instruction, Op, Position, Reg, T0, T1};

const AX: Reg = 0;
const BX: Reg = 3;
/// `call *%gs:0x10`, by which 32-bit C libraries enter the kernel through the vdso.
pub(super) const CALL_KERNEL: [u8; 7] = [0x65, 0xff, 0x15, 0x10, 0, 0, 0];

pub(super) struct Lowering<'a> {
    pub image: Image<'a>,
    pub at: u64,
    pub word: u8,
    pub out: &'a mut Instruction,
}

impl Lowering<'_> {
    pub fn lower(&mut self, decoded: &Decoded) {
        if decoded.writes_flags {
            self.out.push(Op::ClobberFlags);
        }
        let followed = self.arithmetic(decoded).or_else(|| self.stack(decoded));
        if followed.is_none() {
            self.out.flow = self.control(decoded);
            if decoded.writes != 0 {
                self.out.push(Op::Clobber(decoded.writes));
            }
        }
    }

    fn arithmetic(&mut self, decoded: &Decoded) -> Option<()> {
        let [first, second] = decoded.operands;
        let size = decoded.memory_size;
        match (decoded.kind, first) {
            (Kind::Move, Operand::Memory(memory)) => {
                let from = if let Operand::Register { register, .. } = second {
                    Some(register)
                } else {
                    None
                };
                let (base, offset) = self.address(memory);
                self.out.push(Op::Store {
                    from,
                    base,
                    offset,
                    size,
                });
            }
            (Kind::Compare, _) => {
                let left = self.read(first, size, T0);
                // Reading memory may take both temporaries.
                if !matches!(second, Operand::Memory(_)) {
                    let right = self.read(second, size, T1);
                    self.out.push(Op::Compare { left, right });
                }
            }
            (Kind::ExtendAccumulator, _) => self.out.push(Op::Extend {
                to: AX,
                from: AX,
                size: 4,
                signed: true,
            }),
            // The number of a system call is sometimes set in `%al` alone.
            (
                Kind::Move,
                Operand::Register {
                    register: to,
                    size: 1,
                },
            ) => {
                let (AX, Operand::Immediate(value)) = (to, second) else {
                    return None;
                };
                self.out.push(Op::Extend {
                    to,
                    from: to,
                    size: 2,
                    signed: false,
                });
                self.out.push(Op::And {
                    to,
                    from: to,
                    mask: 0xff00,
                });
                self.out.push(Op::Move {
                    to,
                    from: to,
                    offset: (value & 0xff) as i32,
                });
            }
            (
                _,
                Operand::Register {
                    register: to,
                    size: width @ 4..,
                },
            ) => {
                self.write_register(decoded, to, width)?;
                if width < self.word {
                    self.out.push(Op::Extend {
                        to,
                        from: to,
                        size: width,
                        signed: false,
                    });
                }
            }
            _ => return None,
        }
        Some(())
    }

    fn write_register(&mut self, decoded: &Decoded, to: Reg, width: u8) -> Option<()> {
        let [first, second] = decoded.operands;
        let size = decoded.memory_size;
        let op = match (decoded.kind, second) {
            (Kind::Move | Kind::Exchange, _) if first == second && width == self.word => {
                self.out.flow = Flow::Padding;
                return Some(());
            }
            (Kind::Move, Operand::Immediate(value)) => Op::Constant { to, value },
            (Kind::Move, Operand::Register { register: from, .. }) => Op::Move {
                to,
                from,
                offset: 0,
            },
            (Kind::Move | Kind::Extend { .. }, Operand::Memory(memory)) => {
                let (base, offset) = self.address(memory);
                Op::Load {
                    to,
                    base,
                    offset,
                    size,
                    signed: decoded.kind == Kind::Extend { signed: true },
                }
            }
            (
                Kind::Extend { signed },
                Operand::Register {
                    register: from,
                    size,
                },
            ) => Op::Extend {
                to,
                from,
                size,
                signed,
            },
            (Kind::LoadAddress, Operand::Memory(memory)) => {
                let (from, offset) = self.address(memory);
                if (from, offset, width) == (to, 0, self.word) {
                    self.out.flow = Flow::Padding;
                }
                Op::Move { to, from, offset }
            }
            (
                Kind::Exchange,
                Operand::Register {
                    register: other, ..
                },
            ) if width == self.word => {
                self.out.push(Op::Move {
                    to: T0,
                    from: other,
                    offset: 0,
                });
                self.out.push(Op::Move {
                    to: other,
                    from: to,
                    offset: 0,
                });
                Op::Move {
                    to,
                    from: T0,
                    offset: 0,
                }
            }
            (Kind::Xor | Kind::Subtract, _) if first == second => Op::Constant { to, value: 0 },
            (Kind::Add, _) => Op::Add {
                to,
                left: to,
                right: self.read(second, size, T0),
            },
            (Kind::Subtract, _) => Op::Subtract {
                to,
                left: to,
                right: self.read(second, size, T0),
            },
            (Kind::And, Operand::Immediate(mask)) => Op::And { to, from: to, mask },
            (Kind::ShiftLeft, Operand::Immediate(by)) => Op::ShiftLeft {
                to,
                from: to,
                by: by as u8 & (8 * width - 1),
            },
            _ => return None,
        };
        self.out.push(op);
        Some(())
    }

    fn stack(&mut self, decoded: &Decoded) -> Option<()> {
        let facts = self.image.arch().facts();
        let (sp, fp, word) = (facts.sp, facts.fp, self.word);
        let size = if decoded.narrow { 2 } else { word };
        match (decoded.kind, decoded.operands) {
            (Kind::Push, [operand, _]) => {
                let from = self.read(operand, size, T0);
                self.push(from, size);
            }
            (Kind::Pop, [operand, _]) => {
                self.pop(T0, size);
                match operand {
                    Operand::Register { register: to, .. } => self.out.push(Op::Move {
                        to,
                        from: T0,
                        offset: 0,
                    }),
                    Operand::Memory(Memory {
                        base: Some(base),
                        index: None,
                        offset,
                        opaque: false,
                        ..
                    }) => {
                        self.out.push(Op::Store {
                            from: Some(T0),
                            base,
                            offset,
                            size,
                        });
                    }
                    _ => {}
                }
            }
            // `xchg %eax, (%esp)` then `ret` is how the 32-bit resolver jumps to what it found.
            (
                Kind::Exchange,
                [
                    Operand::Memory(memory),
                    Operand::Register { register, size },
                ],
            ) if memory.index.is_none() => {
                let (base, offset) = self.address(memory);
                self.out.push(Op::Load {
                    to: T1,
                    base,
                    offset,
                    size,
                    signed: false,
                });
                self.out.push(Op::Store {
                    from: Some(register),
                    base,
                    offset,
                    size,
                });
                self.out.push(Op::Move {
                    to: register,
                    from: T1,
                    offset: 0,
                });
            }
            (Kind::PushAll, _) => (0..8).for_each(|register| self.push(register, size)),
            (Kind::PopAll, _) => (0..8)
                .rev()
                .for_each(|register| self.pop(if register == sp { T0 } else { register }, size)),
            (Kind::Enter, [Operand::Immediate(locals), Operand::Immediate(0)]) => {
                self.push(fp, word);
                self.out.push(Op::Move {
                    to: fp,
                    from: sp,
                    offset: 0,
                });
                self.out.push(Op::Move {
                    to: sp,
                    from: sp,
                    offset: -(locals as i32),
                });
            }
            (Kind::Enter, _) => self.out.push(Op::Clobber(1 << sp | 1 << fp)),
            (Kind::Leave, _) => {
                self.out.push(Op::Move {
                    to: sp,
                    from: fp,
                    offset: 0,
                });
                self.pop(fp, word);
            }
            // A call to the next instruction only reads the pc.
            (Kind::Call, [Operand::Immediate(0), _]) if self.pops_next() => {
                self.out.push(Op::Address {
                    to: T0,
                    address: self.out.next.address,
                });
                self.push(T0, word);
            }
            _ => return None,
        }
        Some(())
    }

    fn pops_next(&self) -> bool {
        matches!(
            self.image.code(self.out.next.address),
            [0x58..=0x5f, ..] | [0x41, 0x58..=0x5f, ..]
        )
    }

    fn control(&mut self, decoded: &Decoded) -> Flow {
        let next = self.out.next.address;
        let relative = |distance| Position::at(next.wrapping_add_signed(distance));
        match (decoded.kind, decoded.operands[0]) {
            (Kind::Call, Operand::Immediate(distance)) => Flow::Call(relative(distance)),
            (Kind::Jump, Operand::Immediate(distance)) => Flow::Jump(relative(distance)),
            (Kind::Branch(condition), Operand::Immediate(distance)) => {
                Flow::Branch(condition, relative(distance))
            }
            (Kind::Call, _)
                if self.word == 4 && self.image.code(self.at).starts_with(&CALL_KERNEL) =>
            {
                self.out.push(Op::Clobber(1 << AX));
                Flow::SystemCall(AX)
            }
            (Kind::Call, target) => Flow::CallTo(self.read(target, self.word, T0)),
            (Kind::Jump, target) => {
                let register = self.read(target, self.word, T0);
                match target {
                    Operand::Memory(slot) => {
                        self.jump_through(slot).unwrap_or(Flow::JumpTo(register))
                    }
                    _ => Flow::JumpTo(register),
                }
            }
            (Kind::Return, pops) => {
                self.pop(T0, self.word);
                Flow::Return {
                    to: T0,
                    pops: if let Operand::Immediate(pops) = pops {
                        pops as u16
                    } else {
                        0
                    },
                }
            }
            (Kind::SystemCall, _) | (Kind::Interrupt, Operand::Immediate(0x80)) => {
                Flow::SystemCall(AX)
            }
            (Kind::Stop | Kind::Interrupt, _) => Flow::Stop,
            (Kind::Nop, _) => Flow::Padding,
            _ => Flow::Next,
        }
    }

    /// A jump through a GOT slot is a tail call.
    fn jump_through(&mut self, slot: Memory) -> Option<Flow> {
        let after = self.image.code(self.out.next.address);
        let before = self.image.code_before(self.at);
        // 32-bit PLT stubs have the GOT in ebx, and are told from other jumps by what is around them.
        let is_stub = || {
            matches!(
                after,
                [0x68 | 0x90 | 0xcc | 0, ..] | [0x66, 0x90 | 0x0f, ..] | [0x0f, 0x1f, ..]
            )
        };
        let in_got = slot.base.is_none() || (self.word == 4 && slot.base == Some(BX) && is_stub());
        if !in_got || slot.index.is_some() || slot.opaque {
            return None;
        }
        // The first PLT entry pushes the slot before this one, on top of its caller's index.
        // The resolver takes both off.
        if let [.., 0xff, 0x35 | 0xb3, a, b, c, d] = *before {
            let moved = if slot.from_pc {
                (self.out.next.address - self.at) as i32
            } else {
                0
            };
            let pushed = i32::from_le_bytes([a, b, c, d]).wrapping_sub(moved);
            if pushed.wrapping_add(self.word.into()) == slot.offset {
                self.move_sp(2 * i32::from(self.word));
            }
        }
        Some(Flow::TailCall)
    }

    /// Gives the register that holds an operand, which is `spare` unless it is one already.
    fn read(&mut self, operand: Operand, size: u8, spare: Reg) -> Reg {
        let op = match operand {
            Operand::Register { register, .. } => return register,
            Operand::Immediate(value) => Op::Constant { to: spare, value },
            Operand::Memory(memory) => {
                let (base, offset) = self.address(memory);
                Op::Load {
                    to: spare,
                    base,
                    offset,
                    size,
                    signed: false,
                }
            }
            Operand::None => Op::Clobber(1 << spare),
        };
        self.out.push(op);
        spare
    }

    /// Gives an operand's address as a register and an offset. It may use both temporaries.
    fn address(&mut self, memory: Memory) -> (Reg, i32) {
        let Memory {
            base,
            index,
            offset,
            from_pc,
            opaque,
        } = memory;
        if opaque {
            self.out.push(Op::Clobber(1 << T0));
            return (T0, 0);
        }
        if let (None, Some((from, scale)), 0) = (base, index, offset) {
            self.out.push(Op::ShiftLeft {
                to: T0,
                from,
                by: scale.trailing_zeros() as u8,
            });
            return (T0, 0);
        }
        let (base, offset) = match base {
            Some(base) => (base, offset),
            None => {
                let origin = if from_pc { self.out.next.address } else { 0 };
                let address =
                    origin.wrapping_add_signed(offset.into()) & u64::MAX >> (64 - 8 * self.word);
                self.out.push(Op::Address { to: T0, address });
                (T0, 0)
            }
        };
        let Some((mut index, scale)) = index else {
            return (base, offset);
        };
        if scale > 1 {
            self.out.push(Op::ShiftLeft {
                to: T1,
                from: index,
                by: scale.trailing_zeros() as u8,
            });
            index = T1;
        }
        self.out.push(Op::Add {
            to: T0,
            left: base,
            right: index,
        });
        (T0, offset)
    }

    fn move_sp(&mut self, offset: i32) {
        let sp = self.image.arch().facts().sp;
        self.out.push(Op::Move {
            to: sp,
            from: sp,
            offset,
        });
    }

    fn push(&mut self, from: Reg, size: u8) {
        let (base, offset) = (self.image.arch().facts().sp, -i32::from(size));
        self.out.push(Op::Store {
            from: Some(from),
            base,
            offset,
            size,
        });
        self.move_sp(offset);
    }

    fn pop(&mut self, to: Reg, size: u8) {
        let base = self.image.arch().facts().sp;
        self.out.push(Op::Load {
            to,
            base,
            offset: 0,
            size,
            signed: false,
        });
        self.move_sp(size.into());
    }
}
