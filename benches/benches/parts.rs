//! The cost of each part of the walk, on generated stacks.

use std::hint::black_box;

use divan::Bencher;
use divan::counter::ItemsCount;
use unspool::{AddressSpace, Arch, ModuleHandle, Unwinder};
use unspool_elf::ElfFile;
use unspool_synthetic::{Dice, Library, Process, State, Variety};

const ARCHES: [Arch; 5] = [
    Arch::X86_64,
    Arch::Aarch64,
    Arch::X86,
    Arch::Arm,
    Arch::Riscv64,
];

fn main() {
    divan::main();
}

/// Unrelated stacks of 32 frames in one library, so that none predicts the next.
fn stacks(arch: Arch, functions: usize) -> (AddressSpace, Vec<State>) {
    let noise = Dice::noise(1, 1 << 22);
    let dice = &mut Dice::new(&noise);
    let mut process = Process::new(vec![Library::generate(
        dice,
        arch,
        functions,
        Variety::Common,
    )]);
    let mut stack = |_| {
        process.leave(usize::MAX);
        (0..30).for_each(|_| process.call(dice));
        process.sample(dice)
    };
    let states = (0..64).map(&mut stack).collect();
    (process.space, states)
}

fn unwind_all(
    unwinder: &mut Unwinder,
    space: &AddressSpace,
    samples: &[(unspool::Registers, &State)],
) {
    for (registers, state) in samples {
        assert_eq!(
            black_box(unwinder.unwind(space, registers, state.snapshot()).frames()).len(),
            32
        );
    }
}

/// Frames whose rules are all cached.
#[divan::bench(args = ARCHES)]
fn cache_hit(bencher: Bencher, arch: Arch) {
    let (space, states) = stacks(arch, 100);
    let samples: Vec<_> = states
        .iter()
        .map(|state| (state.registers(), state))
        .collect();
    let mut unwinder = Unwinder::new();
    bencher
        .counter(ItemsCount::new(64 * 32usize))
        .bench_local(|| unwind_all(&mut unwinder, &space, &samples));
}

/// Frames in functions that the unwinder has hardly ever seen: 2,048 frames among 50,000 functions.
#[divan::bench(args = ARCHES, sample_size = 1)]
fn cache_miss(bencher: Bencher, arch: Arch) {
    let (space, states) = stacks(arch, 50_000);
    let samples: Vec<_> = states
        .iter()
        .map(|state| (state.registers(), state))
        .collect();
    bencher
        .counter(ItemsCount::new(64 * 32usize))
        .with_inputs(Unwinder::new)
        .bench_local_refs(|unwinder| unwind_all(unwinder, &space, &samples));
}

#[divan::bench]
fn new_unwinder() -> Unwinder {
    Unwinder::new()
}

/// Opens this benchmark's own executable and makes its module.
#[divan::bench]
fn load_module(bencher: Bencher) {
    let path = std::env::current_exe().unwrap();
    bencher.bench(|| ElfFile::open(&path).unwrap().module().unwrap());
}

/// The same file's symbols and `.debug_frame`.
#[divan::bench]
fn load_debug_part(bencher: Bencher) {
    let path = std::env::current_exe().unwrap();
    bencher.bench(|| ElfFile::open(&path).unwrap().debug_module(None).unwrap());
}

/// Maps and unmaps one library among many, and unwinds a stack in between, as a program that loads plugins does.
#[divan::bench(args = [10, 1000, 100_000])]
fn mapping_churn(bencher: Bencher, mappings: u64) {
    let (mut space, states) = stacks(Arch::X86_64, 100);
    let (samples, plugin) = ([(states[0].registers(), &states[0])], ModuleHandle::new());
    (1..=mappings)
        .for_each(|index| space.map(index << 16..(index << 16) + 0x1000, 0, plugin.clone()));
    let mut unwinder = Unwinder::new();
    bencher.bench_local(|| {
        space.map(0x1_8000..0x1_9000, 0, plugin.clone());
        unwind_all(&mut unwinder, &space, &samples);
        space.unmap(0x1_8000..0x1_9000);
    });
}
