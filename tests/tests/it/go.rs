//! Go's table of functions, in every form, and the way from a system stack to a goroutine's.

use unspool::{
    AddressSpace, Arch, CodeAddress, End, GoTable, Module, Options, Registers, Snapshot, Unwinder,
};
use unspool_synthetic::{GO_FORMS, GO_TREE, GoSpec, go_table};

const TEXT: u64 = 0x1000;
const STACK: u64 = 0x7000_0000;

/// Each function has 0x100 bytes. It has no frame in its first and last 16.
fn function(name: &'static str, flags: u8, frame: i32) -> GoSpec {
    GoSpec {
        name,
        flags,
        frames: match frame {
            0 => vec![(0, 0x100)],
            _ => vec![(0, 0x10), (frame, 0xe0), (0, 0x10)],
        },
        ..GoSpec::default()
    }
}

const fn inside(index: u64) -> u64 {
    TEXT + 0x100 * index + 0x20
}

const EXIT: u64 = inside(0);
const WORK: u64 = inside(1);
const PREEMPT: u64 = inside(2);
const SYSTEM_STACK: u64 = inside(3);
const SWITCHED: u64 = inside(4);
const CGO_CALL: u64 = inside(5);
const MORE_STACK: u64 = inside(6);
const NEW_STACK: u64 = inside(7);
const SCHEDULE: u64 = inside(8);

/// A program with no code, so that nothing but its table can lead anywhere.
fn space(arch: Arch, form: u8, has_flags: bool) -> AddressSpace {
    let (top, writes_sp) = if has_flags { (1, 2) } else { (0, 0) };
    let functions = [
        function("runtime.goexit", top, 0),
        function("main.work", 0, 0x200),
        function("runtime.asyncPreempt", 0, 16),
        function("runtime.systemstack", writes_sp, 16),
        function("runtime.systemstack_switch", 0, 16),
        function("runtime.asmcgocall", writes_sp, 16),
        function("runtime.morestack", writes_sp, 0),
        function("runtime.newstack", 0, 16),
        function("runtime.schedule", 0, 16),
    ];
    let quantum = if arch == Arch::Aarch64 { 4 } else { 1 };
    let table = GoTable::new(go_table(form, quantum, TEXT, &functions).into(), TEXT).unwrap();
    let mut space = AddressSpace::new();
    space.map(
        0..0x2000,
        0,
        Module::builder(arch).go_table(table).build().into(),
    );
    space
}

/// Memory from [`STACK`] on that is zero but for these words, each at its offset.
fn memory(words: &[(u64, u64)]) -> Vec<u8> {
    let mut bytes = vec![0; 0x4000];
    for &(offset, value) in words {
        bytes[offset as usize..][..8].copy_from_slice(&value.to_le_bytes());
    }
    bytes
}

fn walk(
    space: &AddressSpace,
    registers: &Registers,
    words: &[(u64, u64)],
) -> (Vec<CodeAddress>, End) {
    let bytes = memory(words);
    let [fast, plain] = [true, false].map(|shortcuts| {
        let mut unwinder = Unwinder::with_options(Options::new().shortcuts(shortcuts));
        let trace = unwinder.unwind(space, registers, Snapshot::new(STACK, &bytes));
        let callers = trace.frames()[1..].iter().map(|it| it.code_address());
        (callers.collect(), trace.end())
    });
    assert_eq!(fast, plain);
    fast
}

fn at(arch: Arch, pc: u64, link: u64) -> Registers {
    let mut registers = Registers::new(arch, pc, STACK);
    if arch == Arch::Aarch64 {
        registers.set(30, link);
    }
    registers
}

#[test]
fn every_form_gives_frames_roots_and_switches() {
    use CodeAddress::Return;
    let forms = GO_FORMS.map(|form| (form, true));
    for (form, has_flags) in forms.into_iter().chain([(GO_FORMS[0], false)]) {
        let x86 = (
            Arch::X86_64,
            [(0, WORK), (0x208, EXIT)],
            [(0x200, SYSTEM_STACK)],
        );
        let arm = (Arch::Aarch64, [(8, 0), (0, EXIT)], [(0, SYSTEM_STACK)]);
        for (arch, at_entry, in_body) in [x86, arm] {
            let space = space(arch, form, has_flags);
            assert_eq!(
                walk(&space, &at(arch, WORK - 0x20, WORK), &at_entry),
                (vec![Return(WORK), Return(EXIT)], End::Root)
            );
            assert_eq!(
                walk(&space, &at(arch, WORK, 0), &in_body),
                (vec![Return(SYSTEM_STACK)], End::StackSwitch)
            );
        }
    }
}

#[test]
fn a_preempted_function_was_interrupted_and_keeps_its_link_register() {
    let entry = WORK - 0x20;
    for (arch, words) in [
        (Arch::X86_64, [(16, entry), (24, EXIT)]),
        (Arch::Aarch64, [(0, entry), (16, EXIT)]),
    ] {
        let callers = vec![CodeAddress::Exact(entry), CodeAddress::Return(EXIT)];
        assert_eq!(
            walk(
                &space(arch, GO_FORMS[2], true),
                &at(arch, PREEMPT, 0),
                &words
            ),
            (callers, End::Root)
        );
    }
}

