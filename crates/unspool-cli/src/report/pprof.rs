//! `unspool pprof`.

mod proto;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use unspool::{End, Frame, Method};
use unspool_perf::{Event, Region, Sample};

use super::{Budget, Interner, Tally, open};
use crate::file::{Contents, Output};
use crate::input::read_samples;
use crate::names::{Detail, Site, instance_name};
use crate::progress::Progress;
use crate::select::sample_time;
use crate::stacks::{Format, Shown, StackOptions};
use crate::text::printable;

/// About what a location, a line or a string takes, in its table and as a message.
const ENTRY_BYTES: usize = 256;

const EXAMPLES: &str = "\
Examples:
  unspool pprof -o profile.pb.gz && go tool pprof -top profile.pb.gz
  unspool pprof --inline -o profile.pb.gz  With inlined calls and source lines";

/// Write a profile for pprof, with mappings and build ids
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Pprof {
    /// The profile, or - for standard output
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
    #[command(flatten)]
    budget: Budget,
    #[command(flatten)]
    stacks: StackOptions,
}

impl Pprof {
    pub fn run(&self) -> Result<()> {
        let output = Output::create(&self.output, &self.stacks.input, Contents::Binary)?;
        let (mut recording, mut stacks) = open(&self.stacks, Detail::Symbols)?;
        let mut builder = Builder::default();
        builder.string("");
        let sleeps = recording.session().off_cpu_event();
        builder.sleeps = sleeps.map(Event::index);
        let outcome = read_samples(&mut recording, Progress::new(false), |sample| {
            if let Some(sample) = &stacks.take(sample) {
                builder.begin(sample, stacks.end(sample).name(), self.stacks.off_cpu);
                stacks.visit(sample, &mut builder)?;
                builder.add_end(stacks.end(sample));
                builder.tally.count(sample.period());
            }
            self.budget.check(builder.tally.bytes)
        })?;
        self.stacks.report_warnings(&recording, &stacks);
        if builder.tally.totals.is_empty() {
            match outcome {
                Ok(()) => output.report_empty(&self.stacks.why_empty(&recording))?,
                Err(error) => return Err(error),
            }
        }
        let mut gzip = GzEncoder::new(output.writer(), Compression::fast());
        let written = builder.write(&mut gzip).and(gzip.finish().map(drop));
        written.with_context(|| format!("cannot write {}", output.name()))?;
        output.finish()?;
        outcome
    }
}

/// A function's binary, as the number of a string, and its start there.
type Origin = (i64, u64);

/// Messages have no ids until the end, so that equal ones are kept once.
#[derive(Default)]
struct Builder {
    strings: Interner<String>,
    events: Interner<proto::ValueType>,
    mappings: Interner<proto::Mapping>,
    functions: Interner<(proto::Function, Option<Origin>)>,
    locations: Vec<proto::Location>,
    /// By location and mark, the copy that has the mark in its name.
    marked: foldhash::HashMap<(u32, &'static str), u32>,
    /// The location at the root of the stacks that were truncated for each reason.
    ends: foldhash::HashMap<End, u32>,
    /// The outermost function of each location, by name, file and origin.
    outermost: Vec<(String, i64, Option<Origin>)>,
    /// Each key is the event, comm, pid, tid and end, and then the locations.
    tally: Tally,
    times: Option<(u64, u64)>,
    /// The index of the event that was recorded for `--off-cpu`.
    sleeps: Option<usize>,
    /// The rank and the name of the event that pprof opens with, which is the one that the other reports show.
    first_event: Option<((bool, usize), i64)>,
}

impl Builder {
    fn string(&mut self, text: &str) -> i64 {
        match self.strings.numbers.get(text) {
            Some(&number) => number.into(),
            None => {
                self.tally.bytes += ENTRY_BYTES + 2 * text.len();
                self.strings.number(text.to_owned()).into()
            }
        }
    }

    fn begin(&mut self, sample: &Sample<'_>, end: &str, off_cpu: bool) {
        let name = if off_cpu {
            "offcpu-time"
        } else {
            sample.event().common_name()
        };
        let is_clock = off_cpu || sample.event().counts_time();
        let kind = self.string(&printable(name.as_bytes()));
        let index = sample.event().index();
        let ranked = ((Some(index) == self.sleeps, index), kind);
        self.first_event = Some(self.first_event.map_or(ranked, |first| first.min(ranked)));
        let event = proto::ValueType {
            kind,
            unit: self.string(if is_clock { "nanoseconds" } else { "count" }),
        };
        let (comm, end) = (self.string(&printable(sample.comm())), self.string(end));
        self.tally.key.extend([
            self.events.number(event),
            comm as u32,
            sample.pid() as u32,
            sample.tid() as u32,
            end as u32,
        ]);
        if let Some(time) = sample_time(sample) {
            let (first, last) = self.times.get_or_insert((time, time));
            (*first, *last) = (time.min(*first), time.max(*last));
        }
    }

