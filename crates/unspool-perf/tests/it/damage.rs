//! A damaged recording gives what it still holds, and says so.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use unspool_perf::{Recording, Warning};

use crate::build::*;
use crate::forms::assert_two_rounds;

pub fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

#[test]
fn a_recording_that_is_cut_anywhere_gives_its_whole_samples_and_says_so() {
    let e = Attr::dwarf();
    let records = vec![
        e.load(P, 1, "/bin/1"),
        e.work(P, 2, "/bin/1"),
        e.work(P, 3, "/bin/1"),
    ];
    let container = Container::new(&e, records.clone());
    for (bytes, is_pipe) in [(container.file(), false), (container.pipe(), true)] {
        let end_of = |record: &Vec<u8>| {
            bytes
                .windows(record.len())
                .position(|part| part == record)
                .unwrap()
                + record.len()
        };
        let ends: Vec<_> = records.iter().map(end_of).collect();
        for length in (0..bytes.len()).step_by(3) {
            let outcome = Outcome::of(stream(&bytes[..length]));
            assert_eq!(
                outcome.samples.len(),
                ends[1..].iter().filter(|&&end| end <= length).count()
            );
            assert!(
                outcome
                    .samples
                    .iter()
                    .all(|sample| sample.is_in("/bin/1", BASE))
            );
            // Nothing shows that a pipe was cut between two records.
            let may_look_whole =
                is_pipe && (ends.contains(&length) || length <= ends[0] - records[0].len());
            assert!(may_look_whole || !outcome.is_clean(), "silent at {length}");
        }
    }
}

#[test]
fn a_killed_perf_leaves_no_size_and_no_features() {
    let e = Attr::dwarf();
    let container = Container::new(&e, [two_rounds(&e), vec![e.work(P, 9, "/bin/2")]].concat());
    let mut bytes = container.file();
    bytes[48..56].fill(0);
    bytes.truncate(bytes.len() - 100);
    let outcome = read(&bytes);
    assert_two_rounds(&outcome);
    assert_eq!(
        (outcome.warnings, outcome.error),
        (vec![Warning::Unfinished], None)
    );
}

#[test]
fn a_record_with_no_size_is_an_error_that_comes_after_the_samples_before_it() {
    let e = Attr::dwarf();
    let outcome = read(
        &Container::new(
            &e,
            [two_rounds(&e), vec![vec![0; 8], e.work(P, 9, "/bin/2")]].concat(),
        )
        .file(),
    );
    assert_two_rounds(&outcome);
    assert!(outcome.error.unwrap().starts_with("input: damaged at byte"));
}

#[test]
fn a_damaged_record_costs_only_itself() {
    let e = Attr::dwarf();
    let stubs = [9, 10, 7, 3].map(|kind| e.out().u32(1).record(kind, 0));
    let outcome = read(&Container::new(&e, [stubs.into(), two_rounds(&e)].concat()).file());
    assert_two_rounds(&outcome);
    assert!(matches!(
        outcome.warnings[..],
        [Warning::Skipped { count: 4, .. }]
    ));
}

#[test]
fn what_is_no_recording_is_named() {
    for (bytes, cause) in [
        (&b""[..], "empty"),
        (b"hello", "PERFILE2"),
        (b"\x1f\x8b\x08", "gzip"),
        (b"PERFFILE\0\0\0\0\0\0\0\0", "obsolete"),
    ] {
        let error = read(bytes).error.unwrap();
        assert!(
            error.starts_with("input: not a perf recording") && error.contains(cause),
            "{error}"
        );
    }
    let directory = tempfile::tempdir().unwrap();
    assert!(
        Recording::open(&directory, bare_session())
            .unwrap_err()
            .to_string()
            .contains("no `data`")
    );
    let missing = Recording::open(directory.path().join("absent"), bare_session()).unwrap_err();
    assert!(missing.to_string().contains("absent") && missing.io_error().is_some());
}

proptest! {
    #![proptest_config(config(1000))]

    #[test]
    fn random_damage_is_survived(choices in prop::collection::vec(any::<u8>(), 4..24)) {
        check_damaged_recording(&choices);
    }

    #[test]
    fn any_history_of_tasks_agrees_with_a_naive_model(choices in prop::collection::vec(any::<u8>(), 0..200)) {
        check_history(&choices);
    }
}
