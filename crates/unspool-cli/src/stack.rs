//! `unspool stack`.

use anyhow::Result;
use clap::Args;
use unspool_elf::Binaries;
use unspool_live::Process;

use crate::output::{report_problems, warn};
use crate::text::printable;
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
        let process = Process::capture(self.pid, &binaries, &mut self.options.unwinder())?;
        let pid = process.pid();
        let mut printer = self.options.printer(pid, &binaries);
        for thread in process.threads() {
            let (comm, state) = (printable(thread.comm()), thread.state());
            printer.print(
                format_args!(
                    "{comm} {pid}/{} state: {state} ({})",
                    thread.tid(),
                    meaning(state)
                ),
                thread.trace().as_trace(),
                thread.address_space(),
            )?;
        }
        report_problems(&binaries);
        for warning in process.warnings() {
            warn(format_args!("process {pid}: {warning}"));
        }
        Ok(())
    }
}

/// The words of `/proc/PID/status`.
fn meaning(state: char) -> &'static str {
    match state {
        'R' => "running",
        'S' => "sleeping",
        'D' => "disk sleep",
        'T' => "stopped",
        't' => "tracing stop",
        'I' => "idle",
        _ => "other",
    }
}
