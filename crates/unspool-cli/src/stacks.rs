//! What `script` and the reports share: which samples to take, and each one's named frames.

use std::convert::Infallible;
use std::hash::BuildHasher;

use anyhow::{Result, ensure};
use clap::Args;
use foldhash::HashMap;
use foldhash::fast::FixedState;
use unspool::{End, Frame};
use unspool_perf::{Location, Recording, Region, Sample, SampleChecker};
use unspool_python::Finder;

use crate::input::Input;
use crate::names::{Detail, NameOptions, Namer, Site, printed_address};
use crate::select::frames::{FrameFilter, Matches};
use crate::select::{Select, Selection};

/// The size of the cache of which addresses match `--focus` and `--ignore`.
const MAX_MATCHES: usize = 1 << 20;

/// The names of one stack, which a recursion through a function with a huge name multiplies.
pub const MAX_STACK_BYTES: usize = 64 << 20;

/// Fails if a stack's names take this many bytes.
#[inline]
pub fn check_size(bytes: usize) -> Result<()> {
    ensure!(
        bytes <= MAX_STACK_BYTES,
        "the names in one stack take more than {} MiB; lower --max-stack",
        MAX_STACK_BYTES >> 20
    );
    Ok(())
}

#[derive(Args, Clone)]
pub struct StackOptions {
    #[command(flatten)]
    pub input: Input,
    #[command(flatten)]
    pub names: NameOptions,
    /// Add functions that were called directly and then made a tail call, marked [tail_call]
    #[arg(long, help_heading = "Names")]
    tail_calls: bool,
    /// Complete a truncated stack from other samples of its thread, with frames marked [stitched]
    #[arg(long, help_heading = "Unwinding")]
    stitch: bool,
    #[command(flatten)]
    pub select: Select,
    /// Show off-CPU time: each stack that blocked, weighted by how long
    #[arg(long, help_heading = "Selecting samples")]
    pub off_cpu: bool,
    #[command(flatten)]
    frames: FrameFilter,
}

impl StackOptions {
    pub fn open<T>(&self, detail: Detail) -> Result<(Recording, Stacks<T>)> {
        let session = self.input.session().with_stitching(self.stitch);
        let session = session.with_off_cpu(self.off_cpu).with_cpu_waits(true);
        let recording = self.input.open(session)?;
        let detail = if self.frames.is_empty() {
            detail
        } else {
            detail.max(Detail::Symbols)
        };
        let mut namer = Namer::new(
            self.names,
            detail,
            &self.input.lookup,
            recording.kallsyms_path(),
        );
        let stacks = Stacks {
            selection: self.select.of(&self.input, &recording)?,
            filter: self.frames.clone(),
            interpreters: self.frames.hide_interpreter.then(Finder::new),
            matches: HashMap::default(),
            calls: (self.tail_calls).then(|| namer.checker(recording.session().kernel()).into()),
            namer,
            sites: HashMap::default(),
            bytes: 0,
            max_stack: self.input.walk.max_stack.unwrap_or(usize::MAX),
        };
        Ok((recording, stacks))
    }

    /// Why no sample was taken.
    pub fn why_empty(&self, recording: &Recording) -> String {
        let events = recording.session().events().iter();
        let events = events
            .map(|event| event.name())
            .collect::<Vec<_>>()
            .join(", ");
        let why = match recording.session().stats().samples() {
            0 => "the recording has no samples".to_owned(),
            _ if self.off_cpu => format!(
                "no sleep was recorded or fits the selection (the events are {events}; --off-cpu needs \
                 `unspool record --off-cpu` or `perf record -e context-switches -c 1 --switch-events`)"
            ),
            _ => format!("no sample fits the selection (the events are {events})"),
        };
        format!("{}: {why}", self.input.name())
    }

    pub fn report_warnings<T>(&self, recording: &Recording, stacks: &Stacks<T>) {
        self.input.report_warnings(recording);
        stacks.selection.report_lacks(recording.session().events());
    }
}

/// One frame as it is shown.
#[derive(Clone, Copy)]
pub struct Shown {
    pub frame: Frame,
    /// Whether it is not on the stack, but was left by a tail call.
    pub is_tail_caller: bool,
}

impl Shown {
    pub fn on_stack(frame: Frame) -> Self {
        Self {
            frame,
            is_tail_caller: false,
        }
    }
}

/// What an output format does with frames.
pub trait Format {
    /// What it keeps for each distinct address.
    type Site: Copy;

