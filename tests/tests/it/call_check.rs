//! A caller is given only if its call can have led to its callee.

use unspool::register::x86_64::{RBP, RBX, RDI, RSI};
use unspool::{
    AddressSpace, Arch, CallChecker, CallingConvention, CodeAddress, End, Frame, Function, Method,
    Module, ModuleBuilder, ModuleHandle, Part, Snapshot, Unwinder, Verdict,
};

use crate::tiny::{self, BASE, STACK};

/// Functions lie so far apart. The first is the root, and the second is the one that is sampled.
const SPACING: u64 = 0x40;
const LEAF: u64 = SPACING;
const THIRD: u64 = 2 * SPACING;
const FOURTH: u64 = 3 * SPACING;
/// The root's return address.
const RETURN: u64 = 5;

const RET: &[u8] = b"\xc3";
/// `DW_CFA_undefined rip`, and `DW_CFA_def_cfa_offset 16` after a push of one byte.
const ROOT: &[u8] = &[0x07, 16];
const PUSHES: &[u8] = &[0x41, 0x0e, 16];

/// An instruction at `from` whose last operand is the distance to `to`.
fn relative(opcode: &[u8], from: u64, to: u64) -> Vec<u8> {
    let distance = to.wrapping_sub(from + opcode.len() as u64 + 4) as u32;
    [opcode, &distance.to_le_bytes()].concat()
}

fn call(from: u64, to: u64) -> Vec<u8> {
    relative(b"\xe8", from, to)
}

fn jump(from: u64, to: u64) -> Vec<u8> {
    relative(b"\xe9", from, to)
}

/// Functions, each with its code and its CFI.
fn module(arch: Arch, functions: &[(&[u8], &[u8])]) -> ModuleBuilder {
    let (mut code, mut entries) = (Vec::new(), Vec::new());
    for (index, &(bytes, cfi)) in functions.iter().enumerate() {
        entries.push((code.len() as u64, bytes.len() as u64, cfi));
        code.extend(bytes);
        code.resize((index + 1) * SPACING as usize, 0xcc);
    }
    tiny::code(arch, &[&code]).debug_frame(tiny::debug_frame(arch, &entries))
}

/// The root calls the third function, which has this code and CFI. So has the fourth.
fn through(third: (&[u8], &[u8]), fourth: &[u8]) -> AddressSpace {
    let root = [call(0, THIRD), b"\xf4".to_vec()].concat();
    tiny::space(module(
        Arch::X86_64,
        &[(&root, ROOT), (RET, &[]), third, (fourth, &[])],
    ))
}

/// Whether the leaf gets the root for its caller. The checker must agree.
fn is_given(space: &AddressSpace) -> bool {
    let registers = tiny::at(Arch::X86_64, BASE + LEAF, &[]);
    let walked = tiny::walk(space, &registers, &[BASE + RETURN]);
    let caller = Frame::new(CodeAddress::Return(BASE + RETURN), Method::Cfi);
    let callee = Frame::new(CodeAddress::Exact(BASE + LEAF), Method::Sampled);
    let is_sound = CallChecker::new().check(space, &caller, &callee).verdict() != Verdict::Mismatch;
    match is_sound {
        true => assert_eq!(walked, (vec![RETURN], End::Root)),
        false => assert_eq!(walked, (vec![], End::BadUnwindInfo)),
    }
    is_sound
}

#[test]
fn a_call_of_a_function_that_jumps_elsewhere_is_refused() {
    assert!(!is_given(&through((RET, &[]), RET)));
    assert!(!is_given(&through((&jump(THIRD, FOURTH), &[]), RET)));
    // A call is no jump.
    let calls_leaf = [call(THIRD, LEAF), RET.to_vec()].concat();
    assert!(!is_given(&through((&calls_leaf, &[]), RET)));
    // `push rbx; jmp rax` is a switch, since it has a frame.
    let switch = b"\x53\x85\xff\x74\x02\xff\xe0\x5b\xc3";
    assert!(!is_given(&through((switch, PUSHES), RET)));
}

