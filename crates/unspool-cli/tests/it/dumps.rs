//! `unspool core`.

use std::fs;

use unspool::Arch;

use crate::Folder;
use crate::image::{Image, PT_LOAD, PT_NOTE, note};

const PID: u32 = 1 << 30;
const CODE: u64 = 0x1_0000;
const STACK: u64 = 0x2_0000;

/// A folder with `core`, of an aarch64 process that is in generated code. Its frame record holds
/// this return address.
fn with_dump(return_address: u64) -> Folder {
    let mut image = Image::new(Arch::Aarch64);
    image.kind = 4;
    let mut registers = [0; 34];
    (registers[29], registers[31], registers[32]) = (STACK, STACK, CODE + 0x10);
    let mut status = [vec![0; 112], image.words(&registers)].concat();
    status[32..36].copy_from_slice(&PID.to_le_bytes());
    let files = image.words(&[1, 4096, 0x3_0000, 0x3_1000, 0]);
    let notes = [
        note("CORE", 1, &status),
        note("CORE", 0x4649_4c45, &[&files[..], b"/data\0"].concat()),
    ];
    let stack = image.words(&[0, return_address]);
    let image = image
        .segment(PT_NOTE, 0, 0, 0, notes.concat())
        .segment(PT_LOAD, 7, CODE, 0x1000, [])
        .segment(PT_LOAD, 6, STACK, 16, stack);
    let folder = Folder::new();
    fs::write(folder.path("core"), image.bytes()).unwrap();
    folder
}

#[test]
fn a_perf_map_names_generated_code_whether_the_dump_is_a_file_or_a_pipe() {
    let folder = with_dump(CODE + 0x108);
    let map = folder.path(&format!("bin/perf-{PID}.map"));
    fs::write(map, "10000 100 inner\n10100 100 outer\n").unwrap();
    let text = folder.ok("unspool core core --binaries bin -F sym");
    assert!(text.ends_with("\t inner\n\t outer\n\n"), "{text}");
    assert_eq!(
        folder.ok("cat core | unspool core - --binaries bin -F sym"),
        text
    );
    let message = folder.fails("echo text | unspool core -");
    assert_eq!(message, "unspool: standard input: not an ELF file\n");
}

#[test]
fn a_signature_mask_replaces_the_one_that_the_mappings_suggest() {
    let folder = with_dump(0x55 << 48 | (CODE + 0x108));
    let has_caller = |mask| {
        let command = format!("unspool core core -F ip --pointer-auth-mask {mask}");
        folder
            .ok(&command)
            .lines()
            .skip(2)
            .any(|line| line.contains(" 1010"))
    };
    assert!(has_caller("0x007f000000000000") && has_caller("7f000000000000"));
    assert!(!has_caller("0x0070000000000000"));
}
