//! How the cost grows with the input, with threads, and with the size of a library.
//!
//! `cargo bench -p unspool-bench --bench growth -- [LARGE_LIBRARY]`

use std::hint::black_box;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection};
use unspool::{
    AddressSpace, Arch, Frame, ModuleHandle, Options, Part, Registers, Snapshot, Unwinder,
};
use unspool_bench::timing::timed;
use unspool_elf::ElfFile;
use unspool_synthetic::{Dice, Library, Process, State, Variety};

const ROUNDS: usize = 7;

#[derive(Clone, Copy)]
struct Shape {
    samples: usize,
    processes: usize,
    mappings: usize,
    depth: usize,
    stacks: usize,
}

const BASE: Shape = Shape {
    samples: 10_000,
    processes: 100,
    mappings: 100,
    depth: 50,
    stacks: 997,
};

/// A thread's stacks: each shares a random part of its outer frames with the one before.
fn stacks(Shape { depth, stacks, .. }: Shape) -> (AddressSpace, Vec<(Registers, State)>) {
    let noise = Dice::noise(1, 1 << 24);
    let dice = &mut Dice::new(&noise);
    let mut process = Process::new(vec![Library::generate(
        dice,
        Arch::X86_64,
        500,
        Variety::Common,
    )]);
    let stack = |_| {
        process.leave(dice.index(depth));
        (process.depth() + 1..depth).for_each(|_| process.call(dice));
        let state = process.sample(dice);
        (state.registers(), state)
    };
    let states = (0..stacks).map(stack).collect();
    (process.space, states)
}

/// The CPU time to fork the processes, give each its mappings, and unwind the samples, which take turns among them.
fn cost(shape: Shape, (parent, states): &(AddressSpace, Vec<(Registers, State)>)) -> f64 {
    let library = ModuleHandle::new();
    let round = || {
        let mut unwinder = Unwinder::with_options(Options::new().max_depth(shape.depth));
        let mut spaces = vec![parent.clone(); shape.processes];
        for space in &mut spaces {
            (1..=shape.mappings as u64)
                .for_each(|at| space.map(at << 16..(at << 16) + 0x1000, 0, library.clone()));
        }
        for ((registers, state), space) in states
            .iter()
            .cycle()
            .zip(spaces.iter().cycle())
            .take(shape.samples)
        {
            assert_eq!(
                black_box(unwinder.unwind(space, registers, state.snapshot()).frames()).len(),
                shape.depth
            );
        }
    };
    (0..ROUNDS)
        .map(|_| timed(round).1)
        .fold(f64::INFINITY, f64::min)
}

fn growth() {
    let measure = |shape: Shape| cost(shape, &stacks(shape));
    // Each base is one in which the quantity that grows takes most of the time.
    let few_mappings = Shape {
        processes: 1,
        mappings: 10,
        ..BASE
    };
    // So few stacks that the processor's caches and branch predictor hold the shallow ones.
    let few_stacks = Shape {
        stacks: 97,
        ..few_mappings
    };
    let few_samples = Shape {
        samples: 100,
        ..BASE
    };
    for (name, small, large) in [
        (
            "samples",
            few_mappings,
            Shape {
                samples: BASE.samples * 10,
                ..few_mappings
            },
        ),
        (
            "depth, of 997 stacks",
            few_mappings,
            Shape {
                depth: BASE.depth * 10,
                ..few_mappings
            },
        ),
        (
            "depth, of 97 stacks",
            few_stacks,
            Shape {
                depth: BASE.depth * 10,
                ..few_stacks
            },
        ),
        (
            "processes",
            few_samples,
            Shape {
                processes: BASE.processes * 10,
                samples: 1000,
                ..BASE
            },
        ),
        (
            "mappings",
            few_samples,
            Shape {
                mappings: BASE.mappings * 10,
                ..few_samples
            },
        ),
    ] {
        let (small, large) = (measure(small) / 1e6, measure(large) / 1e6);
        println!(
            "ten times the {name:20}: {small:7.2} ms to {large:7.2} ms, {:.1}x",
            large / small
        );
    }
}

