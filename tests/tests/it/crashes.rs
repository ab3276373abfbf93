//! Stacks as crashes leave them: after a call through a bad pointer, on several stacks, in blanked code.

use unspool::{Arch, End, Function, Memory, Role, Snapshot, Unwinder};

use crate::tiny::{BASE, STACK, at, code, debug_frame, space, stack, walk};

const WILD: u64 = 0x1234_5670;
const HLT: &[u8] = &[0xf4];

fn root(size: u64) -> [Function; 1] {
    [Function::new(0, size).with_role(Role::Root)]
}

#[test]
fn a_call_through_a_bad_pointer_has_its_caller_on_every_architecture() {
    // A call through the register whose number follows, and the link register if there is one.
    let calls: [(Arch, &[u8], u16, Option<u16>); 5] = [
        (Arch::X86_64, &[0x90, 0x90, 0xff, 0xd0], 0, None),
        (Arch::X86, &[0x90, 0x90, 0xff, 0xd0], 0, None),
        (Arch::Aarch64, &[0, 0, 0x3f, 0xd6], 0, Some(30)),
        (Arch::Arm, &[0x30, 0xff, 0x2f, 0xe1], 0, Some(14)),
        (Arch::Riscv64, &[0xe7, 0, 5, 0], 10, Some(1)),
    ];
    for (arch, call, pointer, link) in calls {
        let space = space(code(arch, &[call, call]).functions(root(8)));
        let from = |pc, value| {
            let others = [(pointer, value), (link.unwrap_or(3), BASE + 4)];
            walk(&space, &at(arch, pc, &others), &[BASE + 4])
        };
        assert_eq!(from(0, 0), (vec![4], End::Root), "{arch}");
        assert_eq!(from(WILD, WILD), (vec![4], End::Root), "{arch}");
        // The call went elsewhere: this is unknown code, with an old return address at hand.
        assert_eq!(from(WILD, WILD - 64), (vec![], End::Unmapped), "{arch}");
    }
}

/// Two stretches of memory.
struct Both<'a>(Snapshot<'a>, Snapshot<'a>);

impl Memory for Both<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        self.0.read(address, buffer) || self.1.read(address, buffer)
    }
}

#[test]
fn a_bad_pointer_in_memory_is_read_where_it_can_be() {
    const POINTER: u64 = 0x50_0000;
    // call *8(%rax)
    let space = space(code(Arch::X86_64, &[&[0xff, 0x50, 8], HLT]).functions(root(4)));
    let (registers, top) = (
        at(Arch::X86_64, WILD, &[(0, POINTER - 8)]),
        (BASE + 3).to_le_bytes(),
    );
    assert_eq!(
        walk(&space, &registers, &[BASE + 3]),
        (vec![], End::Unmapped)
    );
    for (pointer, end) in [(WILD, End::Root), (WILD + 16, End::Unmapped)] {
        let pointer = pointer.to_le_bytes();
        let memory = Both(Snapshot::new(STACK, &top), Snapshot::new(POINTER, &pointer));
        assert_eq!(
            Unwinder::new()
                .unwind_memory(&space, &registers, &memory, |_, _| {})
                .end(),
            end
        );
    }
}

/// At 0 a root that calls 6, which keeps a frame pointer, takes sp from rsi and calls.
fn switching() -> unspool::AddressSpace {
    let switch: &[u8] = &[
        0x55, 0x48, 0x89, 0xe5, 0x48, 0x89, 0xf4, 0xff, 0xd7, 0xc9, 0xc3,
    ];
    let rows = [0x41, 0x0e, 16, 0x80 | 6, 2, 0x43, 0x0d, 6, 0x46, 0x0c, 7, 8];
    let module = code(Arch::X86_64, &[&[0xe8, 1, 0, 0, 0], HLT, switch]).functions(root(6));
    space(module.debug_frame(debug_frame(Arch::X86_64, &[(6, 11, &rows)])))
}

