//! Gives a stepped run, whose true stacks are known, to the peers.

use crate::{Backing, Replay, Run, Score};
use anyhow::Result;

use unspool_bench::contenders;
use unspool_bench::workload::{Binary, Workload};

/// The run's samples, which must all be of x86-64, or for framehop alone all of aarch64.
pub fn workload(run: &Run) -> Workload {
    let mut workload = Workload::default();
    Replay::each_sample(run, |replay, sample| {
        workload.push(
            replay.space(sample),
            sample.thread,
            &sample.registers(),
            sample.snapshot(),
            |handle| {
                if let Some(file) = replay.backing(handle).foreign_file() {
                    return Binary::foreign(String::new(), file);
                }
                let (file, debug_file) = replay.files(handle);
                let name = match replay.backing(handle) {
                    Backing::File(path) => path.display().to_string(),
                    _ => String::new(),
                };
                Binary::new(name, file.cloned(), debug_file)
            },
        );
    });
    workload
}

/// Scores the contender with this name on a run and its [`workload`].
pub fn score(name: &str, run: &Run, workload: &Workload) -> Result<Score> {
    let (mut contender, mut score) = (contenders::by_name(name, workload)?, Score::default());
    for (sample, truth) in workload.samples.iter().zip(run.samples()) {
        let addresses = contender.addresses(sample);
        // libunwind ends some stacks with a zero, which is no claim of a frame.
        let callers = addresses[1..].strip_suffix(&[0]).unwrap_or(&addresses[1..]);
        score.count(truth.verdict(callers));
    }
    Ok(score)
}
