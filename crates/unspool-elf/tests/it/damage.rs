//! Damaged files, and the limits on what a file can inflate.

use std::fs;

use unspool::Arch;
use unspool_elf::ElfFile;

use crate::image::{COMPRESSED, Image, PROGBITS, PT_LOAD, PT_NOTE, note};
use crate::program::build;

fn read_everything(bytes: Vec<u8>) -> bool {
    let Ok(file) = ElfFile::from_bytes(bytes) else {
        return false;
    };
    file.handle(Some(&file));
    let names = file
        .symbols()
        .chain(file.dynamic_symbols())
        .map(|symbol| symbol.name());
    names
        .chain(file.imports().map(|import| import.name()))
        .any(|name| name == b"middle")
}

#[test]
fn a_damaged_or_cut_binary_gives_what_is_readable() {
    let folder = build(
        "chain",
        "cc -O2 -g -gz -shared -fPIC -Wl,-z,noseparate-code $SRC -o chain",
    );
    let whole = fs::read(folder.path().join("chain")).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let rounds = (0..1000).map(|round| {
        let mut bytes = whole.clone();
        for _ in 0..random.usize(1..40) {
            // The headers and tables are at the two ends.
            let at = [random.usize(..2048), bytes.len() - 1 - random.usize(..4096)][round % 2];
            bytes[at] = [0, 0xff, random.u8(..)][random.usize(..3)];
        }
        if round % 5 == 0 {
            bytes.truncate(random.usize(..bytes.len()));
        }
        read_everything(bytes)
    });
    assert!(rounds.filter(|&named| named).count() > 500);
    assert!(read_everything(whole[..whole.len() / 2].to_vec()));
}

#[test]
fn an_error_names_the_file_and_the_cause() {
    let folder = tempfile::TempDir::new().unwrap();
    let path = crate::image::write(folder.path().join("cut"), &Image::library(1).bytes()[..70]);
    let message = ElfFile::open(&path).unwrap_err().to_string();
    assert!(
        message.starts_with(&format!("{}: damaged or cut short", path.display())),
        "{message}"
    );
    let packed = ElfFile::from_bytes(vec![0x28, 0xb5, 0x2f, 0xfd, 0]).unwrap_err();
    assert!(packed.to_string().contains("compressed with zstd"));
    let missing = ElfFile::open("/nonexistent").unwrap_err();
    assert_eq!(missing.to_string(), "/nonexistent: not found");
    assert_eq!(
        missing.io_error().unwrap().kind(),
        std::io::ErrorKind::NotFound
    );
}

/// A zstd frame of run-length blocks, each of which makes 128 KiB of 4 bytes (RFC 8878, 3.1.1.2).
fn zstd_section(blocks: u64) -> ElfFile {
    let image = Image::new(Arch::X86_64);
    let mut bytes = image.words(&[2, blocks << 17, 1]);
    bytes.extend([0x28, 0xb5, 0x2f, 0xfd, 0, 0x38]);
    bytes.extend((1..=blocks).flat_map(|block| [2 | u8::from(block == blocks), 0, 0x10, 0]));
    image
        .section(".debug_frame", PROGBITS, COMPRESSED, bytes)
        .file()
}

#[test]
fn a_small_section_may_expand_to_16_mib_and_no_further() {
    assert_eq!(
        zstd_section(128).section(".debug_frame").unwrap().len(),
        16 << 20
    );
    assert!(zstd_section(129).section(".debug_frame").is_none());
    assert!(zstd_section(1 << 16).section(".debug_frame").is_none());
}

#[test]
#[cfg(feature = "debugdata")]
#[ignore = "needs xz"]
fn gnu_debugdata_has_the_same_limit_and_one_on_its_decoder() {
    let unpacks = |size: &str, dictionary: &str| {
        let folder = build(
            "chain",
            &format!(
                "cc $SRC -o mini; truncate -s {size} mini; xz --lzma2=preset=0,dict={dictionary} mini"
            ),
        );
        let packed = fs::read(folder.path().join("mini.xz")).unwrap();
        Image::library(1)
            .section(".gnu_debugdata", PROGBITS, 0, packed)
            .file()
            .mini_debug_file()
            .is_some()
    };
    assert!(unpacks("16M", "1M") && !unpacks("17M", "1M"));
    assert!(unpacks("1M", "64M") && !unpacks("1M", "128M"));
}

