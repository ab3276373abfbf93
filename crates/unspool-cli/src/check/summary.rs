//! What `check` prints for a reader.

use std::fmt::Write;

use anyhow::Result;
use unspool::{End, Verdict};
use unspool_perf::{Audit, CodePlace, Recording};

use super::size::write_sizes;
use super::{Check, Generated, Unnamed};
use crate::input::warnings_of;
use crate::text::{file_name, printable, seconds};

/// To keep to one screen, the text has this many binaries for each end, and functions for each binary.
const CULPRITS: usize = 2;
const MISMATCHES: usize = 10;
const NAME_WIDTH: usize = 72;

const TOO_DEEP: &str = "deeper than the snapshot";
const UNTOUCHED: &str = "the kernel's copy stops at an untouched page";

impl Check {
    pub(super) fn text(
        &self,
        audit: &Audit,
        generated: &Generated,
        unnamed: &Unnamed,
        recording: &Recording,
    ) -> Result<String> {
        let mut out = String::new();
        let samples = audit.samples();
        let complete = share(
            audit.ends(End::Root),
            samples - audit.ends(End::NoUserStack),
        );
        write!(
            out,
            "{}: {samples} samples",
            printable(self.input.name().as_bytes())
        )?;
        if samples > audit.ends(End::NoUserStack) {
            write!(
                out,
                "; {} of the user stacks are complete",
                complete.trim_start()
            )?;
        }
        writeln!(out)?;
        if samples > 0 {
            self.write_ends(&mut out, audit, recording.is_by_unspool())?;
            generated.write(&mut out)?;
            write_sizes(&mut out, audit, recording)?;
            self.write_calls(&mut out, audit)?;
            unnamed.write(&mut out, self.all)?;
        }
        let stats = recording.session().stats();
        let problems = recording.session().binaries().problems();
        writeln!(out, "\nThe recording")?;
        writeln!(out, "  {} missing binaries", problems.len())?;
        for identity in problems.iter().map(|problem| problem.identity()) {
            let id = identity
                .build_id()
                .map_or("no build id".to_owned(), |id| format!("build id {id}"));
            writeln!(out, "    {} ({id})", printable(identity.path()))?;
        }
        writeln!(out, "  {} lost records", stats.lost_records())?;
        writeln!(out, "  {} replaced mappings", stats.replaced_mappings())?;
        for warning in recording.session().binaries().warnings() {
            writeln!(out, "  {warning}")?;
        }
        for warning in warnings_of(recording) {
            writeln!(out, "  {}", printable(warning.as_bytes()))?;
        }
        Ok(out)
    }

    fn write_ends(&self, out: &mut String, audit: &Audit, is_ours: bool) -> Result<()> {
        let listed = if self.all { usize::MAX } else { CULPRITS };
        let mut ends: Vec<_> = End::ALL
            .iter()
            .map(|&end| (end, audit.ends(end)))
            .filter(|&(_, count)| count > 0)
            .collect();
        ends.sort_by_key(|&(end, count)| (end != End::Root, std::cmp::Reverse(count)));
        writeln!(out, "\nHow the stacks ended")?;
        for (end, count) in ends {
            writeln!(
                out,
                "  {:<19}{count:>9} {}  {}",
                end.name(),
                share(count, audit.samples()),
                advice(end, audit, is_ours)
            )?;
            if end == End::SnapshotExhausted && (1..count).contains(&audit.cut_by_untouched_page())
            {
                let untouched = audit.cut_by_untouched_page();
                writeln!(out, "{:>30}  {TOO_DEEP}", count - untouched)?;
                writeln!(out, "{untouched:>30}  {UNTOUCHED}")?;
            }
            let functions = audit.functions_to_blame(end);
            for (binary, count) in audit.binaries_to_blame(end).iter().take(listed) {
                writeln!(out, "{count:>30}  in {}", printable(binary.dso()))?;
                let named = functions
                    .iter()
                    .filter(|(place, _)| place.dso() == binary.dso());
                for (name, count) in named
                    .filter_map(|(place, count)| Some((place.function()?, count)))
                    .take(listed)
                {
                    writeln!(out, "{count:>30}    {}", self.shorten(name))?;
                }
            }
        }
        Ok(())
    }