    /// Without such a root, the outermost frame of a truncated stack would pass for one.
    fn add_end(&mut self, end: End) {
        if matches!(end, End::Root | End::NoUserStack) {
            return;
        }
        if !self.ends.contains_key(&end) {
            let name = format!("[{end}]");
            let line = vec![proto::Line {
                function_id: self.function(&name, 0, None),
                line: 0,
            }];
            self.ends.insert(end, self.locations.len() as u32);
            self.locations.push(proto::Location {
                line,
                ..Default::default()
            });
            self.outermost.push((name, 0, None));
        }
        self.tally.key.push(self.ends[&end]);
    }

    fn function(&mut self, name: &str, filename: i64, origin: Option<Origin>) -> u64 {
        let function = proto::Function {
            id: 0,
            name: self.string(name),
            filename,
        };
        u64::from(self.functions.number((function, origin))) + 1
    }

    fn mapping(&mut self, dso: &str, sample: &Sample<'_>, address: u64) -> u64 {
        let location = sample.locate(address);
        let build_id = match location.region() {
            Region::Binary(binary) => binary
                .file()
                .and_then(|file| file.build_id())
                .or(binary.identity().build_id()),
            Region::Kernel => sample.kernel().build_id(),
            Region::Unknown | Region::Interpreted(_) => return 0,
            _ => None,
        };
        let (range, file_offset) = match (location.region(), sample.address_space().lookup(address))
        {
            (Region::Binary(_), Some(mapping)) => (mapping.range(), mapping.file_offset()),
            (Region::Generated { .. }, Some(mapping)) => (mapping.range(), 0),
            (Region::Kernel, _) => {
                let start = sample
                    .kernel()
                    .reference_symbol()
                    .map(|(_, start)| start)
                    .filter(|&start| start <= address);
                (start.unwrap_or(0)..u64::MAX, start.unwrap_or(0))
            }
            _ => (address.wrapping_sub(location.dso_offset())..u64::MAX, 0),
        };
        let mapping = proto::Mapping {
            id: 0,
            memory_start: range.start,
            memory_limit: range.end,
            file_offset,
            filename: self.string(dso),
            build_id: self.string(&build_id.map(ToString::to_string).unwrap_or_default()),
            has_functions: !matches!(location.region(), Region::Binary(binary) if binary.contents().is_none()),
        };
        u64::from(self.mappings.number(mapping)) + 1
    }

