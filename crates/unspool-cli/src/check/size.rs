//! The advice on the size of the snapshot.

use std::fmt::Write;

use anyhow::Result;
use unspool::End;
use unspool_perf::{Audit, Recording, SnapshotSize};

/// What `perf record --call-graph dwarf,N` accepts at most.
const LARGEST_SNAPSHOT: u64 = 65_528;
pub const SHARES: [u8; 2] = [95, 99];
const WHOLE_STACKS: &str = "try --stitch, or `unspool record`";

fn recorded_size(recording: &Recording) -> Option<u64> {
    let events = recording.session().events().iter();
    events
        .filter_map(|event| event.snapshot_size())
        .max()
        .map(u64::from)
}

/// The command that records with this size, if that would help: it must take the cut stacks further,
/// or else be enough for this share of them all.
pub fn flag(
    size: SnapshotSize,
    percent: u8,
    audit: &Audit,
    recording: &Recording,
) -> Option<String> {
    // Where the size is not known, the largest snapshot is the one that will tell.
    let is_enough = !size.is_lower_bound() && size.bytes() <= LARGEST_SNAPSHOT;
    let bytes = if is_enough {
        size.bytes()
    } else {
        LARGEST_SNAPSHOT
    };
    let stacks = audit.ends(End::Root) + audit.ends(End::SnapshotExhausted);
    let reaches_share = audit.cut_by_untouched_page() * 100 <= stacks * u64::from(100 - percent);
    (Some(bytes) > recorded_size(recording) || is_enough && reaches_share)
        .then(|| format!("perf record --call-graph dwarf,{bytes}"))
}

pub fn write_sizes(out: &mut String, audit: &Audit, recording: &Recording) -> Result<()> {
    let Some(recorded) = recorded_size(recording) else {
        // Stacks that have ends and no snapshots were unwound before they were stored.
        if recording.is_by_unspool()
            || End::ALL
                .iter()
                .any(|&end| end != End::NoUserStack && audit.ends(end) > 0)
        {
            return Ok(());
        }
        return Ok(writeln!(
            out,
            "\nNo snapshots: record with `perf record --call-graph dwarf`"
        )?);
    };
    writeln!(out, "\nSnapshot size (recorded with {recorded})")?;
    let untouched = audit.cut_by_untouched_page();
    if untouched > 0 {
        writeln!(
            out,
            "  no size helps the {untouched} stacks that stop at an untouched page: {WHOLE_STACKS}"
        )?;
    }
    for percent in SHARES {
        let Some(size) = audit.snapshot_size(f64::from(percent) / 100.0) else {
            if untouched == 0 {
                writeln!(
                    out,
                    "  unknown: no stack reached its root or the end of its snapshot"
                )?;
            }
            return Ok(());
        };
        let bytes = size.bytes();
        let advice = match flag(size, percent, audit, recording) {
            Some(flag) if bytes > LARGEST_SNAPSHOT => {
                format!(", more than perf takes: {flag}, and --stitch")
            }
            Some(flag) if size.is_lower_bound() => format!(" (only a lower bound): try {flag}"),
            Some(flag) => format!(": {flag}"),
            None if bytes > recorded || size.is_lower_bound() => {
                format!(", more than perf takes: {WHOLE_STACKS}")
            }
            None => {
                writeln!(out, "  {percent}% of the other stacks fit already")?;
                continue;
            }
        };
        let other = if untouched > 0 { "other " } else { "" };
        let at_least = if size.is_lower_bound() {
            "at least "
        } else {
            ""
        };
        writeln!(
            out,
            "  {percent}% of the {other}stacks need {at_least}{bytes} bytes{advice}"
        )?;
    }
    Ok(())
}
