//! 32-bit ARM, as "DWARF for the Arm Architecture" numbers it.

use super::bits::{half_before, word_before};
use super::{Facts, FrameRecord};

pub(super) const FACTS: Facts = Facts {
    word: 4,
    sp: 13,
    fp: 7,
    lr: Some(14),
    exception: u8::MAX,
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
    call_target: None,
};

fn follows_call(code: &[u8], address: u64) -> bool {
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
