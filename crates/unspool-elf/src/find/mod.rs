//! Finding the file that a process mapped, and no other.

mod data;
mod debug;
#[cfg(feature = "debuginfod")]
mod debuginfod;
mod folder;
mod hunt;
mod link;
mod perfconfig;
mod search;
mod vdso;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

pub use data::perf_map_of_process;
pub use link::Link;
pub use search::Search;

use crate::{ElfFile, ForeignFile, Identity};

/// A way to find binaries. [`Search`] is the standard one, and a finder of your own can fall back
/// on it.
///
/// Each method is called at most once for a binary. A file of another build id, class or machine,
/// or that cannot have given the mapping, is refused whatever the finder says.
pub trait Finder: Send + Sync {
    /// The binary, or else each place that was tried.
    fn find(&self, identity: &Identity) -> Result<ElfFile, Vec<Attempt>>;

    /// The separate debug file of `file`, which [`find`](Self::find) gave for `identity`.
    fn find_debug(&self, identity: &Identity, file: &ElfFile) -> Option<ElfFile> {
        let _ = (identity, file);
        None
    }

    /// The binary, if it is a PE or Mach-O file.
    fn find_foreign(&self, identity: &Identity) -> Option<ForeignFile> {
        let _ = identity;
        None
    }

    /// Where to read a jitdump file or a [perf map](Identity::perf_map), or else each place that was
    /// tried. A finder that does not answer leaves generated code to its frame pointers.
    fn find_data(&self, identity: &Identity) -> Result<PathBuf, Vec<Attempt>> {
        let _ = identity;
        Err(vec![Attempt::new("the finder", "it finds only binaries")])
    }

    /// A file that the DWARF of the binary refers to.
    #[doc(hidden)]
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

    fn find_foreign(&self, identity: &Identity) -> Option<ForeignFile> {
        (**self).find_foreign(identity)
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

    pub(crate) fn of_file(file: &ElfFile, reason: &str) -> Self {
        Self::new(
            file.path()
                .unwrap_or("the finder's file".as_ref())
                .display(),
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
