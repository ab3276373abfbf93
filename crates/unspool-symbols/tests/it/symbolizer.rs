use std::fs;
use std::path::Path;
use std::process::Command;

use unspool::AddressSpace;
use unspool_elf::{Binaries, Binary, Identity, Search};
use unspool_symbols::{Detail, Names, Symbolizer};

/// All of `outer`'s code comes from line 1, through lines 2 and 3.
const LIBRARY: &str = "\
static inline __attribute__((always_inline)) void inner(void) { __asm__ volatile(\"nop\"); }
static inline __attribute__((always_inline)) void middle(void) { inner(); }
void outer(void) __asm__(\"_ZN5space5outerEv\"); void outer(void) { middle(); }
";

/// The library, and the offset in its file of the `nop`.
fn library(folder: &Path, binaries: &Binaries) -> (Binary, u64) {
    fs::write(folder.join("a.c"), LIBRARY).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-g", "-O2", "-shared", "-fPIC", "a.c", "-o", "a.so"]);
    assert!(cc.current_dir(folder).status().unwrap().success());
    let binary = binaries.get(Identity::new(folder.join("a.so").to_str().unwrap()));
    let mut symbolizer = Symbolizer::new();
    let is_nop = |&offset: &u64| symbolizer.in_binary(&binary, offset).inlined().len() == 2;
    let offset = (0..1 << 16).find(is_nop).unwrap();
    (binary, offset)
}

fn text(names: &Names) -> Vec<String> {
    let text = |function: &unspool_symbols::Function| {
        let file = function.file().and_then(|file| file.rsplit('/').next());
        let (name, line) = (function.name().unwrap_or("?"), function.line().unwrap_or(0));
        format!("{name} {}:{line}", file.unwrap_or("?"))
    };
    names.functions().map(text).collect()
}

#[test]
fn each_level_of_detail_gives_its_functions_and_lines() {
    let (folder, binaries) = (tempfile::tempdir().unwrap(), Binaries::new(Search::new()));
    let (binary, offset) = library(folder.path(), &binaries);
    let with = |detail| {
        text(
            &Symbolizer::new()
                .with_detail(detail)
                .in_binary(&binary, offset),
        )
    };
    assert_eq!(with(Detail::Symbols), ["space::outer ?:0"]);
    assert_eq!(with(Detail::Lines), ["space::outer a.c:1"]);
    assert_eq!(
        with(Detail::Inlined),
        ["inner a.c:1", "middle a.c:2", "space::outer a.c:3"]
    );
    let stored = Symbolizer::new()
        .with_demangling(false)
        .in_binary(&binary, offset);
    assert_eq!(stored.function().name(), Some("_ZN5space5outerEv"));
}

#[test]
fn an_address_space_leads_to_a_binary_or_to_generated_code() {
    let (folder, binaries) = (tempfile::tempdir().unwrap(), Binaries::new(Search::new()));
    let (binary, offset) = library(folder.path(), &binaries);
    let mut space = AddressSpace::new();
    space.map(0x10_0000..0x20_0000, 0, binary.handle().clone());
    space.map_generated(0x7000..0x8000);
    let map = folder.path().join("perf-7.map");
    fs::write(&map, "7000 10 compiled\n9000 10 unmapped\n").unwrap();

    let mut symbolizer = Symbolizer::new().with_jit_folders([folder.path().to_owned()]);
    let mut at = |pid, address| symbolizer.in_space(&binaries, &space, pid, address);
    let names = at(None, 0x10_0000 + offset);
    assert_eq!(
        (names.function().name(), names.dso_offset()),
        (Some("space::outer"), offset)
    );
    assert!(names.dso().ends_with("/a.so"));
    let names = at(Some(7), 0x7004);
    assert_eq!(
        (names.function().name(), names.symbol_offset(), names.dso()),
        (Some("compiled"), 4, "/tmp/perf-7.map")
    );
    for names in [at(None, 0x7004), at(Some(7), 0x9004)] {
        assert_eq!((names.function().name(), names.dso()), (None, "[unknown]"));
    }

    fs::write(&map, "7000 10 compiled again\n").unwrap();
    symbolizer.forget_process(7);
    assert_eq!(
        symbolizer.in_generated(7, 0x7004).function().name(),
        Some("compiled again")
    );
}

#[test]
fn the_kernel_is_named_and_hidden_addresses_are_explained() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &file,
        "ffff1000 T schedule\nffff2000 t ext4_read\t[ext4]\nffff3000 t end\t[ext4]\n",
    )
    .unwrap();
    let mut symbolizer = Symbolizer::new().with_kallsyms(file.path());
    let names = symbolizer.in_kernel(0xffff1008);
    assert_eq!(
        (names.function().name(), names.dso()),
        (Some("schedule"), "[kernel.kallsyms]")
    );
    let names = symbolizer.in_kernel(0xffff2008);
    assert_eq!(
        (names.function().name(), names.dso()),
        (Some("ext4_read"), "[ext4]")
    );
    assert!(symbolizer.take_warnings().is_empty());

    fs::write(&file, "00000000 T schedule\n").unwrap();
    let mut symbolizer = Symbolizer::new().with_kallsyms(file.path());
    assert_eq!(symbolizer.in_kernel(0xffff1008).function().name(), None);
    assert!(symbolizer.take_warnings()[0].contains("kptr_restrict"));
}
