//! The Firefox Profiler's processed format, in version 55, which the profiler upgrades as it loads.
//!
//! Each thread has tables of its own, and a table is an object with an array for each column. The
//! crate fxprof-processed-profile writes this version too, but has no lines and no inlined calls.

use std::borrow::Cow;
use std::io::{self, Write};

use foldhash::HashMap;
use serde_json::{Map, Value, json};

use super::{Code, Place, Profile, Thread};
use crate::report::{Interner, Kind, Mark, OneEvent};
use crate::text::{file_name, thread_name};

/// The profiler takes the grey one for frames that have none.
const CATEGORIES: [(&str, &str); 6] = [
    ("Truncated", "grey"),
    ("Native", "yellow"),
    ("Kernel", "purple"),
    ("Generated", "green"),
    ("Inlined", "lightblue"),
    ("Python", "blue"),
];

/// One for each [`Mark`]. In a function's name, a mark would split it in the call tree.
const SUBCATEGORIES: [&str; 4] = ["Other", "stitched", "tail_call", "frame_pointer"];

/// What the threads' tables are made from.
struct Shared<'a> {
    strings: &'a [String],
    libraries: &'a [(String, Option<String>)],
    places: &'a [Place],
    start: u64,
    interval: u64,
    /// The median, which weighs one. The recorder samples a deep stack less often, with longer periods.
    period: u64,
    is_off_cpu: bool,
}

pub(super) fn write(
    out: &mut impl Write,
    profile: Profile,
    title: &str,
    event: &OneEvent,
    is_off_cpu: bool,
) -> io::Result<()> {
    let mut threads = Vec::from_iter(profile.threads);
    threads.sort_unstable_by_key(|&((pid, tid), _)| (pid, tid != pid, tid));
    for (_, thread) in &mut threads {
        thread.samples.sort_by_key(|&(time, ..)| time);
    }
    let (strings, libraries) = (
        profile.strings.into_values(),
        profile.libraries.into_values(),
    );
    let shared = Shared {
        strings: &strings,
        libraries: &libraries,
        places: &profile.places,
        start: threads
            .iter()
            .map(|(_, thread)| thread.samples[0].0)
            .min()
            .unwrap_or(0),
        interval: interval(&threads, event.is_time && !is_off_cpu),
        period: interval(&threads, true),
        is_off_cpu,
    };
    let meta = json!({
        "preprocessedProfileVersion": 55,
        "version": 24,
        "product": format!("{title} ({})", event.label),
        "interval": milliseconds(shared.interval),
        "startTime": 0,
        "processType": 0,
        "symbolicated": true,
        "sourceCodeIsNotOnSearchfox": true,
        "usesOnlyOneStackType": true,
        "sampleUnits": {"time": "ms", "eventDelay": "ms", "threadCPUDelta": "µs"},
        "categories": CATEGORIES.map(|(name, color)| json!({"name": name, "color": color, "subcategories": SUBCATEGORIES})),
        "markerSchema": [],
    });
    let libs = Value::from_iter(libraries.iter().map(|(path, build_id)| {
        let name = file_name(path);
        json!({"name": name, "path": path, "debugName": name, "debugPath": path, "breakpadId": "", "codeId": build_id, "arch": null})
    }));
    write!(
        out,
        r#"{{"meta":{meta},"libs":{libs},"pages":[],"threads":["#
    )?;
    // A process has the name of its main thread, or else of its first.
    let mut process = None;
    for (index, ((pid, tid), thread)) in threads.into_iter().enumerate() {
        process.take_if(|(other, _)| *other != pid);
        let (_, name) =
            process.get_or_insert_with(|| (pid, thread_name(&thread.name).into_owned()));
        out.write_all(if index == 0 { b"" } else { b"," })?;
        serde_json::to_writer(&mut *out, &shared.thread(pid, tid, name, thread))?;
    }
    out.write_all(b"]}")
}

