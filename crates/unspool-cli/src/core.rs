//! `unspool core`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use unspool::Unwinder;
use unspool_elf::CoreDump;

use crate::input::{Lookup, Walk};
use crate::names::{NameOptions, Namer, Site};
use crate::output::{print, report_problems, warn};
use crate::script::detail;
use crate::script::fields::Choice;
use crate::script::frames::FrameLines;
use crate::stacks::{Format, Shown, check_size};
use crate::text::printable;

const EXAMPLES: &str = "\
Examples:
  unspool core core.4242
  unspool core core --symfs sysroot        A core dump from another machine
  unspool core core --inline -F +srcline";

/// Print every thread's stack from an ELF core dump
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Core {
    /// The core dump
    file: PathBuf,
    /// What to print of each frame, or +field and -field to change the default: ip, sym, symoff,
    /// dso, dsoff, srcline, method
    #[arg(short = 'F', long, value_name = "FIELD,...", allow_hyphen_values = true, value_parser = Choice::parse)]
    fields: Vec<Choice>,
    #[command(flatten)]
    lookup: Lookup,
    #[command(flatten)]
    walk: Walk,
    #[command(flatten)]
    names: NameOptions,
}

impl Core {
    pub fn run(&self) -> Result<()> {
        let core = CoreDump::open(&self.file, self.lookup.search())?;
        self.lookup.check_folders();
        let fields = self
            .fields
            .iter()
            .copied()
            .fold(Choice::default(), Choice::then)
            .for_frames();
        let mut namer = Namer::new(self.names, detail(fields), &self.lookup, None);
        let mut unwinder = Unwinder::with_options(self.walk.options());
        for thread in core.threads() {
            let mut lines = FrameLines::new(fields);
            let trace = core.unwind(&mut unwinder, thread);
            let signal = thread
                .signal()
                .map(|signal| format!(" signal: {signal}"))
                .unwrap_or_default();
            writeln!(
                lines.out,
                "{} {}/{}{signal} end: {}",
                printable(core.comm()),
                core.pid(),
                thread.tid(),
                trace.end()
            )?;
            for &frame in trace.frames() {
                let site = match core.locate(frame.lookup_address()) {
                    Some((binary, offset)) => namer.in_binary(&binary, offset),
                    None => Site::new(b"[unknown]", frame.lookup_address()),
                };
                let text = lines.text(&site);
                lines.add_frame(
                    Shown {
                        frame,
                        is_tail_caller: false,
                    },
                    text,
                );
                check_size(lines.out.len())?;
            }
            lines.out.push(b'\n');
            print(&lines.out)?;
        }
        report_problems(core.binaries());
        for warning in core.warnings() {
            warn(format_args!("{}: {warning}", self.file.display()));
        }
        Ok(())
    }
}
