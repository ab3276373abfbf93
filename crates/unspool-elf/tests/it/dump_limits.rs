//! The limits on what a core dump can inflate.

use unspool::Arch;

use crate::dumps::{NT_FILE, dump, open, thread};
use crate::image::{Image, PT_LOAD, PT_NOTE, READ_EXECUTE, READ_WRITE, note, write};

const PT_DYNAMIC: u32 = 2;
const NT_AUXV: u32 = 6;

fn with_thread(notes: Vec<u8>) -> Image {
    dump(Arch::X86, &[thread(Arch::X86, 1), notes])
}

fn refusal(bytes: Vec<u8>) -> String {
    open(bytes).unwrap_err().to_string()
}

#[test]
fn the_number_of_threads_is_limited() {
    let error =
        open(dump(Arch::X86, &[thread(Arch::X86, 1).repeat((1 << 18) + 1)]).bytes()).unwrap_err();
    assert_eq!(error.to_string(), "it has more than 262144 threads");
}

#[test]
fn mapped_files_and_mappings_of_code_are_limited() {
    let with_files = |count: u32, path: &[u8]| {
        let count_and_page = [count, 4096].map(u32::to_le_bytes).concat();
        let place = [0x1000_u32, 0x2000, 1].map(u32::to_le_bytes).concat();
        let files = [
            count_and_page,
            place.repeat(count as usize),
            path.repeat(count as usize),
        ];
        with_thread(note("CORE", NT_FILE, &files.concat())).bytes()
    };
    assert_eq!(
        refusal(with_files((1 << 20) + 1, b"\0")),
        "it has more than 1048576 mapped files"
    );
    assert_eq!(
        refusal(with_files((1 << 18) + 1, b"/a\0")),
        "it has more than 262144 mappings of code"
    );
}

#[test]
fn program_headers_are_limited() {
    let count = (1 << 20) + 1;
    let mut bytes = with_thread(Vec::new()).section("", 0, 0, []).bytes();
    // With `e_phnum` all ones, the count is `sh_info` of section 0.
    let first = bytes.len() - 3 * 40;
    bytes[44..46].fill(0xff);
    bytes[first + 28..][..4].copy_from_slice(&u32::to_le_bytes(count));
    bytes.resize(52 + count as usize * 32, 0);
    assert_eq!(refusal(bytes), "it has more than 1048576 program headers");
}

#[test]
fn only_so_many_note_segments_are_read() {
    let image = (0..20).fold(with_thread(Vec::new()), |image, _| {
        image.segment(PT_NOTE, 0, 0, 0, thread(Arch::X86, 2))
    });
    assert_eq!(open(image.bytes()).unwrap().threads().len(), 16);
}

/// How many mappings come of a loader's list in which a program with so many segments of code
/// stands for each library.
fn mappings_by_list(libraries: u64, segments: u64) -> usize {
    const DYNAMIC: u64 = 0x1_0000;
    let (arch, folder) = (Arch::X86_64, tempfile::tempdir().unwrap());
    let program = (0..segments).fold(Image::new(arch), |image, index| {
        image.segment(PT_LOAD, READ_EXECUTE, index << 8, 0x100, [0; 0x100])
    });
    let mut bytes = program
        .segment(PT_DYNAMIC, READ_WRITE, DYNAMIC, 0, [])
        .bytes();
    // The first segment starts with the file, and so holds the program headers.
    bytes[64 + 8..][..8].fill(0);
    let path = write(folder.path().join("program"), bytes);

    // DT_DEBUG, `r_debug`, each `link_map`, and the path.
    let link = |index: u64| DYNAMIC + 32 * (index + 1);
    let mut words = vec![21, DYNAMIC + 16, 1, link(0)];
    for (index, base) in (1..=libraries).map(|index| (index, index << 20)) {
        let next = if index == libraries { 0 } else { link(index) };
        words.extend([base, link(libraries), base + DYNAMIC, next]);
    }
    let image = Image::new(arch);
    let memory = [
        &image.words(&words),
        path.to_str().unwrap().as_bytes(),
        b"\0",
    ]
    .concat();
    let auxiliary = image.words(&[3, 64, 9, 0, 31, link(libraries)]);
    let image = dump(arch, &[thread(arch, 1), note("CORE", NT_AUXV, &auxiliary)]);
    let image = image.segment(PT_LOAD, READ_WRITE, DYNAMIC, memory.len() as u64, memory);
    open(image.bytes())
        .unwrap()
        .address_space()
        .mappings()
        .len()
}

#[test]
fn the_loaders_list_is_followed_only_so_far() {
    assert_eq!(mappings_by_list(10_050, 1), 1 + 10_000);
    assert_eq!(mappings_by_list(3000, 100), 1 << 18);
}
