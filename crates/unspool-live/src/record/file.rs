//! What goes into the recording: the records, and all that its names will need.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use unspool_perf::internal::{Writer, is_jitdump};
use unspool_perf::{Event, Sample};

use super::binaries::{Files, Found};
use super::jit_files::JitFiles;
use super::output::{Opened, rescue};
use super::records::{self, kind};
use super::{Error, synthesize, system};

pub struct Store {
    writer: Writer,
    /// The writer's own.
    file: File,
    path: PathBuf,
    /// Until the recording has begun.
    opened: Option<Opened>,
    files: Arc<Files>,
    jit_files: JitFiles,
    has_kernel_frames: bool,
    first_id: u64,
    warning: Option<String>,
}

fn failure(path: &Path, error: &io::Error) -> Error {
    Error::new(format_args!("cannot write {}: {error}", path.display()))
}

impl Store {
    /// Unless it is told to [`begin`](Self::begin), it leaves no trace.
    pub fn create(
        path: &Path,
        events: &[Event],
        cpus: &[u32],
        files: Arc<Files>,
    ) -> Result<Self, Error> {
        let fail = |error| failure(path, &error);
        let (opened, file) = Opened::open(path).map_err(fail)?;
        Ok(Self {
            file: file.try_clone().map_err(fail)?,
            writer: Writer::new(file, events, cpus).map_err(fail)?,
            path: path.to_owned(),
            opened: Some(opened),
            files,
            jit_files: JitFiles::new(),
            has_kernel_frames: false,
            first_id: events[0].ids()[0],
            warning: None,
        })
    }

    pub fn begin(&mut self) {
        self.warning = self.opened.take().and_then(|opened| opened.confirm().err());
    }

    /// Any record but a sample.
    pub fn add(&mut self, record: &[u8]) {
        let (pid, roots) = (records::pid(record), &self.files.roots);
        let is_exit = records::kind_and_size(record).0 == kind::EXIT && records::tid(record) == pid;
        if is_exit || records::is_exec(record) {
            self.jit_files.end_process(pid, roots, &mut self.writer);
        } else if let Some(path) = records::code_path(record).filter(|path| is_jitdump(path)) {
            self.jit_files.note_dump(pid, path, roots);
        }
        self.writer
            .add_record(&records::without_private_path(record));
    }

    pub fn add_sample(&mut self, sample: &Sample<'_>) {
        if !sample.kernel_frames().is_empty()
            && !std::mem::replace(&mut self.has_kernel_frames, true)
        {
            self.files.keep_kernel();
        }
        self.jit_files.note_sample(sample);
        self.writer.add_sample(sample);
    }

    /// Names a piece of generated code from this time of the records on.
    pub fn name_code(&mut self, pid: u32, time: u64, range: Range<u64>, name: &[u8]) {
        self.writer.name_code(pid, time, range, name);
    }

    pub fn name_interpreted(&mut self, piece: &unspool::GeneratedCode) {
        self.writer.name_interpreted(piece);
    }

    /// The records have been handled up to `now`, and their stacks have reached these new binaries.
    pub fn end_round(&mut self, found: &[Found], now: Instant) -> Result<(), Error> {
        found.iter().for_each(|found| self.list(found));
        self.jit_files
            .end_round(&self.files.roots, &mut self.writer);
        if !self.writer.is_due() {
            return Ok(());
        }
        self.writer.set_end_time(system::record_time(now));
        self.writer
            .flush()
            .map_err(|error| failure(&self.path, &error))
    }

    fn list(&mut self, found: &Found) {
        if let Some(id) = &found.build_id {
            self.writer.add_build_id(&found.identity, id);
        }
        if let Some(copy) = &found.copy {
            self.writer.add_copy(&found.identity, copy);
        }
    }

    /// Gives its warnings.
    pub fn finish(mut self, lost: u64, end: Instant) -> Result<Vec<String>, Error> {
        self.jit_files.keep_all(&self.files.roots, &mut self.writer);
        self.writer.set_end_time(system::record_time(end));
        if lost != 0 {
            self.writer
                .add_record(&synthesize::lost_samples(lost, self.first_id));
        }
        let fail = |error| failure(&self.path, &error);
        self.writer.finish().map_err(fail)?;
        let moved = rescue(&self.file, &self.path).map_err(fail)?.map(|place| {
            let (place, path) = (place.display(), self.path.display());
            format!("the recording is {place}, as {path} was moved or replaced meanwhile")
        });
        Ok(self
            .warning
            .into_iter()
            .chain(moved)
            .chain(self.jit_files.warning())
            .collect())
    }
}
