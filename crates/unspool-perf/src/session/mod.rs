//! Raw records in, samples out.

mod deferred;
mod generated;
mod mappings;
mod records;
mod sleeps;
mod stack;
mod tasks;

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use foldhash::HashMap;
use unspool::{Arch, CodeAddress, Frame, Method, Options};
use unspool_elf::Binaries;

use self::deferred::{Deferred, Held};
use self::sleeps::{CPU_WAIT, Sleeps};
use self::tasks::Tasks;
use crate::error::Cause;
use crate::event::Events;
use crate::machine::Machine;
use crate::sample::Stack;
use crate::state::files::Files;
use crate::state::image::Image;
use crate::state::interpreted::Interpreted;
use crate::wire::Header;
use crate::{DetachedSample, Error, Event, Kernel, Sample, Stats, Walker, Warning};

/// Follows the processes that perf records describe, and unwinds their samples.
///
/// Tell it of each event, then [`feed`](Self::feed) it every record in time order. Open the events
/// with `mmap`, `mmap2`, `comm`, `comm_exec`, `task` and `sample_id_all` set, so that the kernel
/// reports what it needs. It opens a binary when a stack first reaches it.
pub struct Session {
    pub(crate) events: Events,
    pub(crate) files: Files,
    /// Shared with the samples that were detached.
    kernel: Arc<Kernel>,
    pub(crate) interpreted: Arc<Interpreted>,
    pub(crate) machine: Option<Machine>,
    pub(crate) stats: Stats,
    tasks: Tasks,
    jits: crate::jit::Jits,
    walker: Walker,
    /// The last value of each counter that is not inherited, by id.
    counters: HashMap<u64, u64>,
    deferred: Deferred,
    /// Present if only sleeps are given out.
    sleeps: Option<Sleeps>,
    /// The latest sample, and the events and periods under which it has yet to be given out.
    pub(crate) stack: Stack,
    entries: VecDeque<(usize, u64)>,
    entry: (usize, u64),
    /// The latest sample's record, if it is one that was held back.
    held: Option<Held>,
    no_image: Image,
    first_skipped: Option<String>,
    arch_warning: Option<Warning>,
}

impl Session {
    /// A session that takes its files from `binaries`.
    pub fn new(binaries: Binaries) -> Self {
        Self {
            events: Events::new(),
            files: Files::new(binaries.clone()),
            kernel: Arc::default(),
            interpreted: Arc::default(),
            machine: None,
            stats: Stats::default(),
            tasks: Tasks::default(),
            jits: Default::default(),
            walker: Walker::new(binaries, Options::new(), false),
            counters: HashMap::default(),
            deferred: Deferred::default(),
            sleeps: None,
            stack: Stack::new(),
            entries: VecDeque::new(),
            entry: (0, 0),
            held: None,
            no_image: Image::default(),
            first_skipped: None,
            arch_warning: None,
        }
    }

    /// Walks with these options.
    #[must_use]
    pub fn with_options(mut self, options: Options) -> Self {
        self.walker = Walker::new(self.binaries().clone(), options, self.walker.stitches());
        self
    }

    /// Whether to complete a stack that is deeper than its snapshot from earlier samples of its
    /// thread, as a [`Stitcher`](unspool::Stitcher) does. It is off by default.
    #[must_use]
    pub fn with_stitching(mut self, stitch: bool) -> Self {
        self.walker = Walker::new(self.binaries().clone(), self.walker.options, stitch);
        self
    }

    /// Whether to give only the stacks with which threads went to sleep, each with the nanoseconds
    /// until its thread ran again as its [period](Sample::period). It is off by default.
    ///
    /// The stacks are those of the event `context-switches` or `sched:sched_switch`. A sleep ends at a
    /// `PERF_RECORD_SWITCH`, so set `context_switch` in the attributes; its sample is given then, or by
    /// [`finish`](Self::finish). A `Recording` also takes the ends from
    /// `sched:sched_switch`, and gives the samples of `perf record --off-cpu` as they are.
    #[must_use]
    pub fn with_off_cpu(mut self, off_cpu: bool) -> Self {
        self.sleeps = off_cpu.then(Sleeps::default);
        self
    }

    /// After [`with_off_cpu`](Self::with_off_cpu): whether to give the stacks of threads that were preempted
    /// too. Each gets one more innermost frame, a [kernel symbol](crate::Region::KernelSymbol) named
    /// `[waiting for a CPU]`. It is off by default.
    #[must_use]
    pub fn with_cpu_waits(mut self, cpu_waits: bool) -> Self {
        if let Some(sleeps) = &mut self.sleeps {
            sleeps.counts_cpu_waits = cpu_waits;
            let (address, name) = CPU_WAIT;
            // The table of symbols is still empty, so there is room.
            let _ = self
                .kernel_mut()
                .set_symbol(address..address + 1, Some(name));
        }
        self
    }

