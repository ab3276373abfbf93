//! The command under a memory cap, on inputs that are built to inflate.

use std::fs;
use std::io::Write;

use unspool::Arch;

use crate::Folder;
use crate::build::*;
use crate::image::{COMPRESSED, Image, PROGBITS, PT_LOAD, READ_EXECUTE};

impl Folder {
    /// Writes `perf.data` as `perf record -z -o -` would.
    fn record(&self, event: &Attr, records: impl IntoIterator<Item = Vec<u8>>) {
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        for (index, record) in records.into_iter().enumerate() {
            encoder.write_all(&record).unwrap();
            if index % 100 == 0 {
                encoder.write_all(&round()).unwrap();
            }
        }
        let stream = encoder.finish().unwrap();
        let pieces = stream
            .chunks(4096)
            .map(|piece| Out::default().raw(piece).record(81, 0));
        fs::write(
            self.path("perf.data"),
            Container::new(event, pieces.collect()).pipe(),
        )
        .unwrap();
    }

    /// The cap is `RLIMIT_DATA`, which counts what is allocated, and not the files that are mapped.
    #[track_caller]
    fn capped(&self, megabytes: u32, arguments: &str, code: i32, message: &str) {
        let ran = self.shell(&format!(
            "ulimit -d {megabytes}000; ulimit -t 30; unspool {arguments}"
        ));
        assert!(
            ran.code == Some(code) && ran.err.contains(message),
            "{arguments}: {:?} {:.999}",
            ran.code,
            ran.err
        );
    }
}

fn chain(e: &Attr, addresses: impl IntoIterator<Item = u64>) -> Vec<u8> {
    let chain = [IN_USER].into_iter().chain(addresses).collect();
    e.sample(&Spec {
        task: P,
        mode: USER_MODE,
        chain,
        ..Spec::default()
    })
}

/// A zstd frame of run-length blocks, each of which makes 128 KiB of 4 bytes.
fn bomb(blocks: usize, byte: u8) -> Vec<u8> {
    [
        &[0x28, 0xb5, 0x2f, 0xfd, 0, 0x38][..],
        &[2, 0, 0x10, byte].repeat(blocks),
    ]
    .concat()
}

#[test]
fn compression_bombs_and_huge_counts_are_refused() {
    let (folder, e) = (Folder::new(), Attr::dwarf());
    let refused = |bytes: Vec<u8>, message| {
        fs::write(folder.path("perf.data"), bytes).unwrap();
        folder.capped(1000, "script", 1, message);
    };
    let piece = Out::default().raw(&bomb(16_000, 0xf0)).record(81, 0);
    refused(
        Container::new(&e, vec![piece]).pipe(),
        "bytes from one compressed record",
    );
    let tracing_data = Out::default().u32(u32::MAX).record(66, 0);
    refused(
        Container::new(&e, vec![tracing_data]).pipe(),
        "bytes of metadata",
    );
    let mut events = Container::new(&e, vec![round()]);
    events.events.resize(20_000, e.clone());
    refused(events.file(), "16384 events");

    let image = Image::new(Arch::X86_64).segment(PT_LOAD, READ_EXECUTE, 0, 0x3000, [0; 0x3000]);
    let section = [image.words(&[2, 2 << 30, 1]), bomb(1 << 14, 0)].concat();
    image
        .section(".debug_frame", PROGBITS, COMPRESSED, section)
        .write(folder.path("bin/1"));
    folder.record(&e, [e.load(P, 1, "/bin/1"), e.work(P, 2, "/bin/1")]);
    folder.capped(
        1000,
        "script --binaries bin",
        0,
        "cannot decompress .debug_frame: it expands beyond the limit",
    );
}

#[test]
#[ignore = "takes several seconds"]
fn threads_mappings_and_binaries_all_at_their_limits_fit() {
    let (folder, e) = (Folder::new(), Attr::chains());
    let process = |pid: i32| {
        let path = |page: u64| {
            if page == 0 {
                format!("/{pid}")
            } else {
                "//anon".to_owned()
            }
        };
        let map = |page: u64| {
            e.mmap(
                (pid, pid),
                0,
                [BASE + page * 0x2000, 0x1000, 0],
                true,
                &path(page),
            )
        };
        let sample = e.sample(&Spec {
            task: (pid, pid),
            ..Spec::default()
        });
        (0..4).map(map).chain([sample]).collect::<Vec<_>>().concat()
    };
    folder.record(&e, (1..280_000).map(process));
    folder.capped(
        1000,
        "script -F tid >/dev/null",
        0,
        "over the limit on threads, mappings or binaries",
    );
}

