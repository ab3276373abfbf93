//! 64-bit RISC-V, as its ELF psABI numbers it.

use super::bits::{half_before, word_before};
use super::{Facts, FrameRecord, Stack, signal};
use crate::CodeAddress;
use crate::module::Image;
use crate::rule::Rule;

pub(super) static FACTS: Facts = Facts {
    word: 8,
    sp: 2,
    fp: 8,
    lr: Some(1),
    pc: None,
    signature_bits: 0,
    state_bits: 0,
    names: &[
        "zero", "ra", "sp", "gp", "tp", "t0", "t1", "t2", "s0", "s1", "a0", "a1", "a2", "a3", "a4",
        "a5", "a6", "a7", "s2", "s3", "s4", "s5", "s6", "s7", "s8", "s9", "s10", "s11", "t3", "t4",
        "t5", "t6",
    ],
    frame_record: Some(FrameRecord {
        register: 8,
        cfa: 0,
        return_address: -8,
        fp: -16,
    }),
    follows_call,
    signal_trampoline,
    signal_frame: Some(signal_frame),
};

fn follows_call(image: Image<'_>, address: u64) -> bool {
    let code = image.code_before(address);
    // `jal` and `jalr` that link in ra or, for millicode, in t0. Then `c.jalr`.
    let long =
        |word: u32| matches!(word & 0xfff, 0x0ef | 0x2ef) || matches!(word & 0x7fff, 0x0e7 | 0x2e7);
    let short = |half: u32| half & 0xf07f == 0x9002 && half != 0x9002;
    address.is_multiple_of(2)
        && (half_before(code, 0).is_none_or(short) || word_before(code, 0).is_some_and(long))
}

/// `li a7, 139; ecall`
const SIGRETURN: &[u8] = &[0x93, 0x08, 0xb0, 0x08, 0x73, 0x00, 0x00, 0x00];
/// The `lpad 0` that goes before it in a kernel with control-flow integrity.
const LANDING_PAD: &[u8] = &[0x17, 0x00, 0x00, 0x00];
/// Where the kernel's `rt_sigframe` has the pc, in the place of x0, and then x1 to x31.
const SAVED: i32 = 304;

fn signal_rule() -> Rule {
    signal::rule(FACTS.sp, 8, SAVED, 32, SAVED)
}

fn signal_trampoline(image: Image<'_>, address: CodeAddress) -> Option<Rule> {
    let (CodeAddress::Exact(start) | CodeAddress::Return(start)) = address;
    let padded = image.code(start).strip_prefix(LANDING_PAD);
    let found = padded.is_some_and(|code| code.starts_with(SIGRETURN))
        || signal::in_trampoline(image, address, SIGRETURN, 4);
    found.then(signal_rule)
}

fn signal_frame(stack: &Stack<'_>) -> Option<Rule> {
    /// The magic number of the vector state that may extend the frame, and its place.
    const VECTOR: (u32, u64) = (0x5346_5457, 1080);
    // The frame lies just below the interrupted sp, or at the top of the stack that `uc_stack` names.
    // With its alignment it takes 1,088 bytes or a few more, and QEMU's is a little smaller.
    let fits_under = |top: u64| (816..1104).contains(&top.wrapping_sub(stack.sp));
    let placed = fits_under(stack.word(SAVED as u64 + 16)?)
        || fits_under(stack.word(144)?.wrapping_add(stack.word(160)?))
        || stack.word(VECTOR.1)? as u32 == VECTOR.0;
    (placed && stack.has_rt_header()).then(signal_rule)
}
