//! Mapped files that another process may truncate or overwrite.
//!
//! No kind of mapping hides that, and copying a large binary costs more than a whole short profile. So a read
//! that faults is survived (see `sigbus`), and readers ask *afterwards* whether the file has changed:
//!
//! | Sign | Shows | Costs |
//! |---|---|---|
//! | The canary is gone | a truncation, as by `cp` or `O_TRUNC`, even if the file has been filled again | a load |
//! | The build id differs | another build, written in place | a load |
//! | The modification time differs | any other write | a `stat` |
//!
//! The canary is a word that we write to a private copy of a page near the file's end. Linux drops even such copies
//! when it truncates a file (`truncate_pagecache` unmaps with `even_cows`).

#[cfg(any(target_os = "linux", target_os = "android"))]
mod sigbus;

/// Windows does not let a mapped file be truncated. Other systems have no handler, and map only private copies.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
mod sigbus {
    /// Calls `read`.
    pub fn with_sigbus_unblocked<T>(read: impl FnOnce() -> T) -> T {
        read()
    }

    pub struct Guard;

    impl Guard {
        pub fn new(_: &[u8]) -> Option<Self> {
            Some(Self)
        }

        pub fn is_lost(&self) -> bool {
            false
        }
    }

    pub fn arm() -> bool {
        cfg!(windows)
    }
}

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
use std::sync::{Arc, OnceLock};

use memmap2::{Mmap, MmapMut, MmapOptions};
use unspool::Bytes;
use unspool::internal::{Check, Volatile};

use self::sigbus::Guard;
pub(crate) use self::sigbus::arm;
pub use self::sigbus::with_sigbus_unblocked;

/// What is said of a file that has changed, after its name.
pub const CHANGED: &str = "it was overwritten or truncated while it was being read";

/// The largest size of a page.
const PAGE: u64 = 64 << 10;
const CANARY: u64 = 0x9c4f_71e2_5ab3_d80b;

/// A mapped file. A clone is another reference to it.
#[derive(Clone)]
pub struct Mapped(Arc<Shared>);

struct Shared {
    /// Of the two mappings, which must be dropped after them.
    guards: [Guard; 2],
    map: Mmap,
    /// `None` for an empty file, and on other systems than Linux.
    canary: Option<MmapMut>,
    /// The offset and the value of a word that tells this build from another.
    mark: OnceLock<(usize, [u8; 8])>,
    /// A descriptor would be surer, but the host has only so many.
    path: Option<PathBuf>,
    metadata: Metadata,
    may_grow: bool,
    /// The time of the last `stat`.
    checked: AtomicU64,
    has_changed: AtomicBool,
}

impl Mapped {
    /// Maps a regular file, which was opened at `path`. One that `may_grow` can be appended to, as a recording is
    /// while perf runs. Where a fault would be fatal, this maps a private copy instead.
    pub fn new(file: &File, path: Option<&Path>, may_grow: bool) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let copy = (!arm())
            .then(|| private_copy(file, metadata.len()))
            .transpose()?;
        let (file, path) = copy.as_ref().map_or((file, path), |copy| (copy, None));
        let size = usize::try_from(metadata.len()).map_err(|_| io::ErrorKind::FileTooLarge)?;
        // SAFETY: the bytes are only read, with checked bounds, and no result is kept if they change meanwhile.
        let map = unsafe { MmapOptions::new().len(size).map(file) }?;
        let mut options = MmapOptions::new();
        options
            .len(size_of::<u64>())
            .offset(metadata.len().saturating_sub(1) / PAGE * PAGE);
        // SAFETY: only volatile accesses touch it.
        let mut canary = (cfg!(any(target_os = "linux", target_os = "android")) && size != 0)
            .then(|| unsafe { options.map_copy(file) })
            .transpose()?;
        let guard = |bytes: &[u8]| Guard::new(bytes).ok_or(io::ErrorKind::OutOfMemory);
        let guards = [guard(&map)?, guard(canary.as_deref().unwrap_or_default())?];
        if let Some(canary) = &mut canary {
            // SAFETY: it is a writable word at the start of a page.
            unsafe { canary.as_mut_ptr().cast::<u64>().write_volatile(CANARY) };
        }
        Ok(Self(Arc::new(Shared {
            guards,
            map,
            canary,
            mark: OnceLock::new(),
            path: path.map(Path::to_owned),
            metadata,
            may_grow,
            checked: AtomicU64::new(tick()),
            has_changed: AtomicBool::new(false),
        })))
    }

    /// The file's contents, which know whether it [has changed](Bytes::has_changed).
    pub fn bytes(&self) -> Bytes {
        Bytes::volatile(self.0.clone())
    }

    /// Takes the file for changed once these bytes of it do.
    pub(crate) fn watch(&self, build_id: &[u8]) {
        let offset = build_id
            .as_ptr()
            .addr()
            .wrapping_sub(self.0.map.as_ptr().addr());
        if let Some(&word) = self.0.map.get(offset..).and_then(<[u8]>::first_chunk) {
            self.0.mark.get_or_init(|| (offset, word));
        }
    }

    /// Takes pages out of this process's resident memory, until they are next read.
    pub fn release_pages(&self, _range: Range<usize>) {
        #[cfg(unix)]
        // SAFETY: the mapping is shared and read-only, so the same bytes come back. If the advice fails they stay.
        let _ = unsafe {
            let (map, advice) = (&self.0.map, memmap2::UncheckedAdvice::DontNeed);
            let start = _range.start.min(map.len());
            map.unchecked_advise_range(advice, start, _range.end.min(map.len()) - start)
        };
    }
}

