//! Writing a `perf.data` as it is recorded, so that it is valid at every moment.
//!
//! perf leaves its header for the end, so a killed perf leaves a file that it cannot open. Here the
//! events come first, and each flush moves the features along and puts the new size into the header.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::time::{Duration, Instant};

use unspool::Bytes;
use unspool_elf::{BuildId, Identity, kernel_build_id, kernel_release};

use super::chain::rewrite;
use super::metadata::{ARCH, BUILD_ID, BUILD_ID_SIZE, EVENT_DESC, MISC_BUILD_ID_SIZE, OS_RELEASE};
use super::writer::{FileWriter, Form, padded, record_header, words};
use crate::jit::{excerpt, format};
use crate::state::kernel::KERNEL_DSO;
use crate::wire::kept::{self, Kept, Key};
use crate::wire::{Endian, Header, kind};
use crate::{Event, Sample};

/// A kill loses about this much.
const FLUSH_INTERVAL: Duration = Duration::from_millis(100);
const FLUSH_BYTES: usize = 1 << 20;
/// Each flush writes the features again, so each so many bytes of them add an interval.
const FEATURE_BYTES_PER_INTERVAL: usize = 256 << 10;
/// Of the names of generated code, over all processes.
const MAX_KEPT_BYTES: usize = 48 << 20;

const HOSTNAME: u32 = 3;
const VERSION: u32 = 5;
const CPU_COUNT: u32 = 7;
const CPU_NAME: u32 = 8;
const CPU_ID: u32 = 9;
const COMMAND_LINE: u32 = 11;
const MISC_KERNEL: u16 = 1;
const MISC_USER: u16 = 2;

/// A recording of this machine that is being written, with call chains in place of snapshots.
///
/// What is added waits in memory until the next [`flush`](Self::flush).
#[derive(Debug)]
pub struct Writer {
    file: FileWriter<File>,
    events: Vec<Event>,
    /// Those that never change.
    features: Vec<(u32, Bytes)>,
    build_ids: Vec<u8>,
    listed: HashSet<Vec<u8>>,
    kept: BTreeMap<Key, Vec<u8>>,
    kept_bytes: usize,
    pending: Vec<u8>,
    flushed: Instant,
}

impl Writer {
    /// Writes a valid recording with no samples to an empty file. The events must have ids and take
    /// snapshots, and `cpus` are those that are online.
    ///
    /// # Errors
    ///
    /// If the file cannot be written.
    pub fn new(file: File, events: &[Event], cpus: &[u32]) -> io::Result<Self> {
        let mut writer = Self {
            file: FileWriter::new(file),
            events: events.to_vec(),
            features: describe(events, cpus),
            build_ids: Vec::new(),
            listed: HashSet::new(),
            kept: BTreeMap::new(),
            kept_bytes: 0,
            pending: Vec::new(),
            flushed: Instant::now(),
        };
        if let Some(id) = kernel_build_id() {
            writer.list(KERNEL_DSO, &id, MISC_KERNEL);
        }
        writer.flush().map(|()| writer)
    }

    /// Adds a record other than a sample, as it is.
    pub fn add_record(&mut self, record: &[u8]) {
        self.pending.extend_from_slice(record);
    }

    /// Adds a sample with its frames, and without its registers and snapshot.
    pub fn add_sample(&mut self, sample: &Sample<'_>) {
        rewrite(
            sample.record,
            &sample.event.attr,
            sample.stack,
            &mut self.pending,
        );
    }

    /// Lists the build id of a mapped binary, by which readers find it in the build-id cache.
    pub fn add_build_id(&mut self, identity: &Identity, id: &BuildId) {
        let is_32_bit = identity
            .arch()
            .is_some_and(|arch| arch.word_size() < size_of::<usize>());
        match identity.path() {
            b"[vdso]" if is_32_bit => self.list(b"[vdso32]", id, MISC_USER),
            path => self.list(path, id, MISC_USER),
        }
    }

    /// A `struct perf_record_header_build_id`.
    fn list(&mut self, path: &[u8], id: &BuildId, mode: u16) {
        let (id, mut field) = (id.as_bytes(), [0; BUILD_ID_SIZE + 4]);
        let size = id.len().min(BUILD_ID_SIZE);
        field[..size].copy_from_slice(&id[..size]);
        field[BUILD_ID_SIZE] = size as u8;
        let body = padded([&[0xff; 4][..], &field, path, &[0]].concat());
        let header = record_header(0, mode | 1 << MISC_BUILD_ID_SIZE, body.len());
        if self.listed.insert(body.clone()) {
            self.build_ids.extend([header, body].concat());
        }
    }

