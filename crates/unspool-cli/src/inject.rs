//! `unspool inject`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;

use crate::file::{Contents, Output};
use crate::input::Input;
use crate::progress::Progress;

const EXAMPLES: &str = "\
Examples:
  unspool inject -i perf.data -o small.data && perf report -i small.data
  perf record --call-graph dwarf,65528 -o - ./app | unspool inject -i - -o perf.data";

/// Write the recording again, with callchains in place of its snapshots
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Inject {
    /// The new recording, or - for standard output
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    input: Input,
}

impl Inject {
    pub fn run(&self) -> Result<()> {
        let output = Output::create(&self.output, &self.input, Contents::Recording)?;
        let mut recording = self.input.open(self.input.session())?;
        let (mut progress, total) = (Progress::new(false), recording.progress().1);
        let update = move |done| progress.update((done, total));
        let outcome = match output.seekable() {
            Some(file) => recording.inject_file(file, update),
            None => recording.inject_stream(output.writer(), update),
        };
        // After damage in the input, the output is a valid recording of all that came before it.
        let is_empty = output
            .seekable()
            .is_some_and(|file| file.metadata().is_ok_and(|file| file.len() == 0));
        if outcome
            .as_ref()
            .is_err_and(|error| error.io_error().is_some() || is_empty)
        {
            return outcome.with_context(|| format!("{} was not written", output.name()));
        }
        let name = output.name().to_owned();
        output.finish()?;
        self.input.report_warnings(&recording);
        outcome.with_context(|| format!("{name} has only the first part"))
    }
}
