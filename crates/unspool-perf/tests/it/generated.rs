//! Generated code: jitdump files, perf maps, and memory that only looks like a file.

use std::fs;

use tempfile::TempDir;
use unspool::{Arch, End};
use unspool_elf::Binaries;
use unspool_perf::{Region, Session, Warning};

use crate::build::*;

const JIT: u64 = 0x7f00_0000_0000;
const DUMP: &str = "/tmp/jit-10.dump";

/// A function whose frame has so many words. It is sampled at its second instruction.
fn function(words: u8) -> [u8; 10] {
    let size = 8 * words;
    [0x48, 0x83, 0xec, size, 0x90, 0x48, 0x83, 0xc4, size, 0xc3]
}

/// A process that runs `/bin/1`, and has generated code at [`JIT`].
struct Process {
    folder: TempDir,
    event: Attr,
    session: Session,
}

impl Process {
    fn with(event: Attr, path: &str, dump: Option<&[u8]>) -> Self {
        let folder = TempDir::new().unwrap();
        let binaries = Binaries::new(WithData(folder.path().into()));
        let mut session = Session::new(binaries).with_arch(Arch::X86_64);
        session.add_event(&event.bytes(), &[]).unwrap();
        let mut process = Self {
            folder,
            event: event.clone(),
            session,
        };
        process.feed(event.load(P, 1, "/bin/1"));
        process.feed(event.mmap(P, 1, [JIT, 0x1000, 0], true, path));
        if let Some(dump) = dump {
            process.write("jit-10.dump", dump);
            process.feed(event.mmap(P, 1, [JIT + 0x8000, 0x1000, 0], true, DUMP));
        }
        process
    }

    fn new(dump: &Jitdump) -> Self {
        Self::with(Attr::dwarf().monotonic(), "//anon", Some(&dump.0))
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.folder.path().join(name), bytes).unwrap();
    }

    fn feed(&mut self, record: Vec<u8>) {
        feed(&mut self.session, &[record]);
    }

    /// Samples a [`function`] that `_start` called. Gives its name and line, and the stack's end.
    fn sample(&mut self, task: Task, time: u64, start: u64, words: u8) -> (String, End) {
        let mut spec = Spec::in_program(task, time, &format!("/bin/{words}"), BASE);
        (spec.ip, spec.registers[1].1) = (start + 4, start + 4);
        let mut seen = None;
        let look = |sample: &unspool_perf::Sample<'_>| {
            let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
            let name = match sample.locate(spec.ip).region() {
                Region::Generated { code: None, .. } => String::new(),
                Region::Generated {
                    code: Some(code), ..
                } => {
                    let line = code.line(spec.ip);
                    let line = line.map(|(file, line)| format!(" {}:{line}", text(file)));
                    text(code.name().unwrap_or_default()) + &line.unwrap_or_default()
                }
                _ => "a binary".to_owned(),
            };
            seen = Some((name, sample.end()));
        };
        self.session.feed(&self.event.sample(&spec), look).unwrap();
        seen.unwrap()
    }

    fn warnings(&self) -> String {
        let warnings = self.session.warnings();
        warnings.iter().map(ToString::to_string).collect()
    }
}

fn whole(name: &str) -> (String, End) {
    (name.to_owned(), End::Root)
}

fn unknown() -> (String, End) {
    (String::new(), End::NoUnwindInfo)
}

fn reused(dump: Jitdump) -> Jitdump {
    dump.load(10, JIT, "first", &function(1))
        .load(10, JIT + 0x100, "alone", &function(2))
        .load(20, JIT, "second", &function(3))
}

#[test]
fn a_reused_address_has_the_piece_of_each_moment() {
    let mut process = Process::new(&reused(Jitdump::new()));
    assert_eq!(process.sample(P, 9, JIT, 1), unknown());
    assert_eq!(process.sample(P, 10, JIT, 1), whole("first"));
    assert_eq!(process.sample(P, 19, JIT, 1), whole("first"));
    assert_eq!(process.sample(P, 20, JIT, 3), whole("second"));
    assert_eq!(process.warnings(), "");
}

