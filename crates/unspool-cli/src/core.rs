//! `unspool core`.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueHint};
use unspool::Unwinder;
use unspool_elf::{CoreDump, ElfFile, map_or_read};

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
  unspool core core --exe build/program    The program has moved
  coredumpctl dump | unspool core -
  unspool core core --inline -F +srcline";

/// Print every thread's stack from an ELF core dump
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Core {
    /// The core dump, or - for standard input
    file: PathBuf,
    /// The program that dumped it, if that is not where the dump says
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    exe: Option<PathBuf>,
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
        let core = self.open()?;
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
                    None if core
                        .address_space()
                        .lookup(frame.lookup_address())
                        .is_some() =>
                    {
                        namer.in_generated(core.pid(), frame.lookup_address())
                    }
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
            warn(format_args!("{}: {warning}", self.name()));
        }
        Ok(())
    }

    fn is_stdin(&self) -> bool {
        self.file.as_os_str() == "-"
    }

    fn name(&self) -> String {
        if self.is_stdin() {
            "standard input".to_owned()
        } else {
            self.file.display().to_string()
        }
    }

    fn open(&self) -> Result<CoreDump> {
        let program = self.exe.as_ref().map(ElfFile::open).transpose()?;
        let parse = |dump| match program {
            Some(program) => CoreDump::with_program(dump, program, self.lookup.search()),
            None => CoreDump::new(dump, self.lookup.search()),
        };
        let copy = if self.is_stdin() {
            ensure!(
                !io::stdin().is_terminal(),
                "standard input is a terminal, not a core dump"
            );
            seekable_copy(io::stdin().lock())
        } else if self
            .file
            .metadata()
            .is_ok_and(|file| !file.is_file() && !file.is_dir())
        {
            File::open(&self.file)
                .map_err(Into::into)
                .and_then(seekable_copy)
        } else {
            return Ok(parse(ElfFile::open(&self.file)?)?);
        };
        copy.and_then(|copy| Ok(parse(ElfFile::from_bytes(map_or_read(&copy)?)?)?))
            .with_context(|| self.name())
    }
}

/// Copies a pipe to a file that has no name. Most of a dump is often zeros, which become holes.
fn seekable_copy(mut pipe: impl Read) -> Result<File> {
    const BLOCK: u64 = 64 << 10;
    const UNWRITTEN: &str = "cannot copy it to a temporary file in TMPDIR";
    let mut copy = tempfile::tempfile().context(UNWRITTEN)?;
    let (mut block, mut size) = (Vec::new(), 0);
    while pipe.by_ref().take(BLOCK).read_to_end(&mut block)? > 0 {
        if block.iter().any(|&byte| byte != 0) {
            copy.seek(SeekFrom::Start(size))?;
            copy.write_all(&block).context(UNWRITTEN)?;
        }
        // The first block is enough to say what else it is, and the rest may have no end.
        let is_other = size == 0 && !block.starts_with(b"\x7fELF");
        size += block.len() as u64;
        block.clear();
        if is_other {
            break;
        }
    }
    copy.set_len(size).context(UNWRITTEN)?;
    copy.rewind()?;
    Ok(copy)
}
