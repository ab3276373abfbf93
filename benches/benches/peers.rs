//! Nanoseconds per frame for unspool and its peers, on the same samples.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use unspool_bench::agreement::{Agreement, check_against_plain_walk};
use unspool_bench::contenders::{self, Contender, Ours};
use unspool_bench::timing::{self, Mode};
use unspool_bench::workload::Workload;

const USAGE: &str = "\
cargo bench -p unspool-bench [--features c-peers,c-api] --bench peers -- [OPTIONS] [FILE...]

  FILE...          perf recordings of x86-64 programs; by default a small committed one
  LIBRARY...       with --libraries, PE or Mach-O files, whose samples are made from their calls
  --record DIR     record the standard workloads into DIR, and use them
  --columns A,B    from unspool, later, framehop, libunwind, libdw, floor, c-api, c-step, plain, memory and cursor
  --modes A,B      from cold, warm, hot and live
  --rounds N       keep the best of N rounds (default 9)
  --no-check       do not compare the stacks
  --loads          list the modules that a cold pass loads, and their times";

/// A contender that has used this much time on one recording sits out the remaining rounds.
const TIME_PER_CONTENDER: Duration = Duration::from_secs(8);

struct Plan {
    columns: Vec<String>,
    modes: Vec<Mode>,
    rounds: usize,
    check: bool,
    loads: bool,
    libraries: bool,
}

/// Nanoseconds per frame, by column and mode.
type Times = Vec<[f64; 4]>;

fn main() -> Result<()> {
    let mut arguments = pico_args::Arguments::from_env();
    if arguments.contains(["-h", "--help"]) {
        println!("{USAGE}");
        return Ok(());
    }
    arguments.contains("--bench");
    let mut list = |flag, default: String| -> Result<Vec<String>> {
        Ok(arguments
            .opt_value_from_str(flag)?
            .unwrap_or(default)
            .split(',')
            .map(String::from)
            .collect())
    };
    let (columns, modes) = (
        list("--columns", contenders::NAMES.join(","))?,
        list("--modes", "cold,warm,hot,live".into())?,
    );
    let mode = |name: &String| {
        Mode::ALL
            .into_iter()
            .find(|mode| mode.name() == name)
            .context(USAGE)
    };
    let plan = Plan {
        columns,
        modes: modes.iter().map(mode).collect::<Result<_>>()?,
        rounds: arguments
            .opt_value_from_str("--rounds")?
            .unwrap_or(9)
            .max(1),
        check: !arguments.contains("--no-check"),
        loads: arguments.contains("--loads"),
        libraries: arguments.contains("--libraries"),
    };
    // Cargo runs a benchmark in its crate's folder. Paths are meant from where the user's shell is.
    let here = PathBuf::from(std::env::var_os("PWD").unwrap_or_default());
    let mut files = match arguments.opt_value_from_str::<_, PathBuf>("--record")? {
        Some(folder) => unspool_bench::record::record(&here.join(folder))?,
        None => Vec::new(),
    };
    files.extend(arguments.finish().into_iter().map(|file| here.join(file)));

    println!(
        "ns per frame, best of {} rounds, in thread CPU time",
        plan.rounds
    );
    println!(
        "{:22}{}",
        "",
        plan.columns
            .iter()
            .map(|name| format!("{name:>11}"))
            .collect::<String>()
    );
    let results = match files.is_empty() {
        true => vec![measure(&plan, "committed", &Workload::committed()?)?],
        false => files
            .iter()
            .map(|file| measure_file(&plan, file))
            .collect::<Result<_>>()?,
    };
    summarise(&plan, &results);
    Ok(())
}

fn measure_file(plan: &Plan, file: &Path) -> Result<Times> {
    let name = file.file_stem().unwrap_or_default().to_string_lossy();
    let workload = match plan.libraries {
        true => unspool_bench::call_graph::workload(file),
        false => Workload::read(file, None),
    };
    workload
        .and_then(|workload| measure(plan, &name, &workload))
        .context(file.display().to_string())
}

