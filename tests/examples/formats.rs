//! Prints the figures for PE and Mach-O in `docs/accuracy.md`, and their speed.

const USAGE: &str = "\
cargo run --release -p unspool-tests --example formats -- COMMAND

  accuracy   step every build by clang, and score unspool and framehop
  speed      time both on the kept runs, in ns per frame
  keep       write the kept runs anew, which needs mingw too";

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn main() -> anyhow::Result<()> {
    use unspool_bench::contenders::by_name;
    use unspool_bench::timing::{self, Mode};
    use unspool_tests::formats::{TARGETS, kept_runs, matrix};
    use unspool_tests::{Run, Score, peers};

    const UNWINDERS: [&str; 2] = ["unspool", "framehop"];
    const ROUNDS: usize = 25;
    // framehop has no 32-bit x86.
    let unwinders = |target| &UNWINDERS[..if target == "pe-x86" { 1 } else { 2 }];

    match std::env::args().nth(1).as_deref() {
        Some("accuracy") => {
            for target in TARGETS {
                let runs: Vec<Run> = matrix(target)
                    .iter()
                    .map(|it| it.run())
                    .collect::<Result<_, _>>()?;
                for name in unwinders(target) {
                    let mut total = Score::default();
                    for run in &runs {
                        let workload = peers::workload(run);
                        let mut contender = by_name(name, &workload)?;
                        for (sample, truth) in workload.samples.iter().zip(run.samples()) {
                            // framehop knows a root by the zeros that the system puts above it. These
                            // programs have none, so the root's frame is not judged.
                            let mut truth = truth.clone();
                            truth.callers.pop();
                            let mut found = contender.addresses(sample);
                            found.truncate(1 + truth.callers.len());
                            total.count(truth.verdict(&found[1..]));
                        }
                    }
                    println!("{target:14} {name:9} {total}");
                }
            }
        }
        Some("speed") => {
            for (path, build) in kept_runs() {
                let workload = peers::workload(&Run::load(&path)?);
                for name in unwinders(build.target) {
                    let mut contender = by_name(name, &workload)?;
                    let frames = contender.pass(&workload.samples);
                    let mut best = [f64::INFINITY; 3];
                    for _ in 0..ROUNDS {
                        let times = timing::round(contender.as_mut(), &workload, &Mode::ALL[..3]);
                        best = std::array::from_fn(|mode| best[mode].min(times[mode]));
                    }
                    let (run, [cold, warm, hot]) = (path.file_stem().unwrap_or_default(), best);
                    println!(
                        "{:20} {name:9} {frames:5} frames: cold {cold:.1}, warm {warm:.1}, hot {hot:.1}",
                        run.to_string_lossy()
                    );
                }
            }
        }
        Some("keep") => {
            for (path, build) in kept_runs() {
                build.run()?.save(&path)?;
            }
        }
        _ => anyhow::bail!(USAGE),
    }
    Ok(())
}

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
fn main() -> anyhow::Result<()> {
    anyhow::bail!("this needs Linux on x86-64\n{USAGE}")
}
