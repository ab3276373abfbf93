//! `unspool core`.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueHint};
use unspool_elf::{CoreDump, ElfFile, Thread};

use crate::input::packed;
use crate::output::{report_problems, warn};
use crate::python::DumpedPython;
use crate::text::thread_name;
use crate::threads::ThreadOptions;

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
    #[command(flatten)]
    options: ThreadOptions,
}

impl Core {
    pub fn run(&self) -> Result<()> {
        let core = self.open()?;
        let (comm, pid) = (thread_name(core.comm()), core.pid());
        let mut printer = self.options.printer(pid, core.binaries());
        let mut unwinder = self.options.unwinder();
        let mut python = DumpedPython::default();
        for thread in core.threads() {
            let (max_depth, mut space) = (self.options.max_depth(), core.address_space().clone());
            let mut native = core.unwind(&mut unwinder, thread);
            if let Some(deeper) = self.options.deeper_unwinder(native) {
                unwinder = deeper;
                native = core.unwind(&mut unwinder, thread);
            }
            let mixed = python.add_frames(&core, native, max_depth, &mut space);
            printer.print(
                format_args!("{comm} {pid}/{}{}", thread.tid(), signal_of(thread)),
                mixed.as_ref().map_or(native, |it| it.as_trace()),
                &space,
            )?;
        }
        report_problems(core.binaries());
        for warning in core.warnings().into_iter().chain(python.warnings) {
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
            Some(program) => CoreDump::with_program(dump, program, self.options.lookup.search()),
            None => CoreDump::new(dump, self.options.lookup.search()),
        };
        packed::open(&self.file, &self.name(), |stream| match stream {
            Some(stream) => seekable_copy(stream)
                .and_then(|copy| Ok(parse(ElfFile::from_file(&copy)?)?))
                .with_context(|| self.name()),
            None => Ok(parse(ElfFile::open(&self.file)?)?),
        })
    }
}

/// As in ` signal: 11 (SIGSEGV) address: 0x1234`, or nothing.
fn signal_of(thread: &Thread) -> String {
    /// From 1 up. All our architectures use the numbers of `asm-generic/signal.h`, whatever the host does.
    const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
        CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
    let Some(signal) = thread.signal() else {
        return String::new();
    };
    let name = NAMES.split(' ').nth(signal as usize - 1);
    let name = name.map(|name| format!(" (SIG{name})")).unwrap_or_default();
    let address = thread
        .fault_address()
        .map(|at| format!(" address: {at:#x}"));
    format!(" signal: {signal}{name}{}", address.unwrap_or_default())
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
    Ok(copy)
}
