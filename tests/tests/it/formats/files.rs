//! The crates that read the files.

use std::ops::Range;

use object::{Object, ObjectSection, ObjectSegment};
use unspool::{AddressSpace, Arch, End, ModuleHandle, Unwinder};
use unspool_macho::MachOFile;
use unspool_pe::PeFile;
use unspool_synthetic::{check_macho, check_pe};
use unspool_tests::Run;

use super::{dotnet, kept, program};

/// Every sample of the run must have its true stack, through these mappings alone.
fn assert_unwinds(
    run: &Run,
    handle: ModuleHandle,
    ranges: impl Iterator<Item = (Range<u64>, u64)>,
) {
    let (mut space, mut unwinder) = (AddressSpace::new(), Unwinder::new());
    ranges.for_each(|(range, offset)| space.map(range, offset, handle.clone()));
    for sample in run.samples() {
        let trace = unwinder.unwind(&space, &sample.registers(), sample.snapshot());
        let mut callers: Vec<u64> = trace.frames()[1..].iter().map(|it| it.address()).collect();
        // Without symbols, nothing marks the root.
        if trace.end() != End::Root {
            callers.truncate(sample.callers.len());
        }
        assert_eq!(callers, sample.callers, "at {:#x}", sample.pc);
    }
}

fn macho(bytes: Vec<u8>) -> MachOFile {
    MachOFile::all_from_bytes(bytes).unwrap().remove(0)
}

/// A universal file, whose header is big-endian.
fn universal(slices: &[Vec<u8>]) -> Vec<u8> {
    let (mut header, mut body) = (vec![0xcafe_babe, slices.len() as u32], Vec::new());
    for slice in slices {
        header.extend([0, 0, 0x4000 + body.len() as u32, slice.len() as u32, 0]);
        body.extend(slice);
    }
    let mut bytes: Vec<u8> = header.into_iter().flat_map(u32::to_be_bytes).collect();
    bytes.resize(0x4000, 0);
    [bytes, body].concat()
}

#[test]
fn a_loaded_pe_image_serves_as_its_file_does() {
    for name in ["pe-x86_64-clang", "pe-aarch64-clang"] {
        let bytes = program(name);
        let parsed = object::File::parse(&*bytes).unwrap();
        let mut memory = bytes[..0x400].to_vec();
        for section in parsed.sections() {
            memory.resize(
                (section.address() - parsed.relative_address_base()) as usize,
                0,
            );
            memory.extend(section.data().unwrap());
        }
        let file = PeFile::from_image(memory).unwrap();
        assert_unwinds(
            &kept(name),
            file.handle(),
            file.code_ranges(file.image_base()),
        );
    }
}

#[test]
fn a_text_segment_serves_as_in_the_shared_cache() {
    for name in ["macho-x86_64-clang", "macho-aarch64-clang"] {
        let bytes = program(name);
        let parsed =
            object::read::macho::MachOFile64::<object::LittleEndian>::parse(&*bytes).unwrap();
        let segment = parsed.segments().find(|it| it.name() == Ok(Some("__TEXT")));
        let mut text = segment.unwrap().data().unwrap().to_vec();
        // There the segment's file offset is far from 0. It follows the name, address and size.
        let name_at = text.windows(6).position(|name| name == b"__TEXT").unwrap();
        text[name_at + 35] = 0x40;
        let starts = parsed.macho_load_commands().unwrap().find_map(|command| {
            let command = command
                .ok()
                .filter(|it| it.cmd() == object::macho::LC_FUNCTION_STARTS)?;
            let table: &object::macho::LinkeditDataCommand<_> = command.data().ok()?;
            table.data(object::LittleEndian, &*bytes).ok()
        });
        let file = MachOFile::from_text_segment(text, starts.unwrap().to_vec()).unwrap();
        assert_unwinds(
            &kept(name),
            file.handle(),
            file.code_ranges(file.image_base()),
        );
    }
}

#[test]
fn a_universal_file_gives_each_architecture_that_can_be_unwound() {
    let names = ["macho-x86_64-clang", "macho-aarch64-clang"];
    let slices = [
        program(names[0]),
        vec![0xce, 0xfa, 0xed, 0xfe, 7],
        program(names[1]),
    ];
    let files = MachOFile::all_from_bytes(universal(&slices)).unwrap();
    let arches: Vec<Arch> = files.iter().map(MachOFile::arch).collect();
    assert_eq!(arches, [Arch::X86_64, Arch::Aarch64]);
    for (file, name) in files.iter().zip(names) {
        assert_eq!(file.uuid().unwrap(), macho(program(name)).uuid().unwrap());
        assert_unwinds(
            &kept(name),
            file.handle(),
            file.code_ranges(file.image_base()),
        );
    }
}

#[test]
fn code_ranges_follow_the_load_address() {
    let pe = PeFile::from_bytes(program("pe-x86_64-clang")).unwrap();
    let (range, offset) = pe.code_ranges(0x7000_0000).next().unwrap();
    assert_eq!((range.start, offset), (0x7000_1000, 0x400));
    assert_eq!(pe.module_address_of(offset), Some(pe.image_base() + 0x1000));
    assert_eq!(pe.code_ranges(u64::MAX - 0x1000).count(), 0);
    let (range, offset) = macho(program("macho-aarch64-clang"))
        .code_ranges(0x7000_0000)
        .next()
        .unwrap();
    assert_eq!((range, offset), (0x7000_0000..0x7000_4000, 0));
}

