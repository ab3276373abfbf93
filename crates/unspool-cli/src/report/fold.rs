//! `unspool fold`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use unspool::{End, Frame, Method};
use unspool_perf::Sample;

use super::{Interner, Tally};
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

/// What follows a frame's name, by the low bits of its number in a key.
const MARKS: [&str; 4] = ["", " [stitched]", " [tail_call]", ""];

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
    stacks: StackOptions,
}

impl Fold {
    pub fn run(&self) -> Result<()> {
        let output = Output::create(&self.output, &self.stacks.input, Contents::Text)?;
        let folded = Folded::read(&self.stacks, self.ends)?;
        if let Some(why) = &folded.why_empty {
            warn(why);
        }
        output.finish_with(folded.text.as_bytes())?;
        folded.outcome
    }
}

/// A recording as folded stacks.
pub struct Folded {
    pub text: String,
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
    pub fn read(options: &StackOptions, shows_ends: bool) -> Result<Self> {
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
            stacks.visit(sample, &mut folder);
            let end = stacks.end(sample);
            if shows_ends && !matches!(end, End::Root | End::NoUserStack) {
                folder.push(format!("[{end}]"));
            }
            folder.push(frame_text(&printable(sample.comm())));
            folder.tally.count(sample.period());
            Ok(())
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
            text: folder.into_text(),
            event,
            why_empty,
            outcome,
        })
    }
}

impl Folder {
    fn push(&mut self, label: String) {
        self.tally.key.push(self.labels.number(label) << 2);
    }

    fn into_text(self) -> String {
        let labels = self.labels.into_values();
        let mut lines = BTreeMap::<_, u64>::new();
        for (key, total) in self.tally.totals {
            let frames = key
                .iter()
                .rev()
                .flat_map(|&frame| [";", &labels[frame as usize >> 2], MARKS[frame as usize & 3]]);
            let period = lines.entry(frames.skip(1).collect::<String>()).or_default();
            *period = period.saturating_add(total.period);
        }
        lines
            .into_iter()
            .map(|(stack, period)| format!("{stack} {period}\n"))
            .collect()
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
        self.labels.number(frames.join(";"))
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
