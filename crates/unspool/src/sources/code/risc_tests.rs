//! Shapes of aarch64, ARM, Thumb and RISC-V code, with no CFI and no symbols.

use alloc::vec::Vec;

use super::ir::{Instruction, Position};
use super::tests::analyze;
use super::{Program, Scratch};
use crate::rule::Recover;
use crate::{Arch, Bytes, CodeAddress, Module};

const START: u64 = 0x1000;

/// Instructions as a disassembler prints them: Thumb in halfwords, all else whole.
fn module(arch: Arch, listing: &str) -> Module {
    let bytes = listing.split_whitespace().flat_map(|number| {
        let bytes = u32::from_str_radix(number, 16).unwrap().to_le_bytes();
        bytes.into_iter().take(number.len() / 2)
    });
    Module::builder(arch)
        .code(START, Bytes::new(bytes.collect::<Vec<u8>>()))
        .build()
}

/// The frame's size at an offset, and the return address's slot unless that is in its register.
fn frame(module: &Module, offset: u64) -> Option<(i32, Option<i32>)> {
    let address = CodeAddress::Exact(START + offset);
    let rule = analyze(&mut Scratch::new(), module, address)?.ok()?;
    let facts = module.arch().facts();
    let slot = match rule.return_address {
        Recover::AtCfa(slot) => Some(slot),
        other if Some(other) == facts.lr.map(Recover::in_register) => None,
        other => panic!("{other:?}"),
    };
    Some((rule.cfa.offset_from(facts.sp).unwrap(), slot))
}

#[test]
fn the_first_plt_entry_owns_what_it_pushes_for_the_resolver() {
    // stp x16, x30, [sp, #-16]!; adrp x16; ldr x17, [x16]; add x16; br x17
    let aarch64 = module(
        Arch::Aarch64,
        "a9bf7bf0 90000090 f947fe11 913fe210 d61f0220",
    );
    assert_eq!(frame(&aarch64, 0), Some((0, None)));
    assert_eq!(frame(&aarch64, 16), Some((16, Some(-8))));
    // push {lr}; ldr lr, [pc, #4]; add lr, pc, lr; ldr pc, [lr, #8]!
    let arm = module(Arch::Arm, "e52de004 e59fe004 e08fe00e e5bef008 00010000");
    assert_eq!(frame(&arm, 0), Some((0, None)));
    assert_eq!(frame(&arm, 8), Some((4, Some(-4))));
}

#[test]
fn a_riscv_plt_entry_is_a_tail_call() {
    // auipc t3; ld t3; jalr t1, t3; nop
    let stub = module(Arch::Riscv64, "00002e17 a40e3e03 000e0367 00000013");
    assert_eq!([0, 4, 8].map(|at| frame(&stub, at)), [Some((0, None)); 3]);
}

#[test]
fn the_error_path_of_clone_is_no_root() {
    // li a7, 220; ecall; bltz a0, 1f; ret; 1: mv t0, ra; jr t0
    let clone = module(Arch::Riscv64, "0dc00893 00000073 00054363 8082 8286 8282");
    assert_eq!(frame(&clone, 14), Some((0, None)));
}

#[test]
fn compressed_instructions_take_down_a_frame() {
    // ld ra, 72(sp); ld s0, 64(sp); addi sp, sp, 80; ret
    let epilogue = module(Arch::Riscv64, "60a6 6406 6161 8082");
    let expected = [(80, Some(-8)), (80, None), (80, None), (0, None)];
    assert_eq!(
        [0, 2, 4, 6].map(|at| frame(&epilogue, at)),
        expected.map(Some)
    );
}

#[test]
fn saved_vfp_registers_count_in_both_states() {
    // add sp, #8; vpop {d8-d9}; pop {r4, pc}
    for listing in ["b002 ecbd 8b04 bd10", "e28dd008 ecbd8b04 e8bd8010 e12fff1e"] {
        assert_eq!(
            frame(&module(Arch::Arm, listing), 0),
            Some((32, Some(-4))),
            "{listing}"
        );
    }
}

#[test]
fn instructions_under_one_condition_run_together() {
    // cmp r0, #0; itt eq; addeq sp, #8; popeq {r4, pc}; add sp, #8; pop {r4, pc}
    let epilogue = module(Arch::Arm, "2800 bf04 b002 bd10 b002 bd10");
    assert_eq!(
        [0, 2, 4].map(|at| frame(&epilogue, at)),
        [Some((16, Some(-4))); 3]
    );
    // At the `popeq`, only the flags tell whether sp has moved, and a sample does not hold them.
    assert_eq!(frame(&epilogue, 6), None);
}

#[test]
fn a_literal_after_a_call_is_not_run() {
    // push {r3, lr}; ldr r0, [pc, #4]; bl elsewhere; then a literal that reads as `add sp, #8; pop {r4, pc}`
    let function = module(Arch::Arm, "b508 4801 f7f0 fffe b002 bd10");
    assert_eq!(frame(&function, 2), Some((8, Some(-4))));
}

#[test]
fn a_literal_after_padding_is_no_start() {
    // push {r3, lr}; ldr r0, [pc, #8]; bl; nop.w; a literal that reads as `movs r7, r0`; push {r4, lr}; bl; pop {r4, pc}
    let listing = "b508 4802 f7f0 fffe f3af 8000 0007 0007 b510 f7f0 fffe bd10";
    let (code, at) = (module(Arch::Arm, listing), CodeAddress::Exact(START + 18));
    let rule = analyze(&mut Scratch::new(), &code, at).unwrap().unwrap();
    assert_eq!(rule.registers[7], Recover::Same);
}

#[test]
fn a_landing_pad_is_not_taken_for_a_function() {
    // ret; then mov x19, x0; bl elsewhere; then the next function: stp, mov, ldp, ret
    let code = module(
        Arch::Aarch64,
        "d65f03c0 aa0003f3 97ff0000 a9bf7bfd 910003fd a8c17bfd d65f03c0",
    );
    assert_eq!(frame(&code, 4), None);
}

#[test]
fn a_frame_that_sve_sized_is_not_guessed_at() {
    // addvl sp, sp, #-1; addvl sp, sp, #1; ret
    let epilogue = module(Arch::Aarch64, "043f57ff 043f503f d65f03c0");
    assert_eq!(frame(&epilogue, 8), Some((0, None)));
    assert_eq!(frame(&epilogue, 4), None);
}

#[test]
fn any_bytes_decode_or_are_refused() {
    let words = (0..100_000_u32).map(|index| index.wrapping_mul(0x9e37_79b9));
    let bytes = Bytes::new(words.flat_map(u32::to_le_bytes).collect::<Vec<u8>>());
    let archs = [Arch::Aarch64, Arch::Arm, Arch::Arm, Arch::Riscv64];
    for (arch, (mode, step)) in archs.into_iter().zip([(0, 4), (0, 4), (1, 2), (0, 2)]) {
        let module = Module::builder(arch).code(0, bytes.clone()).build();
        let program = Program::new(module.image()).unwrap();
        let mut instruction = Instruction::new();
        let addresses = (0..bytes.len() as u64).step_by(step);
        let total = bytes.len() / step;
        let valid = addresses
            .filter(|&address| program.decode(Position::new(address, mode), &mut instruction));
        assert!(
            (total / 4..total).contains(&valid.count()),
            "{arch} in mode {mode}"
        );
    }
}
