//! What `core` and `stack` share: the options, and the text of one thread's stack.

use std::fmt::Arguments;
use std::io::Write;

use anyhow::Result;
use clap::Args;
use unspool::{AddressSpace, End, Method, Trace, Unwinder};
use unspool_elf::Binaries;
use unspool_python::Finder;

use crate::input::{Lookup, Walk};
use crate::names::{NameOptions, Namer, Site};
use crate::output::print;
use crate::script::detail;
use crate::script::fields::{Choice, Fields};
use crate::script::frames::FrameLines;
use crate::stacks::{Format, Shown};

/// A stack that has overflowed has hundreds of thousands of frames, and its cause is in the outermost.
const MAX_DEPTH: usize = 1 << 20;
/// Buffers for that many take milliseconds to set up, so a first walk goes only this far.
const FIRST_DEPTH: usize = 4096;
const BYTES_BETWEEN_WRITES: usize = 64 << 10;

#[derive(Args)]
#[command(mut_arg("max_stack", |arg| arg.help("Keep at most this many frames of each stack [default: 1048576]")))]
pub struct ThreadOptions {
    /// What to print of each frame, or +field and -field to change the default: ip, sym, symoff,
    /// dso, dsoff, srcline, method
    #[arg(short = 'F', long, value_name = "FIELD,...", allow_hyphen_values = true, value_parser = Choice::parse)]
    fields: Vec<Choice>,
    /// Leave out the native frames of Python's interpreter
    #[arg(long)]
    hide_interpreter: bool,
    #[command(flatten)]
    pub lookup: Lookup,
    #[command(flatten)]
    walk: Walk,
    #[command(flatten)]
    names: NameOptions,
}

impl ThreadOptions {
    pub fn max_depth(&self) -> usize {
        self.walk.max_stack.unwrap_or(MAX_DEPTH).clamp(1, MAX_DEPTH)
    }

    pub fn unwinder(&self) -> Unwinder {
        let depth = self.max_depth().min(FIRST_DEPTH);
        Unwinder::with_options(self.walk.options().max_depth(depth))
    }

    /// An unwinder to walk again with, if this trace is deeper than a first walk goes.
    pub fn deeper_unwinder(&self, trace: Trace<'_>) -> Option<Unwinder> {
        let depth = self.max_depth();
        (trace.end() == End::DepthLimit && trace.frames().len() < depth)
            .then(|| Unwinder::with_options(self.walk.options().max_depth(depth)))
    }

    pub fn printer<'a>(&self, pid: u32, binaries: &'a Binaries) -> ThreadPrinter<'a> {
        self.lookup.check_folders();
        let choices = self.fields.iter().copied();
        let fields = choices.fold(Choice::default(), Choice::then).for_frames();
        ThreadPrinter {
            namer: Namer::new(self.names, detail(fields), &self.lookup, None),
            fields,
            interpreters: self.hide_interpreter.then(Finder::new),
            pid,
            binaries,
        }
    }
}

/// Prints the threads of one process.
pub struct ThreadPrinter<'a> {
    namer: Namer,
    fields: Fields,
    /// With `--hide-interpreter`, what tells its binaries.
    interpreters: Option<Finder>,
    pid: u32,
    binaries: &'a Binaries,
}

impl ThreadPrinter<'_> {
    pub fn print(
        &mut self,
        title: Arguments<'_>,
        trace: Trace<'_>,
        space: &AddressSpace,
    ) -> Result<()> {
        let mut lines = FrameLines::new(self.fields);
        writeln!(lines.out, "{title} end: {}", trace.end())?;
        for &frame in trace.frames() {
            let address = frame.lookup_address();
            let mut site = match self.binaries.locate(space, address) {
                Some((binary, offset)) => {
                    if self
                        .interpreters
                        .as_mut()
                        .is_some_and(|it| it.is_interpreter(&binary))
                    {
                        continue;
                    }
                    self.namer.in_binary(&binary, offset)
                }
                None if space.lookup(address).is_some() => {
                    self.namer
                        .in_generated(self.binaries, space, self.pid, address)
                }
                None => Site::new(b"[unknown]", address),
            };
            // Its line costs nothing to find, and is what one looks for in a hung program.
            if frame.method() == Method::Interpreted
                && let Some((_, line)) = space.code_at(address).and_then(|it| it.line(address))
            {
                site.dso += &format!(":{line}");
            }
            let text = lines.text(&site);
            lines.add_frame(Shown::on_stack(frame), text);
            if lines.out.len() >= BYTES_BETWEEN_WRITES {
                print(&lines.out)?;
                lines.out.clear();
                lines.forget_sites();
            }
        }
        lines.out.push(b'\n');
        print(&lines.out)
    }
}
