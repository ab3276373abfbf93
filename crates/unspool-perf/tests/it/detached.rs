//! A sample that is walked later, on another thread, gives what it would have given at once.

use std::sync::mpsc::channel;
use std::thread;

use unspool::{Arch, End, Unwinder};
use unspool_perf::{DetachedSample, Session, Walker};

use crate::build::*;

fn detach(session: &mut Session, records: &[Vec<u8>]) -> Vec<DetachedSample> {
    let mut samples = Vec::new();
    for record in records {
        session
            .feed_detached(record, |sample| samples.push(sample))
            .unwrap();
    }
    samples
}

fn walk(mut walker: Walker, samples: impl IntoIterator<Item = DetachedSample>) -> Vec<Seen> {
    let mut seen = Vec::new();
    for sample in samples {
        walker.walk(sample, |sample| seen.push(Seen::of(sample)));
    }
    seen
}

/// Each sample's mappings, name or kernel symbol is replaced before the next.
fn changing_processes(e: &Attr) -> Vec<Vec<u8>> {
    let child = (20, 20);
    vec![
        e.exec(P, 1, "first"),
        e.load(P, 1, "/bin/1"),
        e.kernel_symbol(KERNEL_TEXT, "bpf_prog", false),
        e.sample(&Spec::in_program(P, 2, "/bin/1", BASE).in_kernel()),
        e.kernel_symbol(KERNEL_TEXT, "bpf_prog", true),
        e.fork(child, P, 3),
        e.load(P, 4, "/bin/2"),
        e.work(P, 5, "/bin/2"),
        e.work(child, 6, "/bin/1"),
        e.exec(child, 7, "second"),
        e.load(child, 7, "/bin/3"),
        e.lost(8, 1),
        e.work(child, 9, "/bin/3"),
        e.exit(child, 10),
    ]
}

#[test]
fn samples_are_walked_on_two_threads_after_their_session_is_gone() {
    let e = Attr::dwarf();
    let records = changing_processes(&e);
    let expected = feed(&mut session(Arch::X86_64, &e), &records);
    assert!(expected.len() == 4 && expected.iter().all(|sample| sample.end == End::Root));
    assert_eq!(expected[0].dsos[0], "bpf_prog");

    let mut session = session(Arch::X86_64, &e);
    let workers = [(); 2].map(|()| {
        let (walker, (queue, samples)) = (session.walker(), channel());
        (queue, thread::spawn(|| walk(walker, samples)))
    });
    let samples = detach(&mut session, &records);
    session.binaries().retain(|_| false);
    drop(session);
    for (index, sample) in samples.into_iter().rev().enumerate() {
        workers[index % 2].0.send(sample).unwrap();
    }
    let threads = workers.map(|(_, thread)| thread);
    let mut seen = threads.map(|thread| thread.join().unwrap()).concat();
    seen.sort_by_key(|sample| sample.time);
    assert_eq!(seen, expected);
}

#[test]
fn a_recording_detaches_the_samples_that_it_would_have_walked() {
    let e = Attr::dwarf();
    let bytes = Container::new(&e, changing_processes(&e))
        .arch("x86_64")
        .pipe();
    let mut recording = stream(&bytes).unwrap();
    let walker = recording.session().walker();
    let samples = std::iter::from_fn(|| recording.next_detached().unwrap());
    let seen = walk(walker, samples);
    assert_eq!((seen.len(), seen), (4, read(&bytes).samples));
}

#[test]
fn detaching_opens_no_binary_and_gives_all_that_an_unwinder_needs() {
    let e = Attr::dwarf();
    let mut session = session(Arch::X86_64, &e);
    let records = [e.load(P, 1, "/bin/1"), e.work(P, 2, "/bin/1")];
    let sample = detach(&mut session, &records).remove(0);
    assert_eq!(
        (sample.pid(), sample.tid(), sample.time()),
        (10, 10, Some(2))
    );

    let (registers, snapshot) = (sample.registers().unwrap(), sample.snapshot().unwrap());
    let (mut unwinder, space) = (Unwinder::new(), sample.address_space());
    let unloaded = unwinder.unwind(space, registers, snapshot).end();
    session.binaries().load_all(space);
    let loaded = unwinder.unwind(space, registers, snapshot).end();
    assert_eq!((unloaded, loaded), (End::ModuleMissing, End::Root));
}

#[test]
fn a_walker_does_not_stitch_across_a_fork_an_exec_or_an_exit() {
    let e = Attr::dwarf();
    let whole = e.work(P, 2, "/bin/1");
    let cut = e.sample(&Spec {
        stack: vec![0],
        ..Spec::in_program(P, 3, "/bin/1", BASE)
    });
    for change in [e.fork(P, (5, 5), 4), e.exec(P, 4, "next"), e.exit(P, 4)] {
        let load = e.load(P, 1, "/bin/1");
        let records = [&load, &whole, &whole, &cut, &change, &load, &cut].map(Vec::clone);
        let mut session = session(Arch::X86_64, &e).with_stitching(true);
        let seen = walk(session.walker(), detach(&mut session, &records));
        let ends: Vec<_> = seen[2..].iter().map(|sample| sample.end).collect();
        assert_eq!(ends, [End::Root, End::SnapshotExhausted]);
    }
}
