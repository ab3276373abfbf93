//! Writing a `perf.data` that is valid at every moment (`tools/perf/Documentation/perf.data-file-format.txt`).
//!
//! perf leaves its header for the end, so a killed perf leaves a file that it cannot open. Here the
//! events come first, and each flush moves the features along and puts the new size into the header.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use unspool_elf::{BuildId, kernel_build_id, kernel_release};
use unspool_perf::Event;

use super::Error;
use super::records::{self, halves, kind, words};

const HEADER_SIZE: usize = 104;
/// A kill loses at most this much.
const FLUSH_INTERVAL: Duration = Duration::from_millis(100);
const FLUSH_BYTES: usize = 1 << 20;

const BUILD_IDS: u32 = 2;
const OS_RELEASE: u32 = 4;
const ARCH: u32 = 6;
const CPU_COUNT: u32 = 7;
const EVENT_NAMES: u32 = 12;
const HAS_BUILD_ID_SIZE: u16 = 1 << 15;
const MAX_BUILD_ID: usize = 20;

pub struct Writer {
    file: File,
    path: PathBuf,
    /// Where the file that had this name went.
    old: Option<PathBuf>,
    /// The size of an event's entry, and the place of the table of them.
    events: [u64; 3],
    data_start: u64,
    data_size: u64,
    /// By rising id. The first is the table of build ids.
    features: Vec<(u32, Vec<u8>)>,
    pending: Vec<u8>,
    flushed: Instant,
}

impl Writer {
    /// As perf does, it keeps an earlier file under the name with `.old`, and lets only the owner read.
    pub fn create(path: &Path, events: &[Event], cpus: &[u32]) -> Result<Self, Error> {
        let fail = |error: io::Error| failure(path, &error);
        let mut old = None;
        if fs::symlink_metadata(path).is_ok_and(|file| file.is_file() && file.len() != 0) {
            let name = old.insert(PathBuf::from(OsString::from_iter([
                path.as_os_str(),
                ".old".as_ref(),
            ])));
            fs::rename(path, name).map_err(fail)?;
        }
        let mut options = File::options();
        // Opening a FIFO would wait for a reader.
        options
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .custom_flags(libc::O_NONBLOCK);
        let file = options.open(path).map_err(fail)?;

        let (mut ids, mut table) = (Vec::new(), Vec::new());
        for event in events {
            table.extend(event.attr_with_chains());
            table.extend(words(&[
                (HEADER_SIZE + ids.len()) as u64,
                8 * event.ids().len() as u64,
            ]));
            ids.extend(words(event.ids()));
        }
        let table_start = HEADER_SIZE + ids.len();
        let mut writer = Self {
            file,
            path: path.to_owned(),
            old,
            events: [table.len() / events.len(), table_start, table.len()].map(|size| size as u64),
            data_start: (table_start + table.len()) as u64,
            data_size: 0,
            features: features(events, cpus),
            pending: Vec::new(),
            flushed: Instant::now(),
        };
        if let Some(id) = kernel_build_id() {
            writer.add_build_id(b"[kernel.kallsyms]", &id, records::KERNEL);
        }
        // perf takes a file without records for one that was never finished.
        writer.pending = records::build(kind::FINISHED_ROUND, 0, &[]);
        let start = writer
            .file
            .write_all_at(&[ids, table].concat(), HEADER_SIZE as u64);
        match start.map_err(fail).and_then(|()| writer.flush()) {
            Ok(()) => Ok(writer),
            Err(error) => {
                writer.undo();
                Err(error)
            }
        }
    }

    /// Nothing was recorded, so the earlier file gets its name back.
    pub fn undo(self) {
        let _ = match &self.old {
            Some(old) => fs::rename(old, &self.path),
            None if self.path.is_symlink() || !self.path.is_file() => Ok(()),
            None => fs::remove_file(&self.path),
        };
    }

    pub fn add_build_id(&mut self, path: &[u8], id: &BuildId, mode: u16) {
        let (id, mut field) = (id.as_bytes(), [0; 24]);
        let size = id.len().min(MAX_BUILD_ID);
        field[..size].copy_from_slice(&id[..size]);
        field[MAX_BUILD_ID] = size as u8;
        let parts: [&[u8]; 4] = [&halves(&[u32::MAX]), &field, path, &[0]];
        self.features[0]
            .1
            .extend(records::build(0, mode | HAS_BUILD_ID_SIZE, &parts));
    }

