//! Among files with the right build id, the one that was mapped.

use std::fs;
use std::ops::Range;
use std::path::Path;

use tempfile::TempDir;
use unspool::Arch;
use unspool_elf::{Binaries, ElfFile, Finder, Identity, Search};

use crate::finding::{assert_refused, at, id, split_id, with_inode_of};
use crate::image::{Image, PT_LOAD, PT_NOTE, READ_EXECUTE, note, write};
use crate::program::{build, search};

const PAGE: u64 = 4096;
const BASE: u64 = 0x7f00_0000_0000;

/// A library with these pages of headers and data, and then these of code, all of one byte.
fn library(build: u8, [before, code]: [u64; 2], byte: u8) -> Vec<u8> {
    let data = vec![0; (before * PAGE) as usize];
    let text = vec![byte; ((code - 1) * PAGE + 16) as usize];
    Image::new(Arch::X86_64)
        .build_id(&[build; 20])
        .segment(PT_LOAD, 4, 0, 0, data)
        .segment(PT_LOAD, READ_EXECUTE, before * PAGE, 0, text)
        .bytes()
}

fn mapped(identity: Identity, pages: Range<u64>) -> Identity {
    let size = (pages.end - pages.start) * PAGE;
    identity.with_mapping(BASE..BASE + size, pages.start * PAGE)
}

/// The contents of the file that is taken, and the warnings.
fn taken(search: Search, identity: Identity) -> (Vec<u8>, String) {
    let binaries = Binaries::new(search);
    let bytes = binaries.get(identity).file().unwrap().data().to_vec();
    binaries.retain(|_| false);
    (bytes, binaries.warnings().join("\n"))
}

fn with_cached(folder: &Path, copy: &[u8]) -> Search {
    write(folder.join(".build-id").join(split_id(1)), copy);
    search().buildid_dir(folder)
}

#[test]
fn a_flawed_copy_loses_to_the_mapped_file_and_is_named() {
    let right = library(1, [2, 3], 0xc3);
    for (copy, flaw) in [
        (right[..3 * PAGE as usize].to_vec(), "it is cut short"),
        (right[..100].to_vec(), "cut short"),
        (library(1, [1, 3], 0xc3), "does not fit the mapping"),
        (library(1, [2, 2], 0xc3), "does not fit the mapping"),
        (library(1, [2, 4], 0xc3), "does not fit the mapping"),
        (
            library(1, [2, 3], 0x90),
            "the same build id, but other code",
        ),
    ] {
        let folder = TempDir::new().unwrap();
        let path = write(folder.path().join("a.so"), &right);
        let identity = mapped(at(path).with_build_id(id(1)), 2..5);
        let (bytes, told) = taken(with_cached(folder.path(), &copy), identity);
        assert!(bytes == right, "{flaw}");
        assert!(told.contains(".build-id") && told.contains(flaw), "{told}");
    }
}

#[test]
fn the_recorded_inode_wins_over_a_given_folder_with_other_code() {
    let (folder, right) = (TempDir::new().unwrap(), library(1, [1, 1], 0xc3));
    let path = write(folder.path().join("a.so"), &right);
    write(folder.path().join("given/a.so"), library(1, [1, 1], 0x90));
    let given = || search().binaries(folder.path().join("given"));
    let identity = mapped(at(&path).with_build_id(id(1)), 1..2);
    assert!(taken(given(), identity.clone()).0 != right);
    assert!(taken(given(), with_inode_of(identity, &path)).0 == right);
}

#[test]
fn a_flawed_file_serves_alone_unless_it_cannot_have_been_mapped_so() {
    let (folder, whole) = (TempDir::new().unwrap(), library(1, [2, 3], 0xc3));
    let gone = || at("/gone").with_build_id(id(1));
    let cut = with_cached(folder.path(), &whole[..3 * PAGE as usize]);
    assert!(taken(cut, mapped(gone(), 2..5)).1.contains("cut short"));

    let search = with_cached(folder.path(), &whole);
    assert_eq!(taken(search.clone(), mapped(gone(), 2..5)).1, "");
    assert_eq!(taken(search.clone(), mapped(gone(), 0..5)).1, "");
    assert!(
        taken(search.clone(), mapped(gone(), 3..4))
            .1
            .contains("does not fit")
    );
    assert_refused(&search, mapped(gone(), 3..6), "does not fit the mapping");
}

