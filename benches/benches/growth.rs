//! How the cost grows with the input, with threads, and with the size of a library.
//!
//! `cargo bench -p unspool-bench --bench growth -- [LARGE_LIBRARY]`

use std::hint::black_box;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSegment, ObjectSymbol};
use unspool::{AddressSpace, Arch, ModuleHandle, Options, Registers, Snapshot, Unwinder};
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
}

const BASE: Shape = Shape {
    samples: 10_000,
    processes: 100,
    mappings: 100,
    depth: 50,
};

/// A thread's stacks: each shares a random part of its outer frames with the one before.
fn stacks(depth: usize) -> (AddressSpace, Vec<(Registers, State)>) {
    let noise = Dice::noise(1, 1 << 21);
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
    let states = (0..97).map(stack).collect();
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
    let measure = |shape: Shape| cost(shape, &stacks(shape.depth));
    // Each base is one in which the quantity that grows takes most of the time.
    let few_mappings = Shape {
        processes: 1,
        mappings: 10,
        ..BASE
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
            "depth",
            few_mappings,
            Shape {
                depth: BASE.depth * 10,
                ..few_mappings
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
            "ten times the {name:9}: {small:7.2} ms to {large:7.2} ms, {:.1}x",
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
        &stacks(BASE.depth),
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

/// Opens a library and unwinds 32 frames through it, from nothing.
fn first_stack(path: &Path) -> Result<()> {
    let bytes = std::fs::read(path)?;
    let file = object::File::parse(&*bytes)?;
    let functions = file
        .dynamic_symbols()
        .filter(|it| it.kind() == object::SymbolKind::Text && it.size() > 64);
    let entries: Vec<u64> = functions.map(|symbol| symbol.address()).collect();
    ensure!(entries.len() >= 32, "the library exports too few functions");
    let text = file
        .segments()
        .find(|it| (it.address()..it.address() + it.size()).contains(&entries[0]));
    let text = text.context("no segment holds the code")?;
    // Just after a function's first byte the return address is on top of the stack, so these make a valid chain.
    let chain: Vec<u64> = entries
        .iter()
        .step_by(entries.len() / 32)
        .take(32)
        .copied()
        .collect();
    let stack: Vec<u8> = chain[1..]
        .iter()
        .flat_map(|entry| (entry + 1).to_le_bytes())
        .collect();

    let round = || -> Result<usize> {
        let (mut space, sp) = (AddressSpace::new(), 0x7ffd_0000_0000);
        let module = ElfFile::open(path)?
            .module()
            .context("not a supported architecture")?;
        space.map(
            text.address()..text.address() + text.size(),
            text.file_range().0,
            module.into(),
        );
        let registers = Registers::new(Arch::X86_64, chain[0], sp);
        Ok(Unwinder::new()
            .unwind(&space, &registers, Snapshot::new(sp, &stack))
            .frames()
            .len())
    };
    let (frames, time) = timed(round);
    let (name, megabytes) = (path.display(), bytes.len() >> 20);
    println!(
        "first stack from {name} ({megabytes} MB): {} frames in {:.2} ms, with opening",
        frames?,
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
