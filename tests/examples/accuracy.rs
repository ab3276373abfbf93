//! Prints the figures of `docs/accuracy.md`.

const USAGE: &str = "\
cargo run -p unspool-tests [--features c-peers] --example accuracy -- COMMAND

  programs [NAME...]                step the test programs, and score every unwinder on them
  step STEPS PROGRAM [ARGS]         the same for the first STEPS instructions of any x86-64 program
  stitch BYTES[,BYTES] FILE...      cut the snapshots of recordings to BYTES, and stitch them";

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn main() -> anyhow::Result<()> {
    use std::process::Command;

    use unspool_bench::contenders;
    use unspool_bench::stitching::Recovery;
    use unspool_bench::workload::Workload;
    use unspool_tests::peers;
    use unspool_tests::stepper::Stepper;
    use unspool_tests::{Program, Run, Score};

    let unwinders = contenders::NAMES.iter().filter(|&&name| name != "floor");
    let mut totals: Vec<_> = unwinders.map(|name| (name, Score::default(), 0)).collect();
    let mut add = |run: &Run, program: Option<&Program>| -> anyhow::Result<()> {
        let workload = peers::workload(run);
        for (name, total, faultless) in &mut totals {
            let score = peers::score(name, run, &workload)?;
            *faultless +=
                usize::from(score.passes(program.map_or(0, |it| it.allowed_short(score.total()))));
            *total += score;
        }
        Ok(())
    };

    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let mut runs = 0;
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["programs", ref names @ ..] => {
            for program in Program::all()?
                .iter()
                .filter(|it| names.is_empty() || names.contains(&it.name.as_str()))
            {
                let folder = tempfile::tempdir()?;
                let run = Stepper::default()
                    .run(Command::new(program.build(folder.path())?).env_clear())?;
                if run
                    .samples()
                    .all(|sample| sample.arch == unspool::Arch::X86_64.name())
                {
                    add(&run, Some(program))?;
                    runs += 1;
                }
            }
        }
        ["step", steps, program, ref rest @ ..] => {
            let run = Stepper {
                max_steps: steps.parse()?,
                ..Stepper::default()
            }
            .run(Command::new(program).args(rest))?;
            print!("{}", unspool_tests::judge(&run).examples);
            add(&run, None)?;
            runs += 1;
        }
        ["stitch", sizes, ref files @ ..] => {
            for file in files {
                let workload = Workload::read(file.as_ref(), None)?;
                for size in sizes.split(',') {
                    println!(
                        "{file} at {size} bytes: {}",
                        Recovery::of(&workload, size.parse()?)
                    );
                }
            }
            return Ok(());
        }
        _ => anyhow::bail!(USAGE),
    }
    for (name, total, faultless) in totals {
        println!("{name:10} {faultless} of {runs} without a fault; {total}");
    }
    Ok(())
}

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
fn main() -> anyhow::Result<()> {
    anyhow::bail!("this needs Linux on x86-64\n{USAGE}")
}