#[test]
fn program_headers_are_limited() {
    let image = (0..4096).fold(Image::new(Arch::X86), |image, _| {
        image.segment(PT_LOAD, 5, 0, 0, [])
    });
    assert!(ElfFile::from_bytes(image.bytes()).is_ok());
    let error = ElfFile::from_bytes(image.segment(PT_LOAD, 5, 0, 0, []).bytes()).unwrap_err();
    assert_eq!(error.to_string(), "it has more than 4096 program headers");
}

#[test]
fn a_build_id_is_limited() {
    let id_of = |length| {
        Image::new(Arch::X86)
            .build_id(&vec![1; length])
            .file()
            .build_id()
            .cloned()
    };
    assert!(id_of(64).is_some() && id_of(65).is_none() && id_of(0).is_none());
}

#[test]
fn a_name_with_no_end_is_cut() {
    let image = Image::new(Arch::X86_64);
    // A null symbol, then a function of section 1. `sh_link` then names the strings.
    let mut bytes = image
        .clone()
        .section(
            ".symtab",
            2,
            0,
            image.words(&[0, 0, 0, 0x0001_0012 << 32, 0x1000, 1]),
        )
        .section("", 3, 0, vec![b'x'; 1 << 20])
        .bytes();
    let link = bytes.len() - 3 * 64 + 40;
    bytes[link] = 2;
    let file = ElfFile::from_bytes(bytes).unwrap();
    assert_eq!(
        file.symbols()
            .map(|symbol| symbol.name().len())
            .collect::<Vec<_>>(),
        [256 << 10]
    );
}

#[test]
fn problems_that_nobody_takes_do_not_pile_up() {
    let binaries = unspool_elf::Binaries::new(crate::program::search());
    for number in 0..10_001 {
        assert!(
            binaries
                .get(unspool_elf::Identity::new(format!("/nonexistent/{number}")))
                .file()
                .is_none()
        );
    }
    assert_eq!(binaries.take_problems().len(), 10_000);
}

#[test]
fn a_section_that_was_not_decompressed_is_told_of() {
    let folder = tempfile::TempDir::new().unwrap();
    let path = crate::image::write(folder.path().join("a.so"), &zstd_section(129).data()[..]);
    let binaries = unspool_elf::Binaries::new(crate::program::search());
    binaries
        .get(unspool_elf::Identity::new(path.to_str().unwrap()))
        .load(unspool::Part::Debug);
    let told = format!(
        "{}: cannot decompress .debug_frame: it expands beyond the limit",
        path.display()
    );
    assert_eq!(binaries.warnings(), [told]);
}

#[test]
fn section_headers_are_limited() {
    let has_text = |count: usize| {
        let mut bytes = Image::library(1).bytes();
        // With `e_shnum` zero, the count is the size of section 0.
        let first = bytes.len() - 3 * 64;
        bytes[60] = 0;
        bytes[first + 32..][..8].copy_from_slice(&(count as u64).to_le_bytes());
        bytes.resize(first + count * 64, 0);
        ElfFile::from_bytes(bytes)
            .unwrap()
            .section(".text")
            .is_some()
    };
    assert!(has_text(65_536) && !has_text(65_537));
}

#[test]
fn the_build_id_is_sought_in_64_places_and_their_first_64_kib() {
    let after_places = |count| {
        let image = (0..count).fold(Image::new(Arch::X86), |image, _| {
            image.segment(PT_NOTE, 4, 0, 0, [])
        });
        image.build_id(&[1; 20]).file().build_id().is_some()
    };
    assert!(after_places(63) && !after_places(64));
    let after_bytes = |count| {
        let notes = [note("X", 1, &vec![0; count]), note("GNU", 3, &[1; 20])];
        Image::new(Arch::X86)
            .segment(PT_NOTE, 4, 0, 0, notes.concat())
            .file()
            .build_id()
            .is_some()
    };
    assert!(after_bytes(65_000) && !after_bytes(65_536));
}

#[test]
fn a_huge_file_is_not_copied() {
    let folder = tempfile::TempDir::new().unwrap();
    let path = Image::library(1).write(folder.path().join("a.so"));
    fs::File::options()
        .write(true)
        .open(&path)
        .unwrap()
        .set_len((8 << 30) + 1)
        .unwrap();
    assert!(
        ElfFile::read(&path)
            .unwrap_err()
            .to_string()
            .ends_with("8 GiB that may be copied")
    );
}
