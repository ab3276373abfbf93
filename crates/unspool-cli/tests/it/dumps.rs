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
pub fn with_dump(return_address: u64) -> Folder {
    with_threads(&[0, return_address], 0, |status| note("CORE", 1, status))
}

/// The same with this stack, a signal in the thread's status, and the notes that `threads` makes of that status.
fn with_threads(stack: &[u64], signal: u8, threads: impl Fn(&[u8]) -> Vec<u8>) -> Folder {
    let mut image = Image::new(Arch::Aarch64);
    image.kind = 4;
    let mut registers = [0; 34];
    (registers[29], registers[31], registers[32]) = (STACK, STACK, CODE + 0x10);
    let mut status = [vec![0; 112], image.words(&registers)].concat();
    status[32..36].copy_from_slice(&PID.to_le_bytes());
    status[12] = signal;
    let files = image.words(&[1, 4096, 0x300_0000, 0x300_1000, 0]);
    let notes = [
        threads(&status),
        note("CORE", 0x4649_4c45, &[&files[..], b"/data\0"].concat()),
    ];
    let stack = image.words(stack);
    let image = image
        .segment(PT_NOTE, 0, 0, 0, notes.concat())
        .segment(PT_LOAD, 7, CODE, 0x1000, [])
        .segment(PT_LOAD, 6, STACK, stack.len() as u64, stack);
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

#[test]
fn only_the_thread_that_received_the_signal_is_marked() {
    const NT_SIGINFO: u32 = 0x5349_4749;
    let headings = |signal: u8, code: Option<i32>| {
        let info = |code| [signal.into(), 0, code, 0, 0x1234, 0].map(i32::to_le_bytes);
        let info = code.map(|code| note("CORE", NT_SIGINFO, info(code).as_flattened()));
        let folder = with_threads(&[0, 0], signal, |status| {
            let thread = note("CORE", 1, status);
            [thread.clone(), info.clone().unwrap_or_default(), thread].concat()
        });
        let text = folder.ok("unspool core core");
        let headings = text.lines().filter_map(|line| line.split_once(" end: "));
        let marks = headings.map(|(line, _)| line.rsplit_once(&PID.to_string()).unwrap().1);
        marks.map(str::to_owned).collect::<Vec<_>>()
    };
    assert_eq!(
        headings(11, Some(1)),
        [" signal: 11 (SIGSEGV) address: 0x1234", ""]
    );
    // One that `kill` sent has the sender's id there, and a general protection fault has nothing.
    for code in [Some(0), Some(0x80), None] {
        assert_eq!(headings(11, code), [" signal: 11 (SIGSEGV)", ""]);
    }
    assert_eq!(headings(6, Some(-6)), [" signal: 6 (SIGABRT)", ""]);
    assert_eq!(headings(19, Some(0)), ["", ""]);
}

#[test]
fn a_stack_that_overflowed_is_printed_to_its_outermost_frame() {
    const DEPTH: u64 = 70_000;
    let records = (1..DEPTH).map(|depth| [STACK + 16 * depth, CODE + 0x108]);
    let stack = Vec::from_iter(records.chain([[0, CODE + 0x208]]).flatten());
    let folder = with_threads(&stack, 11, |status| note("CORE", 1, status));
    let count = |options| {
        let text = folder.ok(&format!("unspool core core -F ip {options}"));
        (text.matches('\t').count() as u64, text.contains(" 1020"))
    };
    assert_eq!(count(""), (DEPTH + 1, true));
    assert_eq!(count("--max-stack 5000"), (5000, false));
}
