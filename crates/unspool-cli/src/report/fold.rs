//! `unspool fold`.

use std::io::BufWriter;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;

use super::Budget;
use super::folder::{Folder, Shape, Style};
use crate::file::{Contents, Output};

use crate::stacks::StackOptions;

const EXAMPLES: &str = "\
Examples:
  unspool fold > stacks.folded
  unspool fold --comm rustc --inline --stitch";

/// Print one line for each distinct stack, with the sum of its periods
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Fold {
    /// Where to write
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
    /// Also mark each frame that was found by a frame pointer, and so may have skipped a caller
    #[arg(long, overrides_with = "no_ends")]
    ends: bool,
    /// Do not put truncated stacks under a frame that names the reason
    #[arg(long)]
    no_ends: bool,
    #[command(flatten)]
    shape: Shape,
    #[command(flatten)]
    budget: Budget,
    #[command(flatten)]
    stacks: StackOptions,
}

impl Fold {
    pub fn run(&self) -> Result<()> {
        let output = Output::create(&self.output, &self.stacks.input, Contents::Text)?;
        let style = match (self.ends, self.no_ends) {
            (true, _) => Style::Marked,
            (_, true) => Style::Bare,
            _ => Style::Plain,
        };
        let mut folder = Folder::new(style, self.shape, self.budget);
        let outcome = folder.read(&self.stacks)?;
        if let Ok(Some(why_empty)) = &outcome {
            output.report_empty(why_empty)?;
        }
        let writer = BufWriter::with_capacity(64 << 10, output.writer());
        folder
            .into_lines()
            .write(writer)
            .with_context(|| format!("cannot write {}", output.name()))?;
        output.finish()?;
        outcome.map(drop)
    }
}
