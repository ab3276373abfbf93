//! `unspool stack`.

use anyhow::Result;
use clap::Args;
use unspool::{AddressSpace, End, Trace};
use unspool_elf::Binaries;
use unspool_live::Process;

use crate::output::{report_problems, warn};
use crate::text::thread_name;
use crate::threads::ThreadOptions;

const EXAMPLES: &str = "\
Examples:
  unspool stack 4242
  unspool stack $(pidof -s app) --inline -F +srcline

A thread is stopped at most while its stack is copied. The process runs on whatever happens.";

/// Print every thread's stack from a running process
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Stack {
    /// The process, or any of its threads
    pid: u32,
    #[command(flatten)]
    options: ThreadOptions,
}

impl Stack {
    pub fn run(&self) -> Result<()> {
        let binaries = Binaries::new(self.options.lookup.search());
        let mut process = Process::capture(self.pid, &binaries, &mut self.options.unwinder())?;
        let mut traces = process.threads().iter().map(|it| it.trace().as_trace());
        if let Some(mut deeper) = traces.find_map(|trace| self.options.deeper_unwinder(trace)) {
            // If the process has exited meanwhile, the first capture stands.
            process = Process::capture(self.pid, &binaries, &mut deeper).unwrap_or(process);
        }
        let pid = process.pid();
        let mut printer = self.options.printer(pid, &binaries);
        let mut print = |comm: &[u8], tid, state, trace: Trace<'_>, space: &AddressSpace| {
            let (name, meaning) = (thread_name(comm), meaning(state));
            printer.print(
                format_args!("{name} {pid}/{tid} state: {state} ({meaning})"),
                trace,
                space,
            )
        };
        let has_main_thread = process.threads().iter().any(|thread| thread.tid() == pid);
        if !has_main_thread && let Some(comm) = zombie_name(pid) {
            let no_stack = Trace::new(&[], End::NoUserStack, 0);
            print(&comm, pid, 'Z', no_stack, &AddressSpace::new())?;
        }
        for thread in process.threads() {
            let (trace, space) = (thread.trace().as_trace(), thread.address_space());
            print(thread.comm(), thread.tid(), thread.state(), trace, space)?;
        }
        report_problems(&binaries);
        for warning in process.warnings() {
            warn(format_args!("process {pid}: {warning}"));
        }
        Ok(())
    }
}

/// The name of a main thread that has exited. The kernel lists it until the other threads have exited too.
fn zombie_name(pid: u32) -> Option<Vec<u8>> {
    // The form is `pid (name) state ...`, and the name may hold parentheses.
    let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    let (start, end) = (memchr::memchr(b'(', &stat)?, memchr::memrchr(b')', &stat)?);
    stat[end..]
        .starts_with(b") Z")
        .then(|| stat[start + 1..end].to_vec())
}

/// A state as `/proc/PID/status` spells it.
fn meaning(state: char) -> &'static str {
    match state {
        'R' => "running",
        'S' => "sleeping",
        'D' => "disk sleep",
        'T' => "stopped",
        't' => "tracing stop",
        'I' => "idle",
        'Z' => "zombie",
        _ => "other",
    }
}
