//! Enough of an eBPF assembler (RFC 9669) to write one program, so that no compiler is needed.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, BorrowedFd};

/// A call takes its arguments in R1 to R5, destroys them, and returns in R0. R6 to R9 survive it.
#[derive(Clone, Copy)]
pub enum Register {
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    R8,
    R9,
    /// The end of the function's own stack frame.
    Frame,
}

/// A register or a constant.
#[derive(Clone, Copy)]
pub enum Operand {
    Register(Register),
    Constant(i32),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<i32> for Operand {
    fn from(constant: i32) -> Self {
        Self::Constant(constant)
    }
}

/// Unsigned comparisons.
#[derive(Clone, Copy)]
pub enum Test {
    Equal = 0x10,
    AtLeast = 0x30,
    Differs = 0x50,
    Below = 0xa0,
    AtMost = 0xb0,
}

/// The kernel's functions that we call, by their numbers in `include/uapi/linux/bpf.h`.
#[derive(Clone, Copy)]
pub enum Helper {
    KtimeGetNs = 5,
    GetSmpProcessorId = 8,
    GetCurrentPidTgid = 14,
    ProbeReadUser = 112,
    GetCurrentTaskBtf = 158,
    TaskPtRegs = 175,
    FindVma = 180,
    Loop = 181,
    RingbufReserveDynptr = 198,
    RingbufSubmitDynptr = 199,
    RingbufDiscardDynptr = 200,
    DynptrData = 203,
}

/// `struct bpf_insn`, on a little-endian machine.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

/// What the kernel puts in place of a wide load's constant.
enum Wide {
    Map = 1,
    MapValue = 2,
    Function = 4,
}

const JUMP: u8 = 0x05;
const ALU64: u8 = 0x07;
const CALL: u8 = 0x85;
const LOAD_WIDE: u8 = 0x18;
const FROM_REGISTER: u8 = 0x08;

#[derive(Default)]
pub struct Assembler {
    code: Vec<Instruction>,
    functions: Vec<u32>,
    labels: HashMap<&'static str, usize>,
    references: Vec<(usize, &'static str)>,
}

macro_rules! arithmetic {
    ($($name:ident = $code:literal),*) => {$(
        pub fn $name(&mut self, target: Register, operand: impl Into<Operand>) -> &mut Self {
            self.operation(ALU64 | $code, target, operand.into())
        }
    )*};
}

impl Assembler {
    arithmetic!(
        add = 0x00,
        sub = 0x10,
        mul = 0x20,
        and = 0x50,
        shr = 0x70,
        mov = 0xb0
    );

    /// `target = base + offset`
    pub fn address(&mut self, target: Register, (base, offset): (Register, i32)) -> &mut Self {
        self.mov(target, base).add(target, offset)
    }

    /// `target = min(target, limit)`
    pub fn min(&mut self, target: Register, limit: impl Into<Operand> + Copy) -> &mut Self {
        self.operation(JUMP | Test::AtMost as u8, target, limit.into());
        let jump = self.code.len() - 1;
        self.code[jump].offset = 1;
        self.mov(target, limit)
    }

    pub fn load(&mut self, target: Register, (base, offset): (Register, i32)) -> &mut Self {
        self.emit(0x79, target, base as u8, offset, 0)
    }

    pub fn load_u32(&mut self, target: Register, (base, offset): (Register, i32)) -> &mut Self {
        self.emit(0x61, target, base as u8, offset, 0)
    }

    pub fn store(&mut self, (base, at): (Register, i32), value: impl Into<Operand>) -> &mut Self {
        match value.into() {
            Operand::Register(source) => self.emit(0x7b, base, source as u8, at, 0),
            Operand::Constant(constant) => self.emit(0x7a, base, 0, at, constant),
        }
    }

    pub fn store_u8(&mut self, (base, offset): (Register, i32), value: Register) -> &mut Self {
        self.emit(0x73, base, value as u8, offset, 0)
    }

    pub fn atomic_add(&mut self, (base, offset): (Register, i32), value: Register) -> &mut Self {
        self.emit(0xdb, base, value as u8, offset, 0)
    }

    /// `target` becomes the map, for a helper's argument.
    pub fn map(&mut self, target: Register, map: BorrowedFd<'_>) -> &mut Self {
        self.load_wide(target, Wide::Map, [map.as_raw_fd(), 0])
    }

    /// `target` points into the one value of an array.
    pub fn map_value(&mut self, target: Register, map: BorrowedFd<'_>, offset: i32) -> &mut Self {
        self.load_wide(target, Wide::MapValue, [map.as_raw_fd(), offset])
    }

    /// `target` becomes a function, for a helper to call back.
    pub fn callback(&mut self, target: Register, function: &'static str) -> &mut Self {
        self.refer(function)
            .load_wide(target, Wide::Function, [0, 0])
    }

    pub fn helper(&mut self, helper: Helper) -> &mut Self {
        self.emit(CALL, Register::R0, 0, 0, helper as i32)
    }

    pub fn call(&mut self, function: &'static str) -> &mut Self {
        self.refer(function).emit(CALL, Register::R0, 1, 0, 0)
    }

    pub fn exit(&mut self, result: impl Into<Operand>) -> &mut Self {
        self.mov(Register::R0, result)
            .emit(0x95, Register::R0, 0, 0, 0)
    }

    pub fn jump(&mut self, label: &'static str) -> &mut Self {
        self.refer(label).emit(JUMP, Register::R0, 0, 0, 0)
    }

    pub fn jump_if(
        &mut self,
        left: Register,
        test: Test,
        right: impl Into<Operand>,
        label: &'static str,
    ) -> &mut Self {
        self.refer(label)
            .operation(JUMP | test as u8, left, right.into())
    }

    pub fn label(&mut self, name: &'static str) -> &mut Self {
        let earlier = self.labels.insert(name, self.code.len());
        debug_assert!(earlier.is_none(), "two labels are called {name}");
        self
    }

    pub fn function(&mut self, name: &'static str) -> &mut Self {
        self.functions.push(self.code.len() as u32);
        self.label(name)
    }

    /// The instructions, and the index of each function's first.
    pub fn finish(mut self) -> (Vec<Instruction>, Vec<u32>) {
        for (at, label) in self.references {
            let distance = self.labels[label] as i32 - at as i32 - 1;
            match &mut self.code[at] {
                wide if matches!(wide.code, CALL | LOAD_WIDE) => wide.immediate = distance,
                jump => jump.offset = distance as i16,
            }
        }
        (self.code, self.functions)
    }

    fn refer(&mut self, label: &'static str) -> &mut Self {
        self.references.push((self.code.len(), label));
        self
    }

    fn operation(&mut self, code: u8, target: Register, operand: Operand) -> &mut Self {
        match operand {
            Operand::Register(source) => {
                self.emit(code | FROM_REGISTER, target, source as u8, 0, 0)
            }
            Operand::Constant(constant) => self.emit(code, target, 0, 0, constant),
        }
    }

    /// The one instruction that takes two slots.
    fn load_wide(&mut self, target: Register, what: Wide, [low, high]: [i32; 2]) -> &mut Self {
        self.emit(LOAD_WIDE, target, what as u8, 0, low)
            .emit(0, Register::R0, 0, 0, high)
    }

    fn emit(&mut self, code: u8, to: Register, from: u8, offset: i32, immediate: i32) -> &mut Self {
        debug_assert!(i16::try_from(offset).is_ok());
        self.code.push(Instruction {
            code,
            registers: from << 4 | to as u8,
            offset: offset as i16,
            immediate,
        });
        self
    }
}