/// The usual time from one sample of a busy thread to its next, in nanoseconds.
fn interval(threads: &[((i32, i32), Thread)], periods_are_intervals: bool) -> u64 {
    let each = threads.iter().map(|(_, thread)| &thread.samples);
    let mut lengths: Vec<u64> = match periods_are_intervals {
        true => each.flatten().map(|&(.., period)| period).collect(),
        false => each
            .flat_map(|samples| samples.windows(2))
            .map(|pair| pair[1].0 - pair[0].0)
            .collect(),
    };
    lengths.retain(|&length| length != 0);
    lengths.sort_unstable();
    lengths.get(lengths.len() / 2).copied().unwrap_or(1_000_000)
}

fn milliseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e6
}

/// A table from its rows.
fn table<const N: usize>(columns: [&str; N], rows: impl IntoIterator<Item = [Value; N]>) -> Value {
    let mut values = columns.map(|_| Vec::new());
    for row in rows {
        values
            .iter_mut()
            .zip(row)
            .for_each(|(column, value)| column.push(value));
    }
    let mut table = Map::from_iter([("length".to_owned(), values[0].len().into())]);
    table.extend(
        columns
            .map(String::from)
            .into_iter()
            .zip(values.map(Value::Array)),
    );
    table.into()
}

/// The profiler adds up by the rows of this table, so functions that share a name stay apart.
#[derive(PartialEq, Eq, Hash)]
struct FunctionRow {
    name: u32,
    resource: Option<u32>,
    file: Option<u32>,
    start: Option<u64>,
}

/// One thread's tables of code. All the numbers are rows of these tables, but for the libraries'.
#[derive(Default)]
struct Tables<'a> {
    strings: Interner<Cow<'a, str>>,
    /// The library and its name.
    resources: Interner<(u32, u32)>,
    /// The library, the address and the name.
    symbols: Interner<(u32, u32, u32)>,
    functions: Interner<FunctionRow>,
    frames: Vec<[Value; 9]>,
}

impl<'a> Shared<'a> {
    fn thread(&self, pid: i32, tid: i32, process_name: &str, thread: Thread) -> Value {
        let (mut tables, mut frames) = (Tables::default(), HashMap::default());
        // A node here is an address, and there a function: one for each inlined call.
        let (mut stacks, mut stack_of_node) = (Vec::new(), Vec::new());
        for (caller, frame) in thread.nodes.into_values() {
            let rows = frames
                .entry(frame)
                .or_insert_with(|| self.add_frames(&mut tables, frame));
            let mut prefix = caller.and_then(|caller| stack_of_node[caller as usize]);
            for row in rows.clone() {
                stacks.push((prefix.replace(stacks.len()), row));
            }
            stack_of_node.push(prefix);
        }
        let (first, last) = (
            thread.samples[0].0,
            thread.samples[thread.samples.len() - 1].0,
        );
        let mut previous = self.start;
        let samples = thread.samples.into_iter().map(|(time, node, period)| {
            let delta = time - std::mem::replace(&mut previous, time);
            let weight = if period == 0 {
                1.0
            } else {
                period as f64 / self.period as f64
            };
            // The height of the timeline is the share of the time since the last sample that the thread ran.
            let (weight, ran) = match self.is_off_cpu {
                true => (json!(milliseconds(period)), Value::Null),
                false => (
                    json!(weight),
                    json!(((self.interval as f64 * weight.max(1.0)) as u64).min(delta) / 1000),
                ),
            };
            [
                json!(node.and_then(|node| stack_of_node[node as usize])),
                json!(milliseconds(delta)),
                weight,
                ran,
            ]
        });
        let mut samples = table(["stack", "timeDeltas", "weight", "threadCPUDelta"], samples);
        samples["weightType"] = if self.is_off_cpu {
            "tracing-ms"
        } else {
            "samples"
        }
        .into();
        if let Some(columns) = samples.as_object_mut().filter(|_| self.is_off_cpu) {
            columns.remove("threadCPUDelta");
        }

        let mut json = json!({
            "name": thread_name(&thread.name),
            "processName": process_name,
            "pid": pid.to_string(),
            "tid": tid,
            "isMainThread": pid == tid,
            "processType": "default",
            "processStartupTime": 0,
            "processShutdownTime": null,
            "registerTime": milliseconds(first - self.start),
            "unregisterTime": milliseconds((last - self.start).saturating_add(self.interval)),
            "pausedRanges": [],
            "markers": table(["category", "data", "endTime", "name", "phase", "startTime"], []),
        });
        json["samples"] = samples;
        json["stackTable"] = table(
            ["prefix", "frame"],
            stacks
                .into_iter()
                .map(|(prefix, frame)| [json!(prefix), json!(frame)]),
        );
        tables.add_to(&mut json);
        json
    }

