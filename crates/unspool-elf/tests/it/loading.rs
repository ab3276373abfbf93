//! Binaries as each toolchain writes them.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use unspool::Arch;
use unspool_elf::{Binaries, Binding, ElfFile, ElfSymbol, Identity, SymbolKind};

use crate::image::{ALLOC_EXECUTE, Image, NOBITS, PROGBITS, PT_LOAD, READ_EXECUTE};
use crate::program::{Caught, build, search};

const DEBUG_FRAME_ONLY: &str =
    "cc -O2 -g -fno-asynchronous-unwind-tables -fno-unwind-tables $SRC -o chain";

fn assert_unwinds(script: &str) {
    let folder = build("chain", script);
    Caught::run(folder.path().join("chain")).assert_unwinds(search());
}

/// Clears `e_shoff`, `e_shnum` and `e_shstrndx` of a 64-bit file.
fn without_section_headers(path: &Path) -> Vec<u8> {
    let mut bytes = fs::read(path).unwrap();
    bytes[40..48].fill(0);
    bytes[60..64].fill(0);
    bytes
}

#[test]
fn the_load_bias_comes_from_the_segment() {
    assert_unwinds("cc -O2 -pie -fPIE $SRC -o chain");
    assert_unwinds("cc -O2 -no-pie $SRC -o chain");
    assert_unwinds(
        "cc -O2 -Wl,-z,noseparate-code -Wl,-Ttext-segment=0x700000 -no-pie $SRC -o chain",
    );
}

#[test]
#[ignore = "needs lld, mold and a static libc"]
fn other_linkers_and_static_binaries_unwind() {
    for flags in [
        "-fuse-ld=lld",
        "-fuse-ld=lld -no-pie",
        "-fuse-ld=mold",
        "-static",
        "-static-pie",
    ] {
        assert_unwinds(&format!("cc -O2 {flags} $SRC -o chain"));
    }
}

#[test]
fn eh_frame_is_found_without_its_header() {
    assert_unwinds("cc -O2 -Wl,--no-eh-frame-hdr $SRC -o chain");
}

#[test]
fn eh_frame_is_found_without_section_headers() {
    let folder = build("chain", "cc -O2 $SRC -o chain");
    let path = folder.path().join("chain");
    fs::write(&path, without_section_headers(&path)).unwrap();
    assert!(ElfFile::open(&path).unwrap().section(".eh_frame").is_none());
    // A copy, as a file that this process has just written can still be open in a forked child.
    let copy = build("chain", &format!("cp {} chain", path.display()));
    Caught::run(copy.path().join("chain")).assert_unwinds(search());
}

#[test]
fn debug_frame_serves_plain_or_compressed() {
    for format in ["none", "zlib-gabi", "zlib-gnu"] {
        assert_unwinds(&format!(
            "{DEBUG_FRAME_ONLY}; objcopy --compress-debug-sections={format} chain"
        ));
    }
}

#[test]
#[ignore = "needs binutils 2.40"]
fn every_compression_gives_the_same_bytes() {
    let formats = ["zlib-gabi", "zlib-gnu", "zstd"];
    let copies =
        formats.map(|format| format!("objcopy --compress-debug-sections={format} chain {format}"));
    let folder = build(
        "chain",
        &format!("{DEBUG_FRAME_ONLY}; {}", copies.join(";")),
    );
    let open = |name| ElfFile::open(folder.path().join(name)).unwrap();
    let plain = open("chain");
    for format in formats {
        assert!(open(format).data().len() < plain.data().len(), "{format}");
        for name in [".debug_info", ".debug_frame"] {
            assert_eq!(
                open(format).section(name).unwrap()[..],
                plain.section(name).unwrap()[..],
                "{format}"
            );
        }
    }
}

#[test]
fn debug_frame_comes_from_the_debug_file() {
    let split = "objcopy --only-keep-debug chain chain.debug; objcopy -S --add-gnu-debuglink=chain.debug chain";
    assert_unwinds(&format!("{DEBUG_FRAME_ONLY}; {split}"));
    assert_unwinds(&format!("{DEBUG_FRAME_ONLY} -Wl,--build-id=none; {split}"));
}

#[test]
fn dynamic_symbols_and_imports_need_no_section_headers() {
    for style in ["gnu", "sysv"] {
        let folder = build(
            "chain",
            &format!("cc -O2 -shared -fPIC -Wl,--hash-style={style} $SRC -o chain"),
        );
        let path = folder.path().join("chain");
        let whole = ElfFile::open(&path).unwrap();
        let bare = ElfFile::from_bytes(without_section_headers(&path)).unwrap();
        let functions = |file: &ElfFile| -> BTreeSet<_> {
            let functions = file
                .dynamic_symbols()
                .filter(|symbol| symbol.kind() == SymbolKind::Function);
            functions
                .map(|symbol| {
                    (
                        symbol.name().to_vec(),
                        symbol.module_address(),
                        symbol.size(),
                    )
                })
                .collect()
        };
        assert!(functions(&whole).iter().any(|(name, ..)| name == b"middle"));
        assert_eq!(functions(&bare), functions(&whole));
        assert_eq!(bare.symbols().count(), 0);
        assert_eq!(bare.build_id(), whole.build_id());

        let import = bare
            .imports()
            .find(|import| import.name() == b"getcontext")
            .unwrap();
        let tables = [".got", ".got.plt"].map(|name| whole.section_range(name).unwrap_or_default());
        assert!(tables.iter().any(|table| table.contains(&import.slot())));
    }
}

