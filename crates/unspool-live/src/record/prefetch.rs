//! Saving generated code for an unwinding thread that has fallen behind.
//!
//! That thread reads a JIT compiler's code from the process when a walk needs it. But it may be busy for a second,
//! as when it copies node's 100 MB binary to the build-id cache, and by then a short run has exited. So meanwhile the
//! thread that drains the rings saves the code that the waiting samples are in.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use unspool::AddressSpace;
use unspool_elf::parse_maps;

use super::records::{self, kind};
use super::ring::Batch;
use super::roots::lock;
use crate::remote::{Window, cell_of, is_generated};

/// 48 MiB of code. Past it, only the saved cells are refreshed.
const MAX_CELLS: usize = 1024;
/// The rings must still be drained in time, so no further process is begun after this much of a round.
const MAX_TIME: Duration = Duration::from_millis(3);

/// By process and cell, the bytes of the cell's [`Window`].
#[derive(Default)]
pub struct Prefetched(Mutex<HashMap<(u32, u64), Vec<u8>>>);

impl Prefetched {
    /// Saves the generated code at the pc and in the frame-pointer chain of each sample of these processes.
    pub fn save(&self, batch: &Batch, pids: &VecDeque<u32>) {
        // For each process: its last sampled thread, and the addresses.
        let mut wanted = HashMap::<u32, (u32, BTreeSet<u64>)>::new();
        for sample in batch.records().filter(|it| {
            records::kind_and_size(it).0 == kind::SAMPLE && pids.contains(&records::pid(it))
        }) {
            let (tid, addresses) = wanted.entry(records::pid(sample)).or_default();
            *tid = records::tid(sample);
            addresses.extend(records::callchain(sample));
        }
        let began = Instant::now();
        for (pid, (tid, addresses)) in wanted
            .into_iter()
            .take_while(|_| began.elapsed() < MAX_TIME)
        {
            let space = generated_code_of(tid);
            let addresses = addresses.into_iter().filter(|&it| is_generated(&space, it));
            for start in BTreeSet::from_iter(addresses.map(|it| cell_of(it).start)) {
                if let Ok(bytes) = Window::around(start, &space).read(tid) {
                    let mut cells = lock(&self.0);
                    if cells.len() < MAX_CELLS || cells.contains_key(&(pid, start)) {
                        cells.insert((pid, start), bytes);
                    }
                }
            }
        }
    }

    /// Removes and returns the window of the cell that starts here.
    pub fn take(&self, pid: u32, start: u64) -> Option<Vec<u8>> {
        lock(&self.0).remove(&(pid, start))
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

/// The executable memory of a thread's process that has no binary.
fn generated_code_of(tid: u32) -> AddressSpace {
    let maps = std::fs::read(format!("/proc/{tid}/maps")).unwrap_or_default();
    let mut space = AddressSpace::new();
    parse_maps(&maps)
        .filter(|entry| entry.is_executable() && !entry.identity().backing().is_file())
        .for_each(|entry| space.map_generated(entry.range()));
    space
}
