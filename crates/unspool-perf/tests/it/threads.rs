//! Which types may cross threads is part of the API. This fails by not compiling.

use std::fmt::Debug;

use unspool_perf::*;

fn shared<T: Debug + Send + Sync>() {}
fn moved<T: Debug + Send>() {}

#[test]
fn the_public_types_can_be_printed_and_cross_threads() {
    shared::<(Session, Sample<'_>, Location<'_>, Region<'_>, Event, Kernel)>();
    shared::<(Stats, Warning, Error)>();
    shared::<(Audit, SampleChecker, CodePlace, Mismatch, SnapshotSize)>();
    shared::<(DetachedSample, Walker)>();
    moved::<Recording>();
}
