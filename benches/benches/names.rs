//! `Symbolizer` beside addr2line's `Loader`: the symbol, the inlined calls and the lines of 50,000 addresses.

use std::hint::black_box;

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection};
use unspool_bench::timing::timed;
use unspool_elf::{Binary, ElfFile, Identity, Search};
use unspool_symbols::Symbolizer;

const USAGE: &str =
    "cargo bench -p unspool-bench --features loader --bench names -- /PATH/OF/A/BINARY/WITH/DWARF";
const ADDRESSES: u64 = 50_000;
const ROUNDS: usize = 7;

/// Names a place, given as a module address and as a file offset. Gives the number of functions that have a line.
type Namer = Box<dyn FnMut((u64, u64)) -> usize>;

fn ours(path: &str) -> Result<Namer> {
    let binary = Binary::of_file(
        Identity::new(path.as_bytes()),
        ElfFile::open(path)?,
        Search::new(),
    );
    let mut symbolizer = Symbolizer::new().with_demangling(false);
    Ok(Box::new(move |(_, offset)| {
        let names = black_box(symbolizer.in_binary(&binary, offset));
        names.functions().filter(|it| it.line().is_some()).count()
    }))
}

fn theirs(path: &str) -> Result<Namer> {
    let loader =
        addr2line::Loader::new(path).map_err(|error| anyhow::anyhow!("{path}: {error}"))?;
    Ok(Box::new(move |(address, _)| {
        black_box(loader.find_symbol(address));
        let mut frames = loader.find_frames(address).ok();
        let frames = std::iter::from_fn(|| black_box(frames.as_mut()?.next().ok()?));
        frames.filter_map(|frame| frame.location?.line).count()
    }))
}

fn main() -> Result<()> {
    let path = std::env::args()
        .skip(1)
        .find(|it| it != "--bench")
        .context(USAGE)?;
    let bytes = std::fs::read(&path).context(path.clone())?;
    let file = object::File::parse(&*bytes)?;
    let text = file.section_by_name(".text").context("no .text")?;
    let (offset, size) = text.file_range().filter(|it| it.1 > 0).context("no code")?;
    // Steps of the golden ratio cover the code evenly, and in no order.
    let scattered = |step: u64| (step.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24) % size;
    let places = (0..ADDRESSES).map(scattered);
    let places: Vec<_> = places
        .map(|at| (text.address() + at, offset + at))
        .collect();
    let pass = |namer: &mut Namer| places.iter().copied().map(namer).sum::<usize>();

    let (mut best, mut lines) = ([[f64::INFINITY; 2]; 2], [0; 2]);
    for _ in 0..ROUNDS {
        for (side, open) in [ours, theirs].into_iter().enumerate() {
            let (namer, opening) = timed(|| open(&path));
            let mut namer = namer?;
            let cold = opening + timed(|| pass(&mut namer)).1;
            let (count, warm) = timed(|| pass(&mut namer));
            (best[side], lines[side]) = ([best[side][0].min(cold), best[side][1].min(warm)], count);
        }
    }
    ensure!(
        lines[0] == lines[1],
        "the two find different numbers of lines: {lines:?}"
    );
    println!(
        "{ADDRESSES} addresses, {} lines, best of {ROUNDS} rounds",
        lines[0]
    );
    for (mode, name) in ["cold", "warm"].into_iter().enumerate() {
        let [ours, theirs] = best.map(|times| times[mode] / 1e6);
        println!(
            "{name}: unspool {ours:.1} ms, addr2line {theirs:.1} ms, {:.2}x",
            theirs / ours
        );
    }
    Ok(())
}
