//! The time to make a binary's table of rules, beside a plain loop over gimli, as eBPF profilers have.
//!
//! `cargo bench -p unspool-bench --bench tables -- FILE...`. Each contender starts from the mapped file, and ends with
//! a vector of rows that have the CFA, the return address and the frame pointer, with equal neighbours merged.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gimli::{BaseAddresses, CieOrFde, EhFrame, UnwindContext, UnwindSection, X86_64};
use object::{Object, ObjectSection};
use unspool::{Options, RuleTable};
use unspool_elf::ElfFile;

const ROUNDS: usize = 5;

fn main() -> Result<()> {
    let mut paths = Vec::from_iter(std::env::args().skip(1).filter(|it| !it.starts_with('-')));
    if paths.is_empty() {
        paths.push(std::env::current_exe()?.display().to_string());
    }
    for path in paths {
        let (file, data) = (ElfFile::open(&path)?, std::fs::read(&path)?);
        let count = |mut table: RuleTable| black_box(Vec::from_iter(table.rows())).len();
        let module = || file.module().context("it has no code");
        let options = Options::new();
        let cfi_only = || Ok(count(RuleTable::new(module()?, &options).cfi_only()));
        let checked = || Ok(count(RuleTable::new(file.handle(None), &options)));
        let contenders: [(&str, &dyn Fn() -> Result<usize>); 3] = [
            ("gimli", &|| by_gimli(&data)),
            ("CFI only", &cfi_only),
            ("checked", &checked),
        ];
        let mut best = [(Duration::MAX, 0); 3];
        for _ in 0..ROUNDS {
            for ((_, convert), best) in contenders.iter().zip(&mut best) {
                let began = Instant::now();
                let rows = convert().with_context(|| path.clone())?;
                *best = (began.elapsed().min(best.0), rows);
            }
        }
        println!("{path}");
        for ((name, _), (time, rows)) in contenders.iter().zip(best) {
            let ratio = best[0].0.div_duration_f64(time);
            println!("  {name:10}{rows:>9} rows {time:>10.1?} {ratio:>6.2}x gimli's speed");
        }
    }
    Ok(())
}

/// The rows of an x86-64 file's `.eh_frame`, by rising address.
fn by_gimli(data: &[u8]) -> Result<usize> {
    let file = object::File::parse(data)?;
    let section = file.section_by_name(".eh_frame").context("no .eh_frame")?;
    let eh_frame = EhFrame::new(section.data()?, gimli::LittleEndian);
    let bases = BaseAddresses::default().set_eh_frame(section.address());
    let (mut entries, mut fdes) = (eh_frame.entries(&bases), Vec::new());
    while let Some(entry) = entries.next()? {
        if let CieOrFde::Fde(fde) = entry {
            fdes.push(fde.parse(EhFrame::cie_from_offset)?);
        }
    }
    fdes.sort_by_key(|fde| fde.initial_address());
    let (mut context, mut rows) = (UnwindContext::new(), Vec::new());
    for fde in fdes {
        let mut table = fde.rows(&eh_frame, &bases, &mut context)?;
        while let Some(row) = table.next_row()? {
            let saved = [X86_64::RA, X86_64::RBP].map(|register| row.register(register));
            let rule = (row.cfa().clone(), saved);
            if rows.last().is_none_or(|(_, last)| *last != rule) {
                rows.push((row.start_address(), rule));
            }
        }
    }
    Ok(black_box(rows).len())
}
