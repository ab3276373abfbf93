//! `unspool check --sample`: one walk, step by step.

use std::fmt::Write;
use std::ops::Range;

use anyhow::{Result, ensure};
use unspool::{Step, Unwinder};
use unspool_perf::{Recording, Sample, SampleChecker};

use crate::input::{Input, read_samples};
use crate::names::{Namer, printed_address};
use crate::output::print;
use crate::progress::Progress;
use crate::select::Selection;
use crate::text::{printable, seconds, thread_name};

/// The nanoseconds that print as this time. As in `script`, digits that are left out were cut off,
/// but fewer than six stand for zeros.
pub fn parse_time(text: &str) -> Result<Range<u64>, &'static str> {
    let text = text.trim().trim_end_matches(':');
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let parse = || {
        let width = 10u64.pow(9u32.checked_sub(fraction.len().max(6).try_into().ok()?)?);
        let start: u64 = format!("{whole}{fraction:0<9}")
            .parse()
            .ok()
            .filter(|_| !whole.is_empty())?;
        Some(start..start.checked_add(width)?)
    };
    parse().ok_or("not a time in seconds, such as 933.844063")
}

pub fn run(
    input: &Input,
    select: &mut Selection,
    time: &Range<u64>,
    recording: &mut Recording,
    namer: &mut Namer,
    calls: &mut SampleChecker,
) -> Result<()> {
    let mut unwinder = Unwinder::with_options(input.walk.options());
    let (mut found, mut nearest) = (false, None::<u64>);
    let outcome = read_samples(recording, Progress::new(true), |sample| {
        let Some(at) = sample.time().filter(|_| select.take(sample).is_some()) else {
            return Ok(());
        };
        nearest = nearest
            .into_iter()
            .chain([at])
            .min_by_key(|at| at.abs_diff(time.start));
        if time.contains(&at) {
            found = true;
            print(describe(sample, &mut unwinder, namer, calls)?.as_bytes())?;
        }
        Ok(())
    })?;
    outcome?;
    let nearest = nearest
        .map(|at| format!("; the nearest is at {}", seconds(at)))
        .unwrap_or_default();
    ensure!(
        found,
        "{}: no sample at {}{nearest}",
        input.name(),
        seconds(time.start)
    );
    input.report_warnings(recording);
    Ok(())
}

fn describe(
    sample: &Sample<'_>,
    unwinder: &mut Unwinder,
    namer: &mut Namer,
    calls: &mut SampleChecker,
) -> Result<String> {
    let mut out = String::new();
    let (comm, event) = (
        thread_name(sample.comm()),
        printable(sample.event().name().as_bytes()),
    );
    writeln!(
        out,
        "{comm} {}/{} {}: {event}",
        sample.pid(),
        sample.tid(),
        seconds(sample.time().unwrap_or(0))
    )?;
    let mut steps = Vec::new();
    if let (Some(registers), Some(snapshot)) = (sample.registers(), sample.snapshot()) {
        let (arch, pc, sp, size) = (
            registers.arch().name(),
            registers.pc(),
            registers.sp(),
            snapshot.bytes().len(),
        );
        writeln!(
            out,
            "{arch}, pc {pc:#x}, sp {sp:#x}, a snapshot of {size} bytes"
        )?;
        steps = unwinder
            .explain(sample.address_space(), registers, &snapshot)
            .1;
    }
    let mut steps = steps.chunk_by(|a, b| a.frame() == b.frame()).peekable();
    for (depth, (frame, location)) in sample.locations().enumerate() {
        let site = namer.frame(&frame, &location, sample.kernel());
        let name = site.function.name.map_or("[unknown]".to_owned(), |name| {
            format!("{name}+{:#x}", site.offset)
        });
        writeln!(
            out,
            "\n#{depth:<3} {:#x} {name} [{}]",
            printed_address(&frame),
            frame.method()
        )?;
        writeln!(
            out,
            "     module  {}, offset {:#x}",
            site.dso, site.dso_offset
        )?;
        if let Some(call) = calls.check(sample, depth) {
            let at = call
                .site()
                .map(|site| format!(" at {site:#x}"))
                .unwrap_or_default();
            let to = call
                .target()
                .map(|target| format!(" to {target:#x}"))
                .unwrap_or_default();
            writeln!(out, "     call    {}{at}{to}", call.verdict())?;
        }
        if let Some(sp) = frame.stack_pointer() {
            writeln!(out, "     sp      {sp:#x}")?;
        }
        if let Some(tried) = steps.next_if(|tried| tried[0].frame() == frame) {
            write_steps(&mut out, tried)?;
        }
    }
    writeln!(
        out,
        "\nend: {} at {:#x}\n",
        sample.end(),
        sample.end_address()
    )?;
    Ok(out)
}

fn write_steps(out: &mut String, tried: &[Step]) -> Result<()> {
    for step in tried {
        let refused = step.refusal().map_or("", |_| " (refused)");
        writeln!(
            out,
            "     rule    {}: {}{refused}",
            step.method(),
            step.rule()
        )?;
        for (slot, value) in step.reads() {
            match value {
                Some(value) => writeln!(out, "     read    [{slot:#x}] = {value:#x}")?,
                None => writeln!(out, "     read    [{slot:#x}] is outside the snapshot")?,
            }
        }
        if let Some(why) = step.refusal() {
            writeln!(out, "     why     {why}")?;
        }
    }
    Ok(())
}
