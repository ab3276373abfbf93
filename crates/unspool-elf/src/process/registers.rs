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

/// The registers that a signal interrupted, or `None` on an architecture that cannot be unwound.
/// This is safe to call in a signal handler.
///
/// # Safety
///
/// `context` points to a `ucontext_t`, as the third argument of an `SA_SIGINFO` handler does.
#[cfg(target_os = "linux")]
pub unsafe fn interrupted_registers(context: *const std::ffi::c_void) -> Option<Registers> {
    let arch = match std::env::consts::ARCH {
        "x86_64" if size_of::<usize>() == 8 => Arch::X86_64,
        "x86" => Arch::X86,
        "aarch64" => Arch::Aarch64,
        "arm" => Arch::Arm,
        "riscv64" => Arch::Riscv64,
        _ => return None,
    };
    let order = Order::of_signal(arch).filter(|_| cfg!(target_endian = "little"))?;
    // The fields have different names in each libc, but the kernel's `struct sigcontext` is fixed.
    // SAFETY: the caller gives a `ucontext_t`.
    let words =
        unsafe { &raw const (*context.cast::<libc::ucontext_t>()).uc_mcontext }.cast::<usize>();
    // SAFETY: the order's indices lie within this architecture's `struct sigcontext`.
    order.read(|index| Some(unsafe { words.add(index).read() } as u64))
}

/// The registers in what `PTRACE_GETREGSET` gives for `NT_PRSTATUS`, whose size tells the architecture.
#[cfg(target_os = "linux")]
pub fn traced_registers(bytes: &[u8]) -> Option<Registers> {
    let arch = match (std::env::consts::ARCH, bytes.len()) {
        ("x86_64", 216) => Arch::X86_64,
        ("x86_64" | "x86", 68) => Arch::X86,
        ("aarch64", 272) => Arch::Aarch64,
        ("aarch64" | "arm", 72) => Arch::Arm,
        ("riscv64", 256) => Arch::Riscv64,
        _ => return None,
    };
    let order = Order::of_dump(arch).filter(|_| cfg!(target_endian = "little"))?;
    order.read(|index| {
        let word = bytes.chunks_exact(arch.word_size()).nth(index)?;
        Some(
            word.iter()
                .rfold(0, |value, &byte| value << 8 | u64::from(byte)),
        )
    })
}
