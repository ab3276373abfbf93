//! One thread during a capture: how it is copied, and whether it is copied again.

use std::io;
use std::time::Duration;

use unspool::{End, OwnedTrace};

use super::asleep::{self, Sleep};
use super::copy::{Copied, Plan};
use super::procfs::{self, Maps};
use super::stop;

/// How often one thread is copied. From a cgo call to its goroutine, each pointer takes one.
const MAX_COPIES: usize = 10;
/// During an exec a process has no threads that live, or seems to refuse. So does a thread that another
/// tool is tracing for a moment. So a failure is retried this many times.
const MAX_FAILURES: u32 = 6;
/// The pause after the first failure. Each further one doubles it.
const FIRST_PAUSE: Duration = Duration::from_millis(2);

/// A thread whose stack is still to be found.
pub(super) struct Pending {
    pub tid: u32,
    /// At its last copy.
    pub state: char,
    /// Where it was last seen not to run, and in which state. A stop wakes it, and it may not be back by the next.
    sleep: Option<(Sleep, char)>,
    pub plan: Plan,
    /// Whether reading it asleep gave an incomplete stack.
    needs_stop: bool,
    copies: usize,
    pub retries: Retries,
}

/// What a walk of a thread's copy gave.
pub(super) struct Walked {
    pub trace: OwnedTrace,
    /// The mappings that it used may not be those of the copy's instant, as while a program is being loaded.
    pub is_out_of_step: bool,
    /// Another copy may give the frames or the names of a JVM or an interpreter that this one lacks.
    pub lacks_names: bool,
}

/// What becomes of a trace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Whole,
    /// It is incomplete, and no further copy would help.
    Last,
    /// The thread is copied again. The trace is the result if the thread ends first.
    Provisional,
    /// The thread is copied again, and the trace must not be the result.
    Discarded,
}

impl Pending {
    pub fn new(tid: u32, plan: Plan) -> Self {
        Self {
            tid,
            state: 'R',
            sleep: None,
            plan,
            needs_stop: false,
            copies: 0,
            retries: Retries::default(),
        }
    }

    /// `None` if the thread has ended.
    pub fn copy(&mut self, maps: &Maps) -> io::Result<Option<Copied>> {
        let [state, tracer] =
            procfs::statuses(self.tid, ["State", "TracerPid"]).unwrap_or_default();
        let state = state.chars().next().unwrap_or('R');
        if !self.needs_stop
            && tracer == "0"
            && let Some(copy) = asleep::copy(self.tid, &self.plan, maps)
        {
            self.state = copy.asleep_in.unwrap_or(state);
            return Ok(Some(copy));
        }
        self.needs_stop = true;
        let sleep = Sleep::of(self.tid);
        let is_sleep_known = sleep.is_ok();
        if let (Ok(Some(sleep)), true) = (sleep, state != 'R') {
            self.sleep = Some((sleep, state));
        }
        let Some(copy) = stop::copy_thread(self.tid, &self.plan, maps)? else {
            return Ok(None);
        };
        self.state = copy.asleep_in.unwrap_or(match &self.sleep {
            Some((sleep, state)) if sleep.is_at(&copy.registers) => *state,
            _ if is_sleep_known => 'R',
            _ if self.copies == 0 => state,
            _ => self.state,
        });
        Ok(Some(copy))
    }

    /// Judges the walk of a copy, and plans the next. `has_changed` says that `maps` may differ from those before the copy.
    pub fn judge(
        &mut self,
        walked: &Walked,
        copy: &Copied,
        maps: &Maps,
        has_changed: bool,
    ) -> Verdict {
        let (end, is_amiss) = (
            walked.trace.end(),
            walked.lacks_names || walked.is_out_of_step,
        );
        if matches!(end, End::Root | End::DepthLimit) && !is_amiss {
            return Verdict::Whole;
        }
        self.copies += 1;
        let may_lack_code = has_changed && copy.maps.is_none();
        let can_improve = self.plan.extend(copy, maps) || may_lack_code || is_amiss;
        if self.copies == MAX_COPIES || self.needs_stop && !can_improve {
            return Verdict::Last;
        }
        self.plan.reads_maps |= walked.is_out_of_step || self.copies + 1 == MAX_COPIES;
        self.needs_stop |= !can_improve || self.copies > MAX_COPIES / 2;
        match end == End::Unmapped || walked.is_out_of_step {
            true => Verdict::Discarded,
            false => Verdict::Provisional,
        }
    }
}

/// Counts the failures of one thread, or of a whole capture.
#[derive(Default)]
pub(super) struct Retries(u32);

impl Retries {
    /// How long to wait before another try, if there is to be one.
    pub fn pause_after(&mut self, error: &io::Error) -> Option<Duration> {
        self.0 += 1;
        let may_pass = self.0 < MAX_FAILURES && error.kind() != io::ErrorKind::TimedOut;
        may_pass.then(|| FIRST_PAUSE * (1 << (self.0 - 1)))
    }
}
