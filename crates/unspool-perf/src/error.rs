//! What can go wrong with a record or a recording.

use std::{fmt, io};

/// A record or a recording that cannot be read. It prints as one line, with the file's name.
#[derive(Debug)]
pub struct Error(Box<(Option<String>, Cause)>);

#[derive(Debug)]
#[cfg_attr(not(feature = "file"), allow(dead_code))]
pub(crate) enum Cause {
    Io(io::Error),
    Foreign(&'static str),
    Damaged(&'static str),
    DamagedAt(u64, &'static str),
    Unsupported(String),
    Limit(usize, &'static str),
    Temporary(io::Error),
    Output(io::Error),
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) => error.fmt(f),
            Self::Foreign(why) => write!(f, "not a perf recording: {why}"),
            Self::Damaged(why) => write!(f, "damaged: {why}"),
            Self::DamagedAt(offset, why) => write!(f, "damaged at byte {offset}: {why}"),
            Self::Unsupported(what) => write!(f, "not supported: {what}"),
            Self::Limit(limit, what) => write!(f, "over the limit of {limit} {what}"),
            Self::Temporary(error) => {
                let folder = std::env::temp_dir();
                write!(
                    f,
                    "cannot write a temporary file in {} (TMPDIR): {error}",
                    folder.display()
                )
            }
            Self::Output(error) => write!(f, "cannot write the recording: {error}"),
        }
    }
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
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
