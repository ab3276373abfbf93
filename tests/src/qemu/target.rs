//! What the stepper knows of each emulated architecture. It shares nothing with the unwinder, which it judges.

use super::stub::{Stub, little_endian};

/// The length of an SVE vector in the emulated processor, in 64-bit granules.
const VG: u64 = 4;
/// The bit of a code address that means Thumb state.
pub(super) const THUMB: u64 = 1;

/// An architecture that is stepped under QEMU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// 64-bit ARM, with pointer authentication and SVE.
    Aarch64,
    /// 32-bit ARM and Thumb, with hardware floating point.
    Arm,
    /// RV64GC.
    Riscv64,
}

/// The system calls that change what the stepper must do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Syscall {
    Sigaction,
    Sigreturn,
    Clone,
    Other,
}

/// The registers of a stopped program.
#[derive(Clone)]
pub(super) struct Cpu {
    pub target: Target,
    pub bytes: Vec<u8>,
}

impl Target {
    /// The name that `Arch::from_name` takes.
    pub fn name(self) -> &'static str {
        &self.emulator()["qemu-".len()..]
    }

    /// The prefix of the cross compiler, and the folder of its libraries under `/usr`.
    pub fn triple(self) -> &'static str {
        match self {
            Self::Aarch64 => "aarch64-linux-gnu",
            Self::Arm => "arm-linux-gnueabihf",
            Self::Riscv64 => "riscv64-linux-gnu",
        }
    }

    pub(super) fn emulator(self) -> &'static str {
        match self {
            Self::Aarch64 => "qemu-aarch64",
            Self::Arm => "qemu-arm",
            Self::Riscv64 => "qemu-riscv64",
        }
    }

    pub(super) fn emulator_options(self) -> &'static [&'static str] {
        match self {
            Self::Aarch64 => &["-cpu", "max,pauth-impdef=on,sve-default-vector-length=32"],
            Self::Arm => &["-B", "0x100000000"],
            Self::Riscv64 => &[],
        }
    }

    /// Where the program's address 0 is in the emulator.
    pub(super) fn guest_base(self) -> u64 {
        if self == Self::Arm { 1 << 32 } else { 0 }
    }

    pub(super) fn word(self) -> usize {
        if self == Self::Arm { 4 } else { 8 }
    }

    /// The numbers of the link register, sp, pc and the first argument. Up to pc, gdb's numbers are DWARF's.
    fn numbers(self) -> [usize; 4] {
        match self {
            Self::Aarch64 => [30, 31, 32, 0],
            Self::Arm => [14, 13, 15, 0],
            Self::Riscv64 => [1, 2, 32, 10],
        }
    }
}

impl Cpu {
    pub fn get(&self, number: usize) -> u64 {
        let word = self.target.word();
        little_endian(&self.bytes[number * word..][..word])
    }

    fn set(&mut self, number: usize, value: u64) {
        let word = self.target.word();
        self.bytes[number * word..][..word].copy_from_slice(&value.to_le_bytes()[..word]);
    }

    pub fn link(&self) -> u64 {
        self.get(self.target.numbers()[0]) & !THUMB
    }

    pub fn sp(&self) -> u64 {
        self.get(self.target.numbers()[1])
    }

    pub fn pc(&self) -> u64 {
        self.get(self.target.numbers()[2])
    }

    pub fn argument(&self, index: usize) -> u64 {
        self.get(self.target.numbers()[3] + index)
    }

    /// Becomes the thread that the `clone` at pc would start.
    pub fn become_child(&mut self, next: u64) {
        let [_, sp, pc, result] = self.target.numbers();
        self.set(sp, self.argument(1));
        self.set(result, 0);
        self.set(pc, next);
    }

    /// What perf would record beside pc and sp, by DWARF number.
    pub fn sampled(&self) -> Vec<(u16, u64)> {
        let [_, sp, pc, _] = self.target.numbers();
        let first = usize::from(self.target == Target::Riscv64);
        let general = (first..pc).filter(|&number| number != sp);
        let vg = (self.target == Target::Aarch64).then_some((46, VG));
        let general = general.map(|number| (number as u16, self.get(number)));
        general.chain(vg).collect()
    }

    fn is_thumb(&self) -> bool {
        // The CPSR comes last, and its bit 5 is T.
        self.target == Target::Arm && self.bytes[self.bytes.len() - 4] & 0x20 != 0
    }

    /// The length of the instruction at pc, which starts with `code`.
    pub fn length(&self, code: u32) -> u64 {
        match self.target {
            Target::Arm if self.is_thumb() && code & 0xffff < 0xe800 => 2,
            Target::Riscv64 if code & 3 != 3 => 2,
            _ => 4,
        }
    }

    /// The system call that the instruction at pc makes, if any.
    pub fn syscall(&self, code: u32) -> Option<Syscall> {
        let number = match self.target {
            Target::Aarch64 if code == 0xd400_0001 => self.get(8),
            Target::Arm if self.is_thumb() && code & 0xffff == 0xdf00 => self.get(7),
            Target::Arm if !self.is_thumb() && code == 0xef00_0000 => self.get(7),
            Target::Riscv64 if code == 0x73 => self.get(17),
            _ => return None,
        };
        Some(match (self.target == Target::Arm, number) {
            (false, 134) | (true, 174) => Syscall::Sigaction,
            (false, 139) | (true, 119 | 173) => Syscall::Sigreturn,
            (false, 220) | (true, 120) => Syscall::Clone,
            _ => Syscall::Other,
        })
    }

    /// The ways out of the exclusive sequence that starts at pc, if one does. On aarch64 a step clears the
    /// exclusive monitor, so a stepped sequence would retry for ever.
    pub fn exclusive_exits(&self, code: u32, stub: &Stub) -> Option<Vec<u64>> {
        let exclusive = |code: u32| (code & 0x3f80_0000 == 0x0800_0000).then_some(code >> 22 & 1);
        if self.target != Target::Aarch64 || exclusive(code) != Some(1) {
            return None;
        }
        let mut exits = Vec::new();
        for address in (self.pc()..).step_by(4).take(16) {
            let code = stub.number(address, 4) as u32;
            if code >> 24 == 0x54 || code >> 25 & 0x3f == 0x1a {
                exits.push(address.wrapping_add_signed(i64::from((code << 8) as i32 >> 13) * 4));
            } else if exclusive(code) == Some(0) {
                exits.push(address + 4);
                return Some(exits);
            }
        }
        None
    }
}
