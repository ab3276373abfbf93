//! `Session::feed` beside framehop, in nanoseconds per sample.
//!
//! A session parses each record, follows the mappings and walks. framehop only walks: its samples are parsed and its
//! modules made before the clock starts. So no profiler that is built on it can be faster than its column.

use std::hint::black_box;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use unspool_bench::contenders::by_name;
use unspool_bench::timing::{self, Mode, timed};
use unspool_bench::workload::Workload;
use unspool_elf::{Binaries, Search};
use unspool_perf::Session;

const USAGE: &str = "cargo bench -p unspool-bench --bench feed -- /PATH/OF/RECORDING...";
const ROUNDS: usize = 7;

/// What a profiler has from the kernel: the attributes of its one event, and records in time order.
struct Records<'a> {
    attr: &'a [u8],
    records: Vec<&'a [u8]>,
}

impl<'a> Records<'a> {
    /// Those of an uncompressed `perf.data`, whose header gives the offset and the size of each section.
    fn of(file: &'a [u8]) -> Option<Self> {
        let word = |at: usize| Some(u64::from_le_bytes(*file.get(at..)?.first_chunk()?) as usize);
        let section = |at: usize| file.get(word(at)?..)?.get(..word(at + 8)?);
        // The event's attributes are followed by the place of its ids.
        let (attr, _) = section(24)?.get(..word(16)?)?.split_last_chunk::<16>()?;
        let (mut rest, mut records) = (section(40)?, Vec::new());
        while let [kind, _, _, _, _, _, low, high, ..] = *rest {
            let size = u16::from_le_bytes([low, high]).max(8);
            let record = rest.split_off(..usize::from(size))?;
            // perf's own kinds begin at 64.
            records.extend((kind < 64).then_some(record));
        }
        Some(Self { attr, records })
    }

    fn session(&self, binaries: Binaries) -> Result<Session> {
        let mut session = Session::new(binaries);
        session.add_event(self.attr, &[])?;
        Ok(session)
    }

    /// The nanoseconds that a new session takes, and the user frames that it finds.
    fn feed(&self, binaries: Binaries) -> Result<(f64, usize)> {
        let (mut session, mut frames) = (self.session(binaries)?, 0);
        let (fed, time) = timed(|| {
            self.records.iter().try_for_each(|record| {
                session.feed(record, |it| frames += black_box(it.user_frames()).len())
            })
        });
        Ok(fed.map(|()| (time, frames))?)
    }
}

fn measure(path: &Path) -> Result<()> {
    let (file, workload) = (std::fs::read(path)?, Workload::read(path, None)?);
    let mut ours = Records::of(&file).context("it is no perf.data")?;
    let session = ours.session(Binaries::new(Search::new()))?;
    ours.records.sort_by_cached_key(|it| session.time_of(it));
    let mut theirs = by_name("framehop", &workload)?;
    let their_frames = theirs.pass(&workload.samples);

    let (mut best, mut frames) = ([f64::INFINITY; 3], 0);
    for _ in 0..ROUNDS {
        let binaries = Binaries::new(Search::new());
        let (first, second) = (ours.feed(binaries.clone())?, ours.feed(binaries)?);
        let per_frame = timing::round(theirs.as_mut(), &workload, &[Mode::Cold])[0];
        let times = [first.0, second.0, per_frame * their_frames as f64];
        (best, frames) = (std::array::from_fn(|it| best[it].min(times[it])), first.1);
    }
    ensure!(
        frames >= their_frames / 10 * 9,
        "the session finds {frames} frames, and framehop {their_frames}"
    );
    let (name, samples) = (path.file_stem().unwrap_or_default(), workload.samples.len());
    let [first, second, theirs] = best.map(|time| time / samples as f64);
    println!(
        "{:14}{samples:8}{first:15.0}{second:15.0}{theirs:10.0}",
        name.display()
    );
    Ok(())
}

fn main() -> Result<()> {
    let paths = Vec::from_iter(std::env::args().skip(1).filter(|it| it != "--bench"));
    ensure!(!paths.is_empty(), USAGE);
    println!("recording      samples  opening files  with them open  framehop");
    (paths.iter()).try_for_each(|path| measure(path.as_ref()).context(path.clone()))
}
