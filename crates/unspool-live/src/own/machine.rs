//! What needs assembly: the registers, a change of stack, system calls and weak symbols.

use std::arch::{asm, naked_asm};
use std::ffi::{c_long, c_void};

use unspool::internal::Position;
use unspool::{Arch, Registers};

#[cfg(target_arch = "x86_64")]
pub(super) const ARCH: Arch = Arch::X86_64;
#[cfg(target_arch = "aarch64")]
pub(super) const ARCH: Arch = Arch::Aarch64;

/// The DWARF numbers of the registers that a call preserves, the frame pointer first.
#[cfg(target_arch = "x86_64")]
const PRESERVED: [u16; 6] = [6, 3, 12, 13, 14, 15];
#[cfg(target_arch = "aarch64")]
const PRESERVED: [u16; 12] = [29, 30, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28];

/// A pc, sp, and the [`PRESERVED`] registers.
#[repr(C)]
pub(super) struct Saved([u64; 2 + PRESERVED.len()]);

impl Saved {
    /// The registers at an instruction of the function that this is inlined in.
    #[inline(always)]
    pub fn here(place: &mut std::mem::MaybeUninit<Self>) -> &Self {
        // SAFETY: this writes every word of the place, and the scratch registers that it names.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!(
                "lea rcx, [rip]",
                "mov [rax], rcx",
                "mov [rax + 8], rsp",
                "mov [rax + 16], rbp",
                "mov [rax + 24], rbx",
                "mov [rax + 32], r12",
                "mov [rax + 40], r13",
                "mov [rax + 48], r14",
                "mov [rax + 56], r15",
                in("rax") place.as_mut_ptr(),
                out("rcx") _,
                options(nostack, preserves_flags),
            );
            #[cfg(target_arch = "aarch64")]
            asm!(
                "adr x1, .",
                "mov x2, sp",
                "stp x1, x2, [x0]",
                "stp x29, x30, [x0, 16]",
                "stp x19, x20, [x0, 32]",
                "stp x21, x22, [x0, 48]",
                "stp x23, x24, [x0, 64]",
                "stp x25, x26, [x0, 80]",
                "stp x27, x28, [x0, 96]",
                in("x0") place.as_mut_ptr(),
                out("x1") _,
                out("x2") _,
                options(nostack, preserves_flags),
            );
            place.assume_init_ref()
        }
    }

    #[inline(always)]
    pub fn sp(&self) -> u64 {
        self.0[1]
    }

    #[inline(always)]
    pub fn position(&self) -> Position {
        let [pc, sp, fp, link, ..] = self.0;
        Position::new(pc, sp, fp, cfg!(target_arch = "aarch64").then_some(link))
    }

    /// The same, if [`call_with_caller`] saved them.
    #[inline(always)]
    pub fn position_at_return(&self) -> Position {
        Position::at_return(self.0[0] & address_bits(), self.0[1], self.0[2])
    }

    pub fn registers(&self) -> Registers {
        let mut registers = Registers::new(ARCH, self.0[0] & address_bits(), self.0[1]);
        for (&number, &value) in PRESERVED.iter().zip(&self.0[2..]) {
            registers.set(number, value);
        }
        registers
    }
}

