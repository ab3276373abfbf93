//! 32-bit x86, as the System V psABI numbers it.

use super::{Facts, FrameRecord, x86_encoding};

pub(super) const FACTS: Facts = Facts {
    word: 4,
    sp: 4,
    fp: 5,
    lr: None,
    exception: 0,
    pc: Some(8),
    signature_bits: 0,
    state_bits: 0,
    names: &[
        "eax", "ecx", "edx", "ebx", "esp", "ebp", "esi", "edi", "eip",
    ],
    frame_record: Some(FrameRecord {
        register: 5,
        cfa: 8,
        return_address: -4,
        fp: -8,
    }),
    follows_call: x86_encoding::follows_call,
    call_target: Some(x86_encoding::call_target),
};
