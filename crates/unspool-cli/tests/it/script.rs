use crate::{CUT, Folder, SAMPLES, first_sample};

#[test]
fn the_default_is_perfs_text() {
    let text = Folder::new().unspool("script");
    assert_eq!(text.split_terminator("\n\n").count(), SAMPLES);
    assert_eq!(
        first_sample(&text),
        "demo 27901  4660.440406:    2004008 cpu-clock:u: \n\
         \t          4001f4 shuffle+0x44 (/tmp/demo/demo)\n\
         \t          4003ec run+0x1c (/tmp/demo/demo)\n\
         \t          400188 main+0x8 (/tmp/demo/demo)\n\
         \t          4001a4 _start+0x4 (/tmp/demo/demo)"
    );
}

#[test]
fn fields_replace_or_change_the_default() {
    let folder = Folder::new();
    for (options, start) in [
        (
            "-F comm,pid,tid",
            "            demo 27901/27901 \n            demo",
        ),
        ("-F time,ip --ns", " 4660.440406319: \n\t          4001f4\n"),
        (
            "-F sym,method,end",
            "end: root \n\t shuffle [sampled]\n\t run [cfi]\n",
        ),
        (
            "-F ip,dso,dsoff",
            "\n\t          4001f4 (/tmp/demo/demo+0x1f4)\n",
        ),
        (
            "-F -time,-period -F -dso,+pid",
            "demo 27901/27901 cpu-clock:u: \n\t          4001f4 shuffle+0x44\n",
        ),
        (
            "-F sym,end --max-stack 2",
            "end: depth_limit \n\t shuffle\n\t run\n\n",
        ),
    ] {
        let text = folder.unspool(&format!("script {options}"));
        assert_eq!(&text[..start.len()], start, "{options}");
    }
    assert_eq!(
        folder
            .unspool("script -F end")
            .matches("snapshot_exhausted")
            .count(),
        CUT
    );
}

#[test]
fn a_line_is_the_calls_and_an_inlined_function_comes_once() {
    let text = Folder::new().unspool("script --inline -F sym,srcline");
    let inlined = text
        .split("\n\n")
        .find(|sample| sample.contains("next_random"))
        .unwrap();
    let lines: Vec<_> = inlined.trim().lines().map(str::trim).collect();
    assert_eq!(lines[0], "next_random (inlined)");
    assert_eq!(
        lines[2..8],
        [
            "shuffle",
            "demo.c:17",
            "run",
            "demo.c:60",
            "main",
            "demo.c:68"
        ]
    );
}

#[test]
fn a_tail_call_is_added_only_on_request_and_marked() {
    let folder = Folder::new();
    assert!(!folder.unspool("script").contains("checksum"));
    let text = folder.unspool("script --tail-calls -F sym");
    assert_eq!(
        text.matches("\t hash\n\t checksum [tail_call]\n\t search\n")
            .count(),
        text.matches("hash").count()
    );
    assert!(text.contains("hash"));
}

#[test]
fn selectors_take_all_that_fits_and_say_so_if_nothing_does() {
    let folder = Folder::new();
    let all = folder.unspool("script");
    assert_eq!(
        folder.unspool("script -e cpu-clock --pid 1,27901 --tid 27901 --comm x,demo"),
        all
    );
    for selector in ["-e cpu", "--pid 1", "--tid 1", "--comm dem"] {
        let ran = folder.shell(&format!("unspool script --binaries bin {selector}"));
        assert!(
            ran.out.is_empty() && ran.err.contains("no sample fits"),
            "{selector}"
        );
    }
}

#[test]
fn a_missing_binary_is_named_once_and_its_frames_are_unknown() {
    let ran = Folder::new().shell("unspool script");
    assert_eq!(
        (
            ran.code,
            ran.err.matches("cannot use /tmp/demo/demo").count()
        ),
        (Some(0), 1)
    );
    assert!(!ran.err.contains("\\n"));
    assert!(first_sample(&ran.out).ends_with(": \n\t          4001f4 [unknown] (/tmp/demo/demo)"));
}

