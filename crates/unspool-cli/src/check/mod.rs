//! `unspool check`.

mod explain;
mod generated;
mod interpreters;
mod json;
mod names;
mod size;
mod summary;

use anyhow::Result;
use clap::Args;
use unspool_perf::{Audit, Location, Recording, SampleChecker};

use self::generated::Generated;
use self::names::Unnamed;
use crate::input::{Input, read_samples};
use crate::names::{Detail, NameOptions, Namer};
use crate::output::{print, report_problems};
use crate::progress::Progress;
use crate::select::{Select, Selection};

const EXAMPLES: &str = "\
Examples:
  unspool check
  unspool check --json | jq .ends
  unspool check --sample 933.844063        One walk, by the time that `unspool script` prints";

/// Say whether a profile can be trusted, and what to change
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Check {
    /// Print JSON, with every culprit and every mismatch
    #[arg(long)]
    json: bool,
    /// List every culprit and every mismatch, not only the most frequent
    #[arg(long)]
    all: bool,
    /// Show the walk of the sample taken at this time, step by step
    #[arg(long, value_name = "TIME", conflicts_with_all = ["json", "all"], value_parser = explain::parse_time)]
    sample: Option<std::ops::Range<u64>>,
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    select: Select,
}

impl Check {
    pub fn run(&self) -> Result<()> {
        let mut recording = self.input.open(self.input.session())?;
        let mut namer = Namer::new(
            NameOptions::default(),
            Detail::Symbols,
            &self.input.lookup,
            recording.kallsyms_path(),
        );
        let mut calls = namer.checker(recording.session().kernel());
        let mut selection = self.select.of(&self.input, &recording)?;
        if let Some(time) = &self.sample {
            return explain::run(
                &self.input,
                &mut selection,
                time,
                &mut recording,
                &mut namer,
                &mut calls,
            );
        }
        let mut generated = Generated::new(&recording);
        let mut unnamed = Unnamed::default();
        let (audit, outcome) = Self::audit(
            &mut selection,
            &mut recording,
            &mut namer,
            &mut calls,
            &mut generated,
            &mut unnamed,
        )?;
        let text = if self.json {
            format!(
                "{:#}\n",
                json::json(&audit, &generated, &unnamed, &recording)
            )
        } else {
            self.text(&audit, &generated, &unnamed, &recording)?
        };
        print(text.as_bytes())?;
        if self.json {
            self.input.report_warnings(&recording);
        } else {
            report_problems(recording.session().binaries());
        }
        outcome
    }

    fn audit(
        selection: &mut Selection,
        recording: &mut Recording,
        namer: &mut Namer,
        calls: &mut SampleChecker,
        generated: &mut Generated,
        unnamed: &mut Unnamed,
    ) -> Result<(Audit, Result<()>)> {
        let mut audit = Audit::new();
        let outcome = read_samples(recording, Progress::new(false), |sample| {
            if selection.take(sample).is_some() {
                unnamed.add(sample, namer);
                let mut name = |address, location: &Location<'_>| {
                    namer.site(address, location, sample.kernel()).function.name
                };
                audit.add(sample, calls, &mut name);
                generated.add(sample, |address, location| {
                    name(address, location).is_some()
                });
            }
            Ok(())
        })?;
        selection.report_lacks(recording.session().events());
        Ok((audit, outcome))
    }
}
