//! What a signal handler relies on: a walk allocates nothing and needs little stack, cold or warm, on every path.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::HashSet;
use std::hint::black_box;

use unspool::{
    AddressSpace, End, Mapping, Method, ModuleHandle, Options, Part, Registers, Snapshot, Unwinder,
};
use unspool_synthetic::{Dice, Library, Process, Variety};
use unspool_tests::qemu::kept_runs;
use unspool_tests::{Program, Replay, Run};

/// The stack that `docs/embedding.md` promises is enough for a walk.
const STACK_NEEDED: usize = 32 << 10;

thread_local! {
    static CALLS: Cell<usize> = const { Cell::new(0) };
    static BYTES: Cell<usize> = const { Cell::new(0) };
}

/// Counts each thread's calls to the allocator. Growing and zeroing go through these two.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        BYTES.set(BYTES.get() + layout.size());
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

const PAINT: u64 = 0xa5a5_5a5a_a5a5_5a5a;
const PAINTED_WORDS: usize = 32 << 10;

/// Fills the stack below the caller's, and returns the lowest address that it filled.
#[inline(never)]
fn paint() -> usize {
    black_box(&mut [PAINT; PAINTED_WORDS])
        .as_ptr()
        .expose_provenance()
}

/// The calls to the allocator that `work` makes, and the bytes of stack that it writes to.
fn measure(work: &mut dyn FnMut()) -> (usize, usize) {
    let (calls, bottom) = (
        CALLS.get(),
        std::ptr::with_exposed_provenance::<u64>(paint()),
    );
    black_box(work)();
    let mut untouched = 0;
    while untouched < PAINTED_WORDS
        // SAFETY: this is the thread's own stack, which stays mapped once it has been written to.
        && unsafe { bottom.wrapping_add(untouched).read_volatile() } == PAINT
    {
        untouched += 1;
    }
    (CALLS.get() - calls, (PAINTED_WORDS - untouched) * 8)
}

struct Input {
    space: AddressSpace,
    registers: Registers,
    stack: Vec<u8>,
}

/// Every sample of a run, with its modules loaded but never walked.
fn add_run(inputs: &mut Vec<Input>, run: &Run) {
    Replay::each_sample(run, |replay, sample| {
        let space = replay.space(sample).clone();
        for handle in space
            .mappings()
            .filter_map(Mapping::module)
            .filter(|handle| !handle.is_filled(Part::Debug))
        {
            replay.load(handle, Part::Main);
            replay.load(handle, Part::Debug);
        }
        inputs.push(Input {
            space,
            registers: sample.registers(),
            stack: sample.stack.clone(),
        });
    });
}

/// Generated CFI of every kind: with its whole stack, with noise for a stack, with few registers, and with no module.
fn add_generated(inputs: &mut Vec<Input>) {
    for (seed, arch) in (0..100).zip(
        ["x86_64", "x86", "aarch64", "arm", "riscv64"]
            .iter()
            .cycle(),
    ) {
        let (noise, arch) = (
            Dice::noise(seed, 2000),
            unspool::Arch::from_name(arch).unwrap(),
        );
        let dice = &mut Dice::new(&noise);
        let mut process = Process::new(vec![Library::generate(dice, arch, 4, Variety::Everything)]);
        (0..8).for_each(|_| process.call(dice));
        let (state, space) = (process.sample(dice), process.space);
        let mut unloaded = space.clone();
        unloaded.map(state.pc..state.pc + 1, 0, ModuleHandle::new());
        inputs.extend([
            Input {
                space: space.clone(),
                registers: state.registers(),
                stack: Dice::noise(seed, state.stack.len()),
            },
            Input {
                space: space.clone(),
                registers: Registers::new(arch, state.pc, state.sp),
                stack: state.stack.clone(),
            },
            Input {
                space: unloaded,
                registers: state.registers(),
                stack: state.stack.clone(),
            },
            Input {
                space,
                registers: state.registers(),
                stack: state.stack,
            },
        ]);
    }
}

#[test]
fn a_walk_allocates_nothing_and_fits_a_signal_stack() {
    let mut inputs = Vec::new();
    add_generated(&mut inputs);
    for (path, _) in kept_runs() {
        add_run(&mut inputs, &Run::load(&path).unwrap());
    }
    for name in [
        "asm_cfa_expr.1",
        "asm_no_cfi.1",
        "jit_frame.1",
        "lazy_binding.1",
        "signal_frame.1",
    ] {
        add_run(
            &mut inputs,
            &crate::stepped::step(&Program::named(name).unwrap(), Default::default()).0,
        );
    }

    let mut unwinders = [
        Options::new(),
        Options::new().shortcuts(false),
        Options::new().max_depth(3),
    ]
    .map(Unwinder::with_options);
    let (mut methods, mut ends) = (HashSet::with_capacity(64), HashSet::with_capacity(64));
    let (calls, stack) = measure(&mut || {
        for Input {
            space,
            registers,
            stack,
        } in &inputs
        {
            // The first walk through each address is cold, and the rest warm.
            for length in [stack.len(), stack.len(), stack.len() / 2] {
                let snapshot = Snapshot::new(registers.sp(), &stack[..length]);
                for unwinder in &mut unwinders {
                    let trace = unwinder.unwind(space, registers, snapshot);
                    ends.insert(trace.end());
                    trace
                        .frames()
                        .iter()
                        .for_each(|frame| _ = methods.insert(frame.method()));
                }
                if unwinders[0]
                    .unwind(space, registers, snapshot)
                    .wanted()
                    .is_none()
                {
                    unwinders[0].unwind_memory(space, registers, &snapshot, |_, _| ());
                }
            }
        }
    });
    println!(
        "{} samples, {stack} bytes of stack, {methods:?}, {ends:?}",
        inputs.len()
    );
    assert_eq!(calls, 0);
    assert!(stack <= STACK_NEEDED, "{stack} bytes");
    for method in [
        Method::Cfi,
        Method::Signal,
        Method::Code,
        Method::FramePointer,
    ] {
        assert!(methods.contains(&method), "no frame was found by {method}");
    }
    for end in [
        End::Root,
        End::SnapshotExhausted,
        End::ModuleMissing,
        End::Unmapped,
        End::RegisterMissing,
        End::NoUnwindInfo,
        End::DepthLimit,
    ] {
        assert!(ends.contains(&end), "no walk ended with {end}");
    }
}

#[test]
fn the_measure_notices_allocations_and_stack() {
    let (calls, stack) = measure(&mut || _ = black_box((&mut [1_u8; 40_000], Box::new(1))));
    assert!(
        calls == 2 && (40_000..45_000).contains(&stack),
        "{calls} calls, {stack} bytes"
    );
}

#[test]
fn a_default_unwinder_takes_a_mebibyte_and_the_smallest_64_kibibytes() {
    let smallest = Options::new()
        .cache_size(8 << 10)
        .max_depth(256)
        .code_analysis(false);
    for (options, most) in [(Options::new(), 1 << 20), (smallest, 64 << 10)] {
        let before = BYTES.get();
        black_box(Unwinder::with_options(options));
        let taken = BYTES.get() - before + size_of::<Unwinder>();
        assert!((most / 2..=most).contains(&taken), "{taken} bytes");
    }
}
