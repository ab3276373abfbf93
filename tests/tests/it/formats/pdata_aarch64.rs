//! What the stepped programs do not have: rare codes, older packed forms and damage.

use unspool::{Arch, Module};

use super::{BASE, CODE, is_damaged, rule_after_call, rule_at, words};

const XDATA: u32 = 0x8000;
const END: u8 = 0xe4;
const LENGTH: u32 = 32;
const BODY: u64 = 4 * 16;

fn module(data: u32, xdata: Vec<u8>, code: &[u32]) -> Module {
    Module::builder(Arch::Aarch64)
        .code(CODE, words(code))
        .pdata(BASE, words(&[0x1000, data]))
        .xdata(BASE + u64::from(XDATA), xdata)
        .build()
}

/// A function with a record, whose header has its counts in a word of their own.
fn recorded(epilogues: &[(u32, u32)], codes: &[u8]) -> Module {
    let counts = epilogues.len() as u32 | (codes.len() as u32).div_ceil(4) << 16;
    let scopes = epilogues.iter().map(|(start, index)| start | index << 22);
    let header: Vec<u32> = [LENGTH, counts].into_iter().chain(scopes).collect();
    module(XDATA, [&words(&header), codes, &[END; 3]].concat(), &[])
}

fn packed(general: u32, homes: u32, chain: u32, size: u32, first: u32) -> Module {
    let data = 1 | LENGTH << 2 | general << 16 | homes << 20 | chain << 21 | (size / 16) << 23;
    module(data, Vec::new(), &[first])
}

#[test]
fn each_of_several_epilogues_has_its_codes() {
    // sub sp, sp, 32; stp x29, x30, [sp, 16]. The second epilogue has only the `add`.
    let module = recorded(&[(10, 0), (20, 1)], &[0x42, 0x02, END]);
    let (body, leaving) = ("cfa=sp+32 ra=[cfa-8] x29=[cfa-16]", "cfa=sp+32 ra=x30");
    let rules = [0, 1, 2, 10, 11, 12, 13, 20, 21, 22].map(|index| rule_at(&module, 4 * index));
    let gone = "cfa=sp+0 ra=x30";
    assert_eq!(
        rules,
        [
            gone, leaving, body, body, leaving, gone, body, leaving, gone, body
        ]
    );
    assert_eq!(rule_after_call(&module, 4 * 12), leaving);
}

#[test]
fn any_register_may_be_saved() {
    // stp q6, q7, [sp, -64]!; str x9, [sp, -16]!; str x30, [sp, 8]; stp x2, x3, [sp, 48]
    let codes = [
        0xe7, 0x42, 0x03, 0xe7, 0x1e, 0x01, 0xe7, 0x29, 0x00, 0xe7, 0x66, 0x83, END,
    ];
    assert_eq!(
        rule_at(&recorded(&[], &codes), BODY),
        "cfa=sp+80 ra=[cfa-72] x2=[cfa-32] x3=[cfa-24] x9=[cfa-80]"
    );
}

#[test]
fn what_is_saved_after_the_frame_pointer_is_found_from_sp() {
    // stp x29, x30, [sp, -16]!; mov x29, sp; str x19, [sp, -16]!
    let module = recorded(&[], &[0xd4, 0x01, 0xe1, 0x81, END]);
    assert_eq!(
        rule_at(&module, BODY),
        "cfa=x29+16 ra=[cfa-8] x19=[sp+0] x29=[cfa-16]"
    );
}

#[test]
fn a_context_gives_the_interrupted_registers() {
    let rule = |code| rule_at(&recorded(&[], &[0x01, code, END]), BODY);
    assert_eq!(rule(0xe9), "interrupted: cfa=sp+16 ra=[cfa+8] sp=[cfa+0]");
    assert!(rule(0xea).starts_with("interrupted: cfa=sp+16 ra=[cfa+264] x0=[cfa+8] "));
    assert!(rule(0xea).ends_with(" x29=[cfa+240] x30=[cfa+248] sp=[cfa+256]"));
    assert!(rule(0xeb).ends_with(" x29=[cfa+160] x30=[cfa+288] sp=[cfa+152]"));
    // It stands for no instruction, so the prologue is one long.
    let first = rule_at(&recorded(&[], &[0x01, 0xe9, END]), 0);
    assert_eq!(first, "interrupted: cfa=sp+0 ra=[cfa+8] sp=[cfa+0]");
}

#[test]
fn the_code_tells_how_x19_and_lr_were_stored() {
    let (push, subtract) = (0xa9bf_7bf3, 0xd100_43ff);
    let saved = "cfa=sp+16 ra=[cfa-8] x19=[cfa-16]";
    assert_eq!(rule_at(&packed(1, 0, 1, 16, push), 4), saved);
    assert_eq!(
        rule_at(&packed(1, 0, 1, 16, subtract), 4),
        "cfa=sp+16 ra=x30"
    );
    assert_eq!(rule_at(&packed(1, 0, 1, 16, subtract), 8), saved);
}

#[test]
fn the_code_tells_whether_the_prologue_homes_the_arguments() {
    let (push, subtract) = (0xa9bc_07e0, 0xd101_83ff);
    let rules = |first| [4, 20].map(|offset| rule_at(&packed(0, 1, 0, 96, first), offset));
    assert_eq!(rules(push), ["cfa=sp+64 ra=x30", "cfa=sp+96 ra=x30"]);
    assert_eq!(rules(subtract), ["cfa=sp+96 ra=x30"; 2]);
}

#[test]
fn damaged_and_unknown_data_gives_no_rule() {
    for module in [
        recorded(&[], &[0xe8, END]),
        recorded(&[], &[0xdf, 1, END]),
        recorded(&[(16, 900)], &[END]),
        module(XDATA, Vec::new(), &[]),
        module(XDATA, words(&[LENGTH | 1 << 18 | 1 << 27, 0]), &[]),
        module(3 | LENGTH << 2, Vec::new(), &[]),
        packed(10, 0, 0, 16, 0),
    ] {
        assert!(is_damaged(rule_at(&module, BODY)));
    }
}
