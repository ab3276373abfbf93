//! `unspool report`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use unspool::End;

use super::folder::{Folder, Shape, Style};
use super::lines::Lines;
use super::{Budget, Interner, OneEvent, Total};
use crate::file::{Contents, Output};
use crate::output::warn;
use crate::stacks::StackOptions;
use crate::text::printable;

/// What a function takes in the tables here, besides its text.
const FUNCTION_BYTES: usize = 128;

const EXAMPLES: &str = "\
Examples:
  unspool report
  unspool report --sort total --inline
  unspool report --callers malloc          Who calls it, and how much of its time is theirs";

/// Print the hottest functions, or the callers of one
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Report {
    /// Where to write
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
    /// Order by the samples in the function itself, or by those with it anywhere in the stack
    #[arg(short, long, value_name = "KEY", default_value = "self")]
    sort: Sort,
    /// List this many functions, or with 0 all of them
    #[arg(short = 'n', long, value_name = "N", default_value_t = 30)]
    limit: usize,
    /// List the callers of the function with this name
    #[arg(long, value_name = "NAME")]
    callers: Option<String>,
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

/// The periods of the stacks that end in a function, and of those that have it anywhere.
#[derive(Clone, Copy, Default)]
struct Weight {
    own: u128,
    total: u128,
    /// One more than the index of the last stack that counted, so that a recursion counts once.
    last_stack: usize,
}

impl Weight {
    fn add(&mut self, stack: usize, period: u64, is_own: bool) {
        self.own += u128::from(if is_own { period } else { 0 });
        if std::mem::replace(&mut self.last_stack, stack + 1) != stack + 1 {
            self.total += u128::from(period);
        }
    }
}

impl Report {
    pub fn run(&self) -> Result<()> {
        let output = Output::create(&self.output, &self.stacks.input, Contents::Text)?;
        let mut folder = Folder::new(Style::Table, Shape::default(), self.budget);
        let outcome = folder.read(&self.stacks)?;
        if let Ok(Some(why_empty)) = &outcome {
            warn(why_empty);
            return output.finish();
        }
        let heading = self.heading(&folder.event, &folder.ends);
        let lines = folder.into_lines();
        let rows = self.rows(&lines)?;
        let whole = lines
            .stacks
            .iter()
            .map(|line| u128::from(line.period))
            .sum();
        self.write(BufWriter::new(output.writer()), &heading, &rows, whole)
            .with_context(|| format!("cannot write {}", output.name()))?;
        output.finish()?;
        outcome.map(drop)
    }

    fn heading(&self, event: &OneEvent, ends: &BTreeMap<End, Total>) -> String {
        let samples: u64 = ends.values().map(|total| total.samples).sum();
        let whole: u128 = ends.values().map(|total| u128::from(total.period)).sum();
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
            [] => "No stack is cut".to_owned(),
            _ => {
                let each = cut
                    .iter()
                    .map(|&(end, period)| format!("{end} {}", share(period, whole)));
                format!(
                    "{} of it is in cut stacks, whose outer functions are missing: {}",
                    share(cut.iter().map(|(_, period)| period).sum(), whole),
                    each.collect::<Vec<_>>().join(", ")
                )
            }
        };
        let name = self.stacks.input.name();
        let amount = event.amount_of_event(whole.try_into().unwrap_or(u64::MAX));
        format!(
            "{}: {samples} samples, {amount}\n{trust}",
            printable(name.as_bytes())
        )
    }

    /// The functions, or the callers of one, each as its name, a tab and its binary.
    fn rows<'a>(&self, lines: &'a Lines) -> Result<Vec<(&'a str, Weight)>> {
        let count: usize = lines
            .labels
            .iter()
            .map(|label| label.text.split('\n').count())
            .sum();
        self.budget.check(lines.bytes + count * FUNCTION_BYTES)?;
        let mut functions = Interner::default();
        let no_caller = functions.number("[no caller]\t");
        let labels: Vec<Vec<u32>> = lines
            .labels
            .iter()
            .map(|label| {
                label
                    .text
                    .rsplit('\n')
                    .map(|function| functions.number(function))
                    .collect()
            })
            .collect();
        let functions = functions.into_values();
        let wanted = self.callers.as_deref();
        let is_wanted: Vec<_> = functions
            .iter()
            .map(|function| Some(parts(function).0) == wanted)
            .collect();

        let mut weights = vec![Weight::default(); functions.len()];
        for (index, line) in lines.stacks.iter().enumerate() {
            let stack = line
                .frames
                .iter()
                .flat_map(|&frame| &labels[frame as usize >> 2]);
            let callers = stack.clone().skip(1).chain([&no_caller]);
            for (depth, (&function, &caller)) in stack.zip(callers).enumerate() {
                let row = match wanted {
                    None => function,
                    Some(_) if is_wanted[function as usize] => caller,
                    Some(_) => continue,
                };
                weights[row as usize].add(index, line.period, depth == 0);
            }
        }
        let mut rows: Vec<_> = functions
            .into_iter()
            .zip(weights)
            .filter(|(_, weight)| weight.total != 0)
            .collect();
        if let Some(name) = &self.callers {
            ensure!(
                !rows.is_empty(),
                "no stack has a function named {name}; give its whole name, as the report prints it"
            );
        }
        let by_total = self.sort == Sort::Total || self.callers.is_some();
        rows.sort_unstable_by_key(|&(function, Weight { own, total, .. })| {
            (
                Reverse(if by_total { (total, own) } else { (own, total) }),
                function,
            )
        });
        Ok(rows)
    }

    fn write(
        &self,
        mut out: impl Write,
        heading: &str,
        rows: &[(&str, Weight)],
        whole: u128,
    ) -> io::Result<()> {
        let listed = if self.limit == 0 {
            rows
        } else {
            &rows[..rows.len().min(self.limit)]
        };
        let binaries = listed
            .iter()
            .map(|(function, _)| parts(function).1.chars().count());
        let width = binaries.max().unwrap_or(0).clamp("Binary".len(), 32);
        let title = match &self.callers {
            Some(name) => format!("Caller of {}", printable(name.as_bytes())),
            None => "Function".to_owned(),
        };
        writeln!(
            out,
            "{heading}\n\n   Self    Total  {:width$}  {title}",
            "Binary"
        )?;
        for (function, weight) in listed {
            let (name, binary) = parts(function);
            let (own, total) = (share(weight.own, whole), share(weight.total, whole));
            writeln!(out, "{own:>7}  {total:>7}  {binary:width$}  {name}")?;
        }
        if listed.len() < rows.len() {
            writeln!(out, "and {} more (-n 0)", rows.len() - listed.len())?;
        }
        out.flush()
    }
}

/// A function's name and its binary.
fn parts(function: &str) -> (&str, &str) {
    function.split_once('\t').unwrap_or((function, ""))
}

fn share(part: u128, whole: u128) -> String {
    format!("{:.2}%", 100.0 * part as f64 / whole.max(1) as f64)
}
