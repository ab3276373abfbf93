//! The right binary, and the reason for each refusal.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tempfile::TempDir;
use unspool::{Arch, End, ModuleHandle, Part};
use unspool_elf::{Attempt, Binaries, BuildId, ElfFile, Finder, Identity, Search};

use crate::image::Image;
use crate::program::{Caught, build, search};

pub fn at(path: impl AsRef<Path>) -> Identity {
    Identity::new(path.as_ref().as_os_str().as_bytes())
}

pub fn id(byte: u8) -> BuildId {
    BuildId::new(&[byte; 20])
}

/// `ab/cdef…`, for the id of [`Image::library`].
pub fn split_id(byte: u8) -> String {
    format!("{byte:02x}/{}", &id(byte).to_string()[2..])
}

pub fn with_inode_of(identity: Identity, path: &Path) -> Identity {
    let metadata = fs::metadata(path).unwrap();
    identity.with_inode(
        libc::major(metadata.dev()),
        libc::minor(metadata.dev()),
        metadata.ino(),
        0,
    )
}

fn found(search: &Search, identity: Identity) -> PathBuf {
    search
        .find(&identity)
        .unwrap()
        .path()
        .unwrap()
        .canonicalize()
        .unwrap()
}

#[track_caller]
pub fn assert_refused(search: &Search, identity: Identity, reason: &str) {
    let attempts = search.find(&identity).unwrap_err();
    assert!(
        attempts
            .iter()
            .any(|attempt| attempt.reason().contains(reason)),
        "{attempts:#?}"
    );
}

#[test]
fn the_cache_serves_in_both_layouts() {
    let cache = TempDir::new().unwrap();
    let entry = |byte| cache.path().join(".build-id").join(split_id(byte));
    let old = Image::library(1).write(entry(1));
    let new = Image::library(2).write(cache.path().join("lib/a.so/0202/elf"));
    let kallsyms = crate::image::write(new.with_file_name("kallsyms"), "");
    fs::create_dir_all(entry(2).parent().unwrap()).unwrap();
    symlink("../../lib/a.so/0202", entry(2)).unwrap();

    let search = search().buildid_dir(cache.path());
    assert_eq!(found(&search, at("/lib/a.so").with_build_id(id(1))), old);
    assert_eq!(found(&search, at("/lib/a.so").with_build_id(id(2))), new);
    assert_eq!(
        search
            .cached(&id(2), "kallsyms")
            .unwrap()
            .canonicalize()
            .unwrap(),
        kallsyms
    );
    assert_eq!(search.cached(&id(3), "kallsyms"), None);

    // An entry can be a hard link to a file that has since been overwritten.
    Image::library(3).write(&new);
    assert_refused(
        &search,
        at("/lib/a.so").with_build_id(id(2)),
        "its build id is 0303",
    );
}

#[test]
fn a_recorded_build_id_may_be_padded_or_cut() {
    let padded = BuildId::new(&[[7; 8].as_slice(), &[0; 12]].concat());
    assert!(padded.matches(&BuildId::new(&[7; 8])));
    assert!(id(7).matches(&BuildId::new(&[7; 32])));
    assert!(!id(7).matches(&BuildId::new(&[7; 8])));
    assert!(!id(7).matches(&id(8)));

    let cache = TempDir::new().unwrap();
    let file = Image::new(Arch::X86_64)
        .build_id(&[7; 8])
        .write(cache.path().join(".build-id/07/07070707070707"));
    assert_eq!(
        found(
            &search().buildid_dir(cache.path()),
            at("/gone").with_build_id(padded)
        ),
        file
    );
}

