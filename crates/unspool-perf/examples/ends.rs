//! Counts why the stacks of a recording end: `ends perf.data`, or `ends -` behind a pipe.

use std::collections::BTreeMap;
use std::error::Error;

use unspool_elf::{Binaries, Search};
use unspool_perf::{Recording, Session};

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args().nth(1).unwrap_or("perf.data".to_owned());
    let session = Session::new(Binaries::new(Search::new()));
    let mut recording = match path.as_str() {
        "-" => Recording::from_reader(std::io::stdin(), "standard input", session)?,
        path => Recording::open(path, session)?,
    };
    let mut ends = BTreeMap::new();
    while let Some(sample) = recording.next_sample()? {
        *ends.entry(sample.end()).or_insert(0u64) += 1;
    }
    println!("{} samples", recording.session().stats().samples());
    for (end, count) in ends {
        println!("{count:>10} {end}");
    }
    for warning in recording.warnings() {
        eprintln!("{path}: {warning}");
    }
    Ok(())
}