#[test]
fn with_another_clock_only_addresses_that_were_used_once_are_known() {
    let wall_clock = Jitdump::new().load(1 << 62, JIT + 0x800, "early", &function(1));
    for (event, dump) in [
        (Attr::dwarf(), Jitdump::new()),
        (Attr::dwarf().monotonic(), Jitdump::with(0, 1)),
        (Attr::dwarf().monotonic(), wall_clock),
    ] {
        let mut process = Process::with(event, "//anon", Some(&reused(dump).0));
        assert_eq!(process.sample(P, 2, JIT + 0x100, 2), whole("alone"));
        assert_eq!(process.sample(P, 2, JIT, 3), unknown());
        let warnings = process.session.warnings();
        assert!(matches!(&warnings[..], [Warning::JitdumpClock { path, .. }] if path == DUMP));
        assert!(process.warnings().contains("-k 1"));
    }
}

#[test]
fn moved_code_keeps_its_name_and_lines_and_leaves_its_place() {
    let dump = Jitdump::new()
        .lines(10, JIT, &[(JIT, b"a.js", 1), (JIT + 4, b"\xff", 7)])
        .load(10, JIT, "f", &function(1))
        .move_code(20, JIT, JIT + 0x200, 10);
    let mut process = Process::new(&dump);
    assert_eq!(process.sample(P, 15, JIT, 1), whole("f a.js:7"));
    assert_eq!(process.sample(P, 25, JIT + 0x200, 1), whole("f a.js:7"));
    assert_eq!(process.sample(P, 25, JIT, 1), unknown());
}

#[test]
fn lines_that_are_written_past_an_elf_header_are_moved_back() {
    let (v8, llvm) = (Jitdump::with(0xdead_beef, 0), Jitdump::new());
    for (dump, first) in [(v8, 0x42), (llvm, 0x40)] {
        let lines =
            [(first, 1), (0x44, 2), (0x45, 3)].map(|(at, line)| (JIT + at, &b"f"[..], line));
        let dump = dump.lines(1, JIT, &lines).load(1, JIT, "f", &function(1));
        assert_eq!(Process::new(&dump).sample(P, 2, JIT, 1), whole("f f:2"));
    }
}

#[test]
fn a_file_that_is_cut_anywhere_gives_its_whole_records_and_then_the_rest() {
    let first = Jitdump::new().load(10, JIT, "first", &function(1));
    let both = first.clone().load(20, JIT + 0x100, "next", &function(2));
    for length in 0..both.0.len() {
        let mut process = Process::new(&Jitdump(both.0[..length].to_vec()));
        let has_first = length >= first.0.len();
        let expected = if has_first { whole("first") } else { unknown() };
        assert_eq!(process.sample(P, 30, JIT, 1), expected, "{length}");
        let is_between_records = [0, 40, first.0.len()].contains(&length);
        assert_eq!(process.warnings().contains("cut"), !is_between_records);

        process.write("jit-10.dump", &both.0);
        assert_eq!(process.sample(P, 31, JIT + 0x100, 2), whole("next"));
        assert_eq!(process.warnings(), "");
    }
}

#[test]
fn a_file_that_cannot_be_read_on_is_named_with_the_cause() {
    let good = Jitdump::new().load(1, JIT, "f", &function(1));
    let sized = |size: u32| Out::default().raw(&good.0).u32(9).u32(size).words(&[1]);
    for (bytes, cause, expected) in [
        (sized(15).bytes, "damaged at byte 108", whole("f")),
        (sized((64 << 20) + 1).bytes, "over 64 MiB", whole("f")),
        (sized(64 << 20).bytes, "cut short", whole("f")),
        (
            good.clone().record(0, 1, Out::default()).0,
            "damaged",
            whole("f"),
        ),
        (vec![b'x'; 100], "not a jitdump", unknown()),
    ] {
        let mut process = Process::new(&Jitdump(bytes));
        assert_eq!(process.sample(P, 2, JIT, 1), expected);
        let warnings = process.warnings();
        assert!(
            warnings.contains(DUMP) && warnings.contains(cause),
            "{warnings}"
        );
    }
    let mut process = Process::with(Attr::dwarf(), "//anon", None);
    process.feed(process.event.mmap(P, 1, [0x1000, 0x1000, 0], true, DUMP));
    assert!(process.warnings().contains("the folder: it is not there"));
}

