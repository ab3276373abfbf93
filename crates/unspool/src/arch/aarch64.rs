//! 64-bit ARM, as "DWARF for the Arm 64-bit Architecture" numbers it.

use super::bits::word_before;
use super::{Facts, FrameRecord, Stack, signal};
use crate::CodeAddress;
use crate::module::Image;
use crate::rule::Rule;

pub(super) static FACTS: Facts = Facts {
    word: 8,
    sp: 31,
    fp: 29,
    lr: Some(30),
    pc: Some(32),
    signature_bits: !0 << 48,
    state_bits: 0,
    names: &[
        "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13",
        "x14", "x15", "x16", "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26",
        "x27", "x28", "x29", "x30", "sp", "vg",
    ],
    frame_record: Some(FrameRecord {
        register: 29,
        cfa: 16,
        return_address: -8,
        fp: -16,
    }),
    follows_call,
    signal_trampoline,
    signal_frame: Some(signal_frame),
};

fn follows_call(image: Image<'_>, address: u64) -> bool {
    // `bl`, then `blr` with its authenticating forms.
    let is_call = |word: u32| word >> 26 == 0b100101 || word & 0xfeff_f000 == 0xd63f_0000;
    address.is_multiple_of(4) && word_before(image.code_before(address), 0).is_none_or(is_call)
}

/// `mov x8, #139; svc #0`
const SIGRETURN: &[u8] = &[0x68, 0x11, 0x80, 0xd2, 0x01, 0x00, 0x00, 0xd4];
/// Where the kernel's `rt_sigframe` has x0 to x30, sp and pc.
const SAVED: i32 = 312;

fn signal_rule() -> Rule {
    signal::rule(FACTS.sp, 8, SAVED, 32, SAVED + 32 * 8)
}

fn signal_trampoline(image: Image<'_>, address: CodeAddress) -> Option<Rule> {
    signal::in_trampoline(image, address, SIGRETURN, 4).then(signal_rule)
}

fn signal_frame(stack: &Stack<'_>) -> Option<Rule> {
    /// The magic number and size of the `fpsimd_context` that follows the registers.
    const FPSIMD: u64 = 528 << 32 | 0x4650_8001;
    (stack.has_rt_header() && stack.word(592) == Some(FPSIMD)).then(signal_rule)
}
