//! Lowers an x86 instruction that has been taken apart.

use super::encoding::{self, BYTE, Encoding, FLAGS, Form, Memory, REG, RM, VVVV};
use crate::sources::Image;
use crate::sources::code::ir::{
    Condition, Flow, Instruction, Op, Position, Reg, T0, T1, UNTRACKED,
};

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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operand {
    /// Something that is not followed, such as `%ah`.
    Other,
    Immediate(i64),
    Register(Reg),
    Memory(Memory),
}

pub(super) struct Lowering<'a> {
    pub image: Image<'a>,
    pub at: u64,
    pub word: u8,
    pub it: &'a Encoding,
    pub out: &'a mut Instruction,
}

impl Lowering<'_> {
    /// `None` if the encoding is invalid after all.
    #[inline(always)]
    pub fn lower(&mut self) -> Option<()> {
        let (it, immediate) = (self.it, Operand::Immediate(self.it.immediate));
        let size = if it.form & BYTE != 0 { 1 } else { it.size };
        let (sp, fp) = (self.dwarf(SP), self.dwarf(BP));
        // Pushes and pops move a whole word, unless a prefix says otherwise.
        let slot = if it.size == 2 { 2 } else { self.word };
        if self.is(FLAGS) {
            self.out.push(Op::ClobberFlags);
        }
        if it.has_new_destination {
            return self.with_new_destination();
        }
        // In a group of opcodes, the `reg` field selects the operation.
        match (it.opcode, it.reg & 7) {
            (0x88 | 0x89, _) => self.assign(self.rm(size), self.register(it.reg, size), size),
            (0x8a | 0x8b, _) => self.assign(self.register(it.reg, size), self.rm(size), size),
            (0xb0..=0xbf, _) | (0xc6 | 0xc7, 0) => self.assign(self.rm(size), immediate, size),
            (0x8d, _) => self.load_address(it.memory?),
            (0x00..=0x3f, _) if it.opcode & 7 < 6 => {
                let (first, second) = match it.opcode & 6 {
                    0 => (self.rm(size), self.register(it.reg, size)),
                    2 => (self.register(it.reg, size), self.rm(size)),
                    _ => (Operand::Register(AX), immediate),
                };
                self.arithmetic(it.opcode as u8 >> 3, first, second, size);
            }
            (0x80..=0x83, operation) => self.arithmetic(operation, self.rm(size), immediate, size),
            (0xc1 | 0xd1, 4 | 6) if it.memory.is_none() => {
                let (to, count) = (
                    self.dwarf(it.rm),
                    if it.opcode == 0xc1 {
                        it.immediate as u8
                    } else {
                        1
                    },
                );
                self.result(
                    to,
                    Op::ShiftLeft {
                        to,
                        from: to,
                        by: count & (8 * size - 1),
                    },
                );
            }
            (0x63, _) if self.word == 8 => self.extend(4, true),
            (0x1b6 | 0x1b7 | 0x1be | 0x1bf, _) => {
                self.extend(1 + (it.opcode as u8 & 1), it.opcode >= 0x1be)
            }
            (0x98, _) if size == 8 => self.out.extend(AX, AX, 4, true),
            (0x90, _) if it.rm == AX && it.prefix == 0xf3 => {}
            (0x90 | 0x11f, _) if it.rm == AX || it.opcode != 0x90 => self.out.flow = Flow::Padding,
            (0x90..=0x97, _) => self.exchange(self.rm(size), AX),
            (0x87, _) => self.exchange(self.rm(size), it.reg),

            (0x50..=0x57, _) | (0xff, 6) => self.push(self.rm(slot), slot),
            (0x68 | 0x6a, _) => self.push(immediate, slot),
            (0x06 | 0x0e | 0x16 | 0x1e | 0x9c | 0x1a0 | 0x1a8, _) => {
                self.push(Operand::Other, slot)
            }
            (0x58..=0x5f, _) | (0x8f, 0) => self.pop(self.rm(slot), slot),
            (0x07 | 0x17 | 0x1f | 0x9d | 0x1a1 | 0x1a9, _) => self.pop(Operand::Other, slot),
            (0x60, _) => (0..8).for_each(|register| self.push(Operand::Register(register), slot)),
            (0x61, _) => (0..8).rev().for_each(|register| {
                self.pop(
                    Operand::Register(if register == sp { T0 } else { register }),
                    slot,
                )
            }),
            (0xc8, _) if it.immediate >> 16 == 0 => {
                self.push(Operand::Register(fp), self.word);
                self.out.copy(fp, sp, 0);
                self.out.copy(sp, sp, -(it.immediate as i32));
            }
            (0xc8, _) => self.clobber([SP, BP]),
            (0xc9, _) => {
                self.out.copy(sp, fp, 0);
                self.pop(Operand::Register(fp), self.word);
            }
            _ => return self.control().or_else(|| self.other()),
        }
        Some(())
    }

    /// `None` if it is no jump, call or trap.
    #[inline(always)]
    fn control(&mut self) -> Option<()> {
        let (it, next) = (self.it, self.out.next.address);
        let target = Position::at(next.wrapping_add_signed(it.immediate));
        self.out.flow = match (it.opcode, it.reg & 7) {
            (0x70..=0x7f | 0x180..=0x18f, _) => {
                use Condition::*;
                let unsigned = [
                    Other,
                    Other,
                    Below,
                    AboveOrEqual,
                    Equal,
                    NotEqual,
                    BelowOrEqual,
                    Above,
                ];
                Flow::Branch(
                    *unsigned.get(usize::from(it.opcode & 15)).unwrap_or(&Other),
                    target,
                )
            }
            // `loop`, `jrcxz` and `xbegin`.
            (0xe0..=0xe3, _) | (0xc7, 7) if it.memory.is_none() => {
                self.clobber([if it.opcode == 0xc7 { AX } else { CX }]);
                Flow::Branch(Condition::Other, target)
            }
            (0xe9 | 0xeb, _) => Flow::Jump(target),
            // A call to a `pop` just after it only reads the pc.
            (0xe8, _)
                if it.immediate == 0
                    && matches!(
                        self.image.code(next),
                        [0x58..=0x5f, ..] | [0x41, 0x58..=0x5f, ..]
                    ) =>
            {
                self.out.push(Op::Address {
                    to: T0,
                    address: next,
                });
                self.push(Operand::Register(T0), self.word);
                Flow::Next
            }
            (0xe8, _) => Flow::Call(target),
            (0xff, 2) if self.word == 4 && self.image.code(self.at).starts_with(&CALL_KERNEL) => {
                self.system_call()
            }
            (0xff, 2) => Flow::CallTo(self.read(self.rm(self.word), self.word, T0)),
            (0xff, 4) => {
                let register = self.read(self.rm(self.word), self.word, T0);
                let tail_call = it.memory.and_then(|slot| self.jump_through(slot));
                tail_call.unwrap_or(Flow::JumpTo(register))
            }
            (0xc2 | 0xc3, _) => {
                self.pop(Operand::Register(T0), self.word);
                Flow::Return {
                    to: T0,
                    pops: it.immediate as u16,
                }
            }
            (0xcd, _) if it.immediate as u8 == 0x80 => self.system_call(),
            (0x105 | 0x134, _) => self.system_call(),
            // Traps, `hlt`, and transfers to another segment.
            (0xca..=0xcf | 0xf1 | 0xf4 | 0x107 | 0x10b | 0x135 | 0x1b9 | 0x1ff, _)
            | (0xff, 3 | 5) => Flow::Stop,
            _ => return None,
        };
        Some(())
    }

    fn system_call(&mut self) -> Flow {
        match self.it.opcode {
            0x105 if self.word == 8 => self.clobber([AX, CX, R11]),
            0x105 => self.clobber([AX, CX]),
            _ => self.clobber([AX]),
        }
        Flow::SystemCall(AX)
    }

    /// An instruction whose result is not followed.
    #[inline(always)]
    fn other(&mut self) -> Option<()> {
        let it = self.it;
        let mut form = it.form;
        match (it.opcode, it.reg & 7) {
            (0x8f | 0xfe | 0xff, 2..) | (0x8f | 0xc6 | 0xc7, 1..=6) | (0x1ba, 0..=3) => {
                return None;
            }
            // `test`, `bt` and `xabort`, then `mul` and `div`.
            (0xf6 | 0xf7, 0 | 1) | (0x1ba, 4) | (0xc6, 7) => form = 0,
            (0xf6 | 0xf7, 4..) => form = encoding::AX | encoding::DX,
            // `inc`, `dec` and `bswap`.
            (0x40..=0x4f | 0xff | 0x1c8..=0x1cf, _) => {
                self.out.push(Op::ClobberFlags);
                form = RM;
            }
            // `lldt` and its like only read.
            (0x100, 2..) => form = 0,
            // Strings.
            (0x6c..=0x6f | 0xa4..=0xa7 | 0xaa | 0xab | 0xae | 0xaf | 0xac | 0xad, _) => {
                let (reads, writes) = (
                    matches!(it.opcode, 0x6e | 0x6f | 0xa4..=0xa7 | 0xac | 0xad),
                    !matches!(it.opcode, 0x6e | 0x6f | 0xac | 0xad),
                );
                self.clobber([
                    CX,
                    if reads { SI } else { CX },
                    if writes { DI } else { AX },
                ]);
            }
            // `fnstsw`, `xgetbv` and its group, `cpuid`, PadLock and `cmpxchg8b`.
            (0xdf, 4) if it.memory.is_none() => form = encoding::AX,
            (0x101, _) if it.memory.is_none() => form = encoding::AX | encoding::CX | encoding::DX,
            (0x137 | 0x1a2, _) => self.clobber([AX, BX, CX, DX]),
            (0x1a6 | 0x1a7, _) => self.clobber([AX, CX, DX, SI, DI]),
            (0x1c7, 1) => form = encoding::AX | encoding::DX,
            // `rdrand`, `rdssp`, `rdfsbase`, and the moves and conversions from a vector register.
            (0x1c7, 6 | 7) | (0x1ae, 0 | 1) => form = RM,
            (0x11e, 1) if it.prefix == 0xf3 => form = RM,
            (0x17e, _) if it.prefix != 0xf3 => form = RM,
            (0x12c | 0x12d, _) if it.prefix >= 0xf2 => form = REG,
            _ => {}
        }
        // The check of CFI learns from this where a function keeps constants among its code.
        if let Some(memory) = it.memory.filter(|memory| memory.from_pc) {
            self.address(memory);
        }
        self.clobber_by(form);
        Some(())
    }

    /// Forgets the registers that an instruction of this form writes.
    #[inline(always)]
    fn clobber_by(&mut self, form: Form) {
        let it = self.it;
        let low = if it.form & BYTE != 0 && !it.has_rex {
            3
        } else {
            31
        };
        let bit = |flag: Form, number: u8| u64::from(form & flag == flag) << self.dwarf(number);
        let written = bit(REG, it.reg & low)
            | (bit(RM, it.rm & low) * u64::from(it.memory.is_none()))
            | bit(VVVV, it.vvvv)
            | bit(encoding::AX, AX)
            | bit(encoding::CX, CX)
            | bit(encoding::DX, DX);
        if written != 0 {
            self.out.push(Op::Clobber(written));
        }
    }

    /// APX's `push2` and `pop2`, and its instructions with three operands.
    fn with_new_destination(&mut self) -> Option<()> {
        let it = self.it;
        let pair = [self.register(it.vvvv, 8), self.rm(8)];
        match (it.opcode, it.reg & 7) {
            (0xff, 6) => pair.into_iter().for_each(|from| self.push(from, 8)),
            (0x8f, 0) => pair.into_iter().for_each(|to| self.pop(to, 8)),
            // For `imul` by a constant and `setcc`, that bit only clears the result's upper part.
            (0x69 | 0x6b, _) => self.clobber([it.reg]),
            (0x140..=0x14f, _) if it.prefix == 0xf2 => self.clobber_by(RM),
            _ => self.clobber([it.vvvv]),
        }
        Some(())
    }

    #[inline(always)]
    fn assign(&mut self, to: Operand, from: Operand, size: u8) {
        match (to, from) {
            (Operand::Memory(memory), _) => {
                let from = if let Operand::Register(from) = from {
                    Some(from)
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
            // The number of a system call is sometimes set in `%al` alone.
            (Operand::Register(AX), Operand::Immediate(value)) if size == 1 => {
                self.out.extend(AX, AX, 2, false);
                self.out.push(Op::And {
                    to: AX,
                    from: AX,
                    mask: 0xff00,
                });
                self.out.copy(AX, AX, (value & 0xff) as i32);
            }
            _ if size < 4 => self.clobber_by(self.it.form | if self.is(REG) { 0 } else { RM }),
            _ if to == from && size == self.word => self.out.flow = Flow::Padding,
            (Operand::Register(to), Operand::Register(from)) if size < self.word => {
                self.out.extend(to, from, size, false)
            }
            (Operand::Register(to), Operand::Register(from)) => self.out.copy(to, from, 0),
            (Operand::Register(to), Operand::Immediate(value)) if size < self.word => {
                self.out.push(Op::Constant {
                    to,
                    value: (value as u32).into(),
                })
            }
            (Operand::Register(to), _) => _ = self.read(from, size, to),
            _ => {}
        }
    }

    #[inline(always)]
    fn load_address(&mut self, memory: Memory) {
        let (to, (from, offset)) = (self.dwarf(self.it.reg), self.address(memory));
        if (from, offset, self.it.size) == (to, 0, self.word) {
            self.out.flow = Flow::Padding;
        }
        self.result(to, Op::Move { to, from, offset });
    }

    /// One of `add`, `or`, `adc`, `sbb`, `and`, `sub`, `xor` and `cmp`, by its number.
    #[inline(always)]
    fn arithmetic(&mut self, operation: u8, first: Operand, second: Operand, size: u8) {
        let (to, op) = match (operation, first, second) {
            // Reading memory may take both temporaries, and APX's `ccmp` may not compare.
            (7, _, Operand::Memory(_)) => return,
            (7, ..) if self.it.is_promoted => return,
            (7, ..) => {
                let (left, right) = (self.read(first, size, T0), self.read(second, size, T1));
                return self.out.push(Op::Compare { left, right });
            }
            _ if size < 4 => return self.clobber_by(self.it.form),
            (5 | 6, Operand::Register(to), _) if first == second => {
                return self.out.push(Op::Constant { to, value: 0 });
            }
            (0 | 5, Operand::Register(to), Operand::Immediate(by)) if by != i32::MIN.into() => (
                to,
                Op::Move {
                    to,
                    from: to,
                    offset: if operation == 0 { by } else { -by } as i32,
                },
            ),
            (0, Operand::Register(to), _) => (
                to,
                Op::Add {
                    to,
                    left: to,
                    right: self.read(second, size, T0),
                },
            ),
            (5, Operand::Register(to), _) => (
                to,
                Op::Subtract {
                    to,
                    left: to,
                    right: self.read(second, size, T0),
                },
            ),
            (4, Operand::Register(to), Operand::Immediate(mask)) => {
                (to, Op::And { to, from: to, mask })
            }
            (_, Operand::Register(to), _) => return self.out.push(Op::Clobber(1 << to)),
            _ => return,
        };
        self.result(to, op);
    }

    /// `movzx` or `movsx`, of `size` bytes.
    fn extend(&mut self, size: u8, signed: bool) {
        let to = self.dwarf(self.it.reg);
        let op = match self.rm(size) {
            Operand::Register(from) => Op::Extend {
                to,
                from,
                size,
                signed,
            },
            Operand::Memory(memory) => {
                let (base, offset) = self.address(memory);
                Op::Load {
                    to,
                    base,
                    offset,
                    size,
                    signed,
                }
            }
            _ => Op::Clobber(1 << to),
        };
        self.result(to, op);
    }

    /// Adds the operation that writes a register, and cuts its result to the size of the operands.
    #[inline(always)]
    fn result(&mut self, to: Reg, op: Op) {
        self.out.push(if self.it.size == 2 {
            Op::Clobber(1 << to)
        } else {
            op
        });
        if self.it.size == 4 && self.word == 8 {
            self.out.extend(to, to, 4, false);
        }
    }

    fn exchange(&mut self, first: Operand, number: u8) {
        let (second, size) = (self.dwarf(number), self.it.size);
        match first {
            Operand::Register(first) if size == self.word && first == second => {
                self.out.flow = Flow::Padding
            }
            Operand::Register(first) if size == self.word => {
                self.out.copy(T0, second, 0);
                self.out.copy(second, first, 0);
                self.out.copy(first, T0, 0);
            }
            // `xchg %eax, (%esp)` then `ret` is how the 32-bit resolver jumps to what it found.
            Operand::Memory(memory) if memory.index.is_none() => {
                let (base, offset) = self.address(memory);
                self.out.load(T1, base, offset, size);
                self.out.push(Op::Store {
                    from: Some(second),
                    base,
                    offset,
                    size,
                });
                self.out.copy(second, T1, 0);
            }
            Operand::Register(first) => self.out.push(Op::Clobber(1 << first | 1 << second)),
            _ => self.out.push(Op::Clobber(1 << second)),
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
        if !in_got || slot.index.is_some() || slot.is_opaque {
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
                let sp = self.dwarf(SP);
                self.out.copy(sp, sp, 2 * i32::from(self.word));
            }
        }
        Some(Flow::TailCall)
    }

    #[inline(always)]
    fn push(&mut self, from: Operand, size: u8) {
        let (from, base, offset) = (
            Some(self.read(from, size, T0)),
            self.dwarf(SP),
            -i32::from(size),
        );
        self.out.push(Op::Store {
            from,
            base,
            offset,
            size,
        });
        self.out.copy(base, base, offset);
    }

    #[inline(always)]
    fn pop(&mut self, to: Operand, size: u8) {
        let sp = self.dwarf(SP);
        let holder = match to {
            Operand::Register(to) if to != sp => to,
            _ => T1,
        };
        self.out.load(holder, sp, 0, size);
        self.out.copy(sp, sp, size.into());
        match to {
            Operand::Register(to) if to == sp => self.out.copy(sp, T1, 0),
            Operand::Memory(memory) if memory.index.is_none() => {
                let (base, offset) = self.address(memory);
                self.out.push(Op::Store {
                    from: Some(T1),
                    base,
                    offset,
                    size,
                });
            }
            _ => {}
        }
    }

    /// Gives the register that holds an operand, which is `spare` unless it is one already.
    #[inline(always)]
    fn read(&mut self, operand: Operand, size: u8, spare: Reg) -> Reg {
        match operand {
            Operand::Register(register) => return register,
            Operand::Immediate(value) => self.out.push(Op::Constant { to: spare, value }),
            Operand::Memory(memory) => {
                let (base, offset) = self.address(memory);
                self.out.load(spare, base, offset, size);
            }
            Operand::Other => self.out.push(Op::Clobber(1 << spare)),
        }
        spare
    }

    /// Gives an operand's address as a register and an offset. It may use both temporaries.
    #[inline(always)]
    fn address(&mut self, memory: Memory) -> (Reg, i32) {
        match memory {
            Memory {
                base: Some(base),
                index: None,
                is_opaque: false,
                offset,
                ..
            } => (self.dwarf(base), offset),
            _ => self.computed_address(memory),
        }
    }

    fn computed_address(&mut self, memory: Memory) -> (Reg, i32) {
        let (base, offset) = match (memory.base, memory.index, memory.offset) {
            _ if memory.is_opaque => return (UNTRACKED, 0),
            (None, Some((index, by)), 0) => {
                return (self.out.shifted(T0, self.dwarf(index), by), 0);
            }
            (Some(base), _, offset) => (self.dwarf(base), offset),
            (None, _, offset) => {
                let origin = if memory.from_pc {
                    self.out.next.address
                } else {
                    0
                };
                let address =
                    origin.wrapping_add_signed(offset.into()) & u64::MAX >> (64 - 8 * self.word);
                self.out.push(Op::Address { to: T0, address });
                (T0, 0)
            }
        };
        let Some((index, by)) = memory.index else {
            return (base, offset);
        };
        let right = self.out.shifted(T1, self.dwarf(index), by);
        self.out.push(Op::Add {
            to: T0,
            left: base,
            right,
        });
        (T0, offset)
    }

    #[inline(always)]
    fn rm(&self, size: u8) -> Operand {
        self.it
            .memory
            .map_or_else(|| self.register(self.it.rm, size), Operand::Memory)
    }

    #[inline(always)]
    fn register(&self, number: u8, size: u8) -> Operand {
        match size == 1 && !self.it.has_rex && number >= 4 {
            true => Operand::Other,
            false => Operand::Register(self.dwarf(number)),
        }
    }

    /// No call preserves APX's r16 to r31, and no sample has them.
    #[inline(always)]
    fn dwarf(&self, number: u8) -> Reg {
        match number {
            0..8 if self.word == 8 => [0, 2, 1, 3, 7, 6, 4, 5][usize::from(number)],
            0..16 => number,
            _ => UNTRACKED,
        }
    }

    fn clobber<const N: usize>(&mut self, numbers: [u8; N]) {
        let mask = numbers
            .into_iter()
            .fold(0, |mask, number| mask | 1 << self.dwarf(number));
        self.out.push(Op::Clobber(mask));
    }

    #[inline(always)]
    fn is(&self, flags: Form) -> bool {
        self.it.form & flags == flags
    }
}
