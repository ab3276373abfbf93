//! What particular kernels, libraries and linkers do, each in a few bytes.

use unspool::{Arch, End, Function, Role};

use crate::tiny::{BASE, STACK, at, code, debug_frame, space, walk};

/// `call .+6; hlt`, as a root.
const START: &[u8] = &[0xe8, 1, 0, 0, 0, 0xf4];

fn root(address: u64, size: u64) -> Function {
    Function::new(address, size).with_role(Role::Root)
}

#[test]
fn restoring_sp_from_rbx_is_no_root() {
    // push %rbx; mov %rsp, %rbx; mov %rbx, %rsp; pop %rbx; ret
    let function: &[u8] = &[0x53, 0x48, 0x89, 0xe3, 0x48, 0x89, 0xdc, 0x5b, 0xc3];
    let space = space(code(Arch::X86_64, &[START, function]).functions([root(0, 6)]));
    assert_eq!(
        walk(
            &space,
            &at(Arch::X86_64, BASE + 10, &[(3, STACK)]),
            &[0, BASE + 5]
        ),
        (vec![5], End::Root)
    );
}

#[test]
fn the_address_of_the_entry_point_is_no_return_address() {
    let frames = debug_frame(Arch::X86_64, &[(8, 6, &[]), (16, 1, &[])]);
    let space = space(
        code(Arch::X86_64, &[&[0x90; 8], START, &[0x90, 0x90, 0xc3]])
            .debug_frame(frames)
            .entry_point(8),
    );
    let from = |top| walk(&space, &at(Arch::X86_64, BASE + 16, &[]), &[BASE + top]);
    assert_eq!(
        [from(13), from(8), from(14)],
        [
            (vec![13], End::Root),
            (vec![], End::BadUnwindInfo),
            (vec![], End::BadUnwindInfo)
        ]
    );
}

#[test]
fn a_computed_return_address_needs_no_call() {
    // The stub at 12 has no frame, and goes back to its pc less 4, which follows a jump.
    let stub = [0x0e, 0, 0x16, 16, 2, 0x80, 0x7c];
    let frames = debug_frame(Arch::X86_64, &[(6, 6, &[]), (12, 2, &stub)]);
    let module = code(
        Arch::X86_64,
        &[START, &[0x75, 4, 0x90, 0x90, 0x90, 0xc3], &[0xeb, 0xfa]],
    );
    let space = space(module.debug_frame(frames).functions([root(0, 6)]));
    assert_eq!(
        walk(&space, &at(Arch::X86_64, BASE + 12, &[]), &[BASE + 5]),
        (vec![8, 5], End::Root)
    );
}

#[test]
fn an_fde_at_zero_counts_only_where_there_is_code() {
    // Beside the real one are two of functions that the linker dropped. No rule can be had from the code.
    let frames = debug_frame(
        Arch::X86_64,
        &[
            (0, 4, &[0x0e, 24]),
            (0, 8, &[0x0e, 16]),
            (0, 40, &[0x0e, 32]),
            (8, 6, &[0x07, 16]),
        ],
    );
    for (first, expected) in [
        (&[0xf4; 8], (vec![13], End::Root)),
        (b"\x7fELF\xf4\xf4\xf4\xf4", (vec![], End::NoUnwindInfo)),
    ] {
        let space = space(code(Arch::X86_64, &[first, START]).debug_frame(frames.clone()));
        assert_eq!(
            walk(&space, &at(Arch::X86_64, BASE + 6, &[]), &[0, BASE + 13]),
            expected
        );
    }
}

#[test]
fn a_thread_of_android_ends_at_a_zero() {
    // push {r4, lr}; blx r0; then a trap, or pop {r4, pc}.
    for (last, end) in [(0xe7f0_00f0_u32, End::Root), (0xe8bd_8010, End::Unmapped)] {
        let words = [0xe1a0_0000, 0xe92d_4010, 0xe12f_ff30, last]
            .map(u32::to_le_bytes)
            .concat();
        let frames = debug_frame(Arch::Arm, &[(4, 12, &[0x44, 0x0e, 8, 0x80 | 14, 1])]);
        let space = space(
            code(Arch::Arm, &[&words])
                .debug_frame(frames)
                .functions([Function::new(4, 12)]),
        );
        assert_eq!(
            walk(&space, &at(Arch::Arm, BASE + 8, &[]), &[0, 0]),
            (vec![], end)
        );
    }
}

#[test]
fn the_signal_trampolines_of_both_arm_kernels_are_crossed() {
    for (number, registers) in [(119, 8), (173, 40)] {
        let arm = |svc: [u8; 3]| [&[number, 0x70, 0xa0, 0xe3][..], &svc, &[0xef]].concat();
        for trampoline in [
            arm([0; 3]),
            arm([number, 0, 0]),
            arm([number, 0, 0x90]),
            vec![number, 0x27, number, 0xdf],
        ] {
            let space =
                space(code(Arch::Arm, &[&[0xff; 16], &trampoline]).functions([root(0, 16)]));
            let mut frame = vec![0; registers + 16];
            (frame[registers + 13], frame[registers + 15]) = (STACK + 1024, BASE + 4);
            assert_eq!(
                walk(&space, &at(Arch::Arm, BASE + 16, &[]), &frame),
                (vec![4], End::Root),
                "{trampoline:x?}"
            );
        }
    }
}

#[test]
fn a_riscv_frame_is_as_large_as_vlenb_says() {
    // The CFA is sp + 2 * vlenb: `breg2 0; bregx 0x1c22 0; lit2; mul; plus`.
    let rows = [
        0x0f,
        9,
        0x72,
        0,
        0x92,
        0xa2,
        0x38,
        0,
        0x32,
        0x1e,
        0x22,
        0x80 | 1,
        1,
    ];
    let frames = debug_frame(Arch::Riscv64, &[(16, 16, &rows), (32, 16, &[0x07, 1])]);
    let space = space(unspool::Module::builder(Arch::Riscv64).debug_frame(frames));
    let from = |known: &[(u16, u64)]| {
        walk(
            &space,
            &at(Arch::Riscv64, BASE + 20, known),
            &[0, 0, 0, BASE + 36],
        )
    };
    assert_eq!(
        [from(&[(0x1c22, 16)]), from(&[])],
        [(vec![36], End::Root), (vec![], End::RegisterMissing)]
    );
}
