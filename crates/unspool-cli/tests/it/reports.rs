use std::fs;

use crate::build::*;
use crate::select::letters;
use crate::{CUT, Folder, PERIOD, SAMPLES};

pub fn weight(folded: &str, start: &str) -> usize {
    let lines = folded.lines().filter(|line| line.starts_with(start));
    lines
        .map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap())
        .sum()
}

/// The demo, with a thread name and a function name that mean something to terminals and parsers.
pub fn with_odd_names() -> Folder {
    let folder = Folder::new();
    folder.replace("perf.data", b"\0demo\0\0\0\0", b"\0\x1b[2J\n;\xff\0");
    folder.replace("bin/demo", b"\0shuffle\0", b"\0<b>&\";\n\0");
    folder
}

/// The demo, with two functions named `run`.
pub fn with_namesakes() -> Folder {
    let folder = Folder::new();
    folder.replace("bin/demo", b"\0shuffle\0", b"\0run\0\0\0\0\0");
    folder
}

#[test]
fn folded_stacks_weigh_their_periods() {
    let folder = Folder::new();
    let folded = folder.unspool("fold");
    assert_eq!(weight(&folded, "demo;"), SAMPLES * PERIOD);
    assert_eq!(
        weight(&folded, "demo;_start;main;run"),
        (SAMPLES - CUT) * PERIOD
    );
    for (command, start) in [
        ("fold", "demo;[snapshot_exhausted];search"),
        ("fold --ends", "demo;[snapshot_exhausted];search"),
        ("fold --no-ends", "demo;search"),
    ] {
        assert_eq!(weight(&folder.unspool(command), start), CUT * PERIOD);
    }
    let fuller = folder.unspool("fold --inline --tail-calls");
    assert!(
        fuller.contains(";run;shuffle;next_random ")
            && fuller.contains(";search;checksum [tail_call];hash ")
    );
}

#[test]
fn names_stay_text() {
    let folder = with_odd_names();
    let script = folder.unspool("script");
    assert!(
        script.starts_with("\\u{1b}[2J\\n;\u{fffd} 27901") && script.contains(" <b>&\";\\n+0x44 ")
    );
    assert!(folder.unspool("report --inline").contains("  <b>&\";\\n\n"));
    assert!(
        folder
            .unspool("fold")
            .contains("\\u{1b}[2J\\n:\u{fffd};_start;main;run;<b>&\":\\n ")
    );
}

#[test]
#[cfg(feature = "flame")]
fn a_flame_graph_gathers_cut_stacks_and_escapes_names() {
    let folder = with_odd_names();
    folder.unspool("flame -o a.svg --title '<i>'");
    let svg = String::from_utf8(folder.read("a.svg")).unwrap();
    assert!(svg.contains("<title>[snapshot_exhausted] (38.08 ms, 11.05%)"));
    assert!(svg.contains("&lt;b&gt;&amp;") && !svg.contains("<b>") && !svg.contains("<i>"));
    assert!(
        folder
            .fails("unspool flame --binaries bin --pid 1 -o b.svg")
            .contains("nothing to draw")
    );
    assert!(!folder.path("b.svg").exists());
}

/// Writes a recording of these stacks of letters.
fn record(folder: &Folder, name: &str, stacks: &[&str]) {
    let e = Attr::chains();
    let samples = stacks.iter().map(|stack| letters(&e, 2, stack));
    folder.record_letters(name, Container::new(&e, samples.collect()));
}

/// The rows of `unspool report`, with one space between their columns and without the perf map's name.
#[track_caller]
pub fn rows(folder: &Folder, options: &str) -> Vec<String> {
    let text = folder.unspool(&format!("report {options}"));
    let text = text.replace("perf-10.map", "");
    let rows = text.split_once("\n\n").unwrap().1.lines().skip(1);
    rows.map(|line| Vec::from_iter(line.split_whitespace()).join(" "))
        .collect()
}

/// The colour of the box whose tooltip begins so.
#[cfg(feature = "flame")]
#[track_caller]
fn colour(svg: &str, title: &str) -> [u8; 3] {
    let (_, after) = svg.split_once(&format!("<title>{title}")).expect(title);
    let mut parts = after.split_once("rgb(").unwrap().1.split([',', ')']);
    [(); 3].map(|()| parts.next().unwrap().parse().unwrap())
}

