//! Nothing in a recording makes the reader grow without bound.

use std::io::{self, Read};

use unspool::{Arch, End};
use unspool_perf::{Recording, Warning};

use crate::build::*;
use crate::heap;

const MB: isize = 1 << 20;

/// A pipe whose bytes are made as they are read.
fn generated(
    event: &Attr,
    mut records: impl Iterator<Item = Vec<u8>> + Send + 'static,
) -> Recording {
    struct Generated<F>(F, io::Cursor<Vec<u8>>);
    impl<F: FnMut() -> Option<Vec<u8>>> Read for Generated<F> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            if self.1.position() == self.1.get_ref().len() as u64 {
                self.1 = io::Cursor::new(self.0().unwrap_or_default());
            }
            self.1.read(buffer)
        }
    }
    let header = io::Cursor::new(Container::new(event, Vec::new()).pipe());
    Recording::from_reader(
        Generated(move || records.next(), header),
        "input",
        bare_session(),
    )
    .unwrap()
}

/// Rewrites the pid, tid and time of a sample of [`Attr::dwarf`] or [`Attr::chains`].
fn restamp(sample: &mut [u8], pid: i32, time: u64) {
    sample[16..20].copy_from_slice(&pid.to_le_bytes());
    sample[20..24].copy_from_slice(&pid.to_le_bytes());
    sample[24..32].copy_from_slice(&time.to_le_bytes());
}

#[test]
fn a_round_too_large_for_memory_waits_on_disk_and_stays_in_order() {
    let e = Attr::dwarf();
    let sample = e.sample(&Spec {
        stale: vec![0; 8000],
        ..Spec::in_program(P, 0, "/bin/1", BASE)
    });
    let samples = (2..1602).rev().map(move |time| {
        let mut sample = sample.clone();
        restamp(&mut sample, 10, time);
        sample
    });
    let (before, mut recording) = (
        heap::held(),
        generated(&e, samples.chain([e.load(P, 1, "/bin/1")])),
    );
    for time in 2..1602 {
        let sample = Seen::of(&recording.next_sample().unwrap().unwrap());
        assert!(sample.time == time && sample.is_in("/bin/1", BASE));
        assert!(heap::held() - before < 45 * MB);
    }
}

#[test]
fn without_round_markers_the_queue_is_bounded_and_nothing_is_dropped() {
    let e = Attr {
        fields: IP | TID | TIME,
        ..Attr::chains()
    };
    let sample = e.work(P, 0, "/bin/1");
    let blocks = (0..1100).map(move |block| {
        let mut bytes = sample.repeat(1000);
        (1..)
            .zip(bytes.chunks_mut(sample.len()))
            .for_each(|(index, sample)| restamp(sample, 10, block * 1000 + index));
        bytes
    });
    let mut recording = generated(&e, blocks.chain([e.work(P, 5, "/bin/1")]));
    while recording.next_sample().unwrap().is_some() {}
    assert_eq!(recording.session().stats().samples(), 1_100_001);
    assert!(matches!(
        recording.warnings()[..],
        [Warning::Late { count: 1, .. }]
    ));
}

#[test]
fn a_piece_that_inflates_too_far_is_refused() {
    // A zstd frame of blocks that each repeat one byte 128 Ki times, making records of no known type.
    let blocks = [0x02, 0x00, 0x10, 0xf0].repeat(5000);
    let piece = Out::default()
        .raw(&[0x28, 0xb5, 0x2f, 0xfd, 0x00, 0x58])
        .raw(&blocks)
        .record(81, 0);
    let outcome = Outcome::of(stream(&Container::new(&Attr::dwarf(), vec![piece]).pipe()));
    assert_eq!(
        outcome.error.unwrap(),
        "input: over the limit of 536870912 bytes from one compressed record"
    );
}

#[test]
fn too_many_events_ids_or_bytes_of_metadata_are_refused() {
    let (e, mut session) = (Attr::dwarf(), bare_session());
    let mut refusal = |attr: &Attr, ids: &[u64]| {
        session
            .add_event(&attr.bytes(), ids)
            .err()
            .map(|error| error.to_string())
    };
    assert!(
        refusal(
            &Attr {
                size: 4104,
                ..e.clone()
            },
            &[]
        )
        .unwrap()
        .contains("4096 bytes")
    );
    assert!(
        refusal(&e, &vec![1; (4 << 20) + 1])
            .unwrap()
            .contains("4194304 event ids")
    );
    assert!((0..16_384).all(|_| refusal(&e, &[]).is_none()));
    assert!(refusal(&e, &[]).unwrap().contains("16384 events"));

    let tracing_data = Out::default().u32(u32::MAX).record(66, 0);
    assert!(
        read(&Container::new(&e, vec![tracing_data]).pipe())
            .error
            .unwrap()
            .contains("bytes of metadata")
    );
}