    /// Where to append whole records.
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.pending
    }

    pub fn flush_if_due(&mut self) -> Result<(), Error> {
        match self.pending.len() >= FLUSH_BYTES || self.flushed.elapsed() >= FLUSH_INTERVAL {
            true => self.flush(),
            false => Ok(()),
        }
    }

    /// If the disk is full, the file keeps as many records as fit.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.flushed = Instant::now();
        if self.pending.is_empty() {
            return Ok(());
        }
        let mut pending = std::mem::take(&mut self.pending);
        pending.extend(records::build(kind::FINISHED_ROUND, 0, &[]));
        let result = self.commit(&pending);
        if result.is_err() {
            // A binary search. The last step adds nothing, and so puts back the features that a failure overwrote.
            let (mut rest, mut size) = (&pending[..], pending.len());
            while size != 0 {
                size /= 2;
                let part = whole_records(rest, size);
                if self.commit(part).is_ok() {
                    rest = &rest[part.len()..];
                }
            }
        }
        pending.clear();
        self.pending = pending;
        result.map_err(|error| failure(&self.path, &error))
    }

    /// Writes what is left, and waits for the disk: some file systems tell only then that they are full.
    pub fn finish(mut self) -> Result<(), Error> {
        self.pending
            .extend(records::build(kind::FINISHED_ROUND, 0, &[]));
        self.flush()?;
        match self.file.sync_data() {
            // `/dev/null` cannot be synced.
            Err(error) if error.kind() != io::ErrorKind::InvalidInput => {
                Err(failure(&self.path, &error))
            }
            _ => Ok(()),
        }
    }

    fn commit(&mut self, records: &[u8]) -> io::Result<()> {
        // The features lie where the records will, so for a moment the file has none.
        self.write_header(0)?;
        let start = self.data_start + self.data_size;
        let end = start + records.len() as u64;
        self.file.write_all_at(records, start)?;

        let (mut tail, mut bits) = (Vec::new(), 0);
        let features = self
            .features
            .iter()
            .filter(|(_, contents)| !contents.is_empty());
        let mut position = end + 16 * features.clone().count() as u64;
        for (id, contents) in features.clone() {
            tail.extend(words(&[position, contents.len() as u64]));
            position += contents.len() as u64;
            bits |= 1 << id;
        }
        features.for_each(|(_, contents)| tail.extend(contents));
        self.file.write_all_at(&tail, end)?;
        self.data_size += records.len() as u64;
        self.write_header(bits)
    }

    fn write_header(&self, features: u64) -> io::Result<()> {
        let start = [u64::from_le_bytes(*b"PERFILE2"), HEADER_SIZE as u64];
        let rest = [self.data_start, self.data_size, 0, 0, features, 0, 0, 0];
        self.file
            .write_all_at(&words(&[&start[..], &self.events, &rest].concat()), 0)
    }
}

fn failure(path: &Path, error: &io::Error) -> Error {
    let path = path.display();
    match error.raw_os_error() {
        Some(libc::ESPIPE | libc::ENXIO) => Error::new(format_args!(
            "cannot write {path}: it is a pipe, not a file"
        )),
        _ => Error::new(format_args!("cannot write {path}: {error}")),
    }
}

/// The first records, as many as fit in `size` bytes.
fn whole_records(records: &[u8], size: usize) -> &[u8] {
    let mut end = 0;
    while end < records.len() {
        let next = end + records::kind_and_size(&records[end..]).1;
        if next > size {
            break;
        }
        end = next;
    }
    &records[..end]
}

/// `struct perf_header_string`.
fn string(text: &str) -> Vec<u8> {
    let size = (text.len() + 1).next_multiple_of(8);
    let mut bytes = [&halves(&[size as u32]), text.as_bytes()].concat();
    bytes.resize(4 + size, 0);
    bytes
}

fn features(events: &[Event], cpus: &[u32]) -> Vec<(u32, Vec<u8>)> {
    let mut names = halves(&[events.len() as u32, events[0].attr().len() as u32]);
    for event in events {
        // The first id is enough to tell whose name it is, and a large process has thousands.
        let id = &event.ids()[..1];
        names.extend(
            [
                event.attr_with_chains(),
                halves(&[1]),
                string(event.name()),
                words(id),
            ]
            .concat(),
        );
    }
    let possible = cpus.last().map_or(0, |last| last + 1);
    vec![
        (BUILD_IDS, Vec::new()),
        (OS_RELEASE, string(&kernel_release())),
        (ARCH, string(std::env::consts::ARCH)),
        (CPU_COUNT, halves(&[possible, cpus.len() as u32])),
        (EVENT_NAMES, names),
    ]
}
