//! aarch64, ARM and RISC-V, judged at every instruction of programs that were stepped under QEMU.

use std::path::Path;

use unspool_tests::qemu::{Plan, Target, kept_runs};
use unspool_tests::{Run, judge, judge_tables};

#[test]
fn the_kept_runs_are_exact() {
    for (path, _) in kept_runs() {
        let run = Run::load(&path).unwrap();
        let score = judge(&run);
        println!("{}: {score}", path.display());
        judge_tables(&run).assert_true(&path.to_string_lossy());
        // Without symbols, nothing shows which function the handlers of a computed goto belong to.
        let is_stripped = path.to_string_lossy().ends_with("stripped.run");
        score.assert_exact(if is_stripped { 12 } else { 0 });
    }
}

fn assert_exact(target: Target) {
    for (program, flags) in [
        ("signal_frame.1", "-O2"),
        ("thread_start.1", "-O0 -static"),
        ("frame_shapes.2", "-O2 -g -funwind-tables"),
    ] {
        let run = Plan::new(target, program, flags).run(Path::new(env!("CARGO_TARGET_TMPDIR")));
        let score = judge(&run.unwrap());
        println!("{program} {flags}: {score}");
        score.assert_exact(score.total() / 1000);
    }
}

#[test]
#[ignore = "needs qemu-user, clang and gcc-aarch64-linux-gnu"]
fn aarch64_is_exact_through_libc() {
    assert_exact(Target::Aarch64);
}

#[test]
#[ignore = "needs qemu-user, clang and gcc-arm-linux-gnueabihf"]
fn arm_is_exact_through_libc() {
    assert_exact(Target::Arm);
}

#[test]
#[ignore = "needs qemu-user, clang and gcc-riscv64-linux-gnu"]
fn riscv64_is_exact_through_libc() {
    assert_exact(Target::Riscv64);
}

#[test]
fn damaged_arm_tables_end_every_walk_alike() {
    let seed = include_bytes!("../../../fuzz/seeds/exidx/two-entries");
    for bit in 0..8 * seed.len() {
        let mut bytes = *seed;
        bytes[bit / 8] ^= 1 << (bit % 8);
        unspool_synthetic::check_arm_tables(&bytes);
    }
}
