//! Pieces of generated code that come and go, under unwinders that remember.

use std::ops::Range;

use proptest::prelude::*;
use unspool::{
    AddressSpace, Arch, End, Function, GeneratedCode, Method, Module, ModuleHandle, Options,
    Registers, Snapshot, Unwinder,
};
use unspool_synthetic::Outcome;

const JIT: u64 = 0x10_0000;
const STACK: u64 = 0x7000_0000;
/// Where each [`function`] goes on after its call.
const AFTER_CALL: u64 = 6;

/// A function that has this many words in its frame, and keeps no frame pointer.
fn function(words: u8) -> ModuleHandle {
    let size = 8 * words;
    let code = vec![
        0x48, 0x83, 0xec, size, 0xff, 0xd0, 0x48, 0x83, 0xc4, size, 0xc3,
    ];
    let module = Module::generated(Arch::X86_64, 0, code).functions([Function::new(0, 11)]);
    module.build().into()
}

fn walk(unwinder: &mut Unwinder, space: &AddressSpace, pc: u64, words: &[u64]) -> Outcome {
    let stack: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    let mut registers = Registers::new(Arch::X86_64, pc, STACK);
    registers.set(6, STACK + 16);
    let trace = unwinder.unwind(space, &registers, Snapshot::new(STACK, &stack));
    trace.into()
}

#[test]
fn a_piece_is_crossed_by_its_code_until_it_is_retired() {
    let (mut space, mut unwinder) = (AddressSpace::new(), Unwinder::new());
    space.map_generated(JIT..JIT + 0x1000);
    let mut first_caller = |space: &AddressSpace| {
        let outcome = walk(
            &mut unwinder,
            space,
            JIT + 4,
            &[7, JIT + 0x100, 0, JIT + 0x200],
        );
        (
            outcome.frames[1].address() - JIT,
            outcome.frames[1].method(),
        )
    };
    assert_eq!(first_caller(&space), (0x200, Method::FramePointer));
    space.add_code(GeneratedCode::new(JIT..JIT + 11).with_module(function(1)));
    let earlier = space.clone();
    space.map_generated(JIT..JIT + 0x2000);
    assert_eq!(first_caller(&space), (0x100, Method::Code));
    assert_eq!(space.retire_code(JIT + 10..JIT + 20), Some(JIT..JIT + 11));
    assert_eq!(first_caller(&space), (0x200, Method::FramePointer));
    assert_eq!(first_caller(&earlier), (0x100, Method::Code));
}

#[test]
fn a_return_into_generated_code_need_not_follow_a_call() {
    let mut space = AddressSpace::new();
    space.add_code(GeneratedCode::new(JIT..JIT + 11).with_module(function(1)));
    let interpreter = Module::generated(Arch::X86_64, 2 * JIT, [0xff, 0xe0].repeat(8));
    space.map(2 * JIT..2 * JIT + 16, 0, interpreter.build().into());
    let outcome = walk(
        &mut Unwinder::new(),
        &space,
        JIT + 4,
        &[7, 2 * JIT + 8, 0, 0],
    );
    assert_eq!((outcome.frames.len(), outcome.end), (2, End::NoUnwindInfo));
}

#[test]
fn bounds_with_no_code_give_the_callers_that_a_frame_pointer_would_skip() {
    let module = Module::generated(Arch::X86_64, JIT, Vec::new()).segment(0, JIT, 0x20, true);
    let module = module.functions([Function::new(JIT, 0x20)]).build();
    let mut space = AddressSpace::new();
    space.map_generated(JIT..JIT + 0x1000);
    space.add_code(GeneratedCode::new(JIT..JIT + 0x20).with_module(module.into()));
    let callers = [0, 1, 4, 0x1f].map(|offset| {
        let top = if offset == 4 { 7 } else { JIT + 0x100 };
        let words = [top, JIT + 0x200, 0, JIT + 0x300];
        walk(&mut Unwinder::new(), &space, JIT + offset, &words).frames[1].address() - JIT
    });
    assert_eq!(callers, [0x100, 0x200, 0x300, 0x100]);
}

fn range() -> impl Strategy<Value = Range<u64>> {
    let edge = || (0..3_usize, 0..24_u64).prop_map(|(at, by)| [0, 1 << 63, !23][at] + by);
    (edge(), edge(), 0..5_u64).prop_map(|(start, end, size)| match size {
        0 => start..end,
        _ => start..start.saturating_add(size),
    })
}

proptest! {
    #[test]
    fn pieces_agree_with_a_list_in_every_clone(steps in prop::collection::vec((0..6, range()), 0..60)) {
        let (mut space, mut list) = (AddressSpace::new(), Vec::<Range<u64>>::new());
        let mut clones = Vec::new();
        for (step, range) in steps {
            list.retain(|old| range.is_empty() || old.end <= range.start || range.end <= old.start);
            match step {
                0 => _ = space.retire_code(range),
                1 => space.unmap(range),
                _ => {
                    space.add_code(GeneratedCode::new(range.clone()));
                    list.extend(Some(range).filter(|range| !range.is_empty()));
                }
            }
            clones.push((space.clone(), list.clone()));
        }
        for (space, list) in clones {
            for address in [0, 1 << 63, !23].into_iter().flat_map(|base| base..=base + 23) {
                let expected = list.iter().find(|range| range.contains(&address)).cloned();
                prop_assert_eq!(space.code_at(address).map(GeneratedCode::range), expected);
            }
        }
    }

    /// The stack stays the same, so whatever is remembered of it would be confirmed.
    #[test]
    fn nothing_is_remembered_of_a_piece_that_has_changed(
        slots in prop::collection::vec(0..6_u64, 24),
        steps in prop::collection::vec((0..6_u64, 0..4_u8), 0..30),
    ) {
        let start = |slot| JIT + 0x10 * slot;
        let mut words: Vec<_> = slots.into_iter().map(|slot| start(slot) + AFTER_CALL).collect();
        words[2] = STACK + 64;
        let functions = [0, 1, 2].map(function);
        let mut space = AddressSpace::new();
        space.map_generated(start(0)..start(4));
        space.map(start(4)..start(5), 0, function(1));
        let mut fast = Unwinder::new();
        let mut plain = Unwinder::with_options(Options::new().shortcuts(false));
        for (slot, size) in steps {
            let range = start(slot)..start(slot) + 11;
            match functions.get(usize::from(size)) {
                Some(module) => space.add_code(GeneratedCode::new(range).with_module(module.clone())),
                None => _ = space.retire_code(range),
            }
            for pc in [start(0) + 4, start(4) + 4] {
                prop_assert_eq!(walk(&mut fast, &space, pc, &words), walk(&mut plain, &space, pc, &words));
            }
        }
    }
}
