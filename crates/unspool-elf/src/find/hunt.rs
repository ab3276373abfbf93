//! One search for one binary: trying a place, and noting why it did not serve.

use std::fmt::Display;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::Attempt;
use crate::error::Cause;
use crate::identity::Inode;
use crate::maps::parse_range;
use crate::open::{Access, resolve_within};
use crate::{ElfFile, Identity, open_regular};

pub(super) struct Hunt<'a> {
    pub identity: &'a Identity,
    pub access: Access,
    pub attempts: Vec<Attempt>,
}

/// What a file must show where no build id was recorded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Trust {
    /// Nothing: the user pointed at it.
    Given,
    /// That it is not another inode of the recorded device. On another device, as in a copy or an
    /// overlay, the inode proves nothing.
    UnlessReplaced,
    /// The recorded inode number, as the pid may now be another process's. The device is left out,
    /// since overlayfs and btrfs give a mapping and a file different ones.
    IfSameNumber,
    /// The recorded device and inode.
    IfProven,
}

impl Hunt<'_> {
    /// Keeps the last word on each place.
    pub fn refuse(&mut self, place: impl Display, reason: impl Display) {
        let attempt = Attempt::new(place, reason);
        match self
            .attempts
            .iter_mut()
            .find(|earlier| earlier.place == attempt.place)
        {
            Some(earlier) => *earlier = attempt,
            None => self.attempts.push(attempt),
        }
    }

    pub fn path(&mut self, path: &Path, trust: Trust) -> Option<ElfFile> {
        self.open(path, trust)
            .map_err(|reason| self.refuse(path.display(), reason))
            .ok()
    }

    /// Tries `path` as a process whose root is `root` would see it.
    pub fn within(&mut self, root: &Path, path: &Path, trust: Trust) -> Option<ElfFile> {
        let shown = root.join(path.strip_prefix("/").unwrap_or(path));
        let resolved = resolve_within(root, path).map_err(|error| Cause::Io(error).to_string());
        let file = resolved.and_then(|resolved| self.open(&resolved, trust));
        file.map_err(|reason| self.refuse(shown.display(), reason))
            .ok()
    }

    /// Tries the views that `/proc` gives of a process's own files.
    pub fn live_process(&mut self) -> Option<ElfFile> {
        let (pid, range) = self
            .identity
            .process
            .as_ref()
            .filter(|_| cfg!(target_os = "linux"))?;
        let process = PathBuf::from(format!("/proc/{pid}"));
        if !process.exists() {
            self.refuse(process.display(), "the process is gone");
            return None;
        }
        let trust = Trust::IfSameNumber;
        self.within(&process.join("root"), &self.identity.file_path(), trust)
            .or_else(|| self.path(&mapped_file(&process, range.start, range.end), trust))
            // `map_files` needs a capability, and this does not.
            .or_else(|| self.open(&process.join("exe"), trust).ok())
    }

    fn open(&self, path: &Path, trust: Trust) -> Result<ElfFile, String> {
        let file = open_regular(path).map_err(|error| Cause::Io(error).to_string())?;
        if self.identity.build_id().is_none() {
            self.check_inode(inode_of(&file), trust)?;
        }
        let file =
            ElfFile::from_file(&file, path, self.access).map_err(|cause| cause.to_string())?;
        self.identity.check(&file)?;
        Ok(file)
    }

    fn check_inode(&self, found: Option<Inode>, trust: Trust) -> Result<(), String> {
        if trust == Trust::Given {
            return Ok(());
        }
        if let (Some(recorded), Some(found)) = (self.identity.key.inode, found) {
            let same_device = recorded.device == found.device;
            let same_number = recorded.number == found.number;
            // File systems give a freed inode to the next new file, with a new generation.
            let reused = recorded.generation != 0
                && found.generation != 0
                && recorded.generation != found.generation;
            if same_device && !same_number {
                return Err(format!(
                    "it has been replaced: its inode is {}, not {}",
                    found.number, recorded.number
                ));
            }
            if same_device && reused {
                return Err("it has been replaced: its inode has been used again".to_owned());
            }
            if same_number && (same_device || trust == Trust::IfSameNumber) {
                return Ok(());
            }
        }
        match trust {
            _ if self.identity.is_deleted() => {
                Err("the mapped file was deleted, and this is another".to_owned())
            }
            Trust::UnlessReplaced => Ok(()),
            _ => Err("neither a build id nor an inode shows that it is the mapped file".to_owned()),
        }
    }
}

/// The entry of `map_files` for a mapping, which `mprotect` may have split since it was recorded.
fn mapped_file(process: &Path, start: u64, end: u64) -> PathBuf {
    let folder = process.join("map_files");
    let mut entries = fs::read_dir(&folder).into_iter().flatten().flatten();
    let entry = entries.find(|entry| {
        entry
            .file_name()
            .to_str()
            .and_then(parse_range)
            .is_some_and(|range| range.contains(&start))
    });
    entry.map_or_else(
        || folder.join(format!("{start:x}-{end:x}")),
        |entry| entry.path(),
    )
}

#[cfg(target_os = "linux")]
fn inode_of(file: &File) -> Option<Inode> {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::MetadataExt;

    let metadata = file.metadata().ok()?;
    // File systems write an `int` here, though the request's number says `long`.
    let mut generation = [0_u32; 2];
    // SAFETY: the descriptor is open, and the request writes at most a `long`. Where it is not
    // supported it writes nothing, which leaves the generation unknown.
    unsafe {
        libc::ioctl(
            file.as_raw_fd(),
            libc::FS_IOC_GETVERSION,
            generation.as_mut_ptr(),
        )
    };
    let device = (libc::major(metadata.dev()), libc::minor(metadata.dev()));
    Some(Inode {
        device,
        number: metadata.ino(),
        generation: generation[0].into(),
    })
}

/// A recording is from Linux, so its device numbers mean nothing here.
#[cfg(not(target_os = "linux"))]
fn inode_of(_file: &File) -> Option<Inode> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reused_inode_is_told_by_its_generation_where_both_are_known() {
        let check = |recorded, generation| {
            let identity = &Identity::new("/a").with_inode(8, 1, 77, recorded);
            let hunt = Hunt {
                identity,
                access: Access::Map,
                attempts: Vec::new(),
            };
            hunt.check_inode(
                Some(Inode {
                    device: (8, 1),
                    number: 77,
                    generation,
                }),
                Trust::UnlessReplaced,
            )
        };
        assert!(check(5, 6).unwrap_err().contains("used again"));
        assert_eq!(
            [check(5, 5), check(0, 6), check(5, 0)],
            [Ok(()), Ok(()), Ok(())]
        );
    }
}
