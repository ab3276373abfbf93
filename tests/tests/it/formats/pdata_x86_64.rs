//! What the stepped programs do not have: rare codes, damage and limits.

use unspool::{Arch, Module};

use super::{BASE, CODE, is_damaged, rule_after_call, rule_at, words};

const XDATA: u32 = 0x8000;
const NOP: u8 = 0x90;
const CHAINED: u8 = 4 << 3;

/// An `UNWIND_INFO`. `first` is its version and flags, and `frame` its frame register and offset.
fn info(first: u8, prologue: u8, frame: u8, codes: &[u8]) -> Vec<u8> {
    let mut bytes = [&[first, prologue, codes.len() as u8 / 2, frame], codes].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// One function of 64 bytes. With no `code`, the module has none.
fn module(code: &[u8], xdata: Vec<u8>) -> Module {
    let mut padded = code.to_vec();
    padded.resize(if code.is_empty() { 0 } else { 128 }, NOP);
    Module::builder(Arch::X86_64)
        .code(CODE, padded)
        .pdata(BASE, words(&[0x1000, 0x1040, XDATA]))
        .xdata(BASE + u64::from(XDATA), xdata)
        .build()
}

/// `push rbx` at 0 and `sub rsp, 32` at 1.
fn small_frame() -> Vec<u8> {
    info(1, 5, 0, &[5, 0x32, 1, 0x30])
}

#[test]
fn a_prologue_is_undone_as_far_as_it_has_run() {
    let module = module(&[NOP], small_frame());
    assert_eq!(rule_at(&module, 0), "cfa=rsp+8 ra=[cfa-8]");
    assert_eq!(rule_at(&module, 1), "cfa=rsp+16 ra=[cfa-8] rbx=[cfa-16]");
    assert_eq!(rule_at(&module, 5), "cfa=rsp+48 ra=[cfa-8] rbx=[cfa-16]");
}

#[test]
fn far_codes_have_32_bit_operands() {
    let (save, allocate) = ([9, 0x65, 8, 0, 0x10, 0], [4, 0x11, 0, 0, 0x20, 0]);
    let vector = [12, 0x69, 0, 0, 1, 0];
    let module = module(&[NOP], info(1, 12, 0, &[vector, save, allocate].concat()));
    assert_eq!(
        rule_at(&module, 20),
        "cfa=rsp+2097160 ra=[cfa-8] rsi=[cfa-1048576]"
    );
}

#[test]
fn what_is_pushed_after_the_frame_register_is_found_from_it() {
    // push rbp; mov rbp, rsp; push r12; sub rsp, 8
    let codes = [10, 0x02, 6, 0xc0, 4, 0x03, 1, 0x50];
    assert_eq!(
        rule_at(&module(&[NOP], info(1, 10, 5, &codes)), 20),
        "cfa=rbp+16 ra=[cfa-8] rbp=[cfa-16] r12=[cfa-24]"
    );
}

#[test]
fn dotnet_may_set_its_frame_register_far_above_sp() {
    let codes = [16, 0x0b, 0x40, 0, 0, 0, 8, 0x01, 0x80, 0, 1, 0x50];
    assert_eq!(
        rule_at(&module(&[NOP], info(1, 16, 0xf5, &codes)), 20),
        "cfa=rbp+16 ra=[cfa-8] rbp=[cfa-16]"
    );
}

#[test]
fn version_2_lists_its_epilogues_among_the_codes() {
    let module = module(&[NOP], info(2, 1, 0, &[2, 0x16, 0, 0x06, 1, 0x30]));
    assert_eq!(rule_at(&module, 9), "cfa=rsp+16 ra=[cfa-8] rbx=[cfa-16]");
}

#[test]
fn a_machine_frame_may_have_an_error_code() {
    let with = |code| rule_at(&module(&[NOP], info(1, 1, 0, &[1, 0x50, 0, code])), 9);
    assert_eq!(
        with(0x0a),
        "interrupted: cfa=rsp+16 ra=[cfa-8] rbp=[cfa-16] rsp=[cfa+16]"
    );
    assert_eq!(
        with(0x1a),
        "interrupted: cfa=rsp+24 ra=[cfa-8] rbp=[cfa-24] rsp=[cfa+16]"
    );
}

#[test]
fn only_a_jump_that_leaves_the_function_ends_an_epilogue() {
    let at_8 = |code: &[u8]| rule_at(&module(&[&[NOP; 8], code].concat(), small_frame()), 8);
    let (body, gone) = ("cfa=rsp+48 ra=[cfa-8] rbx=[cfa-16]", "cfa=rsp+8 ra=[cfa-8]");
    assert_eq!(at_8(&[0xeb, 8]), body);
    assert_eq!(at_8(&[0xeb, 0xfe]), body, "an endless loop");
    assert_eq!(at_8(&[0xff, 0xe0]), body, "a switch");
    assert_eq!(at_8(&[0xeb, 0xf6]), gone, "a tail call to itself");
    assert_eq!(at_8(&[0xe9, 0x50, 0, 0, 0]), gone);
    assert_eq!(at_8(&[0x49, 0xff, 0xe3]), gone);
    assert_eq!(at_8(&[0xff, 0x25, 0, 0, 0, 0]), gone);
    assert_eq!(
        at_8(&[0xc5, 0xf8, 0x77, 0xf2, 0xc3]),
        gone,
        "vzeroupper; bnd ret"
    );
    assert_eq!(
        at_8(&[0x41, 0x5f, 0xff, 0xe0]),
        "cfa=rsp+16 ra=[cfa-8] r15=[cfa-16]"
    );
}

#[test]
fn without_code_only_calls_and_leaves_have_a_rule() {
    let module = module(&[], small_frame());
    assert_eq!(
        rule_after_call(&module, 20),
        "cfa=rsp+48 ra=[cfa-8] rbx=[cfa-16]"
    );
    assert_eq!(rule_at(&module, 20), "no_unwind_info");
    assert_eq!(rule_at(&module, 0x40), "cfa=rsp+8 ra=[cfa-8]");
    assert_eq!(rule_after_call(&module, 0x48), "no_unwind_info");
}

#[test]
fn up_to_32_entries_are_chained() {
    let chain = |links: u32| {
        let link = |next| {
            [
                info(1 | CHAINED, 0, 0, &[]),
                words(&[0, 0, XDATA + 16 * next]),
            ]
            .concat()
        };
        let links: Vec<u8> = (1..=links).flat_map(link).collect();
        rule_at(&module(&[NOP], [links, small_frame()].concat()), 0)
    };
    assert_eq!(chain(31), "cfa=rsp+48 ra=[cfa-8] rbx=[cfa-16]");
    assert!(is_damaged(chain(32)));
}

#[test]
fn damaged_data_gives_no_rule() {
    for xdata in [
        Vec::new(),
        info(3, 0, 0, &[]),
        info(1, 0, 0, &[0, 0x0f]),
        info(1, 0, 0, &[0, 0x01]),
        info(1, 0, 0, &[0, 0x11, 0xff, 0xff, 0xff, 0xff]),
        small_frame()[..6].to_vec(),
    ] {
        assert!(
            is_damaged(rule_at(&module(&[NOP], xdata.clone()), 9)),
            "{xdata:x?}"
        );
    }
}
