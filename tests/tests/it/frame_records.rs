//! Frame pointers in generated code, in the layout of each architecture's ABI.

use unspool::{AddressSpace, Arch, End, Method, Module, Registers, Snapshot, Unwinder};

const CODE: u64 = 0x1_0000;
const BINARY: u64 = 0x2_0000;
const STACK: u64 = 0x7000_0000;

#[test]
fn a_chain_of_records_is_followed() {
    // The frame pointer's number, and how many words above its record it points.
    for (arch, fp, above) in [
        (Arch::Aarch64, 29, 0),
        (Arch::Arm, 11, 0),
        (Arch::Riscv64, 8, 2),
    ] {
        let word = arch.word_size();
        let pointer = |record: u64| STACK + (record + above) * word as u64;
        let words = [7, 7, pointer(6), CODE + 0x100, 7, 7, 0, CODE + 0x200];
        let stack: Vec<u8> = words
            .iter()
            .flat_map(|value| value.to_le_bytes().into_iter().take(word))
            .collect();
        let mut registers = Registers::new(arch, CODE + 0x10, STACK);
        registers.set(fp, pointer(2));
        let mut space = AddressSpace::new();
        space.map_generated(CODE..CODE + 0x1000);

        let mut unwinder = Unwinder::new();
        let trace = unwinder.unwind(&space, &registers, Snapshot::new(STACK, &stack));
        let callers = trace.frames()[1..]
            .iter()
            .map(|frame| (frame.address(), frame.method()));
        let expected = [CODE + 0x100, CODE + 0x200].map(|address| (address, Method::FramePointer));
        assert_eq!(callers.collect::<Vec<_>>(), expected, "{arch}");
    }
}

/// The walk from generated code that has this on its stack, under a HotSpot interpreter frame.
fn under_interpreter(
    callee: impl Fn(u64) -> [u64; 2],
    last_sp: impl Fn(u64) -> u64,
) -> (Vec<u64>, End) {
    let fp = STACK + 8 * 14;
    let mut words = [0; 16];
    words[2..4].copy_from_slice(&callee(fp));
    (words[12], words[15]) = (last_sp(fp), CODE + 0x200);
    let stack = words.map(u64::to_le_bytes).concat();
    let mut registers = Registers::new(Arch::X86_64, CODE + 0x10, STACK);
    registers.set(6, fp);
    let mut space = AddressSpace::new();
    space.map_generated(CODE..CODE + 0x1000);
    let mut unwinder = Unwinder::new();
    let trace = unwinder.unwind(&space, &registers, Snapshot::new(STACK, &stack));
    (
        trace.frames().iter().map(|frame| frame.address()).collect(),
        trace.end(),
    )
}

#[test]
fn an_interpreters_frame_pointer_is_not_taken_for_its_compiled_callees() {
    let (compiled, in_prologue) = (|fp| [fp, CODE + 0x100], |_| [7, CODE + 0x100]);
    let (absolute, relative) = (|fp| fp - 80, |_| -10i64 as u64);
    let short = (vec![CODE + 0x10], End::NoUnwindInfo);
    assert_eq!(under_interpreter(compiled, absolute), short);
    assert_eq!(under_interpreter(compiled, relative), short);
    assert_eq!(under_interpreter(in_prologue, absolute), short);
    // With no call under way, the same words are left over from an earlier one.
    assert_eq!(
        under_interpreter(compiled, |_| 0).0,
        [CODE + 0x10, CODE + 0x200]
    );
}

/// The callers of generated code whose frame has 40 words, the first of which are these.
fn in_large_frame(first: impl Fn(u64) -> [u64; 4], return_address: u64) -> Vec<u64> {
    let fp = STACK + 8 * 40;
    let mut words = [0; 42];
    words[..4].copy_from_slice(&first(fp));
    words[41] = return_address;
    let stack = words.map(u64::to_le_bytes).concat();
    let mut registers = Registers::new(Arch::X86_64, CODE + 0x10, STACK);
    registers.set(6, fp);
    let mut space = AddressSpace::new();
    space.map_generated(CODE..CODE + 0x1000);
    let binary = Module::builder(Arch::X86_64).code(0, vec![0xff, 0xd0, 0xf4]);
    space.map(BINARY..BINARY + 3, 0, binary.build().into());
    let mut unwinder = Unwinder::new();
    let trace = unwinder.unwind(&space, &registers, Snapshot::new(STACK, &stack));
    trace.frames()[1..].iter().map(|it| it.address()).collect()
}

#[test]
fn a_record_in_a_large_frame_is_stale_unless_a_binary_called_that_frame() {
    let record = |fp| [0, 0, fp, CODE + 0x100];
    assert_eq!(in_large_frame(record, CODE + 0x200), [CODE + 0x200]);
    assert_eq!(in_large_frame(record, BINARY + 2), []);
    assert_eq!(in_large_frame(|_| [0; 4], BINARY + 2), [BINARY + 2]);
}

#[test]
fn the_gap_that_an_adapter_leaves_holds_no_frame() {
    let (fp, interpreter) = (STACK + 8 * 14, CODE + 0x100);
    let depth = |first_copy| {
        let mut words = [0; 16];
        words[..4].copy_from_slice(&[fp, interpreter, fp, first_copy]);
        (words[12], words[15]) = (STACK + 32, CODE + 0x200);
        let stack = words.map(u64::to_le_bytes).concat();
        let mut registers = Registers::new(Arch::X86_64, CODE + 0x10, STACK);
        registers.set(6, STACK);
        let mut space = AddressSpace::new();
        space.map_generated(CODE..CODE + 0x1000);
        let mut unwinder = Unwinder::new();
        let trace = unwinder.unwind(&space, &registers, Snapshot::new(STACK, &stack));
        trace.frames().len()
    };
    assert_eq!([interpreter, CODE + 0x300].map(depth), [3, 2]);
}
