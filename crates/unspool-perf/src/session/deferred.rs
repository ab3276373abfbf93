//! Samples whose user chain the kernel writes later, when the thread returns to user space.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use crate::wire::Cursor;
use crate::wire::attr::{Attr, field};
use crate::wire::sample::{Fields, context};

/// A chain may never come. Past this, all the samples that wait go without theirs.
const MAX_HELD_BYTES: usize = 32 << 20;

#[derive(Debug)]
pub struct Held {
    pub record: Box<[u8]>,
    pub fields: Fields,
    pub event: usize,
    pub entries: VecDeque<(usize, u64)>,
    /// That of the chain that it waits for.
    pub cookie: Option<u64>,
    pub user_chain: Arc<[u64]>,
    /// Whether its thread was preempted, and did not go to sleep.
    pub waits_for_cpu: bool,
    /// The nanoseconds until its thread ran again, if it is a sleep that has ended.
    pub slept: u64,
}

#[derive(Debug, Default)]
pub struct Deferred {
    by_thread: HashMap<i32, Vec<Held>>,
    bytes: usize,
    released: VecDeque<Held>,
}

/// The cookie of a sample that has to wait. One with a snapshot has no need to.
#[inline]
pub fn cookie(record: Cursor<'_>, fields: &Fields, attr: &Attr) -> Option<u64> {
    if attr.has(field::STACK_USER) {
        return None;
    }
    let last_two = fields
        .callchain
        .end
        .saturating_sub(16)
        .max(fields.callchain.start);
    let mut words = record.words(last_two..fields.callchain.end);
    words
        .next()
        .filter(|&marker| marker == context::USER_DEFERRED)
        .and(words.next())
}

impl Held {
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.record.len() + 16 * self.entries.capacity()
    }
}

impl Deferred {
    /// A sample that waits for no chain is released at once.
    pub fn hold(&mut self, held: Held) {
        if held.entries.is_empty() {
            return;
        }
        if held.cookie.is_none() {
            return self.released.push_back(held);
        }
        self.bytes += held.size();
        self.by_thread
            .entry(held.fields.tid)
            .or_default()
            .push(held);
        if self.bytes > MAX_HELD_BYTES {
            self.release_all();
        }
    }

    /// A thread has left the kernel, or exited, so none of its samples need wait any longer. Those
    /// with the chain's cookie get the chain.
    pub fn release(&mut self, tid: i32, chain: Option<(u64, Arc<[u64]>)>) {
        for mut held in self.by_thread.remove(&tid).unwrap_or_default() {
            if let Some((_, chain)) = chain
                .as_ref()
                .filter(|(cookie, _)| Some(*cookie) == held.cookie)
            {
                held.user_chain = chain.clone();
            }
            self.bytes -= held.size();
            self.released.push_back(held);
        }
    }

    pub fn release_all(&mut self) {
        let mut all: Vec<Held> = self.by_thread.drain().flat_map(|(_, held)| held).collect();
        all.sort_by_key(|held| (held.fields.time, held.fields.tid));
        self.released.extend(all);
        self.bytes = 0;
    }

    #[inline]
    pub fn next_released(&mut self) -> Option<Held> {
        self.released.pop_front()
    }
}