#[test]
fn another_build_class_or_machine_is_never_used() {
    let folder = TempDir::new().unwrap();
    let path = Image::library(1).write(folder.path().join("a.so"));
    let anonymous = Image::new(Arch::X86_64).write(folder.path().join("b.so"));
    let debug = Image::debug_file(1).write(folder.path().join("c.so"));
    assert_eq!(
        found(
            &search(),
            at(&path).with_build_id(id(1)).with_arch(Arch::X86_64)
        ),
        path
    );
    assert_refused(
        &search(),
        at(&path).with_build_id(id(2)),
        "its build id is 0101",
    );
    assert_refused(&search(), at(&path).with_arch(Arch::X86), "it is for x86");
    assert_refused(&search(), at(&path).with_arch(Arch::Aarch64), "not aarch64");
    assert_refused(
        &search(),
        at(anonymous).with_build_id(id(1)),
        "it has no build id",
    );
    assert_refused(&search(), at(debug).with_build_id(id(1)), "no code");
}

#[test]
fn a_replaced_file_is_noticed_by_its_inode_except_in_a_given_folder() {
    let folder = TempDir::new().unwrap();
    let path = Image::library(1).write(folder.path().join("a.so"));
    let identity = with_inode_of(at(&path), &path);
    assert_eq!(found(&search(), identity.clone()), path);

    fs::rename(Image::library(2).write(folder.path().join("new")), &path).unwrap();
    assert_refused(&search(), identity.clone(), "it has been replaced");
    assert_eq!(
        found(&search().binaries(folder.path()), identity.clone()),
        path
    );
    assert_eq!(found(&search().symfs("/"), identity), path);
    // On another device the inode proves nothing.
    assert_eq!(found(&search(), at(&path).with_inode(4000, 1, 12, 0)), path);
}

#[test]
fn the_path_of_a_deleted_file_serves_only_with_a_build_id() {
    let folder = TempDir::new().unwrap();
    let path = Image::library(1).write(folder.path().join("a.so"));
    let deleted = at(folder.path().join("a.so (deleted)"));
    assert_refused(&search(), deleted.clone(), "was deleted");
    assert_eq!(found(&search(), deleted.with_build_id(id(1))), path);
}

#[test]
fn a_folder_gives_a_binary_by_build_id_else_by_name() {
    let folder = TempDir::new().unwrap();
    let named = Image::library(1).write(folder.path().join("a.so"));
    Image::debug_file(2).write(folder.path().join("deep/a.debug"));
    let renamed = Image::library(2).write(folder.path().join("deep/er/renamed"));
    let nested = Image::library(3).write(folder.path().join("lib/a.so"));
    Image::library(4).write(folder.path().join("x/b.so"));
    Image::library(5).write(folder.path().join("y/b.so"));

    let search = search().binaries("/nonexistent").binaries(folder.path());
    assert_eq!(
        found(&search, at("/gone/a.so").with_build_id(id(2))),
        renamed
    );
    assert_eq!(found(&search, at("/gone/a.so")), named);
    assert_eq!(found(&search, at("/gone/lib/a.so")), nested);
    assert_refused(
        &search,
        at("/gone/a.so").with_build_id(id(9)),
        "no binary with this build id",
    );
    assert_refused(&search, at("/gone/b.so"), "different files of that name");
}

#[test]
fn symfs_is_a_root_that_nothing_climbs_out_of() {
    let folder = TempDir::new().unwrap();
    let root = folder.path().join("root");
    let inside = Image::library(1).write(root.join("usr/lib/a.so"));
    let outside = Image::library(2).write(folder.path().join("outside.so"));
    symlink("/usr/lib", root.join("lib")).unwrap();
    symlink("../outside.so", root.join("relative.so")).unwrap();
    symlink(&outside, root.join("absolute.so")).unwrap();
    symlink("loop.so", root.join("loop.so")).unwrap();

    let search = search().symfs(&root);
    assert_eq!(found(&search, at("/lib/a.so")), inside);
    assert_eq!(found(&search, at("/../../lib/a.so")), inside);
    for path in ["/../outside.so", "/relative.so", "/absolute.so"] {
        assert_refused(&search, at(path), "not found");
    }
    assert_refused(&search, at("/loop.so"), "too many levels");
    symlink("usr/lib/a.so", root.join("1")).unwrap();
    (2..=41)
        .for_each(|links| symlink((links - 1).to_string(), root.join(links.to_string())).unwrap());
    assert_eq!(found(&search, at("/40")), inside);
    assert_refused(&search, at("/41"), "too many levels");
    // This machine's file at the recorded path needs proof.
    assert_refused(&search, at(&outside), "neither a build id nor an inode");
    assert_eq!(found(&search, at(&outside).with_build_id(id(2))), outside);
}

