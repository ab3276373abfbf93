//! Which samples to take, by what the recording says of each.

pub mod frames;
mod time;

use std::ops::RangeInclusive;

use anyhow::Result;
use clap::Args;
use regex_lite::Regex;
use unspool_perf::{Event, Recording, Sample};

pub use self::time::sample_time;
use self::time::{Times, span};
use crate::input::Input;
use crate::output::warn;
use crate::text::thread_name;

#[derive(Args, Clone)]
#[command(next_help_heading = "Selecting samples")]
pub struct Select {
    /// Only this event, with or without its modifiers (repeatable)
    #[arg(short, long, value_name = "NAME")]
    pub event: Vec<String>,
    /// Only these processes
    #[arg(long, value_name = "PID,...", value_delimiter = ',')]
    pid: Vec<i32>,
    /// Only these threads
    #[arg(long, value_name = "TID,...", value_delimiter = ',')]
    tid: Vec<i32>,
    /// Only threads with these names, in which * and ? are wildcards
    #[arg(short, long, alias = "comms", value_name = "NAME,...", value_delimiter = ',', value_parser = parse_wildcards)]
    comm: Vec<Regex>,
    /// Only these CPUs, such as 0,2-3
    #[arg(short = 'C', long, value_name = "CPU,...", value_delimiter = ',', value_parser = parse_cpus)]
    cpu: Vec<RangeInclusive<u32>>,
    /// Only these times: START,END in seconds as `script` prints them, or a part such as 0%-10%
    #[arg(long, value_name = "START,END", value_parser = Times::parse)]
    time: Option<Times>,
}

/// A selection, fitted to one recording.
pub struct Selection {
    select: Select,
    times: Vec<RangeInclusive<u64>>,
    /// The last thread name that was matched, and whether it fitted.
    last_comm: Option<(Vec<u8>, bool)>,
    /// Whether a sample could not be tested, because it has no CPU or no time.
    lacks_cpu: bool,
    lacks_time: bool,
}

impl Select {
    pub fn of(&self, input: &Input, recording: &Recording) -> Result<Selection> {
        let times = match &self.time {
            Some(times) => times.within(|| span(input, recording))?,
            None => Vec::new(),
        };
        Ok(Selection {
            select: self.clone(),
            times,
            last_comm: None,
            lacks_cpu: false,
            lacks_time: false,
        })
    }
}

impl Selection {
    /// The sample, if it fits. Of a sleep it is the part that does.
    #[inline]
    pub fn take<'a>(&mut self, sample: &Sample<'a>) -> Option<Sample<'a>> {
        if !self.takes_at_any_time(sample) {
            return None;
        }
        if self.times.is_empty() {
            return Some(*sample);
        }
        self.lacks_time |= sample_time(sample).is_none();
        sample_time(sample).and(sample.within(&self.times))
    }

    #[inline]
    fn takes_at_any_time(&mut self, sample: &Sample<'_>) -> bool {
        fn any<T>(wanted: &[T], test: impl FnMut(&T) -> bool) -> bool {
            wanted.is_empty() || wanted.iter().any(test)
        }
        let select = &self.select;
        any(&select.event, |name| is_event(sample.event(), name))
            && any(&select.pid, |&pid| pid == sample.pid())
            && any(&select.tid, |&tid| tid == sample.tid())
            && any(&select.cpu, |cpus| {
                self.lacks_cpu |= sample.cpu().is_none();
                sample.cpu().is_some_and(|cpu| cpus.contains(&cpu))
            })
            && (select.comm.is_empty() || self.takes_comm(sample.comm()))
    }

    fn takes_comm(&mut self, comm: &[u8]) -> bool {
        self.last_comm.take_if(|(last, _)| last != comm);
        let judge = || {
            let names = [String::from_utf8_lossy(comm), thread_name(comm)];
            (
                comm.to_vec(),
                self.select
                    .comm
                    .iter()
                    .any(|pattern| names.iter().any(|name| pattern.is_match(name))),
            )
        };
        self.last_comm.get_or_insert_with(judge).1
    }

    /// Says what the recording lacks for this selection.
    pub fn report_lacks(&self, events: &[Event]) {
        if self.lacks_cpu {
            warn("--cpu left out samples that have no cpu; record with --sample-cpu");
        } else if self.lacks_time {
            warn("--time left out samples that have no time");
        }
        let is_recorded = |name: &&String| events.iter().any(|event| is_event(event, name));
        let (found, missing): (Vec<_>, Vec<_>) = self.select.event.iter().partition(is_recorded);
        // If none is found, the empty selection is reported.
        for name in missing.iter().filter(|_| !found.is_empty()) {
            warn(format_args!(
                "--event {name} matches no event of the recording"
            ));
        }
    }
}

fn is_event(event: &Event, wanted: &str) -> bool {
    [event.name(), event.common_name()].iter().any(|name| {
        // After `cpu_core/cycles/` the modifiers follow with no colon.
        name.strip_prefix(wanted).is_some_and(|rest| {
            rest.is_empty() || rest.starts_with([':', '/']) || wanted.ends_with('/')
        })
    })
}

fn parse_wildcards(pattern: &str) -> Result<Regex, regex_lite::Error> {
    let parts = pattern.chars().map(|letter| match letter {
        '*' => ".*".to_owned(),
        '?' => ".".to_owned(),
        _ => regex_lite::escape(&letter.to_string()),
    });
    Regex::new(&format!("(?s)^{}$", parts.collect::<String>()))
}

fn parse_cpus(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.parse(), last.parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("not a processor's number, or a range such as 2-3"),
    }
}
