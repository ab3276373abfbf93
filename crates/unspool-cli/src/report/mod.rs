//! The reports, which add up equal stacks: `fold`, `flame` and `pprof`.

#[cfg(feature = "flame")]
pub mod flame;
pub mod fold;
mod lines;
#[cfg(feature = "pprof")]
pub mod pprof;

use std::hash::Hash;

use anyhow::{Result, ensure};
use clap::Args;
use foldhash::HashMap;

/// What a stack takes besides its frames, with its share of a table that is growing.
const STACK_BYTES: usize = 128;

#[derive(Args, Clone, Copy)]
struct Budget {
    /// Give up if the distinct stacks and their names take more than this
    #[arg(long, value_name = "MIB", default_value_t = 640)]
    max_memory: usize,
}

impl Budget {
    fn check(self, bytes: usize) -> Result<()> {
        ensure!(
            bytes <= self.max_memory.saturating_mul(1 << 20),
            "the distinct stacks take more than {} MiB; raise --max-memory, or narrow them with --max-stack, --pid or --comm",
            self.max_memory
        );
        Ok(())
    }
}

/// Gives each distinct value a number, from 0 up.
struct Interner<T> {
    numbers: HashMap<T, u32>,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self {
            numbers: HashMap::default(),
        }
    }
}

impl<T: Hash + Eq> Interner<T> {
    fn number(&mut self, value: T) -> u32 {
        let next = self.numbers.len() as u32;
        *self.numbers.entry(value).or_insert(next)
    }

    /// The values, each at its number.
    fn into_values(self) -> Vec<T> {
        let mut values: Vec<_> = self.numbers.into_iter().collect();
        values.sort_unstable_by_key(|&(_, number)| number);
        values.into_iter().map(|(value, _)| value).collect()
    }
}

/// Samples by a key that is built in place, so that one seen before costs no allocation.
#[derive(Default)]
struct Tally {
    key: Vec<u32>,
    totals: HashMap<Box<[u32]>, Total>,
    /// About the memory that the report takes. A format adds that of its names.
    bytes: usize,
}

#[derive(Clone, Copy, Default)]
struct Total {
    samples: u64,
    period: u64,
}

impl Tally {
    /// Counts a sample under the key, and empties the key.
    fn count(&mut self, period: u64) {
        let total = match self.totals.get_mut(self.key.as_slice()) {
            Some(total) => total,
            None => {
                self.bytes += STACK_BYTES + size_of_val(self.key.as_slice());
                self.totals.entry(self.key.as_slice().into()).or_default()
            }
        };
        // A recording with neither a period nor a fixed rate has zero here, and perf counts one.
        *total = Total {
            samples: total.samples + 1,
            period: total.period.saturating_add(period.max(1)),
        };
        self.key.clear();
    }
}
