//! PE code in a process: from the file, as .NET maps it, and as Wine's anonymous copy.

use std::path::Path;

use unspool::{Arch, End};
use unspool_elf::{Binaries, Search};
use unspool_perf::Session;

use crate::build::*;

const IMAGE: u64 = 0x1_4000_0000;
/// `RtlUserThreadStart` is the second function, and calls the first.
const IN_WORK: u64 = IMAGE + 0x1004;
const AFTER_CALL: u64 = IMAGE + 0x1019;

/// A PE file whose one section lies at offset 0x200 and at RVA 0x1000.
fn pe_file() -> Vec<u8> {
    let words = |words: &[u32]| {
        words
            .iter()
            .fold(Out::default(), |out, &it| out.u32(it))
            .bytes
    };
    let mut file = vec![0; 0x300];
    let mut put = |at: usize, bytes: &[u8]| file[at..][..bytes.len()].copy_from_slice(bytes);
    put(0, b"MZ");
    put(0x3c, &words(&[0x40, 0x4550, 0x1_8664, 0, 0, 0, 240, 0x20b]));
    // The directories of the exports and of the exceptions, and the section.
    put(0xc4, &words(&[16, 0x1080, 0x60, 0, 0, 0, 0, 0x1040, 24]));
    put(
        0x150,
        &words(&[0x100, 0x1000, 0x100, 0x200, 0, 0, 0, 0x6000_0020]),
    );
    // Each has `sub rsp, 8`.
    put(0x200, &[0x48, 0x83, 0xec, 8, 0x90]);
    put(
        0x210,
        &[0x48, 0x83, 0xec, 8, 0xe8, 0xe7, 0xff, 0xff, 0xff, 0xcc],
    );
    put(
        0x240,
        &words(&[0x1000, 0x1010, 0x1060, 0x1010, 0x1020, 0x1060]),
    );
    put(0x260, &[1, 4, 1, 0, 4, 0x02]);
    put(
        0x290,
        &words(&[1, 1, 1, 0x10a8, 0x10ac, 0x10b0, 0x1010, 0x10b4]),
    );
    put(0x2b4, b"RtlUserThreadStart");
    file
}

/// A sample's files and its end, after these mappings: start, length, offset, executable, path.
fn seen(mappings: &[([u64; 3], bool, &str)]) -> (Vec<String>, End, usize) {
    let event = Attr::dwarf();
    let mut session = Session::new(Binaries::new(Search::new())).with_arch(Arch::X86_64);
    session.add_event(&event.bytes(), &[event.id]).unwrap();
    let map = |&(place, is_code, path)| event.mmap(P, 1, place, is_code, path);
    let mut records: Vec<_> = mappings.iter().map(map).collect();
    records.push(event.sample(&Spec {
        ip: IN_WORK,
        registers: vec![(7, SP), (8, IN_WORK), (6, 0)],
        stack: vec![0, AFTER_CALL, 0, 0],
        ..Spec::in_program(P, 2, "/bin/1", 0)
    }));
    let sample = feed(&mut session, &records).remove(0);
    (sample.dsos, sample.end, session.binaries().problems().len())
}

fn with_file(name: &str, bytes: &[u8], test: impl FnOnce(&str)) {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, bytes).unwrap();
    test(path.to_str().unwrap());
}

const HEADER: [u64; 3] = [IMAGE, 0x1000, 0];
const COPY: ([u64; 3], bool, &str) = ([IMAGE + 0x1000, 0x1000, IMAGE + 0x1000], true, "//anon");

fn assert_generated((dsos, _, problems): (Vec<String>, End, usize)) {
    assert_eq!(
        (dsos, problems),
        (vec![format!("/tmp/perf-{}.map", P.0)], 0)
    );
}

#[test]
fn pe_code_is_its_files_however_it_was_mapped() {
    with_file("mapped.bin", &pe_file(), |path| {
        let whole = (vec![path.to_owned(); 2], End::Root, 0);
        assert_eq!(seen(&[([IMAGE + 0xe00, 0x1000, 0], true, path)]), whole);
        assert_eq!(seen(&[(HEADER, false, path), COPY]), whole);
        // Wine 8 first maps the header as code, so this serves without data mappings.
        assert_eq!(seen(&[(HEADER, true, path), COPY]), whole);
    });
}

#[test]
fn other_anonymous_code_stays_generated() {
    with_file("other.dll", &pe_file(), |path| {
        let larger = ([IMAGE + 0x1000, 0x3000, 0], true, "//anon");
        assert_generated(seen(&[(HEADER, false, path), larger]));
        let unloaded = ([IMAGE, 0x2000, IMAGE], false, "//anon");
        assert_generated(seen(&[(HEADER, false, path), unloaded, COPY]));
    });
    with_file("notes.txt", b"no program", |path| {
        assert_generated(seen(&[(HEADER, false, path), COPY]));
    });
    assert_generated(seen(&[(HEADER, false, "/gone/table"), COPY]));
}

#[test]
fn a_missing_or_damaged_pe_file_is_reported() {
    let missing = |path: &str| (vec![path.to_owned()], End::ModuleMissing, 1);
    assert_eq!(
        seen(&[(HEADER, false, "/gone/Work.EXE"), COPY]),
        missing("/gone/Work.EXE")
    );
    with_file("cut.exe", &pe_file()[..0x80], |path| {
        assert_eq!(seen(&[(HEADER, false, path), COPY]), missing(path));
    });
}

#[test]
fn a_processs_maps_show_the_copy_too() {
    with_file("listed.exe", &pe_file(), |path| {
        let maps = format!(
            "140000000-140001000 r--p 00000000 00:00 0 {path}\n140001000-140002000 r-xp 00000000 00:00 0\n"
        );
        let binaries = Binaries::new(Search::new());
        let space = binaries.address_space_from_maps(maps.as_bytes());
        let (binary, offset) = binaries.locate(&space, IN_WORK).unwrap();
        assert_eq!((binary.identity().path(), offset), (path.as_bytes(), 0x204));
    });
}
