//! What the stepped programs do not have: regular pages, a page's own encodings, and damage.

use unspool::{AddressSpace, Arch, Module, Registers, Snapshot, Unwinder};

use super::{BASE, CODE, is_damaged, rule_after_call, rule_at, words};

const X86_64_FRAMED: u32 = 1 << 24;
const AARCH64_FRAMED: u32 = 4 << 24;

/// A section with a regular page for the first function, and a compressed one for the other two.
/// Those have a common encoding and one of the page's own. Each function has 64 bytes.
fn section([regular, common, own]: [u32; 3]) -> Vec<u8> {
    let header = [1, 28, 1, 0, 0, 32, 3];
    let index = [0x1000, 68, 0, 0x1040, 84, 0, 0x10c0, 0, 0];
    let pages = [
        2,
        8 | 1 << 16,
        0x1000,
        regular,
        3,
        12 | 2 << 16,
        20 | 1 << 16,
        0,
        0x40 | 1 << 24,
        own,
    ];
    words(&[&header[..], &[common], &index, &pages].concat())
}

fn module(arch: Arch, encodings: [u32; 3]) -> Module {
    Module::builder(arch)
        .unwind_info(BASE, section(encodings))
        .build()
}

/// The registers go by their numbers in the encoding, from the lowest slot up.
fn x86_64_frameless(words: u32, registers: &[u32]) -> u32 {
    let digits = registers.iter().zip(0..).map(|(register, index)| {
        let lower = registers[..index].iter().filter(|&other| other < register);
        (register - 1 - lower.count() as u32, 6 - index as u32)
    });
    let permutation = digits.fold(0, |number, (digit, base)| number * base + digit);
    2 << 24 | words << 16 | (registers.len() as u32) << 10 | permutation
}

#[test]
fn each_kind_of_page_gives_its_encodings() {
    let module = module(
        Arch::X86_64,
        [2, 3, 4].map(|words| x86_64_frameless(words, &[])),
    );
    let rules = [1, 0x40, 0x41, 0x80, 0x81, 0xc0].map(|offset| rule_after_call(&module, offset));
    assert_eq!(
        rules,
        [16, 16, 24, 24, 32, 32].map(|size| format!("cfa=rsp+{size} ra=[cfa-8]"))
    );
    assert_eq!(rule_after_call(&module, 0xc1), "no_unwind_info");
}

#[test]
fn saved_registers_are_found_in_their_order() {
    let rule = |arch, encoding| rule_after_call(&module(arch, [encoding; 3]), 8);
    assert_eq!(
        rule(Arch::X86_64, x86_64_frameless(8, &[1, 2, 3, 4, 5, 6])),
        "cfa=rsp+64 ra=[cfa-8] rbx=[cfa-56] rbp=[cfa-16] r12=[cfa-48] r13=[cfa-40] r14=[cfa-32] r15=[cfa-24]"
    );
    assert_eq!(
        rule(Arch::X86_64, x86_64_frameless(4, &[6, 1, 4])),
        "cfa=rsp+32 ra=[cfa-8] rbx=[cfa-24] rbp=[cfa-32] r14=[cfa-16]"
    );
    assert_eq!(
        rule(Arch::X86_64, X86_64_FRAMED | 3 << 16 | 0o501),
        "cfa=rbp+16 ra=[cfa-8] rbx=[cfa-40] rbp=[cfa-16] r15=[cfa-24]"
    );
    assert_eq!(
        rule(Arch::Aarch64, AARCH64_FRAMED | 0x105),
        "cfa=x29+16 ra=[cfa-8] x19=[cfa-24] x20=[cfa-32] x23=[cfa-40] x24=[cfa-48] x29=[cfa-16]"
    );
}

#[test]
fn an_encoding_serves_a_sample_only_if_the_function_has_no_frame() {
    let x86_64 = module(Arch::X86_64, [X86_64_FRAMED, x86_64_frameless(1, &[]), 0]);
    let aarch64 = module(Arch::Aarch64, [AARCH64_FRAMED, 2 << 24, 2 << 24 | 1 << 12]);
    let rules = |module| [8, 0x48, 0x88].map(|offset| rule_at(module, offset));
    assert_eq!(
        rules(&x86_64),
        ["no_unwind_info", "cfa=rsp+8 ra=[cfa-8]", "no_unwind_info"]
    );
    assert_eq!(
        rules(&aarch64),
        ["no_unwind_info", "cfa=sp+0 ra=x30", "no_unwind_info"]
    );
}

#[test]
fn a_signature_may_begin_at_bit_47() {
    let mut space = AddressSpace::new();
    let module = module(Arch::Aarch64, [2 << 24, AARCH64_FRAMED, 0]);
    space.map(CODE..CODE + 0x100, CODE, module.into());
    let signed = |address: u64| address | 0x5a3b_8000_0000_0000;
    let mut registers = Registers::new(Arch::Aarch64, CODE, 0x7000);
    registers.set(29, 0x7000);
    registers.set(30, signed(CODE + 0x48));
    let stack = [0, signed(CODE + 0x88)].map(u64::to_le_bytes).concat();
    let mut unwinder = Unwinder::new();
    let trace = unwinder.unwind(&space, &registers, Snapshot::new(0x7000, &stack));
    let addresses: Vec<u64> = trace.frames().iter().map(|frame| frame.address()).collect();
    assert_eq!(addresses, [CODE, CODE + 0x48, CODE + 0x88]);
}

#[test]
fn damaged_data_gives_no_rule() {
    for encoding in [
        5 << 24,
        X86_64_FRAMED | 7,
        2 << 24 | 9 << 16 | 1 << 10 | 6,
        2 << 24,
    ] {
        assert!(is_damaged(rule_after_call(
            &module(Arch::X86_64, [encoding; 3]),
            8
        )));
    }
    // The version, the kind of a page, and an entry's choice of encoding.
    for (offset, value) in [(0, 2), (84, 4), (103, 2)] {
        let mut bytes = section([X86_64_FRAMED; 3]);
        bytes[offset] = value;
        let module = Module::builder(Arch::X86_64)
            .unwind_info(BASE, bytes)
            .build();
        assert!(is_damaged(rule_after_call(&module, 0x88)), "{offset}");
    }
}
