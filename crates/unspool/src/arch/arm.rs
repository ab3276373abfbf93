//! 32-bit ARM, as "DWARF for the Arm Architecture" numbers it.

use super::bits::{half_before, word_before};
use super::{Facts, FrameRecord, Stack, signal};
use crate::CodeAddress;
use crate::module::Image;
use crate::rule::Rule;

pub(super) static FACTS: Facts = Facts {
    word: 4,
    sp: 13,
    fp: 7,
    lr: Some(14),
    pc: Some(15),
    signature_bits: 0,
    state_bits: 1,
    names: &[
        "r0", "r1", "r2", "r3", "r4", "r5", "r6", "r7", "r8", "r9", "r10", "r11", "r12", "sp",
        "lr", "pc",
    ],
    // The AAPCS record, in r11. Compiled Thumb code uses r7 instead, and has no fixed layout.
    frame_record: Some(FrameRecord {
        register: 11,
        cfa: 8,
        return_address: -4,
        fp: -8,
    }),
    follows_call,
    signal_trampoline,
    signal_frame: Some(signal_frame),
};

fn follows_call(image: Image<'_>, address: u64) -> bool {
    let code = image.code_before(address & !1);
    if address & 1 == 1 {
        // `blx` of a register, then `bl` and `blx` of an offset.
        let short = half_before(code, 0).is_none_or(|half| half & 0xff87 == 0x4780);
        return short || word_before(code, 0).is_some_and(|word| word & 0xc000_f800 == 0xc000_f000);
    }
    // `bl`, `blx` of an offset, `blx` of a register; or any jump that comes after `mov lr, pc`.
    let is_call = |word: u32| {
        word >> 24 & 15 == 0xb || word >> 24 == 0xfa || word & 0x0fff_fff0 == 0x012f_ff30
    };
    let linked = word_before(code, 4).is_some_and(|word| word & 0x0fff_ffff == 0x01a0_e00f);
    address.is_multiple_of(4) && (linked || word_before(code, 0).is_none_or(is_call))
}

/// The numbers of `sigreturn` and `rt_sigreturn`, and where the frame of each has r0 to r15.
const SIGRETURNS: [(u8, i32); 2] = [(119, 32), (173, 160)];

fn signal_rule(saved: i32) -> Rule {
    signal::rule(FACTS.sp, 4, saved, 15, saved + 15 * 4)
}

/// A C library's restorers, and the kernel's: the number into r7, then `svc`.
fn signal_trampoline(image: Image<'_>, address: CodeAddress) -> Option<Rule> {
    let holds = |code: &[u8], split| signal::in_trampoline(image, address, code, split);
    let (_, saved) = SIGRETURNS.into_iter().find(|&(number, _)| {
        holds(&[0x4f, 0xf0, number, 0x07, 0x00, 0xdf], 4)
            || holds(&[number, 0x27, 0x00, 0xdf], 2)
            || holds(&[number, 0x70, 0xa0, 0xe3, 0x00, 0x00, 0x00, 0xef], 4)
    })?;
    Some(signal_rule(saved))
}

fn signal_frame(stack: &Stack<'_>) -> Option<Rule> {
    /// The `uc_flags` of a frame without a `siginfo_t`.
    const PLAIN: u64 = 0x5ac3_c35a;
    /// The magic number of the `vfp_sigframe` that ends a `ucontext_t`.
    const VFP: u64 = 0x5646_5001;
    let [(_, plain), (_, rt)] = SIGRETURNS;
    if stack.word(0) == Some(PLAIN) {
        return Some(signal_rule(plain));
    }
    (stack.has_rt_header() && stack.word(128 + 232) == Some(VFP)).then(|| signal_rule(rt))
}
