//! Making room for the recording, so that the file that had its name is never lost.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use unspool_elf::{Binaries, Search};
use unspool_perf::{Recording, Session};

/// Linux follows no more in one path.
const MAX_LINKS: usize = 40;
/// A recording of ours that is larger than this has samples.
const MAX_BLANK: u64 = 1 << 20;

/// An output that has been opened. Until it is [confirmed](Self::confirm), dropping it puts all back as it was.
pub struct Opened {
    path: PathBuf,
    undo: Undo,
}

enum Undo {
    Nothing,
    Remove,
    Empty,
    /// The earlier file waits under this name. It takes the place of the one before it only once the
    /// recording has begun.
    Restore(PathBuf),
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    OsString::from_iter([path.as_os_str(), suffix.as_ref()]).into()
}

/// The file that a path leads to, and whether that is by way of a descriptor, such as `/dev/fd/3`.
fn follow_links(given: &Path) -> (PathBuf, bool) {
    let mut path = given.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else {
            break;
        };
        let folder = path.with_file_name(".");
        if folder
            .canonicalize()
            .is_ok_and(|it| it.starts_with("/proc") && it.ends_with("fd"))
        {
            return (path, true);
        }
        path = path.with_file_name("").join(target);
    }
    (path, false)
}

impl Opened {
    /// A link stays a link, and the file that it leads to is the one that is set aside. As in perf, only the
    /// owner may read a new file.
    pub fn open(given: &Path) -> io::Result<(Self, File)> {
        let (path, is_descriptor) = follow_links(given);
        let mut options = File::options();
        // Opening a FIFO would wait for a reader.
        options
            .write(true)
            .mode(0o600)
            .custom_flags(libc::O_NONBLOCK);
        let undo = match fs::metadata(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Undo::Remove,
            Err(error) => return Err(error),
            Ok(old) if old.file_type().is_fifo() || old.file_type().is_socket() => {
                return Err(io::Error::other("it is a pipe, not a file"));
            }
            Ok(old) if old.file_type().is_block_device() => {
                return Err(io::Error::other("it is a disk, not a file"));
            }
            Ok(old) if !old.is_file() => Undo::Nothing,
            Ok(old) if old.len() == 0 => Undo::Empty,
            Ok(_) if is_descriptor => {
                return Err(io::Error::other(
                    "it is a descriptor of a file that holds data, which would be lost",
                ));
            }
            Ok(_) => {
                let names = (std::process::id()..).map(|n| with_suffix(&path, &format!(".old{n}")));
                let aside = { names }
                    .find(|name| name.symlink_metadata().is_err())
                    .unwrap_or_default();
                fs::rename(&path, &aside)?;
                Undo::Restore(aside)
            }
        };
        let is_new = matches!(undo, Undo::Remove | Undo::Restore(_));
        match options.create_new(is_new).open(&path) {
            Ok(file) => Ok((Self { path, undo }, file)),
            Err(error) => {
                // What has the name now, if anything, is not ours to remove.
                if let Undo::Restore(aside) = undo
                    && error.kind() != io::ErrorKind::AlreadyExists
                {
                    let _ = fs::rename(aside, path);
                }
                Err(error)
            }
        }
    }

    /// The recording has begun, so the earlier file gets its name with `.old`. The error says where it is if not.
    pub fn confirm(mut self) -> Result<(), String> {
        let Undo::Restore(aside) = std::mem::replace(&mut self.undo, Undo::Nothing) else {
            return Ok(());
        };
        let old = with_suffix(&self.path, ".old");
        // Two runs of a command that fails at once must not push out the last good recording.
        let result = match old.exists() && is_blank(&aside) {
            true => fs::remove_file(&aside),
            false => fs::rename(&aside, &old),
        };
        result.map_err(|error| {
            let (aside, old) = (aside.display(), old.display());
            format!("the earlier file is now {aside}, as it cannot be called {old}: {error}")
        })
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        let _ = match &self.undo {
            Undo::Nothing => Ok(()),
            Undo::Remove => fs::remove_file(&self.path),
            Undo::Empty => File::create(&self.path).map(drop),
            Undo::Restore(aside) => fs::rename(aside, &self.path),
        };
    }
}