/// An unnamed copy of the first `size` bytes, which no other process can truncate.
fn private_copy(mut file: &File, size: u64) -> io::Result<File> {
    let mut copy = || {
        let mut copy = tempfile::tempfile()?;
        file.rewind()?;
        match io::copy(&mut file.take(size), &mut copy)? == size {
            true => Ok(copy),
            false => Err(io::Error::other(CHANGED)),
        }
    };
    copy().map_err(|error| {
        let why = format!("it cannot be mapped safely here, nor copied to TMPDIR: {error}");
        io::Error::new(error.kind(), why)
    })
}

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}

impl Volatile for Shared {
    fn has_changed(&self, check: Check) -> bool {
        if self.has_changed.load(Ordering::Relaxed) {
            return true;
        }
        // The reads that are in question come first.
        fence(Ordering::Acquire);
        let asks_file = match check {
            Check::Memory => false,
            Check::Recent => {
                let now = tick();
                self.checked.load(Ordering::Relaxed) != now
                    && self.checked.swap(now, Ordering::Relaxed) != now
            }
            Check::Now => true,
        };
        let has_changed = match check {
            Check::Now => with_sigbus_unblocked(|| self.shows_change()),
            _ => self.shows_change(),
        };
        let has_changed = has_changed || asks_file && self.was_written();
        if has_changed {
            self.has_changed.store(true, Ordering::Relaxed);
        }
        has_changed
    }
}

impl Shared {
    #[inline]
    fn shows_change(&self) -> bool {
        // SAFETY: it is a word at the start of a page.
        let is_gone =
            |canary: &MmapMut| unsafe { canary.as_ptr().cast::<u64>().read_volatile() } != CANARY;
        // SAFETY: `watch` has checked the bounds.
        let differs = |&(at, word): &(usize, [u8; 8])| unsafe {
            self.map
                .as_ptr()
                .add(at)
                .cast::<Unaligned>()
                .read_volatile()
                .0
                != u64::from_ne_bytes(word)
        };
        self.canary.as_ref().is_some_and(is_gone)
            || self.mark.get().is_some_and(differs)
            || self.guards.iter().any(Guard::is_lost)
    }

    #[cold]
    fn was_written(&self) -> bool {
        let now = self.path.as_ref().and_then(|path| path.metadata().ok());
        now.is_some_and(|now| {
            is_same_file(&now, &self.metadata)
                && !(self.may_grow && now.len() > self.metadata.len())
                && now.modified().ok() != self.metadata.modified().ok()
        })
    }
}

#[repr(C, packed)]
struct Unaligned(u64);

/// If not, the path has been given to a new file, and the mapped one is as it was.
fn is_same_file(_a: &Metadata, _b: &Metadata) -> bool {
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        (_a.dev(), _a.ino()) == (_b.dev(), _b.ino())
    }
    #[cfg(not(unix))]
    false
}

/// A number that changes every 4 ms or so. Linux's coarse clock costs a few nanoseconds.
fn tick() -> u64 {
    #[cfg(target_os = "linux")]
    // SAFETY: zeros are a valid time, and the call only writes to it.
    let nanoseconds = unsafe {
        let mut now: libc::timespec = std::mem::zeroed();
        libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now);
        now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
    };
    #[cfg(not(target_os = "linux"))]
    let nanoseconds = (std::time::UNIX_EPOCH.elapsed()).map_or(0, |time| time.as_nanos() as u64);
    nanoseconds >> 22
}
