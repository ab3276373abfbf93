//! Opening each form of recording.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use unspool::Bytes;
use unspool_elf::ElfFile;
use unspool_elf::internal::open_regular;

use super::Recording;
use super::header::{FileHeader, Form, PIPE_HEADER_SIZE};
use super::metadata::{self, Metadata};
use super::order::Order;
use super::source::Source;
use super::store::Store;
use crate::error::Cause;
use crate::wire::Endian;
use crate::wire::kept::{self, Kept};
use crate::{Error, Session, Warning};

/// `--threads` writes one file for each CPU at most.
const MAX_DATA_FILES: usize = 8192;
/// How many of a pipe's first records are read in search of its metadata.
const MAX_PREAMBLE: usize = 1 << 16;
const COPY_BLOCK: u64 = 256 << 10;

impl Recording {
    /// Opens a file, a named pipe, or a directory made with `--threads` or `--kcore`.
    ///
    /// # Errors
    ///
    /// If it cannot be read, is no perf recording, or has a damaged header.
    pub fn open(path: impl AsRef<Path>, session: Session) -> Result<Self, Error> {
        let path = path.as_ref();
        let mut recording = Self::new(path.display().to_string(), session);
        let result = recording.open_path(path);
        recording.start(result)
    }

    /// Reads a recording as it arrives, such as the output of `perf record -o -`. Errors call it
    /// `name`.
    ///
    /// The seekable form has its metadata at the end, so it is first copied to a temporary file.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open).
    pub fn from_reader(
        reader: impl Read + Send + 'static,
        name: &str,
        session: Session,
    ) -> Result<Self, Error> {
        let mut recording = Self::new(name.to_owned(), session);
        let result = recording.open_reader(Box::new(reader));
        recording.start(result)
    }

    fn new(name: String, session: Session) -> Self {
        Self {
            name,
            session,
            store: Store::default(),
            sources: Vec::new(),
            trusts_rounds: true,
            order: Order::default(),
            tail: 0..0,
            metadata: Metadata::default(),
            current: None,
            failure: None,
            has_changed: false,
            warnings: Vec::new(),
            kallsyms: None,
            size: None,
            bytes_of_ended_sources: 0,
            bytes_since_release: 0,
        }
    }

    /// Reads up to the first record with a time, by which a pipe has told of its events.
    fn start(mut self, opened: Result<(), Cause>) -> Result<Self, Error> {
        opened.map_err(|cause| cause.named(&self.name))?;
        for _ in 0..MAX_PREAMBLE {
            if self.sources.first().is_some_and(|source| source.time == 0)
                && !self.order.has_many_ready()
            {
                self.read_ahead();
            }
        }
        if self.session.events().is_empty() {
            return Err(self
                .failure
                .unwrap_or(Cause::Damaged("it is cut short, or describes no event"))
                .named(&self.name));
        }
        Ok(self)
    }

