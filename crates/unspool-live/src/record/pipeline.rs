//! What becomes of each record: the session follows it, a sample is unwound, and the file gets both.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use unspool::End;
use unspool_perf::{Sample, Session};

use super::attr::offset;
use super::binaries::Files;
use super::bpf::Copier;
use super::file::Writer;
use super::records::{self, kind};
use super::ring::Batch;
use super::walk::Walker;
use super::{Error, Summary};

/// Pages of binaries that walks have read count as our memory, so they are let go now and then.
const SAMPLES_BETWEEN_RELEASES: u64 = 1 << 18;

pub struct Pipeline {
    pub session: Session,
    pub files: Arc<Files>,
    pub copier: Option<Copier>,
    pub walker: Walker,
    pub writer: Option<Writer>,
    pub summary: Summary,
}

impl Pipeline {
    pub fn add_batch(
        &mut self,
        batch: &Batch,
        each: &mut dyn FnMut(&Sample<'_>),
    ) -> Result<(), Error> {
        for record in batch.records() {
            self.add(record, batch.drained, each);
        }
        if let Some(copier) = &mut self.copier {
            copier.copies.end_round(batch.drained);
        }
        self.walker.end_round(batch.drained);
        self.files.release_roots(batch.drained);
        self.writer.as_mut().map_or(Ok(()), Writer::flush_if_due)
    }

    pub fn add(&mut self, record: &[u8], drained: Instant, each: &mut dyn FnMut(&Sample<'_>)) {
        let (kind, pid) = (records::kind_and_size(record).0, records::pid(record));
        match kind {
            kind::SAMPLE => return self.add_sample(record, drained, each),
            _ if records::is_anonymous_data(record) => return,
            kind::MMAP2 => self.walker.note_mapping(pid),
            kind::FORK if records::tid(record) == pid => self.walker.forget(pid),
            _ if records::is_exec(record) => self.walker.forget(pid),
            _ => {}
        }
        // The session counts a record that it cannot use, and warns of it.
        let _ = self.session.feed_detached(record, drop);
        if let Some(writer) = &mut self.writer {
            writer.buffer().extend_from_slice(record);
        }
    }

    fn add_sample(&mut self, record: &[u8], drained: Instant, each: &mut dyn FnMut(&Sample<'_>)) {
        let _ = self.session.feed_detached(record, |mut sample| {
            let (mut copy, mut control) = (None, None);
            if let (Some(copier), Some(registers)) = (&mut self.copier, sample.registers()) {
                let (cpu, time) = (
                    records::half(record, offset::CPU),
                    records::word(record, offset::TIME),
                );
                (copy, control) = (
                    copier.copies.take(cpu, time, registers),
                    Some(&*copier.control),
                );
            }
            self.walker.complete(&mut sample, copy, control, drained);
            let Some(sample) = sample.as_sample() else {
                return;
            };
            self.summary.samples += 1;
            self.summary.stacks += u64::from(sample.end() != End::NoUserStack);
            self.summary.whole += u64::from(sample.end() == End::Root);
            if let Some(writer) = &mut self.writer {
                sample.write_with_chain(writer.buffer());
            }
            each(&sample);
        });
        if self.summary.samples % SAMPLES_BETWEEN_RELEASES == SAMPLES_BETWEEN_RELEASES - 1 {
            self.session.binaries().release_pages();
        }
    }

    /// `lost` is what perf's rings lost, if the kernel says.
    pub fn finish(mut self, lost: u64, cache: Option<&Path>) -> Result<Summary, Error> {
        let dropped = self
            .copier
            .as_ref()
            .map_or(0, |copier| copier.control.lost());
        let mut summary = self.summary;
        summary.lost = lost.max(self.session.stats().lost_records()) + dropped;
        let problems = self.session.binaries().problems();
        summary
            .warnings
            .extend(problems.iter().map(ToString::to_string));

        let Some(mut writer) = self.writer.take() else {
            return Ok(summary);
        };
        if summary.lost != 0 {
            let id = self.session.events()[0].ids()[0];
            writer
                .buffer()
                .extend(records::lost_samples(summary.lost, id));
        }
        let found = self.files.take_found();
        for file in found.iter().filter(|file| !file.is_recorded) {
            writer.add_build_id(&file.path, &file.id, records::USER);
        }
        writer.finish()?;
        for (file, cache) in found.iter().zip(cache.into_iter().cycle()) {
            if let Err(error) = file.keep_if_gone(cache) {
                let (path, cache) = (String::from_utf8_lossy(&file.path), cache.display());
                summary.warnings.push(format!(
                    "{path} may get no names: cannot copy it to {cache}: {error}"
                ));
            }
        }
        Ok(summary)
    }
}
