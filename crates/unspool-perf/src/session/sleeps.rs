//! Off-CPU time: the stack with which a thread left the processor, weighed by how long it slept.
//!
//! At a context switch the kernel fires the tracepoint `sched:sched_switch`, then the software event
//! `context-switches`, and then writes a `PERF_RECORD_SWITCH` for each of the two threads
//! (`__schedule`, `perf_event_task_sched_out`). Either event gives the stack. Its sample is held
//! until the thread is switched in again, and is walked then: a sleeping thread's callers stay mapped.

use foldhash::HashMap;

use super::deferred::Held;
use crate::wire::switch::SchedSwitch;

/// The samples of threads that are asleep at one time: 4,000 with perf's largest snapshot.
const MAX_HELD_BYTES: usize = 256 << 20;

/// The address and the name of the frame under which a thread that was preempted waits. The last page holds
/// no code, as its addresses are the kernel's error numbers.
pub const CPU_WAIT: (u64, &[u8]) = (-4096i64 as u64, b"[waiting for a CPU]");

#[derive(Debug, Default)]
pub struct Sleeps {
    /// By thread id. Each has the id by which `sched_switch` knows the thread.
    asleep: HashMap<i32, (Held, Option<i32>)>,
    /// The tracepoint gives ids of the first pid namespace, and samples those of perf's own.
    tids: HashMap<i32, i32>,
    bytes: usize,
    /// Whether there are switch records, so that a thread that has none is known to sleep on.
    sees_every_switch: bool,
    latest: u64,
    /// Whether the time of a thread that was preempted counts too.
    pub counts_cpu_waits: bool,
    /// Sleeps that were left out, as nothing tells when they ended.
    pub unended: u64,
}

impl Sleeps {
    pub fn note_time(&mut self, time: Option<u64>) {
        self.latest = self.latest.max(time.unwrap_or(0));
    }

    /// Takes the sample of a thread that leaves the processor. Gives that of the next to run, if the
    /// tracepoint names one that slept.
    pub fn leave(
        &mut self,
        mut held: Held,
        switch: Option<SchedSwitch>,
        has_exited: bool,
    ) -> Option<Held> {
        let (tid, time) = (held.fields.tid, held.fields.time);
        self.unended += u64::from(self.take(tid).is_some());
        held.waits_for_cpu = switch.is_some_and(|switch| !switch.sleeps);
        // Thread 0 is the idle task.
        if tid > 0 && !has_exited && (self.counts_cpu_waits || !held.waits_for_cpu) {
            if time.is_some() && self.bytes < MAX_HELD_BYTES {
                let previous = switch.map(|switch| switch.previous);
                self.bytes += held.size();
                self.tids.extend(previous.map(|previous| (previous, tid)));
                self.asleep.insert(tid, (held, previous));
            } else {
                self.unended += 1;
            }
        }
        self.wake(*self.tids.get(&switch?.next)?, time?)
    }

    /// Takes a switch record. A thread that was preempted waits for a processor, and does not sleep.
    pub fn switch(
        &mut self,
        tid: i32,
        time: u64,
        is_out: bool,
        is_preempted: bool,
    ) -> Option<Held> {
        self.sees_every_switch = true;
        match (is_out, is_preempted) {
            (false, _) => self.wake(tid, time),
            (true, true) if self.counts_cpu_waits => {
                self.asleep.get_mut(&tid)?.0.waits_for_cpu = true;
                None
            }
            (true, true) => self.take(tid).and(None),
            (true, false) => None,
        }
    }

    pub fn exit(&mut self, tid: i32) {
        self.unended += u64::from(self.take(tid).is_some());
    }

    /// The sleeps that the end of the recording cuts short. Unless its time is known, that is the last record.
    pub fn finish(&mut self, end: Option<u64>) -> Vec<Held> {
        self.note_time(end);
        let mut tids: Vec<i32> = self.asleep.keys().copied().collect();
        tids.sort_unstable();
        if !self.sees_every_switch {
            tids.drain(..).for_each(|tid| self.exit(tid));
        }
        let end = self.latest;
        tids.into_iter()
            .filter_map(|tid| self.wake(tid, end))
            .collect()
    }

    fn wake(&mut self, tid: i32, time: u64) -> Option<Held> {
        let mut held = self.take(tid)?;
        held.slept = time.checked_sub(held.fields.time?)?;
        // An event that takes one switch in N has the period N.
        for (_, period) in &mut held.entries {
            *period = held.slept.saturating_mul((*period).max(1));
        }
        Some(held)
    }

    fn take(&mut self, tid: i32) -> Option<Held> {
        let (held, previous) = self.asleep.remove(&tid)?;
        self.bytes -= held.size();
        if let Some(previous) = previous {
            self.tids.remove(&previous);
        }
        Some(held)
    }
}
