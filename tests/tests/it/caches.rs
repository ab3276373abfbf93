//! What an unwinder remembers, or learns from another, changes no trace.

use unspool::{AddressSpace, Arch, End, Function, Module, Options, Registers, Snapshot, Unwinder};
use unspool_synthetic::Outcome;

const JIT: u64 = 0x10_0000;
const NATIVE: u64 = 0x20_0000;
const UNMAPPED: u64 = 0x30_0000;
const SIZE: u64 = 0x1000;
const RBP: u16 = 6;

/// Generated code, beside a module in which no address follows a call.
fn space() -> AddressSpace {
    let mut space = AddressSpace::new();
    space.map_generated(JIT..JIT + SIZE);
    let native = Module::builder(Arch::X86_64).code(0, vec![0x90; SIZE as usize]);
    space.map(NATIVE..NATIVE + SIZE, 0, native.build().into());
    space
}

struct Pair {
    space: AddressSpace,
    used: Unwinder,
    plain: Unwinder,
}

impl Pair {
    fn new(max_depth: usize) -> Self {
        let options = Options::new().max_depth(max_depth);
        Self {
            space: space(),
            used: Unwinder::with_options(options.clone()),
            plain: Unwinder::with_options(options.shortcuts(false)),
        }
    }

    /// The walk over a chain of frame records that ends at `top`, on which both unwinders must agree.
    fn walk(&mut self, top: u64, returns: &[u64]) -> Outcome {
        let sp = top - 16 * returns.len() as u64;
        let records = (1..)
            .zip(returns)
            .flat_map(|(index, &to)| [sp + 16 * index, to]);
        let stack: Vec<u8> = records.flat_map(u64::to_le_bytes).collect();
        let mut registers = Registers::new(Arch::X86_64, JIT + 8, sp);
        registers.set(RBP, sp);
        let snapshot = Snapshot::new(sp, &stack);
        self.used.prefetch(snapshot);
        let outcome = Outcome::from(self.used.unwind(&self.space, &registers, snapshot));
        assert_eq!(
            outcome,
            self.plain.unwind(&self.space, &registers, snapshot).into()
        );
        outcome
    }
}

fn callers(outcome: &Outcome) -> Vec<u64> {
    outcome.frames[1..]
        .iter()
        .map(|frame| frame.address())
        .collect()
}

#[test]
fn a_repeated_frame_in_generated_code_has_the_address_that_is_on_the_stack() {
    let (mut pair, top) = (Pair::new(100), 0x7000_0000);
    for third in [JIT + 0x30, JIT + 0x40, JIT + 0x30] {
        let returns = [JIT + 0x10, JIT + 0x20, third, JIT + 0x50];
        assert_eq!(callers(&pair.walk(top, &returns)), returns);
    }
    for impossible in [NATIVE + 0x30, UNMAPPED, JIT + SIZE + 1] {
        let outcome = pair.walk(top, &[JIT + 0x10, JIT + 0x20, impossible, JIT + 0x50]);
        assert_eq!(
            (callers(&outcome), outcome.end),
            (vec![JIT + 0x10, JIT + 0x20], End::NoUnwindInfo)
        );
    }
}

/// A library of `FUNCTIONS` without CFI, 16 bytes apart: `sub $N, %rsp; mov %rdi, %rax; call *%rax; add $N, %rsp; ret`.
fn library() -> AddressSpace {
    let function = |index: u64| {
        let size = frame_size(index) as u8;
        [
            0x48, 0x83, 0xec, size, 0x48, 0x89, 0xf8, 0xff, 0xd0, 0x48, 0x83, 0xc4, size, 0xc3,
            0xcc, 0xcc,
        ]
    };
    let module = Module::builder(Arch::X86_64)
        .code(0, (0..FUNCTIONS).flat_map(function).collect::<Vec<u8>>())
        .functions((0..FUNCTIONS).map(|index| Function::new(16 * index, 14)));
    let mut space = AddressSpace::new();
    space.map(NATIVE..NATIVE + 16 * FUNCTIONS, 0, module.build().into());
    space
}

const FUNCTIONS: u64 = 1 << 14;

fn frame_size(function: u64) -> u64 {
    8 + 16 * (function % 7)
}

/// Walks a stack of `depth` callers in the library. Gives those that were found, and the true ones.
fn walk_library(
    unwinder: &mut Unwinder,
    space: &AddressSpace,
    seed: u64,
    depth: u64,
) -> (Vec<u64>, Vec<u64>) {
    let functions: Vec<u64> = (0..=depth)
        .map(|n| (seed * 7919 + n * 4099) % FUNCTIONS)
        .collect();
    let after_call = |function: u64| NATIVE + 16 * function + 9;
    let mut stack = Vec::new();
    for pair in functions.windows(2) {
        stack.resize(stack.len() + frame_size(pair[0]) as usize, 0);
        stack.extend(after_call(pair[1]).to_le_bytes());
    }
    let (sp, pc) = (0x7000_0000, after_call(functions[0]));
    let trace = unwinder.unwind(
        space,
        &Registers::new(Arch::X86_64, pc, sp),
        Snapshot::new(sp, &stack),
    );
    (
        callers(&trace.into()),
        functions[1..].iter().copied().map(after_call).collect(),
    )
}

#[test]
fn an_unwinder_finds_no_rule_again_that_others_have_found() {
    let space = library();
    let lookups = [(); 3].map(|()| {
        let mut unwinder = Unwinder::new();
        let (found, truth) = walk_library(&mut unwinder, &space, 1, 20);
        assert_eq!(found, truth);
        unwinder.counters().lookups
    });
    // The first keeps its rules to itself, as it may be the only one.
    assert_eq!(lookups, [21, 21, 0]);

    let mut without_analysis = Unwinder::with_options(Options::new().code_analysis(false));
    assert_eq!(walk_library(&mut without_analysis, &space, 1, 20).0, []);
}

#[test]
fn threads_that_outgrow_their_caches_and_the_modules_table_keep_true_traces() {
    let space = &library();
    std::thread::scope(|scope| {
        for cache_size in [0, 4 << 10, 64 << 10] {
            scope.spawn(move || {
                let mut unwinder = Unwinder::with_options(Options::new().cache_size(cache_size));
                for seed in (0..300).flat_map(|step| [step, step / 2]) {
                    let (found, truth) = walk_library(&mut unwinder, space, seed, 5 + seed % 70);
                    assert_eq!(found, truth);
                }
            });
        }
    });
}