    /// Messages that follow each other are merged, so the samples are written some at a time.
    fn write(mut self, out: &mut impl Write) -> io::Result<()> {
        let [samples, count, comm, pid, tid, end] =
            ["samples", "count", "comm", "pid", "tid", "end"].map(|text| self.string(text));
        let events = self.events.into_values();
        let mut totals: Vec<_> = self.tally.totals.into_iter().collect();
        totals.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let mut sample = totals.into_iter().map(|(key, total)| {
            let mut value = vec![0; 1 + events.len()];
            value[0] = total.samples as i64;
            value[1 + key[0] as usize] = i64::try_from(total.period).unwrap_or(i64::MAX);
            let text = |label, at: usize| proto::Label {
                key: label,
                text: key[at].into(),
                number: 0,
            };
            let number = |label, at: usize| proto::Label {
                key: label,
                text: 0,
                number: (key[at] as i32).into(),
            };
            proto::Sample {
                location_id: key[5..]
                    .iter()
                    .map(|&location| u64::from(location) + 1)
                    .collect(),
                value,
                label: vec![text(comm, 1), number(pid, 2), number(tid, 3), text(end, 4)],
            }
        });
        loop {
            let sample: Vec<_> = sample.by_ref().take(64).collect();
            if sample.is_empty() {
                break;
            }
            out.write_all(
                &proto::Profile {
                    sample,
                    ..Default::default()
                }
                .encode_to_vec(),
            )?;
        }
        let mut strings = self.strings.into_values();
        let function = with_distinct_names(self.functions.into_values(), &mut strings);
        let mut mapping: Vec<_> = self
            .mappings
            .into_values()
            .into_iter()
            .zip(1..)
            .map(|(mapping, id)| proto::Mapping { id, ..mapping })
            .collect();
        // pprof takes the first mapping for the program.
        mapping.sort_by_key(|mapping| {
            let path = &strings[mapping.filename as usize];
            path.starts_with('[') || path.contains(".so") || path.ends_with(".map")
        });
        let rest = proto::Profile {
            sample: Vec::new(),
            default_sample_type: self.first_event.map_or(samples, |(_, name)| name),
            sample_type: [proto::ValueType {
                kind: samples,
                unit: count,
            }]
            .into_iter()
            .chain(events)
            .collect(),
            mapping,
            location: self
                .locations
                .into_iter()
                .zip(1..)
                .map(|(location, id)| proto::Location { id, ..location })
                .collect(),
            function,
            string_table: strings,
            duration_nanos: self
                .times
                .map_or(0, |(first, last)| i64::try_from(last - first).unwrap_or(0)),
        };
        out.write_all(&rest.encode_to_vec())
    }
}

/// pprof adds up functions by name. So where a binary has several of one name, each gets its address.
fn with_distinct_names(
    functions: Vec<(proto::Function, Option<Origin>)>,
    strings: &mut Vec<String>,
) -> Vec<proto::Function> {
    let mut starts = foldhash::HashMap::<_, foldhash::HashSet<_>>::default();
    for (function, origin) in &functions {
        if let &Some((dso, start)) = origin {
            starts
                .entry((function.name, dso))
                .or_default()
                .insert(start);
        }
    }
    let functions = functions
        .into_iter()
        .zip(1..)
        .map(|((mut function, origin), id)| {
            if let Some((dso, start)) = origin
                && starts[&(function.name, dso)].len() > 1
            {
                let (name, dso) = (&strings[function.name as usize], &strings[dso as usize]);
                strings.push(instance_name(name, dso, Some(start)));
                function.name = strings.len() as i64 - 1;
            }
            proto::Function { id, ..function }
        });
    functions.collect()
}

impl Format for Builder {
    type Site = u32;

    fn add_site(&mut self, site: Site, sample: &Sample<'_>, frame: &Frame) -> u32 {
        let mut line = Vec::new();
        let mut outermost = (String::new(), 0, None);
        let origin = site.start.map(|start| (self.string(&site.dso), start));
        let inlined = site.inlined.into_iter().map(|function| (function, None));
        for (function, origin) in inlined.chain([(site.function, origin)]) {
            let (file, number) = function.source.unwrap_or_default();
            outermost = (
                function.name.unwrap_or_default(),
                self.string(&file),
                origin,
            );
            if !outermost.0.is_empty() {
                line.push(proto::Line {
                    function_id: self.function(&outermost.0, outermost.1, origin),
                    line: number.into(),
                });
            }
        }
        self.tally.bytes += ENTRY_BYTES * (1 + line.len()) + outermost.0.len();
        let address = frame.lookup_address();
        let mapping_id = self.mapping(&site.dso, sample, address);
        self.locations.push(proto::Location {
            id: 0,
            mapping_id,
            address,
            line,
        });
        self.outermost.push(outermost);
        self.locations.len() as u32 - 1
    }

    fn add_frame(&mut self, shown: Shown, site: u32) {
        let mark = match shown.frame.method() {
            _ if shown.is_tail_caller => "tail_call",
            Method::Stitched => "stitched",
            _ => return self.tally.key.push(site),
        };
        if !self.marked.contains_key(&(site, mark)) {
            let (mut location, (name, file, origin)) = (
                self.locations[site as usize].clone(),
                self.outermost[site as usize].clone(),
            );
            let line = if name.is_empty() {
                0
            } else {
                location.line.pop().map_or(0, |line| line.line)
            };
            let name = format!(
                "{} [{mark}]",
                if name.is_empty() { "[unknown]" } else { &name }
            );
            location.line.push(proto::Line {
                function_id: self.function(&name, file, origin),
                line,
            });
            self.tally.bytes += ENTRY_BYTES * location.line.len() + name.len();
            self.marked
                .insert((site, mark), self.locations.len() as u32);
            self.locations.push(location);
            self.outermost.push((name, file, origin));
        }
        self.tally.key.push(self.marked[&(site, mark)]);
    }
}
