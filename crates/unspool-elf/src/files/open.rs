//! Opening paths that come from a recording, and so may name anything.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek};
use std::path::{Component, Path, PathBuf};

use unspool::Bytes;

use super::mapped::{self, Mapped};

/// Files up to this size are read, not mapped. A JIT can leave more small files than a process
/// may have mappings.
pub(crate) const SMALL_FILE: u64 = 64 << 10;
/// So are files up to this size where a fault in a mapping would be fatal, as in a thread that blocks `SIGBUS`.
/// Larger ones are then copied to a temporary file, if one can be written.
const UNGUARDED_FILE: u64 = 32 << 20;
/// The size of a file that is copied. A browser's debug file reaches 5 GiB.
const MAX_COPIED: u64 = 8 << 30;
/// The symbolic links that one path may lead through, as the kernel's `MAXSYMLINKS`.
const MAX_SYMLINKS: usize = 40;

/// Opens a file for reading, unless it is a FIFO, a device, a socket or a directory. It never waits
/// for a writer, as opening a FIFO would.
pub fn open_regular(path: impl AsRef<Path>) -> io::Result<File> {
    // Merely opening a device can act on it, so look first. Look again after, in case of a swap.
    require_regular(&fs::metadata(&path)?)?;
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::custom_flags(
        &mut options,
        libc::O_NONBLOCK | libc::O_NOCTTY,
    );
    let file = options.read(true).open(path)?;
    require_regular(&file.metadata()?)?;
    Ok(file)
}

fn require_regular(metadata: &Metadata) -> io::Result<()> {
    if metadata.is_file() {
        return Ok(());
    }
    Err(io::Error::new(
        io::ErrorKind::InvalidInput,
        "not a regular file",
    ))
}

/// How a file's bytes get into memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Map,
    Copy,
}

/// The contents of a regular file, up to the size that it has now. It was opened at `path`.
pub(crate) fn contents(
    mut file: &File,
    path: Option<&Path>,
    access: Access,
) -> io::Result<(Bytes, Option<Mapped>)> {
    let size = file.metadata()?.len();
    if access == Access::Map && size > SMALL_FILE {
        let is_guarded = mapped::arm();
        match (is_guarded || size > UNGUARDED_FILE).then(|| Mapped::new(file, path, false)) {
            Some(Ok(mapped)) => return Ok((mapped.bytes(), Some(mapped))),
            Some(Err(error)) if is_guarded => return Err(error),
            Some(Err(_)) => file.rewind()?,
            None => {}
        }
    }
    if size > MAX_COPIED {
        let message = format!(
            "larger than the {} GiB that may be copied",
            MAX_COPIED >> 30
        );
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(usize::try_from(size).unwrap_or(usize::MAX))?;
    file.take(size).read_to_end(&mut bytes)?;
    Ok((bytes.into(), None))
}

/// Resolves `path` as a process whose root is `root` would: neither `..` nor a symbolic link
/// leads out of it.
pub(crate) fn resolve_within(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let steps = |path: &Path| -> Vec<OsString> {
        let names = path.components().rev();
        let names =
            names.filter(|step| matches!(step, Component::Normal(_) | Component::ParentDir));
        names.map(|step| step.as_os_str().to_owned()).collect()
    };
    let mut pending = steps(path);
    let mut inside = PathBuf::new();
    let mut links = 0;
    while let Some(step) = pending.pop() {
        if step == ".." {
            inside.pop();
            continue;
        }
        let next = root.join(&inside).join(&step);
        if !fs::symlink_metadata(&next)?.is_symlink() {
            inside.push(step);
            continue;
        }
        links += 1;
        if links > MAX_SYMLINKS {
            return Err(io::Error::other("too many levels of symbolic links"));
        }
        let target = fs::read_link(next)?;
        if target.has_root() {
            inside.clear();
        }
        pending.extend(steps(&target));
    }
    Ok(root.join(inside))
}

/// A Linux path, which is any bytes, as a path of this host.
pub(crate) fn host_path(bytes: &[u8]) -> PathBuf {
    #[cfg(unix)]
    return <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes).into();
    #[cfg(not(unix))]
    return String::from_utf8_lossy(bytes).into_owned().into();
}
