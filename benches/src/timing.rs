//! The ways to time a contender.

use std::time::{Duration, Instant};

use crate::contenders::Contender;
use crate::workload::{Sample, Workload};

/// The samples in one hot loop.
pub const HOT_SAMPLES: usize = 64;
/// The hot loop runs at this many places, spread over the recording.
const HOT_WINDOWS: usize = 8;
const HOT_REPEATS: usize = 16;
/// The samples that a live pass finds in its ring at a time.
const BATCH: usize = 8;

/// How much of what a walk needs is at hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// A new unwinder, and the samples in recorded order.
    Cold,
    /// A second pass over the recording.
    Warm,
    /// A few consecutive samples in a loop.
    Hot,
    /// A new unwinder with its modules loaded, and snapshots that have just been written.
    Live,
}

impl Mode {
    /// Every mode, in the order of [`round`]'s results.
    pub const ALL: [Self; 4] = [Self::Cold, Self::Warm, Self::Hot, Self::Live];

    /// The mode's name.
    pub fn name(self) -> &'static str {
        ["cold", "warm", "hot", "live"][self as usize]
    }
}

/// The CPU time that this thread has used. Unlike the wall clock, it stands still while other programs run.
pub fn cpu_time() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the call writes one timespec.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The result of `work`, and the CPU nanoseconds that it took.
pub fn timed<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let start = cpu_time();
    let result = work();
    (result, (cpu_time() - start).as_nanos() as f64)
}

/// Nanoseconds per frame in each mode, from one run of each. A mode that is not asked for gives infinity.
pub fn round(contender: &mut dyn Contender, workload: &Workload, modes: &[Mode]) -> [f64; 4] {
    let per_frame = |(frames, nanoseconds): (usize, f64)| nanoseconds / frames as f64;
    contender.forget();
    let cold = per_frame(timed(|| {
        contender.index();
        contender.stream(workload, &workload.samples)
    }));
    Mode::ALL.map(|mode| match mode {
        _ if !modes.contains(&mode) => f64::INFINITY,
        Mode::Cold => cold,
        Mode::Warm => per_frame(timed(|| contender.stream(workload, &workload.samples))),
        Mode::Hot => per_frame(hot(contender, &workload.samples)),
        Mode::Live => per_frame(live(contender, workload)),
    })
}

/// The same for work so short that asking the kernel for the CPU time would outweigh it.
fn timed_by_wall<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let start = Instant::now();
    let result = work();
    (result, start.elapsed().as_nanos() as f64)
}

/// The least time that each of some steps takes in three passes with new caches, so that no pause of the thread counts.
fn least_times(
    contender: &mut dyn Contender,
    steps: usize,
    mut step: impl FnMut(&mut dyn Contender, usize) -> f64,
) -> Vec<f64> {
    let mut least = vec![f64::INFINITY; steps];
    for _ in 0..3 {
        contender.renew();
        for (index, least) in least.iter_mut().enumerate() {
            *least = least.min(step(contender, index));
        }
    }
    least
}

fn live(contender: &mut dyn Contender, workload: &Workload) -> (usize, f64) {
    let batches: Vec<_> = workload.samples.chunks(BATCH).collect();
    let (mut ring, mut frames) = (batches[0].to_vec(), vec![0; batches.len()]);
    let times = least_times(contender, batches.len(), |contender, index| {
        let ring = &mut ring[..batches[index].len()];
        for (sample, slot) in batches[index].iter().zip(&mut *ring) {
            workload.copy(sample, slot);
        }
        let (count, time) = timed_by_wall(|| contender.stream(workload, ring));
        frames[index] = count;
        time
    });
    (frames.iter().sum(), times.iter().sum())
}

/// The nanoseconds of a new unwinder's slowest call, with its modules loaded.
pub fn slowest_call(contender: &mut dyn Contender, samples: &[Sample]) -> f64 {
    let times = least_times(contender, samples.len(), |contender, index| {
        timed_by_wall(|| contender.unwind(&samples[index])).1
    });
    times.into_iter().fold(0.0, f64::max)
}

fn hot(contender: &mut dyn Contender, samples: &[Sample]) -> (usize, f64) {
    let windows = samples.chunks_exact(HOT_SAMPLES.min(samples.len()));
    let stride = windows.len().div_ceil(HOT_WINDOWS);
    windows
        .skip(stride / 2)
        .step_by(stride)
        .fold((0, 0.0), |total, window| {
            contender.pass(window);
            let (frames, time) = timed(|| {
                (0..HOT_REPEATS)
                    .map(|_| contender.pass(window))
                    .sum::<usize>()
            });
            (total.0 + frames, total.1 + time)
        })
}