#[test]
fn stacks_can_be_reversed_and_their_recursion_folded() {
    let folder = Folder::new();
    let reversed = folder.unspool("fold --reverse --inline --ends");
    assert!(
        reversed.contains("\nnext_random;shuffle;run;main;_start;demo ")
            && reversed.contains(";search;[snapshot_exhausted];demo ")
    );
    let folded = folder.unspool("fold --fold-recursion --inline");
    assert!(folded.contains(";search;") && !folded.contains(";search;search"));
    record(
        &folder,
        "perf.data",
        &["mabababc", "maaab", "mabcacbd", "m?a??b"],
    );
    assert_eq!(
        folder.unspool("fold --fold-recursion"),
        "app;m;[perf-10.map];a;[perf-10.map];b 250\napp;m;a;b 250\napp;m;a;b;c 250\napp;m;a;c;b;d 250\n"
    );
}

#[test]
fn functions_without_a_name_are_told_apart_by_their_start() {
    let (folder, e) = (Folder::new(), Attr::dwarf());
    fs::write(folder.path("bin/1"), program(1, 2 * CODE)).unwrap();
    let records = vec![e.load(P, 1, "/bin/1"), e.work(P, 2, "/bin/1")];
    fs::write(folder.path("perf.data"), Container::new(&e, records).file()).unwrap();
    assert_eq!(folder.unspool("fold"), ":10;[1+0x1000];[1+0x1010] 250\n");
    assert_eq!(
        rows(&folder, ""),
        ["100.00% 100.00% 1 [1+0x1010]", "0.00% 100.00% 1 [1+0x1000]"]
    );
    assert!(
        folder
            .unspool("report")
            .contains("100.00% of it is in code without a symbol")
    );
    #[cfg(feature = "pprof")]
    folder.ok("unspool pprof --binaries bin | gzip -d | grep -qF '[1+0x1010]'");
    let check = folder.unspool("check");
    assert!(
        check.contains("2 of 2 frames (100.00%) have no name")
            && check.contains("/usr/lib/debug/.build-id/01/"),
        "{check}"
    );
    assert!(folder.unspool("script").contains(" [unknown] (/bin/1)"));
    assert!(
        folder
            .unspool("script --split-unnamed")
            .contains(" [1+0x1010]+0x8 ")
    );
}

#[test]
fn functions_of_one_name_are_not_one_function() {
    let folder = with_namesakes();
    let has = |options, row: &str| rows(&folder, options).iter().any(|it| it == row);
    assert!(has("", "16.28% 16.28% demo run [demo+0x4001b0]"));
    assert!(has(
        "--callees run",
        "16.28% 16.28% demo run [demo+0x4001b0]"
    ));
    assert_eq!(
        rows(&folder, "--callers 'run [demo+0x4001b0]'"),
        ["16.28% 16.28% demo run [demo+0x4003d0]"]
    );
    let folded = folder.unspool("fold --fold-recursion");
    assert!(folded.contains(";main;run;run "), "{folded}");

    // An inlined call belongs to the function of its name, if there is only one.
    for (name, row) in [("merge", "merge"), ("run", "run (inlined)")] {
        let folder = with_namesakes();
        let padded = format!("\0{name:\0<12}");
        folder.replace("bin/demo", b"\0next_random\0", padded.as_bytes());
        let rows = rows(&folder, "--inline");
        let count = |text| rows.iter().filter(|it| it.contains(text)).count();
        assert_eq!((count(row), count("merge")), (1, 1), "{rows:?}");
    }
}

#[test]
fn binaries_of_one_name_are_told_apart() {
    let (folder, e) = (Folder::new(), Attr::chains());
    let sample = |time| letters(&e, time, "a");
    let map = |time, path| e.mmap(P, time, [BASE, 0x1000, 0], true, path);
    let records = vec![map(2, "/x/a/app"), sample(3), map(4, "/x/b/app"), sample(5)];
    folder.record_letters("perf.data", Container::new(&e, records));
    let report = folder.ok("unspool report");
    assert!(
        report.contains(" 50.00%  a/app ") && report.contains(" b/app "),
        "{report}"
    );
}

#[test]
fn source_paths_are_whole_on_request() {
    let folder = Folder::new();
    let [short, whole] = ["", "--full-source-path"]
        .map(|option| folder.unspool(&format!("script -F ip,srcline {option}")));
    assert!(short.contains("  demo.c:") && !short.contains('/') && whole.contains("/demo.c:"));
}

