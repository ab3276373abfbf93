//! The least that any unwinder must do: load each return address, from a slot that is known in advance.

use std::hint::black_box;

use unspool::Options;

use super::{Contender, Ours};
use crate::workload::{Sample, Workload};

pub struct Floor<'a> {
    workload: &'a Workload,
    /// The offset in its snapshot of every return address.
    slots: Vec<u32>,
    /// Where each sample's slots start, and the end.
    starts: Vec<usize>,
    addresses: Vec<u64>,
}

impl<'a> Floor<'a> {
    pub fn new(workload: &'a Workload) -> Self {
        let mut ours = Ours::new(workload, Options::new());
        let (mut slots, mut starts, mut depth) = (Vec::new(), vec![0], 0);
        for sample in &workload.samples {
            ours.trace(sample, |trace| {
                // A return address lies just under its frame's sp. Any slot serves for the few that are elsewhere.
                let last = sample.stack.len().saturating_sub(8) as u64;
                let slot = |sp: u64| {
                    sp.wrapping_sub(8)
                        .wrapping_sub(sample.registers.sp())
                        .min(last) as u32
                };
                slots.extend(
                    trace.frames()[1..]
                        .iter()
                        .map(|frame| slot(frame.stack_pointer().unwrap_or(0))),
                );
                depth = depth.max(trace.frames().len());
            });
            starts.push(slots.len());
        }
        Self {
            workload,
            slots,
            starts,
            addresses: vec![0; depth],
        }
    }
}

impl Contender for Floor<'_> {
    fn forget(&mut self) {}

    #[inline]
    fn unwind(&mut self, sample: &Sample) -> usize {
        let stack = self.workload.snapshot(sample).bytes();
        let slots = &self.slots[self.starts[sample.index]..self.starts[sample.index + 1]];
        self.addresses[0] = sample.registers.pc();
        for (address, &slot) in self.addresses[1..].iter_mut().zip(slots) {
            *address = stack[slot as usize..]
                .first_chunk()
                .map_or(0, |bytes| u64::from_le_bytes(*bytes));
        }
        black_box(&self.addresses);
        slots.len() + 1
    }

    /// It knows its slots, so fetching anything else would only slow it.
    fn stream(&mut self, _: &Workload, samples: &[Sample]) -> usize {
        self.pass(samples)
    }

    fn addresses(&mut self, sample: &Sample) -> Vec<u64> {
        let count = self.unwind(sample);
        self.addresses[..count].to_vec()
    }
}
