//! The handling of each record: it updates the session, is unwound if it is a sample, and is written to the file.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use unspool::{End, Options, Unwinder};
use unspool_perf::{DetachedSample, Sample, Session};

use super::attr::offset;
use super::binaries::Files;
use super::bpf::Copier;
use super::delay::Delay;
use super::events::Events;
use super::file::Store;
use super::records::{self, kind};
use super::ring::Batch;
use super::skipped::Tally;
use super::walk::Walker;
use super::{Error, Summary, synthesize, system};
use crate::process::sleepers::Sleeper;

/// Pages of mapped binaries count towards our RSS, so they are released periodically.
const SAMPLES_BETWEEN_RELEASES: u64 = 1 << 18;
/// As many frames as a record has room for.
const MAX_SLEEPER_DEPTH: usize = 8000;

pub type Each<'a> = &'a mut dyn FnMut(&Sample<'_>);

pub struct Pipeline {
    pub session: Session,
    pub files: Arc<Files>,
    pub copier: Option<Copier>,
    pub walker: Walker,
    pub store: Option<Store>,
    pub summary: Summary,
    /// By event id, the periods that the kernel leaves out of its samples.
    pub periods: HashMap<u64, u64>,
    /// The threads that were asleep at the start, and the time of that.
    pub sleepers: Option<(Vec<Sleeper>, u64)>,
    pub delay: Delay,
    /// If others have the events too, and are not wanted.
    pub only_thread: Option<u32>,
    pub throttles: u64,
    /// Of the first event.
    pub tally: Tally,
    /// How far the records have been handled.
    pub now: Instant,
}

fn detach(session: &mut Session, record: &[u8]) -> Option<DetachedSample> {
    let mut detached = None;
    let _ = session.feed_detached(record, |sample| detached = Some(sample));
    detached
}

impl Pipeline {
    pub fn add_batch(&mut self, batch: &Batch, each: Each<'_>) -> Result<(), Error> {
        self.now = batch.drained;
        for record in batch.records() {
            self.add_sleepers(records::time(record), each);
            self.end_delay(records::time(record), each);
            self.add(record, each);
        }
        self.add_sleepers(u64::MAX, each);
        self.end_delay(system::record_time(self.now), each);
        if let Some(copier) = &mut self.copier {
            copier.copies.end_round(self.now);
        }
        self.walker.end_round(self.now);
        let found = self.files.take_found();
        let store = self.store.as_mut();
        let result = store.map_or(Ok(()), |store| store.end_round(&found, self.now));
        self.files.roots.release(self.now);
        result
    }

    pub fn add(&mut self, record: &[u8], each: Each<'_>) {
        let (kind, pid) = (records::kind_and_size(record).0, records::pid(record));
        self.tally.add(record);
        match kind {
            kind::SAMPLE | kind::SWITCH
                if self
                    .only_thread
                    .is_some_and(|tid| tid != records::tid(record)) =>
            {
                return;
            }
            _ if self.delay.absorbs(record) => return,
            kind::SAMPLE => {
                return match self.periods.get(&records::word(record, offset::ID)) {
                    Some(&period) => self.add_sample(&records::with_period(record, period), each),
                    None => self.add_sample(record, each),
                };
            }
            _ if records::is_anonymous_data(record) => return,
            kind::MMAP2 => self.walker.note_mapping(pid),
            kind::FORK if records::tid(record) == pid => self.walker.forget(pid),
            kind::THROTTLE => self.throttles += 1,
            _ if records::is_exec(record) => self.walker.forget(pid),
            _ => {}
        }
        let record = &self.files.with_version(record);
        // The session counts a record that it cannot use, and warns of it.
        let _ = self.session.feed_detached(record, drop);
        if super::python::maps_interpreter(record) {
            self.walker.pythons.forget(pid);
        }
        if let Some(store) = &mut self.store {
            store.add(record);
        }
    }

    fn add_sample(&mut self, record: &[u8], each: Each<'_>) {
        let Some(mut sample) = detach(&mut self.session, record) else {
            return;
        };
        let (mut copy, mut control) = (None, None);
        if let (Some(copier), Some(registers)) = (&mut self.copier, sample.registers()) {
            let (cpu, time) = (records::half(record, offset::CPU), records::time(record));
            (copy, control) = (
                copier.copies.take(cpu, time, registers),
                Some(&*copier.control),
            );
        }
        if let Some(weight @ 2..) = copy.map(|copy| copy.weight()) {
            let record = records::with_weight(record, weight);
            sample = detach(&mut self.session, &record).unwrap_or(sample);
        }
        self.walker.complete(&mut sample, copy, control, self.now);
        self.deliver(&mut sample, each);
    }

    /// Synthesizes a sample and a switch-out for each thread that was asleep at the start, once the records reach that time.
    fn add_sleepers(&mut self, now: u64, each: Each<'_>) {
        let Some((sleepers, time)) = self.sleepers.take_if(|(_, time)| *time <= now) else {
            return;
        };
        let switches = self.delay.switch_id();
        let mut unwinder = Unwinder::with_options(Options::new().max_depth(MAX_SLEEPER_DEPTH));
        for sleeper in sleepers {
            let [record, switch] =
                synthesize::sleep(sleeper.pid, sleeper.tid, time, sleeper.pc(), switches);
            if let Some(mut sample) = detach(&mut self.session, &record) {
                let (space, binaries) = (sample.address_space(), self.session.binaries());
                let jvm = self
                    .walker
                    .jvms
                    .of([sleeper.pid, sleeper.tid], space, binaries);
                let control = self.copier.as_ref().map(|it| &*it.control);
                let python = self.walker.pythons.of_sleeper(&sample, binaries, control);
                let (trace, calls) =
                    sleeper.unwind(&mut unwinder, space, binaries, jvm, python.clone());
                sample.set_user_frames(trace.frames(), trace.end(), trace.end_address());
                if python.is_some() {
                    self.walker.pythons.add_calls(&mut sample, &calls);
                }
                self.deliver(&mut sample, each);
                self.add(&switch, each);
            }
        }
    }

    /// The same for the threads that were asleep at the end of the delay.
    fn end_delay(&mut self, now: u64, each: Each<'_>) {
        let Some((time, asleep)) = self.delay.finish(now) else {
            return;
        };
        for (tid, (pid, stack)) in asleep {
            let pc = stack.frames.first().map_or(0, |frame| frame.address());
            let [record, switch] = synthesize::sleep(pid, tid, time, pc, self.delay.switch_id());
            if let Some(mut sample) = detach(&mut self.session, &record) {
                sample.set_user_frames(&stack.frames, stack.end, stack.end_address);
                self.deliver(&mut sample, each);
                self.add(&switch, each);
            }
        }
    }

    fn deliver(&mut self, sample: &mut DetachedSample, each: Each<'_>) {
        let (pid, time) = (sample.pid() as u32, sample.time().unwrap_or(0));
        for piece in self.walker.jvms.new_names(pid, sample.address_space()) {
            if let (Some(store), Some(name)) = (&mut self.store, piece.name()) {
                store.name_code(pid, time, piece.range(), name);
            }
            self.session.add_code(sample, piece);
        }
        for piece in self.walker.pythons.new_names() {
            self.store
                .iter_mut()
                .for_each(|store| store.name_interpreted(piece));
            self.session.add_interpreted(sample, piece.clone());
        }
        let Some(sample) = sample.as_sample().filter(|_| !self.delay.holds(sample)) else {
            return;
        };
        self.summary.samples += 1;
        self.summary.stacks += u64::from(sample.end() != End::NoUserStack);
        self.summary.whole += u64::from(sample.end() == End::Root);
        if let Some(store) = &mut self.store {
            store.add_sample(&sample);
        }
        each(&sample);
        if self
            .summary
            .samples
            .is_multiple_of(SAMPLES_BETWEEN_RELEASES)
        {
            self.session.binaries().release_pages();
        }
    }

    pub fn finish(self, events: &Events, cpus: usize) -> Result<Summary, Error> {
        let [dropped, left_out, switches] = (self.copier.as_ref().map(|it| &it.control))
            .map_or([0; 3], |it| [it.lost(), it.left_out(), it.switches()]);
        let mut summary = self.summary;
        let tick = events.list[0].attr.tick();
        let lost = events
            .lost()
            .saturating_sub(tick.map_or(0, |tick| self.tally.merged(tick)));
        summary.lost = lost.max(self.session.stats().lost_records()) + dropped;
        if let (Some(_), Some(count), 0) =
            (&self.copier, events.count_in_kernel_too(), self.throttles)
        {
            let explained = summary.lost + left_out;
            summary.skipped = self.tally.skipped(count, cpus as u64, switches, explained);
            summary.lost += summary.skipped;
        }
        summary.warnings.extend((left_out > 500 + summary.samples / 4).then(|| {
            format!(
                "deep stacks were sampled less often so as not to slow the program. Their periods make \
                 up for the {left_out} samples that were not taken"
            )
        }));
        summary.warnings.extend((summary.skipped != 0).then(|| {
            format!(
                "the kernel dropped about {} of the samples, as it runs no BPF program of ours during a map \
                 operation of bpf(2) or another tracer's program",
                summary.skipped
            )
        }));
        // Where the rings have overflowed, that is what the user needs to hear.
        if summary.lost == summary.skipped {
            summary.warnings.extend(self.walker.warning(summary.stacks));
        }
        summary.warnings.extend(self.walker.pythons.warnings());
        if let Some(store) = self.store {
            summary
                .warnings
                .extend(store.finish(summary.lost, self.now)?);
        }
        let problems = self.session.binaries().problems();
        summary.warnings.extend(self.files.warnings(&problems));
        summary.warnings.extend((self.throttles != 0).then(|| {
            format!(
                "the kernel paused the sampling {} times to keep to kernel.perf_event_max_sample_rate, so \
                 busy moments have too few samples",
                self.throttles
            )
        }));
        Ok(summary)
    }
}
