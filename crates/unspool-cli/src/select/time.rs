//! `--time`, in the forms of perf-report(1).

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use unspool_perf::{Recording, Sample};

use crate::input::Input;

/// The time that `perf record --off-cpu` gives the sums that it writes at the end (`OFF_CPU_TIMESTAMP`).
const NO_MOMENT: u64 = !0 << 32;

/// When a sample was taken, if it stands for one moment.
#[inline]
pub fn sample_time(sample: &Sample<'_>) -> Option<u64> {
    sample.time().filter(|&time| time < NO_MOMENT)
}

/// The times of the first sample and the last. Many recordings do not note them, and are read once more.
pub fn span(input: &Input, recording: &Recording) -> Result<(u64, u64)> {
    if let Some(span) = recording.time_span() {
        return Ok(span);
    }
    ensure!(
        !input.is_stdin() && (input.path().is_file() || input.path().is_dir()),
        "--time has percentages, and {} is a pipe that does not say when it ends; give seconds, or a file",
        input.name()
    );
    let (mut again, mut first, mut last) = (input.open(input.session())?, u64::MAX, 0);
    // Damage is reported when the samples are read for their stacks.
    while let Ok(Some(sample)) = again.next_detached() {
        if let Some(time) = sample.time().filter(|&time| time < NO_MOMENT) {
            (first, last) = (first.min(time), last.max(time));
        }
    }
    Ok((first.min(last), last))
}

#[derive(Clone, Debug)]
pub enum Times {
    Nanoseconds(Vec<RangeInclusive<u64>>),
    /// Of the time from the first sample to the last.
    Percent(Vec<(f64, f64)>),
}

impl Times {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let times = match text.contains('%') {
            true => text
                .split(',')
                .map(percent_range)
                .collect::<Option<_>>()
                .map(Self::Percent),
            false => text
                .split(' ')
                .map(range)
                .collect::<Option<_>>()
                .map(Self::Nanoseconds),
        };
        times.ok_or("not START,END in seconds with START first, nor a part such as 0%-10% or 10%/2")
    }

    /// The ranges, with no overlaps. Percentages need the `span` of the recording.
    pub fn within(
        &self,
        span: impl FnOnce() -> Result<(u64, u64)>,
    ) -> Result<Vec<RangeInclusive<u64>>> {
        let mut ranges = self.ranges(span)?;
        ranges.sort_unstable_by_key(|range| *range.start());
        ranges.dedup_by(|next, kept| {
            let overlaps = next.start() <= kept.end();
            if overlaps {
                *kept = *kept.start()..=*kept.end().max(next.end());
            }
            overlaps
        });
        Ok(ranges)
    }

    fn ranges(
        &self,
        span: impl FnOnce() -> Result<(u64, u64)>,
    ) -> Result<Vec<RangeInclusive<u64>>> {
        match self {
            Self::Nanoseconds(ranges) => Ok(ranges.clone()),
            Self::Percent(parts) => {
                let (first, last) = span()?;
                let at = |percent: f64| {
                    first.saturating_add(((last - first) as f64 * percent / 100.0) as u64)
                };
                // Neighbouring parts share no sample, and a sleep can last past the last one.
                let end = |percent| {
                    if percent < 100.0 {
                        at(percent).saturating_sub(1)
                    } else {
                        u64::MAX
                    }
                };
                Ok(parts.iter().map(|&(from, to)| at(from)..=end(to)).collect())
            }
        }
    }
}

/// `START,END`, either of which may be left out.
fn range(text: &str) -> Option<RangeInclusive<u64>> {
    let (start, end) = text.split_once(',').unwrap_or((text, ""));
    let bound = |text: &str, open| {
        if text.is_empty() {
            Some(open)
        } else {
            nanoseconds(text)
        }
    };
    Some(bound(start, 0)?..=bound(end, u64::MAX)?)
        .filter(|range| !text.is_empty() && !range.is_empty())
}

fn nanoseconds(seconds: &str) -> Option<u64> {
    let (whole, fraction) = seconds.split_once('.').unwrap_or((seconds, ""));
    format!("{whole}{fraction:0<9}")
        .parse()
        .ok()
        .filter(|_| fraction.len() <= 9)
}

/// `10%-20%`, or `10%/2` for the second tenth, or `10%` for the first.
fn percent_range(text: &str) -> Option<(f64, f64)> {
    let percent = |text: &str| text.strip_suffix('%')?.parse::<f64>().ok();
    let (from, to) = match text.split_once('-') {
        Some((from, to)) => (percent(from)?, percent(to)?),
        None => {
            let (size, number) = text.split_once('/').unwrap_or((text, "1"));
            let (size, number) = (percent(size)?, f64::from(number.parse::<u32>().ok()?));
            (size * (number - 1.0), size * number)
        }
    };
    (0.0 <= from && from < to && to <= 100.0).then_some((from, to))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_perfs_forms_is_read() {
        let ranges = |text| Times::parse(text).ok()?.within(|| Ok((1000, 2000))).ok();
        assert_eq!(
            ranges("1.5,2 3,"),
            Some(vec![
                1_500_000_000..=2_000_000_000,
                3_000_000_000..=u64::MAX
            ])
        );
        assert_eq!(ranges(",0.000000007"), Some(vec![0..=7]));
        assert_eq!(
            ranges("10%/2,50%-100%,40%-60%"),
            Some(vec![1100..=1199, 1400..=u64::MAX])
        );
        for wrong in [
            "",
            "2,1",
            "1,2,3",
            "x",
            "0.1234567891,",
            "10%/0",
            "10%/11",
            "20%-10%",
            "nan%",
        ] {
            assert_eq!(ranges(wrong), None, "{wrong}");
        }
    }
}
