//! The tarball that `perf archive` writes, unpacked for the length of the run.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, OnceLock};

use unspool_perf::packed::unpack;

use crate::output::warn;

static FOLDER: OnceLock<Option<PathBuf>> = OnceLock::new();
static REMOVER: Mutex<Option<Child>> = Mutex::new(None);

/// The directory with the contents of the run's one archive, as far as they can be trusted.
pub fn folder(archive: &Path) -> Option<&'static Path> {
    let unpack_once = || {
        let folder = temporary_folder()
            .map_err(|error| {
                warn(format_args!(
                    "cannot unpack {} in TMPDIR: {error}",
                    archive.display()
                ))
            })
            .ok()?;
        let unpacked = File::open(archive).and_then(|file| unpack(Box::new(file), &folder));
        if let Err(error) = unpacked {
            warn(format_args!("{}: {error}", archive.display()));
        }
        Some(folder)
    };
    FOLDER.get_or_init(unpack_once).as_deref()
}

/// A shell waits for the end of its input, which we hold, and then removes the directory. So the directory
/// goes however this process ends, even by `SIGKILL`.
fn temporary_folder() -> io::Result<PathBuf> {
    let folder = tempfile::Builder::new().prefix("unspool-").tempdir()?;
    let mut remover = Command::new("/bin/sh");
    remover.args([
        "-c",
        r#"trap '' HUP INT TERM; read -r _; chmod -R u+rwX "$0"; rm -rf "$0""#,
    ]);
    remover
        .arg(folder.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::null());
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut remover, 0);
    let remover = remover.spawn()?;
    if let Ok(mut slot) = REMOVER.lock() {
        *slot = Some(remover);
    }
    Ok(folder.keep())
}

/// Removes the directory now, so that it is gone by the time that the command exits.
pub fn remove() {
    if let Ok(Some(mut remover)) = REMOVER.lock().map(|mut slot| slot.take()) {
        // Waiting closes its input.
        let _ = remover.wait();
    }
}