#[test]
fn only_regular_files_are_opened() {
    let folder = build(
        "chain",
        "mkfifo fifo; ln -s loop loop; echo text > text; : > empty",
    );
    for search in [
        search(),
        search().copy_files(true),
        search().binaries(folder.path()),
    ] {
        for (name, reason) in [
            ("fifo", "not a regular file"),
            (".", "not a regular file"),
            ("/dev/null", "not a regular file"),
            ("loop", "ymbolic link"),
            ("text", "not an ELF file"),
            ("empty", "not an ELF file"),
        ] {
            assert_refused(
                &search,
                at(folder.path().join(name)).with_build_id(id(1)),
                reason,
            );
        }
    }
}

#[test]
fn a_copied_file_survives_its_truncation() {
    let folder = TempDir::new().unwrap();
    let path = Image::library(1)
        .section(".big", 1, 0, vec![7; 1 << 20])
        .write(folder.path().join("a.so"));
    let file = search().copy_files(true).find(&at(&path)).unwrap();
    fs::File::create(&path).unwrap();
    assert_eq!(file.section(".big").unwrap()[..], vec![7; 1 << 20]);
}

#[test]
fn released_pages_leave_resident_memory_and_come_back_unchanged() {
    let folder = TempDir::new().unwrap();
    let path = Image::library(1)
        .section(".big", 1, 0, vec![7; 4 << 20])
        .write(folder.path().join("a.so"));
    let binaries = Binaries::new(search());
    let bytes = binaries
        .get(at(&path))
        .file()
        .unwrap()
        .section(".big")
        .unwrap();
    let is_resident = || {
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        let mut lines = maps.split_once(path.to_str().unwrap()).unwrap().1.lines();
        lines
            .find_map(|line| line.strip_prefix("Rss:"))
            .unwrap()
            .trim()
            != "0 kB"
    };
    for _ in 0..2 {
        assert!(bytes.iter().all(|&byte| byte == 7) && is_resident());
        binaries.release_pages();
        assert!(!is_resident());
    }
}

#[test]
fn a_live_process_gives_its_deleted_binary() {
    let folder = build("chain", "cc -O2 $SRC -o chain");
    let path = folder.path().join("chain");
    let caught = Caught::run(path.clone());
    fs::rename(Image::library(1).write(folder.path().join("new")), path).unwrap();
    caught.assert_unwinds(search());

    let binaries = Binaries::new(search());
    let space = binaries.address_space_of(caught.child.0.id()).unwrap();
    let mut caught = caught;
    caught.child.0.kill().unwrap();
    caught.child.0.wait().unwrap();
    let (frames, end) = caught.walk(&binaries, &space);
    assert_eq!((frames.len(), end), (1, End::ModuleMissing));
    assert!(
        binaries.problems()[0]
            .to_string()
            .contains("the process is gone")
    );
}

#[test]
fn a_process_that_took_over_the_pid_does_not_lend_its_files() {
    let identity = at("/gone")
        .with_inode(4000, 1, 1, 0)
        .with_process(std::process::id(), 0x1000..0x2000);
    assert_refused(&search(), identity, "not found");
}