#[test]
fn a_program_with_fixed_addresses_must_have_its_code_at_the_mapped_offset() {
    let folder = build("chain", "cc -O2 -no-pie $SRC -o chain");
    let path = folder.path().join("chain");
    let file = ElfFile::open(&path).unwrap();
    let page = file.section_range(".text").unwrap().start & !(PAGE - 1);
    let mut offsets = (0..).map(|index| index * PAGE);
    let offset = offsets
        .find(|&at| file.module_address_of(at) == Some(page))
        .unwrap();
    let from = |offset| at(&path).with_mapping(page..page + PAGE, offset);
    assert!(search().find(&from(offset)).is_ok());
    assert_refused(&search(), from(offset + PAGE), "does not fit the mapping");
}

#[test]
fn each_library_in_an_archive_is_its_own_binary() {
    for (start, outer_id) in [
        (b"PK\x03\x04".to_vec(), None),
        (library(9, [1, 1], 0), Some(id(9))),
    ] {
        let mut archive = start;
        for (page, build) in [(4, 1), (12, 2)] {
            archive.resize((page * PAGE) as usize, 0);
            archive.extend(library(build, [2, 3], build));
        }
        let folder = TempDir::new().unwrap();
        let path = write(folder.path().join("app.apk"), archive);
        let binaries = Binaries::new(search());
        let identity = outer_id
            .into_iter()
            .fold(at(&path), Identity::with_build_id);
        let get = |pages| binaries.get(mapped(identity.clone(), pages));
        for (binary, page, build) in [(get(6..9), 7, 1), (get(14..17), 15, 2)] {
            let file = binary.file().unwrap();
            assert_eq!(
                (file.build_id(), file.is_embedded()),
                (Some(&id(build)), true)
            );
            let address = file.module_address_of(page * PAGE).unwrap();
            assert_eq!(file.bytes_at(address)[0], build);
            assert_eq!(
                file.module().unwrap().module_address_of(page * PAGE),
                Some(address)
            );
        }
        assert_eq!(get(7..8).id(), get(6..9).id());
        assert_eq!(binaries.warnings(), [""; 0]);
    }
}

#[test]
fn a_cut_debug_file_or_another_programs_loses_to_the_right_one() {
    let link = "cc -g -Wl,--build-id=0x0123456789abcdef $SRC";
    let split = "objcopy --only-keep-debug";
    let folder = build(
        "chain",
        &format!(
            "mkdir debug; {link} -O0 -o other; {split} other debug/1
             {link} -O2 -o chain; {split} chain debug/3; head -c 2000 debug/3 >debug/2; strip chain"
        ),
    );
    let binaries = Binaries::new(search().debug_dir(folder.path().join("debug")));
    let binary = binaries.get(at(folder.path().join("chain")));
    assert!(binary.debug_file().unwrap().path().unwrap().ends_with("3"));
    let told = binaries.warnings();
    assert!(
        told[0].contains("its .text is at") && told[1].contains("cut short"),
        "{told:?}"
    );
}

#[test]
fn a_vdso_with_no_recorded_build_id_comes_from_the_cache_if_only_one_can_be_it() {
    let cache = TempDir::new().unwrap();
    let add = |build: u8, [major, minor, patch]: [u8; 3]| {
        let version = note("Linux", 0, &[patch, minor, major, 0]);
        let vdso = Image::library(build).segment(PT_NOTE, 4, 0, 0, version);
        vdso.write(cache.path().join(format!("[vdso]/{}/vdso", id(build))))
    };
    let search = search().buildid_dir(cache.path());
    let of = |release| Identity::new("[vdso]").with_kernel_release(release);
    let first = add(1, [3, 10, 5]);
    let (bytes, told) = taken(search.clone(), of("3.9.0"));
    assert!(bytes == fs::read(first).unwrap() && told.contains("no build id to check"));

    add(2, [3, 12, 1]);
    add(3, [3, 12, 7]);
    for (release, build) in [("3.10.0-9-amd64", 1), ("3.12.7", 3)] {
        assert_eq!(
            search.find(&of(release)).unwrap().build_id(),
            Some(&id(build))
        );
    }
    assert_refused(&search, of("3.9.0"), "no single vdso");
    assert_refused(&search, of("3.12.0-1"), "no single vdso");
}
