//! Why a file could not be read.

use std::path::{Path, PathBuf};
use std::{fmt, io};

/// A file that could not be read. Its message names the file and the cause.
#[derive(Debug)]
pub struct Error {
    path: Option<PathBuf>,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("not a regular file")]
    NotRegular,
    #[error("not a 64-bit Mach-O file")]
    NotMachO,
    #[error("damaged or cut short ({0})")]
    Damaged(object::Error),
    #[error("it has more than {limit} {what}")]
    TooMany { what: &'static str, limit: usize },
    #[error("it has no __TEXT segment, so it is neither a program nor a library")]
    NoText,
    #[error("a Mach-O file for CPU type {0:#x}, which cannot be unwound")]
    Unsupported(u32),
}

impl From<object::Error> for Cause {
    fn from(error: object::Error) -> Self {
        Self::Damaged(error)
    }
}

impl Error {
    pub(crate) fn new(path: Option<&Path>, cause: Cause) -> Self {
        let path = path.map(Path::to_owned);
        Self { path, cause }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(path) = &self.path {
            write!(f, "{}: ", path.display())?;
        }
        self.cause.fmt(f)
    }
}

impl std::error::Error for Error {}
