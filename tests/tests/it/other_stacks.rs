//! Stacks that a runtime or a fiber library made for itself.

use unspool::{
    AddressSpace, Arch, End, Function, Memory, Method, Module, ModuleBuilder, Options, Registers,
    Role, Snapshot, Unwinder,
};
use unspool_synthetic::Outcome;

const CODE: u64 = 0x1000;
const STACK: u64 = 0x7000_0000;

fn space(module: ModuleBuilder) -> AddressSpace {
    let mut space = AddressSpace::new();
    space.map(0..0x2000, 0, module.build().into());
    space
}

fn walk(space: &AddressSpace, registers: &Registers, words: &[u64]) -> Outcome {
    let stack: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    let [fast, plain] = [true, false].map(|shortcuts| {
        let mut unwinder = Unwinder::with_options(Options::new().shortcuts(shortcuts));
        Outcome::from(unwinder.unwind(space, registers, Snapshot::new(STACK, &stack)))
    });
    assert_eq!(fast, plain);
    fast
}

#[test]
fn a_boost_fiber_ends_at_its_root() {
    // Each is a function that returns at once, and then the end of `make_fcontext`.
    let x86 = |jump: &[u8], mark: &[u8]| {
        [
            &[0xc3, 0x55],
            jump,
            mark,
            &[0x48, 0x31, 0xff, 0xe8, 0, 1, 0, 0, 0xf4],
        ]
        .concat()
    };
    let arm = |store: u32| {
        let words = [
            0xd65f_03c0,
            0x1000_0061,
            store,
            0xd65f_03c0,
            0xd280_0000,
            0x9400_0100,
        ];
        words.map(u32::to_le_bytes).concat()
    };
    for (arch, code, finish, is_boost) in [
        (Arch::X86_64, x86(&[0xff, 0xe3], &[]), 4, true),
        (
            Arch::X86_64,
            x86(&[0xff, 0xe3], &[0xf3, 0x0f, 0x1e, 0xfa]),
            4,
            true,
        ),
        (Arch::X86_64, x86(&[0x90, 0x90], &[]), 4, false),
        (Arch::Aarch64, arm(0xf900_4c01), 16, true),
        (Arch::Aarch64, arm(0xf900_0001), 16, false),
    ] {
        let space = space(Module::builder(arch).code(CODE, code));
        let mut registers = Registers::new(arch, CODE, STACK);
        registers.set(30, CODE + finish);
        let outcome = walk(&space, &registers, &[CODE + finish]);
        let has_root = (outcome.frames.len(), outcome.end) == (2, End::Root);
        assert_eq!(has_root, is_boost, "{outcome:x?}");
    }
}

/// `mov (%r14), %rsp`
const SWITCH: [u8; 3] = [0x49, 0x8b, 0x26];
/// `sub %rax, %rsp`
const ALLOCA: [u8; 3] = [0x48, 0x29, 0xc4];
/// The root calls the function in its first five bytes.
const IN_ROOT: u64 = CODE + 5;

/// A root, and a function with a frame pointer that is sampled after it has changed sp so.
fn changing_sp(change: [u8; 3], fp: u64) -> (AddressSpace, Registers) {
    let root = [0xe8, 1, 0, 0, 0, 0xf4];
    let code = [
        &root[..],
        &[0x55, 0x48, 0x89, 0xe5],
        &change,
        &[0x90, 0xc9, 0xc3],
    ];
    let module = Module::builder(Arch::X86_64).code(CODE, code.concat());
    let functions = [
        Function::new(CODE, 6).with_role(Role::Root),
        Function::new(CODE + 6, 10),
    ];
    let mut registers = Registers::new(Arch::X86_64, CODE + 13, STACK);
    registers.set(6, fp);
    (space(module.functions(functions)), registers)
}

#[test]
fn a_far_caller_is_on_another_stack_only_if_the_code_switched() {
    let end = |change, fp| {
        let (space, registers) = changing_sp(change, fp);
        walk(&space, &registers, &[0; 8]).end
    };
    assert_eq!(end(SWITCH, STACK + (1 << 20)), End::StackSwitch);
    assert_eq!(end(SWITCH, STACK - (1 << 20)), End::StackSwitch);
    assert_ne!(end(ALLOCA, STACK + (1 << 20)), End::StackSwitch);
    assert_ne!(end(SWITCH, STACK + 0x100), End::StackSwitch);
}

#[test]
fn with_all_of_memory_a_walk_follows_a_switch_downwards() {
    const FIRST_STACK: u64 = 0x10_0000;
    let (space, registers) = changing_sp(SWITCH, FIRST_STACK);
    let record = [0, IN_ROOT].map(u64::to_le_bytes).concat();
    let memory: &dyn Memory = &Snapshot::new(FIRST_STACK, &record);
    let mut unwinder = Unwinder::new();
    let trace = unwinder.unwind_memory(&space, &registers, memory, |_, _| {});
    let caller = trace.frames()[1];
    assert_eq!(
        (caller.address(), caller.method(), trace.end()),
        (IN_ROOT, Method::Code, End::Root)
    );
}

#[test]
fn the_other_stack_may_wait_in_the_frame_pointer_as_under_wine() {
    // mov %rcx, %rbp; je 1f; 1: mov %rbp, %rsp; nop
    let code = vec![0x48, 0x89, 0xcd, 0x74, 0, 0x48, 0x89, 0xec, 0x90];
    let entry = [0x1000_u32, 0x1009, 0x3000].map(u32::to_le_bytes).concat();
    let in_rbp = vec![1, 0, 2, 5, 0, 0x03, 0, 0x50];
    let module = Module::builder(Arch::X86_64).code(CODE, code);
    let space = space(module.pdata(0, entry).xdata(0x3000, in_rbp));
    let mut registers = Registers::new(Arch::X86_64, CODE + 8, STACK);
    registers.set(6, STACK - (1 << 20));
    assert_eq!(walk(&space, &registers, &[0; 8]).end, End::StackSwitch);
}

#[test]
fn wines_dispatcher_returns_to_a_system_call() {
    let callers = |shared_page: u8| {
        // A root that calls the function after it, and a `ret` that stands in for the dispatcher.
        let root = [0xe8, 1, 0, 0, 0, 0xf4];
        let test = [0xf6, 0x04, 0x25, 0x08, 0x03, shared_page, 0x7f, 1];
        let code = [&root[..], &test, &[0x75, 3, 0x0f, 0x05, 0xc3, 0xc3]].concat();
        let module = Module::builder(Arch::X86_64).code(CODE, code);
        let space = space(module.functions([Function::new(CODE, 6).with_role(Role::Root)]));
        let registers = Registers::new(Arch::X86_64, CODE + 19, STACK);
        let outcome = walk(&space, &registers, &[CODE + 18, IN_ROOT]);
        (outcome.frames.len() - 1, outcome.end == End::Root)
    };
    assert_eq!(callers(0xfe), (2, true));
    assert_eq!(callers(0xfd), (0, false));
}
