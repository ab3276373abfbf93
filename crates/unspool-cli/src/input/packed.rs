//! Inputs that cannot be opened by path: pipes, and files that are compressed as a whole.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::sync::mpsc::{self, SendError};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use unspool_perf::packed::{Stream, decompress};

use crate::output::warn;

/// bzip2 verifies a block only after it has given out the contents, which can be up to 46 MB.
const MAX_UNVERIFIED: u64 = 64 << 20;

/// Calls `parse` with the contents of a pipe, of `-` or of a compressed file, which messages call `name`. For
/// anything else it passes `None`: that is better opened by its path.
pub fn open<T>(
    path: &Path,
    name: &str,
    parse: impl FnOnce(Option<Stream>) -> Result<T>,
) -> Result<T> {
    let is_stdin = path.as_os_str() == "-";
    ensure!(
        !is_stdin || !io::stdin().is_terminal(),
        "standard input is a terminal; give a file or a pipe"
    );
    let stream: Stream = match is_stdin {
        true => Box::new(io::stdin()),
        false if path.is_dir() || !path.exists() => return parse(None),
        false => Box::new(File::open(path).with_context(|| name.to_owned())?),
    };
    // A cut is queued until this function returns, and printed at once from then on.
    let ((sender, cut), shown) = (mpsc::channel(), name.to_owned());
    let report = move |why| {
        if let Err(SendError(message)) = sender.send(format!("{shown}: {why}")) {
            warn(message);
        }
    };
    let (stream, is_packed) = decompress(stream, report).with_context(|| name.to_owned())?;
    if !is_packed {
        return parse((is_stdin || !path.is_file()).then_some(stream));
    }

    let stream = SharedStream(Arc::new(Mutex::new(stream)));
    let parsed = parse(Some(Box::new(stream.clone()))).map_err(|error| {
        // If the contents make no sense because the stream is damaged or cut, that is the cause to name.
        match io::copy(&mut stream.take(MAX_UNVERIFIED), &mut io::sink()) {
            Err(damage) => anyhow!("{name}: {damage}"),
            Ok(_) => cut.try_recv().map_or(error, |message| anyhow!(message)),
        }
    });
    cut.try_iter().for_each(warn);
    parsed
}

#[derive(Clone)]
struct SharedStream(Arc<Mutex<Stream>>);

impl Read for SharedStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut stream = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        stream.read(buffer)
    }
}
