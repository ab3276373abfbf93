//! Putting records in time order. Each CPU has a ring buffer, and perf drains them in turn.

use std::collections::VecDeque;

use super::store::Place;

/// Without round markers the queue would be the whole recording. Past this its older half goes on.
const MAX_QUEUED: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Order {
    waiting: Vec<(u64, Place)>,
    ready: VecDeque<Place>,
    highest: u64,
    highest_at_last_round: u64,
    /// The time of the last record that was let go.
    released: u64,
    bytes_in: u64,
    bytes_out: u64,
}

impl Order {
    /// Queues a record, or makes it ready if it has no time. Returns whether it came too late.
    #[inline]
    pub fn push(&mut self, place: Place, time: Option<u64>) -> bool {
        self.bytes_in += u64::from(place.size);
        let Some(time) = time else {
            self.ready.push_back(place);
            return false;
        };
        let is_late = time < self.released;
        self.highest = self.highest.max(time);
        self.waiting.push((time, place));
        if self.waiting.len() >= MAX_QUEUED {
            self.release_older_half();
        }
        is_late
    }

    /// A buffer can gain records just after it was drained, so a marker only covers the
    /// times seen before the previous one (`perf_event__process_finished_round`).
    pub fn finish_round(&mut self) {
        let limit = std::mem::replace(&mut self.highest_at_last_round, self.highest);
        self.release(|sorted| sorted.partition_point(|&(time, _)| time <= limit));
        // So that one damaged time does not spoil the order of all that follows.
        if self.waiting.is_empty() {
            self.highest = 0;
        }
    }

    pub fn release_older_half(&mut self) {
        if self.ready.is_empty() {
            self.release(|sorted| sorted.len().div_ceil(2));
        }
    }

    pub fn release_all(&mut self) {
        self.release(<[_]>::len);
    }

    fn release(&mut self, count: impl FnOnce(&[(u64, Place)]) -> usize) {
        self.waiting.sort_by_key(|&(time, _)| time);
        let count = count(&self.waiting);
        if let Some(&(time, _)) = self.waiting[..count].last() {
            self.released = time;
        }
        self.ready
            .extend(self.waiting.drain(..count).map(|(_, place)| place));
    }

    #[inline]
    pub fn peek(&self) -> Option<Place> {
        self.ready.front().copied()
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Place> {
        self.ready
            .pop_front()
            .inspect(|place| self.bytes_out += u64::from(place.size))
    }

    /// Whether more is ready than perf writes before its metadata is complete.
    pub fn has_many_ready(&self) -> bool {
        self.ready.len() > 256
    }

    /// How much of what was queued has been taken, from 0 to 1.
    pub fn share_done(&self) -> f64 {
        (self.bytes_out + 1) as f64 / (self.bytes_in + 1) as f64
    }
}
