//! What can go wrong with a record or a recording.

use std::{fmt, io};

/// A record or a recording that cannot be read. It prints as one line, with the file's name.
#[derive(Debug)]
pub struct Error(Box<(Option<String>, Cause)>);

#[derive(Debug, thiserror::Error)]
#[cfg_attr(not(feature = "file"), allow(dead_code))]
pub(crate) enum Cause {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("not a perf recording: {0}")]
    Foreign(&'static str),
    #[error("damaged: {0}")]
    Damaged(&'static str),
    #[error("damaged at byte {0}: {1}")]
    DamagedAt(u64, &'static str),
    #[error("not supported: {0}")]
    Unsupported(String),
    #[error("over the limit of {0} {1}")]
    Limit(usize, &'static str),
    #[error("cannot write a temporary file: {0}")]
    Temporary(io::Error),
    #[error("cannot write the recording: {0}")]
    Output(io::Error),
}

impl Error {
    /// The failure of the operating system behind this error, if there was one.
    pub fn io_error(&self) -> Option<&io::Error> {
        match &self.0.1 {
            Cause::Io(error) | Cause::Temporary(error) | Cause::Output(error) => Some(error),
            _ => None,
        }
    }
}

impl Cause {
    pub fn unnamed(self) -> Error {
        Error(Box::new((None, self)))
    }

    #[cfg(feature = "file")]
    pub fn named(self, name: impl fmt::Display) -> Error {
        Error(Box::new((Some(name.to_string()), self)))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.0 {
            (Some(name), cause) => write!(f, "{name}: {cause}"),
            (None, cause) => cause.fmt(f),
        }
    }
}

impl std::error::Error for Error {}