    /// Names the recorded machine's architecture. Without it the mapped binaries tell, and a
    /// recording's own header comes before both. Each sample says whether it is 32-bit or 64-bit.
    #[must_use]
    pub fn with_arch(mut self, arch: Arch) -> Self {
        self.machine = Some(Machine::of(arch));
        self
    }

    /// Gives `uname -r` of the recorded machine. If it is this machine's, our own vdso stands in
    /// for that of the sampled processes.
    #[must_use]
    pub fn with_kernel_release(mut self, release: impl Into<String>) -> Self {
        self.kernel_mut().release = Some(release.into());
        self
    }

    /// Adds an event by the bytes of its `perf_event_attr` and the ids (`PERF_EVENT_IOC_ID`) of its
    /// file descriptors, and gives its [index](Event::index). A lone event needs no ids.
    ///
    /// # Errors
    ///
    /// If the attributes are damaged, or ask for fields that this version does not know.
    pub fn add_event(&mut self, attr: &[u8], ids: &[u64]) -> Result<usize, Error> {
        self.events
            .add(attr, ids.iter().copied())
            .map_err(Cause::unnamed)
    }

    /// The time of a record, by which those of several ring buffers are put in order. A record
    /// that has none should be fed at once.
    pub fn time_of(&self, record: &[u8]) -> Option<u64> {
        self.events
            .time_of(record, Header::parse(record, self.events.endian)?)
    }