/// Contention would show as more CPU time for each thread's share of the work.
fn threads() {
    let (shape, shared) = (
        Shape {
            samples: 200_000,
            processes: 1,
            mappings: 0,
            ..BASE
        },
        &stacks(BASE),
    );
    let (alone, count) = (
        cost(shape, shared),
        std::thread::available_parallelism()
            .map_or(2, usize::from)
            .max(2),
    );
    let together = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..count)
            .map(|_| scope.spawn(|| cost(shape, shared)))
            .collect();
        workers
            .into_iter()
            .map(|worker| worker.join().unwrap())
            .fold(0.0, f64::max)
    });
    println!(
        "{count} threads that share modules: each takes {:.2}x the CPU time of one alone",
        together / alone
    );
}

const FIRST_STACK_FRAMES: usize = 32;
const SP: u64 = 0x7ffd_0000_0000;

/// Opens a library and unwinds a stack through it, from nothing. Gives each frame's stack pointer.
fn walk_new_library(path: &Path, pc: u64, stack: &[u8]) -> Result<Vec<u64>> {
    let (file, mut space) = (ElfFile::open(path)?, AddressSpace::new());
    space.map(0..file.data().len() as u64, 0, ModuleHandle::new());
    let load = |handle: &ModuleHandle, part| match part {
        Part::Main => handle.fill(part, file.module()),
        _ => handle.fill(part, file.debug_module(None)),
    };
    let (mut unwinder, registers) = (Unwinder::new(), Registers::new(Arch::X86_64, pc, SP));
    let trace = unwinder.unwind_loading(&space, &registers, Snapshot::new(SP, stack), load);
    Ok(trace
        .frames()
        .iter()
        .filter_map(Frame::stack_pointer)
        .collect())
}

/// Times a stack of call sites from all over a library's `.text`.
fn first_stack(path: &Path) -> Result<()> {
    let bytes = std::fs::read(path)?;
    let text = object::File::parse(&*bytes)?
        .section_by_name(".text")
        .and_then(|text| text.file_range());
    let (start, size) = text.context("the library has no .text")?;
    // `mov %rbx, %rdi; call`, which is seldom anything else.
    let after_call = |from: u64| {
        let found = bytes[from as usize..]
            .windows(4)
            .position(|code| code == [0x48, 0x89, 0xdf, 0xe8]);
        found.map(|offset| from + offset as u64 + 8)
    };
    let mut sites =
        (0..100).filter_map(|index| after_call(start + size / 100 * (index * 37 % 100)));

    // A frame's size is found by walking it with the next return address in every slot.
    let (mut pcs, mut stack) = (Vec::new(), Vec::new());
    while pcs.len() < FIRST_STACK_FRAMES {
        let site = sites
            .next()
            .context("too few call sites unwind by sp alone")?;
        let trial = [stack.clone(), site.to_le_bytes().repeat(512)].concat();
        let found = walk_new_library(path, *pcs.first().unwrap_or(&site), &trial)?;
        if found.len() > pcs.len() + 1 {
            stack = trial[..(found[pcs.len()] - SP) as usize].to_vec();
            pcs.push(site);
        }
    }
    let (frames, time) = timed(|| walk_new_library(path, pcs[0], &stack));
    ensure!(
        frames?.len() == FIRST_STACK_FRAMES,
        "the stack did not unwind"
    );
    let (name, megabytes) = (path.display(), bytes.len() >> 20);
    println!(
        "first stack from {name} ({megabytes} MB): {FIRST_STACK_FRAMES} frames in {:.2} ms, with opening and page faults",
        time / 1e6
    );
    Ok(())
}

fn main() -> Result<()> {
    if let Some(library) = std::env::args()
        .skip(1)
        .find(|argument| !argument.starts_with("--"))
    {
        first_stack(Path::new(&library))?;
    }
    growth();
    threads();
    Ok(())
}
