//! The event that a report shows, and the unit of its periods.
//!
//! The periods of different events do not add up, so without `--event` a report shows one: the first in
//! the recording's list that has a sample. Which event fires first is a race, and must not decide.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use unspool_perf::{Event, Session};

use crate::output::warn;
use crate::stacks::StackOptions;
use crate::text::{duration, printable};

/// What the periods of a report count.
#[derive(Default)]
pub struct OneEvent {
    name: Option<String>,
    /// As text, the names of all the events that were added up.
    pub label: String,
    /// Whether the periods are nanoseconds.
    pub is_time: bool,
}

impl OneEvent {
    /// Its counterpart in a second recording, which may spell it otherwise or use another clock.
    fn find_among<'a>(&self, events: &'a [Event]) -> Option<&'a Event> {
        let name = self.name.as_deref()?;
        let same = events.iter().find(|event| event.common_name() == name);
        let alike = events.iter().find(|event| match self.is_time {
            true => event.counts_time(),
            false => !event.is_tracepoint() && unmodified(event.common_name()) == unmodified(name),
        });
        same.or(alike)
    }

    pub fn amount(&self, period: u64) -> String {
        match self.is_time {
            true => duration(period),
            false => format!("{period} {}", self.label),
        }
    }

    pub fn amount_of_event(&self, period: u64) -> String {
        match self.is_time {
            true => format!("{} of {}", duration(period), self.label),
            false => self.amount(period),
        }
    }
}

/// `cycles` of `cycles:P`.
fn unmodified(event: &str) -> &str {
    event.split_once(':').map_or(event, |(name, _)| name)
}

pub enum Verdict {
    Shown,
    LeftOut,
    /// The event replaces the one that was shown so far.
    ShownInstead,
}

/// Chooses among the events of one recording.
pub struct EventChoice<'a> {
    event: &'a mut OneEvent,
    /// For each event, the index of the first of its name. A hybrid processor has one for each kind of core.
    ranks: Vec<usize>,
    shows_one: bool,
    is_off_cpu: bool,
    /// Whether an earlier recording has decided, with which this one is compared.
    is_decided: bool,
    /// The event that was recorded for `--off-cpu`, which is not part of the profile.
    sleeps: Option<usize>,
    /// The ranks of the events that are shown, and of those that have samples but are not.
    shown: Vec<usize>,
    left_out: BTreeSet<usize>,
}

impl<'a> EventChoice<'a> {
    pub fn new(options: &StackOptions, session: &Session, event: &'a mut OneEvent) -> Result<Self> {
        let mut first = HashMap::default();
        let events = session.events().iter();
        let ranks = events.map(|it| *first.entry(it.common_name()).or_insert(it.index()));
        let mut choice = Self {
            ranks: ranks.collect(),
            shows_one: options.select.event.is_empty() && !options.off_cpu,
            is_off_cpu: options.off_cpu,
            is_decided: event.name.is_some(),
            sleeps: session.off_cpu_event().map(Event::index),
            shown: Vec::new(),
            left_out: BTreeSet::new(),
            event,
        };
        if choice.shows_one && choice.is_decided {
            let found = choice.event.find_among(session.events()).with_context(|| {
                let (recording, label) = (options.input.name(), &choice.event.label);
                format!("{recording}: it has no {label}, so the two recordings cannot be compared")
            })?;
            choice.shown.push(choice.rank(found));
        }
        Ok(choice)
    }

    /// A pipe may add events at any time.
    #[inline]
    fn rank(&self, event: &Event) -> usize {
        *self.ranks.get(event.index()).unwrap_or(&event.index())
    }

    /// Takes the event of every sample, so that the filters do not change the choice.
    #[inline]
    pub fn judge(&mut self, event: &Event) -> Verdict {
        let rank = self.rank(event);
        match self.shown.first() {
            _ if !self.shows_one => Verdict::Shown,
            _ if Some(event.index()) == self.sleeps => Verdict::LeftOut,
            Some(&shown) if shown == rank => Verdict::Shown,
            Some(&shown) if shown < rank || self.is_decided => {
                self.left_out.insert(rank);
                Verdict::LeftOut
            }
            _ => {
                self.left_out.extend(self.shown.drain(..));
                self.shown.push(rank);
                *self.event = self.describe(event);
                Verdict::ShownInstead
            }
        }
    }

    /// Takes the event of each sample that is counted.
    #[inline]
    pub fn add(&mut self, event: &Event) -> Result<()> {
        let rank = self.rank(event);
        if self.shown.contains(&rank) {
            return Ok(());
        }
        self.shown.push(rank);
        let next = self.describe(event);
        if self.event.name.is_none() {
            *self.event = next;
            return Ok(());
        }
        ensure!(
            next.is_time == self.event.is_time,
            "{} and {} cannot be added up, as only one counts time; choose one with --event",
            self.event.label,
            next.label
        );
        if !self.is_decided {
            self.event.label.extend([" + ", &next.label]);
        }
        Ok(())
    }

    fn describe(&self, event: &Event) -> OneEvent {
        let label = match self.is_off_cpu {
            true => "sleep and waits for a CPU",
            false => event.common_name(),
        };
        OneEvent {
            name: Some(event.common_name().to_owned()),
            label: printable(label.as_bytes()).into_owned(),
            is_time: self.is_off_cpu || event.counts_time(),
        }
    }

    pub fn report_left_out(&self, events: &[Event]) {
        if !self.left_out.is_empty() {
            let names = self.left_out.iter().map(|&rank| events[rank].common_name());
            let others = Vec::from_iter(names).join(" or ");
            warn(format_args!(
                "only {} is shown; --event chooses {others}",
                self.event.label
            ));
        }
    }
}
