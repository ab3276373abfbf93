//! Noticing the samples that the kernel drops because it may not run our BPF program.
//!
//! While a CPU is in a map operation of `bpf(2)`, or runs a kprobe's or a tracepoint's program, the kernel skips a
//! sampling event's program and drops the sample (`bpf_prog_active` in `bpf_overflow_handler`). It keeps no count of
//! those. But the event's own count goes on, and so comes to more than the periods of its samples.

use std::collections::HashSet;

use super::attr::offset;
use super::records::{self, kind};

/// Timers also miss a tick now and then, as when a hypervisor takes the CPU. So fewer than these are not reported.
const LEAST: u64 = 25;
const LEAST_PERCENT: u64 = 5;
/// At a switch a clock event stops its timer and then its count. That takes 20 µs in some virtual machines, and no
/// sample stands for the time between.
const PER_SWITCH: u64 = 50_000;

/// What has been seen of one event.
pub struct Tally {
    ids: HashSet<u64>,
    samples: u64,
    periods: u64,
    /// At least as many as there have been.
    threads: u64,
}

impl Tally {
    pub fn new(event_ids: &[u64]) -> Self {
        Self {
            ids: event_ids.iter().copied().collect(),
            samples: 0,
            periods: 0,
            threads: 0,
        }
    }

    pub fn add(&mut self, record: &[u8]) {
        match records::kind_and_size(record).0 {
            kind::SAMPLE if self.ids.contains(&records::word(record, offset::ID)) => {
                self.samples += 1;
                self.periods = (self.periods).saturating_add(records::word(record, offset::PERIOD));
            }
            kind::FORK | kind::COMM => self.threads += 1,
            _ => {}
        }
    }

    /// The ticks that a clock's timer has missed. Some kernels add them to the next sample's period, and count
    /// them as lost as well.
    pub fn merged(&self, tick: u64) -> u64 {
        (self.periods / tick.max(1)).saturating_sub(self.samples)
    }

    /// About how many samples were skipped of an event that came to `count`, apart from those known to be `lost`.
    pub fn skipped(&self, count: u64, cpus: u64, switches: u64, lost: u64) -> u64 {
        let period = self.periods / self.samples.max(1);
        let Some(due) = count.checked_div(period) else {
            return 0;
        };
        // Each thread ends with part of a period on each CPU that it has used.
        let skipped = due.saturating_sub(self.samples + lost + self.threads * cpus);
        let unsampled = switches.saturating_mul(PER_SWITCH) / period;
        match skipped.saturating_sub(unsampled) >= LEAST.max(due / 100 * LEAST_PERCENT) {
            true => skipped,
            false => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_shortfall_that_nothing_else_explains_counts() {
        let skipped = |threads, count, switches, lost| {
            let tally = Tally {
                samples: 1000,
                periods: 10_000,
                threads,
                ..Tally::new(&[])
            };
            tally.skipped(count, 2, switches, lost)
        };
        assert_eq!(skipped(1, 15_000, 0, 0), 498);
        assert_eq!(skipped(1, 15_000, 0, 400), 98);
        assert_eq!(skipped(1, 15_000, 1, 0), 0);
        assert_eq!(skipped(300, 15_000, 0, 0), 0);
        assert_eq!(skipped(1, 10_400, 0, 0), 0);
        assert_eq!(Tally::new(&[]).skipped(15_000, 2, 0, 0), 0);
    }
}