#[test]
fn a_child_has_the_code_of_its_fork_and_an_exec_ends_it() {
    let (mut process, child) = (Process::new(&reused(Jitdump::new())), (20, 20));
    let event = process.event.clone();
    process.feed(event.fork(child, P, 15));
    assert_eq!(process.sample(child, 30, JIT, 1), whole("first"));
    process.feed(event.exec(P, 16, "other"));
    process.feed(event.mmap(P, 16, [JIT, 0x1000, 0], true, "//anon"));
    assert_eq!(process.sample(P, 30, JIT, 3), unknown());
}

#[test]
fn code_outlives_a_change_of_protection() {
    let mut process = Process::new(&reused(Jitdump::new()));
    assert_eq!(process.sample(P, 10, JIT, 1), whole("first"));
    for executable in [false, true] {
        process.feed(
            process
                .event
                .mmap(P, 11, [JIT, 0x1000, 0], executable, "//anon"),
        );
    }
    assert_eq!(process.sample(P, 12, JIT, 1), whole("first"));
}

#[test]
fn a_binary_keeps_its_own_tables_whatever_a_jitdump_says_of_it() {
    let start = BASE + IN_WORK - 4;
    let mut process = Process::new(&Jitdump::new().load(1, start, "builtin", &function(5)));
    assert_eq!(process.sample(P, 2, start, 1), whole("a binary"));
}

#[test]
fn an_erlang_process_has_a_root() {
    let name = "erts_beamasm:normal_exit/0-CodeInfoPrologue";
    let mut process = Process::new(&Jitdump::new().load(1, JIT, name, &[0xcc; 16]));
    assert_eq!(process.sample(P, 2, JIT, 1), whole(name));

    let mut process = Process::with(Attr::dwarf(), "//anon", None);
    process.write(
        "perf-10.map",
        format!("1 1 $global::apply\n{JIT:x} 10 ${name}\n"),
    );
    assert_eq!(process.sample(P, 2, JIT, 1).1, End::Root);
}

#[test]
fn a_file_with_no_name_is_generated_code_if_it_is_shared_or_a_map_names_it() {
    let missing = ("a binary".to_owned(), End::ModuleMissing);
    for path in [
        "/memfd:doublemapper (deleted)",
        "/dev/shm/code",
        "/tmp/ffi1 (deleted)",
    ] {
        let mut process = Process::with(Attr::dwarf(), path, None);
        assert_eq!(process.sample(P, 2, JIT, 1), missing);
        process.feed(process.event.mmap_shared(P, 3, [JIT, 0x1000, 0], path));
        assert_eq!(process.sample(P, 4, JIT, 1), unknown());

        let mut process = Process::with(Attr::dwarf(), path, None);
        process.write("perf-10.map", format!("{:x} 10 f\r\n", JIT + 0x20));
        assert_eq!(process.sample(P, 2, JIT, 1), unknown());
        assert!(process.session.binaries().problems().is_empty());
    }
    // V8's map names the built-in functions of its own binary, which an upgrade may have deleted.
    let mut process = Process::with(Attr::dwarf(), "/bin/2-node (deleted)", None);
    process.write("perf-10.map", format!("{JIT:x} 10 Builtin:f\n"));
    assert_eq!(process.sample(P, 2, JIT, 1).0, "a binary");
}
