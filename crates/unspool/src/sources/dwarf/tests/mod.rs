//! Walks over small hand-made tables.

mod build;
mod limits;
mod oracle;

use alloc::vec;
use alloc::vec::Vec;

use gimli::constants::*;

use super::program::MAX_REMEMBERED_STATES;
use crate::{End, Method, Options};
use build::{CALLEE, EhFrame, MIDDLE, Program, RBP, RBX, ROOT, RSP, SP, Thread};

const RA: u8 = 16;
const GARBAGE: u64 = 0xdead_0000;

/// The walk from a function with this CFI, called by the root.
fn walk(program: Program, stack: &[u64]) -> (Vec<u64>, End) {
    Thread::new(EhFrame::new().function(CALLEE, program), stack).walk()
}

fn complete() -> (Vec<u64>, End) {
    (vec![CALLEE + 8, ROOT + 8], End::Root)
}

fn cut(end: End) -> (Vec<u64>, End) {
    (vec![CALLEE + 8], end)
}

#[test]
fn the_row_is_the_last_that_starts_at_or_before_the_pc() {
    let program = Program::new().advance(8).frame(16).advance(1).frame(24);
    assert_eq!(walk(program, &[GARBAGE, ROOT + 8]), complete());
}

#[test]
fn remembered_states_nest_up_to_the_limit() {
    let nested = |depth| {
        let enter = |program: Program, _| program.op(DW_CFA_remember_state).frame(64);
        let program = (0..depth).fold(Program::new().frame(16), enter);
        (0..depth).fold(program, |program, _| program.op(DW_CFA_restore_state))
    };
    let stack = [GARBAGE, ROOT + 8];
    assert_eq!(walk(nested(MAX_REMEMBERED_STATES), &stack), complete());
    assert_eq!(
        walk(nested(MAX_REMEMBERED_STATES + 1), &stack),
        cut(End::BadUnwindInfo)
    );
}

#[test]
fn an_expression_that_loops_is_stopped() {
    let program = Program::new().cfa_expression(&[DW_OP_skip.0, 0xfd, 0xff]);
    assert_eq!(walk(program, &[ROOT + 8]), cut(End::BadUnwindInfo));
}

#[test]
fn an_expression_has_room_for_32_values() {
    let with_values = |count: usize| {
        let mut code = vec![DW_OP_lit0.0; count - 1];
        code.extend([DW_OP_breg7.0, 8]);
        walk(Program::new().cfa_expression(&code), &[ROOT + 8])
    };
    assert_eq!(with_values(32), complete());
    assert_eq!(with_values(33), cut(End::BadUnwindInfo));
}

#[test]
fn the_cfa_may_be_read_from_the_stack() {
    let code = [DW_OP_breg7.0, 0, DW_OP_deref.0, DW_OP_plus_uconst.0, 8];
    let program = Program::new().cfa_expression(&code);
    assert_eq!(walk(program, &[SP + 16, GARBAGE, ROOT + 8]), complete());
}

#[test]
fn a_register_that_the_fast_path_skips_is_recovered() {
    let callee = Program::new().frame(16).saved(RBX, -16);
    let middle = Program::new().cfa(RBX, 8);
    let tables = EhFrame::new()
        .function(CALLEE, callee)
        .function(MIDDLE, middle);
    let thread = Thread::new(tables, &[SP + 24, MIDDLE + 8, GARBAGE, ROOT + 8]);
    assert_eq!(
        thread.with(RBX, GARBAGE).walk(),
        (vec![CALLEE + 8, MIDDLE + 8, ROOT + 8], End::Root)
    );
}

#[test]
fn a_slot_below_sp_was_popped_unless_it_is_in_the_red_zone() {
    let through = |callee: Program| {
        let tables = EhFrame::new()
            .function(CALLEE, callee)
            .function(MIDDLE, Program::new().cfa(RBP, 8));
        Thread::new(tables, &[MIDDLE + 8, ROOT + 8])
            .with(RBP, SP + 8)
            .walk()
    };
    let popped = Program::new().frame(16).saved(RBP, -16).advance(1).frame(8);
    assert_eq!(
        through(popped),
        (vec![CALLEE + 8, MIDDLE + 8, ROOT + 8], End::Root)
    );
    let red_zone = Program::new().saved(RBP, -16);
    assert_eq!(
        through(red_zone),
        (vec![CALLEE + 8, MIDDLE + 8], End::RegisterMissing)
    );
}

#[test]
fn the_return_address_and_sp_may_be_in_registers() {
    let program = Program::new().in_register(RA, RBX).in_register(RSP, RBP);
    let thread = Thread::new(EhFrame::new().function(CALLEE, program), &[]);
    assert_eq!(
        thread.with(RBX, ROOT + 8).with(RBP, SP + 64).walk(),
        complete()
    );
}

