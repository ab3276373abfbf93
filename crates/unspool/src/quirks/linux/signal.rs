//! Signal frames.
//!
//! A handler returns to a trampoline that calls `sigreturn`, with the interrupted registers on the
//! stack. The kernel's trampolines, and those of some C libraries, have no CFI, or CFI that leaves the
//! registers out, so the walk would end there. They are known by their code or, where that cannot be
//! read, by what the frame holds. Test: `signal_frames_are_crossed`, and `signal_frame` in `emulated`.

use crate::Arch;
use crate::arch::bits::{half, word};
use crate::rule::{Cfa, CodeAddress, EnteredBy, Memory, Recover, Registers, Rule, read_integer};
use crate::sources::Image;

/// Instructions, each with the distance from sp to the saved registers before it runs.
type Trampoline = &'static [(&'static [u8], i32)];

/// Where the `rt_sigframe` of each architecture has the registers, and the two frames without a `siginfo_t`.
const X86_64: i32 = 40;
const X86: i32 = 160;
const AARCH64: i32 = 312;
const ARM: i32 = 160;
const RISCV64: i32 = 304;
const X86_PLAIN: i32 = 4;
const ARM_PLAIN: i32 = 32;

/// Each loads the number of `rt_sigreturn` or `sigreturn`, and makes the system call.
#[rustfmt::skip]
fn trampolines(arch: Arch) -> &'static [Trampoline] {
    match arch {
        Arch::X86_64 => &[
            &[(b"\x48\xc7\xc0\x0f\0\0\0", X86_64), (b"\x0f\x05", X86_64)],
            &[(b"\xb8\x0f\0\0\0", X86_64), (b"\x0f\x05", X86_64)],
        ],
        Arch::X86 => &[
            // It first pops the signal's number.
            &[(b"\x58", X86_PLAIN), (b"\xb8\x77\0\0\0", 0), (b"\xcd\x80", 0)],
            &[(b"\xb8\xad\0\0\0", X86), (b"\xcd\x80", X86)],
        ],
        Arch::Aarch64 => &[&[(b"\x68\x11\x80\xd2", AARCH64), (b"\x01\0\0\xd4", AARCH64)]],
        // The C libraries' and the kernels' in Thumb-2, Thumb and ARM. The kernels also put the number in the
        // `svc`, for the old ABI (arch/arm/kernel/sigreturn_codes.S, arch/arm64/kernel/sigreturn32.S).
        Arch::Arm => &[
            &[(b"\x4f\xf0\x77\x07", ARM_PLAIN), (b"\0\xdf", ARM_PLAIN)],
            &[(b"\x77\x27", ARM_PLAIN), (b"\0\xdf", ARM_PLAIN)],
            &[(b"\x77\x27", ARM_PLAIN), (b"\x77\xdf", ARM_PLAIN)],
            &[(b"\x77\x70\xa0\xe3", ARM_PLAIN), (b"\0\0\0\xef", ARM_PLAIN)],
            &[(b"\x77\x70\xa0\xe3", ARM_PLAIN), (b"\x77\0\0\xef", ARM_PLAIN)],
            &[(b"\x77\x70\xa0\xe3", ARM_PLAIN), (b"\x77\0\x90\xef", ARM_PLAIN)],
            &[(b"\x4f\xf0\xad\x07", ARM), (b"\0\xdf", ARM)],
            &[(b"\xad\x27", ARM), (b"\0\xdf", ARM)],
            &[(b"\xad\x27", ARM), (b"\xad\xdf", ARM)],
            &[(b"\xad\x70\xa0\xe3", ARM), (b"\0\0\0\xef", ARM)],
            &[(b"\xad\x70\xa0\xe3", ARM), (b"\xad\0\0\xef", ARM)],
            &[(b"\xad\x70\xa0\xe3", ARM), (b"\xad\0\x90\xef", ARM)],
        ],
        Arch::Riscv64 => &[
            &[(b"\x93\x08\xb0\x08", RISCV64), (b"\x73\0\0\0", RISCV64)],
            // A kernel with control-flow integrity begins with `lpad 0`.
            &[(b"\x17\0\0\0", RISCV64), (b"\x93\x08\xb0\x08", RISCV64), (b"\x73\0\0\0", RISCV64)],
        ],
    }
}

