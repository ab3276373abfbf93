//! Why a file could not be read.

use std::path::{Path, PathBuf};
use std::{fmt, io};

/// A file that could not be read. Its message names the file and the cause.
#[derive(Debug)]
pub struct Error {
    path: Option<PathBuf>,
    pub(crate) cause: Cause,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("{}", describe(.0))]
    Io(#[from] io::Error),
    #[error("not an ELF file")]
    NotElf,
    #[error("not an ELF file: it is compressed with {0}, so decompress it first")]
    Compressed(&'static str),
    #[error("damaged or cut short ({0})")]
    Damaged(#[from] object::Error),
    #[error("it has more than {limit} {what}")]
    TooMany { what: &'static str, limit: usize },
    #[error("an ELF file, but not a core dump")]
    NotCore,
    #[error("a core dump of {0}, which cannot be unwound")]
    Unsupported(String),
    #[error("the core dump is cut short before the registers of its first thread")]
    CutBeforeThreads,
    #[error("the core dump has no thread (no NT_PRSTATUS note)")]
    NoThreads,
}

impl Cause {
    /// Why a file that begins with these bytes cannot be read. Core dumps are often stored packed.
    pub fn not_elf(start: &[u8]) -> Self {
        match start {
            [0x1f, 0x8b, ..] => Self::Compressed("gzip"),
            [0xfd, b'7', b'z', b'X', ..] => Self::Compressed("xz"),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Self::Compressed("zstd"),
            [0x04, 0x22, 0x4d, 0x18, ..] => Self::Compressed("lz4"),
            _ => Self::NotElf,
        }
    }
}

fn describe(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound => "not found".to_owned(),
        _ => error.to_string(),
    }
}

impl Error {
    pub(crate) fn new(path: Option<&Path>, cause: impl Into<Cause>) -> Self {
        Self {
            path: path.map(Path::to_owned),
            cause: cause.into(),
        }
    }

    /// The file concerned, if the bytes came from one.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// What the operating system said, if the fault lay in reading and not in the contents.
    pub fn io_error(&self) -> Option<&io::Error> {
        match &self.cause {
            Cause::Io(error) => Some(error),
            _ => None,
        }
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
