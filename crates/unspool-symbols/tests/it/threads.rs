//! Which types may cross threads is part of the API. This fails by not compiling.

use std::fmt::Debug;

use unspool_symbols::*;

fn shared<T: Debug + Send + Sync>() {}
fn moved<T: Debug + Send>() {}

#[test]
fn the_public_types_can_be_printed_and_cross_threads() {
    shared::<(Names, Function, Detail)>();
    moved::<Symbolizer>();
}
