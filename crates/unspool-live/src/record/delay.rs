//! The initial delay, whose samples are discarded. A thread that blocks during it may still be blocked after it,
//! so its stack is held, and its sleep begins when the delay ends.

use std::collections::{HashMap, HashSet};

use unspool_perf::DetachedSample;

use super::attr::offset;
use super::records::{self, kind};
use super::walk::Stack;

/// By thread: its process, and its stack.
type Asleep = HashMap<u32, (u32, Stack)>;

#[derive(Default)]
pub struct Delay {
    /// The time at which it ends, or 0 once it has.
    pub end: u64,
    /// The ids of the event that is sampled at each switch.
    pub switch_ids: HashSet<u64>,
    asleep: Asleep,
}

impl Delay {
    /// Any one of those ids.
    pub fn switch_id(&self) -> u64 {
        self.switch_ids.iter().next().map_or(0, |id| *id)
    }

    /// Says whether the record is of no further use.
    pub fn absorbs(&mut self, record: &[u8]) -> bool {
        if records::time(record) >= self.end {
            return false;
        }
        let kind = records::kind_and_size(record).0;
        if kind == kind::EXIT || kind == kind::SWITCH && !records::falls_asleep(record) {
            self.asleep.remove(&records::tid(record));
        }
        kind == kind::SWITCH
            || kind == kind::SAMPLE && !self.switch_ids.contains(&records::word(record, offset::ID))
    }

    /// Says whether the unwound sample is from within the delay.
    pub fn holds(&mut self, sample: &DetachedSample) -> bool {
        let is_early = sample.time().unwrap_or(0) < self.end;
        if let Some(walked) = sample.as_sample().filter(|_| is_early) {
            let stack = Stack {
                frames: sample.user_frames().to_vec(),
                end: walked.end(),
                end_address: walked.end_address(),
            };
            let (pid, tid) = (sample.pid() as u32, sample.tid() as u32);
            self.asleep.insert(tid, (pid, stack));
        }
        is_early
    }

    /// When it is first found to be over: its end, and the threads that were asleep then.
    pub fn finish(&mut self, now: u64) -> Option<(u64, Asleep)> {
        (1..=now).contains(&self.end).then(|| {
            (
                std::mem::take(&mut self.end),
                std::mem::take(&mut self.asleep),
            )
        })
    }
}