#[test]
fn a_call_may_lead_to_another_segment_of_its_file() {
    let root = [call(0, LEAF), b"\xf4".to_vec()].concat();
    let module = module(Arch::X86_64, &[(&root, ROOT), (RET, &[])]).build();
    let mut space = AddressSpace::new();
    for start in [BASE, BASE + LEAF] {
        space.map(start..start + SPACING, start - BASE, module.clone().into());
    }
    assert!(is_given(&space));
}

#[test]
fn every_kind_of_tail_call_is_believed() {
    let conditional = [relative(b"\x0f\x84", THIRD, LEAF), RET.to_vec()].concat();
    let retpoline = b"\xe8\x02\0\0\0\xeb\xfe\x48\x89\x04\x24\xc3";
    let (by_register, by_push) = (b"\xff\xe0", b"\x50\xc3");
    for third in [
        &jump(THIRD, LEAF)[..],
        &conditional,
        by_register,
        by_push,
        retpoline,
    ] {
        assert!(is_given(&through((third, &[]), RET)), "{third:x?}");
    }
    assert!(is_given(&through(
        (&jump(THIRD, FOURTH), &[]),
        &jump(FOURTH, LEAF)
    )));
    // The table has no rows for the epilogue, and takes `pop rbx; jmp rax` for a switch.
    assert!(is_given(&through((b"\x53\x5b\xff\xe0", PUSHES), RET)));
}

#[test]
fn one_call_may_lead_to_several_callees_in_any_order() {
    let space = through(
        (
            &[relative(b"\x0f\x84", THIRD, LEAF), RET.to_vec()].concat(),
            &[],
        ),
        RET,
    );
    let stack = tiny::stack(Arch::X86_64, &[BASE + RETURN]);
    let callees = [(LEAF, 2), (THIRD, 2), (FOURTH, 1)];
    for first in 0..callees.len() {
        let mut unwinder = Unwinder::new();
        for &(pc, frames) in callees.iter().cycle().skip(first).take(9) {
            let registers = tiny::at(Arch::X86_64, BASE + pc, &[]);
            let trace = unwinder.unwind(&space, &registers, Snapshot::new(STACK, &stack));
            assert_eq!(trace.frames().len(), frames, "{pc:#x}");
        }
    }
}

#[test]
fn the_code_gives_the_true_caller_where_cfi_is_false_at_a_call() {
    // The third function pushes, and its CFI does not say so. What it pushed is an old return address.
    let root = [call(0, THIRD), b"\xf4".to_vec()].concat();
    let third = [
        b"\x50".to_vec(),
        call(THIRD + 1, LEAF),
        b"\x58\xc3".to_vec(),
    ]
    .concat();
    let recursive = [call(FOURTH, FOURTH), RET.to_vec()].concat();
    let functions = [
        (&root[..], ROOT),
        (RET, &[]),
        (&third, &[]),
        (&recursive, &[]),
    ];
    let space = tiny::space(module(Arch::X86_64, &functions));
    let words = [THIRD + 6, FOURTH + 5, RETURN].map(|address| BASE + address);
    assert_eq!(
        tiny::walk(&space, &tiny::at(Arch::X86_64, BASE + LEAF, &[]), &words),
        (vec![THIRD + 6, RETURN], End::Root)
    );
}

