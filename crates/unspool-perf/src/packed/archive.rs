//! The tarball of `perf archive`.
//!
//! The `tar` crate only parses it. Its own `unpack` keeps any amount of headers in memory, takes cubic time in
//! the depth of a path, and stops before the checksum of the compressed stream.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Component, Path, PathBuf};

use super::Stream;
use super::decoder::Decoder;

/// `perf archive --all` packs the recording, and beside it an ordinary archive under this name.
const INNER_ARCHIVE: &str = "perf.symbols.tar.bz2";
/// What any archive may grow to, and what each of its bytes adds to that. Binaries shrink to a tenth at best.
const FREE_BYTES: u64 = 256 << 20;
const MAX_RATIO: u64 = 256;
/// What a file, a link or a directory counts as: its block, and the time that making it takes.
const NODE_BYTES: u64 = 16 << 10;
/// The headers of one member, with its long names. A path has up to 4 KiB.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_DEPTH: usize = 128;
/// The paths of all members, which are kept until the end.
const MAX_PATH_BYTES: usize = 64 << 20;

/// Unpacks a tar archive, which may be compressed, into an empty directory. That can then be given to
/// [`Search::buildid_dir`](unspool_elf::Search::buildid_dir). Nothing is written outside the directory,
/// whatever the paths and links in the archive.
///
/// # Errors
///
/// If the archive is cut short or has a member that is passed over, the rest has been unpacked. After any other
/// error no file is left: a checksum does not tell which is damaged, and a damaged binary gives wrong names.
pub fn unpack(archive: Stream, folder: &Path) -> io::Result<()> {
    let room = Cell::new(FREE_BYTES);
    let mut archive = Metered(archive, |count| {
        room.set(room.get().saturating_add(count * MAX_RATIO));
        Ok(())
    });
    let mut unpacker = Unpacker {
        folder,
        room: &room,
        files: Vec::new(),
        links: Vec::new(),
        path_bytes: 0,
        passed_over: 0,
    };
    let result = unpacker.read(&mut archive, true);
    if let Err(error) = &result
        && error.kind() != ErrorKind::UnexpectedEof
    {
        for file in &unpacker.files {
            let _ = fs::remove_file(file);
        }
        let why = format!("cannot unpack it as a tar archive, so none of it is used: {error}");
        return Err(io::Error::new(error.kind(), why));
    }
    // Links come last, when all folders are made, so that nothing is ever written through one.
    for (target, path) in &unpacker.links {
        #[cfg(unix)]
        let made = std::os::unix::fs::symlink(target, path);
        #[cfg(windows)]
        let made = std::os::windows::fs::symlink_dir(target, path);
        unpacker.passed_over += usize::from(made.is_err() && !path.is_symlink());
    }
    match unpacker.passed_over {
        0 => result,
        count => result.and(Err(io::Error::other(format!(
            "{count} of its members are passed over, as their paths clash, leave the archive or are over \
             {MAX_DEPTH} folders deep"
        )))),
    }
}

struct Unpacker<'a> {
    folder: &'a Path,
    /// The bytes that may still be unpacked.
    room: &'a Cell<u64>,
    files: Vec<PathBuf>,
    /// Each one's target, and its path.
    links: Vec<(PathBuf, PathBuf)>,
    path_bytes: usize,
    passed_over: usize,
}

