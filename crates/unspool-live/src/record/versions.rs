//! Telling apart the programs that one file holds in turn, where they have no build id.
//!
//! Without a build id a mapping names its file by device and inode, and `cp` over a program changes neither.
//! The second program would be unwound and named as the first. So the recorder looks at the file's size and
//! time with each mapping, and counts the changes in the high bits of the recorded minor number.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use unspool_elf::Identity;

/// The kernel's `MINORBITS`.
const MINOR_BITS: u32 = 20;
/// Past it, further files are taken to stay as they are.
const MAX_FILES: usize = 1 << 16;

/// The major and minor numbers, the inode and its generation.
pub type Inode = (u32, u32, u64, u64);
type Stamp = (u64, SystemTime);

/// For each file, how often it has changed, and how it was when it was last mapped, if that is known.
#[derive(Default)]
pub struct Versions(HashMap<Inode, (u32, Option<Stamp>)>);

/// `None` if the path no longer leads to this inode.
fn stamp(path: &Path, inode: Inode) -> Option<Stamp> {
    let file = fs::metadata(path)
        .ok()
        .filter(|file| file.ino() == inode.2)?;
    Some((file.len(), file.modified().ok()?))
}

impl Versions {
    /// Notes a mapping of this age, and returns the minor number to record for it.
    pub fn note(&mut self, inode: Inode, path: &Path, age: Duration) -> u32 {
        let now = SystemTime::now();
        let is_newer = |&(_, written): &Stamp| now.duration_since(written).is_ok_and(|it| it < age);
        if let Some(stamp) = stamp(path, inode).filter(|_| self.0.len() < MAX_FILES) {
            let mapped = Some(stamp).filter(|stamp| !is_newer(stamp));
            let (changes, known) = self.0.entry(inode).or_insert((0, mapped));
            if std::mem::replace(known, mapped) != mapped {
                *changes = changes.wrapping_add(1);
            }
        }
        inode.1
            | self
                .0
                .get(&inode)
                .map_or(0, |(changes, _)| changes << MINOR_BITS)
    }

    /// Whether the file has been written to since it was mapped as this identity.
    pub fn is_overwritten(&self, identity: &Identity, path: &Path) -> bool {
        let Some((major, minor, number, generation)) = identity.inode() else {
            return false;
        };
        let inode = (major, minor % (1 << MINOR_BITS), number, generation);
        self.0.get(&inode).is_some_and(|&(changes, mapped)| {
            minor != inode.1 | changes << MINOR_BITS
                || mapped.is_none()
                || stamp(path, inode).is_some_and(|now| Some(now) != mapped)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_the_mapped_one_until_it_is_written_to() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (path, number) = (file.path(), file.as_file().metadata().unwrap().ino());
        let mut versions = Versions::default();
        let map = |versions: &mut Versions, age| {
            let minor = versions.note((8, 1, number, 0), path, Duration::from_secs(age));
            Identity::new("/app").with_inode(8, minor, number, 0)
        };
        let first = map(&mut versions, 0);
        assert_eq!(map(&mut versions, 0).inode(), Some((8, 1, number, 0)));
        assert!(!versions.is_overwritten(&first, path));

        fs::write(path, "another").unwrap();
        assert!(versions.is_overwritten(&first, path));
        let (late, second) = (map(&mut versions, 3600), map(&mut versions, 0));
        let answers = [first, late, second].map(|it| versions.is_overwritten(&it, path));
        assert_eq!(answers, [true, true, false]);
    }
}
