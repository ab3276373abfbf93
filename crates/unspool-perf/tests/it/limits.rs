//! Nothing in a recording makes the reader grow without bound.

use std::io::{self, Read};

use unspool::Arch;
use unspool_elf::{Attempt, Binaries, ElfFile, Finder, Identity};
use unspool_perf::{Recording, Session, Warning};

use crate::build::*;
use crate::heap::{self, MB};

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

/// The warnings after a sleeper's sample, and children of a server that has 10,000 mappings.
fn after_children(child: impl Fn(&Attr, Task) -> Vec<Vec<u8>>) -> (Vec<Warning>, bool) {
    let (e, sleeper) = (Attr::dwarf(), (5, 5));
    let mut session = session(Arch::X86_64, &e);
    feed(&mut session, &[e.load(sleeper, 1, "/bin/1")]);
    let mappings =
        (0..10_000).map(|page| e.mmap(P, 1, [BASE + page * 0x2000, 0x1000, 0], true, "//anon"));
    let children =
        (100..206).flat_map(|pid| [vec![e.fork((pid, pid), P, 2)], child(&e, (pid, pid))].concat());
    feed(&mut session, &mappings.chain(children).collect::<Vec<_>>());
    let seen = feed(&mut session, &[e.work(sleeper, 3, "/bin/1")]);
    (session.warnings(), seen[0].is_in("/bin/1", BASE))
}

#[test]
fn forks_cannot_multiply_mappings_without_bound() {
    let (warnings, _) = after_children(|e, child| vec![e.load(child, 2, "/bin/2")]);
    assert!(matches!(warnings[..], [Warning::ThreadsForgotten { .. }]));
}

#[test]
fn mappings_that_forks_share_count_once() {
    assert_eq!(after_children(|_, _| vec![]), (vec![], true));
    assert_eq!(
        after_children(|e, child| vec![e.exec(child, 2, "new")]),
        (vec![], true)
    );
}

#[test]
fn dead_processes_go_before_a_live_one_that_sleeps() {
    let changed = |e: &Attr, child| vec![e.load(child, 2, "/bin/2"), e.exit(child, 2)];
    assert_eq!(after_children(changed), (vec![], true));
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

#[test]
fn a_hole_in_a_kernel_symbol_removes_it_and_long_names_are_cut() {
    let e = Attr::dwarf();
    let mut session = session(Arch::X86_64, &e);
    let in_kernel = e.sample(&Spec::in_program(P, 2, "/bin/1", BASE).in_kernel());
    let records = [
        e.mmap(P, 1, [BASE, 0x3000, 0], true, &"[".repeat(100)),
        e.kernel_symbol(KERNEL_TEXT, &"x".repeat(600), false),
        in_kernel.clone(),
        e.kernel_symbol(KERNEL_TEXT + 0x80, "", true),
        in_kernel,
    ];
    let seen = feed(&mut session, &records);
    assert_eq!((seen[0].dsos[0].len(), seen[0].dsos[2].len()), (512, 64));
    assert_eq!(seen[1].dsos[0], "[unknown]");
}

#[test]
fn an_events_name_is_cut() {
    let container = Container::new(&Attr::dwarf(), Vec::new()).names(&[&"x".repeat(2000)]);
    assert_eq!(
        stream(&container.pipe()).unwrap().session().events()[0]
            .name()
            .len(),
        1024
    );
}

#[test]
fn the_table_of_build_ids_is_limited() {
    let warnings = |table| {
        let container = Container::new(&Attr::dwarf(), vec![round()]).feature(2, table);
        stream(&container.file()).unwrap().warnings()
    };
    let entries = |path: &str, count| build_id(USER_MODE, &[1; 20], path).repeat(count);
    assert_eq!(warnings(entries("/a", 1000)), []);
    assert_eq!(
        warnings(entries("/a", (1 << 20) + 1)),
        [Warning::MetadataLost]
    );
    assert_eq!(
        warnings(entries(&"/a".repeat(2048), (1 << 14) + 1)),
        [Warning::MetadataLost]
    );
}

#[test]
fn only_64_builds_of_a_path_are_tried() {
    let e = Attr::dwarf();
    let table = (1..=100).flat_map(|id| build_id(USER_MODE, &[id; 20], "/gone"));
    let container = Container::new(&e, vec![e.load(P, 1, "/gone")]).feature(2, table.collect());
    let mut recording = stream(&container.file()).unwrap();
    assert!(recording.next_sample().unwrap().is_none());
    // None is singled out, so the mapping has a binary with no build id.
    assert_eq!(count_binaries(recording.session()), 64 + 1);
}

/// A `--threads` recording with so many files, each of these records.
fn read_directory(files: usize, records: &[u8]) -> Outcome {
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name);
    std::fs::write(
        path("data"),
        Container::new(&Attr::dwarf(), vec![round()]).file(),
    )
    .unwrap();
    std::fs::write(path("records"), records).unwrap();
    for number in 0..files {
        std::fs::hard_link(path("records"), path(&format!("data.{number}"))).unwrap();
    }
    Outcome::of(Recording::open(&directory, bare_session()))
}

