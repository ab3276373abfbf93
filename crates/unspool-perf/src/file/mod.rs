//! The `perf.data` container, after `tools/perf/Documentation/perf.data-file-format.txt`.

mod chain;
mod header;
#[cfg(feature = "zstd")]
mod inflate;
mod inject;
mod mapped;
mod metadata;
mod open;
mod order;
mod pool;
mod recorder;
mod source;
mod store;
mod tail;
#[cfg(test)]
mod tests;
mod writer;

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use unspool_elf::internal::{CHANGED, with_sigbus_unblocked};

use self::metadata::Metadata;
use self::order::Order;
pub use self::recorder::Writer;
use self::source::Source;
use self::store::{Place, Store};
use crate::error::Cause;
use crate::wire::{Cursor, Header, kept, kind};
use crate::{DetachedSample, Error, Sample, Session, Warning};

/// The records read from one file of a directory before the one furthest behind is chosen again.
const BATCH: usize = 64;
/// After this many bytes of records, the pages of large binaries that their stacks touched may go.
const RELEASE_INTERVAL: usize = 8 << 20;
/// They stay while the process has less than this resident, since faulting them in again is slow.
const RESIDENT_KIB: u64 = 112 << 10;

/// What `perf record` wrote: a file, a directory or a pipe, read in time order.
///
/// A file is mapped and its stacks are walked in place. If another process truncates or overwrites it meanwhile,
/// the samples end with an error. See [`ElfFile::open`](unspool_elf::ElfFile::open) for the signal handler that this takes.
pub struct Recording {
    name: String,
    session: Session,
    store: Store,
    /// Those that have records left.
    sources: Vec<Source>,
    /// Round markers only say something about the file that holds them.
    trusts_rounds: bool,
    order: Order,
    /// Where in the first file the records lie that [`tail`] has already dealt with.
    tail: Range<usize>,
    metadata: Metadata,
    /// The record that was last given to the session.
    current: Option<Place>,
    /// Reported once all that came before it has been given out.
    failure: Option<Cause>,
    /// Whether it has been reported that a file was overwritten.
    has_changed: bool,
    warnings: Vec<Warning>,
    kallsyms: Option<PathBuf>,
    size: Option<u64>,
    bytes_of_ended_sources: u64,
    bytes_since_release: usize,
}

