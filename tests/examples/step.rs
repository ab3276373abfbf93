//! Steps any x86 program and scores the unwinder on it.
//!
//! `cargo run -p unspool-tests --example step -- [--period N] [--snapshot BYTES] [--steps N] PROGRAM [ARGS]`

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn main() -> anyhow::Result<()> {
    use anyhow::{Context, bail, ensure};
    use unspool_tests::{judge, stepper::Stepper};

    let mut stepper = Stepper {
        through_loader: true,
        ..Stepper::default()
    };
    let mut arguments = std::env::args().skip(1).peekable();
    while let Some(flag) = arguments.next_if(|argument| argument.starts_with("--")) {
        let value: u64 = arguments
            .next()
            .with_context(|| format!("{flag} takes a number"))?
            .parse()?;
        match flag.as_str() {
            "--period" => stepper.period = Some(value),
            "--snapshot" => stepper.snapshot_size = value as usize,
            "--steps" => stepper.max_steps = value,
            _ => bail!("no such option: {flag}"),
        }
    }
    let program = arguments.next().context("name a program to step")?;
    let run = stepper.run(std::process::Command::new(program).args(arguments))?;
    let score = judge(&run);
    print!("{score}\n{}", score.examples);
    ensure!(score.wrong == 0, "some stacks are wrong");
    Ok(())
}

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
fn main() -> anyhow::Result<()> {
    anyhow::bail!("stepping needs Linux on x86-64")
}
