//! The reports, which add up equal stacks: `report`, `fold`, `flame`, `pprof` and `firefox`.

pub mod firefox;
#[cfg(feature = "flame")]
pub mod flame;
pub mod fold;
mod folder;
mod lines;
#[cfg(feature = "pprof")]
pub mod pprof;
pub mod table;

use std::collections::BTreeSet;
use std::hash::Hash;

use anyhow::{Context, Result, ensure};
use clap::Args;
use foldhash::HashMap;
use unspool::{End, Frame, Method};
use unspool_perf::{Event, Region, Sample};

use crate::input::read_samples;
use crate::names::Detail;
use crate::output::warn;
use crate::progress::Progress;
use crate::stacks::{Format, Shown, StackOptions};
use crate::text::{duration, printable};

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

/// The event that a report shows. The periods of different events do not add up, unless the user
/// chooses them with `--event`, so otherwise it is that of the first sample of the profile.
#[derive(Default)]
struct OneEvent {
    name: Option<String>,
    /// Its name as text.
    label: String,
    /// Whether the periods are nanoseconds.
    is_time: bool,
}

impl OneEvent {
    /// Goes on to a second recording, which may spell the event otherwise or use another clock.
    fn find_among(&mut self, events: &[Event], recording: &str) -> Result<()> {
        let Some(name) = &self.name else {
            return Ok(());
        };
        let same = events.iter().find(|event| event.common_name() == name);
        let alike = events.iter().find(|event| match self.is_time {
            true => event.counts_time(),
            false => !event.is_tracepoint() && unmodified(event.common_name()) == unmodified(name),
        });
        let event = same.or(alike).with_context(|| {
            let label = &self.label;
            format!("{recording}: it has no {label}, so the two recordings cannot be compared")
        })?;
        self.name = Some(event.common_name().to_owned());
        Ok(())
    }

    fn amount(&self, period: u64) -> String {
        match self.is_time {
            true => duration(period),
            false => format!("{period} {}", self.label),
        }
    }

    fn amount_of_event(&self, period: u64) -> String {
        match self.is_time {
            true => format!("{} of {}", duration(period), self.label),
            false => self.amount(period),
        }
    }
}

/// `cycles` of `cycles:P`.
fn unmodified(event: &str) -> &str {
    event.split_once(':').map_or(event, |(name, _)| name)
}

/// Shows `format` the frames of each sample that is selected, and then calls `count`.
///
/// An inner error stopped the reading after some samples. If none was selected, the text says why.
fn read<F: Format>(
    options: &StackOptions,
    detail: Detail,
    event: &mut OneEvent,
    format: &mut F,
    mut count: impl FnMut(&mut F, &Sample<'_>, End) -> Result<()>,
) -> Result<Result<Option<String>>> {
    // All of a stripped binary's functions would otherwise add up to one, which would seem the hottest.
    let mut options = options.clone();
    options.names.split_unnamed = true;
    let (mut recording, mut stacks) = options.open(detail)?;
    let shows_one = options.select.event.is_empty() && !options.off_cpu;
    if shows_one {
        event.find_among(recording.session().events(), &options.input.name())?;
    }
    let sleeps = recording.session().off_cpu_event().map(Event::index);
    let (mut left_out, mut is_empty) = (BTreeSet::new(), true);
    let outcome = read_samples(&mut recording, Progress::new(false), |sample| {
        if shows_one && Some(sample.event().index()) == sleeps {
            return Ok(());
        }
        let Some(sample) = &stacks.take(sample) else {
            return Ok(());
        };
        let name = sample.event().common_name();
        let is_time = options.off_cpu || sample.event().counts_time();
        match &event.name {
            None => {
                let label = if options.off_cpu {
                    "sleep and waits for a CPU"
                } else {
                    name
                };
                *event = OneEvent {
                    name: Some(name.to_owned()),
                    label: printable(label.as_bytes()).into_owned(),
                    is_time,
                }
            }
            Some(shown) if shows_one && shown != name => {
                left_out.insert(name.to_owned());
                return Ok(());
            }
            Some(_) => event.is_time &= is_time,
        }
        is_empty = false;
        stacks.visit(sample, format)?;
        count(format, sample, stacks.end(sample))
    })?;
    options.report_warnings(&recording, &stacks);
    if !left_out.is_empty() {
        let others = Vec::from_iter(left_out).join(" or ");
        warn(format_args!(
            "only {} is shown; --event chooses {others}",
            event.label
        ));
    }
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