#[test]
fn an_outer_functions_frame_pointer_skips_no_frame() {
    // `push rbp; mov rbp, rsp; call leaf`, with the frame pointer of the function that the root called.
    let root = [call(0, FOURTH), b"\xf4".to_vec()].concat();
    let framed = |at, callee| {
        [
            b"\x55\x48\x89\xe5".to_vec(),
            call(at + 4, callee),
            b"\xc9\xc3".to_vec(),
        ]
        .concat()
    };
    let cfi: &[u8] = &[0x41, 0x0e, 16, 0x80 | 6, 2, 0x43, 0x0d, 6];
    let (third, fourth) = (framed(THIRD, LEAF), framed(FOURTH, THIRD));
    let space = tiny::space(module(
        Arch::X86_64,
        &[(&root, ROOT), (RET, &[]), (&third, cfi), (&fourth, cfi)],
    ));
    let words = [
        BASE + THIRD + 9,
        STACK + 24,
        BASE + FOURTH + 9,
        0,
        BASE + RETURN,
    ];
    let walk = |fp| {
        tiny::walk(
            &space,
            &tiny::at(Arch::X86_64, BASE + LEAF, &[(RBP, fp)]),
            &words,
        )
    };
    let whole = [THIRD + 9, FOURTH + 9, RETURN];
    assert_eq!(walk(STACK + 8), (whole.to_vec(), End::Root));
    assert!(whole.starts_with(&walk(STACK + 24).0));
}

#[test]
fn a_cold_part_needs_no_jump_that_can_be_followed() {
    // Only an exception leads to the leaf, whose table begins with the third function's frame.
    let root = [call(0, THIRD), b"\xf4".to_vec()].concat();
    let functions = [
        (&root[..], ROOT),
        (b"\x5b\xc3", &[0x0e, 16]),
        (b"\x53\x5b\xc3", PUSHES),
    ];
    let space = tiny::space(module(Arch::X86_64, &functions));
    assert_eq!(
        tiny::walk(
            &space,
            &tiny::at(Arch::X86_64, BASE + LEAF, &[]),
            &[0, BASE + RETURN]
        ),
        (vec![RETURN], End::Root)
    );
}

#[test]
fn a_stale_link_register_is_refused() {
    // The root has `bl` or `jal` to the third function, which only returns.
    let arm: (&[u8], &[u8]) = (b"\x1e\0\0\xeb", b"\x1e\xff\x2f\xe1");
    let riscv: (&[u8], &[u8]) = (b"\xef\0\0\x08", b"\x67\x80\0\0");
    for (arch, lr, (root, ret)) in [(Arch::Arm, 14, arm), (Arch::Riscv64, 1, riscv)] {
        let root = [root, ret].concat();
        let space = tiny::space(module(
            arch,
            &[(&root, &[0x07, lr]), (ret, &[]), (ret, &[])],
        ));
        let callers = |pc| {
            tiny::walk(
                &space,
                &tiny::at(arch, BASE + pc, &[(lr.into(), BASE + 4)]),
                &[0],
            )
            .0
        };
        assert_eq!((callers(THIRD), callers(LEAF)), (vec![4], vec![]), "{arch}");
    }
}

#[test]
fn a_return_column_holds_only_once_it_is_filled() {
    let words = |words: &[u32]| {
        words
            .iter()
            .flat_map(|word| word.to_le_bytes())
            .collect::<Vec<_>>()
    };
    // Two calls of `add x0, x0, #1; mov x12, x30; bl helper; ret x12`, and the helper.
    let code = words(&[
        0x9400_0003,
        0x9400_0002,
        0xd420_0000,
        0x9100_0400,
        0xaa1e_03ec,
        0x9400_0002,
        0xd65f_0180,
        0xd65f_03c0,
    ]);
    let entry = |id: u32, body: &[u8]| [&words(&[4 + body.len() as u32, id]), body].concat();
    let table = [
        entry(u32::MAX, &[1, 0, 1, 0x78, 12, 0x0c, 31, 0]),
        entry(0, &words(&[12, 0, 16, 0])),
    ];
    let space = tiny::space(
        tiny::code(Arch::Aarch64, &[&code])
            .debug_frame(table.concat())
            .entry_point(0),
    );
    let caller = |pc, x12, x30| {
        let registers = tiny::at(
            Arch::Aarch64,
            BASE + pc,
            &[(12, BASE + x12), (30, BASE + x30)],
        );
        tiny::walk(&space, &registers, &[0]).0
    };
    for (pc, x12, x30) in [(12, 4, 8), (16, 4, 8), (20, 8, 8), (24, 8, 24)] {
        assert_eq!(caller(pc, x12, x30), [8], "{pc}");
    }
}

