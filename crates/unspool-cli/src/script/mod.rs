//! `unspool script`.

pub mod fields;
pub mod frames;
mod printer;

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use unspool::End;
use unspool_perf::Sample;

use self::fields::{Choice, Field, Fields};
use self::frames::FrameLines;
use self::printer::Printer;
use crate::file::{Contents, Output};
use crate::input::read_samples;
use crate::names::Detail;
use crate::output::warn;
use crate::progress::Progress;
use crate::stacks::{StackOptions, check_size};
use crate::text::printable;

/// The addresses, and the bytes of their text, that are kept. Past either, naming starts afresh.
const MAX_SITES: usize = 400_000;
const MAX_SITE_BYTES: usize = 48 << 20;

const EXAMPLES: &str = "\
Examples:
  unspool script -i perf.data
  unspool script -F +method,+end           How each frame was found, and why each stack stops
  unspool script --inline -F +srcline      With inlined calls and source lines
  perf record --call-graph dwarf -o - ./app | unspool script -i -";

/// Print each sample's stack, as `perf script --no-inline` does
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Script {
    /// Where to write
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
    /// What to print, or +field and -field to change the default: comm, pid, tid, cpu, time,
    /// period, event, ip, sym, symoff, dso, dsoff, srcline, method, end
    #[arg(short = 'F', long, value_name = "FIELD,...", allow_hyphen_values = true, value_parser = Choice::parse)]
    fields: Vec<Choice>,
    /// Print times to the nanosecond
    #[arg(long)]
    ns: bool,
    /// Print the whole path of each source file, with the field srcline
    #[arg(long)]
    full_source_path: bool,
    #[command(flatten)]
    stacks: StackOptions,
}

pub fn detail(fields: Fields) -> Detail {
    match (fields.has(Field::Srcline), fields.has(Field::Sym)) {
        (true, _) => Detail::Lines,
        (_, true) => Detail::Symbols,
        _ => Detail::Nothing,
    }
}

impl Script {
    pub fn run(&self) -> Result<()> {
        // A tracepoint's period is not printed, but the time asleep must be.
        let period = Choice::parse("+period")
            .ok()
            .filter(|_| self.stacks.off_cpu);
        let choice = self
            .fields
            .iter()
            .copied()
            .fold(period.unwrap_or_default(), Choice::then);
        let output = Output::create(&self.output, &self.stacks.input, Contents::Text)?;
        let (mut recording, mut stacks) = self.stacks.open(detail(choice.for_frames()))?;
        let names = recording
            .session()
            .events()
            .iter()
            .map(|event| event.name().len());
        let header = Header {
            event_width: names.max().unwrap_or(0),
            nanoseconds: self.ns,
        };
        let mut lines = FrameLines::new(choice.for_frames());
        lines.full_source_path = self.full_source_path;
        let mut printer = Printer::new(&output)?;
        let progress = Progress::new(output.seekable().is_none());
        let (mut is_empty, mut lacks_cpu, mut lacks_time) = (true, false, false);

        let outcome = read_samples(&mut recording, progress, |sample| {
            let Some(sample) = &stacks.take(sample) else {
                return Ok(());
            };
            is_empty = false;
            lacks_cpu |= sample.cpu().is_none();
            lacks_time |= sample.time().is_none();
            let fields = choice.for_event(sample.event());
            let is_chain = fields.shows_frames() && sample.event().has_callchain();
            header.write(&mut lines.out, sample, fields, is_chain, stacks.end(sample));
            lines.out.extend(is_chain.then_some(b'\n'));
            if fields.shows_frames() {
                lines.indent = if is_chain { b'\t' } else { b' ' };
                stacks.visit(sample, &mut lines)?;
            }
            if is_chain || lines.out.last() != Some(&b'\n') {
                lines.out.push(b'\n');
            }
            check_size(lines.out.len())?;
            printer.offer(&mut lines.out)?;
            if stacks.site_count() > MAX_SITES || lines.site_bytes() > MAX_SITE_BYTES {
                stacks.forget_sites();
                lines.forget_sites();
            }
            Ok(())
        })?;
        printer.finish(&lines.out)?;
        if lacks_cpu && choice.names(Field::Cpu) {
            warn("some samples have no cpu to print; record with --sample-cpu");
        }
        if lacks_time && choice.names(Field::Time) {
            warn("some samples have no time to print; record with -T");
        }
        self.stacks.report_warnings(&recording, &stacks);
        if !is_empty {
            output.finish()?;
        } else if outcome.is_ok() {
            output.report_empty(&self.stacks.why_empty(&recording))?;
        }
        // The process is about to end, which frees all this sooner than dropping it would.
        std::mem::forget((recording, stacks));
        outcome
    }
}

/// A sample's first line, after perf's `perf_sample__fprintf_start`.
struct Header {
    event_width: usize,
    nanoseconds: bool,
}

impl Header {
    fn write(
        &self,
        out: &mut Vec<u8>,
        sample: &Sample<'_>,
        fields: Fields,
        is_chain: bool,
        end: End,
    ) {
        let mut number = itoa::Buffer::new();
        if fields.has(Field::Comm) {
            column(
                out,
                b' ',
                if is_chain { 0 } else { 16 },
                &printable(sample.comm()),
                " ",
            );
        }
        match (fields.has(Field::Pid), fields.has(Field::Tid)) {
            (true, true) => {
                column(out, b' ', 5, number.format(sample.pid()), "/");
                let tid = number.format(sample.tid());
                column(out, b' ', 0, tid, &"      "[tid.len().min(5)..]);
            }
            (true, false) => column(out, b' ', 5, number.format(sample.pid()), " "),
            (false, true) => column(out, b' ', 5, number.format(sample.tid()), " "),
            (false, false) => {}
        }
        if let Some(cpu) = sample.cpu().filter(|_| fields.has(Field::Cpu)) {
            out.push(b'[');
            column(out, b'0', 3, number.format(cpu as i32), "] ");
        }
        if let Some(time) = sample.time().filter(|_| fields.has(Field::Time)) {
            let (digits, unit) = if self.nanoseconds { (9, 1) } else { (6, 1000) };
            column(out, b' ', 5, number.format(time / 1_000_000_000), ".");
            column(
                out,
                b'0',
                digits,
                number.format(time % 1_000_000_000 / unit),
                ": ",
            );
        }
        if fields.has(Field::Period) {
            column(out, b' ', 10, number.format(sample.period()), " ");
        }
        if fields.has(Field::Event) {
            column(
                out,
                b' ',
                self.event_width,
                &printable(sample.event().name().as_bytes()),
                ": ",
            );
        }
        if fields.has(Field::End) {
            out.extend_from_slice(b"end: ");
            column(
                out,
                b' ',
                0,
                end.name(),
                if sample.after_loss() {
                    " after_loss "
                } else {
                    " "
                },
            );
        }
    }
}

/// `text`, aligned to the right, and what follows it.
fn column(out: &mut Vec<u8>, fill: u8, width: usize, text: &str, after: &str) {
    out.resize(out.len() + width.saturating_sub(text.len()), fill);
    out.extend_from_slice(text.as_bytes());
    out.extend_from_slice(after.as_bytes());
}
