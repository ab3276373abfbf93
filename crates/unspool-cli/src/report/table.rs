//! `unspool report`: its options and its text.

mod paths;
mod rows;

use std::cmp::Reverse;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::error::ErrorKind;
use clap::{Args, ValueEnum};
use unspool::End;

use self::rows::{By, Relation, Row, Rows};
use super::{Budget, OneEvent, read};
use crate::file::{Contents, Output};
use crate::names::Detail;

use crate::stacks::StackOptions;
use crate::text::printable;

const EXAMPLES: &str = "\
Examples:
  unspool report
  unspool report --sort total --inline
  unspool report --by line                 The hottest source lines
  unspool report --by thread
  unspool report --callers malloc          Who calls it, and how much of its time is theirs
  unspool report --callees main            Where its time goes";

/// Print the hottest functions, lines, threads, processes or binaries
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Report {
    /// Where to write
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
    /// What to aggregate by
    #[arg(long, value_name = "WHAT", default_value = "function")]
    by: By,
    /// Order by the samples in the row itself, or by those with it anywhere in the stack
    /// [default: self, or total for callers and callees]
    #[arg(short, long, value_name = "KEY")]
    sort: Option<Sort>,
    /// List this many rows, or with 0 all of them
    #[arg(short = 'n', long, value_name = "N", default_value_t = 30)]
    limit: usize,
    /// List the callers of the function with this name
    #[arg(long, value_name = "NAME")]
    callers: Option<String>,
    /// List what the function with this name calls
    #[arg(long, value_name = "NAME", conflicts_with = "callers")]
    callees: Option<String>,
    /// Print the whole path of each source file, with --by line
    #[arg(long)]
    full_source_path: bool,
    #[command(flatten)]
    budget: Budget,
    #[command(flatten)]
    stacks: StackOptions,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Sort {
    #[value(name = "self")]
    Own,
    Total,
}

impl Report {
    pub fn run(&self) -> Result<()> {
        let relation = self.relation();
        if relation.is_some() && self.by.is_task() {
            let message = "--callers and --callees need --by function, line or binary\n";
            clap::Error::raw(ErrorKind::ArgumentConflict, message).exit();
        }
        let detail = match self.by {
            By::Line => Detail::Lines,
            By::Thread | By::Process => Detail::Nothing,
            By::Binary if relation.is_none() && !self.stacks.off_cpu => Detail::Nothing,
            By::Binary | By::Function => Detail::Symbols,
        };
        let output = Output::create(&self.output, &self.stacks.input, Contents::Text)?;
        let mut rows = Rows::new(self.by, relation, self.stacks.off_cpu);
        let mut event = OneEvent::default();
        let outcome = read(
            &self.stacks,
            detail,
            &mut event,
            &mut rows,
            |rows, sample, end| {
                rows.count(sample, end);
                self.budget.check(rows.bytes)
            },
        )?;
        if let Ok(Some(why_empty)) = &outcome {
            return output.report_empty(why_empty);
        }
        let whole = rows.ends.values().map(|it| u128::from(it.period)).sum();
        let heading = self.heading(&event, &rows, whole);
        let mut rows = rows.finish(self.full_source_path);
        if let Some((_, name)) = relation {
            ensure!(
                !rows.is_empty(),
                "no stack has a function named {name}; give its whole name, as the report prints it, and --inline if it was inlined"
            );
        }
        let by_total = (self.sort).map_or(relation.is_some(), |sort| sort == Sort::Total);
        let order = |Row { own, total, .. }: &Row| match by_total {
            true => Reverse((*total, *own)),
            false => Reverse((*own, *total)),
        };
        rows.sort_unstable_by(|a, b| {
            (order(a), &a.name, &a.owner).cmp(&(order(b), &b.name, &b.owner))
        });
        self.write(BufWriter::new(output.writer()), &heading, &rows, whole)
            .with_context(|| format!("cannot write {}", output.name()))?;
        output.finish()?;
        outcome.map(drop)
    }

    fn relation(&self) -> Option<(Relation, &str)> {
        let callers = self.callers.as_deref().map(|name| (Relation::Caller, name));
        callers.or(self.callees.as_deref().map(|name| (Relation::Callee, name)))
    }

    fn heading(&self, event: &OneEvent, rows: &Rows<'_>, whole: u128) -> String {
        let ends = &rows.ends;
        let samples: u64 = ends.values().map(|total| total.samples).sum();
        let cut = ends
            .iter()
            .filter(|(end, _)| !matches!(end, End::Root | End::NoUserStack));
        let cut: Vec<_> = cut
            .map(|(end, total)| (end, u128::from(total.period)))
            .collect();
        let trust = match &cut[..] {
            [] if !ends.contains_key(&End::Root) => {
                "No stack was unwound, so none is known to be complete".to_owned()
            }
            [] => "No stack is truncated".to_owned(),
            _ => {
                let each = cut
                    .iter()
                    .map(|&(end, period)| format!("{end} {}", share(period, whole)));
                format!(
                    "{} of it is in truncated stacks, whose outer functions are missing: {}",
                    share(cut.iter().map(|(_, period)| period).sum(), whole),
                    each.collect::<Vec<_>>().join(", ")
                )
            }
        };
        let lack = match self.by {
            By::Line => "a source line, which needs -g or debug symbols",
            _ => "a symbol; see `unspool check`",
        };
        let unnamed = match share(rows.unnamed, whole).as_str() {
            "0.00%" => String::new(),
            share => format!("\n{share} of it is in code without {lack}"),
        };
        let name = self.stacks.input.name();
        let amount = event.amount_of_event(whole.try_into().unwrap_or(u64::MAX));
        let plural = if samples == 1 { "" } else { "s" };
        format!(
            "{}: {samples} sample{plural}, {amount}\n{trust}{unnamed}",
            printable(name.as_bytes())
        )
    }

    fn write(
        &self,
        mut out: impl Write,
        heading: &str,
        rows: &[Row],
        whole: u128,
    ) -> io::Result<()> {
        let listed = if self.limit == 0 {
            rows
        } else {
            &rows[..rows.len().min(self.limit)]
        };
        let (owner, name) = match self.by {
            By::Function => ("Binary", "Function"),
            By::Line => ("Binary", "Line"),
            By::Thread => ("Pid/tid", "Thread"),
            By::Process => ("Pid", "Process"),
            By::Binary => ("Binary", "Path"),
        };
        let title = match self.relation() {
            Some((relation, name)) => format!("{relation:?} of {}", printable(name.as_bytes())),
            None => name.to_owned(),
        };
        let widths = listed.iter().map(|row| row.owner.chars().count());
        let width = widths.max().unwrap_or(0).clamp(owner.len(), 32);
        writeln!(
            out,
            "{heading}\n\n   Self    Total  {owner:width$}  {title}"
        )?;
        for row in listed {
            let (own, total) = (share(row.own, whole), share(row.total, whole));
            writeln!(
                out,
                "{own:>7}  {total:>7}  {:width$}  {}",
                row.owner, row.name
            )?;
        }
        if listed.len() < rows.len() {
            writeln!(out, "and {} more (-n 0)", rows.len() - listed.len())?;
        }
        out.flush()
    }
}

fn share(part: u128, whole: u128) -> String {
    format!("{:.2}%", 100.0 * part as f64 / whole.max(1) as f64)
}