#[test]
fn the_report_counts_a_recursion_once_and_lists_callers_and_callees() {
    let folder = Folder::new();
    let demo = folder.unspool("report --inline");
    assert!(
        demo.starts_with(
            "perf.data: 172 samples, 344.7 ms of cpu-clock:u\n11.05% of it is in truncated stacks"
        ),
        "{demo}"
    );
    record(&folder, "perf.data", &["maab", "mb", "mb", "aa"]);
    let rows = |options| rows(&folder, options);
    assert_eq!(
        rows(""),
        ["75.00% 75.00% b", "25.00% 50.00% a", "0.00% 75.00% m"]
    );
    assert_eq!(
        rows("--sort total -n 2"),
        ["75.00% 75.00% b", "0.00% 75.00% m", "and 1 more (-n 0)"]
    );
    assert_eq!(
        rows("--callers a"),
        [
            "25.00% 50.00% a",
            "0.00% 25.00% [no caller]",
            "0.00% 25.00% m"
        ]
    );
    assert_eq!(
        rows("--callees a"),
        ["25.00% 50.00% a", "25.00% 25.00% [self]", "25.00% 25.00% b"]
    );
    assert_eq!(rows("--callees m"), ["50.00% 50.00% b", "0.00% 25.00% a"]);
    assert!(
        folder
            .fails("unspool report --binaries bin --callers z")
            .contains("named z")
    );
}

#[test]
fn a_frame_that_a_frame_pointer_gave_is_marked() {
    let (folder, e) = (Folder::new(), Attr::dwarf());
    let [leaf, caller] = [b'a', b'b'].map(|letter| BASE + 16 * u64::from(letter) + 8);
    let sample = e.sample(&Spec {
        ip: leaf,
        registers: vec![(6, SP + 8), (7, SP), (8, leaf)],
        stack: vec![0, 0, caller, 0],
        ..Spec::in_program(P, 2, "/bin/1", BASE)
    });
    folder.record_letters("perf.data", Container::new(&e, vec![sample]));
    assert_eq!(folder.unspool("fold"), "app;[no_unwind_info];b;a 250\n");
    folder.ok("mkdir same && sed 's/ b$/ a/' bin/perf-10.map >same/perf-10.map");
    let recursion = folder.unspool("fold --ends --fold-recursion --binaries same");
    assert!(
        recursion.ends_with(";a 250\n") && !recursion.contains("frame_pointer"),
        "{recursion}"
    );
    assert!(
        folder
            .unspool("fold --ends")
            .ends_with(";b [frame_pointer];a 250\n")
    );
}

#[test]
#[cfg(feature = "flame")]
fn a_function_is_one_tower_however_its_frames_were_found() {
    let (folder, e) = (Folder::new(), Attr::dwarf());
    let [a, b] = [b'a', b'b'].map(|letter| BASE + 16 * u64::from(letter) + 8);
    let sample = |ip, caller| {
        e.sample(&Spec {
            ip,
            registers: vec![(6, SP + 8), (7, SP), (8, ip)],
            stack: vec![0, 0, caller, 0],
            ..Spec::in_program(P, 2, "/bin/1", BASE)
        })
    };
    folder.record_letters(
        "perf.data",
        Container::new(&e, vec![sample(a, b), sample(a, a), sample(b, b)]),
    );
    let svg = folder.unspool("flame --fold-recursion");
    assert_eq!(svg.matches("<title>b").count(), 1, "{svg}");
    assert!(colour(&svg, "b (500 ns")[2] >= 160 && svg.contains("pale: found by frame pointer"));
    let demo = Folder::new().unspool("flame --stitch --tail-calls");
    assert_eq!(demo.matches("<title>main").count(), 1);
    assert!(demo.contains("beige: stitched") && demo.contains("<title>checksum ("));
}

#[test]
fn the_report_adds_up_by_line_thread_process_or_binary() {
    let (folder, e) = (Folder::new(), Attr::chains());
    let mut lines = std::collections::BTreeMap::new();
    let script = folder.unspool("script -F ip,srcline --max-stack 1");
    for line in script.lines().filter(|line| line.contains("demo.c:")) {
        *lines.entry(line.trim()).or_insert(0) += 1;
    }
    let by_line = rows(&folder, "--by line -n 0");
    assert!(lines.len() > 5);
    for (line, count) in lines {
        let own = format!("{:.2}% ", 100.0 * f64::from(count) / SAMPLES as f64);
        let is_it = |row: &String| row.starts_with(&own) && row.ends_with(&format!(" demo {line}"));
        assert!(by_line.iter().any(is_it), "{own}{line} in {by_line:?}");
    }
    assert_eq!(
        rows(&folder, "--by binary"),
        ["100.00% 100.00% demo /tmp/demo/demo"]
    );

    let sample = |task| {
        e.sample(&Spec {
            task,
            time: 5,
            ..Spec::default()
        })
    };
    let records = vec![
        e.comm((10, 11), 2, "worker"),
        e.comm((20, 20), 2, "other"),
        sample((10, 11)),
        sample((10, 11)),
        sample((10, 11)),
        sample((20, 20)),
    ];
    folder.record_letters("perf.data", Container::new(&e, records));
    assert_eq!(
        rows(&folder, "--by thread"),
        ["75.00% 75.00% 10/11 worker", "25.00% 25.00% 20/20 other"]
    );
    assert_eq!(
        rows(&folder, "--by process"),
        ["75.00% 75.00% 10 app", "25.00% 25.00% 20 other"]
    );
    assert_eq!(
        folder.shell("unspool report --by thread --callees a").code,
        Some(2)
    );
}

