//! Every form of recording gives the same samples, in time order.

use std::fs;
use std::io::Read;

use unspool::End;
use unspool_perf::{Recording, Region, Warning};

use crate::build::*;

#[track_caller]
pub fn assert_two_rounds(outcome: &Outcome) {
    let is_right = |(sample, path): (&Seen, &str)| sample.is_in(path, BASE);
    assert!(
        outcome.times() == [3, 4, 6]
            && outcome
                .samples
                .iter()
                .zip(["/bin/1", "/bin/1", "/bin/2"])
                .all(is_right),
        "{outcome:?}"
    );
}

#[test]
fn files_and_pipes_are_read_in_time_order_with_their_event_names() {
    for size in [96, 128, 136, 400] {
        let event = Attr {
            size,
            ..Attr::dwarf()
        };
        let container = Container::new(&event, two_rounds(&event)).names(&["my/event/"]);
        for outcome in [read(&container.file()), read(&container.pipe())] {
            assert_two_rounds(&outcome);
            assert!(outcome.is_clean() && outcome.samples[0].event == "my/event/");
        }
    }
}

#[test]
fn a_pipe_may_deliver_one_byte_at_a_time() {
    struct Trickle(std::vec::IntoIter<u8>);
    impl Read for Trickle {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            Ok(self.0.next().map(|byte| buffer[0] = byte).map_or(0, |()| 1))
        }
    }
    let event = Attr::dwarf();
    let bytes = Container::new(&event, compressed(&two_rounds(&event), 50, 81)).pipe();
    assert_two_rounds(&Outcome::of(Recording::from_reader(
        Trickle(bytes.into_iter()),
        "input",
        bare_session(),
    )));
}

#[test]
fn compressed_records_are_one_stream_cut_anywhere() {
    let event = Attr::dwarf();
    for (kind, piece_size) in [(81, 7), (81, 60_000), (83, 13), (83, 60_000)] {
        let container = Container::new(&event, compressed(&two_rounds(&event), piece_size, kind));
        for outcome in [read(&container.file()), read(&container.pipe())] {
            assert_two_rounds(&outcome);
            assert!(outcome.is_clean());
        }
    }
}

#[test]
fn the_bytes_after_a_trace_or_tracing_data_are_not_taken_for_records() {
    let event = Attr::dwarf();
    let mut records = two_rounds(&event);
    records.insert(
        1,
        [
            Out::default().words(&[600_000, 0, 0, 0, 0]).record(71, 0),
            vec![0; 600_000],
        ]
        .concat(),
    );
    records.insert(
        0,
        [Out::default().u32(24).record(66, 0), vec![0; 24]].concat(),
    );
    records.insert(0, Out::default().raw(b"odd").record(200, 0));
    let outcome = read(&Container::new(&event, records).pipe());
    assert_two_rounds(&outcome);
    assert_eq!(outcome.warnings, [Warning::TraceNotDecoded]);
}

#[test]
fn an_overwritten_buffer_is_stored_newest_first() {
    let e = Attr::dwarf();
    let records = vec![
        e.work(P, 6, "/bin/2"),
        e.load(P, 5, "/bin/2"),
        e.work(P, 4, "/bin/1"),
        e.work(P, 3, "/bin/1"),
        round(),
        e.load(P, 0, "/bin/1"),
    ];
    assert_two_rounds(&read(&Container::new(&e, records).file()));
}

#[test]
fn records_of_one_time_keep_their_order() {
    let e = Attr::dwarf();
    let paths: Vec<_> = (0..100)
        .map(|index| format!("/bin/{}", index % 15))
        .collect();
    let records = (0..).zip(&paths).flat_map(|(index, path)| {
        [
            e.load(P, 9 - index % 2, path),
            e.work(P, 9 - index % 2, path),
        ]
    });
    let outcome = read(&Container::new(&e, records.collect()).file());
    assert_eq!(
        outcome
            .samples
            .iter()
            .filter(|sample| sample.end == End::Root)
            .count(),
        100
    );
}

