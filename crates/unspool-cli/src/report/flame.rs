//! `unspool flame`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;
use inferno::flamegraph::color::{Color, PaletteMap};
use inferno::flamegraph::{self, Options, TextTruncateDirection};
use unspool::End;

use super::Budget;
use super::fold::Folded;
use crate::file::{Contents, Output};
use crate::stacks::StackOptions;
use crate::text::printable;

const CUT: Color = Color {
    r: 170,
    g: 185,
    b: 210,
};

/// What inferno takes for each frame, drawn or not.
const FRAME_BYTES: usize = 128;

const EXAMPLES: &str = "\
Examples:
  unspool flame -o flame.svg
  unspool flame --inline --stitch --title 'One build' -o build.svg";

/// Draw a flame graph, in which cut stacks gather under a frame that names the reason
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Flame {
    /// The SVG file, or - for standard output
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
    /// The heading [default: the recording's name]
    #[arg(long, value_name = "TEXT")]
    title: Option<String>,
    #[command(flatten)]
    budget: Budget,
    #[command(flatten)]
    stacks: StackOptions,
}

impl Flame {
    pub fn run(&self) -> Result<()> {
        let output = Output::create(&self.output, &self.stacks.input, Contents::Binary)?;
        let folded = Folded::read(&self.stacks, true, self.budget)?;
        let total = folded.lines.total();
        let text = folded.lines.into_text(self.budget, FRAME_BYTES)?;
        if text.is_empty() {
            folded.outcome?;
            bail!(
                "{}, so there is nothing to draw",
                folded.why_empty.unwrap_or_default()
            );
        }
        let mut palette = PaletteMap::default();
        for end in End::ALL {
            palette.insert(format!("[{end}]"), CUT);
        }
        let mut options = Options::default();
        options.title = printable(
            self.title
                .clone()
                .unwrap_or_else(|| self.stacks.input.name())
                .as_bytes(),
        )
        .into_owned();
        options.count_name = printable(folded.event.as_bytes()).into_owned();
        options.deterministic = true;
        options.text_truncate_direction = TextTruncateDirection::Right;
        options.palette_map = Some(&mut palette);

        total.with_context(|| {
            format!(
                "{}: damaged: its periods add up to more than 64 bits",
                self.stacks.input.name()
            )
        })?;
        let mut svg = Vec::new();
        flamegraph::from_lines(&mut options, text.lines(), &mut svg)
            .context("cannot draw the flame graph")?;
        output.finish_with(&svg)?;
        folded.outcome
    }
}