#[test]
fn a_jump_to_a_function_without_cfi_is_followed_by_its_symbol() {
    let root = [call(0, THIRD), b"\xf4".to_vec()].concat();
    let third = [jump(THIRD, THIRD + 8), b"\xcc\xcc\xcc\xc3".to_vec()].concat();
    let code = [&root[..], RET, &third].map(|code| [code, &[0xcc; 64][code.len()..]].concat());
    let table = tiny::debug_frame(
        Arch::X86_64,
        &[(0, 6, ROOT), (LEAF, 1, &[]), (THIRD, 5, &[])],
    );
    let symbols = Module::builder(Arch::X86_64).functions([Function::new(THIRD + 8, 1)]);
    let handle = ModuleHandle::new();
    handle.fill(
        Part::Main,
        Some(
            tiny::code(Arch::X86_64, &[&code.concat()])
                .debug_frame(table)
                .build(),
        ),
    );
    handle.fill(Part::Debug, Some(symbols.build()));
    let mut space = AddressSpace::new();
    space.map(BASE..BASE + 0x1000, 0, handle);
    assert!(!is_given(&space));
}

#[test]
fn haskell_code_has_no_caller_on_this_stack() {
    // The stack has an old return address, after `call rax`. Each function is `mov rbx, r14` and a jump.
    let walk = |jump: &[u8]| {
        let function = [b"\x4c\x89\xf3", jump, b"\x66\x90"].concat();
        let module = tiny::code(
            Arch::X86_64,
            &[b"\xff\xd0\xf4\xcc\xcc\xcc\xcc\xcc", &function.repeat(4)],
        );
        let functions = (1..5).map(|index| Function::new(8 * index, 6));
        let space = tiny::space(module.entry_point(0).functions(functions));
        tiny::walk(&space, &tiny::at(Arch::X86_64, BASE + 16, &[]), &[BASE + 2])
    };
    assert_eq!(walk(b"\xff\x65\x00"), (vec![], End::StackSwitch));
    // `jmp [rax + 8]` is an ordinary tail call.
    assert_eq!(walk(b"\xff\x60\x08").0, [2]);
}

#[test]
fn a_cursor_keeps_rsi_and_rdi_where_windows_preserves_them() {
    let root = [call(0, LEAF), b"\xf4".to_vec()].concat();
    // `push rsi; pop rsi; ret`
    let leaf: (&[u8], &[u8]) = (b"\x56\x5e\xc3", &[0x41, 0x0e, 16, 0x80 | RSI as u8, 2]);
    let stack = tiny::stack(Arch::X86_64, &[11, BASE + RETURN]);
    let registers = tiny::at(
        Arch::X86_64,
        BASE + LEAF + 1,
        &[(RSI, 1), (RDI, 2), (RBX, 3)],
    );
    for (convention, expected) in [
        (CallingConvention::Windows, [Some(11), Some(2), Some(3)]),
        (CallingConvention::SystemV, [None, None, Some(3)]),
    ] {
        let space = tiny::space(
            module(Arch::X86_64, &[(&root, ROOT), leaf]).calling_convention(convention),
        );
        let (memory, mut unwinder) = (Snapshot::new(STACK, &stack), Unwinder::new());
        let mut cursor = unwinder.cursor(&space, &registers, &memory);
        assert_eq!(
            cursor.step().map(|frame| frame.address()),
            Ok(BASE + RETURN)
        );
        assert_eq!(
            [RSI, RDI, RBX].map(|number| cursor.registers().get(number)),
            expected
        );
    }
}