/// The rule for registers that lie `distance` above sp, in the order of the kernel's `struct sigcontext`.
fn rule(arch: Arch, distance: i32) -> Rule {
    let facts = arch.facts();
    // The words of the pc and then of each register, by DWARF number.
    let (pc, words): (i32, &mut dyn Iterator<Item = i32>) = match arch {
        Arch::X86_64 => (
            16,
            &mut [13, 12, 14, 11, 9, 8, 10, 15].into_iter().chain(0..8),
        ),
        Arch::X86 => (14, &mut (4..12).rev()),
        Arch::Aarch64 => (32, &mut (0..32)),
        Arch::Arm => (15, &mut (0..15)),
        Arch::Riscv64 => (0, &mut (0..32)),
    };
    let slot = |word: i32| Recover::AtRegister {
        register: facts.sp,
        offset: distance + word * i32::from(facts.word),
    };
    let mut rule = Rule::at_entry(facts);
    (rule.return_address, rule.entered_by) = (slot(pc), EnteredBy::Signal);
    rule.registers
        .iter_mut()
        .zip(words)
        .for_each(|(recover, word)| *recover = slot(word));
    let saved_sp = core::mem::replace(&mut rule.registers[usize::from(facts.sp)], Recover::Same);
    if let Recover::AtRegister { register, offset } = saved_sp {
        rule.cfa = Cfa::Deref {
            register,
            offset,
            add: 0,
        };
    }
    rule
}

/// The rule at a module address, if the code there is a trampoline.
pub(crate) fn trampoline_rule(image: Image<'_>, address: CodeAddress) -> Option<Rule> {
    let pc = address.address() & !image.arch().facts().state_bits;
    let distance = trampolines(image.arch()).iter().find_map(|trampoline| {
        // A handler returns to the first instruction, and a sample lands on any.
        let mut start = pc;
        for &(bytes, distance) in *trampoline {
            if starts_at(image, start, trampoline) {
                return Some(distance);
            }
            start = address
                .is_exact()
                .then_some(start.wrapping_sub(bytes.len() as u64))?;
        }
        // A sample taken inside the system call has the pc after it. Unless a function may begin there,
        // it is still in the trampoline.
        (starts_at(image, start, trampoline) && is_padding(image, pc))
            .then_some(trampoline.last()?.1)
    })?;
    Some(rule(image.arch(), distance))
}

fn starts_at(image: Image<'_>, start: u64, trampoline: Trampoline) -> bool {
    let mut instructions = trampoline.iter();
    let rest = instructions.try_fold(image.code(start), |code, (bytes, _)| {
        code.strip_prefix(*bytes)
    });
    rest.is_some()
}

/// Whether the code at `address` is what linkers and the vdso put between functions.
fn is_padding(image: Image<'_>, address: u64) -> bool {
    let code = image.code(address);
    match image.arch().is_x86() {
        true => matches!(code, [0x90 | 0xcc | 0xcd | 0x0f | 0x66, ..]),
        false => matches!(half(code), None | Some(0 | 0xbf00)) || word(code) == Some(0xd503_201f),
    }
}

/// Whether `pc` follows a trampoline's system call. Only the stack can tell whether the thread is still in
/// that call, or at the start of the next function.
pub(in crate::quirks) fn is_just_past_trampoline(image: Image<'_>, pc: u64) -> bool {
    !image.arch().is_x86() && ends_at(image, pc)
}

pub(super) fn ends_at(image: Image<'_>, address: u64) -> bool {
    let before = image.code_before(address);
    let ends_here = |trampoline: &Trampoline| {
        let mut instructions = trampoline.iter().rev();
        instructions
            .try_fold(before, |code, (bytes, _)| code.strip_suffix(*bytes))
            .is_some()
    };
    trampolines(image.arch()).iter().any(ends_here)
}