#[test]
fn long_paths_do_not_fill_the_memory() {
    let (folder, e) = (Folder::new(), Attr::chains());
    let long = "x".repeat(4000);
    let map = |page: u64| {
        e.mmap(
            P,
            0,
            [BASE + page * 0x2000, 0x1000, 0],
            true,
            &format!("/{page}{long}"),
        )
    };
    folder.record(&e, (0..50_000).map(map));
    folder.capped(
        300,
        "script",
        0,
        "over the limit on threads, mappings or binaries",
    );
}

#[test]
fn script_keeps_the_text_of_only_so_many_addresses() {
    let (folder, e) = (Folder::new(), Attr::chains());
    let map = e.mmap(P, 0, [BASE, 1 << 30, 0], true, &"/x".repeat(2000));
    let samples = |count, depth| {
        let sample = |index: u64| chain(&e, (0..depth).map(|frame| BASE + index * depth + frame));
        [map.clone()]
            .into_iter()
            .chain((0..count).map(sample))
            .collect::<Vec<_>>()
    };
    folder.record(&e, samples(50, 1000));
    folder.capped(128, "script -F ip,dso >/dev/null", 0, "");
    folder.record(&e, samples(250, 8000).split_off(1));
    folder.capped(128, "script -F ip >/dev/null", 0, "");
}

#[test]
fn a_report_gives_up_past_its_memory_and_fold_keeps_no_text() {
    let (folder, e) = (Folder::new(), Attr::chains());
    let map = |page: u64, path: &str| {
        e.mmap(
            P,
            0,
            [BASE + page * 0x1000, 0x1000, 0],
            true,
            &path.repeat(4000).replacen(path, "/", 1),
        )
    };
    let sample = |index: u64| {
        chain(
            &e,
            (0..4000).map(|frame| BASE + u64::from(frame == index) * 0x1000 + 8),
        )
    };
    let records = |count| {
        [map(0, "a"), map(1, "b")]
            .into_iter()
            .chain((0..count).map(sample))
    };

    // Each line has 16 MB.
    folder.record(&e, records(100));
    folder.capped(100, "fold -o /dev/null", 0, "");
    let reports = [
        "fold",
        "firefox",
        #[cfg(feature = "flame")]
        "flame",
        #[cfg(feature = "pprof")]
        "pprof",
    ];
    for report in reports {
        folder.capped(
            1000,
            &format!("{report} --max-memory 1 -o out"),
            1,
            "more than 1 MiB; raise --max-memory",
        );
    }
    #[cfg(feature = "flame")]
    folder.capped(1000, "flame -o out", 1, "more than 640 MiB");
    // `report` keeps no stacks, but a row for each of these addresses.
    folder.record(&e, [map(0, "a"), chain(&e, BASE + 1..BASE + 4000)]);
    folder.capped(
        1000,
        "report --max-memory 1 -o out",
        1,
        "raise --max-memory",
    );
    assert!(!folder.path("out").exists());
}

#[test]
fn a_stack_of_huge_names_is_refused() {
    let (folder, e) = (Folder::new(), Attr::chains());
    let line = format!("{BASE:x} 10000 {}", "x".repeat(1 << 20));
    fs::write(folder.path("bin/perf-10.map"), line).unwrap();
    let map = e.mmap(P, 0, [BASE, 0x10000, 0], true, "//anon");
    for (command, step) in [("script", 0), ("fold", 0), ("fold", 1), ("report", 0)] {
        folder.record(
            &e,
            [
                map.clone(),
                chain(&e, (0..8000).map(|frame| BASE + 1 + frame * step)),
            ],
        );
        folder.capped(
            1000,
            &format!("{command} --binaries bin"),
            1,
            "names in one stack take more than 64 MiB",
        );
    }
}

#[test]
#[ignore = "takes several seconds"]
fn many_large_jit_maps_fit() {
    let (folder, e) = (Folder::new(), Attr::chains());
    let map = format!("{BASE:x} 10 {}\n", "x".repeat(1000)).repeat(30_000);
    fs::write(folder.path("map"), map).unwrap();
    let process = |pid| {
        let task = (pid, pid);
        fs::hard_link(
            folder.path("map"),
            folder.path(&format!("bin/perf-{pid}.map")),
        )
        .unwrap();
        let sample = e.sample(&Spec {
            task,
            ip: BASE,
            ..Spec::default()
        });
        [e.mmap(task, 0, [BASE, 0x1000, 0], true, "//anon"), sample].concat()
    };
    folder.record(&e, (1..30).map(process));
    folder.capped(500, "fold --binaries bin -o /dev/null", 0, "");
}