    /// Says that the build-id cache has a mapped binary under an id that is not its build id. See
    /// [`Identity::with_copy`].
    pub fn add_copy(&mut self, identity: &Identity, id: &BuildId) {
        self.keep(
            (kept::COPY, 0, kept::copy_name(identity)),
            id.as_bytes().to_vec(),
        );
    }

    /// Keeps the lines of a process's perf map that name any of these addresses.
    ///
    /// # Errors
    ///
    /// If the map cannot be read, or the names in the recording would take over 48 MiB.
    pub fn keep_perf_map(
        &mut self,
        pid: u32,
        map: impl Read,
        addresses: &BTreeSet<u64>,
    ) -> io::Result<()> {
        let key = (kept::PERF_MAP, pid, Vec::new());
        let earlier = self.kept.get(&key).map_or(&[][..], Vec::as_slice);
        let lines = excerpt::of_perf_map(map, addresses, earlier, self.room_for(&key))?;
        self.keep(key, lines);
        Ok(())
    }

    /// Keeps the names, lines and times of the pieces in a jitdump file that hold any of these addresses,
    /// in place of those that it kept before. `path` is the one that the process mapped.
    ///
    /// # Errors
    ///
    /// As for [`keep_perf_map`](Self::keep_perf_map), and if it is no jitdump file.
    pub fn keep_jitdump(
        &mut self,
        pid: u32,
        path: &[u8],
        dump: impl Read + Seek,
        addresses: &BTreeSet<u64>,
    ) -> io::Result<()> {
        let key = (kept::JITDUMP, pid, path.to_vec());
        let pieces = excerpt::of_jitdump(dump, addresses, self.room_for(&key))?;
        self.keep(key, pieces);
        Ok(())
    }

    /// Names a piece of a process's generated code from this time on, which must not be before that of the
    /// last call. It ends the pieces that it overlaps. Past the limit on names it does nothing.
    pub fn name_code(&mut self, pid: u32, time: u64, range: Range<u64>, name: &[u8]) {
        let record = format::load(time, range, name);
        if self.kept_bytes + record.len() <= MAX_KEPT_BYTES {
            let dump = self
                .kept
                .entry((kept::JITDUMP, pid, Vec::new()))
                .or_default();
            let before = dump.len();
            dump.extend(
                format::header()
                    .into_iter()
                    .filter(|_| before == 0)
                    .chain(record),
            );
            self.kept_bytes += dump.len() - before;
        }
    }

    /// Keeps what the address of an [interpreted](unspool::Method::Interpreted) frame stands for, in any process. Past the
    /// limit on names it does nothing.
    pub fn name_interpreted(&mut self, code: &unspool::GeneratedCode) {
        let (key, part) = kept::interpreted(code);
        let is_new = !self.kept.contains_key(&key);
        let size = part.len() + if is_new { key.2.len() } else { 0 };
        if self.kept_bytes + size <= MAX_KEPT_BYTES {
            self.kept_bytes += size;
            self.kept.entry(key).or_default().extend(part);
        }
    }

    /// Says that the recording has lasted until this time of its records. A sleep that has no end lasts as long.
    pub fn set_end_time(&mut self, time: u64) {
        self.keep((kept::END, 0, Vec::new()), time.to_le_bytes().into());
    }

    fn room_for(&self, key: &Key) -> usize {
        (MAX_KEPT_BYTES + self.kept.get(key).map_or(0, Vec::len)).saturating_sub(self.kept_bytes)
    }

    fn keep(&mut self, key: Key, contents: Vec<u8>) {
        if !contents.is_empty() {
            self.kept_bytes += contents.len();
            self.kept_bytes -= self.kept.insert(key, contents).map_or(0, |old| old.len());
        }
    }

    /// Whether it is time for a [`flush`](Self::flush): about every 100 ms, and less often while there are no records.
    pub fn is_due(&self) -> bool {
        let intervals = 1 + (self.kept_bytes + self.build_ids.len()) / FEATURE_BYTES_PER_INTERVAL;
        let intervals = intervals * if self.pending.is_empty() { 10 } else { 1 };
        self.pending.len() >= FLUSH_BYTES * intervals
            || self.flushed.elapsed() >= FLUSH_INTERVAL * intervals as u32
    }

