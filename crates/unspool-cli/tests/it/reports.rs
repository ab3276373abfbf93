use crate::{CUT, Folder, PERIOD, SAMPLES};

fn weight(folded: &str, start: &str) -> usize {
    let lines = folded.lines().filter(|line| line.starts_with(start));
    lines
        .map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap())
        .sum()
}

/// The demo, with a thread name and a function name that mean something to terminals and parsers.
fn with_odd_names() -> Folder {
    let folder = Folder::new();
    folder.replace("perf.data", b"\0demo\0\0\0\0", b"\0\x1b[2J\n;\xff\0");
    folder.replace("bin/demo", b"\0shuffle\0", b"\0<b>&\";\n\0");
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
    assert_eq!(
        weight(
            &folder.unspool("fold --ends"),
            "demo;[snapshot_exhausted];search"
        ),
        CUT * PERIOD
    );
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
    assert!(svg.contains("<title>[snapshot_exhausted] (38,076,152 cpu-clock:u, 11.05%)"));
    assert!(svg.contains("&lt;b&gt;&amp;") && !svg.contains("<b>") && !svg.contains("<i>"));
    assert!(
        folder
            .fails("unspool flame --binaries bin --pid 1 -o b.svg")
            .contains("nothing to draw")
    );
    assert!(!folder.path("b.svg").exists());
}

#[test]
#[cfg(feature = "pprof")]
#[ignore = "needs go and readelf"]
fn go_reads_the_pprof_profile() {
    let folder = Folder::new();
    folder.unspool("pprof --inline --tail-calls -o a.pb.gz");
    let raw = folder.ok("go tool pprof -raw a.pb.gz");
    let id = folder.ok("readelf -n bin/demo | awk '/Build ID/ { print $3 }'");
    assert!(
        raw.contains(&format!("/tmp/demo/demo {}", id.trim())) && raw.contains("demo.c:17"),
        "{raw}"
    );
    let top = folder.ok("go tool pprof -top -unit=ns a.pb.gz");
    for part in [
        &format!("of {}ns total", SAMPLES * PERIOD),
        "next_random (inline)",
        "checksum [tail_call]",
    ] {
        assert!(top.contains(part), "{part} in {top}");
    }
}
