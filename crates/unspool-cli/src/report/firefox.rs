//! `unspool firefox`: a timeline by thread for the Firefox Profiler.

mod tables;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::Args;
use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use unspool::{End, Frame};
use unspool_perf::{Region, Sample};

use super::{Aggregate, Budget, Interner, Kind, Mark, OneEvent, read};
use crate::file::{Contents, Output};
use crate::names::{Detail, Site};
use crate::select::sample_time;
use crate::stacks::{Format, Shown, StackOptions};
use crate::text::printable;

// About what each takes, here and in the tables that are made of it at the end.
const SAMPLE_BYTES: usize = 160;
const NODE_BYTES: usize = 160;
const FUNCTION_BYTES: usize = 768;
const THREAD_BYTES: usize = 512;

const EXAMPLES: &str = "\
Examples:
  unspool firefox --inline -o profile.json.gz    Then load it at https://profiler.firefox.com";

/// Write a timeline by thread for the Firefox Profiler
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Firefox {
    /// The profile, which is compressed unless its name ends in .json, or - for standard output
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
    #[command(flatten)]
    budget: Budget,
    #[command(flatten)]
    stacks: StackOptions,
}

impl Firefox {
    pub fn run(&self) -> Result<()> {
        let output = Output::create(&self.output, &self.stacks.input, Contents::Binary)?;
        let (mut profile, mut event) = (Profile::default(), OneEvent::default());
        let outcome = read(
            &self.stacks,
            Detail::Lines,
            &mut event,
            &mut profile,
            |profile, sample, end| {
                profile.count(sample, end);
                self.budget.check(profile.bytes)
            },
        )?;
        if let Ok(Some(why_empty)) = outcome {
            bail!("{why_empty}, so there is nothing to show");
        }

        let title = printable(self.stacks.input.name().as_bytes()).into_owned();
        let write = |out: &mut dyn Write| -> io::Result<()> {
            let mut out = BufWriter::with_capacity(64 << 10, out);
            tables::write(&mut out, profile, &title, &event, self.stacks.off_cpu)?;
            out.flush()
        };
        let written = if self.output.extension() == Some("json".as_ref()) {
            write(&mut output.writer())
        } else {
            let mut gzip = GzEncoder::new(output.writer(), Compression::fast());
            write(&mut gzip).and_then(|()| gzip.try_finish())
        };
        written.with_context(|| format!("cannot write {}", output.name()))?;
        output.finish()?;
        outcome.map(drop)
    }
}

/// The samples, with the names that all threads share.
#[derive(Default)]
struct Profile {
    strings: Interner<String>,
    /// Each binary's path and build id.
    libraries: Interner<(String, Option<String>)>,
    places: Vec<Place>,
    /// The place that stands at the root of the stacks that were truncated for each reason.
    ends: HashMap<End, u32>,
    /// By process and thread.
    threads: HashMap<(i32, i32), Thread>,
    /// The current sample's places, each above two bits for its [`Mark`].
    frames: Vec<u32>,
    /// Of the last sample that had one. A sample without a time is put there.
    time: u64,
    bytes: usize,
}

/// One address, or the reason for a truncation.
struct Place {
    /// `None` for a truncation.
    code: Option<Code>,
    /// The outermost first.
    functions: Vec<Function>,
}

#[derive(Clone, Copy)]
struct Code {
    kind: Kind,
    library: u32,
    /// In a binary, the module addresses of the instruction and of its function.
    addresses: Option<(u32, u32)>,
}

/// The name and the file are numbers of strings.
#[derive(Clone, Copy)]
struct Function {
    name: u32,
    source: Option<(u32, u32)>,
    /// Unless it is inlined, its [start](Site::start).
    start: Option<u64>,
}

#[derive(Default)]
struct Thread {
    name: Vec<u8>,
    /// The tree of its stacks: each node is its caller's node and its frame.
    nodes: Interner<(Option<u32>, u32)>,
    /// The time, the node and the period of each.
    samples: Vec<(u64, Option<u32>, u64)>,
}

impl Profile {
    fn string(&mut self, text: &str) -> u32 {
        self.strings.numbers.get(text).copied().unwrap_or_else(|| {
            // A thread's own tables hold it again.
            self.bytes += 3 * text.len();
            self.strings.number(text.to_owned())
        })
    }

    fn add_place(&mut self, place: Place) -> u32 {
        self.bytes += FUNCTION_BYTES * place.functions.len();
        self.places.push(place);
        self.places.len() as u32 - 1
    }

    fn count(&mut self, sample: &Sample<'_>, end: End) {
        if !matches!(end, End::Root | End::NoUserStack) {
            let place = self.ends.get(&end).copied().unwrap_or_else(|| {
                let name = self.string(&format!("[{end}]"));
                let functions = vec![Function {
                    name,
                    source: None,
                    start: None,
                }];
                self.add_place(Place {
                    code: None,
                    functions,
                })
            });
            self.ends.insert(end, place);
            self.frames.push(place << 2);
        }
        let thread = self
            .threads
            .entry((sample.pid(), sample.tid()))
            .or_insert_with(|| {
                self.bytes += THREAD_BYTES;
                Thread::default()
            });
        sample.comm().clone_into(&mut thread.name);
        let mut node = None;
        for frame in self.frames.drain(..).rev() {
            let known = thread.nodes.numbers.len();
            node = Some(thread.nodes.number((node, frame)));
            if thread.nodes.numbers.len() > known {
                self.bytes += NODE_BYTES * self.places[frame as usize >> 2].functions.len();
            }
        }
        self.time = sample_time(sample).unwrap_or(self.time);
        thread.samples.push((self.time, node, sample.period()));
        self.bytes += SAMPLE_BYTES;
    }
}

impl Aggregate for Profile {
    fn restart(&mut self) {
        self.threads.clear();
    }
}

impl Format for Profile {
    type Site = u32;

    fn add_site(&mut self, site: Site, sample: &Sample<'_>, frame: &Frame) -> u32 {
        let location = sample.locate(frame.lookup_address());
        let build_id = match location.region() {
            Region::Binary(binary) => binary.file().and_then(|file| file.build_id()),
            _ => None,
        };
        let known = self.libraries.numbers.len();
        let library = self
            .libraries
            .number((site.dso.clone(), build_id.map(ToString::to_string)));
        self.bytes +=
            (self.libraries.numbers.len() - known) * (FUNCTION_BYTES + 5 * site.dso.len());
        let addresses = location.module_address().and_then(|address| {
            let start = address.saturating_sub(site.offset);
            u32::try_from(address).ok().zip(u32::try_from(start).ok())
        });
        let functions = site
            .functions()
            .rev()
            .enumerate()
            .map(|(depth, function)| Function {
                name: self.string(&site.label(function)),
                source: function
                    .source
                    .as_ref()
                    .map(|(file, line)| (self.string(file), *line)),
                start: site.start.filter(|_| depth == 0),
            });
        let (functions, kind) = (functions.collect(), Kind::of(sample, frame));
        let code = Some(Code {
            kind,
            library,
            addresses,
        });
        self.add_place(Place { code, functions })
    }

    fn add_frame(&mut self, shown: Shown, place: u32) {
        self.frames.push(place << 2 | Mark::of(shown) as u32);
    }
}
