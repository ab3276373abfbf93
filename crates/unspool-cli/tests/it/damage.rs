//! The command on randomly damaged recordings and binaries. `DAMAGE_RUNS` sets how many.

use std::fs;

use crate::Folder;

const COMMANDS: &[&str] = &[
    "script -F +srcline,+end --inline",
    "check",
    "fold --tail-calls",
    "inject -o out",
    #[cfg(feature = "flame")]
    "flame -o out",
    #[cfg(feature = "pprof")]
    "pprof -o out",
];

fn damage(bytes: &mut Vec<u8>, random: &mut fastrand::Rng) {
    for _ in 0..1 << random.u32(0..8) {
        // Headers lie at the start, and tables at the end.
        let distance = random.usize(..(bytes.len() - 8).min(64 << random.clone().u32(0..16)));
        let at = if random.bool() {
            distance
        } else {
            bytes.len() - 8 - distance
        };
        let value = random
            .choice([0, u64::MAX, 1 << 63, random.clone().u64(..)])
            .unwrap();
        let width = 1 << random.u32(0..4);
        bytes[at..at + width].copy_from_slice(&value.to_le_bytes()[..width]);
    }
    if random.u8(..8) == 0 {
        bytes.truncate(random.usize(..bytes.len()));
    }
}

#[test]
fn damage_causes_no_crash_and_no_hang() {
    let folder = Folder::new();
    let runs = std::env::var("DAMAGE_RUNS").map_or(60, |runs| runs.parse().unwrap());
    for seed in 0..runs {
        let mut random = fastrand::Rng::with_seed(seed);
        let (name, command) = (
            random.choice(["perf.data", "bin/demo"]).unwrap(),
            random.choice(COMMANDS).unwrap(),
        );
        let whole = folder.read(name);
        let mut damaged = whole.clone();
        damage(&mut damaged, &mut random);
        fs::write(folder.path(name), damaged).unwrap();
        let ran = folder.shell(&format!(
            "ulimit -v 1000000; ulimit -t 10; timeout 120 unspool {command} --binaries bin"
        ));
        let is_clean =
            ran.code == Some(0) || ran.code == Some(1) && ran.err.starts_with("unspool: ");
        assert!(
            is_clean,
            "seed {seed}, {name}, {command}: {:?} {}",
            ran.code, ran.err
        );
        fs::write(folder.path(name), whole).unwrap();
    }
}