#[test]
fn a_late_record_is_counted_and_kept() {
    let e = Attr::dwarf();
    let records = vec![
        e.work(P, 5, "/bin/1"),
        round(),
        round(),
        e.work(P, 4, "/bin/1"),
    ];
    let outcome = read(&Container::new(&e, records).file());
    assert_eq!(outcome.times(), [5, 4]);
    assert!(matches!(
        outcome.warnings[..],
        [Warning::Late { count: 1, .. }]
    ));
}

#[test]
fn the_files_of_a_directory_are_merged_by_time() {
    let (e, directory) = (Attr::dwarf(), tempfile::tempdir().unwrap());
    let write = |name, bytes: Vec<u8>| fs::write(directory.path().join(name), bytes).unwrap();
    let open = |name| Outcome::of(Recording::open(directory.path().join(name), bare_session()));
    write(
        "data",
        Container::new(&e, vec![e.load(P, 0, "/bin/1")])
            .feature(24, e.out().words(&[1]).bytes)
            .file(),
    );
    assert!(open("").error.unwrap().contains("--threads"));

    write(
        "data.0",
        [e.work(P, 6, "/bin/2"), e.work(P, 3, "/bin/1")].concat(),
    );
    write(
        "data.2",
        compressed(&[e.load(P, 5, "/bin/2"), e.work(P, 4, "/bin/1")], 40, 81).concat(),
    );
    assert_eq!(open("").warnings, [Warning::Cut]);
    write("data.1", Vec::new());
    for outcome in [open(""), open("data")] {
        assert_two_rounds(&outcome);
        assert!(outcome.is_clean());
    }
}

#[test]
fn a_big_endian_machine_gives_its_kernel_frames_and_its_sampled_frame() {
    let e = Attr {
        big: true,
        mask: (1 << 44) - 1,
        ..Attr::dwarf()
    };
    let spec = Spec {
        registers: vec![(32, BASE + 0x40)],
        ..Spec::in_program(P, 3, "/bin/1", BASE).in_kernel()
    };
    let container =
        Container::new(&e, vec![e.sample(&spec), e.load(P, 2, "/bin/power")]).arch("ppc64");
    for outcome in [read(&container.file()), read(&container.pipe())] {
        assert_eq!(
            outcome.samples[0].addresses,
            [KERNEL_TEXT + 0x10, KERNEL_TEXT + 0x20, BASE + 0x40]
        );
        assert_eq!(outcome.samples[0].dsos[2], "/bin/power");
        assert!(
            matches!(&outcome.warnings[..], [Warning::UnsupportedArch { name, .. }] if name == "ppc64")
        );
    }
}

#[test]
fn build_ids_come_from_the_mapping_or_else_from_the_table() {
    let e = Attr::chains();
    let in_mapping = e
        .out()
        .u32(10)
        .u32(10)
        .words(&[BASE, 0x1000, 0])
        .u32(3)
        .raw(&[9; 20])
        .u32(5)
        .u32(2)
        .text("/a");
    let mut records = vec![e.sideband(10, USER_MODE | 1 << 14, in_mapping, P, 1)];
    let places = [
        (BASE + 0x1000, "/a"),
        (BASE + 0x2000, "/twice"),
        (BASE + 0x3000, "[vdso]"),
        (0xf000_0000, "[vdso]"),
    ];
    records.extend(places.map(|(start, path)| e.mmap(P, 1, [start, 0x1000, 0], true, path)));
    let chain = [IN_USER, BASE]
        .into_iter()
        .chain(places.map(|(start, _)| start + 8))
        .collect();
    records.push(e.sample(&Spec {
        task: P,
        time: 2,
        mode: USER_MODE,
        chain,
        ..Spec::default()
    }));
    let listed = [
        (1, "/a"),
        (2, "/twice"),
        (3, "/twice"),
        (4, "[vdso]"),
        (5, "[vdso32]"),
    ];
    let table = [
        listed
            .map(|(id, path)| build_id(USER_MODE, &[id; 8], path))
            .concat(),
        build_id(KERNEL_MODE, &[6; 20], "[kernel.kallsyms]"),
    ];

    let mut recording = stream(
        &Container::new(&e, records)
            .feature(2, table.concat())
            .file(),
    )
    .unwrap();
    let sample = recording.next_sample().unwrap().unwrap();
    let ids = sample
        .locations()
        .map(|(_, location)| match location.region() {
            Region::Binary(binary) => binary
                .identity()
                .build_id()
                .map(|id| id.as_bytes().to_vec()),
            other => panic!("{other:?}"),
        });
    assert_eq!(
        ids.collect::<Vec<_>>(),
        [
            Some(vec![9; 3]),
            Some(vec![1; 8]),
            None,
            Some(vec![4; 8]),
            Some(vec![5; 8])
        ]
    );
    assert_eq!(sample.kernel().build_id().unwrap().as_bytes(), [6; 20]);
}

