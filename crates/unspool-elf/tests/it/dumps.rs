//! Core dumps: synthetic ones of every architecture, and gdb's.

use std::fs;

use tempfile::TempDir;
use unspool::{Arch, End, Memory, Method, Unwinder};
use unspool_elf::{CoreDump, ElfFile, Error};

use crate::image::{Image, PT_LOAD, PT_NOTE, READ_EXECUTE, READ_WRITE, note};
use crate::program::{build, search};

const NT_PRSTATUS: u32 = 1;
pub const NT_FILE: u32 = 0x4649_4c45;

pub fn dump(arch: Arch, notes: &[Vec<u8>]) -> Image {
    let mut image = Image::new(arch).segment(PT_NOTE, 0, 0, 0, notes.concat());
    image.kind = 4;
    image
}

/// A thread that signal 11 stopped, each of whose register words holds 0x1000 + 0x100 * its index.
pub fn thread(arch: Arch, id: u8) -> Vec<u8> {
    let (id_at, size) = if arch.word_size() == 8 {
        (32, 112)
    } else {
        (24, 72)
    };
    let mut status = vec![0; size];
    (status[12], status[id_at]) = (11, id);
    status.extend(
        Image::new(arch).words(
            &(0..34)
                .map(|index| 0x1000 + 0x100 * index)
                .collect::<Vec<_>>(),
        ),
    );
    note("CORE", NT_PRSTATUS, &status)
}

pub fn open(bytes: Vec<u8>) -> Result<CoreDump, Error> {
    CoreDump::new(ElfFile::from_bytes(bytes)?, search())
}

#[test]
fn registers_are_read_in_each_architectures_order() {
    // The indices in `user_regs_struct` of the pc, sp and the frame pointer, and the last's number.
    for (arch, pc, sp, fp, number) in [
        (Arch::X86_64, 16, 19, 4, 6),
        (Arch::X86, 12, 15, 5, 5),
        (Arch::Aarch64, 32, 31, 29, 29),
        (Arch::Arm, 15, 13, 11, 11),
        (Arch::Riscv64, 0, 2, 8, 8),
    ] {
        let core = open(dump(arch, &[thread(arch, 7), thread(arch, 8)]).bytes()).unwrap();
        let threads: Vec<_> = core
            .threads()
            .iter()
            .map(|thread| (thread.tid(), thread.signal()))
            .collect();
        assert_eq!(
            (core.arch(), core.pid(), threads),
            (arch, 7, vec![(7, Some(11)), (8, None)])
        );
        let registers = core.threads()[1].registers();
        let found = [
            registers.pc(),
            registers.sp(),
            registers.get(number).unwrap(),
        ];
        assert_eq!(
            found,
            [pc, sp, fp].map(|index| 0x1000 + 0x100 * index),
            "{arch:?}"
        );
    }
}

#[test]
fn the_signature_mask_and_vector_length_belong_to_their_thread() {
    let arch = Arch::Aarch64;
    let words = |words: &[u64]| Image::new(arch).words(words);
    let extras = [
        note("LINUX", 0x406, &words(&[0, 0x7f << 48])),
        note("LINUX", 0x405, &words(&[0, 32])),
    ];
    let core =
        open(dump(arch, &[thread(arch, 1), extras.concat(), thread(arch, 2)]).bytes()).unwrap();
    let mut expected = core.threads()[1].registers().clone();
    assert_eq!(expected.get(46), None);
    expected.set(46, 4);
    expected.set_pointer_auth_mask(0x7f << 48);
    assert_eq!(core.threads()[0].registers(), &expected);
}

#[test]
fn a_cut_dump_gives_what_it_holds() {
    let image = dump(Arch::X86, &[thread(Arch::X86, 1)]);
    let image = image
        .segment(PT_LOAD, READ_WRITE, 0x1000, 2, [1, 2])
        .segment(PT_LOAD, READ_WRITE, 0x1002, 4, [3, 4, 5, 6]);
    let whole = image.bytes();
    let end = whole.len() - 1;
    let core = open(whole[..end - 2].to_vec()).unwrap();
    let mut bytes = [0; 4];
    assert!(core.read(0x1000, &mut bytes));
    assert_eq!(bytes, [1, 2, 3, 4]);
    assert!(!core.read(0x1001, &mut bytes) && !core.read(0xfff, &mut bytes));
    assert_eq!(
        core.warnings()[0],
        format!(
            "the core dump is cut short: it has {} of {end} bytes",
            end - 2
        )
    );
    assert!(
        open(whole[..200].to_vec())
            .unwrap_err()
            .to_string()
            .contains("cut short before the registers")
    );
}