/// Whether a trampoline may lie in memory that a recording lacks: the vdso, or ARM's signal page. On
/// x86-64 it is always in the C library.
pub(in crate::quirks) fn is_known_by_contents(arch: Arch) -> bool {
    arch != Arch::X86_64
}

/// The rule for the signal frame at sp, if the stack shows that there is one.
pub(in crate::quirks) fn frame_rule(
    registers: &Registers,
    is_exact: bool,
    memory: &dyn Memory,
) -> Option<Rule> {
    /// A trampoline's length, with a landing pad.
    const TRAMPOLINE: u64 = 12;
    let (arch, sp, facts) = (registers.arch(), registers.sp(), registers.arch().facts());
    let read =
        |offset: i32| read_integer(memory, sp.wrapping_add_signed(offset.into()), facts.word);
    let distance = saved_registers(arch, sp, read)?;
    // A handler that has no frame has the same sp, but has not yet gone where its link register points.
    let link = facts
        .lr
        .and_then(|lr| registers.slot(lr))
        .filter(|_| is_exact);
    let link = link.map(|link| link & registers.address_bits() & !facts.state_bits);
    link.is_none_or(|link| registers.pc().wrapping_sub(link) <= TRAMPOLINE)
        .then(|| rule(arch, distance))
}

/// The distance from sp to the registers, if the words that `read` gives at offsets from sp are a signal frame.
fn saved_registers(arch: Arch, sp: u64, read: impl Fn(i32) -> Option<u64>) -> Option<i32> {
    // Every `rt_sigframe` begins with 128 bytes for a `siginfo_t`, which only `SA_SIGINFO` has filled
    // in, then a `ucontext_t` that has no flags and no link.
    let has_header = || read(128) == Some(0) && read(128 + i32::from(arch.facts().word)) == Some(0);
    match arch {
        Arch::X86_64 => None,
        Arch::X86 => {
            /// The code and data selectors of a user process under a 64-bit kernel and a 32-bit one.
            const SELECTORS: [(u64, u64); 2] = [(0x23, 0x2b), (0x73, 0x7b)];
            let has_selectors = |context: &i32| {
                let selector = |offset| read(context + offset).map(|word| word & 0xffff);
                let (code, data) = (selector(60), [8, 12, 72].map(selector));
                SELECTORS
                    .iter()
                    .any(|&(cs, ds)| code == Some(cs) && data == [Some(ds); 3])
            };
            read(0).filter(|signal| (1..=64).contains(signal))?;
            [X86_PLAIN, X86].into_iter().find(has_selectors)
        }
        Arch::Aarch64 => {
            /// The magic number and size of the `fpsimd_context` that follows the registers.
            const FPSIMD: u64 = 528 << 32 | 0x4650_8001;
            (has_header() && read(592) == Some(FPSIMD)).then_some(AARCH64)
        }
        Arch::Arm => {
            /// The `uc_flags` of a frame without a `siginfo_t`.
            const PLAIN: u64 = 0x5ac3_c35a;
            /// The magic number of the `vfp_sigframe` that ends a `ucontext_t`.
            const VFP: u64 = 0x5646_5001;
            match read(0) {
                Some(PLAIN) => Some(ARM_PLAIN),
                _ => (has_header() && read(128 + 232) == Some(VFP)).then_some(ARM),
            }
        }
        Arch::Riscv64 => {
            /// The magic number of the vector state that may extend the frame, and its place.
            const VECTOR: (u32, i32) = (0x5346_5457, 1080);
            // The frame lies just below the interrupted sp, or at the top of the stack that `uc_stack` names.
            // With its alignment it takes 1,088 bytes or a few more, and QEMU's is a little smaller.
            let fits_under = |top: u64| (816..1104).contains(&top.wrapping_sub(sp));
            let is_placed = fits_under(read(RISCV64 + 16)?)
                || fits_under(read(144)?.wrapping_add(read(160)?))
                || read(VECTOR.1)? as u32 == VECTOR.0;
            (is_placed && has_header()).then_some(RISCV64)
        }
    }
}
