//! 64-bit RISC-V, as its ELF psABI numbers it.

use super::bits::{half_before, word_before};
use super::{Facts, FrameRecord};

pub(super) const FACTS: Facts = Facts {
    word: 8,
    sp: 2,
    fp: 8,
    lr: Some(1),
    exception: 10,
    pc: None,
    signature_bits: 0,
    state_bits: 0,
    names: &[
        "zero", "ra", "sp", "gp", "tp", "t0", "t1", "t2", "s0", "s1", "a0", "a1", "a2", "a3", "a4",
        "a5", "a6", "a7", "s2", "s3", "s4", "s5", "s6", "s7", "s8", "s9", "s10", "s11", "t3", "t4",
        "t5", "t6", "vlenb",
    ],
    frame_record: Some(FrameRecord {
        register: 8,
        cfa: 0,
        return_address: -8,
        fp: -16,
    }),
    follows_call,
    call_target: None,
};

fn follows_call(code: &[u8], address: u64) -> bool {
    // `jal` and `jalr` that link in ra or, for millicode, in t0. Then `c.jalr`.
    let long =
        |word: u32| matches!(word & 0xfff, 0x0ef | 0x2ef) || matches!(word & 0x7fff, 0x0e7 | 0x2e7);
    let short = |half: u32| half & 0xf07f == 0x9002 && half != 0x9002;
    address.is_multiple_of(2)
        && (half_before(code, 0).is_none_or(short) || word_before(code, 0).is_some_and(long))
}