#[test]
fn our_own_vdso_serves_only_for_the_same_kernel_and_class() {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let vdso = || Identity::new("[vdso]");
    let own = search()
        .find(&vdso().with_kernel_release(release.trim()))
        .unwrap();
    assert!(
        own.dynamic_symbols()
            .any(|symbol| symbol.name().ends_with(b"clock_gettime"))
    );
    let by_id = vdso().with_build_id(own.build_id().unwrap().clone());
    assert!(
        search()
            .find(&by_id.clone().with_kernel_release("2.6.32"))
            .is_ok()
    );

    assert_eq!(search().find(&vdso()).unwrap().build_id(), own.build_id());
    assert_refused(
        &search(),
        vdso().with_kernel_release("2.6.32"),
        "not 2.6.32",
    );
    assert_refused(
        &search(),
        vdso()
            .with_kernel_release(release.trim())
            .with_build_id(id(1)),
        "its build id is",
    );
    assert_refused(
        &search(),
        by_id.with_process(1, 0xf7f0_0000..0xf7f0_2000),
        "the process is 32-bit",
    );
}

#[test]
fn the_cache_gives_the_vdso_of_another_kernel() {
    let cache = TempDir::new().unwrap();
    let path = Image::library(1).write(
        cache
            .path()
            .join(".build-id")
            .join(split_id(1))
            .join("vdso"),
    );
    assert_eq!(
        found(
            &search().buildid_dir(cache.path()),
            at("[vdso]").with_build_id(id(1))
        ),
        path
    );
}

#[test]
fn a_problem_is_told_once_with_each_place_and_reason() {
    let folder = TempDir::new().unwrap();
    let path = Image::library(2).write(folder.path().join("a\x1b\n.so"));
    let binaries = Binaries::new(search());
    for _ in 0..2 {
        let binary = binaries.get(at(&path).with_build_id(id(1)));
        binaries.load(binary.handle(), Part::Main);
        assert!(binary.handle().is_filled(Part::Main) && binary.file().is_none());
    }
    let shown = format!("{}/a\\u{{1b}}\\n.so", folder.path().display());
    let expected = format!(
        "cannot use {shown} (build id {})\n  /nonexistent/.build-id/{}: not found\n  {shown}: its build id is {}",
        id(1),
        split_id(1),
        id(2)
    );
    assert_eq!(
        binaries
            .take_problems()
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>(),
        [expected]
    );
    assert!(binaries.problems().is_empty());
}

/// Gives the same library for everything, and counts the questions.
#[derive(Default)]
struct Careless(AtomicUsize);

impl Finder for Careless {
    fn find(&self, _: &Identity) -> Result<ElfFile, Vec<Attempt>> {
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(Image::library(1).file())
    }

    fn find_debug(&self, _: &Identity, _: &ElfFile) -> Option<ElfFile> {
        Some(Image::debug_file(2).file())
    }
}

#[test]
fn a_users_finder_is_asked_lazily_and_once_and_is_checked() {
    let finder = Arc::new(Careless::default());
    let binaries = Binaries::new(finder.clone());
    let first = binaries.get(at("/a").with_build_id(id(1)).with_process(1, 0..1));
    let second = binaries.get(at("/a").with_build_id(id(1)).with_process(2, 5..6));
    assert_eq!(
        (first.id(), finder.0.load(Ordering::Relaxed)),
        (second.id(), 0)
    );
    assert!(first.file().is_some() && second.file().is_some() && first.debug_file().is_none());
    assert_eq!(finder.0.load(Ordering::Relaxed), 1);
    assert!(binaries.get(at("/a").with_build_id(id(2))).file().is_none());
}

#[test]
fn a_forgotten_or_foreign_handle_is_marked_absent() {
    let binaries = Binaries::new(Careless::default());
    let (kept, dropped) = (binaries.get(at("/a")), binaries.get(at("/b")));
    binaries.retain(|binary| binary.id() == kept.id());
    assert_eq!(binaries.get(at("/a")).id(), kept.id());
    assert_ne!(binaries.get(at("/b")).id(), dropped.id());
    for handle in [dropped.handle(), &ModuleHandle::new()] {
        binaries.load(handle, Part::Main);
        assert!(handle.is_filled(Part::Main));
    }
}
