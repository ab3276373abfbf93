//! x86-64, as the System V psABI numbers it.

use super::{Facts, FrameRecord, x86_encoding};

pub(super) const FACTS: Facts = Facts {
    word: 8,
    sp: 7,
    fp: 6,
    lr: None,
    exception: 0,
    pc: Some(16),
    signature_bits: 0,
    state_bits: 0,
    names: &[
        "rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", "r8", "r9", "r10", "r11", "r12",
        "r13", "r14", "r15", "rip",
    ],
    frame_record: Some(FrameRecord {
        register: 6,
        cfa: 16,
        return_address: -8,
        fp: -16,
    }),
    follows_call: x86_encoding::follows_call,
    call_target: Some(x86_encoding::call_target),
};