/// Gives a finished recording a name again if it has been deleted meanwhile, as by the command's `git clean`. The
/// result says where it is, unless that is the given path.
pub fn rescue(file: &File, given: &Path) -> io::Result<Option<PathBuf>> {
    let ((path, is_descriptor), ours) = (follow_links(given), file.metadata()?);
    let is_ours = |it: fs::Metadata| (it.dev(), it.ino()) == (ours.dev(), ours.ino());
    if is_descriptor || fs::metadata(&path).is_ok_and(is_ours) {
        return Ok(None);
    }
    let descriptor = format!("/proc/self/fd/{}", file.as_raw_fd());
    if ours.nlink() != 0 {
        return fs::read_link(descriptor).map(Some);
    }
    let others = (1..).map(|n| with_suffix(&path, &format!(".{n}")));
    let mut names = [path.clone()].into_iter().chain(others);
    let free = names.find(|name| name.symlink_metadata().is_err());
    let free = free.unwrap_or_default();
    fs::create_dir_all(free.with_file_name(""))?;
    let mut options = File::options();
    let mut copy = options
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&free)?;
    io::copy(&mut File::open(descriptor)?, &mut copy)?;
    Ok((free != path).then_some(free))
}

/// Whether a file is a sound recording with no sample in it.
fn is_blank(path: &Path) -> bool {
    let session = Session::new(Binaries::new(Search::new()));
    fs::metadata(path).is_ok_and(|file| file.len() <= MAX_BLANK)
        && Recording::open(path, session).is_ok_and(|mut recording| {
            matches!(recording.next_detached(), Ok(None)) && recording.warnings().is_empty()
        })
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::symlink;

    use super::*;

    /// Each file of a directory, as `name=contents`.
    fn listing(folder: &Path) -> String {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let path = entry.unwrap().path();
            let contents = fs::read_to_string(&path).unwrap_or_default();
            format!("{}={contents}", path.file_name().unwrap().display())
        };
        let mut files: Vec<_> = fs::read_dir(folder).unwrap().map(describe).collect();
        files.sort();
        files.join(" ")
    }

    fn write(path: &Path) -> Opened {
        let (opened, mut file) = Opened::open(path).unwrap();
        file.write_all(b"new").unwrap();
        opened
    }

    #[test]
    fn a_recording_that_never_began_changes_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        for (name, contents) in [("a", "last"), ("a.old", "older"), ("empty", "")] {
            fs::write(path(name), contents).unwrap();
        }
        symlink("a", path("link")).unwrap();
        symlink("nowhere", path("loose")).unwrap();
        let before = listing(folder.path());
        for name in ["a", "empty", "link", "loose", "absent"] {
            drop(write(&path(name)));
            assert_eq!(listing(folder.path()), before, "{name}");
        }
    }

    #[test]
    fn the_file_behind_a_link_is_set_aside_and_the_link_stays() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        fs::write(path("a"), "last").unwrap();
        symlink("a", path("link")).unwrap();
        write(&path("link")).confirm().unwrap();
        assert_eq!(listing(folder.path()), "a.old=last a=new link=new");
        assert!(path("link").is_symlink());
    }

    #[test]
    fn a_recording_that_loses_its_name_is_found_again_and_replaces_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        let (path, moved) = (top.join("a"), top.join("b"));
        fs::write(&path, "ours").unwrap();
        let file = File::open(&path).unwrap();
        assert_eq!(rescue(&file, &path).unwrap(), None);
        fs::rename(&path, &moved).unwrap();
        assert_eq!(rescue(&file, &path).unwrap(), Some(moved));

        fs::remove_dir_all(&top).unwrap();
        assert_eq!(rescue(&file, &path).unwrap(), None);
        assert_eq!(listing(&top), "a=ours");
        fs::write(&path, "other").unwrap();
        // The new file is not the deleted one, whose inode stays in use.
        assert_eq!(rescue(&file, &path).unwrap(), Some(top.join("a.1")));
        assert_eq!(listing(&top), "a.1=ours a=other");
    }

    #[test]
    fn a_descriptor_is_written_only_if_its_file_is_empty() {
        let file = tempfile::tempfile().unwrap();
        let path = PathBuf::from(format!("/dev/fd/{}", file.as_raw_fd()));
        write(&path).confirm().unwrap();
        assert!(Opened::open(&path).is_err());
        assert_eq!(fs::read(&path).unwrap(), b"new");
    }
}
