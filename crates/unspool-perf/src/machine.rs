//! perf's register numbers, from each architecture's `include/uapi/asm/perf_regs.h`.

use unspool::{Arch, Registers};

use crate::wire::sample::{Fields, abi};
use crate::wire::{Cursor, Mode};

/// The recorded kernel's kind, which decides what each bit of a register mask means.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Machine {
    X86,
    Arm,
    Riscv,
    /// By its `uname -m`.
    Other(String),
}

const NONE: u16 = u16::MAX;
/// DWARF numbers for ax, bx, cx, dx, si, di, bp, sp, then ip, flags and six segments, then r8 up.
const X86_64: [u16; 24] = [
    0, 3, 2, 1, 4, 5, 6, 7, NONE, NONE, NONE, NONE, NONE, NONE, NONE, NONE, 8, 9, 10, 11, 12, 13,
    14, 15,
];
const X86: [u16; 8] = [0, 3, 1, 2, 6, 7, 5, 4];
const AARCH64_VG: u32 = 46;

impl Machine {
    /// From `uname -m`, with the spellings of perf's `normalize_arch`.
    #[cfg(feature = "file")]
    pub fn from_name(name: &str) -> Self {
        match name.as_bytes() {
            b"x86_64" | b"amd64" | b"x86" | [b'i', _, b'8', b'6'] => Self::X86,
            _ if name.starts_with("aarch64") || name.starts_with("arm") => Self::Arm,
            _ if name.starts_with("riscv") => Self::Riscv,
            _ => Self::Other(name.to_owned()),
        }
    }

    pub fn of(arch: Arch) -> Self {
        match arch {
            Arch::X86_64 | Arch::X86 => Self::X86,
            Arch::Aarch64 | Arch::Arm => Self::Arm,
            Arch::Riscv64 => Self::Riscv,
            other => Self::Other(other.name().to_owned()),
        }
    }

    /// The architecture of a task with this ABI word, if we can unwind it.
    #[inline]
    pub fn arch(&self, abi: u64) -> Option<Arch> {
        match (self, abi) {
            (Self::X86, abi::BITS_64) => Some(Arch::X86_64),
            (Self::X86, abi::BITS_32) => Some(Arch::X86),
            (Self::Arm, abi::BITS_64) => Some(Arch::Aarch64),
            (Self::Arm, abi::BITS_32) => Some(Arch::Arm),
            (Self::Riscv, abi::BITS_64) => Some(Arch::Riscv64),
            _ => None,
        }
    }

    /// What to call the tasks for which [`arch`](Self::arch) has no answer.
    pub fn unsupported_name(&self, abi: u64) -> String {
        match self {
            Self::Other(name) => name.clone(),
            Self::Riscv if abi == abi::BITS_32 => "riscv32".to_owned(),
            _ => format!("register ABI {abi}"),
        }
    }

    /// Whether a kernel of this kind takes the mask, with its pc and sp in it.
    pub fn fits(&self, mask: u64, abi: u64) -> bool {
        let valid: u64 = match self {
            Self::X86 => 0xff_ffff,
            Self::Arm => 0x1_ffff_ffff | 1 << AARCH64_VG,
            _ => 0xffff_ffff,
        };
        // RISC-V always has the whole of its file, so 32-bit ARM's mask is not taken for it.
        let whole = *self != Self::Riscv || mask == valid;
        let has = |bit: u32| mask >> bit & 1 != 0;
        let bits = self.arch(abi).and_then(|arch| pc_and_sp(arch, mask));
        whole && mask & !valid == 0 && bits.is_some_and(|(pc, sp)| has(pc) && has(sp))
    }

    /// The user pc of a sample, which is known for more architectures than we unwind.
    pub fn pc(&self, values: Values<'_>) -> Option<u64> {
        let pc = match self {
            Self::Other(name) if name.starts_with("ppc") || name.starts_with("powerpc") => 32,
            Self::Other(name) if name.starts_with("s390") => 33,
            Self::Other(name) if name.starts_with("mips") || name.starts_with("loongarch") => 0,
            Self::Riscv => 0,
            _ => pc_and_sp(self.arch(values.fields.abi)?, values.mask)?.0,
        };
        values.get(pc)
    }
}

#[inline]
fn pc_and_sp(arch: Arch, mask: u64) -> Option<(u32, u32)> {
    match arch {
        Arch::X86_64 | Arch::X86 => Some((8, 7)),
        Arch::Aarch64 => Some((32, 31)),
        // A 64-bit kernel gives a 32-bit task's pc and sp under their 64-bit numbers too.
        Arch::Arm if mask >> 15 & 1 == 0 || mask >> 13 & 1 == 0 => Some((32, 31)),
        Arch::Arm => Some((15, 13)),
        Arch::Riscv64 => Some((0, 2)),
        _ => None,
    }
}

/// A sample's registers as recorded: one word for each bit of the mask, in rising order.
#[derive(Clone, Copy)]
pub(crate) struct Values<'a> {
    pub record: Cursor<'a>,
    pub fields: &'a Fields,
    pub mask: u64,
}

impl Values<'_> {
    #[inline]
    fn get(self, bit: u32) -> Option<u64> {
        if self.mask >> bit & 1 == 0 {
            return None;
        }
        let index = (self.mask & ((1 << bit) - 1)).count_ones() as usize;
        self.record
            .words(self.fields.registers.start + 8 * index..self.fields.registers.end)
            .next()
    }

    /// `None` if the pc or sp was not recorded.
    #[inline]
    pub fn registers(self, arch: Arch) -> Option<Registers> {
        let (pc, sp) = pc_and_sp(arch, self.mask)?;
        let mut registers = Registers::new(arch, self.get(pc)?, self.get(sp)?);
        // An NMI in the kernel cannot reach bx and r12 to r15, and fills them with ones
        // (`perf_get_regs_user`).
        let may_be_filled = arch == Arch::X86_64 && self.fields.mode == Mode::Kernel;
        let mut mask = self.mask;
        for value in self.record.words(self.fields.registers.clone()) {
            let bit = mask.trailing_zeros();
            mask &= mask.wrapping_sub(1);
            let number = match (arch, bit) {
                (Arch::X86_64, 0..24) => X86_64[bit as usize],
                (Arch::X86, 0..8) => X86[bit as usize],
                (Arch::Aarch64, 0..32 | AARCH64_VG)
                | (Arch::Arm, 0..15)
                | (Arch::Riscv64, 1..32) => bit as u16,
                _ => NONE,
            };
            let is_filled = may_be_filled && value == u64::MAX && matches!(number, 3 | 12..=15);
            if number != NONE && !is_filled {
                registers.set(number, value);
            }
        }
        Some(registers)
    }
}
