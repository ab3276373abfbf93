//! The `unspool` command: arguments and output formats over the libraries.

mod input;
mod names;
mod output;
mod progress;
mod script;
mod stacks;
mod text;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

const EXAMPLES: &str = "\
Examples:
  perf record --call-graph dwarf ./app     Record, with a snapshot of the stack in each sample
  unspool script                           Print each sample's stack, as perf script does

Exit status: 0 on success, 1 on failure, 2 on wrong usage.";

/// Correct stacks from perf recordings and core dumps
#[derive(Parser)]
#[command(name = "unspool", version, propagate_version = true, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Script(script::Script),
}

fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Script(script) => script.run(),
    };
    match result {
        Err(error) if !output::is_closed_pipe(&error) => {
            output::warn(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
