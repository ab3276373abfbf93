//! The three ways to time a contender.

use std::time::Duration;

use crate::contenders::Contender;
use crate::workload::{Sample, Workload};

/// The samples in one hot loop.
pub const HOT_SAMPLES: usize = 64;
/// The hot loop runs at this many places, spread over the recording.
const HOT_WINDOWS: usize = 8;
const HOT_REPEATS: usize = 16;

/// How much of what a walk needs is at hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// A new unwinder, and the samples in recorded order.
    Cold,
    /// A second pass over the recording.
    Warm,
    /// A few consecutive samples in a loop.
    Hot,
}

impl Mode {
    /// Every mode, in the order of [`round`]'s results.
    pub const ALL: [Self; 3] = [Self::Cold, Self::Warm, Self::Hot];

    /// The mode's name.
    pub fn name(self) -> &'static str {
        ["cold", "warm", "hot"][self as usize]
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
pub fn round(contender: &mut dyn Contender, workload: &Workload, modes: &[Mode]) -> [f64; 3] {
    let per_frame = |(frames, nanoseconds): (usize, f64)| nanoseconds / frames as f64;
    contender.forget();
    let cold = per_frame(timed(|| {
        contender.index();
        contender.stream(workload)
    }));
    Mode::ALL.map(|mode| match mode {
        _ if !modes.contains(&mode) => f64::INFINITY,
        Mode::Cold => cold,
        Mode::Warm => per_frame(timed(|| contender.stream(workload))),
        Mode::Hot => per_frame(hot(contender, &workload.samples)),
    })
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