impl Recording {
    /// The next sample in time order, or `None` at the end.
    ///
    /// A `:S` record gives one for each member whose counter moved. Look at the
    /// [`warnings`](Self::warnings) afterwards: they tell of all that was left out.
    ///
    /// # Errors
    ///
    /// If the rest cannot be read. All the samples before that point come first.
    pub fn next_sample(&mut self) -> Result<Option<Sample<'_>>, Error> {
        // The session counts what it refuses, and that becomes a warning.
        let accept = |session: &mut Session, record: &[u8]| drop(session.accept(record));
        let found = with_sigbus_unblocked(|| self.advance(accept, Session::advance))?;
        let record = self
            .current
            .map_or(&[][..], |place| self.store.bytes(place));
        Ok(found.then(|| self.session.sample(record)))
    }

    /// As [`next_sample`](Self::next_sample), but leaves the walk to a [`Walker`](crate::Walker),
    /// which may be on another thread.
    ///
    /// # Errors
    ///
    /// As for `next_sample`.
    pub fn next_detached(&mut self) -> Result<Option<DetachedSample>, Error> {
        with_sigbus_unblocked(|| {
            let track = |session: &mut Session, record: &[u8]| drop(session.track(record));
            let found = self.advance(track, Session::advance_unwalked)?;
            let record = self
                .current
                .map_or(&[][..], |place| self.store.bytes(place));
            Ok(found.then(|| self.session.detach(record)))
        })
    }

    /// The session, with the events, the kernel and the counts so far.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// What makes the samples so far incomplete or less certain, the session's warnings included.
    pub fn warnings(&self) -> Vec<Warning> {
        let mut warnings = [self.warnings.clone(), self.session.warnings()].concat();
        // An overwritten file looks truncated and damaged, but the error has given the true cause.
        warnings.retain(|it| {
            !self.has_changed || !matches!(it, Warning::Cut | Warning::Skipped { .. })
        });
        warnings
    }

    /// About how many bytes have been dealt with, and how many there are unless it is a pipe.
    pub fn progress(&self) -> (u64, Option<u64>) {
        let read =
            self.bytes_of_ended_sources + self.sources.iter().map(Source::bytes_read).sum::<u64>();
        ((read as f64 * self.order.share_done()) as u64, self.size)
    }

    /// The times of the first and the last sample, where perf has noted them. It does when it makes
    /// the table of build ids, or with `--timestamp-boundary`.
    pub fn time_span(&self) -> Option<(u64, u64)> {
        let mut features = self.metadata.features.iter();
        let (_, times) = features.find(|(id, _)| *id == metadata::SAMPLE_TIME)?;
        let mut times = Cursor::new(times, self.session.events.endian);
        times
            .u64()
            .zip(times.u64())
            .filter(|&(first, last)| first != 0 && first <= last)
    }

    /// Whether `unspool record` made it, so that perf's options are no advice for its user.
    pub fn is_by_unspool(&self) -> bool {
        self.session.files.kept.is_some()
    }

    /// The copy of `/proc/kallsyms` in a recording made with `--kcore`.
    pub fn kallsyms_path(&self) -> Option<&Path> {
        self.kallsyms.as_deref()
    }

    /// Applies records until the session has a sample ready. Returns false at the end.
    fn advance(
        &mut self,
        apply: impl Fn(&mut Session, &[u8]),
        advance: impl Fn(&mut Session) -> bool,
    ) -> Result<bool, Error> {
        if self.has_changed {
            return Ok(false);
        }
        while !advance(&mut self.session) {
            let next = self.next_record();
            if let Some(place) = next.map_err(|cause| cause.named(&self.name))? {
                apply(&mut self.session, self.store.bytes(place));
                continue;
            }
            self.check_unchanged(None)?;
            self.session.release_deferred();
            if advance(&mut self.session) {
                break;
            }
            let failure = self.failure.take();
            return failure.map_or(Ok(false), |cause| Err(cause.named(&self.name)));
        }
        // The sample may have been walked through bytes that were no longer its own.
        if let Some(place) = self.current.filter(|place| !place.is_pooled) {
            self.check_unchanged(Some(place.holder))?;
        }
        Ok(true)
    }

    /// Fails, and leaves nothing more to read, if this file or else any has changed.
    #[inline]
    fn check_unchanged(&mut self, file: Option<u32>) -> Result<(), Error> {
        if !self.store.mapped.has_changed(file) {
            return Ok(());
        }
        self.has_changed = true;

        Err(Cause::Damaged(CHANGED).named(&self.name))
    }

    /// Makes the next record in time order the current one, whose bytes the store then has.
    fn next_record(&mut self) -> Result<Option<Place>, Cause> {
        if let Some(place) = self.current.take() {
            self.store.release(place);
        }
        while self.order.peek().is_none() && !self.sources.is_empty() {
            self.read_ahead();
        }
        self.current = self.order.pop();
        if let Some(place) = self.current {
            self.store.load(place)?;
            self.bytes_since_release += usize::from(place.size);
        }
        if self.bytes_since_release > RELEASE_INTERVAL {
            self.bytes_since_release = 0;
            if resident_kib().is_none_or(|resident| resident > RESIDENT_KIB) {
                self.session.binaries().release_pages();
            }
        }
        if let Some(next) = self.order.peek() {
            self.store.prefetch(next);
        }
        Ok(self.current)
    }

    /// Queues some records of the source that is furthest behind, up to the first that is ready.
    fn read_ahead(&mut self) {
        let Some(index) = (0..self.sources.len()).min_by_key(|&index| self.sources[index].time)
        else {
            return;
        };
        for _ in 0..BATCH {
            match self.queue_next(index) {
                Ok(true) if self.order.peek().is_none() => continue,
                Ok(true) => return,
                Ok(false) => {}
                Err(cause) => self.failure = self.failure.take().or(Some(cause)),
            }
            let source = self.sources.remove(index);
            self.bytes_of_ended_sources += source.bytes_read();
            if source.is_cut() {
                self.warn(Warning::Cut);
            }
            if self.sources.is_empty() {
                self.order.release_all();
            }
            return;
        }
    }

    /// Returns false at the end of the source.
    fn queue_next(&mut self, index: usize) -> Result<bool, Cause> {
        let source = &mut self.sources[index];
        let Some((place, header)) = source.next(&mut self.store)? else {
            return Ok(false);
        };
        if header.kind >= kind::FIRST_OF_TOOL && !self.take_tool_record(index, place, header)? {
            return Ok(true);
        }
        if self.session.events().is_empty() && header.kind == kind::SAMPLE {
            return Err(Cause::Damaged("a sample comes before any event"));
        }
        let time = self.session.events.time_of(self.store.bytes(place), header);
        if time.is_none()
            && self.tail.contains(&place.offset)
            && !place.is_pooled
            && place.holder == 0
            && tail::is_description(header)
        {
            return Ok(true);
        }
        self.store.hold(place);
        self.session.stats.late_records += u64::from(self.order.push(place, time));
        if let Some(time) = time {
            self.sources[index].time = time;
        }
        if self.store.is_full() {
            self.order.release_older_half();
        }
        Ok(true)
    }

    /// Acts on one of the perf tool's own records, and says whether it should still be queued.
    fn take_tool_record(
        &mut self,
        index: usize,
        place: Place,
        header: Header,
    ) -> Result<bool, Cause> {
        let record =
            Cursor::new(self.store.bytes(place), self.session.events.endian).at(Header::SIZE);
        let source = &mut self.sources[index];
        let no_length = Cause::Damaged("a record lacks the length of the data that follows it");
        match header.kind {
            kind::FINISHED_ROUND
                if header.size > Header::SIZE && kept::part_in_pipe(record.rest()).is_some() =>
            {
                return self.metadata.take_record(record, header, &mut self.session);
            }
            kind::FINISHED_ROUND if self.trusts_rounds => self.order.finish_round(),
            kind::FINISHED_ROUND => {}
            kind::AUXTRACE_INFO => self.warn(Warning::TraceNotDecoded),
            kind::AUXTRACE => {
                let length = { record }.u64().ok_or(no_length)?;
                source.read_payload(&mut self.store, length, None)?;
                self.warn(Warning::TraceNotDecoded);
            }
            kind::TRACING_DATA => {
                let length = { record }.u32().ok_or(no_length)?;
                self.metadata.reserve(length as usize)?;
                let mut data = Vec::new();
                source.read_payload(&mut self.store, length.into(), Some(&mut data))?;
                self.metadata
                    .add_feature(metadata::TRACING_DATA, data.into(), &mut self.session);
            }
            _ => return self.metadata.take_record(record, header, &mut self.session),
        }
        Ok(false)
    }

    fn warn(&mut self, warning: Warning) {
        let is_implied = warning == Warning::Cut && self.warnings.contains(&Warning::Unfinished);
        if !is_implied && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }
}

impl fmt::Debug for Recording {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recording")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

/// The size of this process in memory, where Linux tells it.
fn resident_kib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status
        .split_once("VmRSS:")?
        .1
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}
