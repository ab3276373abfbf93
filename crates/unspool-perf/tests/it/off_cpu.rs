//! Stacks weighed by the time that their threads then slept.

use unspool::{Arch, End};
use unspool_perf::{Recording, Sample, Warning};

use crate::build::*;

const PREEMPTED: u16 = VARIANT | 1 << 14;
/// The time that perf gives the samples that it writes at the end.
const AT_THE_END: u64 = !0 << 32;

/// `perf record -e context-switches -c 1`, but for the period that the builder gives each sample.
fn switches() -> Attr {
    Attr {
        config: 3,
        ..Attr::dwarf()
    }
}

/// The start and length of each sleep, and the warnings.
fn sleeps(container: Container) -> (Vec<(u64, u64)>, Vec<Warning>) {
    let bytes = std::io::Cursor::new(container.file());
    let outcome = Outcome::of(Recording::from_reader(
        bytes,
        "test",
        bare_session().with_off_cpu(true),
    ));
    assert!(
        outcome
            .samples
            .iter()
            .all(|sample| sample.is_in("/bin/1", BASE))
    );
    let lengths = outcome
        .samples
        .iter()
        .map(|sample| (sample.time, sample.period / 250));
    (lengths.collect(), outcome.warnings)
}

#[test]
fn a_sleep_lasts_until_its_thread_is_switched_in_or_the_recording_ends() {
    let (e, other) = (switches(), (10, 11));
    let leave =
        |task, time, misc| [e.work(task, time, "/bin/1"), e.switch(task, time + 1, misc)].concat();
    let records = vec![
        e.load(P, 1, "/bin/1"),
        leave(other, 5, VARIANT),
        leave(P, 10, VARIANT),
        e.switch(P, 310, 0),
        leave(P, 400, PREEMPTED),
        e.switch(P, 900, 0),
        e.exit(P, 950),
        leave(P, 999, VARIANT),
    ];
    assert_eq!(
        sleeps(Container::new(&e, records)),
        (vec![(10, 300), (5, 995)], vec![])
    );
}

#[test]
fn a_thread_that_was_preempted_waits_under_a_frame_of_its_own() {
    let e = switches();
    let session = session(Arch::X86_64, &e).with_off_cpu(true);
    let (mut session, mut seen) = (session.with_cpu_waits(true), Vec::new());
    session.feed(&e.load(P, 1, "/bin/1"), |_| {}).unwrap();
    for (time, misc) in [(10, VARIANT), (20, PREEMPTED)] {
        for record in [
            e.work(P, time, "/bin/1"),
            e.switch(P, time, misc),
            e.switch(P, time + 2, 0),
        ] {
            let note = |sample: &Sample<'_>| {
                let innermost = sample.locations().next().unwrap().1.dso().to_vec();
                seen.push((
                    String::from_utf8(innermost).unwrap(),
                    sample.end(),
                    sample.period(),
                ))
            };
            session.feed(&record, note).unwrap();
        }
    }
    assert_eq!(
        seen,
        ["/bin/1", "[waiting for a CPU]"].map(|it| (it.to_owned(), End::Root, 500))
    );
}

#[test]
fn a_sleep_with_no_recorded_end_is_left_out_with_a_warning() {
    let e = switches();
    let records = vec![
        e.load(P, 1, "/bin/1"),
        e.work(P, 10, "/bin/1"),
        e.work(P, 20, "/bin/1"),
    ];
    let (sleeps, warnings) = sleeps(Container::new(&e, records));
    assert!(sleeps.is_empty() && matches!(warnings[..], [Warning::SleepsUnended { count: 2, .. }]));
}

#[test]
fn a_sleep_can_be_detached() {
    let e = switches();
    let mut session = session(Arch::X86_64, &e).with_off_cpu(true);
    let (mut walker, mut seen) = (session.walker(), Vec::new());
    for record in [
        e.load(P, 1, "/bin/1"),
        e.work(P, 10, "/bin/1"),
        e.switch(P, 12, 0),
    ] {
        let walk =
            |sample| walker.walk(sample, |sample| seen.push((sample.end(), sample.period())));
        session.feed_detached(&record, walk).unwrap();
    }
    assert_eq!(seen, [(End::Root, 500)]);
}

#[test]
fn the_tracepoint_ends_the_sleep_of_the_thread_that_it_names_next() {
    let e = Attr {
        kind: 2,
        ..Attr::dwarf().with(RAW)
    };
    let format = "name: sched_switch\nformat:\n\
        \tfield:pid_t prev_pid;\toffset:0;\tsize:4;\tsigned:1;\n\
        \tfield:long prev_state;\toffset:4;\tsize:8;\tsigned:1;\n\
        \tfield:pid_t next_pid;\toffset:16;\tsize:4;\tsigned:1;\n";
    // Outside its pid namespace, each thread's id is 1000 higher.
    let switch = |tid: u32, time, state, next: u32| {
        e.sample(&Spec {
            raw: e
                .out()
                .u32(1000 + tid)
                .words(&[state])
                .u32(0)
                .u32(1000 + next)
                .bytes,
            ..Spec::in_program((10, tid as i32), time, "/bin/1", BASE)
        })
    };
    let records = vec![
        e.load(P, 1, "/bin/1"),
        switch(10, 100, 1, 11),
        switch(11, 170, 0x100, 10),
        switch(10, 200, 0, 11),
    ];
    let container = Container::new(&e, records).names(&["sched:sched_switch"]);
    assert_eq!(
        sleeps(container.feature(1, format.into())),
        (vec![(100, 70)], vec![])
    );
}

#[test]
fn perfs_own_samples_are_read_from_their_payload_long_after_their_process_exited() {
    let e = Attr {
        config: 10,
        fields: IP | TID | TIME | PERIOD | RAW,
        ..Attr::dwarf()
    };
    let chain = [IN_USER, BASE + IN_WORK, BASE + AFTER_CALL];
    let sample = |depth| {
        let raw = e
            .out()
            .u32(10)
            .u32(10)
            .words(&[750_000_000, depth])
            .words(&chain);
        e.sample(&Spec {
            time: AT_THE_END,
            raw: raw.words(&[0]).u32(0).bytes,
            ..Spec::default()
        })
    };
    let mut records = vec![
        e.exec(P, 1, "sleeper"),
        e.load(P, 1, "/bin/1"),
        e.exit(P, 2),
    ];
    records.extend((100..3000).map(|pid| e.exit((pid, pid), 3)));
    records.extend([sample(3), sample(5)]);
    let outcome = read(&Container::new(&e, records).names(&["offcpu-time"]).file());
    let [seen] = &outcome.samples[..] else {
        panic!("{:?}", outcome.samples)
    };
    assert_eq!((&*seen.comm, seen.period), ("sleeper", 750_000_000));
    assert_eq!(seen.dsos, ["/bin/1", "/bin/1"]);
    assert!(matches!(
        outcome.warnings[..],
        [Warning::Skipped { count: 1, .. }]
    ));
}