    /// Takes one record, which starts with its `perf_event_header`, and calls `each` with the
    /// samples that it gives.
    ///
    /// A sample record gives one, or in a `:S` group one for each member whose counter moved. One
    /// whose user chain the kernel deferred is given when that chain comes.
    ///
    /// # Errors
    ///
    /// If the record is damaged or of no known event. It is counted, and the session can go on.
    pub fn feed(&mut self, record: &[u8], mut each: impl FnMut(&Sample<'_>)) -> Result<(), Error> {
        self.accept(record).map_err(Cause::unnamed)?;
        while self.advance() {
            each(&self.sample(record));
        }
        Ok(())
    }

    /// As [`feed`](Self::feed), but leaves the walk to a [`Walker`], which may be on another thread.
    ///
    /// # Errors
    ///
    /// As for `feed`.
    pub fn feed_detached(
        &mut self,
        record: &[u8],
        mut each: impl FnMut(DetachedSample),
    ) -> Result<(), Error> {
        self.track(record).map_err(Cause::unnamed)?;
        while self.advance_unwalked() {
            each(self.detach(record));
        }
        Ok(())
    }

    /// A walker for this session's detached samples, with its binaries, options and stitching.
    pub fn walker(&self) -> Walker {
        let options = self.walker.options.clone();
        Walker::new(self.binaries().clone(), options, self.walker.stitches())
    }

    /// Gives the samples that still wait for a deferred chain, with their kernel frames only, and
    /// those of the threads that still [sleep](Self::with_off_cpu).
    pub fn finish(&mut self, mut each: impl FnMut(&Sample<'_>)) {
        self.release_deferred();
        while self.advance() {
            each(&self.sample(&[]));
        }
    }

    /// The code from a runtime address of a process or the kernel onwards, as of the last record. It is
    /// empty where neither a binary nor kcore has it.
    pub fn code(&self, pid: i32, address: u64) -> &[u8] {
        let code = self
            .tasks
            .process(pid)
            .and_then(|process| process.image.code(address));
        code.unwrap_or_else(|| self.kernel.code(address))
    }

    /// The events, in the order in which they were added.
    pub fn events(&self) -> &[Event] {
        &self.events.list
    }

    /// The event that `unspool record --off-cpu` or perf's option of that name added to the profile's
    /// own. Its samples are for [`with_off_cpu`](Self::with_off_cpu), and not for the profile.
    pub fn off_cpu_event(&self) -> Option<&Event> {
        self.events.beside_profile()
    }

    /// What is known of the kernel.
    pub fn kernel(&self) -> &Kernel {
        &self.kernel
    }

    /// The binaries, whose [`problems`](Binaries::problems) say which could not be used.
    pub fn binaries(&self) -> &Binaries {
        &self.files.binaries
    }

    /// Counts over the records so far.
    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    /// What makes the samples so far incomplete or less certain.
    pub fn warnings(&self) -> Vec<Warning> {
        let stats = &self.stats;
        let some = |count: u64| (count != 0).then_some(count);
        let warnings = [
            some(stats.lost_records()).map(|count| Warning::Lost { count }),
            self.first_skipped.clone().map(|reason| Warning::Skipped {
                count: stats.skipped_records,
                reason,
            }),
            some(stats.late_records).map(|count| Warning::Late { count }),
            self.arch_warning.clone(),
            self.files
                .replaced
                .clone()
                .map(|path| Warning::Replaced { path }),
            some(self.tasks.forgotten).map(|count| Warning::ThreadsForgotten { count }),
            some(self.sleeps.as_ref().map_or(0, |sleeps| sleeps.unended))
                .map(|count| Warning::SleepsUnended { count }),
        ];
        let warnings = warnings.into_iter().flatten();
        warnings.chain(self.jits.warnings()).collect()
    }

    pub(crate) fn kernel_mut(&mut self) -> &mut Kernel {
        Arc::make_mut(&mut self.kernel)
    }

    /// Applies a record, and walks it if it is a sample. [`advance`](Self::advance) then steps
    /// through the samples that it gave.
    pub(crate) fn accept(&mut self, record: &[u8]) -> Result<(), Cause> {
        if self.track(record)? {
            self.walk(record);
        }
        Ok(())
    }

    /// `record` is the last one accepted.
    #[inline]
    fn walk(&mut self, record: &[u8]) {
        let record = self.held.as_ref().map_or(record, |held| &held.record);
        let image = self
            .tasks
            .image(self.stack.fields.pid, self.stack.is_before_exec);
        self.walker
            .complete(&mut self.stack, image.unwrap_or(&self.no_image), record);
    }

    /// The same without the walk. Returns whether the record is a sample that is ready for one.
    pub(crate) fn track(&mut self, record: &[u8]) -> Result<bool, Cause> {
        if self.files.has_too_many_open() {
            self.close_binaries();
        }
        self.entries.clear();
        self.held = None;
        self.apply(record)
            .inspect_err(|cause| self.count_skipped(cause))
    }

    pub(crate) fn count_skipped(&mut self, cause: &Cause) {
        self.stats.skipped_records += 1;
        self.first_skipped.get_or_insert_with(|| cause.to_string());
    }

    pub(crate) fn release_deferred(&mut self) {
        let end = self.files.kept.as_ref().and_then(|kept| kept.end_time());
        for held in self.sleeps.iter_mut().flat_map(|it| it.finish(end)) {
            self.deferred.hold(held);
        }
        self.deferred.release_all();
    }

    /// Moves to the next sample that is ready, if there is one.
    #[inline]
    pub(crate) fn advance(&mut self) -> bool {
        let takes_held = self.entries.is_empty();
        let is_ready = self.advance_unwalked();
        if is_ready && takes_held {
            self.walk(&[]);
        }
        is_ready
    }

    /// The same, but a sample that was held back is not walked.
    pub(crate) fn advance_unwalked(&mut self) -> bool {
        if self.entries.is_empty()
            && let Some(mut held) = self.deferred.next_released()
        {
            self.entries = std::mem::take(&mut held.entries);
            self.begin_stack(
                &held.record,
                held.fields.clone(),
                held.event,
                &held.user_chain,
            );
            self.stack.slept = held.slept;
            if held.waits_for_cpu {
                let frame = Frame::new(CodeAddress::Exact(CPU_WAIT.0), Method::Recorded);
                self.stack.frames.insert(0, frame);
                self.stack.kernel_depth += 1;
            }
            self.held = Some(held);
        }
        self.entries
            .pop_front()
            .map(|entry| self.entry = entry)
            .is_some()
    }

    /// The sample that [`advance`](Self::advance) moved to. `record` is the last one accepted.
    #[inline]
    pub(crate) fn sample<'a>(&'a self, record: &'a [u8]) -> Sample<'a> {
        let image = self
            .tasks
            .image(self.stack.fields.pid, self.stack.is_before_exec);
        let [comm, process_comm] = self.comms().map(|comm| comm.map_or(&[][..], |comm| comm));
        Sample {
            record: self.held.as_ref().map_or(record, |held| &held.record),
            stack: &self.stack,
            event: &self.events.list[self.entry.0],
            period: self.entry.1,
            comm,
            process_comm,
            image: image.unwrap_or(&self.no_image),
            kernel: &self.kernel,
            interpreted: &self.interpreted,
            after_loss: self.stats.lost_records != 0,
        }
    }

    /// The names of that sample's thread and of its process.
    #[inline]
    fn comms(&self) -> [Option<&Arc<[u8]>>; 2] {
        let (pid, tid) = (self.stack.fields.pid, self.stack.fields.tid);
        let comm = |tid| self.tasks.thread(tid).map(|thread| &thread.comm);
        let own = comm(tid);
        [own, (pid != tid).then(|| comm(pid)).flatten().or(own)]
    }

    /// Takes that sample out, together with the other members of its `:S` group.
    pub(crate) fn detach(&mut self, record: &[u8]) -> DetachedSample {
        let entries = [self.entry]
            .into_iter()
            .chain(self.entries.drain(..))
            .collect();
        let sample = self.sample(record);
        DetachedSample {
            record: sample.record.into(),
            stack: self.stack.clone(),
            events: self.events.list.clone(),
            entries,
            comms: self.comms().map(Option::<&_>::cloned),
            image: sample.image.clone(),
            kernel: self.kernel.clone(),
            interpreted: self.interpreted.clone(),
            after_loss: sample.after_loss,
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("stats", &self.stats)
            .finish_non_exhaustive()
    }
}