#[test]
fn every_form_gives_names_lines_and_inlined_calls() {
    let work = GoSpec {
        lines: vec![(300, 0x80), (7, 0x80)],
        inlined: vec![(-1, 0x80), (1, 0x80)],
        ..function("main.work", 0, 8)
    };
    for form in GO_FORMS {
        let functions = [function("main.inlined", 0, 0), work.clone()];
        let table = GoTable::new(go_table(form, 1, TEXT, &functions).into(), TEXT).unwrap();
        assert!(
            table
                .function_at(TEXT - 1)
                .or(table.function_at(TEXT + 0x200))
                .is_none()
        );
        let (function, late) = (table.function_at(WORK).unwrap(), WORK + 0x60);
        assert_eq!(function.name(), b"main.work");
        assert_eq!(function.position(WORK), Some((&b"main.go"[..], 300)));
        assert_eq!(function.position(late), Some((&b"main.go"[..], 7)));
        assert_eq!(
            [WORK, late].map(|at| function.inlined_at(at)),
            [None, Some(1)]
        );
        assert_eq!(function.inlined_tree(0), Some(GO_TREE));
        let call: &[u32] = if form == 0xf1 {
            &[9, 0, 0x20, 9]
        } else {
            &[9, 9, 9, 0, 0x20]
        };
        let tree: Vec<_> = call
            .repeat(2)
            .into_iter()
            .flat_map(u32::to_le_bytes)
            .collect();
        assert_eq!(
            table.inlined_call(&tree, 1),
            Some((&b"main.inlined"[..], 0x20))
        );
    }
}

/// The callers of `newstack` or `schedule`, called on the system stack through `switch`, with all of
/// memory at hand. `changes` are made to a thread whose goroutine waits in `main.work`.
fn from_system_stack(arch: Arch, pc: u64, switch: u64, changes: &[(u64, u64)]) -> (Vec<u64>, End) {
    const G0: u64 = 0x1000;
    const M: u64 = 0x1100;
    const G: u64 = 0x1200;
    const TOP: u64 = 0x3000;
    let is_x86 = arch == Arch::X86_64;
    // Where a frame of 16 bytes has its return address, and how much it takes in all.
    let (link, size) = if is_x86 { (16, 24) } else { (0, 16) };
    let mut words = vec![(link, switch)];
    if pc == SCHEDULE {
        words = vec![(link, NEW_STACK), (size + link, switch)];
    }
    let pointers = [
        (G0, 0),
        (G0 + 8, 0x800),
        (G0 + 48, M),
        (M, G0),
        (M + 184, G),
        (G, 0x2000),
        (G + 8, 0x4000),
        (G + 48, M),
        (G + 56, TOP),
        (G + 72, G),
    ];
    words.extend(pointers.map(|(offset, target)| (offset, STACK + target)));
    let (g, depth) = if is_x86 { (8, 0) } else { (0, 8) };
    words.extend(match switch {
        MORE_STACK => vec![(G + 64, WORK - 0x1c), (G + 96, EXIT), (TOP, EXIT)],
        _ => vec![
            (G + 64, SWITCHED),
            (size + g, STACK + G),
            (size + depth, 0x4000 - TOP),
            (TOP + link, WORK),
            (TOP + size + if is_x86 { 0x200 } else { 0 }, EXIT),
        ],
    });
    words.extend(changes);
    let mut registers = at(arch, pc, 0);
    registers.set(if is_x86 { 14 } else { 28 }, STACK + G0);
    let (space, bytes) = (space(arch, GO_FORMS[2], true), memory(&words));
    let (mut unwinder, all) = (Unwinder::new(), Snapshot::new(STACK, &bytes));
    let trace = unwinder.unwind_memory(&space, &registers, &all, |_, _| {});
    let callers = trace.frames()[1..].iter().map(|frame| frame.address());
    (callers.collect(), trace.end())
}

#[test]
fn a_walk_with_all_of_memory_goes_on_to_the_goroutine() {
    for arch in [Arch::X86_64, Arch::Aarch64] {
        for (switch, caller) in [
            (SYSTEM_STACK, WORK),
            (CGO_CALL, WORK),
            (MORE_STACK, WORK - 0x1c),
        ] {
            let whole = (vec![switch, caller, EXIT], End::Root);
            assert_eq!(from_system_stack(arch, NEW_STACK, switch, &[]), whole);
            let short = (vec![switch], End::StackSwitch);
            let no_goroutine = [(0x1200 + 72, 0)];
            assert_eq!(
                from_system_stack(arch, NEW_STACK, switch, &no_goroutine),
                short
            );
        }
    }
}

#[test]
fn a_goroutine_that_did_not_make_the_switch_is_not_taken() {
    for arch in [Arch::X86_64, Arch::Aarch64] {
        let end = |pc, switch, changes: &[_]| from_system_stack(arch, pc, switch, changes).1;
        assert_eq!(end(SCHEDULE, MORE_STACK, &[]), End::StackSwitch);
        assert_eq!(
            end(NEW_STACK, SYSTEM_STACK, &[(0x1200 + 64, WORK)]),
            End::StackSwitch
        );
        assert_eq!(
            end(NEW_STACK, SYSTEM_STACK, &[(0x1008, STACK)]),
            End::StackSwitch
        );
        assert_eq!(
            end(NEW_STACK, CGO_CALL, &[(0x1208, STACK + 0x4008)]),
            End::StackSwitch
        );
    }
}
