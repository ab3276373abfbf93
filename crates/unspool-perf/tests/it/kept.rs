//! The names of generated code that a recording keeps as it is written.

use std::collections::BTreeSet;
use std::io::Cursor;

use proptest::prelude::*;
use unspool::Arch;
use unspool_perf::internal::Writer;
use unspool_perf::{Recording, Region};

use crate::build::*;

const JIT: u64 = 0x7f00_0000_0000;
const DUMP: &str = "/tmp/jit-10.dump";
const CODE: &[u8] = b"private code";

/// A recording with samples in generated code, each at a time and an offset.
fn record(samples: &[(u64, u64)], keep: impl FnOnce(&mut Writer, &BTreeSet<u64>)) -> Vec<u8> {
    let e = Attr::dwarf().monotonic();
    let (mut session, file) = (
        session(Arch::X86_64, &e),
        tempfile::NamedTempFile::new().unwrap(),
    );
    let mut writer = Writer::new(file.reopen().unwrap(), session.events(), &[0]).unwrap();
    for (start, path) in [(JIT, "//anon"), (JIT + 0x8000, DUMP)] {
        writer.add_record(&e.mmap(P, 1, [start, 0x1000, 0], true, path));
    }
    for &(time, offset) in samples {
        let mut spec = Spec::in_program(P, time, "/bin/1", BASE);
        (spec.ip, spec.registers[1].1) = (JIT + offset, JIT + offset);
        session
            .feed(&e.sample(&spec), |sample| writer.add_sample(sample))
            .unwrap();
        writer.flush().unwrap();
    }
    keep(
        &mut writer,
        &samples.iter().map(|(_, offset)| JIT + offset).collect(),
    );
    writer.finish().unwrap();
    std::fs::read(file.path()).unwrap()
}

/// For each sample, the name and the line of its piece, or else the perf map that was kept.
fn names(file: &[u8]) -> Vec<String> {
    let mut recording =
        Recording::from_reader(Cursor::new(file.to_vec()), "test", bare_session()).unwrap();
    let (mut names, text) = (Vec::new(), |bytes: &[u8]| {
        String::from_utf8_lossy(bytes).into_owned()
    });
    while let Ok(Some(sample)) = recording.next_sample() {
        let address = sample.ip().unwrap_or(0);
        names.push(match sample.locate(address).region() {
            Region::Generated {
                code: Some(code), ..
            } => {
                let line = code.line(address).map(|(_, line)| format!(":{line}"));
                text(code.name().unwrap_or_default()) + &line.unwrap_or_default()
            }
            Region::Generated {
                perf_map: Some(map),
                ..
            } => text(map),
            _ => String::new(),
        });
    }
    names
}

#[test]
fn names_that_are_larger_than_a_record_survive_a_pipe() {
    let name = "long".repeat(50_000);
    let file = record(&[(5, 1)], |writer, _| {
        writer.name_code(10, 1, JIT..JIT + 16, name.as_bytes());
    });
    let mut recording =
        Recording::from_reader(Cursor::new(file.clone()), "test", bare_session()).unwrap();
    let mut piped = Vec::new();
    recording.inject_stream(&mut piped, drop).unwrap();
    assert!(names(&file)[0].len() > 1 << 16 && names(&piped) == names(&file));
}

fn dump() -> Vec<u8> {
    let dump = Jitdump::new()
        .lines(2, JIT, &[(JIT, b"a.js", 7)])
        .load(2, JIT, "first", CODE)
        .lines(3, JIT + 0x100, &[(JIT + 0x100, b"idle.js", 1)])
        .load(3, JIT + 0x100, "idle", CODE)
        .load(4, JIT + 0x200, "moved", CODE)
        .load(20, JIT, "second", CODE)
        .move_code(21, JIT + 0x200, JIT + 0x300, CODE.len())
        .move_code(22, JIT + 0x300, JIT + 0x400, CODE.len());
    dump.0
}

fn with_dump(dump: &[u8]) -> Vec<u8> {
    record(&[(10, 4), (30, 4), (31, 0x404)], |writer, addresses| {
        let _ = writer.keep_jitdump(10, DUMP.as_bytes(), Cursor::new(dump), addresses);
    })
}

#[test]
fn a_jitdump_leaves_the_pieces_that_were_sampled_with_their_times_and_without_their_code() {
    let file = with_dump(&dump());
    assert_eq!(names(&file), ["first:7", "second", "moved"]);
    for absent in [&b"idle"[..], CODE] {
        assert!(!file.windows(absent.len()).any(|bytes| bytes == absent));
    }
    assert_eq!(
        names(&with_dump(&dump()[..dump().len() - 1])),
        ["first:7", "second", ""]
    );
}

#[test]
fn a_perf_map_leaves_its_whole_lines_that_were_sampled_also_when_it_is_written_anew() {
    let file = record(&[(10, 4), (11, 0x104)], |writer, addresses| {
        for map in [
            "7f0000000000 8 old\n7f0000000100 8 stays\n7f0000000200 8 idle\n",
            "7f0000000100 8 stays\n7f0000000000 8 new\n7f0000000100 8 half writ",
        ] {
            writer.keep_perf_map(10, map.as_bytes(), addresses).unwrap();
        }
    });
    assert_eq!(
        names(&file)[0],
        "7f0000000000 8 old\n7f0000000100 8 stays\n7f0000000000 8 new\n"
    );
}

#[test]
fn a_name_that_the_recorder_gives_holds_from_its_time_on() {
    let file = record(&[(5, 4), (10, 4), (20, 4)], |writer, _| {
        writer.name_code(10, 10, JIT..JIT + 8, b"first");
        writer.name_code(10, 20, JIT + 2..JIT + 6, b"second");
    });
    assert_eq!(names(&file), ["", "first", "second"]);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn damage_to_a_jitdump_or_to_what_was_kept_of_it_costs_no_sample(
        at in 0..dump().len(),
        from_end in 1..400usize,
        byte: u8,
    ) {
        let mut dump = dump();
        dump[at] = byte;
        let mut file = with_dump(&dump);
        prop_assert_eq!(names(&file).len(), 3);
        let magic = file.windows(4).rposition(|bytes| bytes == b"USPL").unwrap();
        let at = file.len().saturating_sub(from_end).max(magic);
        file[at] = byte;
        prop_assert_eq!(names(&file).len(), 3);
    }
}