#[test]
fn threads_whose_exits_were_lost_are_forgotten_and_busy_ones_are_not() {
    let e = Attr::dwarf();
    let mut session = session(Arch::X86_64, &e);
    feed(&mut session, &[e.load(P, 1, "/bin/1")]);
    let mut sample = e.sample(&Spec::default());
    for pid in 100..270_000 {
        restamp(&mut sample, if pid % 1000 == 0 { 10 } else { pid }, 2);
        session.feed(&sample, |_| {}).unwrap();
    }
    assert!(matches!(
        session.warnings()[..],
        [Warning::ThreadsForgotten { count: 65_536, .. }]
    ));
    assert!(feed(&mut session, &[e.work(P, 3, "/bin/1")])[0].is_in("/bin/1", BASE));
}

#[test]
fn forks_cannot_multiply_mappings_without_bound() {
    let e = Attr::dwarf();
    let mut session = session(Arch::X86_64, &e);
    let mappings =
        (0..10_000).map(|page| e.mmap(P, 1, [BASE + page * 0x2000, 0x1000, 0], true, "//anon"));
    let forks = (100..310).map(|pid| e.fork((pid, pid), P, 2));
    feed(&mut session, &mappings.chain(forks).collect::<Vec<_>>());
    assert!(matches!(
        session.warnings()[..],
        [Warning::ThreadsForgotten { .. }]
    ));
}

#[test]
fn kernel_symbols_and_names_are_bounded() {
    let e = Attr::dwarf();
    let mut session = session(Arch::X86_64, &e);
    let refused = (0..65_540).filter(|index| {
        session
            .feed(
                &e.kernel_symbol(KERNEL_TEXT + index * 0x100, "bpf", false),
                |_| {},
            )
            .is_err()
    });
    assert_eq!(refused.count(), 4);
    assert!(
        session
            .feed(&e.load(P, 1, &"/a".repeat(2049)), |_| {})
            .is_err()
    );
    assert_eq!(
        feed(
            &mut session,
            &[e.comm(P, 1, &"x".repeat(100)), e.work(P, 2, "/bin/1")]
        )[0]
        .comm
        .len(),
        64
    );
}

#[test]
fn samples_do_not_wait_for_ever_for_a_deferred_chain() {
    let e = Attr::chains();
    let chain = [vec![KERNEL_TEXT; 8000], vec![DEFERRED, 1]].concat();
    let (sample, mut session, mut given) = (
        e.sample(&Spec {
            chain,
            ..Spec::default()
        }),
        session(Arch::X86_64, &e),
        0,
    );
    (0..600).for_each(|_| session.feed(&sample, |_| given += 1).unwrap());
    assert!((500..600).contains(&given));
}

/// Runs short processes through a small range of ids, each with a binary of its own, and loses
/// some exits. Gives the most heap in use during each fifth of the run.
fn soak(processes: i32, samples_each: u64) -> [isize; 5] {
    let (e, shell) = (Attr::dwarf(), (1, 1));
    let (mut session, mut peaks) = (session(Arch::X86_64, &e), [0; 5]);
    feed(
        &mut session,
        &[e.exec(shell, 1, "sh"), e.load(shell, 1, "/bin/14")],
    );
    for index in 0..processes {
        let (pid, path) = (2 + index % 3001, format!("/bin/{}-{index}", index % 13));
        let (task, base) = ((pid, pid), BASE + (index as u64 % 7) * 0x1000);
        let seen = feed(
            &mut session,
            &[e.fork(task, shell, 2), e.work(task, 2, "/bin/14")],
        );
        assert!(seen[0].is_in("/bin/14", BASE) && seen[0].comm == "sh");

        feed(
            &mut session,
            &[
                e.exec(task, 2, "tool"),
                e.mmap(task, 2, [base, 0x3000, 0], true, &path),
            ],
        );
        let (sample, mut right) = (e.sample(&Spec::in_program(task, 2, &path, base)), 0);
        for _ in 1..samples_each {
            let each = |sample: &unspool_perf::Sample<'_>| {
                let is_caller =
                    |(frame, location): (unspool::Frame, unspool_perf::Location<'_>)| {
                        frame.address() == base + AFTER_CALL && location.dso() == path.as_bytes()
                    };
                right += u64::from(
                    sample.end() == End::Root && sample.locations().last().is_some_and(is_caller),
                );
            };
            session.feed(&sample, each).unwrap();
        }
        assert_eq!(right, samples_each - 1);
        feed(
            &mut session,
            &[if index % 10 == 0 {
                e.lost(2, 1)
            } else {
                e.exit(task, 2)
            }],
        );
        let peak = &mut peaks[(index * 5 / processes) as usize];
        *peak = heap::held().max(*peak);
    }
    assert_eq!(session.stats().samples(), processes as u64 * samples_each);
    peaks
}

#[test]
#[ignore = "takes several seconds"]
fn memory_levels_off_over_ten_million_samples_from_short_processes() {
    let peaks = soak(100_000, 100);
    println!("peak heap in each fifth: {peaks:?}");
    assert!(
        peaks[4] <= peaks[1] + peaks[1] / 20 && peaks[4] < 100 * MB,
        "{peaks:?}"
    );
}