fn measure(plan: &Plan, name: &str, workload: &Workload) -> Result<Times> {
    let mut columns = plan
        .columns
        .iter()
        .map(|name| contenders::by_name(name, workload))
        .collect::<Result<Vec<_>>>()?;
    // This first pass also takes the page faults on mapped files, for everyone.
    let frames: Vec<usize> = columns
        .iter_mut()
        .map(|column| column.pass(&workload.samples))
        .collect();

    let mut best: Times = vec![[f64::INFINITY; 4]; columns.len()];
    let mut spent = vec![Duration::ZERO; columns.len()];
    for _ in 0..plan.rounds {
        for ((column, best), spent) in columns.iter_mut().zip(&mut best).zip(&mut spent) {
            if *spent < TIME_PER_CONTENDER {
                let start = timing::cpu_time();
                let times = timing::round(column.as_mut(), workload, &plan.modes);
                *best = std::array::from_fn(|mode| best[mode].min(times[mode]));
                *spent += timing::cpu_time() - start;
            }
        }
    }

    println!(
        "{name:14}{:8}{}",
        "frames",
        frames
            .iter()
            .map(|count| format!("{count:11}"))
            .collect::<String>()
    );
    for &mode in &plan.modes {
        let cells: String = best
            .iter()
            .map(|times| format!("{:11.1}", times[mode as usize]))
            .collect();
        println!("{:14}{:8}{cells}", "", mode.name());
    }
    if plan.modes.contains(&Mode::Live) {
        let cells: String = columns
            .iter_mut()
            .map(|column| timing::slowest_call(column.as_mut(), &workload.samples) / 1e3)
            .map(|time| format!("{time:11.1}"))
            .collect();
        println!("{:>22}{cells}", "slowest call, us  ");
    }
    if plan.loads {
        let mut ours = Ours::new(workload, unspool::Options::new());
        ours.pass(&workload.samples);
        for &(binary, part, time) in &ours.loads {
            println!(
                "  {:9.1} us  {part:?} of {}",
                time / 1000.0,
                workload.binaries[binary].name
            );
        }
    }
    if plan.check {
        check_against_plain_walk(workload)?;
        for (name, column) in plan.columns.iter().zip(&mut columns) {
            if matches!(name.as_str(), "framehop" | "libunwind" | "libdw") {
                let agreement = Agreement::of(workload, column.as_mut());
                println!("  {name}: {agreement}");
                // libunwind's remote API takes only `.eh_frame`, and guesses where there is none.
                let guesses = name == "libunwind" && workload.needs_debug_frame();
                ensure!(
                    guesses || agreement.holds(),
                    "our stacks and {name}'s differ where both follow CFI"
                );
            }
        }
    }
    Ok(best)
}

fn summarise(plan: &Plan, results: &[Times]) {
    let column = |name| plan.columns.iter().position(|column| column == name);
    for (title, slow, fast) in [
        ("above the floor", "unspool", "floor"),
        // Both keep their modules from round to round.
        ("C API over Rust", "c-api", "later"),
        ("vs plain", "plain", "unspool"),
        ("vs libdw", "libdw", "unspool"),
        ("vs libunwind", "libunwind", "unspool"),
        ("cursor vs libunwind", "libunwind", "cursor"),
        ("C API vs libunwind", "libunwind", "c-api"),
        ("C steps vs libunwind", "libunwind", "c-step"),
        ("cursor vs framehop", "framehop", "cursor"),
        ("memory vs framehop", "framehop", "memory"),
        ("later vs framehop", "framehop", "later"),
        ("vs framehop", "framehop", "unspool"),
    ] {
        let (Some(slow), Some(fast)) = (column(slow), column(fast)) else {
            continue;
        };
        let digits = if plan.columns[slow] == "c-api" { 2 } else { 1 };
        let cell = |&mode: &Mode| {
            let logs = results
                .iter()
                .map(|times| (times[slow][mode as usize] / times[fast][mode as usize]).ln());
            format!(
                "{} {:.digits$}x",
                mode.name(),
                (logs.sum::<f64>() / results.len() as f64).exp()
            )
        };
        println!(
            "geomean {title}: {}",
            plan.modes.iter().map(cell).collect::<Vec<_>>().join(", ")
        );
    }
}
