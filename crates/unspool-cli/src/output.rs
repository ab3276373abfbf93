//! Standard output and standard error.

use std::fmt::Display;
use std::io::{self, Write};
#[cfg(unix)]
use std::os::unix::fs::FileTypeExt;

use anyhow::{Context, Result};
use unspool_elf::Binaries;

use crate::text::printable;

/// The binaries that are warned of one by one. A build makes and deletes thousands.
const MAX_LISTED: usize = 16;

/// One line on standard error. If that is closed too, there is no one left to tell.
pub fn warn(message: impl Display) {
    let line = format!("unspool: {}\n", printable(message.to_string().as_bytes()));
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Says which binaries could not be used, each with a line for every place that was tried.
pub fn report_problems(binaries: &Binaries) {
    let (problems, warnings) = (binaries.problems(), binaries.warnings());
    for problem in problems.iter().take(MAX_LISTED) {
        let _ = writeln!(io::stderr(), "unspool: {problem}");
    }
    if let rest @ 1.. = problems.len().saturating_sub(MAX_LISTED) {
        warn(format_args!("cannot use {rest} more binaries"));
    }
    warnings.iter().take(MAX_LISTED).for_each(warn);
    if let rest @ 1.. = warnings.len().saturating_sub(MAX_LISTED) {
        warn(format_args!(
            "{rest} more warnings of binaries are left out"
        ));
    }
}

pub fn print(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout
        .write_all(bytes)
        .and_then(|()| stdout.flush())
        .context("cannot write to standard output")
}

/// Whether the reader of our output has gone, as `head` does.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let cause = error
        .downcast_ref::<io::Error>()
        .or_else(|| error.downcast_ref::<unspool_perf::Error>()?.io_error());
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

/// Whether standard output is a pipe.
pub fn is_pipe() -> bool {
    #[cfg(unix)]
    return std::fs::metadata("/dev/stdout").is_ok_and(|output| output.file_type().is_fifo());
    #[cfg(not(unix))]
    return false;
}
