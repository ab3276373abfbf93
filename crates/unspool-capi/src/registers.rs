//! Registers, in storage that the caller owns.

use unspool::{Arch, Registers};

use crate::boundary::{Outcome, array, failure, guard_in_handler, required};
use crate::unspool_status::{self, UNSPOOL_ERROR_ARGUMENT, UNSPOOL_ERROR_UNSUPPORTED};

/// An architecture that can be unwound, from any host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[non_exhaustive]
pub enum unspool_arch {
    /// x86-64.
    UNSPOOL_ARCH_X86_64 = 1,
    /// 32-bit x86.
    UNSPOOL_ARCH_X86 = 2,
    /// 64-bit Arm.
    UNSPOOL_ARCH_AARCH64 = 3,
    /// 32-bit Arm and Thumb.
    UNSPOOL_ARCH_ARM = 4,
    /// 64-bit RISC-V.
    UNSPOOL_ARCH_RISCV64 = 5,
}

/// The DWARF number of the frame pointer of x86-64.
pub const UNSPOOL_X86_64_RBP: u16 = 6;
/// The DWARF number of the frame pointer of x86.
pub const UNSPOOL_X86_EBP: u16 = 5;
/// The DWARF number of the frame pointer of aarch64.
pub const UNSPOOL_AARCH64_FP: u16 = 29;
/// The DWARF number of the link register of aarch64.
pub const UNSPOOL_AARCH64_LR: u16 = 30;
/// The DWARF number of the frame pointer of Thumb code.
pub const UNSPOOL_ARM_R7: u16 = 7;
/// The DWARF number of the frame pointer of Arm code.
pub const UNSPOOL_ARM_R11: u16 = 11;
/// The DWARF number of the link register of 32-bit Arm.
pub const UNSPOOL_ARM_LR: u16 = 14;
/// The DWARF number of the frame pointer of RISC-V.
pub const UNSPOOL_RISCV64_FP: u16 = 8;
/// The DWARF number of the link register of RISC-V.
pub const UNSPOOL_RISCV64_RA: u16 = 1;

pub(crate) fn arch_of(number: u32) -> Outcome<Arch> {
    use unspool_arch::*;
    let all = [
        (UNSPOOL_ARCH_X86_64, Arch::X86_64),
        (UNSPOOL_ARCH_X86, Arch::X86),
        (UNSPOOL_ARCH_AARCH64, Arch::Aarch64),
        (UNSPOOL_ARCH_ARM, Arch::Arm),
        (UNSPOOL_ARCH_RISCV64, Arch::Riscv64),
    ];
    let found = all
        .into_iter()
        .find(|&(name, _)| name as u32 == number)
        .map(|(_, arch)| arch);
    found.ok_or_else(|| {
        failure(
            UNSPOOL_ERROR_UNSUPPORTED,
            format_args!("there is no architecture {number}"),
        )
    })
}

/// A thread's registers at one instant. It may be copied, and needs no freeing.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct unspool_registers {
    opaque: [u64; 80],
}

impl unspool_registers {
    /// The history of the cursor whose step gave them. Filling them in clears it.
    pub(crate) fn history(&mut self) -> &mut u64 {
        &mut self.opaque[HISTORY]
    }
}

const HISTORY: usize = 79;

/// The first word of storage that has been filled. The registers follow it.
const FILLED: u64 = u64::from_le_bytes(*b"unspool\x01");

const _: () = assert!(
    size_of::<Registers>() + 8 <= 8 * HISTORY
        && align_of::<Registers>() <= align_of::<u64>()
        && !std::mem::needs_drop::<Registers>()
);

impl Default for unspool_registers {
    fn default() -> Self {
        Self { opaque: [0; 80] }
    }
}

#[doc(hidden)]
impl From<&Registers> for unspool_registers {
    fn from(registers: &Registers) -> Self {
        let mut storage = Self::default();
        // SAFETY: the pointer is to whole storage.
        unsafe { store(&mut storage, registers.clone()) }.ok();
        storage
    }
}

unsafe fn store(out: *mut unspool_registers, registers: Registers) -> Outcome {
    let out = required(std::ptr::NonNull::new(out), "out")?.cast::<u64>();
    // SAFETY: the caller gives storage, whose size and alignment are asserted above.
    unsafe {
        out.write(FILLED);
        out.add(1).cast().write(registers);
        out.add(HISTORY).write(0);
    }
    Ok(())
}

#[inline]
pub(crate) unsafe fn stored<'a>(storage: *const unspool_registers) -> Outcome<&'a Registers> {
    let words = storage.cast::<u64>();
    // SAFETY: the caller gives storage or NULL.
    if *required(unsafe { words.as_ref() }, "registers")? != FILLED {
        return Err(failure(
            UNSPOOL_ERROR_ARGUMENT,
            "`registers` has not been filled",
        ));
    }
    // SAFETY: `store` has written them there.
    Ok(unsafe { &*words.add(1).cast() })
}

/// Fills in registers. For each bit N that is set in `known`, `values[N]` is the register whose
/// DWARF number is N; the array reaches to the highest such bit. Give all that you have, and at
/// least the frame pointer and any link register. On aarch64, `pointer_auth_mask` names the bits of
/// a return address that hold its signature; zero is a safe default. Safe in a signal handler.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_registers_init(
    out: *mut unspool_registers,
    arch: u32,
    pc: u64,
    sp: u64,
    values: *const u64,
    known: u64,
    pointer_auth_mask: u64,
) -> unspool_status {
    guard_in_handler(|| {
        let mut registers = Registers::new(arch_of(arch)?, pc, sp);
        // SAFETY: the array reaches to the highest known register.
        let values = unsafe {
            array(
                values,
                (u64::BITS - known.leading_zeros()) as usize,
                "values",
            )
        }?;
        for (number, &value) in (0..)
            .zip(values)
            .filter(|(number, _)| known >> number & 1 != 0)
        {
            registers.set(number, value);
        }
        if pointer_auth_mask != 0 {
            registers.set_pointer_auth_mask(pointer_auth_mask);
        }
        // SAFETY: the header's rules.
        unsafe { store(out, registers) }
    })
}

/// Fills in registers from a `ucontext_t` of this process, such as the third argument of an
/// `SA_SIGINFO` handler, and stores their stack pointer in `sp`. Safe in a signal handler.
#[cfg(target_os = "linux")]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_registers_of_context(
    out: *mut unspool_registers,
    context: *const std::ffi::c_void,
    sp: *mut u64,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard_in_handler(|| unsafe {
        let registers = unspool_elf::interrupted_registers(required(
            (!context.is_null()).then_some(context),
            "context",
        )?);
        let registers = registers
            .ok_or_else(|| failure(UNSPOOL_ERROR_UNSUPPORTED, "this machine cannot be unwound"))?;
        required(std::ptr::NonNull::new(sp), "sp")?.write(registers.sp());
        store(out, registers)
    })
}
