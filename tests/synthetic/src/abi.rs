//! DWARF register numbers, from each architecture's psABI and not from the crate under test.

use unspool::Arch;

pub const ARCHES: [Arch; 5] = [
    Arch::X86_64,
    Arch::X86,
    Arch::Aarch64,
    Arch::Arm,
    Arch::Riscv64,
];

#[derive(Clone, Copy, Debug)]
pub struct Abi {
    pub arch: Arch,
    pub word: u64,
    pub sp: u16,
    pub return_column: u16,
    /// Whether a call leaves the return address in a register.
    pub has_link_register: bool,
    /// Callee-saved registers, the frame pointer first.
    pub preserved: &'static [u16],
    pub scratch: &'static [u16],
}

impl Abi {
    pub fn of(arch: Arch) -> Self {
        let (word, sp, return_column, preserved, scratch): (_, _, _, &[u16], &[u16]) = match arch {
            Arch::X86_64 => (8, 7, 16, &[6, 3, 12, 15], &[0, 5, 10]),
            Arch::X86 => (4, 4, 8, &[5, 3, 6, 7], &[0, 1, 2]),
            Arch::Aarch64 => (8, 31, 30, &[29, 19, 20, 28], &[0, 9, 16]),
            Arch::Arm => (4, 13, 14, &[7, 11, 4, 10], &[0, 3, 12]),
            Arch::Riscv64 => (8, 2, 1, &[8, 9, 18, 27], &[5, 10, 31]),
            _ => panic!("no generator for {arch:?}"),
        };
        let has_link_register = !matches!(arch, Arch::X86_64 | Arch::X86);
        Self {
            arch,
            word,
            sp,
            return_column,
            has_link_register,
            preserved,
            scratch,
        }
    }

    pub fn frame_pointer(&self) -> u16 {
        self.preserved[0]
    }

    pub fn registers(&self) -> impl Iterator<Item = u16> + use<> {
        self.preserved.iter().chain(self.scratch).copied()
    }
}
