//! The `unspool` command: arguments and output formats over the libraries.

mod check;
mod core;
mod file;
mod inject;
mod input;
mod names;
mod output;
mod progress;
mod python;
#[cfg(all(target_os = "linux", not(target_arch = "arm")))]
mod record;
mod report;
mod rules;
mod script;
mod select;
#[cfg(target_os = "linux")]
mod stack;
mod stacks;
mod text;
mod threads;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

const EXAMPLES: &str = "\
Examples:
  unspool record ./app                     Record a program, with whole stacks
  perf record --call-graph dwarf ./app     Or with perf, which copies the top of each stack
  unspool script                           Print each sample's stack, as perf script does
  unspool check                            Can this profile be trusted, and what should change?
  unspool report                           List the hottest functions
  unspool flame -o flame.svg               Draw a flame graph
  unspool core core.4242                   Print every thread of a core dump
  unspool stack 4242                       Or of a running process
  unspool rules --check libwork.so         Is its CFI true at every instruction?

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
    #[cfg(all(target_os = "linux", not(target_arch = "arm")))]
    Record(record::Record),
    Script(script::Script),
    Check(check::Check),
    Report(report::table::Report),
    Fold(report::fold::Fold),
    #[cfg(feature = "flame")]
    Flame(report::flame::Flame),
    #[cfg(feature = "pprof")]
    Pprof(report::pprof::Pprof),
    Firefox(report::firefox::Firefox),
    Inject(inject::Inject),
    Core(core::Core),
    #[cfg(target_os = "linux")]
    Stack(stack::Stack),
    Rules(rules::Rules),
    /// Print a completion script for a shell
    #[command(
        after_help = "Examples:\n  unspool completions bash > ~/.local/share/bash-completion/completions/unspool"
    )]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    // The recorder's command inherits the signal mask.
    #[cfg(all(target_os = "linux", not(target_arch = "arm")))]
    if !matches!(command, Command::Record(_)) {
        unblock_sigbus();
    }
    let result = match command {
        #[cfg(all(target_os = "linux", not(target_arch = "arm")))]
        Command::Record(record) => match record.run() {
            Ok(status) => return status,
            Err(error) => Err(error),
        },
        Command::Script(script) => script.run(),
        Command::Check(check) => check.run(),
        Command::Report(report) => report.run(),
        Command::Fold(fold) => fold.run(),
        #[cfg(feature = "flame")]
        Command::Flame(flame) => flame.run(),
        #[cfg(feature = "pprof")]
        Command::Pprof(pprof) => pprof.run(),
        Command::Firefox(firefox) => firefox.run(),
        Command::Inject(inject) => inject.run(),
        Command::Core(core) => core.run(),
        #[cfg(target_os = "linux")]
        Command::Stack(stack) => stack.run(),
        Command::Rules(rules) => rules.run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "unspool", &mut script);
            output::print(&script)
        }
    };
    input::archive::remove();
    match result {
        Err(error) if !output::is_closed_pipe(&error) => {
            output::warn(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// If our parent had it blocked, the libraries would copy each file instead of mapping it.
#[cfg(all(target_os = "linux", not(target_arch = "arm")))]
fn unblock_sigbus() {
    // SAFETY: zeros are an empty set, and the calls touch only that.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&mut set, libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
    }
}
