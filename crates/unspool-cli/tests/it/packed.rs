//! Recordings and archives as they come from another machine.

use std::fs;
use std::io::Write;

use unspool_elf::ElfFile;

use crate::Folder;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn bzip2(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = bzip2::write::BzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

#[test]
fn a_compressed_recording_gives_the_same_stacks_from_a_file_or_a_pipe() {
    let folder = Folder::new();
    let (stacks, plain) = (folder.unspool("fold"), folder.read("perf.data"));
    for pack in [gzip, zstd, bzip2] {
        // Parallel compressors write one stream after another.
        fs::write(
            folder.path("packed"),
            [pack(&plain[..999]), pack(&plain[999..])].concat(),
        )
        .unwrap();
        assert_eq!(folder.unspool("fold packed"), stacks);
        assert_eq!(
            folder.ok("cat packed | unspool fold - --binaries bin"),
            stacks
        );
    }
}

#[test]
fn a_compressed_core_dump_gives_the_same_threads() {
    let folder = Folder::new();
    let dump = include_bytes!("../../../../fuzz/seeds/core_dump/x86_64");
    fs::write(folder.path("core"), dump).unwrap();
    fs::write(folder.path("core.zst"), zstd(dump)).unwrap();
    let threads = folder.ok("unspool core core");
    assert!(threads.contains("end: ") && threads == folder.ok("unspool core core.zst"));
}

#[test]
fn a_cut_stream_gives_what_it_holds_and_says_so() {
    let folder = Folder::new();
    let packed = gzip(&folder.read("perf.data"));
    fs::write(folder.path("cut"), &packed[..packed.len() / 2]).unwrap();
    let ran = folder.shell("unspool fold cut --binaries bin --arch x86_64");
    assert!(
        ran.out.contains(";main;") && ran.err.contains("cut: its gzip stream is cut short"),
        "{}",
        ran.err
    );
}

#[test]
fn an_archive_is_a_build_id_cache_and_leaves_nothing_behind() {
    let folder = Folder::new();
    let id = ElfFile::open(folder.path("bin/demo"))
        .unwrap()
        .build_id()
        .unwrap()
        .to_string();
    let (link, stored) = (
        format!(".build-id/{}/{}", &id[..2], &id[2..]),
        format!("tmp/demo/demo/{id}"),
    );
    folder.ok(&format!(
        "mkdir -p tmp cache/{stored} cache/.build-id/{}; cp bin/demo cache/{stored}/elf; \
         ln -s ../../{stored} cache/{link}; tar -cf plain -C cache .",
        &id[..2]
    ));
    fs::write(
        folder.path("perf.symbols.tar.bz2"),
        bzip2(&folder.read("plain")),
    )
    .unwrap();
    folder.ok("tar -cf all perf.data perf.symbols.tar.bz2");
    for archive in ["plain", "perf.symbols.tar.bz2", "all"] {
        let stacks = folder.ok(&format!(
            "TMPDIR=tmp unspool fold --buildid-dir {archive}; ls -A tmp"
        ));
        assert_eq!(stacks, folder.unspool("fold"), "{archive}");
    }
    let ran = folder.shell("unspool fold --buildid-dir perf.data");
    assert!(
        ran.err
            .contains("perf.data: cannot unpack it as a tar archive")
    );

    // The shell's output ends only when all that the command started have ended.
    folder.ok("mkfifo fifo; TMPDIR=tmp unspool fold fifo --buildid-dir plain & exec 3>fifo; test -d tmp/* && kill -KILL $!");
    assert_eq!(folder.ok("ls -A tmp"), "");
}