impl Unpacker<'_> {
    fn read(&mut self, archive: &mut dyn Read, is_outer: bool) -> io::Result<()> {
        // The second is `None` within a member's contents.
        let (has_ended, header_room) = (Cell::new(false), Cell::new(None));
        let room = self.room;
        let mut stream = Metered(Decoder::new(archive)?, |count| {
            has_ended.set(count == 0);
            if let Some(left) = header_room.get() {
                let left = u64::checked_sub(left, count);
                header_room.set(Some(
                    left.ok_or_else(|| too_large("a member's name is over 1 MiB"))?,
                ));
            }
            spend(room, count)
        });
        let mut members = || -> io::Result<()> {
            let mut archive = tar::Archive::new(&mut stream);
            let mut entries = archive.entries()?;
            loop {
                header_room.set(Some(MAX_HEADER_BYTES));
                let entry = entries.next();
                header_room.set(None);
                let Some(mut entry) = entry.transpose()? else {
                    return Ok(());
                };
                // The holes of a sparse member come from no stream.
                if entry.header().entry_type().is_gnu_sparse() {
                    spend(room, entry.size())?;
                }
                self.add(&mut entry, is_outer)?;
                io::copy(&mut entry, &mut io::sink())?;
            }
        };
        match members() {
            Err(_) if has_ended.get() => {
                Err(io::Error::new(ErrorKind::UnexpectedEof, "it is cut short"))
            }
            // The crate's own message quotes the bytes that it took for a header.
            Err(error) if error.to_string().starts_with("numeric field") => {
                let why =
                    "it has an invalid header, or a compression other than gzip, zstd or bzip2";
                Err(io::Error::new(ErrorKind::InvalidData, why))
            }
            // A checksum follows the archive's last block.
            result => result.and_then(|()| io::copy(&mut stream, &mut io::sink()).map(drop)),
        }
    }

    fn add(&mut self, entry: &mut tar::Entry<'_, impl Read>, is_outer: bool) -> io::Result<()> {
        let kind = entry.header().entry_type();
        let is_file = kind.is_file() || kind.is_contiguous() || kind.is_gnu_sparse();
        // A folder is made when something is put in it.
        if !(is_file || kind.is_symlink() || kind.is_hard_link())
            || entry.path_bytes().ends_with(b"/")
        {
            return Ok(());
        }
        let Some(path) = self.place(&entry.path()?) else {
            self.passed_over += 1;
            return Ok(());
        };
        if is_outer && is_file && path == self.folder.join(INNER_ARCHIVE) {
            return self.read(entry, false);
        }
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        self.path_bytes += path.as_os_str().len() + target.as_os_str().len();
        if self.path_bytes > MAX_PATH_BYTES {
            return Err(too_large("its paths take over 64 MiB"));
        }
        let missing = path.ancestors().skip(1).take_while(|it| !it.is_dir());
        spend(self.room, NODE_BYTES * (1 + missing.count() as u64))?;
        fs::create_dir_all(path.parent().unwrap_or(self.folder))?;
        if kind.is_symlink() {
            self.links.push((target, path));
            return Ok(());
        }
        // A later member replaces an earlier one. tar stores a file that it meets twice as a link to itself.
        let original = self.place(&target).filter(|_| kind.is_hard_link());
        if original.as_ref() == Some(&path) {
            return Ok(());
        }
        let _ = fs::remove_file(&path);
        self.files.push(path.clone());
        match original {
            _ if is_file => drop(io::copy(entry, &mut File::create_new(path)?)?),
            Some(original) if fs::hard_link(&original, &path).is_ok() => {}
            _ => self.passed_over += 1,
        }
        Ok(())
    }

    /// Where a member goes. As in tar, a leading `/` is dropped.
    fn place(&self, member: &Path) -> Option<PathBuf> {
        let (mut path, mut depth) = (self.folder.to_owned(), 0);
        for part in member.components() {
            match part {
                Component::Normal(name) if depth <= MAX_DEPTH => {
                    path.push(name);
                    depth += 1;
                }
                Component::RootDir | Component::CurDir => {}
                _ => return None,
            }
        }
        (depth != 0).then_some(path)
    }
}

fn spend(room: &Cell<u64>, bytes: u64) -> io::Result<()> {
    let left = room.get().checked_sub(bytes);
    room.set(left.ok_or_else(|| too_large("it grows to over 256 times its size"))?);
    Ok(())
}

fn too_large(why: &str) -> io::Error {
    io::Error::new(ErrorKind::FileTooLarge, why)
}

/// A reader that reports the size of each read, and fails if the report does.
struct Metered<R, F>(R, F);

impl<R: Read, F: FnMut(u64) -> io::Result<()>> Read for Metered<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        if !buffer.is_empty() {
            self.1(count as u64)?;
        }
        Ok(count)
    }
}
