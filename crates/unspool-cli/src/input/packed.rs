//! Inputs that cannot be opened by their path: pipes, and files that are compressed as a whole.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use unspool_perf::packed::{Stream, decompress};

use crate::output::warn;

/// The contents of a pipe, of `-` or of a compressed file, which messages call `name`. `None` for
/// anything else: that is better opened by its path.
pub fn open(path: &Path, name: &str) -> Result<Option<Stream>> {
    let is_stdin = path.as_os_str() == "-";
    ensure!(
        !is_stdin || !io::stdin().is_terminal(),
        "standard input is a terminal; give a file or a pipe"
    );
    let stream: Stream = match is_stdin {
        true => Box::new(io::stdin()),
        false if path.is_dir() || !path.exists() => return Ok(None),
        false => Box::new(File::open(path).with_context(|| name.to_owned())?),
    };
    let shown = name.to_owned();
    let (stream, is_packed) = decompress(stream, move |why| warn(format_args!("{shown}: {why}")))
        .with_context(|| name.to_owned())?;
    Ok((is_packed || is_stdin || !path.is_file()).then_some(stream))
}
