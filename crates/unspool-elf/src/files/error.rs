//! Why a file could not be read.

use std::path::{Path, PathBuf};
use std::{fmt, io};

/// A file that could not be read. Its message names the file and the cause.
#[derive(Debug)]
pub struct Error {
    path: Option<PathBuf>,
    pub(crate) cause: Cause,
}

#[derive(Debug)]
pub(crate) enum Cause {
    Io(io::Error),
    NotElf,
    /// What is wrong with the contents of a PE or Mach-O file.
    #[cfg(feature = "foreign")]
    Foreign(io::Error),
    /// Why a sound file has nothing to unwind.
    NoCode(String),
    Compressed(&'static str),
    Damaged(object::Error),
    TooMany {
        what: &'static str,
        limit: usize,
    },
    /// The runtime address of memory that could not be read.
    Unreadable(u64),
    NotCore,
    Unsupported(String),
    CutBeforeThreads,
    NoThreads,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io(error) if error.kind() == io::ErrorKind::NotFound => f.write_str("not found"),
            Self::Io(error) => error.fmt(f),
            #[cfg(feature = "foreign")]
            Self::Foreign(error) => error.fmt(f),
            Self::NoCode(reason) => f.write_str(reason),
            Self::NotElf => f.write_str("not an ELF file"),
            Self::Compressed(format) => write!(
                f,
                "not an ELF file: it is compressed with {format}, so decompress it first"
            ),
            Self::Damaged(error) => write!(f, "damaged or cut short ({error})"),
            Self::TooMany { what, limit } => write!(f, "it has more than {limit} {what}"),
            Self::Unreadable(address) => write!(f, "its memory from {address:#x} cannot be read"),
            Self::NotCore => f.write_str("an ELF file, but not a core dump"),
            Self::Unsupported(machine) => {
                write!(f, "a core dump of {machine}, which cannot be unwound")
            }
            Self::CutBeforeThreads => {
                f.write_str("the core dump is cut short before the registers of its first thread")
            }
            Self::NoThreads => f.write_str("the core dump has no thread (no NT_PRSTATUS note)"),
        }
    }
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<object::Error> for Cause {
    fn from(error: object::Error) -> Self {
        Self::Damaged(error)
    }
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