#[test]
fn the_files_of_a_directory_and_their_decompressors_are_limited() {
    assert!(
        read_directory(8193, &[])
            .error
            .unwrap()
            .ends_with("8192 files in a directory")
    );
    // A zstd frame that asks for a window of 128 MiB.
    let piece = Out::default()
        .raw(&[0x28, 0xb5, 0x2f, 0xfd, 0x00, 0x88])
        .record(81, 0);
    assert!(read_directory(5, &piece).is_clean());
    assert!(
        read_directory(6, &piece)
            .error
            .unwrap()
            .contains("805306368 bytes for decompressing")
    );
}

fn count_binaries(session: &Session) -> usize {
    let mut count = 0;
    session.binaries().retain(|_| {
        count += 1;
        true
    });
    count
}

#[test]
fn binaries_that_nothing_maps_are_let_go() {
    let e = Attr::dwarf();
    let mut session = session(Arch::X86_64, &e);
    let mut load = |numbers: std::ops::Range<u32>| {
        feed(
            &mut session,
            &Vec::from_iter(numbers.map(|number| e.load(P, 1, &format!("/{number}")))),
        );
        count_binaries(&session)
    };
    assert_eq!((load(0..4096), load(4096..4097)), (4096, 1));
}

#[test]
fn idle_processes_are_forgotten_when_they_map_too_many_binaries() {
    let e = Attr::dwarf();
    let mut session = session(Arch::X86_64, &e);
    for pid in 100..21_000 {
        let path = format!("/{pid}{}", "x".repeat(4000));
        feed(&mut session, &[e.load((pid, pid), 1, &path)]);
        if pid % 1000 == 100 {
            feed(&mut session, &[e.comm(P, 1, "busy")]);
        }
    }
    assert!(matches!(
        session.warnings()[..],
        [Warning::ThreadsForgotten { .. }]
    ));
    assert!((10_000..16_000).contains(&count_binaries(&session)));
    assert_eq!(
        feed(&mut session, &[e.work(P, 2, "/bin/1")])[0].comm,
        "busy"
    );
}

#[test]
fn inherited_counters_cannot_multiply_with_threads() {
    let (inherit, id_and_group) = (1 << 1, 1 << 2 | 1 << 3);
    let mut e = Attr::chains().with(READ);
    (e.flags, e.read_format) = (e.flags | inherit, id_and_group);
    let mut session = bare_session();
    session
        .add_event(&e.bytes(), &Vec::from_iter(1..=4000))
        .unwrap();
    let read = [4000]
        .into_iter()
        .chain((1..=4000).flat_map(|id| [0, id]))
        .collect();
    let mut sample = e.sample(&Spec {
        read,
        ..Spec::default()
    });
    for pid in 1..270 {
        restamp(&mut sample, pid, 1);
        session.feed(&sample, |_| {}).unwrap();
    }
    assert!(matches!(
        session.warnings()[..],
        [Warning::ThreadsForgotten { .. }]
    ));
}

#[test]
fn open_binaries_are_closed_past_their_limit_and_their_processes_lose_nothing() {
    /// Gives each path a build of its own, of 60 KiB.
    struct Distinct;
    impl Finder for Distinct {
        fn find(&self, identity: &Identity) -> Result<ElfFile, Vec<Attempt>> {
            Ok(ElfFile::from_bytes([&program(1, 0xe000), identity.path()].concat()).unwrap())
        }
    }
    let e = Attr::dwarf();
    let mut session = Session::new(Binaries::new(Distinct)).with_arch(Arch::X86_64);
    session.add_event(&e.bytes(), &[]).unwrap();
    let (path, mut most) = (|pid| format!("/bin/1-{pid}"), 0);
    for pid in 1..5000 {
        let records = [
            e.load((pid, pid), 1, &path(pid)),
            e.work((pid, pid), 2, "/bin/1"),
        ];
        assert!(feed(&mut session, &records)[0].is_in(&path(pid), BASE));
        most = most.max(session.binaries().open_bytes());
    }
    assert!(most >> 20 == 256 && session.binaries().open_bytes() < 64 << 20);
    assert!(feed(&mut session, &[e.work((1, 1), 3, "/bin/1")])[0].is_in(&path(1), BASE));
    assert_eq!(session.warnings(), []);
}