#[test]
fn code_whose_functions_are_not_known_is_not_one_row() {
    let folder = Folder::new();
    let report = folder.ok("unspool report -n 0 --symfs bin");
    let rows = report.lines().filter(|row| row.contains(" demo    0x"));
    assert!(rows.count() > 10 && !report.contains("[demo]"), "{report}");
}

#[test]
#[cfg(feature = "flame")]
fn a_flame_graph_colours_each_kind_of_frame_and_keeps_odd_endings() {
    let (folder, e) = (Folder::new(), Attr::chains());
    let is_aqua = |[red, green, blue]: [u8; 3]| red < 130 && green > 190 && blue > 190;
    assert!(is_aqua(colour(
        &folder.unspool("flame --inline"),
        "next_random ("
    )));
    folder.replace("bin/demo", b"\0shuffle\0", b"\0stub 12\0");
    folder.replace("bin/demo", b"\0search\0", b"\0ab_[k]\0");
    let svg = folder.unspool("flame");
    assert!(
        ["stub 12 (", "ab_[k] ("]
            .iter()
            .all(|title| colour(&svg, title)[0] >= 205)
    );

    let chain = vec![
        IN_KERNEL,
        KERNEL_TEXT + 8,
        IN_USER,
        BASE + 16 * u64::from(b'a'),
    ];
    let records = vec![
        e.kernel_symbol(KERNEL_TEXT, "bpf", false),
        e.sample(&Spec {
            task: P,
            time: 2,
            chain,
            ..Spec::default()
        }),
    ];
    folder.record_letters("perf.data", Container::new(&e, records));
    let svg = folder.unspool("flame");
    let (kernel, generated) = (colour(&svg, "bpf ("), colour(&svg, "a ("));
    assert!(
        kernel[2] > 220
            && generated[1] > 190
            && generated[2] < 130
            && svg.contains("purple: kernel")
    );
}

#[test]
#[cfg(feature = "flame")]
fn a_difference_is_red_where_there_is_more_and_blue_where_less() {
    let folder = Folder::new();
    record(&folder, "old", &["ma", "mb", "mb", "mc"]);
    record(&folder, "new", &["ma", "ma", "ma", "mb"]);
    let svg = folder.unspool("flame new --diff old");
    let (more, less) = (
        colour(&svg, "a (750 ns, 75.00%; +50.00%)"),
        colour(&svg, "b (250 ns, 25.00%; -25.00%)"),
    );
    assert!(
        more[0] > more[2] && less[2] > less[0] && svg.contains("250 ns in stacks that are gone")
    );
    assert!(
        folder
            .fails("unspool flame new --diff old -o old")
            .contains("it is the input")
    );
    fs::remove_file(folder.path("old")).unwrap();
    assert!(folder.fails("unspool flame new --diff old").contains("old"));
}

#[test]
#[cfg(feature = "flame")]
fn recordings_are_compared_if_their_events_count_the_same() {
    let folder = Folder::new();
    let events = [
        (1, 0, "cpu-clock:u"),
        (1, 1, "task-clock"),
        (0, 0, "cycles:P"),
        (0, 0, "cycles"),
    ];
    for (kind, config, name) in events {
        let e = Attr {
            kind,
            config,
            ..Attr::chains()
        };
        folder.record_letters(
            name,
            Container::new(&e, vec![letters(&e, 2, "a")]).names(&[name]),
        );
    }
    assert!(
        folder
            .unspool("flame task-clock --diff cpu-clock:u")
            .contains("250 ns, from 250 ns")
    );
    assert!(
        folder
            .unspool("flame cycles --diff cycles:P")
            .contains("<title>a (250 cycles")
    );
    let error = folder.fails("unspool flame cycles --diff task-clock --binaries bin");
    assert!(error.contains("cycles: it has no task-clock"), "{error}");
}