#[test]
fn what_is_not_a_usable_dump_says_why() {
    let mut foreign = dump(Arch::X86_64, &[]);
    foreign.machine = 22;
    for (image, reason) in [
        (Image::library(1), "not a core dump"),
        (foreign, "64-bit s390"),
        (dump(Arch::Arm, &[]), "no thread"),
    ] {
        assert!(
            open(image.bytes())
                .unwrap_err()
                .to_string()
                .contains(reason),
            "{reason}"
        );
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_dump_that_is_truncated_as_it_is_opened_says_so() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("core");
    let mut bytes = dump(Arch::X86_64, &[thread(Arch::X86_64, 1)]).bytes();
    // A small file is copied, and not mapped.
    bytes.resize(16 << 20, 0);
    fs::write(&path, bytes).unwrap();
    let file = ElfFile::open(&path).unwrap();
    fs::write(&path, "").unwrap();
    let error = CoreDump::new(file, search()).unwrap_err().to_string();
    assert!(error.ends_with("while it was being read"), "{error}");
}

#[test]
fn a_dumped_header_keeps_out_another_build_and_the_vdso_comes_from_the_dump() {
    let (arch, folder) = (Arch::X86_64, TempDir::new().unwrap());
    let path = Image::library(2).write(folder.path().join("a.so"));
    let words = |words: &[u64]| Image::new(arch).words(words);
    let paths = format!("{0}\0{0}\0", path.display()).into_bytes();
    let files = note(
        "CORE",
        NT_FILE,
        &[
            words(&[2, 0x1000, 0x1000, 0x2000, 0, 0x2000, 0x3000, 1]),
            paths,
        ]
        .concat(),
    );
    let image = dump(
        arch,
        &[
            thread(arch, 1),
            files,
            note("CORE", 6, &words(&[6, 0x1000, 33, 0x9000])),
        ],
    )
    .segment(PT_LOAD, 4, 0x1000, 0x1000, Image::library(1).bytes())
    .segment(PT_LOAD, READ_EXECUTE, 0x2000, 0x1000, [])
    .segment(
        PT_LOAD,
        READ_EXECUTE,
        0x9000,
        0x1000,
        Image::library(9).bytes(),
    );
    let core = open(image.bytes()).unwrap();
    assert!(core.warnings().is_empty() && core.locate(0x1000).is_none());
    assert_eq!(core.locate(0x2010).unwrap().1, 0x1010);
    assert_eq!(
        core.locate(0x9000)
            .unwrap()
            .0
            .file()
            .unwrap()
            .build_id()
            .unwrap()
            .as_bytes(),
        [9; 20]
    );
    assert_eq!(
        core.unwind(&mut Unwinder::new(), &core.threads()[0]).end(),
        End::ModuleMissing
    );
    assert!(
        core.binaries().problems()[0]
            .to_string()
            .contains("its build id is 0202")
    );
}

/// A dump of `library` as the program, mapped from `path` at 0x1000 with its code at 0x2000.
fn dump_of(library: &Image, path: &str, files: &[[u64; 3]]) -> ElfFile {
    let arch = Arch::X86_64;
    let words = |words: &[u64]| Image::new(arch).words(words);
    let paths = format!("{path}\0").repeat(files.len()).into_bytes();
    let list = [
        words(&[files.len() as u64, 0x1000]),
        words(files.as_flattened()),
        paths,
    ];
    let auxiliary = note("CORE", 6, &words(&[9, 0x2000]));
    dump(
        arch,
        &[
            thread(arch, 1),
            note("CORE", NT_FILE, &list.concat()),
            auxiliary,
        ],
    )
    .segment(PT_LOAD, READ_EXECUTE, 0x2000, 0x1000, [])
    .segment(PT_LOAD, 4, 0x1000, 0x1000, library.bytes())
    .file()
}

fn program(build: u8, code_size: usize) -> Image {
    Image::library(build)
        .segment(PT_LOAD, 4, 0, 0x1000, [0; 0x1000])
        .segment(PT_LOAD, READ_EXECUTE, 0x1100, 0x100, vec![0xc3; code_size])
}

/// In the order of dumped size, code comes before its file's first page.
const CODE_FIRST: [[u64; 3]; 2] = [[0x2000, 0x3000, 1], [0x1000, 0x2000, 0]];

fn file_of_code(core: &CoreDump) -> Option<ElfFile> {
    core.locate(0x2000)?.0.file().cloned()
}

#[test]
fn dumped_headers_keep_out_other_files_in_whatever_order_the_mappings_come() {
    let folder = TempDir::new().unwrap();
    for (on_disk, is_used) in [
        (program(1, 8), true),
        (program(2, 8), false),
        (program(1, 9), false),
    ] {
        let path = on_disk.write(folder.path().join("a"));
        let dump = dump_of(&program(1, 8), path.to_str().unwrap(), &CODE_FIRST);
        let core = CoreDump::new(dump, search()).unwrap();
        assert_eq!(file_of_code(&core).is_some(), is_used);
    }
}

#[test]
fn a_given_program_is_used_unless_it_is_another() {
    let open = |given: Image| {
        let dump = dump_of(&program(1, 8), "/gone", &CODE_FIRST);
        CoreDump::with_program(dump, given.file(), search()).unwrap()
    };
    assert!(file_of_code(&open(program(1, 8))).is_some());
    let core = open(program(2, 8));
    assert!(file_of_code(&core).is_none());
    assert!(
        core.binaries().problems()[0]
            .to_string()
            .contains("its build id is 0202")
    );
}

#[test]
fn a_dump_that_lists_no_files_finds_them_by_their_dumped_headers() {
    let folder = TempDir::new().unwrap();
    let path = program(1, 8).write(folder.path().join("renamed"));
    let dump = dump_of(&program(1, 8), "", &[]);
    let core = CoreDump::new(dump, search().binaries(folder.path())).unwrap();
    assert_eq!(
        core.locate(0x2100).unwrap().0.file().unwrap().path(),
        Some(&*path)
    );
}

/// Without debug files gdb adds no frames for inlined and tail calls.
const GDB: &str =
    "gdb -nx -batch -iex 'set debuginfod enabled off' -iex 'set debug-file-directory /nonexistent'";

#[test]
#[ignore = "needs gdb"]
fn every_thread_has_the_stack_that_gdb_shows() {
    let script = format!(
        "cc -O2 -pthread $SRC -o crash
         {GDB} -ex 'handle SIGUSR1 nostop pass' -ex run -ex 'gcore dump' ./crash
         {GDB} -ex 'set backtrace past-main on' -ex 'thread apply all -ascending frame apply all -q p/x $pc' crash dump > pcs"
    );
    let folder = build("crash", &script);
    let printed = fs::read_to_string(folder.path().join("pcs")).unwrap();
    let pcs = |thread: &str| -> Vec<_> {
        thread
            .lines()
            .filter_map(|line| u64::from_str_radix(line.split_once(" = 0x")?.1, 16).ok())
            .collect()
    };
    let expected: Vec<_> = printed.split("\nThread ").skip(1).map(pcs).collect();

    let core = CoreDump::open(folder.path().join("dump"), search()).unwrap();
    assert_eq!(
        (core.comm(), core.threads().len(), expected.len()),
        (b"crash".as_slice(), 2, 2)
    );
    let mut unwinder = Unwinder::new();
    for (thread, expected) in core.threads().iter().zip(expected) {
        let trace = core.unwind(&mut unwinder, thread);
        assert_eq!(
            trace
                .frames()
                .iter()
                .map(|frame| frame.address())
                .collect::<Vec<_>>(),
            expected
        );
        assert_eq!(trace.end(), End::Root);
        assert_eq!(
            trace
                .frames()
                .iter()
                .any(|frame| frame.method() == Method::Signal),
            thread.tid() == core.pid()
        );
    }
}

#[test]
#[ignore = "needs the cross compilers and qemu-user"]
fn qemus_dumps_unwind_by_the_loaders_list() {
    for (emulator, target) in [
        ("aarch64", "aarch64-linux-gnu"),
        ("arm", "arm-linux-gnueabihf"),
    ] {
        let script = format!(
            "{target}-gcc -O2 -g -pthread $SRC -o crash
             ulimit -c 100000
             qemu-{emulator} -s 256k -L /usr/{target} $PWD/crash || mv qemu_crash_*.core dump"
        );
        let folder = build("crash", &script);
        let search = search()
            .binaries(folder.path())
            .symfs(format!("/usr/{target}"));
        let core = CoreDump::open(folder.path().join("dump"), search).unwrap();
        let own_name = |frame: &unspool::Frame| {
            let (binary, offset) = core.locate(frame.lookup_address())?;
            let file = binary
                .file()
                .filter(|_| binary.identity().path().ends_with(b"crash"))?;
            let address = file.module_address_of(offset)?;
            let symbol = file.symbols().find(|symbol| {
                address.wrapping_sub(symbol.module_address() & !1) < symbol.size()
            })?;
            String::from_utf8(symbol.name().to_vec())
                .ok()
                .filter(|name| name != "_start")
        };
        let mut unwinder = Unwinder::new();
        let stacks = core.threads().iter().map(|thread| {
            let trace = core.unwind(&mut unwinder, thread);
            (
                trace
                    .frames()
                    .iter()
                    .filter_map(own_name)
                    .collect::<Vec<_>>()
                    .join(" "),
                trace.end(),
            )
        });
        let expected = [
            ("handler interrupted main".to_owned(), End::Root),
            ("rest worker".to_owned(), End::Root),
        ];
        assert_eq!(
            stacks.collect::<Vec<_>>(),
            expected,
            "{target}: {:?}",
            core.binaries().problems()
        );
    }
}
