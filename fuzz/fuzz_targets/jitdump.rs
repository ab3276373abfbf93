//! Any bytes as a jitdump and as a perf map: a file that grows gives what the whole one does.
#![no_main]

use unspool_builders::perf as build;

use build::{Attr, BASE, Jitdump, P, Spec, WithData};
use unspool::{Arch, End};
use unspool_elf::Binaries;
use unspool_perf::{Region, Session};

/// Low, so that small numbers in the input land in it.
const CODE: [u64; 3] = [0, 0x1000, 0];

type Seen = (Option<Vec<u8>>, Option<u32>, End);

/// Writes each version of the file in turn, and gives what samples see after the last.
fn replay(name: &str, versions: &[&[u8]], event: &Attr) -> Vec<Seen> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, "").unwrap();
    let binaries = Binaries::new(WithData(folder.path().into()));
    let mut session = Session::new(binaries).with_arch(Arch::X86_64);
    session.add_event(&event.bytes(), &[]).unwrap();
    let mappings = [
        event.load(P, 1, "/bin/1"),
        event.mmap(P, 1, CODE, true, "//anon"),
        event.mmap(P, 1, [0x1000, 0x1000, 0], true, "/memfd:a (deleted)"),
        event.mmap(P, 1, [0x8000, 0x1000, 0], true, "/jit-10.dump"),
    ];
    build::feed(&mut session, &mappings);
    let mut seen = Vec::new();
    for bytes in versions {
        std::fs::write(&path, bytes).unwrap();
        seen.clear();
        for pc in (0..0x100).step_by(23) {
            let mut spec = Spec::in_program(P, 1 << 32, "/bin/1", BASE);
            spec.registers[1].1 = pc;
            let look = |sample: &unspool_perf::Sample<'_>| {
                let Region::Generated { code, .. } = sample.locate(pc).region() else {
                    panic!("{pc:#x} is generated code");
                };
                assert!(code.is_none_or(|code| code.range().contains(&pc)));
                let name = code.and_then(|code| code.name()).map(<[u8]>::to_vec);
                seen.push((
                    name,
                    code.and_then(|code| Some(code.line(pc)?.1)),
                    sample.end(),
                ));
            };
            session.feed(&event.sample(&spec), look).unwrap();
        }
    }
    seen
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let timed = Attr::dwarf().monotonic();
    let (name, event, file) = match bytes {
        [0, rest @ ..] => ("perf-10.map", timed, rest.to_vec()),
        [1, rest @ ..] => ("jit-10.dump", timed, rest.to_vec()),
        [2, rest @ ..] => (
            "jit-10.dump",
            Attr::dwarf(),
            [&Jitdump::new().0[..], rest].concat(),
        ),
        _ => (
            "jit-10.dump",
            timed,
            [&Jitdump::new().0[..], bytes].concat(),
        ),
    };
    let half = &file[..file.len() / 2];
    assert_eq!(
        replay(name, &[half, &file[..]], &event),
        replay(name, &[&file[..]], &event)
    );
});
