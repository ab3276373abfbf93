//! The orders in which Linux saves a thread's registers.

use unspool::{Arch, Registers};

const IN_ORDER: [u16; 32] = [
    0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25,
    26, 27, 28, 29, 30, 31,
];

/// The index of ARM's CPSR after that of its pc, and the bit there that says Thumb.
const CPSR_AFTER_PC: usize = 1;
const CPSR_THUMB: u64 = 1 << 5;

/// Where registers lie in an array of words.
pub(crate) struct Order {
    arch: Arch,
    pc: usize,
    sp: usize,
    /// The index of the first general register.
    first: usize,
    /// The DWARF numbers of the words from there on.
    numbers: &'static [u16],
}

impl Order {
    fn new(arch: Arch, [pc, sp, first]: [usize; 3], numbers: &'static [u16]) -> Self {
        Self {
            arch,
            pc,
            sp,
            first,
            numbers,
        }
    }

    /// That of `struct user_regs_struct`, which a core dump holds.
    pub fn of_dump(arch: Arch) -> Option<Self> {
        const X86_64: &[u16] = &[15, 14, 13, 12, 6, 3, 11, 10, 9, 8, 0, 2, 1, 4, 5];
        Some(match arch {
            Arch::X86_64 => Self::new(arch, [16, 19, 0], X86_64),
            Arch::X86 => Self::new(arch, [12, 15, 0], &[3, 1, 2, 6, 7, 5, 0]),
            Arch::Aarch64 => Self::new(arch, [32, 31, 0], &IN_ORDER),
            Arch::Arm => Self::new(arch, [15, 13, 0], &IN_ORDER[..15]),
            Arch::Riscv64 => Self::new(arch, [0, 2, 0], &IN_ORDER),
            _ => return None,
        })
    }

    /// That of `struct sigcontext`, which a signal handler is given.
    #[cfg(target_os = "linux")]
    pub fn of_signal(arch: Arch) -> Option<Self> {
        const X86_64: &[u16] = &[8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2];
        Some(match arch {
            Arch::X86_64 => Self::new(arch, [16, 15, 0], X86_64),
            Arch::X86 => Self::new(arch, [14, 7, 4], &[7, 6, 5, 4, 3, 2, 1, 0]),
            Arch::Aarch64 => Self::new(arch, [33, 32, 1], &IN_ORDER[..31]),
            Arch::Arm => Self::new(arch, [18, 16, 3], &IN_ORDER[..15]),
            Arch::Riscv64 => Self::of_dump(arch)?,
            _ => return None,
        })
    }

    pub fn read(&self, word: impl Fn(usize) -> Option<u64>) -> Option<Registers> {
        let thumb = self.arch == Arch::Arm && word(self.pc + CPSR_AFTER_PC)? & CPSR_THUMB != 0;
        let mut registers =
            Registers::new(self.arch, word(self.pc)? | u64::from(thumb), word(self.sp)?);
        for (index, &number) in (self.first..).zip(self.numbers) {
            // RISC-V has the pc where its zero register would be.
            if index != self.pc {
                registers.set(number, word(index)?);
            }
        }
        Some(registers)
    }
}
