//! `-o`: whatever a shell's `>` could write to, and a file only once its contents are whole.
//!
//! A regular file's contents gather in a temporary file that has no name, so a run that fails or is
//! killed leaves nothing behind. They are then copied and not renamed into place, so the file keeps
//! its links, its owner and its permissions. Only a recording is not overwritten: as in perf, it is
//! renamed to end in `.old`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, IsTerminal, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use same_file::Handle;
use unspool_elf::BinaryFile;
use unspool_perf::packed::decompress;

use crate::input::Input;
use crate::output::warn;

/// Linux follows no more in one path.
const MAX_LINKS: usize = 40;

pub struct Output {
    name: String,
    /// What is written to: the output itself, or the temporary file.
    file: File,
    /// Where a temporary file's contents belong.
    destination: Option<PathBuf>,
    /// Where the recording goes that is at the destination now.
    backup: Option<PathBuf>,
    contents: Contents,
}

/// What an output holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contents {
    Text,
    Binary,
    /// Like perf's own, a new one is for its owner alone.
    Recording,
}

impl Output {
    /// Opens the output before the work starts, so that a wrong path costs no time.
    pub fn create(path: &Path, input: &Input, contents: Contents) -> Result<Self> {
        let (name, opened) = match path.as_os_str() == "-" {
            true => ("standard output".to_owned(), standard_output()),
            false => (path.display().to_string(), open(path)),
        };
        let cannot_write = || format!("cannot write {name}");
        let mut backup = None;
        let (file, destination) = match opened.with_context(cannot_write)? {
            Target::Stream(file) => {
                ensure!(
                    contents == Contents::Text || !file.is_terminal(),
                    "{name} is a terminal; give -o FILE"
                );
                refuse_input(&file, path, input).context(name.clone())?;
                (file, None)
            }
            Target::Existing(file, mut path) => {
                refuse_input(&file, &path, input).context(name.clone())?;
                let magic = magic_of(&path);
                ensure!(
                    !magic.starts_with(b"\x7fELF") && BinaryFile::open_all(&path).is_err(),
                    "{name}: it is a binary, which the recording may need; remove it first"
                );
                if matches!(&magic[..], b"PERFILE2" | b"2ELIFREP") {
                    ensure!(
                        contents == Contents::Recording,
                        "{name}: it is a recording; remove it first"
                    );
                    path = path.canonicalize().with_context(cannot_write)?;
                    let old = backup_of(&path, input);
                    backup = Some(old.with_context(|| format!("cannot keep the earlier {name}"))?);
                }
                // The file may be writable in a folder that is not.
                let temporary = tempfile::tempfile_in(folder_of(&path));
                let temporary = temporary.or_else(|_| tempfile::tempfile());
                (temporary.with_context(cannot_write)?, Some(path))
            }
            Target::New(path) => {
                // tempfile's own error would name a file that the user has never heard of.
                let folder = folder_of(&path);
                let temporary = fs::metadata(folder).and_then(|_| {
                    tempfile::tempfile_in(folder).map_err(|error| error.kind().into())
                });
                (temporary.with_context(cannot_write)?, Some(path))
            }
        };
        Ok(Self {
            name,
            file,
            destination,
            backup,
            contents,
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Reports why there is no sample to write. For a stream that is a warning. A file would lose its old contents
    /// for nothing, so there it is an error.
    pub fn report_empty(&self, why: &str) -> Result<()> {
        ensure!(
            self.destination.is_none(),
            "{why}, so {} was not written",
            self.name
        );
        warn(why);
        Ok(())
    }

    /// The file, if it is one that can seek.
    pub fn seekable(&self) -> Option<&File> {
        self.destination.as_ref().map(|_| &self.file)
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn writer(&self) -> Box<dyn Write + '_> {
        Box::new(&self.file)
    }

    #[cfg(feature = "flame")]
    pub fn finish_with(self, bytes: &[u8]) -> Result<()> {
        self.writer()
            .write_all(bytes)
            .with_context(|| format!("cannot write {}", self.name))?;
        self.finish()
    }

    /// Puts the contents in their place. Without this they are dropped. Only the exit may follow,
    /// since from here on the process outlasts an interrupt.
    pub fn finish(self) -> Result<()> {
        let Some(path) = &self.destination else {
            return Ok(());
        };
        ignore_interrupts()
            .and_then(|()| self.deliver(path))
            .with_context(|| format!("cannot write {}", self.name))
    }

    fn deliver(&self, path: &Path) -> io::Result<()> {
        if let Some(backup) = &self.backup {
            fs::rename(path, backup)?;
        }
        let is_new = !path.exists();
        let mut options = File::options();
        options.write(true).create(true).truncate(false);
        if self.contents == Contents::Recording {
            #[cfg(unix)]
            std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        }
        let file = options.open(path);
        let result = file.and_then(|file| overwrite(&file, &self.file));
        if result.is_err() && is_new {
            let _ = match &self.backup {
                Some(backup) => fs::rename(backup, path),
                None => fs::remove_file(path),
            };
        }
        result
    }
}

/// Writes what goes past the old end first. If the disk has no room for it, the old file is intact.
fn overwrite(file: &File, contents: &File) -> io::Result<()> {
    let copy = |start, end: u64| {
        let (mut from, mut to) = (contents, file);
        from.seek(SeekFrom::Start(start))?;
        to.seek(SeekFrom::Start(start))?;
        io::copy(&mut from.take(end - start), &mut to)?;
        // Some file systems report a full disk only when the data is written out.
        to.sync_data()
    };
    let (old, new) = (file.metadata()?.len(), contents.metadata()?.len());
    if new > old {
        copy(old, new).inspect_err(|_| drop(file.set_len(old)))?;
    }
    copy(0, old.min(new))?;
    file.set_len(new)
}

fn ignore_interrupts() -> io::Result<()> {
    use signal_hook::consts::{SIGINT, SIGTERM};
    #[cfg(unix)]
    signal_hook::flag::register(signal_hook::consts::SIGHUP, Default::default())?;
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Default::default())?;
    }
    Ok(())
}

/// What a path leads to.
enum Target {
    /// A descriptor, a FIFO or a device, which is written as the work goes.
    Stream(File),
    Existing(File, PathBuf),
    New(PathBuf),
}

fn open(given: &Path) -> io::Result<Target> {
    let mut path = given.to_owned();
    for _ in 0..MAX_LINKS {
        #[cfg(unix)]
        if let Some(file) = own_descriptor(&path) {
            return file.map(Target::Stream);
        }
        let Ok(link) = fs::read_link(&path) else {
            break;
        };
        path = folder_of(&path).join(link);
    }
    let names_folder = given.to_string_lossy().ends_with(std::path::is_separator);
    match File::options().write(true).open(given) {
        Ok(file) if file.metadata()?.is_file() => Ok(Target::Existing(file, given.to_owned())),
        Ok(file) => Ok(Target::Stream(file)),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        Err(error) if names_folder || path.file_name().is_none() => Err(error),
        Err(_) => Ok(Target::New(path)),
    }
}

fn standard_output() -> io::Result<Target> {
    #[cfg(unix)]
    let copy = std::os::fd::AsFd::as_fd(&io::stdout()).try_clone_to_owned();
    #[cfg(windows)]
    let copy = std::os::windows::io::AsHandle::as_handle(&io::stdout()).try_clone_to_owned();
    Ok(Target::Stream(copy?.into()))
}

/// A copy of the descriptor that `/dev/fd/N` stands for. Linux would open its file anew, at the
/// start and without `O_APPEND`, and cannot open a socket at all.
#[cfg(unix)]
fn own_descriptor(path: &Path) -> Option<io::Result<File>> {
    let number = path.file_name()?.to_str()?.parse::<u16>().ok()?;
    let folder = folder_of(path).canonicalize().ok()?;
    ["/dev/fd", "/proc/self/fd", "/proc/thread-self/fd"]
        .into_iter()
        .find(|ours| fs::canonicalize(ours).is_ok_and(|ours| ours == folder))?;
    Some(fs::symlink_metadata(path).and_then(|_| {
        // SAFETY: the descriptor is open, as it is listed, and no other thread runs yet to close it.
        let descriptor = unsafe { std::os::fd::BorrowedFd::borrow_raw(number.into()) };
        Ok(descriptor.try_clone_to_owned()?.into())
    }))
}

/// The first bytes of a file's contents, which may be compressed.
fn magic_of(path: &Path) -> Vec<u8> {
    let mut magic = Vec::new();
    let _ = File::open(path)
        .and_then(|file| decompress(Box::new(file), drop))
        .and_then(|(stream, _)| stream.take(8).read_to_end(&mut magic));
    magic
}

fn backup_of(recording: &Path, input: &Input) -> Result<PathBuf> {
    let mut backup = recording.as_os_str().to_owned();
    backup.push(".old");
    let backup = PathBuf::from(backup);
    if backup.is_file() {
        refuse_input(&File::open(&backup)?, &backup, input)
            .with_context(|| backup.display().to_string())?;
    }
    Ok(backup)
}

fn folder_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|parent| *parent != Path::new(""));
    parent.unwrap_or(Path::new("."))
}

/// `path` is the one by which `file` was opened.
fn refuse_input(file: &File, path: &Path, input: &Input) -> Result<()> {
    if !file.metadata()?.is_file() {
        return Ok(());
    }
    let output = Handle::from_file(file.try_clone()?)?;
    let source = input.path();
    let is_input = if input.is_stdin() {
        Handle::stdin().is_ok_and(|stdin| stdin == output)
    } else if source.is_dir() {
        let path = path.canonicalize().unwrap_or_default();
        source
            .canonicalize()
            .is_ok_and(|folder| path.starts_with(folder))
    } else {
        source.is_file() && Handle::from_path(source).is_ok_and(|file| file == output)
    };
    ensure!(!is_input, "it is the input, which is never overwritten");
    Ok(())
}
