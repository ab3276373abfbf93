//! Tests of the symbol tables.

#[cfg(target_os = "linux")]
mod elf;
mod jit;
mod kallsyms;
mod names;
#[cfg(all(target_os = "linux", feature = "source"))]
mod sources;
#[cfg(all(target_os = "linux", feature = "source"))]
mod symbolizer;
mod threads;

fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases: 24,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

fn text(symbol: Option<unspool_symbols::Symbol<'_>>) -> Option<String> {
    symbol.map(|symbol| {
        format!(
            "{}+{}",
            String::from_utf8_lossy(symbol.name()),
            symbol.offset()
        )
    })
}