    fn write_calls(&self, out: &mut String, audit: &Audit) -> Result<()> {
        let total: u64 = Verdict::ALL
            .iter()
            .map(|&verdict| audit.calls(verdict))
            .sum();
        writeln!(out, "\nCalls, checked against the machine code")?;
        for &verdict in Verdict::ALL {
            writeln!(
                out,
                "  {:<19}{:>9} {}",
                verdict.name(),
                audit.calls(verdict),
                share(audit.calls(verdict), total)
            )?;
        }
        let mismatches = audit.mismatches();
        let listed = if self.all {
            mismatches.len()
        } else {
            mismatches.len().min(MISMATCHES)
        };
        for mismatch in &mismatches[..listed] {
            let found = match mismatch.target() {
                Some(target) => format!("calls {}", self.describe(target)),
                None => "follows no call".to_owned(),
            };
            writeln!(
                out,
                "{:>30}  {} {found},",
                mismatch.count(),
                self.describe(mismatch.site())
            )?;
            let sample = mismatch
                .time()
                .map(|time| format!(" (--sample {})", seconds(time)))
                .unwrap_or_default();
            writeln!(
                out,
                "{:>30}    but its callee is {}{sample}",
                "",
                self.describe(mismatch.callee())
            )?;
        }
        if listed < mismatches.len() {
            writeln!(
                out,
                "{:>30}  and {} more call sites (--all)",
                "",
                mismatches.len() - listed
            )?;
        }
        Ok(())
    }

    fn describe(&self, place: &CodePlace) -> String {
        let offset = place
            .dso_offset()
            .map(|offset| format!("+{offset:#x}"))
            .unwrap_or_default();
        let name = self.shorten(place.function().unwrap_or("[unknown]"));
        format!("{name} ({}{offset})", file_name(&printable(place.dso())))
    }

    fn shorten(&self, name: &str) -> String {
        match name.char_indices().nth(NAME_WIDTH) {
            Some((cut, _)) if !self.all => format!("{}...", &name[..cut]),
            _ => name.to_owned(),
        }
    }
}

/// `is_ours` says that `unspool record` made the recording.
fn advice(end: End, audit: &Audit, is_ours: bool) -> &'static str {
    match end {
        End::Root => "complete",
        End::SnapshotExhausted => match audit.cut_by_untouched_page() {
            0 => TOO_DEEP,
            count if count == audit.ends(end) => UNTOUCHED,
            _ => "for two reasons",
        },
        End::StackSwitch => "the callers are on another stack",
        End::NoUnwindInfo if is_ours => "no CFI, and the code was gone or could not be analysed",
        End::NoUnwindInfo => "needs CFI, or frame pointers in JIT code",
        End::BadUnwindInfo => "the CFI is damaged or false",
        End::ModuleMissing if is_all_memfd(audit) => "a memfd, which is gone with its process",
        End::ModuleMissing => "try --binaries, --symfs or --buildid-dir",
        End::Unmapped => "an exec under way, a lost mapping, or a coroutine's moved stack",
        End::RegisterMissing => "a register was not recorded",
        End::NoProgress => "the stack does not rise",
        End::DepthLimit if is_ours => "raise --max-stack; the recorder keeps about 8,000 frames",
        End::DepthLimit => "raise --max-stack",
        End::NoUserStack => "a kernel thread, or no snapshot was taken",
        _ => "",
    }
}

fn is_all_memfd(audit: &Audit) -> bool {
    let missing = audit.binaries_to_blame(End::ModuleMissing);
    missing
        .iter()
        .all(|(place, _)| place.dso().starts_with(b"/memfd:"))
}

fn share(part: u64, whole: u64) -> String {
    format!("{:6.2}%", 100.0 * part as f64 / whole.max(1) as f64)
}
