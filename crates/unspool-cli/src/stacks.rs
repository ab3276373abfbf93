//! What `script` and the reports share: which samples to take, and each one's named frames.

use std::hash::BuildHasher;

use anyhow::{Result, ensure};
use clap::Args;
use foldhash::HashMap;
use foldhash::fast::FixedState;
use unspool::{CodeAddress, End, Frame, Method};
use unspool_perf::{Location, Recording, Region, Sample, SampleChecker};

use crate::input::Input;
use crate::names::{Detail, NameOptions, Namer, Site, printed_address};
use crate::output::warn;

/// The names of one stack, which a recursion through a function with a huge name multiplies.
pub const MAX_STACK_BYTES: usize = 64 << 20;

/// Refuses a stack whose names came to so many bytes.
#[inline]
pub fn check_size(bytes: usize) -> Result<()> {
    ensure!(
        bytes <= MAX_STACK_BYTES,
        "the names in one stack take more than {} MiB; lower --max-stack",
        MAX_STACK_BYTES >> 20
    );
    Ok(())
}

#[derive(Args)]
pub struct StackOptions {
    #[command(flatten)]
    pub input: Input,
    #[command(flatten)]
    names: NameOptions,
    /// Add the function that a direct call entered and a tail call left, marked [tail_call]
    #[arg(long, help_heading = "Names")]
    tail_calls: bool,
    /// Complete a cut stack from other samples of its thread, with frames marked [stitched]
    #[arg(long, help_heading = "Unwinding")]
    stitch: bool,
    #[command(flatten)]
    pub select: Select,
}

#[derive(Args)]
#[command(next_help_heading = "Selecting samples")]
pub struct Select {
    /// Only this event, with or without its modifiers (repeatable)
    #[arg(short, long, value_name = "NAME")]
    pub event: Vec<String>,
    /// Only these processes
    #[arg(long, value_name = "PID,...", value_delimiter = ',')]
    pid: Vec<i32>,
    /// Only these threads
    #[arg(long, value_name = "TID,...", value_delimiter = ',')]
    tid: Vec<i32>,
    /// Only threads with these names
    #[arg(
        short,
        long,
        alias = "comms",
        value_name = "NAME,...",
        value_delimiter = ','
    )]
    comm: Vec<String>,
}

impl Select {
    pub fn takes(&self, sample: &Sample<'_>) -> bool {
        fn any<T>(wanted: &[T], test: impl Fn(&T) -> bool) -> bool {
            wanted.is_empty() || wanted.iter().any(test)
        }
        let is_event = |name: &String| {
            let rest = sample.event().name().strip_prefix(name.as_str());
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with([':', '/']))
        };
        any(&self.event, is_event)
            && any(&self.pid, |&pid| pid == sample.pid())
            && any(&self.tid, |&tid| tid == sample.tid())
            && any(&self.comm, |comm| comm.as_bytes() == sample.comm())
    }
}

impl StackOptions {
    pub fn open<T>(&self, detail: Detail) -> Result<(Recording, Stacks<T>)> {
        let recording = self
            .input
            .open(self.input.session().with_stitching(self.stitch))?;
        let mut namer = Namer::new(
            self.names,
            detail,
            &self.input.lookup,
            recording.kallsyms_path(),
        );
        let stacks = Stacks {
            calls: self.tail_calls.then(|| calls_of(&recording, &mut namer)),
            namer,
            sites: HashMap::default(),
            new_bytes: 0,
            max_stack: self.input.walk.max_stack.unwrap_or(usize::MAX),
        };
        Ok((recording, stacks))
    }

    /// Why no sample was taken.
    pub fn why_empty(&self, recording: &Recording) -> String {
        let events: Vec<_> = recording
            .session()
            .events()
            .iter()
            .map(|event| event.name())
            .collect();
        match recording.session().stats().samples() {
            0 => format!("{}: the recording has no samples", self.input.name()),
            _ => format!(
                "{}: no sample fits the selection (the events are {})",
                self.input.name(),
                events.join(", ")
            ),
        }
    }

    pub fn report_warnings(&self, recording: &Recording, is_empty: bool) {
        self.input.report_warnings(recording);
        if is_empty {
            warn(self.why_empty(recording));
        }
    }
}

/// A checker of calls, in the kernel too if the recording has its code.
pub fn calls_of(recording: &Recording, namer: &mut Namer) -> SampleChecker {
    let (mut calls, kernel) = (SampleChecker::new(), recording.session().kernel());
    if let Some((kcore, symbols)) = kernel
        .kcore()
        .and_then(|kcore| Some((kcore, namer.kallsyms(kernel)?)))
    {
        calls.set_kernel(kcore, symbols.functions());
    }
    calls
}

/// One frame as it is shown.
#[derive(Clone, Copy)]
pub struct Shown {
    pub frame: Frame,
    /// Whether it is not on the stack, but was left by a tail call.
    pub is_tail_caller: bool,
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
    calls: Option<SampleChecker>,
    sites: HashMap<(u64, u64), T>,
    /// Of the names that were first met in the current sample.
    new_bytes: usize,
    max_stack: usize,
}

impl<T: Copy> Stacks<T> {
    /// Gives a sample's frames to `format`, from the sampled one outwards.
    #[inline]
    pub fn visit(&mut self, sample: &Sample<'_>, format: &mut impl Format<Site = T>) -> Result<()> {
        self.new_bytes = 0;
        for (depth, (frame, location)) in sample.locations().take(self.max_stack).enumerate() {
            if let Some(start) = self
                .calls
                .as_mut()
                .and_then(|calls| calls.check(sample, depth)?.tail_caller())
            {
                let frame = Frame::new(CodeAddress::Exact(start), Method::Code);
                let site = self.site(sample, &frame, &sample.locate(start), format)?;
                format.add_frame(
                    Shown {
                        frame,
                        is_tail_caller: true,
                    },
                    site,
                );
            }
            let site = self.site(sample, &frame, &location, format)?;
            format.add_frame(
                Shown {
                    frame,
                    is_tail_caller: false,
                },
                site,
            );
        }
        Ok(())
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

    #[inline]
    fn site(
        &mut self,
        sample: &Sample<'_>,
        frame: &Frame,
        location: &Location<'_>,
        format: &mut impl Format<Site = T>,
    ) -> Result<T> {
        let key = key(frame, location);
        if let Some(&site) = self.sites.get(&key) {
            return Ok(site);
        }
        let site = self.namer.frame(frame, location, sample.kernel());
        self.new_bytes += site.bytes();
        check_size(self.new_bytes)?;
        let site = format.add_site(site, sample, frame);
        self.sites.insert(key, site);
        Ok(site)
    }
}

/// Equal for two frames that have the same names: a place in a binary, in whichever process, or an
/// address in a mapping of the same name.
#[inline]
fn key(frame: &Frame, location: &Location<'_>) -> (u64, u64) {
    const SHIFTED: u64 = 1 << 61;
    const KERNEL: u64 = 1 << 62;
    const BY_NAME: u64 = 1 << 63;
    let (mapping, place) = match location.region() {
        Region::Binary(binary) => (binary.id(), location.dso_offset()),
        Region::Kernel => (KERNEL, frame.lookup_address()),
        _ => (
            BY_NAME | FixedState::default().hash_one((location.dso(), location.dso_offset())),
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