    /// Adds a row for each function at a place, the outermost first, and gives the rows.
    fn add_frames(&self, tables: &mut Tables<'a>, frame: u32) -> std::ops::Range<usize> {
        let (place, first) = (&self.places[frame as usize >> 2], tables.frames.len());
        let text = |number: u32| Cow::Borrowed(self.strings[number as usize].as_str());
        let resource = place.code.map(|Code { library, .. }| {
            let name = tables
                .strings
                .number(file_name(&self.libraries[library as usize].0).into());
            tables.resources.number((library, name))
        });
        let addresses = place.code.and_then(|code| code.addresses);
        let symbol = place.code.zip(addresses).map(|(code, (_, start))| {
            let name = tables.strings.number(text(place.functions[0].name));
            tables.symbols.number((code.library, start, name))
        });
        for (depth, function) in place.functions.iter().enumerate() {
            let name = tables.strings.number(text(function.name));
            let file = function
                .source
                .map(|(file, _)| tables.strings.number(text(file)));
            let category = match place
                .code
                .map(|code| if depth == 0 { code.kind } else { Kind::Inlined })
            {
                None => 0,
                Some(Kind::Native) => 1,
                Some(Kind::Kernel) => 2,
                Some(Kind::Generated) => 3,
                Some(Kind::Inlined) => 4,
                Some(Kind::Python) => 5,
            };
            let row = FunctionRow {
                name,
                resource,
                file,
                start: function.start,
            };
            tables.frames.push([
                json!(addresses.map_or(-1, |(address, _)| i64::from(address))),
                json!(depth),
                json!(category),
                json!(Mark::of_frame(frame) as u32),
                json!(tables.functions.number(row)),
                json!(symbol),
                json!(0),
                json!(
                    function
                        .source
                        .map(|(_, line)| line)
                        .filter(|&line| line != 0)
                ),
                Value::Null,
            ]);
        }
        first..tables.frames.len()
    }
}

impl Tables<'_> {
    fn add_to(self, thread: &mut Value) {
        const LIBRARY: u8 = 1;
        let columns = [
            "address",
            "inlineDepth",
            "category",
            "subcategory",
            "func",
            "nativeSymbol",
            "innerWindowID",
            "line",
            "column",
        ];
        thread["frameTable"] = table(columns, self.frames);
        let functions = self.functions.into_values().into_iter().map(
            |FunctionRow {
                 name,
                 resource,
                 file,
                 ..
             }| {
                let resource = resource.map_or(-1, i64::from);
                [
                    json!(name),
                    json!(resource),
                    json!(file),
                    json!(false),
                    json!(false),
                    Value::Null,
                    Value::Null,
                ]
            },
        );
        let columns = [
            "name",
            "resource",
            "fileName",
            "isJS",
            "relevantForJS",
            "lineNumber",
            "columnNumber",
        ];
        thread["funcTable"] = table(columns, functions);
        let resources = self.resources.into_values().into_iter();
        let resources = resources
            .map(|(library, name)| [json!(library), json!(name), Value::Null, json!(LIBRARY)]);
        thread["resourceTable"] = table(["lib", "name", "host", "type"], resources);
        let symbols = self.symbols.into_values().into_iter();
        let symbols = symbols.map(|(library, address, name)| {
            [json!(library), json!(address), json!(name), Value::Null]
        });
        thread["nativeSymbols"] = table(["libIndex", "address", "name", "functionSize"], symbols);
        thread["stringArray"] = self.strings.into_values().into();
    }
}
