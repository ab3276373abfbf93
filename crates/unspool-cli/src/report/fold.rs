//! `unspool fold`.

use std::collections::BTreeSet;
use std::io::BufWriter;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use unspool::{End, Frame, Method};
use unspool_perf::Sample;

use super::lines::Lines;
use super::{Budget, Interner, Tally};
use crate::file::{Contents, Output};
use crate::input::read_samples;
use crate::names::{Detail, Function, Site};
use crate::output::warn;
use crate::progress::Progress;
use crate::stacks::{Format, Shown, StackOptions};
use crate::text::{file_name, printable};

const EXAMPLES: &str = "\
Examples:
  unspool fold > stacks.folded
  unspool fold --comm rustc --inline --stitch";

/// What an address, or a label besides its text, takes in a table that is growing.
const SITE_BYTES: usize = 96;

/// Print one line for each distinct stack, with the sum of its periods
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Fold {
    /// Where to write
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
    /// Put each cut stack under a frame that names the reason, as `flame` does
    #[arg(long)]
    ends: bool,
    #[command(flatten)]
    budget: Budget,
    #[command(flatten)]
    stacks: StackOptions,
}

impl Fold {
    pub fn run(&self) -> Result<()> {
        let output = Output::create(&self.output, &self.stacks.input, Contents::Text)?;
        let folded = Folded::read(&self.stacks, self.ends, self.budget)?;
        if let Some(why) = &folded.why_empty {
            warn(why);
        }
        let writer = BufWriter::with_capacity(64 << 10, output.writer());
        folded
            .lines
            .write(writer)
            .with_context(|| format!("cannot write {}", output.name()))?;
        output.finish()?;
        folded.outcome
    }
}

/// A recording as folded stacks.
pub(super) struct Folded {
    pub lines: Lines,
    #[cfg_attr(not(feature = "flame"), allow(dead_code))]
    pub event: String,
    pub why_empty: Option<String>,
    /// What stopped the reading early, if anything did.
    pub outcome: Result<()>,
}

#[derive(Default)]
struct Folder {
    /// Each is one frame, or several if calls were inlined.
    labels: Interner<String>,
    tally: Tally,
}

impl Folded {
    pub fn read(options: &StackOptions, shows_ends: bool, budget: Budget) -> Result<Self> {
        let (mut recording, mut stacks) = options.open(Detail::Symbols)?;
        let mut folder = Folder::default();
        let (mut event, mut left_out) = (None::<String>, BTreeSet::new());
        let outcome = read_samples(&mut recording, Progress::new(false), |sample| {
            if !options.select.takes(sample) {
                return Ok(());
            }
            // The periods of different events do not add up, unless the user says so.
            let name = sample.event().name();
            if event.get_or_insert_with(|| name.to_owned()) != name
                && options.select.event.is_empty()
            {
                left_out.insert(name.to_owned());
                return Ok(());
            }
            stacks.visit(sample, &mut folder)?;
            let end = stacks.end(sample);
            if shows_ends && !matches!(end, End::Root | End::NoUserStack) {
                folder.push(format!("[{end}]"));
            }
            folder.push(frame_text(&printable(sample.comm())));
            folder.tally.count(sample.period());
            budget.check(folder.tally.bytes)
        })?;
        options.input.report_warnings(&recording);
        let why_empty = (event.is_none() && outcome.is_ok()).then(|| options.why_empty(&recording));
        let event = event.unwrap_or_default();
        if !left_out.is_empty() {
            warn(format_args!(
                "only {event} is shown; --event chooses {}",
                Vec::from_iter(left_out).join(" or ")
            ));
        }
        Ok(Self {
            lines: Lines::new(folder.labels.into_values(), folder.tally),
            event,
            why_empty,
            outcome,
        })
    }
}

impl Folder {
    fn push(&mut self, label: String) {
        let number = self.number(label);
        self.tally.key.push(number << 2);
    }

    fn number(&mut self, label: String) -> u32 {
        let (known, bytes) = (self.labels.numbers.len(), SITE_BYTES + label.capacity());
        let number = self.labels.number(label);
        self.tally.bytes += bytes * (self.labels.numbers.len() - known);
        number
    }
}

impl Format for Folder {
    type Site = u32;

    fn add_site(&mut self, site: Site, _: &Sample<'_>, _: &Frame) -> u32 {
        let label = |function: &Function| match &function.name {
            Some(name) => frame_text(name),
            None if site.dso.starts_with('[') => frame_text(&site.dso),
            None => format!("[{}]", frame_text(file_name(&site.dso))),
        };
        let frames: Vec<_> = [&site.function]
            .into_iter()
            .chain(site.inlined.iter().rev())
            .map(label)
            .collect();
        self.tally.bytes += SITE_BYTES;
        self.number(frames.join(";"))
    }

    fn add_frame(&mut self, shown: Shown, label: u32) {
        let mark = if shown.is_tail_caller {
            2
        } else {
            u32::from(shown.frame.method() == Method::Stitched)
        };
        self.tally.key.push(label << 2 | mark);
    }
}

/// The format has no escapes. `;` parts its frames, and a line that begins with `#` is a comment.
fn frame_text(name: &str) -> String {
    match name.trim().replace(';', ":") {
        name if name.is_empty() || name.starts_with('#') => format!("[{name}]"),
        name => name,
    }
}
