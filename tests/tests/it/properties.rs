//! Properties of the core on generated inputs. The fuzz targets of the same names run the same checks for longer.

use std::cell::Cell;

use proptest::collection::vec;
use proptest::prelude::any;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use unspool_synthetic::{check_mappings, check_walks};

fn for_all_bytes(cases: u32, length: usize, check: impl Fn(&[u8])) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let result = TestRunner::new(config).run(&vec(any::<u8>(), 0..length), |bytes| {
        check(&bytes);
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn address_spaces_behave_as_the_naive_model() {
    for_all_bytes(500, 200, check_mappings);
}

#[test]
fn every_shortcut_gives_the_plain_walk_and_the_true_chain() {
    let frames = Cell::new(0);
    for_all_bytes(600, 1200, |bytes| {
        frames.set(frames.get() + check_walks(bytes))
    });
    assert!(
        frames.get() > 50_000,
        "the generator made only {} frames",
        frames.get()
    );
}

#[test]
fn a_popped_register_is_left_in_place_under_a_signal() {
    let input = include_bytes!("../../../fuzz/seeds/walk/popped-under-a-signal");
    assert!(check_walks(input) > 0);
}
