//! A JIT compiler of our own, stepped, and unwound as a recording of it would be.

use unspool_builders::perf as build;

use std::collections::BTreeSet;
use std::process::Command;

use build::{Attr, P, Spec, USER_MODE};
use unspool::{Arch, End, Method, Options};
use unspool_elf::{Binaries, Search};
use unspool_perf::{Region, Session};
use unspool_tests::stepper::Stepper;
use unspool_tests::{Backing, Event, Program, Sample, Verdict};

/// What the samples that have generated code in their true stack came to.
#[derive(Debug, Default, PartialEq)]
struct Outcome {
    exact: usize,
    short: usize,
    /// Stacks that lack the caller of the sampled function, whose frame pointer was not its own.
    skipped: usize,
    /// How the callers of generated code were found.
    methods: BTreeSet<&'static str>,
    /// The names in each stack, innermost first.
    names: BTreeSet<String>,
}

fn spec(sample: &Sample, time: u64) -> Spec {
    // perf's numbers for the first DWARF registers. Its r8 is 16.
    const FIRST: [u32; 8] = [0, 3, 2, 1, 4, 5, 6, 7];
    let number = |dwarf: u16| {
        *FIRST
            .get(usize::from(dwarf))
            .unwrap_or(&(u32::from(dwarf) + 8))
    };
    let registers = sample.registers.iter();
    let words = sample.stack.chunks_exact(8);
    Spec {
        task: P,
        time,
        mode: USER_MODE,
        ip: sample.pc,
        abi: 2,
        registers: [(7, sample.sp), (8, sample.pc)]
            .into_iter()
            .chain(registers.map(|&(dwarf, value)| (number(dwarf), value)))
            .collect(),
        stack: words
            .map(|word| u64::from_le_bytes(word.try_into().unwrap()))
            .collect(),
        ..Spec::default()
    }
}

/// Panics at a wrong frame or a false root, and if the fast and the plain walk differ.
fn step(variant: u32) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    let program = Program::named(&format!("own_jit.{variant}")).unwrap();
    let mut command = Command::new(program.build(folder.path()).unwrap());
    let stepper = Stepper {
        period: Some(1),
        ..Stepper::default()
    };
    let run = stepper
        .run(command.env_clear().current_dir(&folder))
        .unwrap();

    let [fast, plain] = [true, false].map(|shortcuts| {
        let event = Attr::dwarf().monotonic();
        let mut session = Session::new(Binaries::new(Search::new().binaries(folder.path())))
            .with_arch(Arch::X86_64)
            .with_options(Options::new().shortcuts(shortcuts));
        session.add_event(&event.bytes(), &[]).unwrap();
        let (mut outcome, mut time, mut generated) = (Outcome::default(), 0, 0..0);
        for happening in &run.events {
            match happening {
                Event::Map {
                    range,
                    file_offset,
                    backing,
                    ..
                } => {
                    let path = match backing {
                        Backing::File(path) => path.to_str().unwrap(),
                        Backing::Image(_) => "[vdso]",
                        _ => "//anon",
                    };
                    if *backing == Backing::Generated {
                        (time, generated) = (time + 1, range.clone());
                    }
                    let place = [range.start, range.end - range.start, *file_offset];
                    let record = event.mmap(P, time, place, *backing != Backing::Data, path);
                    session.feed(&record, |_| {}).unwrap();
                }
                Event::Sample(truth)
                    if (truth.callers.iter().chain([&truth.pc]))
                        .any(|at| generated.contains(at)) =>
                {
                    let record = event.sample(&spec(truth, time));
                    let judge = |sample: &unspool_perf::Sample<'_>| outcome.add(sample, truth);
                    session.feed(&record, judge).unwrap();
                }
                _ => {}
            }
        }
        assert_eq!(session.warnings(), []);
        outcome
    });
    assert_eq!(fast, plain);
    fast
}

impl Outcome {
    fn add(&mut self, sample: &unspool_perf::Sample<'_>, truth: &Sample) {
        let frames = sample.frames();
        let callers: Vec<_> = frames[1..].iter().map(|frame| frame.address()).collect();
        match (truth.verdict(&callers), sample.end()) {
            (Verdict::Exact, End::Root) => self.exact += 1,
            (Verdict::Short | Verdict::Cut, end) if end != End::Root => self.short += 1,
            _ if frames[1].method() == Method::FramePointer && callers == truth.callers[1..] => {
                self.skipped += 1;
            }
            _ => panic!("{sample:x?} is not {:x?}", truth.callers),
        }
        let mut names = Vec::new();
        for (depth, (_, location)) in sample.locations().enumerate() {
            if let Region::Generated { code, .. } = location.region() {
                let caller = frames.get(depth + 1);
                self.methods.extend(caller.map(|it| it.method().name()));
                names.extend(code.and_then(|code| str::from_utf8(code.name()?).ok()));
            }
        }
        self.names.insert(names.join(" "));
    }

    #[track_caller]
    fn assert_whole(&self, method: Method, names: &[&str]) {
        assert!(
            self.exact > 10 && self.short + self.skipped == 0,
            "{self:?}"
        );
        assert_eq!(Vec::from_iter(&self.methods), [&method.name()]);
        assert_eq!(Vec::from_iter(&self.names), names);
    }
}

const NAMES: &[&str] = &["inner outer", "outer", "second outer"];

#[test]
fn a_jitdumps_code_is_crossed_with_or_without_frame_pointers() {
    step(1).assert_whole(Method::Code, NAMES);
    step(2).assert_whole(Method::Code, NAMES);
}

#[test]
fn unwinding_records_serve_where_the_code_is_zeros() {
    step(3).assert_whole(Method::Cfi, NAMES);
}

#[test]
fn frame_pointers_alone_lose_a_frame_only_in_prologues_and_at_returns() {
    let outcome = step(4);
    // Two instructions before the frame pointer is set and one after, in two functions, thrice.
    // Where the caller is a binary, its call shows that a frame would be skipped.
    assert_eq!((outcome.skipped, outcome.short), (9, 9), "{outcome:?}");
    assert!(outcome.exact > 24);
    assert_eq!(Vec::from_iter(outcome.methods), ["frame_pointer"]);
}

#[test]
fn with_neither_no_caller_is_made_up() {
    let outcome = step(5);
    assert!(
        outcome.short > 30 && outcome.skipped == 0 && outcome.methods.is_empty(),
        "{outcome:?}"
    );
}

#[test]
fn python_trampolines_are_crossed_by_their_template() {
    step(6).assert_whole(Method::Code, &["py::inner py::outer", "py::outer"]);
}
