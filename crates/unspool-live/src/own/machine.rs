//! The three things that need assembly: the registers, a change of stack, and a weak symbol.

use std::arch::{asm, naked_asm};
use std::ffi::{c_int, c_void};

use unspool::{Arch, Registers};

/// glibc's `_dl_find_object`. The result is a `struct dl_find_object`.
pub(super) type FindObject = unsafe extern "C" fn(*const c_void, *mut [usize; 32]) -> c_int;

/// The bytes below sp that a function may use, and that a signal leaves alone.
pub(super) const RED_ZONE: usize = if cfg!(target_arch = "x86_64") { 128 } else { 0 };

/// The registers that a call preserves, at an instruction of the function that this is inlined in.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn with_registers_here<R>(visit: impl FnOnce(&Registers) -> R) -> R {
    let (pc, sp, rbx, rbp, r12, r13, r14, r15);
    // SAFETY: this only copies registers to others, which it names.
    unsafe {
        asm!(
            "lea rax, [rip]",
            "mov rcx, rsp",
            "mov rdx, rbx",
            "mov rsi, rbp",
            "mov r8, r12",
            "mov r9, r13",
            "mov r10, r14",
            "mov r11, r15",
            out("rax") pc,
            out("rcx") sp,
            out("rdx") rbx,
            out("rsi") rbp,
            out("r8") r12,
            out("r9") r13,
            out("r10") r14,
            out("r11") r15,
            options(nostack, preserves_flags),
        );
    }
    let mut registers = Registers::new(Arch::X86_64, pc, sp);
    for (number, value) in [
        (3, rbx),
        (6, rbp),
        (12, r12),
        (13, r13),
        (14, r14),
        (15, r15),
    ] {
        registers.set(number, value);
    }
    visit(&registers)
}

/// The registers that a call preserves, at an instruction of the function that this is inlined in.
#[cfg(target_arch = "aarch64")]
#[inline(always)]
pub(super) fn with_registers_here<R>(visit: impl FnOnce(&Registers) -> R) -> R {
    let mut saved = [0u64; 14];
    // SAFETY: this writes the fourteen words of `saved`, and two scratch registers.
    unsafe {
        asm!(
            "adr x1, .",
            "mov x2, sp",
            "stp x1, x2, [x0]",
            "stp x19, x20, [x0, 16]",
            "stp x21, x22, [x0, 32]",
            "stp x23, x24, [x0, 48]",
            "stp x25, x26, [x0, 64]",
            "stp x27, x28, [x0, 80]",
            "stp x29, x30, [x0, 96]",
            in("x0") saved.as_mut_ptr(),
            out("x1") _,
            out("x2") _,
            options(nostack, preserves_flags),
        );
    }
    let mut registers = Registers::new(Arch::Aarch64, saved[0], saved[1]);
    for (number, &value) in (19..).zip(&saved[2..]) {
        registers.set(number, value);
    }
    visit(&registers)
}

/// Calls `function(argument)` with sp at `top`. It keeps a frame pointer and has CFI, so that a
/// debugger finds its way back.
///
/// # Safety
///
/// `top` is aligned to 16 bytes, and is the end of a stack that nothing else uses.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn call_on_stack(
    argument: *mut c_void,
    function: extern "C" fn(*mut c_void),
    top: *mut c_void,
) {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "mov rsp, rdx",
        "call rsi",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, -16]!",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "mov x29, sp",
        ".cfi_def_cfa_register x29",
        "mov sp, x2",
        "blr x1",
        "mov sp, x29",
        ".cfi_def_cfa_register sp",
        "ldp x29, x30, [sp], 16",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
    );
}

/// `_dl_find_object`, which glibc has had since 2.35. It is linked weakly, as `dlsym` would take
/// the loader's lock and may allocate.
#[inline]
pub(super) fn find_object() -> Option<FindObject> {
    let address: *const c_void;
    // SAFETY: this loads an entry of the GOT.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            ".weak _dl_find_object",
            "mov {0}, [rip + _dl_find_object@GOTPCREL]",
            out(reg) address,
            options(pure, nomem, nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            ".weak _dl_find_object",
            "adrp {0}, :got:_dl_find_object",
            "ldr {0}, [{0}, :got_lo12:_dl_find_object]",
            out(reg) address,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    // SAFETY: the entry is null, or the address of a function of this type.
    unsafe { std::mem::transmute::<*const c_void, Option<FindObject>>(address) }
}
