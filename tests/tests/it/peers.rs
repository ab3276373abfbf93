//! Second opinions: other unwinders on the same samples.

use std::process::Command;

use unspool_bench::agreement::{Agreement, check_against_plain_walk};
use unspool_bench::contenders::by_name;
use unspool_bench::workload::Workload;
use unspool_tests::stepper::Stepper;
use unspool_tests::{Program, Verdict, peers};

/// Wherever `peer` has the true stack, so have we. It must have most of them, or it is not being driven fairly.
fn assert_we_match_where_right(peer: &str) {
    let (run, _folder) = crate::stepped::step(
        &Program::named("lazy_binding.1").unwrap(),
        Stepper::default(),
    );
    let workload = peers::workload(&run);
    let (mut ours, mut theirs) = (
        by_name("unspool", &workload).unwrap(),
        by_name(peer, &workload).unwrap(),
    );
    let mut right = 0;
    for (sample, truth) in workload.samples.iter().zip(run.samples()) {
        let addresses = theirs.addresses(sample);
        if truth.verdict(&addresses[1..]) == Verdict::Exact {
            assert_eq!(ours.addresses(sample), addresses);
            right += 1;
        }
    }
    assert!(
        right > workload.samples.len() / 3,
        "{peer} is right in {right} of {}",
        workload.samples.len()
    );
}

#[test]
fn framehop_agrees_where_it_is_right() {
    assert_we_match_where_right("framehop");
}

#[cfg(feature = "c-peers")]
#[test]
fn libunwind_and_libdw_agree_where_they_are_right() {
    assert_we_match_where_right("libunwind");
    assert_we_match_where_right("libdw");
}

fn compare_with_framehop(workload: &Workload) -> Agreement {
    check_against_plain_walk(workload).unwrap();
    let agreement = Agreement::of(workload, by_name("framehop", workload).unwrap().as_mut());
    assert!(agreement.holds(), "{agreement}");
    agreement
}

#[test]
fn the_benchmarks_default_recording_gives_framehops_stacks() {
    let agreement = compare_with_framehop(&Workload::committed().unwrap());
    assert!(
        agreement.deep > 10 && agreement.deep_matched == agreement.deep,
        "{agreement}"
    );
}

#[test]
#[ignore = "needs perf, make and git"]
fn short_lived_processes_get_stacks_as_deep_as_framehops() {
    let folder = tempfile::tempdir().unwrap();
    let rules = "all: a.o b.o c.o d.o e.o f.o\n\tgit init -q . && git add . && git diff --cached --stat\n\
                 %.o: ; echo '#include <stdio.h>' | cc -O2 -xc -c - -o $@\n";
    std::fs::write(folder.path().join("Makefile"), rules).unwrap();
    let record = "record -q -N --no-bpf-event -m 8M -e cpu-clock -F 4999 --call-graph dwarf -o ../perf.data -- make -s -j2 -f ../Makefile";
    let work = folder.path().join("work");
    std::fs::create_dir(&work).unwrap();
    assert!(
        Command::new("perf")
            .args(record.split(' '))
            .current_dir(work)
            .output()
            .unwrap()
            .status
            .success()
    );
    let agreement =
        compare_with_framehop(&Workload::read(&folder.path().join("perf.data"), None).unwrap());
    assert!(
        agreement.deep > 100 && agreement.deep_matched * 100 >= agreement.deep * 99,
        "{agreement}"
    );
}
