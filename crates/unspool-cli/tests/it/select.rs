//! Which samples and frames the options select.

use std::fs;

use crate::build::*;
use crate::reports::{rows, weight};
use crate::{CUT, Folder, PERIOD, SAMPLES};

impl Folder {
    /// Writes a recording whose generated code has a function for each letter, at 16 times its byte.
    pub fn record_letters(&self, name: &str, container: Container) {
        let line = |letter: u8| {
            format!(
                "{:x} 10 {}\n",
                BASE + 16 * u64::from(letter),
                letter as char
            )
        };
        let map: String = (b'a'..=b'z').map(line).collect();
        fs::write(self.path("bin/perf-10.map"), map).unwrap();
        let e = &container.events[0];
        let start = vec![
            e.comm(P, 1, "app"),
            e.mmap(P, 1, [BASE, 0x1000, 0], true, "//anon"),
        ];
        let records = [start, container.records.clone()].concat();
        fs::write(
            self.path(name),
            Container {
                records,
                ..container
            }
            .file(),
        )
        .unwrap();
    }
}

/// A sample whose stack has these letters, the outermost first.
pub fn letters(e: &Attr, time: u64, stack: &str) -> Vec<u8> {
    let frames = stack
        .bytes()
        .rev()
        .map(|letter| BASE + 16 * u64::from(letter) + 4);
    e.sample(&Spec {
        task: P,
        time,
        mode: USER_MODE,
        chain: [IN_USER].into_iter().chain(frames).collect(),
        ..Spec::default()
    })
}

#[test]
fn the_recording_can_be_a_plain_argument() {
    let folder = Folder::new();
    let folded = folder.unspool("fold");
    folder.ok("mv perf.data other");
    assert_eq!(folder.unspool("fold other"), folded);
    assert_eq!(folder.unspool("fold - <other"), folded);
    assert_eq!(folder.shell("unspool fold other -i other").code, Some(2));
}

#[test]
fn times_are_seconds_or_parts_of_the_recording() {
    let (folder, e) = (Folder::new(), Attr::chains());
    let samples = [(10, "a"), (20, "b"), (30, "c")]
        .map(|(time, stack)| letters(&e, time * 1_000_000_000, stack));
    let container = || Container::new(&e, samples.to_vec());
    folder.record_letters("perf.data", container());
    assert_eq!(folder.unspool("fold --time 15,20"), "app;b 250\n");
    assert!(folder.unspool("check --time 15,").contains(": 2 samples"));
    assert_eq!(
        folder.unspool("fold --time 50%/2"),
        "app;b 250\napp;c 250\n"
    );
    assert!(
        folder
            .fails("unspool fold - --time 50%/2 <perf.data")
            .contains("give seconds")
    );
    let noted = e.out().words(&[10_000_000_000, 50_000_000_000]).bytes;
    folder.record_letters("perf.data", container().feature(21, noted));
    assert_eq!(folder.unspool("fold --time 50%/2"), "app;c 250\n");
}

#[test]
fn processors_and_patterns_of_thread_names_select_samples() {
    let (folder, e) = (Folder::new(), Attr::chains().with(CPU));
    assert!(
        folder
            .shell("unspool fold --binaries bin --cpu 0")
            .err
            .contains("--sample-cpu")
    );
    folder.record_letters("perf.data", Container::new(&e, vec![letters(&e, 2, "a")]));
    for (options, fits) in [
        ("-C 0,2-3", true),
        ("-C 0-2", false),
        ("-c 'x,a*'", true),
        ("-c 'a?p'", true),
        ("-c a.p", false),
        ("-c ap", false),
    ] {
        let folded = folder.ok(&format!("unspool fold --binaries bin {options}"));
        assert_eq!(folded == "app;a 250\n", fits, "{options}");
    }
}

#[test]
fn names_of_functions_select_stacks_and_hide_frames() {
    let folder = Folder::new();
    let [with, without] =
        ["focus", "ignore"].map(|option| folder.unspool(&format!("fold --{option} '^sea.ch$'")));
    assert!(with.lines().all(|line| line.contains(";search")) && !without.contains("search"));
    assert!(weight(&with, "") >= CUT * PERIOD);
    assert_eq!(weight(&with, "") + weight(&without, ""), SAMPLES * PERIOD);

    let hidden = folder.unspool("fold --inline --focus next_random --hide '^(shuffle|main)$'");
    assert!(
        hidden.starts_with("demo;_start;run;next_random "),
        "{hidden}"
    );
    let script = folder.unspool("script -F ip --focus shuffle --hide run");
    assert!(script.contains("4001f4") && !script.contains("4003ec"));
}

#[test]
fn the_events_of_a_hybrid_processor_are_one() {
    let folder = Folder::new();
    let events = [1, 2, 3].map(|id| Attr {
        id,
        ..Attr::chains().with(IDENTIFIER)
    });
    let container = Container {
        events: events.to_vec(),
        ..Container::new(
            &events[0],
            events.iter().map(|e| letters(e, 2, "a")).collect(),
        )
    };
    let names = [
        "cpu_atom/cycles/P",
        "cpu_core/cycles/P",
        "cpu_core/branches/P",
    ];
    folder.record_letters("perf.data", container.names(&names));
    let ran = folder.shell("unspool fold --binaries bin");
    assert_eq!(ran.out, "app;a 500\n");
    assert!(
        ran.err
            .contains("only cycles:P is shown; --event chooses cpu_core/branches/P")
    );
    assert_eq!(folder.unspool("fold -e cycles"), "app;a 500\n");
    assert_eq!(folder.unspool("fold -e cpu_core/cycles/"), "app;a 250\n");
}

