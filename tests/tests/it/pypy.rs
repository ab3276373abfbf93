//! PyPy's traces, which reach their stubs through r11.

use unspool::{AddressSpace, Arch, Module, Registers, Snapshot, Unwinder};

const STUBS: u64 = 0x7f00_0010_0000;
const TRACE: u64 = STUBS + 0x100;
const CALLER: u64 = 0x30_0010;
const DECOY: u64 = 0x30_0020;
const STACK: u64 = 0x7000_0000;

/// `add rsp, 24; ret`
const FOOTER: &[u8] = b"\x48\x83\xc4\x18\xc3";

/// The callers of a sample at `offset` in the trace.
fn callers(stub: &[u8], trace: &[&[u8]], offset: u64, stack: &[u64]) -> Vec<u64> {
    let mut code = stub.to_vec();
    code.resize(0x100, 0xcc);
    code.extend(trace.concat());
    code.resize(0x200, 0xcc);
    let mut space = AddressSpace::new();
    space.map_generated(0x30_0000..0x40_0000);
    let module = Module::generated(Arch::X86_64, STUBS, code).build();
    space.map(STUBS..STUBS + 0x200, 0, module.into());
    let bytes: Vec<u8> = stack.iter().flat_map(|word| word.to_le_bytes()).collect();
    let registers = Registers::new(Arch::X86_64, TRACE + offset, STACK);
    let mut unwinder = Unwinder::new();
    let trace = unwinder.unwind(&space, &registers, Snapshot::new(STACK, &bytes));
    trace.frames()[1..].iter().map(|it| it.address()).collect()
}

#[test]
fn a_trace_leaves_by_a_jump_to_a_constant() {
    // `movabs r11, STUBS + 8; push r11; lea r11, [r11 - 8]; jmp r11`, and there `pop rax`.
    let address = (STUBS + 8).to_le_bytes();
    let exit: [&[u8]; 3] = [
        b"\x49\xbb",
        &address,
        b"\x41\x53\x4d\x8d\x5b\xf8\x41\xff\xe3",
    ];
    let stub = [b"\x58", FOOTER].concat();
    assert_eq!(
        callers(&stub, &exit, 0, &[DECOY, DECOY, DECOY, CALLER]),
        [CALLER]
    );
}

#[test]
fn a_stub_that_pops_its_argument_is_passed() {
    // `push r8; lea r11, [r11 - 8]; call r11`, and there `ret 8`.
    let barrier = b"\x41\x50\x4d\x8d\x5b\xf8\x41\xff\xd3";
    let stack = [0, DECOY, DECOY, DECOY, CALLER];
    let found = callers(b"\xc2\x08\x00", &[barrier, FOOTER], 6, &stack);
    assert_eq!(found, [CALLER]);
}

#[test]
fn a_jump_through_r11_is_followed_from_the_load_before_the_pc() {
    // `movabs r11, STUBS + 8; xor eax, eax; lea r11, [r11 - 8]; jmp r11`
    let address = (STUBS + 8).to_le_bytes();
    let exit: [&[u8]; 3] = [
        b"\x49\xbb",
        &address,
        b"\x31\xc0\x4d\x8d\x5b\xf8\x41\xff\xe3",
    ];
    for offset in [10, 12, 16] {
        assert_eq!(
            callers(FOOTER, &exit, offset, &[DECOY, DECOY, DECOY, CALLER]),
            [CALLER]
        );
    }
}

#[test]
fn a_stub_that_may_return_for_its_caller_has_its_own_frame() {
    // `jz 1f; ret; 1: add rsp, 8` and the trace's footer, and the same with the two ways swapped.
    let raise = [b"\x48\x83\xc4\x08", FOOTER].concat();
    let stack = [CALLER, 0, 0, 0, DECOY];
    assert_eq!(
        callers(&[], &[b"\x74\x01\xc3", &raise], 0, &stack),
        [CALLER]
    );
    assert_eq!(
        callers(&[], &[b"\x75\x09", &raise, b"\xc3"], 0, &stack),
        [CALLER]
    );
}