/// The names of the functions on the stack at the last sample in the first one.
fn chain(run: &str, innermost: &str, name_at: impl Fn(u64) -> Option<Vec<u8>>) -> String {
    let name = |address| String::from_utf8(name_at(address).unwrap_or(b"?".into())).unwrap();
    let run = kept(run);
    let sample = run
        .samples()
        .filter(|sample| name(sample.pc) == innermost)
        .last()
        .unwrap();
    let callers: Vec<String> = sample
        .callers
        .iter()
        .map(|address| name(address - 1))
        .collect();
    callers.join(" ")
}

#[test]
fn a_pe_file_has_the_names_of_its_symbols_and_exports() {
    let chain = |run, innermost| {
        let file = PeFile::from_bytes(program(run)).unwrap();
        chain(run, innermost, |address| {
            Some(file.symbol_at(address)?.name().into())
        })
    };
    assert_eq!(
        chain("pe-x86_64-gcc", "variadic"),
        "everything begin RtlUserThreadStart"
    );
    assert_eq!(
        chain("pe-x86-gcc", "pops@8"),
        "by_hand begin RtlUserThreadStart"
    );
    // The leaf that follows the one export is none of it.
    assert_eq!(chain("pe-x86_64-clang", "?"), "? ? RtlUserThreadStart");
}

#[test]
fn a_macho_file_has_the_names_of_its_symbols_exports_and_stubs() {
    for run in ["macho-x86_64-clang", "macho-aarch64-clang"] {
        let chain = |bytes, innermost| {
            let file = macho(bytes);
            chain(run, innermost, |address| {
                Some(file.symbol_at(address)?.name().into())
            })
        };
        assert_eq!(
            chain(program(run), "needs_dwarf"),
            "by_hand begin thread_start"
        );
        assert_eq!(chain(program(run), "imported@stub"), "begin thread_start");
        // Without `LC_SYMTAB`, whose number is 2 and size 24, the local functions have no name.
        let mut stripped = program(run);
        let at = stripped
            .windows(8)
            .position(|it| it == [2, 0, 0, 0, 24, 0, 0, 0]);
        stripped[at.unwrap()] = 0x7f;
        assert_eq!(chain(stripped.clone(), "by_hand"), "begin thread_start");
        let local = macho(program(run))
            .symbols()
            .iter()
            .find(|it| it.name() == b"needs_dwarf")
            .cloned();
        assert!(
            macho(stripped)
                .symbol_at(local.unwrap().range().start)
                .is_none()
        );
    }
}

#[test]
fn an_error_names_the_file_and_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let errors = |bytes: &[u8]| {
        std::fs::write(&path, bytes).unwrap();
        let (pe, macho) = (PeFile::open(&path), MachOFile::open_all(&path));
        let messages = [pe.unwrap_err().to_string(), macho.unwrap_err().to_string()];
        messages.map(|it| {
            it.strip_prefix(&format!("{}: ", path.display()))
                .unwrap()
                .to_owned()
        })
    };
    assert_eq!(
        errors(b"\x7fELF"),
        ["not a PE file", "not a 64-bit Mach-O file"]
    );
    assert!(errors(&dotnet::assembly()[..0x100])[0].starts_with("damaged or cut short"));
    assert!(errors(&program("macho-x86_64-clang")[..0x100])[1].starts_with("damaged or cut short"));
    let mut itanium = dotnet::assembly();
    itanium[0x44..0x46].copy_from_slice(&[0, 2]);
    assert_eq!(
        errors(&itanium)[0],
        "a PE file for machine 0x0200, which cannot be unwound"
    );
    assert!(
        PeFile::open(folder.path())
            .unwrap_err()
            .to_string()
            .ends_with("not a regular file")
    );
}

#[test]
fn sections_and_architectures_are_limited() {
    let sections = |count: u16| {
        let mut bytes = dotnet::assembly();
        bytes[0x46..0x48].copy_from_slice(&count.to_le_bytes());
        bytes.resize(0x4000, 0);
        PeFile::from_bytes(bytes)
            .map(drop)
            .map_err(|error| error.to_string())
    };
    assert_eq!(sections(256), Ok(()));
    assert_eq!(sections(257).unwrap_err(), "it has more than 256 sections");
    let slices =
        |count| MachOFile::all_from_bytes(universal(&vec![program("macho-x86_64-clang"); count]));
    assert_eq!(slices(32).unwrap().len(), 32);
    assert_eq!(
        slices(33).unwrap_err().to_string(),
        "it has more than 32 architectures"
    );
}

#[test]
fn damaged_files_end_every_walk_alike() {
    let pe =
        ["pe-x86_64-gcc", "pe-aarch64-clang"].map(|name| (program(name), check_pe as fn(&[u8])));
    let macho = ["macho-x86_64-clang", "macho-aarch64-clang"]
        .map(|name| (program(name), check_macho as fn(&[u8])));
    for (bytes, check) in pe
        .into_iter()
        .chain(macho)
        .chain([(dotnet::assembly(), check_pe as fn(&[u8]))])
    {
        let used: Vec<usize> = (0..bytes.len()).filter(|&at| bytes[at] != 0).collect();
        for &at in used.iter().step_by(used.len() / 40) {
            let mut damaged = bytes.clone();
            damaged[at] ^= 0xff;
            check(&damaged);
            check(&bytes[..at]);
        }
    }
}
