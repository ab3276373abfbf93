//! 32-bit ARM, as "DWARF for the Arm Architecture" numbers it.

use super::Facts;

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
    frame_record: None,
    follows_call: |_, _| true,
    signal_trampoline: |_, _| None,
};
