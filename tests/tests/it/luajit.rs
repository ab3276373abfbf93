//! LuaJIT's traces, which run inside the interpreter's frame.

use unspool::{AddressSpace, Arch, Method, Module, Registers, Snapshot, Unwinder};

const AREA_END: u64 = 0x7f00_0011_0000;
const CALLERS: u64 = 0x30_0000;
const STACK: u64 = 0x7000_0000;

const MARK: &[u8] = b"\x41\xc7\x86\x38\xf1\xff\xff\x07\0\0\0";
const LOAD: &[u8] = b"\x4c\x8b\x7c\x24\x08"; // mov r15, [rsp + 8]
const GUARD: &[u8] = b"\x0f\x85\0\0\xff\xff";
const JUMP: &[u8] = b"\xe9\0\0\xff\xff";
const SKIP: &[u8] = b"\xeb\0";
const TAKE_48: &[u8] = b"\x48\x83\xc4\xd0";
const FREE_48: &[u8] = b"\x48\x83\xc4\x30";
const TAKE_240: &[u8] = b"\x48\x81\xc4\x10\xff\xff\xff";
const FREE_288: &[u8] = b"\x48\x81\xc4\x20\x01\0\0";

/// Lays the instructions out up to `end`, and gives the bytes of spill slots that a walk finds at each.
fn slots_at(instructions: &[&[u8]], end: u64) -> Vec<Option<u64>> {
    let code = instructions.concat();
    let start = end - code.len() as u64;
    let mut space = AddressSpace::new();
    space.map_generated(CALLERS..CALLERS + 0x1000);
    let module = Module::generated(Arch::X86_64, start, code).build();
    space.map(start..end, 0, module.into());
    // Any word passes for a return address, and tells where it lay.
    let words = (0..64).flat_map(|index| u64::to_le_bytes(CALLERS + 8 * index));
    let (stack, mut pc, mut unwinder) = (Vec::from_iter(words), start, Unwinder::new());
    let slots = instructions.iter().map(|instruction| {
        let registers = Registers::new(Arch::X86_64, pc, STACK);
        pc += instruction.len() as u64;
        let trace = unwinder.unwind(&space, &registers, Snapshot::new(STACK, &stack));
        let caller = trace.frames().get(1)?;
        assert_eq!(caller.method(), Method::Code);
        Some(caller.address() - CALLERS - 88)
    });
    slots.collect()
}

#[test]
fn every_instruction_of_a_trace_has_its_caller() {
    #[rustfmt::skip]
    let traces = [
        // A side trace that needs more slots than its parent, and one that does not.
        (LOAD, 48), (TAKE_240, 48), (MARK, 288), (GUARD, 288), (FREE_288, 288), (JUMP, 0),
        (LOAD, 48), (MARK, 48), (SKIP, 48), (LOAD, 48), (FREE_48, 48), (JUMP, 0),
        // One with no slots, and a loop.
        (MARK, 0), (GUARD, 0), (JUMP, 0),
        (TAKE_48, 0), (MARK, 48), (SKIP, 48), (LOAD, 48), (GUARD, 48), (JUMP, 48),
    ];
    let found = slots_at(&traces.map(|(code, _)| code), AREA_END);
    assert_eq!(found, traces.map(|(_, slots)| Some(slots)));
}

#[test]
fn a_trace_whose_end_is_not_seen_has_no_caller() {
    // The rest of a side trace may free slots of its parent's.
    let cut = [LOAD, MARK, GUARD, JUMP];
    assert_eq!(slots_at(&cut, AREA_END - 0x100), [None; 4]);
    assert_eq!(slots_at(&cut, AREA_END), [Some(0); 4]);
}

#[test]
fn another_store_through_r14_marks_no_trace() {
    let store: &[u8] = b"\x41\xc7\x86\x38\xff\xff\xff\x07\0\0\0";
    assert_eq!(slots_at(&[store, GUARD, JUMP], AREA_END), [None; 3]);
}

#[test]
#[ignore = "needs luajit"]
#[cfg(target_arch = "x86_64")]
fn the_interpreter_has_its_caller_just_before_it_enters_a_trace() {
    const BASE: u64 = 0x5555_0000_0000;
    let file = unspool_elf::ElfFile::open("/usr/bin/luajit").unwrap();
    // sub rsp, 16; mov [rsp + 16], r12
    let entry = b"\x48\x83\xec\x10\x4c\x89\x64\x24\x10";
    let offset = file.data().windows(entry.len()).position(|it| it == entry);
    let mut space = AddressSpace::new();
    space.map_generated(CALLERS..CALLERS + 0x1000);
    space.map(BASE..BASE + file.data().len() as u64, 0, file.handle(None));
    let stack = Vec::from_iter((0..64).flat_map(|index| u64::to_le_bytes(CALLERS + 8 * index)));
    let registers = Registers::new(Arch::X86_64, BASE + offset.unwrap() as u64, STACK);
    let mut unwinder = Unwinder::new();
    let trace = unwinder.unwind(&space, &registers, Snapshot::new(STACK, &stack));
    assert_eq!(
        trace.frames().get(1).map(|it| it.address()),
        Some(CALLERS + 72)
    );
}