#[test]
fn of_two_builds_under_one_path_the_size_of_the_code_picks_one() {
    let e = Attr::dwarf();
    let table = [1, 2]
        .map(|words| build_id(USER_MODE, &[words; 20], "/lib/shared"))
        .concat();
    for (length, path) in [(0x2000, "/bin/1"), (0x3000, "/bin/2")] {
        let records = vec![
            e.mmap(P, 1, [BASE, length, 0], true, "/lib/shared"),
            e.work(P, 2, path),
        ];
        let outcome = read(&Container::new(&e, records).feature(2, table.clone()).file());
        assert!(outcome.samples[0].is_in("/lib/shared", BASE), "{outcome:?}");
    }
}

#[test]
fn progress_rises_to_the_size_of_the_records() {
    let e = Attr::dwarf();
    let records: Vec<_> = (1..=100).map(|time| e.work(P, time, "/bin/1")).collect();
    let size = records.concat().len() as u64;
    let mut recording = stream(&Container::new(&e, records).file()).unwrap();
    let mut steps = Vec::new();
    while recording.next_sample().unwrap().is_some() {
        steps.push(recording.progress().0);
    }
    assert!(steps.is_sorted() && steps[49].abs_diff(size / 2) <= 1);
    assert_eq!(recording.progress(), (size, Some(size)));
}

#[test]
fn a_kcore_directory_gives_the_code_and_the_symbols_of_the_kernel() {
    let (e, directory) = (Attr::dwarf(), tempfile::tempdir().unwrap());
    let path = |name| directory.path().join(name);
    let mut kcore = program(1, CODE);
    let first_segment_address = 64 + 16;
    kcore[first_segment_address..][..8].copy_from_slice(&KERNEL_TEXT.to_le_bytes());
    fs::create_dir(path("kcore_dir")).unwrap();
    fs::write(path("kcore_dir/kcore"), kcore).unwrap();
    fs::write(path("kcore_dir/kallsyms"), "").unwrap();
    fs::write(path("data"), Container::new(&e, two_rounds(&e)).file()).unwrap();

    let mut recording = Recording::open(&directory, bare_session()).unwrap();
    assert_eq!(
        recording.kallsyms_path(),
        Some(&*path("kcore_dir/kallsyms"))
    );
    let sample = recording.next_sample().unwrap().unwrap();
    assert_eq!(
        sample.code(KERNEL_TEXT + CODE)[..6],
        sample.code(BASE + CODE)[..6]
    );
    assert!(sample.code(KERNEL_TEXT - 1).is_empty());
}

#[test]
fn a_listed_file_that_is_replaced_during_the_recording_gets_a_warning() {
    let e = Attr::dwarf();
    let mmap = |file: [u64; 3]| {
        let body = e
            .out()
            .u32(10)
            .u32(10)
            .words(&[BASE, 0x2000, 0])
            .words(&file)
            .u32(5)
            .u32(2)
            .text("/app");
        e.sideband(10, USER_MODE, body, P, 1)
    };
    // The device, the inode and its generation.
    for (second, is_replaced) in [
        ([8, 5, 1], false),
        ([8, 5, 0], false),
        ([9, 6, 2], false),
        ([8, 6, 1], true),
        ([8, 5, 2], true),
    ] {
        let container = Container::new(&e, vec![mmap([8, 5, 1]), mmap(second)])
            .feature(2, build_id(USER_MODE, &[1; 20], "/app"));
        match &read(&container.file()).warnings[..] {
            [Warning::Replaced { path, .. }] => assert!(is_replaced && path == "/app"),
            others => assert!(!is_replaced && others.is_empty()),
        }
    }
}
