//! The reports, which add up equal stacks: `report`, `fold`, `flame`, `pprof` and `firefox`.

mod event;
pub mod firefox;
#[cfg(feature = "flame")]
pub mod flame;
pub mod fold;
mod folder;
mod lines;
#[cfg(feature = "pprof")]
pub mod pprof;
pub mod table;

use std::hash::Hash;

use anyhow::{Result, ensure};
use clap::Args;
use foldhash::HashMap;
use unspool::{End, Frame, Method};
use unspool_perf::{Recording, Region, Sample};

use self::event::{EventChoice, OneEvent, Verdict};
use crate::input::read_samples;
use crate::names::Detail;
use crate::progress::Progress;
use crate::stacks::{Format, Shown, StackOptions, Stacks};

/// What a stack takes besides its frames, with its share of a table that is growing.
const STACK_BYTES: usize = 128;

#[derive(Args, Clone, Copy)]
struct Budget {
    /// Fail if the distinct stacks and their names need more memory than this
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

/// A format that adds up samples.
trait Aggregate: Format {
    /// Forgets the samples that it has counted of this recording.
    fn restart(&mut self);
}

/// Opens a recording for a report.
fn open<T>(options: &StackOptions, detail: Detail) -> Result<(Recording, Stacks<T>)> {
    // All of a stripped binary's functions would otherwise add up to one, which would seem the hottest.
    let mut options = options.clone();
    options.names.split_unnamed = true;
    options.open(detail)
}

/// Shows `format` the frames of each sample that is selected, and then calls `count`.
///
/// An inner error stopped the reading after some samples. If none was selected, the text says why.
fn read<F: Aggregate>(
    options: &StackOptions,
    detail: Detail,
    event: &mut OneEvent,
    format: &mut F,
    mut count: impl FnMut(&mut F, &Sample<'_>, End) -> Result<()>,
) -> Result<Result<Option<String>>> {
    let (mut recording, mut stacks) = open(options, detail)?;
    let mut choice = EventChoice::new(options, recording.session(), event)?;
    let mut is_empty = true;
    let outcome = read_samples(&mut recording, Progress::new(false), |sample| {
        match choice.judge(sample.event()) {
            Verdict::Shown => {}
            Verdict::LeftOut => return Ok(()),
            Verdict::ShownInstead => {
                format.restart();
                is_empty = true;
            }
        }
        let Some(sample) = &stacks.take(sample) else {
            return Ok(());
        };
        choice.add(sample.event())?;
        is_empty = false;
        stacks.visit(sample, format)?;
        count(format, sample, stacks.end(sample))
    })?;
    options.report_warnings(&recording, &stacks);
    choice.report_left_out(recording.session().events());
    match is_empty {
        true => outcome.map(|()| Ok(Some(options.why_empty(&recording)))),
        false => Ok(outcome.map(|()| None)),
    }
}

/// The kinds of function that have colours of their own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Native,
    Kernel,
    Generated,
    Python,
    Inlined,
}

impl Kind {
    fn of(sample: &Sample<'_>, frame: &Frame) -> Self {
        match sample.locate(frame.lookup_address()).region() {
            Region::Generated { .. } => Self::Generated,
            Region::Interpreted(_) => Self::Python,
            Region::Kernel | Region::KernelModule | Region::KernelSymbol { .. } => Self::Kernel,
            _ if sample.kernel_frames().contains(frame) => Self::Kernel,
            _ => Self::Native,
        }
    }
}

/// What a report says of a frame that is less than certain. It fits in two bits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Mark {
    None,
    Stitched,
    TailCall,
    /// A function that keeps no frame pointer may be missing between this frame and its callee.
    FramePointer,
}

impl Mark {
    const ALL: [Self; 4] = [
        Self::None,
        Self::Stitched,
        Self::TailCall,
        Self::FramePointer,
    ];

    #[inline]
    fn of(shown: Shown) -> Self {
        match shown.frame.method() {
            _ if shown.is_tail_caller => Self::TailCall,
            Method::Stitched => Self::Stitched,
            Method::FramePointer => Self::FramePointer,
            _ => Self::None,
        }
    }

    /// From the low bits of a frame in a key.
    fn of_frame(frame: u32) -> Self {
        Self::ALL[frame as usize & 3]
    }

    fn suffix(self) -> &'static str {
        ["", " [stitched]", " [tail_call]", " [frame_pointer]"][self as usize]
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

impl Total {
    /// A recording with neither a period nor a fixed rate has zero here, and perf counts one.
    fn add(&mut self, period: u64) {
        self.samples += 1;
        self.period = self.period.saturating_add(period.max(1));
    }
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
        total.add(period);
        self.key.clear();
    }
}