/// The body of a naked function of two arguments. It passes them on to `$function`, with the [`Saved`] registers that its
/// own caller will have after the return. So a walk from there needs no rule for any frame of ours.
macro_rules! call_with_caller {
    ($function:path) => {
        #[cfg(target_arch = "x86_64")]
        std::arch::naked_asm!(
            ".cfi_startproc",
            "sub rsp, 72",
            ".cfi_def_cfa_offset 80",
            "mov rax, [rsp + 72]",
            "lea rcx, [rsp + 80]",
            "mov [rsp], rax",
            "mov [rsp + 8], rcx",
            "mov [rsp + 16], rbp",
            "mov [rsp + 24], rbx",
            "mov [rsp + 32], r12",
            "mov [rsp + 40], r13",
            "mov [rsp + 48], r14",
            "mov [rsp + 56], r15",
            "mov rdx, rsp",
            "call {0}",
            "add rsp, 72",
            ".cfi_def_cfa_offset 8",
            "ret",
            ".cfi_endproc",
            sym $function,
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::naked_asm!(
            ".cfi_startproc",
            "hint #34", // bti c
            "mov x3, sp",
            "stp x30, x3, [sp, -112]!",
            ".cfi_def_cfa_offset 112",
            ".cfi_offset x30, -112",
            "stp x29, x30, [sp, 16]",
            "stp x19, x20, [sp, 32]",
            "stp x21, x22, [sp, 48]",
            "stp x23, x24, [sp, 64]",
            "stp x25, x26, [sp, 80]",
            "stp x27, x28, [sp, 96]",
            "mov x2, sp",
            "bl {0}",
            "ldr x30, [sp], 112",
            ".cfi_def_cfa_offset 0",
            ".cfi_restore x30",
            "ret",
            ".cfi_endproc",
            sym $function,
        );
    };
}
pub(super) use call_with_caller;

/// The frame that has these registers.
#[inline]
pub(super) fn position_of(registers: &Registers) -> Position {
    let [fp, link] = [PRESERVED[0], PRESERVED[1]].map(|number| registers.get(number));
    let link = link.filter(|_| cfg!(target_arch = "aarch64"));
    Position::new(registers.pc(), registers.sp(), fp.unwrap_or(0), link)
}

/// The frame that a signal interrupted.
#[inline(always)]
pub(super) fn interrupted(context: &libc::mcontext_t) -> Position {
    #[cfg(target_arch = "x86_64")]
    {
        let get = |register| context.gregs[register as usize] as u64;
        Position::new(
            get(libc::REG_RIP),
            get(libc::REG_RSP),
            get(libc::REG_RBP),
            None,
        )
    }
    #[cfg(target_arch = "aarch64")]
    Position::new(
        context.pc,
        context.sp,
        context.regs[29],
        Some(context.regs[30]),
    )
}

/// The bits of a return address that are not its pointer-authentication signature.
#[inline(always)]
pub(super) fn address_bits() -> u64 {
    #[cfg(target_arch = "x86_64")]
    return u64::MAX;
    #[cfg(target_arch = "aarch64")]
    {
        // Bit 55 is clear in user addresses, and the top byte is a tag.
        let mut bits = u64::MAX >> 9;
        // SAFETY: this is `xpaclri`, which strips x30, and does nothing on a processor that signs nothing.
        unsafe {
            asm!("hint #7", inout("x30") bits, options(pure, nomem, nostack, preserves_flags))
        };
        bits
    }
}

/// Runs `body` with leave to read, but not to write, the pages that a protection key closes. V8 puts a key on its code, and
/// the kernel closes all keys to a signal handler (`pkeys(7)`).
#[inline(always)]
pub(super) fn with_keys_open(body: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if has_keys() {
        /// Each key has this bit of PKRU against any access, and the next against writing.
        const NO_ACCESS: u32 = 0x5555_5555;
        // SAFETY: the processor has the instruction, and no right is taken away.
        let set = |rights: u32| unsafe {
            asm!("wrpkru", in("eax") rights, in("ecx") 0, in("edx") 0, options(nostack, preserves_flags))
        };
        let old: u32;
        // SAFETY: the processor has the instruction.
        unsafe {
            asm!("rdpkru", out("eax") old, in("ecx") 0, out("edx") _, options(nostack, preserves_flags))
        };
        set(old & !NO_ACCESS | (old & NO_ACCESS) << 1);
        body();
        return set(old);
    }
    body();
}

/// The answer is kept, as `cpuid` is slow in a virtual machine.
#[cfg(target_arch = "x86_64")]
fn has_keys() -> bool {
    use std::arch::x86_64::__cpuid_count as cpuid;
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
    const OSPKE: u32 = 1 << 4;
    /// Zero until it is known, and then two if there are keys.
    static ANSWER: AtomicU8 = AtomicU8::new(0);
    if ANSWER.load(Relaxed) == 0 {
        #[allow(unused_unsafe, reason = "older compilers need it")]
        // SAFETY: every x86-64 processor has the instruction.
        let has_keys = unsafe { cpuid(0, 0).eax >= 7 && cpuid(7, 0).ecx & OSPKE != 0 };
        ANSWER.store(1 + u8::from(has_keys), Relaxed);
    }
    ANSWER.load(Relaxed) == 2
}

/// A system call that leaves `errno` alone, and passes through no hook that a profiler has put on the C library.
/// An error is its negated number.
///
/// # Safety
///
/// That of the call.
#[inline(always)]
pub(super) unsafe fn system_call<const N: usize>(number: c_long, arguments: [u64; N]) -> i64 {
    let [a, b, c, d, e, f] = std::array::from_fn(|index| *arguments.get(index).unwrap_or(&0));
    let result;
    // SAFETY: the caller's promise. The kernel changes no register but those named.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0",
            in("x8") number,
            inlateout("x0") a => result,
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f,
            options(nostack),
        );
    }
    result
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

/// The address of a symbol that the program may lack, or zero. `dlsym` would take the loader's lock, and may allocate.
macro_rules! weak {
    ($name:literal) => {{
        let address: u64;
        // SAFETY: this loads an entry of the GOT.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!(
                concat!(".weak ", $name),
                concat!("mov {0}, [rip + ", $name, "@GOTPCREL]"),
                out(reg) address,
                options(pure, nomem, nostack, preserves_flags),
            );
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!(
                concat!(".weak ", $name),
                concat!("adrp {0}, :got:", $name),
                concat!("ldr {0}, [{0}, :got_lo12:", $name, "]"),
                out(reg) address,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        address
    }};
}
pub(super) use weak;