#[test]
#[ignore = "needs the cross compilers"]
fn every_architecture_gives_its_symbols_and_imports() {
    for (target, arch) in [
        ("i686-linux-gnu", Arch::X86),
        ("aarch64-linux-gnu", Arch::Aarch64),
        ("arm-linux-gnueabihf", Arch::Arm),
        ("riscv64-linux-gnu", Arch::Riscv64),
    ] {
        let script =
            format!("{target}-gcc -O2 $SRC -o chain; {target}-readelf -rsW chain > listing");
        let folder = build("chain", &script);
        let file = ElfFile::open(folder.path().join("chain")).unwrap();
        let listing = fs::read_to_string(folder.path().join("listing")).unwrap();
        let listed = |name: &str, column| {
            let line = listing.lines().find(|line| line.contains(name)).unwrap();
            u64::from_str_radix(line.split_whitespace().nth(column).unwrap(), 16).unwrap()
        };
        assert_eq!(file.module().unwrap().arch(), arch);
        let middle = file
            .symbols()
            .find(|symbol| symbol.name() == b"middle")
            .unwrap();
        assert_eq!(
            (middle.module_address(), middle.binding()),
            (listed(" middle", 1), Binding::Global)
        );
        let import = file
            .imports()
            .find(|import| import.name() == b"getcontext")
            .unwrap();
        assert_eq!(
            (import.slot(), import.is_plt()),
            (listed(" getcontext@", 0), true)
        );
    }
}

#[test]
#[cfg(feature = "debugdata")]
#[ignore = "needs xz"]
fn gnu_debugdata_gives_the_stripped_symbols() {
    let pack = "objcopy --only-keep-debug chain mini; xz mini; objcopy -S --add-section .gnu_debugdata=mini.xz chain";
    let folder = build("chain", &format!("cc -O2 $SRC -o chain; {pack}"));
    let file = ElfFile::open(folder.path().join("chain")).unwrap();
    let is_middle = |symbol: ElfSymbol<'_>| symbol.name() == b"middle";
    assert!(!file.symbols().any(is_middle));
    assert!(file.mini_debug_file().unwrap().symbols().any(is_middle));
}

#[test]
#[cfg(feature = "debugdata")]
#[ignore = "needs xz"]
fn debug_frame_serves_from_gnu_debugdata() {
    assert_unwinds(&format!(
        "{DEBUG_FRAME_ONLY}; objcopy --only-keep-debug chain mini; xz mini
         objcopy -S --add-section .gnu_debugdata=mini.xz chain
         if readelf -SW chain | grep -q debug_frame; then exit 1; fi"
    ));
}

#[test]
fn a_nobits_section_has_a_place_but_no_bytes() {
    let file = Image::new(Arch::X86_64)
        .section(".eh_frame", NOBITS, 2, [1, 2, 3, 4])
        .file();
    assert_eq!(file.section_range(".eh_frame").unwrap().count(), 4);
    assert!(file.section(".eh_frame").is_none());
}

#[test]
fn sections_stand_in_for_missing_program_headers() {
    let file = Image::new(Arch::X86_64)
        .section(".text", PROGBITS, ALLOC_EXECUTE, [0x90, 0xc3])
        .file();
    let text = file.section_range(".text").unwrap();
    assert_eq!(
        file.module().unwrap().module_address_of(text.start + 1),
        Some(text.start + 1)
    );
    assert_eq!(file.bytes_at(text.start + 1), [0xc3]);
}

#[test]
fn file_offsets_and_addresses_go_through_the_segment() {
    let image = Image::new(Arch::Arm).segment(PT_LOAD, READ_EXECUTE, 0x1_0000, 0x1000, [1, 2, 3]);
    let (file, offset) = (image.file(), 52 + 32);
    assert_eq!(file.module_address_of(offset + 2), Some(0x1_0002));
    assert_eq!(file.module_address_of(offset + 3), None);
    assert_eq!(file.bytes_at(0x1_0001), [2, 3]);
    assert!(file.bytes_at(0x1_0003).is_empty());
}

#[test]
fn a_foreign_machine_opens_and_is_named_but_gives_no_module() {
    let mut x32 = Image::new(Arch::X86);
    x32.machine = 62;
    let mut power = Image::new(Arch::X86_64);
    power.machine = 21;
    for (image, name) in [(x32, "32-bit x86"), (power, "64-bit powerpc")] {
        assert_eq!(image.file().machine_name(), name);
        assert!(image.file().module().is_none());
    }
}

#[test]
fn one_build_is_kept_once_under_many_paths_and_another_with_its_id_is_not() {
    let folder = tempfile::tempdir().unwrap();
    let binaries = Binaries::new(search());
    // The two builds differ only far from both ends of the file.
    let open = |name: &str, middle: u8| {
        let data = [[0; 20_000], [middle; 20_000], [0; 20_000]].concat();
        let image = Image::library(1).section(".rodata", PROGBITS, 0, data);
        let path = image.write(folder.path().join(name));
        let binary = binaries.get(Identity::new(path.to_str().unwrap()));
        let file = binary.file().unwrap();
        assert_eq!(file.path(), Some(&*path));
        (file.data().as_ptr(), binaries.open_bytes())
    };
    let (first, copy, other) = (open("a", 1), open("b", 1), open("c", 2));
    assert_eq!(first, copy);
    assert!(other.0 != first.0 && other.1 == 2 * first.1 && first.1 > 60_000);
    binaries.retain(|_| false);
    assert_eq!(binaries.open_bytes(), 0);
}