    fn open_path(&mut self, path: &Path) -> Result<(), Cause> {
        if path.is_dir() {
            let data = open_regular(path.join("data")).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => Cause::Foreign("it is a directory with no `data` in it"),
                _ => error.into(),
            })?;
            self.open_file(&data, Some(&path.join("data")))?;
            self.open_kcore(&path.join("kcore_dir"));
            return self.open_data_files(path);
        }
        let file = File::open(path)?;
        if !file.metadata()?.is_file() {
            return self.open_reader(Box::new(file));
        }
        self.open_file(&file, Some(path))?;
        if self.metadata.is_directory && path.file_name() == Some("data".as_ref()) {
            return self.open_data_files(&path.with_file_name("."));
        }
        self.require_data_files()
    }

    fn open_reader(&mut self, mut reader: Box<dyn Read + Send>) -> Result<(), Cause> {
        let mut start = Vec::new();
        reader
            .by_ref()
            .take(PIPE_HEADER_SIZE as u64)
            .read_to_end(&mut start)?;
        let (form, endian) = Form::of(&start)?;
        if form == Form::Pipe {
            self.session.events.endian = endian;
            self.sources
                .push(Source::stream(reader, &mut self.store, endian));
            return Ok(());
        }
        let mut copy = tempfile::tempfile().map_err(Cause::Temporary)?;
        // Not `io::copy`, whose error does not say which side failed.
        let mut block = start;
        while !block.is_empty() {
            copy.write_all(&block).map_err(Cause::Temporary)?;
            block.clear();
            reader.by_ref().take(COPY_BLOCK).read_to_end(&mut block)?;
        }
        self.open_file(&copy, None)?;
        self.require_data_files()
    }

    fn open_file(&mut self, file: &File, path: Option<&Path>) -> Result<(), Cause> {
        let (index, bytes) = self.store.mapped.add(file, path)?;
        self.session.files.recorded = path.and_then(|_| file.metadata().ok()?.modified().ok());
        let (form, endian) = Form::of(&bytes)?;
        self.session.events.endian = endian;
        let records = match form {
            Form::Pipe => PIPE_HEADER_SIZE..bytes.len(),
            Form::File => self.read_header(&bytes, endian)?,
        };
        self.size = Some(records.len() as u64);
        if form == Form::File {
            self.queue_tail(index, records.clone());
        }
        self.sources.push(Source::mapped(index, records, endian));
        Ok(())
    }

    /// Gives the session the events and the features, and says where the records are.
    fn read_header(
        &mut self,
        bytes: &Bytes,
        endian: Endian,
    ) -> Result<std::ops::Range<usize>, Cause> {
        let header = FileHeader::parse(bytes, endian)?;
        header.read_events(bytes, &mut self.session.events)?;
        self.metadata.is_directory = header.has_feature(metadata::DIR_FORMAT);
        let start = header.data.offset.min(bytes.len() as u64) as usize;
        let Some(records) = header
            .data
            .within(bytes)
            .filter(|records| !records.is_empty())
        else {
            self.warn(if header.data.size == 0 {
                Warning::Unfinished
            } else {
                Warning::Cut
            });
            return Ok(start..bytes.len());
        };
        let features = header.features(bytes, records.end);
        let end = features
            .iter()
            .filter_map(|(_, range)| Some(range.as_ref()?.end))
            .max();
        let kept = end.and_then(|end| Kept::find(&bytes.slice(end..bytes.len())?));
        let features = features
            .into_iter()
            .map(|(id, range)| (id, range.and_then(|it| bytes.slice(it))));
        for (id, contents) in features.chain(kept.map(|contents| (kept::FEATURE, contents))) {
            if contents
                .and_then(|contents| self.metadata.add_feature(id, contents, &mut self.session))
                .is_none()
            {
                self.warn(Warning::MetadataLost);
            }
        }
        Ok(records)
    }

    fn open_kcore(&mut self, directory: &Path) {
        self.kallsyms = Some(directory.join("kallsyms")).filter(|path| path.is_file());
        self.session.kernel_mut().kcore = ElfFile::open(directory.join("kcore")).ok();
    }

    /// Adds `data.0`, `data.1` and so on, which hold nothing but records.
    fn open_data_files(&mut self, directory: &Path) -> Result<(), Cause> {
        let mut paths: Vec<(usize, PathBuf)> = Vec::new();
        for entry in fs::read_dir(directory)? {
            let entry = entry?;
            let number = entry
                .file_name()
                .to_str()
                .and_then(|name| name.strip_prefix("data.")?.parse().ok());
            paths.extend(number.map(|number| (number, entry.path())));
            if paths.len() > MAX_DATA_FILES {
                return Err(Cause::Limit(MAX_DATA_FILES, "files in a directory"));
            }
        }
        paths.sort();
        if paths.last().is_some_and(|(last, _)| *last >= paths.len()) {
            self.warn(Warning::Cut);
        }
        for (number, path) in paths {
            let mapped =
                open_regular(&path).and_then(|file| self.store.mapped.add(&file, Some(&path)));
            let (index, bytes) = mapped
                .map_err(|error| io::Error::new(error.kind(), format!("data.{number}: {error}")))?;
            self.size = self.size.map(|size| size + bytes.len() as u64);
            self.sources.push(Source::mapped(
                index,
                0..bytes.len(),
                self.session.events.endian,
            ));
            self.trusts_rounds = false;
        }
        self.require_data_files()
    }

    /// Without them a `--threads` recording would pass for an empty one.
    fn require_data_files(&self) -> Result<(), Cause> {
        if self.metadata.is_directory && self.sources.len() == 1 {
            return Err(Cause::Damaged(
                "it was recorded with --threads, and the files `data.N` that hold its samples are missing",
            ));
        }
        Ok(())
    }
}