#[test]
fn each_impossible_caller_has_its_end_and_adds_no_frame() {
    assert_eq!(walk(Program::new(), &[]), cut(End::SnapshotExhausted));
    assert_eq!(walk(Program::new(), &[GARBAGE]), cut(End::Unmapped));
    assert_eq!(walk(Program::new(), &[0]), cut(End::Unmapped));
    assert_eq!(
        walk(Program::new().cfa(RBX, 8), &[ROOT + 8]),
        cut(End::RegisterMissing)
    );
    assert_eq!(
        walk(Program::new().op(DwCfa(0x3f)), &[ROOT + 8]),
        cut(End::BadUnwindInfo)
    );
    let sinking = EhFrame::new().function(CALLEE, Program::new().cfa(RBP, 0).in_register(RA, RBX));
    let thread = Thread::new(sinking, &[])
        .with(RBP, SP - 8)
        .with(RBX, ROOT + 8);
    assert_eq!(thread.walk(), cut(End::NoProgress));
    assert_eq!(
        Thread::new(EhFrame::new(), &[ROOT + 8]).walk(),
        cut(End::NoUnwindInfo)
    );
}

#[test]
fn a_damaged_entry_costs_only_itself() {
    let whole = EhFrame::new().function(MIDDLE, Program::new());
    let start = EhFrame::new().len();
    for at in start..start + 8 {
        for with_header in [false, true] {
            let tables = whole.clone().function(CALLEE, Program::new()).damage(at);
            let thread = Thread::new(tables.with_header(with_header), &[ROOT + 8]);
            assert_eq!(thread.walk(), complete(), "byte {at}");
        }
    }
}

#[test]
fn empty_and_nested_entries_do_not_hide_the_one_around_them() {
    for with_header in [false, true] {
        let tables = EhFrame::new()
            .function(CALLEE, Program::new())
            .entry(CALLEE + 2..CALLEE + 4, Program::new().frame(64))
            .entry(CALLEE + 8..CALLEE + 8, Program::new().frame(64));
        assert_eq!(
            Thread::new(tables.with_header(with_header), &[ROOT + 8]).walk(),
            complete()
        );
    }
}

#[test]
fn a_row_that_was_kept_does_not_answer_for_an_entry_inside_it() {
    let tables = EhFrame::new()
        .function(CALLEE, Program::new())
        .entry(CALLEE + 64..CALLEE + 96, Program::new().frame(16));
    let thread = Thread::new(tables, &[ROOT + 8, ROOT + 16]);
    let callers = thread.walk_each(Options::new(), &[8, 70, 100, 80].map(|at| CALLEE + at));
    let callers: Vec<_> = callers
        .iter()
        .map(|(frames, _)| frames[1].address() - ROOT)
        .collect();
    assert_eq!(callers, [8, 16, 8, 16]);
}

#[test]
fn the_depth_limit_is_an_end_only_when_a_frame_is_left_out() {
    let mut stack = vec![CALLEE + 16; 4094];
    stack.push(ROOT + 8);
    let depth = |stack: &[u64]| {
        let (frames, end) = walk(Program::new(), stack);
        (frames.len(), end)
    };
    assert_eq!(depth(&stack), (4096, End::Root));
    stack.insert(0, CALLEE + 16);
    assert_eq!(depth(&stack), (4096, End::DepthLimit));
}

#[test]
fn frames_say_how_they_were_found() {
    let thread = Thread::new(EhFrame::new().function(CALLEE, Program::new()), &[ROOT + 8]);
    let (frames, _) = thread.walk_each(Options::new(), &[CALLEE]).remove(0);
    let told: Vec<_> = frames
        .iter()
        .map(|f| (f.method(), f.lookup_address(), f.stack_pointer()))
        .collect();
    assert_eq!(
        told,
        [
            (Method::Sampled, CALLEE, Some(SP)),
            (Method::Cfi, ROOT + 7, Some(SP + 8))
        ]
    );
}

#[test]
fn the_hot_types_stay_small() {
    assert_eq!(size_of::<crate::Frame>(), 24);
    assert_eq!(size_of::<crate::rule::Recover>(), 8);
}

#[test]
fn a_long_program_gives_the_same_rows_in_any_order_of_addresses() {
    const ROWS: u64 = 900;
    let words = |row: u64| 1 + row * 7 % 15;
    let program = (0..ROWS).fold(Program::new(), |program, row| match row % 50 {
        20 => program
            .frame(8 * words(row) as u8)
            .op(DW_CFA_remember_state)
            .advance(2),
        30 => program
            .op(DW_CFA_restore_state)
            .frame(8 * words(row) as u8)
            .advance(2),
        _ => program.frame(8 * words(row) as u8).advance(2),
    });
    let thread = Thread::new(
        EhFrame::new().entry(CALLEE..CALLEE + 2 * ROWS, program),
        &[ROOT + 8; 16],
    );
    let offsets = (0..2 * ROWS).map(|index| index * 1013 % (2 * ROWS));
    let pcs: Vec<u64> = offsets.map(|offset| CALLEE + offset).collect();
    for (pc, (frames, _)) in pcs.iter().zip(thread.walk_each(Options::new(), &pcs)) {
        assert_eq!(
            frames[1].stack_pointer(),
            Some(SP + 8 * words((pc - CALLEE) / 2)),
            "at {pc:#x}"
        );
    }
}