#[test]
fn standard_input_gives_the_same() {
    let folder = Folder::new();
    assert_eq!(
        folder.ok("cat perf.data | unspool script -i - --binaries bin"),
        folder.unspool("script")
    );
}

#[test]
fn failures_have_one_line_and_their_exit_status() {
    let folder = Folder::new();
    assert!(folder.fails("unspool script -i absent").contains("absent"));
    assert!(
        folder
            .fails("unspool script -i bin/demo")
            .contains("bin/demo: not a perf recording")
    );
    assert!(
        folder
            .fails("unspool core bin/demo")
            .contains("not a core dump")
    );
    assert!(
        folder
            .fails("unspool script --binaries bin >/dev/full")
            .contains("No space left")
    );
    for usage in [
        "",
        "script -F nothing",
        "script -F ip,+sym",
        "script --arch vax",
        "inject",
        "check --sample soon",
    ] {
        assert_eq!(
            folder.shell(&format!("unspool {usage}")).code,
            Some(2),
            "{usage}"
        );
    }
}

#[test]
fn a_closed_pipe_is_quiet() {
    // The text is longer than a pipe holds.
    let ran =
        Folder::new().shell("(unspool script --binaries bin -F +srcline; echo $? >&2) | true");
    assert_eq!(ran.err, "0\n");
}

#[test]
fn every_command_has_examples_and_completions() {
    let folder = Folder::new();
    let completions = folder.ok("unspool completions bash");
    for command in ["script", "check", "fold", "inject", "core"] {
        assert!(
            folder
                .ok(&format!("unspool {command} --help"))
                .contains(&format!("Examples:\n  unspool {command}"))
        );
        assert!(completions.contains(&format!("unspool,{command})")));
    }
    assert_eq!(
        folder.ok("unspool --version").trim(),
        concat!("unspool ", env!("CARGO_PKG_VERSION"))
    );
}

#[test]
fn stitching_completes_cut_stacks_with_marked_frames() {
    let text = Folder::new().unspool("script --stitch -F sym,end");
    let stitched: Vec<_> = text
        .split("\n\n")
        .filter(|sample| sample.contains("[stitched]"))
        .collect();
    assert!(stitched.len() > CUT / 2);
    for sample in stitched {
        assert!(
            sample.starts_with("end: root")
                && sample.ends_with("main [stitched]\n\t _start [stitched]"),
            "{sample}"
        );
        assert!(sample.matches("search").count() <= 7, "{sample}");
    }
}

#[test]
fn a_long_text_is_whole_and_in_order_though_a_second_thread_writes_it() {
    // A stream of the demo's records, with its samples many times over.
    let folder = Folder::new();
    folder.ok("unspool inject --binaries bin -o - >stream");
    let stream = folder.read("stream");
    let (mut rest, mut samples) = (&stream[16..], Vec::new());
    while !rest.is_empty() {
        let record;
        (record, rest) = rest.split_at(u16::from_le_bytes([rest[6], rest[7]]).into());
        samples.extend((record[0] == 9).then_some(record));
    }
    const COPIES: usize = 100;
    let last = samples.last().unwrap();
    let copies = (0..SAMPLES * COPIES).flat_map(|n| {
        // The time follows the header, the address and the two ids.
        let mut sample = samples[n % SAMPLES].to_vec();
        sample[24..32].copy_from_slice(&last[24..32]);
        sample
    });
    std::fs::write(
        folder.path("long"),
        stream.iter().copied().chain(copies).collect::<Vec<_>>(),
    )
    .unwrap();
    let text = folder.unspool("script -i long -F -time");
    assert!(text.len() > 6 << 20);
    assert!(text == folder.unspool("script -F -time").repeat(COPIES + 1));
    let ran = folder
        .shell("(unspool script -i long --binaries bin; echo $? >&2) | head -c 5000000 >/dev/null");
    assert_eq!(ran.err, "0\n");
}
