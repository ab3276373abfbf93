//! Stitching, on recursive programs sampled every 97 instructions with their snapshots cut to 2 KiB.

use std::process::Command;

use unspool_bench::stitching::Recovery;
use unspool_tests::stepper::Stepper;
use unspool_tests::{Program, Run, judge, peers};

fn stepper() -> Stepper {
    Stepper {
        period: Some(97),
        ..Stepper::default()
    }
}

fn assert_recovers_half(run: &Run) {
    // The measure trusts the walk of the uncut snapshot.
    judge(run).assert_exact(0);
    let recovery = Recovery::of(&peers::workload(run), 2048);
    println!("{recovery}");
    assert!(
        recovery.lost > 300
            && recovery.percent_recovered() >= 50.0
            && recovery.percent_wrong() < 1.0,
        "{recovery}"
    );
}

#[test]
fn an_interpreters_recursion_is_recovered() {
    assert_recovers_half(
        &crate::stepped::step(&Program::named("interpreter.1").unwrap(), stepper()).0,
    );
}

#[test]
#[ignore = "needs dash"]
fn a_shells_recursion_is_recovered() {
    let script = "f() { case $1 in 0|1) ;; *) f $(($1-1)); f $(($1-2));; esac; }; f 6";
    assert_recovers_half(
        &stepper()
            .run(Command::new("/bin/dash").args(["-c", script]).env_clear())
            .unwrap(),
    );
}
