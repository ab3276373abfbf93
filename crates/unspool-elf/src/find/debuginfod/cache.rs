//! The directory of downloads, which elfutils, gdb and perf share.
//!
//! A download is `<build id>/<kind>`, and an empty file there is a remembered miss. Three control
//! files each hold a number of seconds.

use std::fmt;
use std::fs::{self, File, FileTimes};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::files::open::Access;
use crate::files::open::open_regular;
use crate::{BuildId, ElfFile};

/// A control file and its default.
type Control = (&'static str, u64);
const CLEAN_INTERVAL: Control = ("cache_clean_interval_s", 24 * 60 * 60);
const MAX_UNUSED_AGE: Control = ("max_unused_age_s", 7 * 24 * 60 * 60);
const MISS_LIFETIME: Control = ("cache_miss_s", 10 * 60);
/// How the names of the files that clients keep begin. Cleaning removes no others.
const KINDS: [&str; 5] = ["debuginfo", "executable", "source", "section", "hdr-"];

#[derive(Clone, Copy)]
pub(super) struct Cache<'a>(&'a Path);

/// The place for one file of one build.
pub(super) struct Entry<'a> {
    cache: Cache<'a>,
    path: PathBuf,
}

impl<'a> Cache<'a> {
    /// Makes the directory and its control files, and cleans it if that is due. A cache that cannot be
    /// written still serves, so errors are ignored.
    pub fn open(folder: &'a Path) -> Self {
        let cache = Self(folder);
        create_private_folder(folder).ok();
        for (name, default) in [CLEAN_INTERVAL, MAX_UNUSED_AGE, MISS_LIFETIME] {
            if !folder.join(name).exists() {
                fs::write(folder.join(name), format!("{default}\n")).ok();
            }
        }
        cache.clean_if_due().ok();
        cache
    }

    pub fn entry(self, id: &BuildId, kind: &str) -> Entry<'a> {
        let path = self.0.join(id.to_string()).join(kind);
        Entry { cache: self, path }
    }

    /// A file with no name, so that an interrupted download leaves nothing behind.
    pub fn temporary_file(self) -> Option<File> {
        tempfile::tempfile_in(self.0).ok()
    }

    fn setting(self, (name, default): Control) -> Duration {
        let file = open_regular(self.0.join(name));
        let text = file.and_then(|file| io::read_to_string(file.take(64)));
        let seconds = text.ok().and_then(|text| text.trim().parse().ok());
        Duration::from_secs(seconds.unwrap_or(default))
    }

    /// The time of the last cleaning is that of the interval's control file.
    fn clean_if_due(self) -> io::Result<()> {
        let stamp = open_regular(self.0.join(CLEAN_INTERVAL.0))?;
        if age(stamp.metadata()?.modified()?) < self.setting(CLEAN_INTERVAL) {
            return Ok(());
        }
        stamp.set_modified(SystemTime::now())?;
        let max_age = self.setting(MAX_UNUSED_AGE);
        for build in fs::read_dir(self.0)?.flatten() {
            let is_hex = hex::decode(build.file_name().as_encoded_bytes()).is_ok();
            if !is_hex || !build.file_type()?.is_dir() {
                continue;
            }
            for file in fs::read_dir(build.path())?.flatten() {
                let name = file.file_name();
                let is_kind = |kind: &&str| name.as_encoded_bytes().starts_with(kind.as_bytes());
                if KINDS.iter().any(is_kind) && age(file.metadata()?.accessed()?) >= max_age {
                    fs::remove_file(file.path()).ok();
                }
            }
            fs::remove_dir(build.path()).ok();
        }
        Ok(())
    }
}

impl Entry<'_> {
    pub fn load(&self, access: Access) -> Option<ElfFile> {
        let loaded = ElfFile::load(&self.path, access).ok()?;
        // Cleaning goes by the time of access, which many file systems do not keep.
        let now = FileTimes::new().set_accessed(SystemTime::now());
        open_regular(&self.path)
            .and_then(|file| file.set_times(now))
            .ok();
        Some(loaded)
    }

    pub fn is_recent_miss(&self) -> bool {
        let empty = fs::metadata(&self.path).ok().filter(|file| file.len() == 0);
        let noted = empty.and_then(|file| file.modified().ok());
        noted.is_some_and(|noted| age(noted) < self.cache.setting(MISS_LIFETIME))
    }

    /// Other clients never see a part of the file.
    pub fn store(&self, download: &mut File) -> io::Result<()> {
        download.rewind()?;
        self.replace(download)
    }

    pub fn store_miss(&self) {
        self.replace(&mut io::empty()).ok();
    }

    fn replace(&self, contents: &mut impl Read) -> io::Result<()> {
        let folder = self.path.parent().unwrap_or(self.cache.0);
        create_private_folder(folder)?;
        // Under this name, a copy that was interrupted is cleaned away in time.
        let mut copy = tempfile::NamedTempFile::with_prefix_in("debuginfo.", folder)?;
        io::copy(contents, copy.as_file_mut())?;
        copy.persist(&self.path).map(drop).map_err(Into::into)
    }
}

impl fmt::Display for Entry<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

fn age(time: SystemTime) -> Duration {
    time.elapsed().unwrap_or_default()
}

/// What was downloaded with a password is not for the machine's other users.
fn create_private_folder(path: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}
