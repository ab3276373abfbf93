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
fn padding_and_skippable_frames_are_no_damage() {
    let folder = Folder::new();
    let (stacks, plain) = (folder.unspool("fold"), folder.read("perf.data"));
    let skippable = b"\x50\x2a\x4d\x18\x04\0\0\0size".to_vec();
    let padded = [gzip, zstd, bzip2].map(|pack| [pack(&plain), vec![0; 100_000]].concat());
    for packed in padded
        .into_iter()
        .chain([[skippable, zstd(&plain)].concat()])
    {
        fs::write(folder.path("packed"), packed).unwrap();
        assert_eq!(folder.unspool("fold packed"), stacks);
    }
    fs::write(
        folder.path("packed"),
        [gzip(&plain), b"signature".to_vec()].concat(),
    )
    .unwrap();
    let ran = folder.shell("unspool fold packed --binaries bin");
    assert!(ran.out == stacks && ran.err.contains("other data follows"));
    // A frame header that asks for a window of 2 GiB.
    fs::write(folder.path("packed"), b"\x28\xb5\x2f\xfd\0\xa8\x09\0\0x").unwrap();
    assert!(
        folder
            .shell("unspool fold packed")
            .err
            .contains("zstd -d --long=31")
    );
}

/// A tar header in GNU's format.
fn member(name: &str, kind: u8, size: usize, target: &str) -> Vec<u8> {
    let mut header = vec![0; 512];
    let mut put = |at: usize, text: &[u8]| header[at..at + text.len()].copy_from_slice(text);
    put(0, name.as_bytes());
    put(124, format!("{size:011o}").as_bytes());
    put(148, b"        ");
    put(156, &[kind]);
    put(157, target.as_bytes());
    put(257, b"ustar  \0");
    let sum: u32 = header.iter().copied().map(u32::from).sum();
    header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    header
}

#[test]
fn a_small_archive_cannot_take_much_or_write_elsewhere() {
    let folder = Folder::new();
    let outside = folder.path("bin").display().to_string();
    let mebibytes = |count| zstd(&vec![b'a'; 1 << 20]).repeat(count);
    let mut deep = "d/".repeat(1900).into_bytes();
    deep.resize(4096, b'x');
    let named = [
        member("name", b'L', 4096, ""),
        deep,
        member("x", b'0', 0, ""),
    ];
    let through_link = [
        member("link", b'2', 0, &outside),
        member("link/new", b'0', 0, ""),
    ];
    for (start, rest, why) in [
        (
            member("name", b'L', 300 << 20, ""),
            300,
            "name is over 1 MiB",
        ),
        (
            member("large", b'V', 2000 << 20, ""),
            2000,
            "256 times its size",
        ),
        (named.concat(), 0, "1 of its members are passed over"),
        (member("../new", b'0', 0, ""), 0, "1 of its members"),
        (through_link.concat(), 0, "1 of its members"),
    ] {
        fs::write(
            folder.path("archive"),
            [zstd(&start), mebibytes(rest)].concat(),
        )
        .unwrap();
        let ran = folder.shell(
            "ulimit -d 200000; TMPDIR=bin unspool fold --buildid-dir archive --binaries bin",
        );
        assert!(ran.code == Some(0) && ran.err.contains(why), "{}", ran.err);
        assert_eq!(folder.ok("ls -A bin"), "demo\n");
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
fn nothing_is_made_of_a_stream_that_fails_its_checksum() {
    let folder = Folder::new();
    let dump = include_bytes!("../../../../fuzz/seeds/core_dump/x86_64");
    folder.ok("echo old >out; unspool inject --binaries bin -o - >pipe.data");
    let damage = |contents: &[u8]| {
        let mut packed = gzip(contents);
        let checksum = packed.len() - 8;
        packed[checksum] ^= 1;
        fs::write(folder.path("packed"), packed).unwrap();
    };
    let is_blamed = |error: String| error.contains("packed: its gzip stream is damaged");
    for recording in ["perf.data", "pipe.data"] {
        damage(&folder.read(recording));
        for command in ["script", "report", "fold", "firefox", "inject"] {
            let command = format!("unspool {command} packed --binaries bin -o out");
            assert!(is_blamed(folder.fails(&command)), "{command}");
            assert_eq!(folder.read("out"), b"old\n");
        }
    }
    damage(dump);
    assert!(is_blamed(folder.fails("unspool core packed")));
}

/// bzip2 gives out a block's contents before it has compared their checksum.
#[test]
fn contents_that_make_no_sense_are_blamed_on_the_damaged_stream() {
    let folder = Folder::new();
    let dump = include_bytes!("../../../../fuzz/seeds/core_dump/x86_64");
    for (command, contents) in [("fold", folder.read("perf.data")), ("core", dump.to_vec())] {
        let mut packed = bzip2(&contents);
        // In the index of the block's first byte, so that the contents come out rotated.
        packed[16] ^= 1;
        fs::write(folder.path("packed"), packed).unwrap();
        let error = folder.fails(&format!("unspool {command} packed"));
        assert!(
            error.contains("packed: its bzip2 stream is damaged"),
            "{error}"
        );
    }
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
            .contains("perf.data: cannot unpack it as a tar archive, so none of it is used: it has an invalid header")
    );

    // Only the checksum at the very end shows that a name has changed.
    let good = folder.read("plain");
    folder.replace("plain", b"\0shuffle\0", b"\0scuffle\0");
    let checked = |bytes: &[u8]| {
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        encoder.include_checksum(true).unwrap();
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    for (pack, trailer) in [(gzip as fn(&[u8]) -> _, 8), (checked, 4)] {
        let (bad, good) = (pack(&folder.read("plain")), pack(&good));
        let damaged = [&bad[..bad.len() - trailer], &good[good.len() - trailer..]].concat();
        fs::write(folder.path("damaged"), damaged).unwrap();
        let ran = folder.shell("unspool fold --buildid-dir damaged --symfs tmp");
        assert!(ran.err.contains("none of it is used") && ran.err.contains("is damaged"));
        assert!(!ran.out.contains("uffle") && ran.out.contains("[demo]"));
    }

    // The shell's output ends only when all that the command started have ended.
    folder.ok("mkfifo fifo; TMPDIR=tmp unspool fold fifo --buildid-dir plain & exec 3>fifo; test -d tmp/* && kill -KILL $!");
    assert_eq!(folder.ok("ls -A tmp"), "");
}
