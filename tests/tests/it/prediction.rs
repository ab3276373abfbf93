//! Long runs of samples through one unwinder, which outgrow what it remembers.

use unspool::{AddressSpace, Arch, End, Module, Options, Registers, Snapshot, Unwinder};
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
fn a_predicted_frame_in_generated_code_has_the_address_that_is_on_the_stack() {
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

#[test]
fn traces_stay_true_when_the_history_is_overwritten() {
    let mut pair = Pair::new(100);
    // About 100,000 distinct frames, each met again soon after and long after.
    for step in 0..3000_u64 {
        for thread in [step, step.saturating_sub(3), step / 2] {
            let returns: Vec<u64> = (0..20 + thread % 31)
                .map(|depth| JIT + 2 + (thread * depth) % 4000)
                .collect();
            assert_eq!(
                callers(&pair.walk(0x7000_0000 + (thread << 12), &returns)),
                returns
            );
        }
    }
}

#[test]
fn a_trace_longer_than_the_history_is_whole() {
    let (mut pair, returns) = (Pair::new(50_000), vec![JIT + 0x10; 40_000]);
    for _ in 0..2 {
        assert_eq!(callers(&pair.walk(0x7000_0000, &returns)), returns);
    }
}
