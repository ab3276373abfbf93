//! Steps the whole matrix of programs under QEMU and scores the unwinder on it.
//!
//! `cargo run -p unspool-tests --example emulate -- [WORD...]` takes the builds whose names hold every word,
//! and no word that begins with `^`.
//! `cargo run -p unspool-tests --example emulate -- --keep` writes `runs/` anew.

#[cfg(target_os = "linux")]
fn main() -> anyhow::Result<()> {
    use unspool_tests::qemu::{Target, kept_runs, matrix};
    use unspool_tests::{Score, judge};

    let words: Vec<String> = std::env::args().skip(1).collect();
    let cache = std::env::current_exe()?.with_file_name("emulated");
    if words == ["--keep"] {
        return kept_runs()
            .into_iter()
            .try_for_each(|(path, plan)| plan.run(&cache)?.save(&path));
    }
    let mut wrong = 0;
    for target in [Target::Aarch64, Target::Arm, Target::Riscv64] {
        let (mut total, mut builds) = (Score::default(), 0);
        for plan in matrix(target) {
            let name = plan.to_string();
            if words.iter().all(|word| {
                word.strip_prefix('^')
                    .map_or(name.contains(word), |word| !name.contains(word))
            }) {
                let score = judge(&plan.run(&cache)?);
                print!("{name}: {score}\n{}", score.examples);
                total.exact += score.exact;
                total.cut += score.cut;
                total.short += score.short;
                total.wrong += score.wrong;
                total.unrooted += score.unrooted;
                total.false_roots += score.false_roots;
                builds += 1;
            }
        }
        println!("{} in all, {builds} builds, {total}", target.name());
        wrong += total.wrong;
    }
    anyhow::ensure!(wrong == 0, "some stacks are wrong");
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn main() -> anyhow::Result<()> {
    anyhow::bail!("stepping needs Linux")
}
