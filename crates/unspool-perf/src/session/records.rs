//! What each kind of record does to a session.

use foldhash::HashMap;

use super::Session;
use super::deferred::{self, Held};
use super::tasks::Thread;
use crate::error::Cause;
use crate::wire::attr::{field, flag};
use crate::wire::sample::Fields;
use crate::wire::sideband::{Sideband, Task};
use crate::wire::{Cursor, Header, kind};

impl Session {
    /// Returns whether the record is a sample, whose stack `self.stack` now begins.
    #[inline]
    pub(super) fn apply(&mut self, record: &[u8]) -> Result<bool, Cause> {
        let header = Header::parse(record, self.events.endian)
            .filter(|header| (Header::SIZE..=record.len()).contains(&header.size));
        let header = header.ok_or(Cause::Damaged("a record has an impossible size"))?;
        let record = &record[..header.size];
        if header.kind == kind::SAMPLE {
            return self.apply_sample(record, header);
        }
        let cursor = Cursor::new(record, self.events.endian);
        if let Some(sleeps) = &mut self.sleeps {
            sleeps.note_time(self.events.time_of(record, header));
        }
        match Sideband::parse(cursor, header)
            .ok_or(Cause::Damaged("a record does not hold what its type needs"))?
        {
            Sideband::Mmap(mmap) => self.apply_mmap(&mmap)?,
            Sideband::Comm {
                task,
                name,
                is_exec,
            } => {
                if is_exec {
                    self.forget_stack(task.tid);
                    self.tasks.exec(task);
                }
                self.tasks.rename(task, name);
            }
            Sideband::Fork {
                task,
                parent,
                is_made_up,
            } => {
                self.forget_stack(task.tid);
                self.fork(
                    task,
                    parent,
                    !is_made_up,
                    self.events.time_of(record, header),
                );
            }
            Sideband::Exit(task) => {
                if let Some(sleeps) = &mut self.sleeps {
                    sleeps.exit(task.tid);
                }
                self.deferred.release(task.tid, None);
                self.tasks.keeps_exited = self.events.has_off_cpu;
                self.forget_stack(task.tid);
                self.tasks.exit(task);
            }
            Sideband::Switch {
                is_out,
                is_preempted,
            } => {
                if let Some(sleeps) = &mut self.sleeps
                    && let Some(tid) = self.events.tid_of(cursor, header)
                    && let Some(time) = self.events.time_of(record, header)
                    && let Some(woken) = sleeps.switch(tid, time, is_out, is_preempted)
                {
                    self.deferred.hold(woken);
                }
            }
            Sideband::Lost(count) => {
                self.stats.lost_records = self.stats.lost_records.saturating_add(count)
            }
            Sideband::LostSamples(count) => {
                self.stats.lost_samples = self.stats.lost_samples.saturating_add(count)
            }
            Sideband::KernelSymbol { range, name } => self.kernel_mut().set_symbol(range, name)?,
            Sideband::DeferredCallchain { cookie, chain } => {
                self.deferred.release(
                    self.events.tid_of(cursor, header).unwrap_or(-1),
                    Some((cookie, cursor.words(chain).collect())),
                );
            }
            Sideband::Other => {}
        }
        Ok(false)
    }

    fn forget_stack(&mut self, tid: i32) {
        if let Some(thread) = self.tasks.thread(tid) {
            self.walker.forget(thread.stack_id);
        }
    }

    fn apply_sample(&mut self, record: &[u8], header: Header) -> Result<bool, Cause> {
        let cursor = Cursor::new(record, self.events.endian);
        let event = self
            .events
            .of_record(cursor, header)
            .ok_or(Cause::Damaged("a sample is of no known event"))?;
        let is_short = || Cause::Damaged("a sample is shorter than its fields");
        let mut fields = Fields::parse(cursor, header, &event.attr).ok_or_else(is_short)?;
        if event.is_off_cpu && event.attr.has(field::RAW) {
            fields.read_off_cpu(cursor).ok_or_else(is_short)?;
        }
        self.stats.samples += 1;
        match fields.counters(cursor, &event.attr) {
            None => self.entries.push_back((event.index(), fields.period)),
            // A counter's period is how far it moved (perf's `deliver_sample_value`).
            Some(counters) => {
                let apply = |last_values: &mut HashMap<u64, u64>| {
                    for (id, value) in counters {
                        let Some(member) = self.events.index_of(id) else {
                            continue;
                        };
                        let last = last_values
                            .insert(id, value)
                            .filter(|&last| last <= value)
                            .unwrap_or(0);
                        self.entries
                            .extend((value != last).then_some((member, value - last)));
                    }
                };
                let (pid, tid) = (fields.pid, fields.tid);
                match event.attr.flag(flag::INHERIT) {
                    true => self.tasks.count(Task { pid, tid }, apply),
                    false => apply(&mut self.counters),
                }
            }
        }
        let (index, cookie) = (
            event.index(),
            deferred::cookie(cursor, &fields, &event.attr),
        );
        let mut is_sleep = false;
        if let Some(sleeps) = &mut self.sleeps {
            sleeps.note_time(fields.time);
            let wanted = self.events.of_sleeps();
            self.entries.retain(|&(event, _)| Some(event) == wanted);
            if self.entries.is_empty() {
                return Ok(false);
            }
            is_sleep = !event.is_off_cpu;
        }
        if cookie.is_none() && !is_sleep {
            self.begin_stack(record, fields, index, &[]);
            return Ok(true);
        }
        let layout = self
            .events
            .sched_switch
            .filter(|_| event.is_sched_switch() && !fields.raw.is_empty());
        let switch = layout.and_then(|layout| layout.read(cursor, fields.raw.start));
        let has_exited = self
            .tasks
            .thread(fields.tid)
            .is_some_and(Thread::has_exited);
        let held = Held {
            record: record.into(),
            fields,
            event: index,
            entries: std::mem::take(&mut self.entries),
            cookie,
            user_chain: [].into(),
            waits_for_cpu: false,
            slept: 0,
        };
        let held = match self.sleeps.as_mut().filter(|_| is_sleep) {
            Some(sleeps) => sleeps.leave(held, switch, has_exited),
            None => Some(held),
        };
        held.into_iter().for_each(|held| self.deferred.hold(held));
        Ok(false)
    }
}
