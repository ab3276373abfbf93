//! Finding the file that a process mapped, and no other.

mod candidates;
mod data;
mod debug;
#[cfg(feature = "debuginfod")]
mod debuginfod;
mod folder;
mod link;
mod memory;
mod perfconfig;
mod search;
mod vdso;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

pub use link::Link;
pub use search::Search;

use crate::{BinaryFile, ElfFile, Identity};

/// A way to find binaries. [`Search`] is the standard one, and a finder of your own can fall back
/// on it.
///
/// Once a method has found a file, it is not called again for that binary. A file of another build id, class or machine,
/// or that cannot have given the mapping, is refused whatever the finder says.
pub trait Finder: Send + Sync {
    /// The ELF binary, or else each place that was tried.
    fn find(&self, identity: &Identity) -> Result<ElfFile, Vec<Attempt>>;

    /// The separate debug file of `file`, which [`find`](Self::find) gave for `identity`.
    fn find_debug(&self, identity: &Identity, file: &ElfFile) -> Option<ElfFile> {
        let _ = (identity, file);
        None
    }

    /// The binary in any format. This is what [`Binaries`](crate::Binaries) calls, so a finder that has
    /// PE or Mach-O files implements it too.
    fn find_any(&self, identity: &Identity) -> Result<BinaryFile, Vec<Attempt>> {
        self.find(identity).map(BinaryFile::from)
    }

    /// Where to read a jitdump file or a [perf map](Identity::perf_map), or else each place that was
    /// tried. A finder that does not answer leaves generated code to its frame pointers.
    fn find_data(&self, identity: &Identity) -> Result<PathBuf, Vec<Attempt>> {
        let _ = identity;
        Err(vec![Attempt::new("the finder", "it finds only binaries")])
    }

    /// A file that the DWARF of the binary refers to.
    fn find_linked(&self, identity: &Identity, link: &Link<'_>) -> Option<ElfFile> {
        Search::new().find_linked(identity, link)
    }
}

impl<F: Finder + ?Sized> Finder for Arc<F> {
    fn find(&self, identity: &Identity) -> Result<ElfFile, Vec<Attempt>> {
        (**self).find(identity)
    }

    fn find_data(&self, identity: &Identity) -> Result<PathBuf, Vec<Attempt>> {
        (**self).find_data(identity)
    }

    fn find_debug(&self, identity: &Identity, file: &ElfFile) -> Option<ElfFile> {
        (**self).find_debug(identity, file)
    }

    fn find_any(&self, identity: &Identity) -> Result<BinaryFile, Vec<Attempt>> {
        (**self).find_any(identity)
    }

    fn find_linked(&self, identity: &Identity, link: &Link<'_>) -> Option<ElfFile> {
        (**self).find_linked(identity, link)
    }
}

/// A place where a binary was looked for, and why that did not serve.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attempt {
    place: String,
    reason: String,
}

impl Attempt {
    /// Says that `place`, such as a path or a URL, was refused for `reason`.
    pub fn new(place: impl fmt::Display, reason: impl fmt::Display) -> Self {
        Self {
            place: place.to_string(),
            reason: reason.to_string(),
        }
    }

    pub(crate) fn of_file<'a>(file: impl Into<Option<&'a ElfFile>>, reason: &str) -> Self {
        let path = file.into().and_then(ElfFile::path);
        Self::new(
            path.unwrap_or("the finder's file".as_ref()).display(),
            reason,
        )
    }

    /// Where.
    pub fn place(&self) -> &str {
        &self.place
    }

    /// Why not.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.place, self.reason)
    }
}
