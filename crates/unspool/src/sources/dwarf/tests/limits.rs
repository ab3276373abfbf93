//! Each limit on CFI, from both sides.

use alloc::vec;

use gimli::constants::*;

use super::build::{CALLEE, EhFrame, Program, ROOT, Thread};
use super::{complete, cut, walk};
use crate::{End, Options};

const SP_PLUS_8: [u8; 2] = [DW_OP_breg7.0, 8];

#[test]
fn an_expression_may_run_a_thousand_operations() {
    let with_operations = |count: usize| {
        let code = [&vec![DW_OP_nop.0; count - 1][..], &SP_PLUS_8].concat();
        walk(Program::new().cfa_expression(&code), &[ROOT + 8])
    };
    assert_eq!(with_operations(1000), complete());
    assert_eq!(with_operations(1001), cut(End::BadUnwindInfo));
}

#[test]
fn an_expression_may_have_65_535_bytes() {
    let with_bytes = |length: usize| {
        // Two jumps of 32,760 bytes each lead over the padding.
        let skip = |by: usize| {
            [
                &[DW_OP_skip.0][..],
                &(by as u16).to_le_bytes(),
                &vec![0; by],
            ]
            .concat()
        };
        let code = [skip(32_760), skip(length - 32_768), SP_PLUS_8.to_vec()].concat();
        assert_eq!(code.len(), length);
        walk(Program::new().cfa_expression(&code), &[ROOT + 8])
    };
    assert_eq!(with_bytes(65_535), complete());
    assert_eq!(with_bytes(65_536), cut(End::BadUnwindInfo));
}

#[test]
fn an_offset_must_be_under_two_gibibytes() {
    let with_frame = |size| {
        walk(
            Program::new().op(DW_CFA_def_cfa_offset).number(size),
            &[ROOT + 8],
        )
    };
    assert_eq!(with_frame((1 << 31) - 8), cut(End::SnapshotExhausted));
    assert_eq!(with_frame(1 << 31), cut(End::BadUnwindInfo));
}

#[test]
fn seven_nested_entries_do_not_hide_the_one_around_them() {
    let with_nested = |count| {
        let outer = EhFrame::new().entry(CALLEE - 32..CALLEE + 32, Program::new());
        let tables = (CALLEE - count..CALLEE)
            .fold(outer, |tables, at| tables.entry(at..at + 1, Program::new()));
        Thread::new(tables, &[ROOT + 8]).walk()
    };
    assert_eq!(with_nested(7), complete());
    assert_eq!(with_nested(8), cut(End::NoUnwindInfo));
}

#[test]
fn the_depth_is_clamped() {
    let depth = |frames| Options::new().max_depth(frames).max_depth;
    assert_eq!([0, 1 << 20, usize::MAX].map(depth), [1, 1 << 20, 1 << 20]);
}
