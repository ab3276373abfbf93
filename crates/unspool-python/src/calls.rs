//! Python's frames as they were read, and merging them into the native trace by stack address.

use std::ops::Range;

use unspool::AddressSpace;

use crate::{Frame, Interpreter};

/// The frame of the trampoline through which `-X perf` calls the evaluator, on x86-64 and aarch64.
const TRAMPOLINE_FRAME: u64 = 16;

/// One entry of a call chain that has both kinds of frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// A frame of the native trace.
    Native(unspool::Frame),
    /// A Python function. The next native entry is the call of the evaluator that runs it.
    Python(Frame),
    /// Python frames are left out here, as they were half built, could not be read, or could not be verified.
    Missing,
}

/// The entries that one call of the evaluator runs.
#[derive(Clone, Debug)]
pub(crate) struct Run {
    /// An address in that call's native frame.
    pub record: u64,
    pub entries: Range<usize>,
}

/// Python 3.10 has a record for each frame, and no link between the two.
#[derive(Clone, Debug)]
pub(crate) struct Unpaired {
    pub records: Vec<u64>,
    pub entries: Range<usize>,
    /// Those of the entries that are generators with a saved value stack, in rising order.
    pub suspended: Vec<usize>,
    /// Whether both lists were read to their ends.
    pub is_whole: bool,
}

/// The Python frames of one or more threads at one instant. The default has none.
#[derive(Clone, Debug, Default)]
pub struct Calls {
    pub(crate) entries: Vec<Entry>,
    /// By rising address.
    pub(crate) runs: Vec<Run>,
    pub(crate) unpaired: Vec<Unpaired>,
    /// Runs that were cut off before their own record. Each has the record of the run before it, or 0.
    pub(crate) cut: Vec<Run>,
}

/// A native trace, and what it says of the interpreter.
struct Native<'a> {
    frames: &'a [unspool::Frame],
    python: &'a Interpreter,
    space: &'a AddressSpace,
}

impl Native<'_> {
    /// The addresses of a frame on the stack. They are not known of the last.
    fn extent(&self, depth: usize) -> Range<u64> {
        let sp = |depth: usize| self.frames.get(depth)?.stack_pointer();
        sp(depth)
            .zip(sp(depth + 1))
            .map_or(0..0, |(low, high)| low..high)
    }

    fn is_evaluator(&self, depth: usize) -> bool {
        (self.frames.get(depth))
            .is_some_and(|it| self.python.evaluator().contains(&it.lookup_address()))
    }

    /// The evaluator may have cold parts outside its symbol, which a stripped binary does not name.
    fn may_be_evaluator(&self, depth: usize) -> bool {
        let module = |address| Some(self.space.lookup(address)?.module()?.id());
        self.is_evaluator(depth)
            || module(self.frames[depth].lookup_address()) == module(self.python.evaluator().start)
    }

    fn is_trampoline(&self, depth: usize) -> bool {
        let extent = self.extent(depth);
        extent.end.wrapping_sub(extent.start) == TRAMPOLINE_FRAME
            && (self.space.lookup(self.frames[depth].lookup_address()))
                .is_some_and(|it| self.python.is_generated(it))
    }

    /// The run whose record lies in a frame.
    fn run_of<'a>(&self, depth: usize, runs: &'a [Run]) -> Option<&'a Run> {
        let extent = self.extent(depth);
        let run = runs.get(runs.partition_point(|run| run.record < extent.start))?;
        (run.record < extent.end && self.may_be_evaluator(depth)).then_some(run)
    }
}

impl Unpaired {
    /// Its runs, if it is this thread's and the two lists agree.
    fn pair(&self, native: &Native<'_>) -> Option<impl Iterator<Item = Run>> {
        let holder =
            |record: &u64| (0..native.frames.len()).find(|&it| native.extent(it).contains(record));
        let (mut records, mut entries) = (&self.records[..], self.entries.clone());
        holder(records.first()?)?;
        let mut passengers = &[][..];
        if self.is_whole {
            // A greenlet starts its list with a record of its own.
            if holder(records.last()?).is_some_and(|depth| !native.may_be_evaluator(depth)) {
                records = &records[..records.len() - 1];
            }
            match entries.len() as i64 - records.len() as i64 {
                0 => {}
                // `throw` links each generator that waits in a `yield from`, and runs only the innermost.
                surplus if surplus == self.suspended.len() as i64 => passengers = &self.suspended,
                // On its way in and out, the evaluator changes one list before the other.
                1 if native.is_evaluator(0) => entries.start += 1,
                -1 if native.is_evaluator(0) => records = &records[1..],
                _ => return None,
            }
        }
        let mut start = entries.start;
        let running = entries.filter(move |entry| passengers.binary_search(entry).is_err());
        Some(
            records
                .iter()
                .zip(running)
                .map(move |(&record, entry)| Run {
                    record,
                    entries: std::mem::replace(&mut start, entry + 1)..entry + 1,
                }),
        )
    }
}

impl Calls {
    /// A thread's native frames, from the sampled one outwards, with its Python frames among them. Frames of other
    /// threads, and those beyond the end of the trace, are left out.
    ///
    /// A trampoline of `-X perf` gives way to the Python frame that it stands for.
    pub fn among(
        &self,
        frames: &[unspool::Frame],
        python: &Interpreter,
        space: &AddressSpace,
    ) -> Vec<Entry> {
        let native = Native {
            frames,
            python,
            space,
        };
        let mut paired: Vec<_> = (self.unpaired.iter())
            .filter_map(|it| it.pair(&native))
            .flatten()
            .collect();
        paired.sort_by_key(|run| run.record);
        let runs = if paired.is_empty() {
            &self.runs
        } else {
            &paired
        };

        let mut chain = Vec::with_capacity(2 * frames.len());
        let (mut last_record, mut named) = (0, None);
        for (depth, &frame) in frames.iter().enumerate() {
            if named == Some(depth) {
                continue;
            }
            let run = native.run_of(depth, runs);
            if run.is_some() || native.is_evaluator(depth) {
                // With no record before it, nothing tells a run's thread, unless only one thread has been read.
                let is_ours = |cut: &&Run| {
                    cut.record == last_record && (cut.record != 0 || self.is_one_run())
                };
                let entries = run.or_else(|| self.cut.iter().find(is_ours));
                let entries = entries.map_or(&[][..], |run| &self.entries[run.entries.clone()]);
                last_record = run.map_or(u64::MAX, |run| run.record);
                let has_function = entries.iter().any(|it| matches!(it, Entry::Python(_)));
                match (has_function, native.is_trampoline(depth + 1)) {
                    (true, is_trampoline) => {
                        named = is_trampoline.then_some(depth + 1);
                        chain.extend_from_slice(entries);
                    }
                    (false, true) => {}
                    (false, false) => chain.push(Entry::Missing),
                }
            }
            chain.push(Entry::Native(frame));
        }
        chain.dedup_by(|a, b| matches!((a, b), (Entry::Missing, Entry::Missing)));
        chain
    }

    fn is_one_run(&self) -> bool {
        self.runs.is_empty() && self.cut.len() == 1
    }
}
