//! The limits on what an audit remembers.

use unspool::{Arch, End, Verdict};
use unspool_perf::{Audit, SampleChecker};

use crate::build::*;

/// Audits samples in `/bin/1`, in which each place that is asked about has a new name.
fn audit(specs: impl Iterator<Item = Spec>, name_length: usize) -> Audit {
    let e = Attr::dwarf();
    let mut session = session(Arch::X86_64, &e);
    feed(&mut session, &[e.load(P, 1, "/bin/1")]);
    let (mut audit, mut checker, mut names) = (Audit::new(), SampleChecker::new(), 0..);
    for spec in specs {
        let mut name = || Some(names.next()?.to_string() + &"x".repeat(name_length));
        let add =
            |sample: &unspool_perf::Sample<'_>| audit.add(sample, &mut checker, |_, _| name());
        session.feed(&e.sample(&spec), add).unwrap();
    }
    audit
}

fn whole() -> Spec {
    Spec::in_program(P, 2, "/bin/1", BASE)
}

fn cut() -> Spec {
    Spec {
        stack: vec![0],
        ..whole()
    }
}

#[test]
fn culprits_and_mismatches_past_the_limits_are_only_counted() {
    let many = |spec, count, name_length| audit(std::iter::repeat_n(spec, count), name_length);
    let listed = |audit: Audit| {
        (
            audit.ends(End::SnapshotExhausted),
            audit.functions_to_blame(End::SnapshotExhausted).len(),
        )
    };
    assert_eq!(listed(many(cut(), 17_000, 0)), (17_000, 16_384));
    assert_eq!(listed(many(cut(), 70, 1 << 20)), (70, 64));

    let chain = vec![IN_USER, BASE + IN_WORK, BASE + IN_WORK];
    let audit = many(
        Spec {
            chain,
            stack: Vec::new(),
            ..whole()
        },
        17_000,
        0,
    );
    assert_eq!(
        (audit.calls(Verdict::Mismatch), audit.mismatches().len()),
        (17_000, 16_384)
    );
}

#[test]
fn cut_stacks_do_not_wait_for_ever_for_a_root() {
    let is_lower_bound = |count: u64| {
        let cut = (0..count).map(|index| Spec {
            registers: vec![(7, SP - 8 * index), (8, BASE + IN_WORK)],
            ..cut()
        });
        let higher = Spec {
            registers: vec![(7, SP + 0x100), (8, BASE + IN_WORK)],
            ..whole()
        };
        audit(cut.chain([higher]), 0)
            .snapshot_size(0.99)
            .unwrap()
            .is_lower_bound()
    };
    assert!(!is_lower_bound(1000) && is_lower_bound(263_000));
}
