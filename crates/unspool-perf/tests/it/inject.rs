//! An injected recording has the same stacks, and no snapshots.

use std::io::{self, Cursor};

use unspool::{End, Method};

use crate::build::*;

/// The input as a file and as a pipe, each written as a file and as a pipe.
fn copies(container: &Container) -> Vec<Vec<u8>> {
    let both = |input: Vec<u8>| {
        let (mut file, mut pipe) = (Cursor::new(Vec::new()), Vec::new());
        stream(&input)
            .unwrap()
            .inject_file(&mut file, drop)
            .unwrap();
        stream(&input)
            .unwrap()
            .inject_stream(&mut pipe, drop)
            .unwrap();
        [file.into_inner(), pipe]
    };
    [both(container.file()), both(container.pipe())].concat()
}

/// The addresses as a reader of recorded chains takes them: as they are stored.
fn stacks(bytes: &[u8]) -> Vec<(String, Vec<u64>)> {
    let (mut recording, mut stacks) = (stream(bytes).unwrap(), Vec::new());
    while let Some(sample) = recording.next_sample().unwrap() {
        assert!(sample.registers().is_none() && sample.event().snapshot_size().is_none());
        stacks.push((
            sample.event().name().to_owned(),
            sample
                .frames()
                .iter()
                .map(|frame| match frame.method() {
                    Method::Recorded => frame.address(),
                    _ => frame.lookup_address(),
                })
                .collect(),
        ));
    }
    assert_eq!(recording.warnings(), []);
    stacks
}

#[test]
fn every_form_of_copy_holds_the_unwound_stacks() {
    let chains = Attr {
        id: 8,
        ..Attr::chains().with(IDENTIFIER)
    };
    for fields in [0, CALLCHAIN] {
        let mut e = Attr::dwarf().with(IDENTIFIER | RAW);
        e.fields ^= fields;
        let spec = Spec::in_program(P, 7, "/bin/2", BASE).in_kernel();
        let records = [
            two_rounds(&e),
            vec![e.sample(&spec), chains.sample(&Spec { time: 8, ..spec })],
        ]
        .concat();
        let container = Container {
            events: vec![e.clone(), chains.clone()],
            ..Container::new(&e, compressed(&records, 99, 81))
        };

        let (user, kernel) = (
            vec![BASE + IN_WORK, BASE + AFTER_CALL - 1],
            vec![KERNEL_TEXT + 0x10, KERNEL_TEXT + 0x21],
        );
        let mut expected = vec![("walked".to_owned(), user.clone()); 3];
        expected.push((
            "walked".to_owned(),
            [&kernel[..if fields == 0 { 2 } else { 1 }], &user].concat(),
        ));
        expected.push(("recorded".to_owned(), kernel));
        for copy in copies(
            &container
                .names(&["walked", "recorded"])
                .feature(27, vec![1; 20]),
        ) {
            assert_eq!(stacks(&copy), expected);
        }
    }
}

#[test]
fn the_fields_around_the_stack_are_kept_and_the_snapshot_is_not() {
    let e = Attr::dwarf().with(RAW);
    let spec = Spec {
        stale: vec![0; 4096],
        ..Spec::in_program(P, 2, "/bin/1", BASE)
    };
    let container = Container::new(
        &e,
        [vec![e.load(P, 1, "/bin/1")], vec![e.sample(&spec); 20]].concat(),
    );
    for copy in copies(&container) {
        assert!(copy.len() * 100 < container.file().len());
        // The payload, padding, a run for each frame, and the footer.
        let tail = Out::default()
            .u32(36)
            .raw(&[0xee; 12])
            .raw(&[0; 4])
            .raw(&[0x80, 1, 1, 1])
            .words(&[BASE + AFTER_CALL])
            .u16(2)
            .raw(b"\0\x01USPL")
            .words(&[DATA_SOURCE])
            .bytes;
        assert!(
            stream(&copy)
                .unwrap()
                .next_sample()
                .unwrap()
                .unwrap()
                .record()
                .ends_with(&tail)
        );
    }
}

#[test]
fn methods_and_ends_survive_a_copy_and_a_copy_of_that() {
    let labelled = |bytes: &[u8]| {
        let (mut recording, mut all) = (stream(bytes).unwrap(), Vec::new());
        while let Some(sample) = recording.next_sample().unwrap() {
            let frames = sample.frames().iter();
            let frames: Vec<_> = frames.map(|it| (it.code_address(), it.method())).collect();
            all.push((sample.end(), sample.end_address(), frames));
        }
        all
    };
    let (e, whole) = (Attr::dwarf(), Spec::in_program(P, 2, "/bin/1", BASE));
    let cut = Spec {
        stack: vec![0],
        ..whole.clone()
    };
    let samples = [&whole, &cut, &whole.clone().in_kernel()].map(|spec| e.sample(spec));
    let container = Container::new(&e, [vec![e.load(P, 1, "/bin/1")], samples.into()].concat());

    let original = labelled(&container.file());
    let ends: Vec<_> = original.iter().map(|sample| sample.0).collect();
    assert_eq!(ends, [End::Root, End::SnapshotExhausted, End::Root]);
    for copy in copies(&container) {
        assert_eq!(labelled(&copy), original);
        let mut again = Vec::new();
        stream(&copy)
            .unwrap()
            .inject_stream(&mut again, drop)
            .unwrap();
        assert_eq!(labelled(&again), original);
    }
}

#[test]
fn build_ids_are_carried_from_either_form_to_the_other() {
    let e = Attr::dwarf();
    let table = [
        build_id(USER_MODE, &[1; 20], "/lib"),
        build_id(KERNEL_MODE, &[6; 20], "[kernel.kallsyms]"),
    ];
    for copy in copies(&Container::new(&e, [table.into(), two_rounds(&e)].concat())) {
        assert_eq!(
            stream(&copy)
                .unwrap()
                .session()
                .kernel()
                .build_id()
                .unwrap()
                .as_bytes(),
            [6; 20]
        );
    }
}

#[test]
fn a_full_disk_is_an_error() {
    let (e, mut room) = (Attr::dwarf(), [0; 300]);
    let mut recording = stream(&Container::new(&e, two_rounds(&e)).file()).unwrap();
    let error = recording
        .inject_file(Cursor::new(&mut room[..]), drop)
        .unwrap_err();
    assert_eq!(
        error.io_error().map(io::Error::kind),
        Some(io::ErrorKind::WriteZero)
    );
}
