//! 64-bit ARM, as "DWARF for the Arm 64-bit Architecture" numbers it.

use super::bits::{signed, word_before};
use super::{Facts, FrameRecord};

pub(super) const FACTS: Facts = Facts {
    word: 8,
    sp: 31,
    fp: 29,
    lr: Some(30),
    exception: 0,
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
    call_target: Some(call_target),
};

fn follows_call(code: &[u8], address: u64) -> bool {
    // `bl`, then `blr` with its authenticating forms.
    let is_call = |word: u32| word >> 26 == 0b100101 || word & 0xfeff_f000 == 0xd63f_0000;
    address.is_multiple_of(4) && word_before(code, 0).is_none_or(is_call)
}

pub(crate) fn call_target(code: &[u8], address: u64) -> Option<u64> {
    let call = word_before(code, 0).filter(|word| word >> 26 == 0b100101)?;
    Some(address.wrapping_add_signed(4 * i64::from(signed(call, 26)) - 4))
}