#[test]
fn the_first_event_with_samples_is_shown_whichever_fires_first() {
    let folder = Folder::new();
    let events = [(1, 6), (2, 0), (3, 2), (4, 4)].map(|(id, config)| Attr {
        id,
        config,
        ..Attr::chains().with(IDENTIFIER)
    });
    let [_, clock, faults, migrations] = &events;
    let records = vec![
        letters(faults, 2, "f"),
        letters(migrations, 3, "m"),
        letters(clock, 4, "c"),
        letters(faults, 5, "f"),
    ];
    let container = Container {
        events: events.to_vec(),
        ..Container::new(&events[0], records)
    };
    let names = ["major-faults", "cpu-clock", "page-faults", "cpu-migrations"];
    folder.record_letters("perf.data", container.names(&names));
    let run = |command: &str| folder.shell(&format!("unspool {command} --binaries bin"));
    let ran = run("fold");
    assert_eq!(ran.out, "app;c 250\n");
    assert!(ran.err.ends_with("chooses page-faults or cpu-migrations\n"));
    assert_eq!(run("fold --focus f").out, "");
    let report = run("report").out;
    assert!(report.contains(" 250 ns of cpu-clock") && report.ends_with("map  c\n"));

    let both = run("report -e page-faults -e cpu-migrations -e typo");
    assert!(both.out.contains(" 750 page-faults + cpu-migrations\n"));
    assert!(both.err.contains("typo matches no event"));
    let mixed = run("fold -e page-faults -e cpu-clock");
    assert!(mixed.code == Some(1) && mixed.err.contains("cannot be added up"));
}

#[test]
fn off_cpu_weighs_each_stack_by_its_sleep() {
    let folder = Folder::new();
    assert!(
        folder
            .shell("unspool fold --off-cpu")
            .err
            .contains("--switch-events")
    );
    // The builder's period of 250 says that each sample stands for so many switches.
    let e = Attr {
        config: 3,
        ..Attr::chains()
    };
    let sleep =
        |time, length, stack| [letters(&e, time, stack), e.switch(P, time + length, 0)].concat();
    folder.record_letters(
        "perf.data",
        Container::new(
            &e,
            vec![sleep(10, 4, "a"), sleep(20, 4, "a"), sleep(30, 4000, "b")],
        ),
    );
    assert_eq!(
        folder.unspool("fold --off-cpu"),
        "app;a 2000\napp;b 1000000\n"
    );
    assert!(
        folder
            .unspool("report --off-cpu")
            .contains("3 samples, 1.00 ms of sleep")
    );
    for (times, stacks) in [
        ("0.000001000,0.000001099", "app;b 25000\n"),
        ("0.000000022,0.000000030", "app;a 500\napp;b 250\n"),
        ("',0.000000011 0.000000011,0.000000012'", "app;a 750\n"),
        ("50%-100%", "app;a 1000\napp;b 1000000\n"),
    ] {
        let command = format!("fold --off-cpu --time {times}");
        assert_eq!(folder.unspool(&command), stacks);
    }
}

#[test]
fn a_sleep_is_charged_to_the_call_that_blocked() {
    let folder = Folder::new();
    let e = Attr {
        config: 3,
        ..Attr::chains()
    };
    let kernel = ["finish_task_switch", "schedule", "pipe_read"];
    let start = |index: usize| KERNEL_TEXT + 0x1000 * index as u64;
    let symbols = (0..3).map(|index| e.kernel_symbol(start(index), kernel[index], false));
    let sleep = |time, length, user: &[u8]| {
        let user = user.iter().map(|&letter| BASE + 16 * u64::from(letter) + 8);
        let mut chain = vec![IN_KERNEL, start(0) + 8, start(1) + 8, start(2) + 8];
        chain.extend((user.len() != 0).then_some(IN_USER));
        chain.extend(user);
        let spec = Spec {
            task: P,
            time,
            chain,
            ..Spec::default()
        };
        [e.sample(&spec), e.switch(P, time + length, 0)].concat()
    };
    let records = symbols.chain([sleep(10, 3, b"srm"), sleep(20, 1, b"")]);
    folder.record_letters("perf.data", Container::new(&e, records.collect()));
    folder.ok("sed -i 's/ s$/ __syscall_cancel_arch/' bin/perf-10.map");
    let rows = rows(&folder, "--off-cpu");
    assert_eq!(rows[0], "75.00% 75.00% r");
    assert!(
        rows[1].starts_with("25.00% 100.00% ") && rows[1].ends_with(" pipe_read"),
        "{rows:?}"
    );
}

#[test]
fn the_sleeps_of_a_recording_do_not_take_the_place_of_its_profile() {
    const SWITCH_EVENTS: u64 = 1 << 26;
    let folder = Folder::new();
    let mut events = [1, 2].map(|id| Attr {
        id,
        ..Attr::chains().with(IDENTIFIER)
    });
    events[0].flags |= SWITCH_EVENTS;
    events[1].config = 3;
    let [clock, switches] = &events;
    let records = vec![
        letters(switches, 2, "s"),
        clock.switch(P, 4, 0),
        letters(clock, 5, "a"),
    ];
    let container = Container {
        events: events.to_vec(),
        ..Container::new(clock, records)
    };
    folder.record_letters("perf.data", container);
    assert_eq!(folder.unspool("fold"), "app;a 250\n");
    assert_eq!(folder.unspool("fold --off-cpu"), "app;s 500\n");
    assert_eq!(folder.unspool("fold -e context-switches"), "app;s 250\n");
}
