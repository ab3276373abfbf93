//! Where separate debug files come from.

use std::path::{Path, PathBuf};

use tempfile::TempDir;
use unspool::Arch;
use unspool_elf::{Binaries, Identity, Search};

use crate::finding::{at, split_id};
use crate::image::{ALLOC_EXECUTE, Image, NOBITS, PROGBITS};
use crate::program::search;

fn debug_file(search: Search, identity: Identity) -> Option<PathBuf> {
    let binary = Binaries::new(search).get(identity);
    assert!(binary.file().is_some());
    binary.debug_file()?.path().map(Path::to_owned)
}

#[test]
fn a_build_id_finds_it_in_each_place_and_only_that_build() {
    let name = format!(".build-id/{}.debug", split_id(1));
    for place in [
        format!("cache/.build-id/{}/debug", split_id(1)),
        format!("debug/{name}"),
        "debug/any/name".to_owned(),
        "binaries/any/name".to_owned(),
        format!("root/usr/lib/debug/{name}"),
    ] {
        let folder = TempDir::new().unwrap();
        let path = |name: &str| folder.path().join(name);
        let search = || {
            search()
                .buildid_dir(path("cache"))
                .debug_dir(path("debug"))
                .binaries(path("binaries"))
                .symfs(path("root"))
        };
        Image::library(1).write(path("root/a.so"));
        Image::debug_file(2).write(path(&place));
        assert_eq!(debug_file(search(), at("/a.so")), None);
        Image::debug_file(1).write(path(&place));
        assert_eq!(debug_file(search(), at("/a.so")), Some(path(&place)));
    }
}

#[test]
fn a_debug_link_finds_it_in_each_place_and_checks_its_sum() {
    let debug = Image::new(Arch::X86_64).section(".text", NOBITS, ALLOC_EXECUTE, []);
    let link = [
        b"a.debug\0".as_slice(),
        &crc32fast::hash(&debug.bytes()).to_le_bytes(),
    ]
    .concat();
    let library = Image::new(Arch::X86_64).section(".gnu_debuglink", PROGBITS, 0, link);
    for place in [
        "root/lib/a.debug",
        "root/lib/.debug/a.debug",
        "root/usr/lib/debug/lib/a.debug",
        "debug/lib/a.debug",
        "debug/a.debug",
    ] {
        let folder = TempDir::new().unwrap();
        let path = |name: &str| folder.path().join(name);
        let search = || search().debug_dir(path("debug")).symfs(path("root"));
        library.write(path("root/lib/a.so"));
        debug
            .clone()
            .section(".other", PROGBITS, 0, [])
            .write(path(place));
        assert_eq!(debug_file(search(), at("/lib/a.so")), None);
        debug.write(path(place));
        assert_eq!(debug_file(search(), at("/lib/a.so")), Some(path(place)));
    }
}

#[test]
fn a_binary_is_not_its_own_debug_file() {
    let folder = TempDir::new().unwrap();
    let path = Image::library(1).write(folder.path().join("a.so"));
    assert_eq!(debug_file(search().binaries(folder.path()), at(path)), None);
}

#[test]
#[ignore = "needs libc6-dbg"]
fn the_systems_folder_gives_the_symbols_of_libc() {
    let binaries = Binaries::new(search());
    let space = binaries.address_space_of(std::process::id()).unwrap();
    let (libc, _) = binaries
        .locate(&space, libc::getpid as *const () as u64)
        .unwrap();
    assert!(
        libc.debug_file()
            .unwrap()
            .symbols()
            .any(|symbol| symbol.name() == b"__libc_start_call_main")
    );
}