    fn add_site(&mut self, site: Site, sample: &Sample<'_>, frame: &Frame) -> Self::Site;
    fn add_frame(&mut self, shown: Shown, site: Self::Site);
}

/// Names each distinct address once, however many samples and processes have it.
pub struct Stacks<T> {
    namer: Namer,
    calls: Option<Box<SampleChecker>>,
    selection: Selection,
    filter: FrameFilter,
    /// With `--hide-interpreter`, what tells its binaries.
    interpreters: Option<Finder>,
    matches: HashMap<(u64, u64), Matches>,
    /// Each with the length of its names. `None` for one that is hidden.
    sites: HashMap<(u64, u64), (Option<T>, u32)>,
    /// Of the names in the current sample so far.
    bytes: usize,
    max_stack: usize,
}

impl<T: Copy> Stacks<T> {
    /// The sample, as far as it fits the selection.
    #[inline]
    pub fn take<'a>(&mut self, sample: &Sample<'a>) -> Option<Sample<'a>> {
        let taken = self.selection.take(sample);
        taken.filter(|_| !self.filter.judges_stacks() || self.takes_frames(sample))
    }

    fn takes_frames(&mut self, sample: &Sample<'_>) -> bool {
        if self.matches.len() > MAX_MATCHES {
            self.matches.clear();
        }
        let mut stack = Matches::default();
        let Ok(()) =
            self.each_frame::<Infallible>(sample, |this, Shown { frame, .. }, location| {
                let judge =
                    || (this.filter).matches(&this.namer.frame(&frame, location, sample.kernel()));
                stack.add(
                    *this
                        .matches
                        .entry(key(&frame, location))
                        .or_insert_with(judge),
                );
                Ok(())
            });
        self.filter.takes(stack)
    }

    /// Gives a sample's frames to `format`, from the sampled one outwards.
    #[inline]
    pub fn visit(&mut self, sample: &Sample<'_>, format: &mut impl Format<Site = T>) -> Result<()> {
        self.bytes = 0;
        self.each_frame(
            sample,
            #[inline(always)]
            |this, shown, location| this.show(sample, shown, location, format),
        )
    }

    /// Visits the frames within `--max-stack`, and with `--tail-calls` the functions that those left.
    #[inline]
    fn each_frame<E>(
        &mut self,
        sample: &Sample<'_>,
        mut visit: impl FnMut(&mut Self, Shown, &Location<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let max_stack = self.max_stack;
        let Some(mut calls) = self.calls.take() else {
            for (frame, at) in sample.locations().take(max_stack) {
                visit(self, Shown::on_stack(frame), &at)?;
            }
            return Ok(());
        };
        let frames = calls.with_tail_callers(sample);
        let visited = frames
            .take_while(|it| it.depth < max_stack)
            .try_for_each(|it| {
                let (frame, is_tail_caller) = (it.frame, it.is_tail_caller);
                visit(
                    self,
                    Shown {
                        frame,
                        is_tail_caller,
                    },
                    &it.location,
                )
            });
        self.calls = Some(calls);
        visited
    }

    /// Why the frames that are shown go no further.
    pub fn end(&self, sample: &Sample<'_>) -> End {
        if sample.frames().len() > self.max_stack {
            End::DepthLimit
        } else {
            sample.end()
        }
    }

    pub fn site_count(&self) -> usize {
        self.sites.len()
    }

    pub fn forget_sites(&mut self) {
        self.sites.clear();
    }

    #[inline(always)]
    fn show(
        &mut self,
        sample: &Sample<'_>,
        shown: Shown,
        location: &Location<'_>,
        format: &mut impl Format<Site = T>,
    ) -> Result<()> {
        let (site, bytes) = match self.sites.get(&key(&shown.frame, location)) {
            Some(&known) => known,
            None => self.add_site(sample, shown.frame, *location, format)?,
        };
        self.bytes += bytes as usize;
        check_size(self.bytes)?;
        if let Some(site) = site {
            format.add_frame(shown, site);
        }
        Ok(())
    }

    #[cold]
    fn add_site(
        &mut self,
        sample: &Sample<'_>,
        frame: Frame,
        location: Location<'_>,
        format: &mut impl Format<Site = T>,
    ) -> Result<(Option<T>, u32)> {
        let site = self.namer.frame(&frame, &location, sample.kernel());
        let is_hidden = match (&mut self.interpreters, location.region()) {
            (Some(finder), Region::Binary(binary)) => finder.is_interpreter(binary),
            _ => false,
        };
        let site = self.filter.without_hidden(site).filter(|_| !is_hidden);
        let bytes = site.as_ref().map_or(0, Site::bytes);
        check_size(bytes)?;
        let site = site.map(|site| format.add_site(site, sample, &frame));
        let entry = self.sites.entry(key(&frame, &location));
        Ok(*entry.or_insert((site, bytes as u32)))
    }
}

/// Equal for two frames that have the same names: a place in a binary, in whichever process, or an
/// address in a mapping of the same name.
#[inline(always)]
pub fn key(frame: &Frame, location: &Location<'_>) -> (u64, u64) {
    const SHIFTED: u64 = 1 << 61;
    const KERNEL: u64 = 1 << 62;
    fn by_name(name: &[u8], number: u64) -> u64 {
        1 << 63 | FixedState::default().hash_one((name, number))
    }
    let (mapping, place) = match location.region() {
        Region::Binary(binary) => (binary.id(), location.dso_offset()),
        // An address that is used again has other names.
        Region::Generated {
            code: Some(code), ..
        } => (by_name(location.dso(), code.id()), frame.lookup_address()),
        Region::Kernel => (KERNEL, frame.lookup_address()),
        _ => (
            by_name(location.dso(), location.dso_offset()),
            frame.lookup_address(),
        ),
    };
    (
        mapping
            ^ if printed_address(frame) == frame.lookup_address() {
                0
            } else {
                SHIFTED
            },
        place,
    )
}
