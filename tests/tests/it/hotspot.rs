//! HotSpot's frames, where its code is at hand and its compiled methods keep no frame pointer.

use unspool::{AddressSpace, Arch, End, GeneratedCode, Module, Registers, Snapshot, Unwinder};

const INTERPRETER: u64 = 0x10_0000;
const COMPILED: u64 = 0x20_0000;
/// Generated code of which nothing is known, where each walk ends.
const CALLER: u64 = 0x30_0010;
const DECOY: u64 = 0x30_0020;
const STACK: u64 = 0x7000_0000;

/// `movzx ebx, byte [r13 + 1]; inc r13; jmp [r10 + rbx * 8]`
const HANDLER: &[u8] = b"\x41\x0f\xb6\x5d\x01\x49\xff\xc5\x41\xff\x24\xda";
/// `push rax; push rbp; mov rbp, rsp; push r13`
const ENTRY: &[u8] = b"\x50\x55\x48\x8b\xec\x41\x55";
/// `leave; pop r13; mov rsp, rbx; jmp r13`
const RETURN: &[u8] = b"\xc9\x41\x5d\x48\x8b\xe3\x41\xff\xe5";
/// `call r10`
const CALL: &[u8] = b"\x41\xff\xd2";
/// `add rsp, 16; pop rbp; ret`
const EPILOGUE: &[u8] = b"\x48\x83\xc4\x10\x5d\xc3";

/// The callers and the end, with rbp at the second word of the stack.
fn walk(interpreter: &[&[u8]], compiled: &[&[u8]], pc: u64, stack: &[u64]) -> (Vec<u64>, End) {
    let mut space = AddressSpace::new();
    space.map_generated(INTERPRETER..0x40_0000);
    for (start, code) in [
        (INTERPRETER, interpreter.concat()),
        (COMPILED, compiled.concat()),
    ] {
        let piece = GeneratedCode::new(start..start + code.len() as u64);
        space.add_code(
            piece.with_module(Module::generated(Arch::X86_64, start, code).build().into()),
        );
    }
    let bytes: Vec<u8> = stack.iter().flat_map(|word| word.to_le_bytes()).collect();
    let mut registers = Registers::new(Arch::X86_64, pc, STACK);
    registers.set(6, STACK + 8);
    let mut unwinder = Unwinder::new();
    let trace = unwinder.unwind(&space, &registers, Snapshot::new(STACK, &bytes));
    (
        trace.frames()[1..]
            .iter()
            .map(|frame| frame.address())
            .collect(),
        trace.end(),
    )
}

#[test]
fn an_interpreted_method_gives_its_compiled_caller_the_sp_that_it_kept() {
    let interpreted = [STACK + 40, 0, COMPILED + 3];
    let (locals, compiled) = ([7, 7], [7, DECOY, 0, CALLER]);
    let stack = [&interpreted[..], &locals, &compiled].concat();
    let code = [HANDLER, ENTRY, HANDLER, RETURN, HANDLER];
    let from = |offset| walk(&code, &[CALL, EPILOGUE], INTERPRETER + offset, &stack).0;

    // In a handler, and at the `leave`.
    for offset in [19, 24, 27, 31] {
        assert_eq!(from(offset), [COMPILED + 3, CALLER], "{offset}");
    }
    // Before the frame is whole, and after it is gone.
    for offset in [12, 13, 14, 17, 32, 34, 37] {
        assert_eq!(from(offset), [], "{offset}");
    }
}

#[test]
fn a_call_that_aligns_the_stack_at_run_time_does_not_hide_the_return() {
    // test spl, 15; je 1f; sub rsp, 8; call r10; add rsp, 8; jmp 2f; 1: call r10; 2:
    let aligning = [
        b"\x40\xf6\xc4\x0f\x74\x0d\x48\x83\xec\x08",
        CALL,
        b"\x48\x83\xc4\x08\xeb\x03",
        CALL,
    ]
    .concat();
    let (callers, _) = walk(
        &[],
        &[CALL, &aligning, EPILOGUE],
        COMPILED,
        &[7, 0, 0, CALLER],
    );
    assert_eq!(callers, [CALLER]);
}
