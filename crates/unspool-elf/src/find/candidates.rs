//! The candidates for one binary: opening each, comparing it with what was recorded, and noting why it
//! was refused.

use std::fmt::Display;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::Attempt;
use crate::files::error::Cause;
use crate::files::open::open_regular;
use crate::files::open::{Access, resolve_within};
use crate::identity::Inode;
use crate::identity::fit::Fit;
use crate::identity::maps::parse_range;
use crate::{BinaryFile, ElfFile, Identity};

pub(super) struct Candidates<'a> {
    pub identity: &'a Identity,
    pub access: Access,
    pub attempts: Vec<Attempt>,
    /// The first PE or Mach-O file that fits. Its build id is seldom recorded, so any ELF file that
    /// fits is the better proven.
    pub foreign: Option<BinaryFile>,
    /// The files that claim to be the binary, but are damaged or laid out otherwise.
    flawed: Vec<Attempt>,
    /// The best of those that can serve if no sound one turns up.
    reserve: Option<Reserve>,
}

struct Reserve {
    /// How it fits, and then how much of it is there.
    rank: (Fit, bool, usize),
    file: ElfFile,
    flaw: Option<String>,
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

impl<'a> Candidates<'a> {
    pub fn new(identity: &'a Identity, access: Access) -> Self {
        Self {
            identity,
            access,
            attempts: Vec::new(),
            foreign: None,
            flawed: Vec::new(),
            reserve: None,
        }
    }

    /// Gives the file that was found, else the best flawed one, with a warning of each flaw met.
    pub fn finish(self, found: Option<ElfFile>) -> Result<ElfFile, Vec<Attempt>> {
        let (file, flaw) = match (found, self.reserve) {
            (Some(file), _) => (file, None),
            (None, Some(reserve)) => (reserve.file, reserve.flaw),
            (None, None) => return Err(self.attempts),
        };
        if let Some(flaw) = flaw {
            file.warn(format_args!(
                "used for lack of a better copy, though {flaw}"
            ));
        }
        let own = Attempt::of_file(&file, "").place;
        for other in self.flawed.iter().filter(|other| other.place != own) {
            file.warn(format_args!("used in place of {other}"));
        }
        Ok(file)
    }

    /// Notes that a file which claims to be the binary is not taken.
    pub fn pass_over(&mut self, file: &ElfFile, flaw: &str) {
        self.flawed.push(Attempt::of_file(file, flaw));
    }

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

    /// Whether there is a file at `path` that can be the one that was recorded, whatever it holds.
    pub fn is_data_file(&mut self, path: &Path, trust: Trust) -> bool {
        let file = open_regular(path).map_err(|error| Cause::Io(error).to_string());
        file.and_then(|file| self.check_inode(inode_of(&file), trust))
            .map_err(|reason| self.refuse(path.display(), reason))
            .is_ok()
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

    fn open(&mut self, path: &Path, trust: Trust) -> Result<ElfFile, String> {
        let file = open_regular(path).map_err(|error| Cause::Io(error).to_string())?;
        if self.identity.build_id().is_none() {
            self.check_inode(inode_of(&file), trust)?;
        }
        let is_mapped_inode = self
            .check_inode(inode_of(&file), Trust::IfSameNumber)
            .is_ok();
        if is_mapped_inode && trust != Trust::Given && self.is_written_since(&file) {
            return Err("it has been overwritten since the recording".to_owned());
        }
        let offset = self.identity.mapping.as_ref();
        let offset = offset.map_or(0, |mapping| mapping.offsets.start);
        let found =
            BinaryFile::around(&file, Some(path), self.access, offset).map_err(|cause| {
                if matches!(cause, Cause::Damaged(_)) {
                    self.flawed.push(Attempt::new(path.display(), &cause));
                }
                cause.to_string()
            })?;
        let file = self.mapped_among(found, offset)?;
        let Some(elf) = file.as_elf().cloned() else {
            self.foreign.get_or_insert(file);
            return Err(Cause::NotElf.to_string());
        };
        self.judge(elf, is_mapped_inode)
    }

    /// Whether a file without a recorded build id was modified after it was mapped. A date in the future is no sign.
    fn is_written_since(&self, file: &File) -> bool {
        let mapped = self
            .identity
            .mapped_before
            .filter(|_| self.identity.build_id().is_none());
        let modified = || file.metadata().ok()?.modified().ok();
        mapped
            .is_some_and(|mapped| modified().is_some_and(|it| it > mapped && it.elapsed().is_ok()))
    }

    /// Of the architectures in a universal file, the one that was mapped at this offset.
    fn mapped_among(&self, files: Vec<BinaryFile>, offset: u64) -> Result<BinaryFile, String> {
        let checked = files.into_iter().map(|file| match file.as_elf() {
            Some(_) => Ok(file),
            None => self.identity.check_binary(&file).map(|()| file),
        });
        let best = checked.min_by_key(|file| match file {
            Ok(file) => Ok((
                file.module_address_of(offset).is_none(),
                file.arch() != self.identity.arch(),
            )),
            Err(_) => Err(()),
        });
        best.unwrap_or_else(|| Err("it has no code that can be unwound".to_owned()))
    }

    /// Accepts a file that is the binary, whole, and laid out as it was mapped.
    pub fn judge(&mut self, file: ElfFile, is_mapped_inode: bool) -> Result<ElfFile, String> {
        let cut = file.check_whole().err();
        if let Err(reason) = self.identity.check_kind(&file) {
            // The cut may have taken the build id.
            let cut = cut.filter(|_| file.build_id().is_none());
            return Err(cut
                .inspect(|cut| self.pass_over(&file, cut))
                .unwrap_or(reason));
        }
        let fit = self.identity.fit(&file);
        let fit = fit.inspect_err(|misfit| self.pass_over(&file, misfit))?;
        let fit = if is_mapped_inode { Fit::Exact } else { fit };
        let rank = (fit, cut.is_none(), file.data().len());
        if rank.0 == Fit::Exact && rank.1 {
            return Ok(file);
        }
        let misfit = self
            .identity
            .mapping
            .as_ref()
            .map(|mapping| mapping.misfit(&file));
        let reason = cut.or(misfit).unwrap_or_default();
        let flaw = (fit == Fit::Doubtful || !rank.1).then(|| reason.clone());
        flaw.iter().for_each(|flaw| self.pass_over(&file, flaw));
        if self.reserve.as_ref().is_none_or(|best| best.rank < rank) {
            self.reserve = Some(Reserve { rank, file, flaw });
        }
        Err(reason)
    }

    /// The file at the recorded path if it fits, and whether it is the recorded inode.
    pub fn at_recorded_path(&self) -> Option<(ElfFile, bool)> {
        let path = self.identity.file_path();
        let inode = inode_of(&open_regular(&path).ok()?);
        self.check_inode(inode, Trust::UnlessReplaced).ok()?;
        let file = Self::new(self.identity, self.access).open(&path, Trust::Given);
        Some((file.ok()?, self.check_inode(inode, Trust::IfProven).is_ok()))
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
    #[allow(unused_unsafe)]
    // SAFETY: both only shift bits. Older versions of libc declare them unsafe all the same.
    let device = unsafe { (libc::major(metadata.dev()), libc::minor(metadata.dev())) };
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
            let candidates = Candidates::new(identity, Access::Map);
            candidates.check_inode(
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
