//! 64-bit RISC-V, as its ELF psABI numbers it.

use super::{Facts, FrameRecord};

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
        cfa: 0,
        return_address: -8,
        fp: -16,
    }),
    follows_call: |_, _| true,
    signal_trampoline: |_, _| None,
};