#[test]
fn with_all_memory_a_walk_crosses_to_a_stack_near_or_far_higher_or_lower() {
    for distance in [-0x100_0000, -0x100, 0x100, 0x100_0000] {
        let old = STACK.wrapping_add_signed(distance);
        let record = stack(Arch::X86_64, &[0, BASE + 5]);
        let (space, registers) = (switching(), at(Arch::X86_64, BASE + 13, &[(6, old)]));
        let (memory, mut unwinder) = (Snapshot::new(old, &record), Unwinder::new());
        let trace = unwinder.unwind_memory(&space, &registers, &memory, |_, _| {});
        assert_eq!(
            (trace.frames().len(), trace.end()),
            (2, End::Root),
            "{distance:x}"
        );
    }
}

#[test]
fn stacks_that_lead_to_each_other_give_each_frame_once() {
    let (one, other) = (STACK + 0x100, STACK - 0x100_0000);
    let [first, second] = [other, one].map(|next| stack(Arch::X86_64, &[next, BASE + 15]));
    let memory = Both(Snapshot::new(one, &first), Snapshot::new(other, &second));
    let (space, registers, mut unwinder) = (
        switching(),
        at(Arch::X86_64, BASE + 13, &[(6, one)]),
        Unwinder::new(),
    );
    let trace = unwinder.unwind_memory(&space, &registers, &memory, |_, _| {});
    assert_eq!((trace.frames().len(), trace.end()), (3, End::NoProgress));
}

#[test]
fn a_snapshot_is_exhausted_only_where_a_larger_one_would_help() {
    let rows = [0x0c, 6, 16, 0x80 | 6, 2];
    let mut space = space(
        code(Arch::X86_64, &[&[0x90; 16]]).debug_frame(debug_frame(Arch::X86_64, &[(1, 8, &rows)])),
    );
    space.map_generated(BASE + 0x1000..BASE + 0x2000);
    for (pc, fp, end) in [
        (4, STACK + 0x10_0000, End::SnapshotExhausted),
        (4, STACK + (1 << 40), End::BadUnwindInfo),
        (4, 0x1000, End::BadUnwindInfo),
        (4, STACK - 0x1000, End::NoProgress),
        (0x1100, STACK + 0x1000, End::SnapshotExhausted),
        (0x1100, STACK + 0x1001, End::NoUnwindInfo),
        (0x1100, STACK + 0x10_0000, End::NoUnwindInfo),
    ] {
        assert_eq!(
            walk(&space, &at(Arch::X86_64, BASE + pc, &[(6, fp)]), &[0; 4]),
            (vec![], end),
            "{pc:x} {fp:x}"
        );
    }
}

#[test]
fn blanked_code_refutes_no_return_address_and_gives_no_rule() {
    let frames = debug_frame(Arch::X86_64, &[(16, 16, &[]), (32, 16, &[0x07, 16])]);
    // A function that has its code follows the zeros.
    let space = space(code(Arch::X86_64, &[&[0; 64], &[0xc3]]).debug_frame(frames));
    assert_eq!(
        walk(&space, &at(Arch::X86_64, BASE + 20, &[]), &[BASE + 40]),
        (vec![40], End::Root)
    );
    assert_eq!(
        walk(&space, &at(Arch::X86_64, BASE + 56, &[]), &[BASE + 40]),
        (vec![], End::NoUnwindInfo)
    );
}

#[test]
fn each_refused_rule_says_why() {
    let frames = debug_frame(Arch::X86_64, &[(1, 8, &[0x0f, 3, 0x77, 16, 0x96])]);
    let space = space(code(Arch::X86_64, &[&[0x90; 8], &[0xc3]]).debug_frame(frames));
    let (words, mut unwinder) = (stack(Arch::X86_64, &[BASE + 3, WILD]), Unwinder::new());
    let (_, steps) = unwinder.explain(
        &space,
        &at(Arch::X86_64, BASE + 4, &[]),
        &Snapshot::new(STACK, &words),
    );
    let told: Vec<_> = steps
        .iter()
        .map(|step| (step.rule(), step.refusal()))
        .collect();
    assert_eq!(
        told,
        [
            (
                "cfa=expr(rsp+16; nop) ra=[cfa-8]",
                Some("the return address is not in executable memory")
            ),
            (
                "cfa=rsp+8 ra=[cfa-8]",
                Some("no call precedes the return address")
            ),
        ]
    );
}
