//! `-o`: a file that appears under its name only when it is whole.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use same_file::Handle;
use tempfile::NamedTempFile;

use crate::input::Input;

pub struct Output {
    name: String,
    sink: Sink,
}

enum Sink {
    Standard,
    /// A FIFO or a device, which cannot be replaced.
    Stream(File),
    Temporary(NamedTempFile, PathBuf),
}

/// What an output holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contents {
    Text,
    #[cfg(any(feature = "flame", feature = "pprof"))]
    Binary,
    /// Like perf's own, it is for its owner alone.
    Recording,
}

impl Output {
    /// Opens the output before the work starts, so that a wrong path costs no time.
    pub fn create(path: &Path, input: &Input, contents: Contents) -> Result<Self> {
        if path.as_os_str() == "-" {
            ensure!(
                contents == Contents::Text || !io::stdout().is_terminal(),
                "standard output is a terminal; give -o FILE"
            );
            return Ok(Self {
                name: "standard output".to_owned(),
                sink: Sink::Standard,
            });
        }
        let name = path.display().to_string();
        let sink = if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
            File::options().write(true).open(path).map(Sink::Stream)
        } else {
            let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
            ensure!(
                !is_input(&path, input),
                "{name}: it is the input, which is never overwritten"
            );
            temporary(&path, contents).map(|file| Sink::Temporary(file, path))
        };
        // A temporary file's error names that file, which the user has never heard of.
        let sink = sink
            .map_err(|error| io::Error::from(error.kind()))
            .with_context(|| format!("cannot write {name}"))?;
        Ok(Self { name, sink })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The file, if it is one that can seek.
    pub fn seekable(&self) -> Option<&File> {
        match &self.sink {
            Sink::Temporary(file, _) => Some(file.as_file()),
            _ => None,
        }
    }

    pub fn writer(&self) -> Box<dyn Write + '_> {
        match &self.sink {
            Sink::Standard => Box::new(io::stdout().lock()),
            Sink::Stream(file) => Box::new(file),
            Sink::Temporary(file, _) => Box::new(file.as_file()),
        }
    }

    #[cfg(feature = "flame")]
    pub fn finish_with(self, bytes: &[u8]) -> Result<()> {
        self.writer()
            .write_all(bytes)
            .with_context(|| format!("cannot write {}", self.name))?;
        self.finish()
    }

    /// Gives the file its name. Without this it is removed.
    pub fn finish(self) -> Result<()> {
        let result = match self.sink {
            Sink::Standard => io::stdout().flush(),
            Sink::Stream(_) => Ok(()),
            // Some file systems report a full disk only when the data is written out.
            Sink::Temporary(file, path) => file
                .as_file()
                .sync_data()
                .and_then(|()| Ok(file.persist(path).map(drop)?)),
        };
        result.with_context(|| format!("cannot write {}", self.name))
    }
}

fn is_input(path: &Path, input: &Input) -> bool {
    let Ok(output) = Handle::from_path(path) else {
        return false;
    };
    if input.is_stdin() {
        return Handle::stdin().is_ok_and(|stdin| stdin == output);
    }
    if input.path.is_dir() {
        return input
            .path
            .canonicalize()
            .is_ok_and(|folder| path.starts_with(folder));
    }
    input.path.is_file() && Handle::from_path(&input.path).is_ok_and(|file| file == output)
}

fn temporary(path: &Path, contents: Contents) -> io::Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    if contents != Contents::Recording {
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    }
    builder
        .prefix(".unspool-")
        .tempfile_in(path.parent().unwrap_or(Path::new(".")))
}