    /// Writes all that was added. Each flush is a round, so no record may be older than those of the flush
    /// before last.
    ///
    /// # Errors
    ///
    /// If the file cannot be written. On a full disk it keeps as many records as fit.
    pub fn flush(&mut self) -> io::Result<()> {
        self.flushed = Instant::now();
        let mut pending = std::mem::take(&mut self.pending);
        // perf takes a file without records for one that was never finished.
        pending.extend(record_header(kind::FINISHED_ROUND, 0, 0));
        let mut features = self.features.clone();
        features.extend([
            (BUILD_ID, self.build_ids.clone().into()),
            (kept::FEATURE, Kept::write(&self.kept).into()),
        ]);
        let result = self.file.commit(&pending, &self.events, &features);
        if result.is_err() {
            // A binary search. The last step adds nothing, and so puts back the features that a failure
            // overwrote.
            let (mut rest, mut size) = (&pending[..], pending.len());
            while size != 0 {
                size /= 2;
                let part = whole_records(rest, size);
                if self.file.commit(part, &self.events, &features).is_ok() {
                    rest = &rest[part.len()..];
                }
            }
        }
        pending.clear();
        self.pending = pending;
        result
    }

    /// Flushes, and waits for the disk: some file systems tell only then that they are full.
    ///
    /// # Errors
    ///
    /// As for [`flush`](Self::flush).
    pub fn finish(mut self) -> io::Result<()> {
        self.flush()?;
        match self.file.output.sync_data() {
            // `/dev/null` cannot be synced.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
            result => result,
        }
    }
}

impl FileWriter<File> {
    /// Adds records and leaves a valid file. After a failure it is as if they had not been added.
    fn commit(
        &mut self,
        records: &[u8],
        events: &[Event],
        features: &[(u32, Bytes)],
    ) -> io::Result<()> {
        let before = self.data_size;
        let result =
            (self.write(records, events, features)).and_then(|()| self.finish(events, features));
        result.inspect_err(|_| self.data_size = before)
    }
}

/// The first records, as many as fit in `size` bytes.
fn whole_records(records: &[u8], size: usize) -> &[u8] {
    let mut end = 0;
    while let Some(header) = Header::parse(&records[end..], Endian::HOST)
        && (Header::SIZE..=size.min(records.len()) - end).contains(&header.size)
    {
        end += header.size;
    }
    &records[..end]
}

fn halves(halves: &[usize]) -> Vec<u8> {
    halves
        .iter()
        .flat_map(|&half| (half as u32).to_ne_bytes())
        .collect()
}

/// `struct perf_header_string`.
fn string(text: &str) -> Vec<u8> {
    let text = padded([text.as_bytes(), &[0]].concat());
    [halves(&[text.len()]), text].concat()
}

/// The features that tell of the events and the machine.
///
/// hotspot drops all features unless there is a host name or a command line, and `perf data convert` reads
/// those, the version and the processor's unchecked. The first two are private, so they say nothing.
fn describe(events: &[Event], cpus: &[u32]) -> Vec<(u32, Bytes)> {
    let mut names = halves(&[events.len(), events.first().map_or(0, |it| it.attr().len())]);
    for event in events {
        // The first id is enough to tell whose name it is, and a large process has thousands.
        let id = words(event.ids().first().copied());
        names.extend(
            [
                event.attr(),
                &halves(&[id.len() / 8]),
                &string(event.name()),
                &id,
            ]
            .concat(),
        );
    }
    let possible = cpus.last().map_or(0, |last| last + 1);
    let (cpu_name, cpu_id) = processor();
    let features = [
        (HOSTNAME, string("")),
        (OS_RELEASE, string(&kernel_release())),
        (
            VERSION,
            string(concat!("unspool ", env!("CARGO_PKG_VERSION"))),
        ),
        (ARCH, string(std::env::consts::ARCH)),
        (CPU_COUNT, halves(&[possible as usize, cpus.len()])),
        (CPU_NAME, string(&cpu_name)),
        (CPU_ID, string(&cpu_id)),
        (
            COMMAND_LINE,
            [halves(&[2]), string("unspool"), string("record")].concat(),
        ),
        (EVENT_DESC, names),
    ];
    features.map(|(id, contents)| (id, contents.into())).into()
}

/// The first processor's name, and its id as perf spells it.
fn processor() -> (String, String) {
    // The kernel writes that file as it is read, and it is long where there are many processors.
    let mut text = String::new();
    let _ = File::open("/proc/cpuinfo").and_then(|file| file.take(1024).read_to_string(&mut text));
    let field = |name: &str| {
        let mut fields = text.lines().filter_map(|line| line.split_once(':'));
        Some(fields.find(|(key, _)| key.trim() == name)?.1.trim())
    };
    let x86: Option<Vec<_>> = ["vendor_id", "cpu family", "model", "stepping"]
        .into_iter()
        .map(field)
        .collect();
    let arm =
        || fs::read_to_string("/sys/devices/system/cpu/cpu0/regs/identification/midr_el1").ok();
    let id = x86
        .map(|parts| parts.join(","))
        .or_else(arm)
        .unwrap_or_default();
    (
        field("model name").unwrap_or_default().to_owned(),
        id.trim().to_owned(),
    )
}
