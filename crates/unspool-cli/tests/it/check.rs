use serde_json::{Value, json};

use crate::build::*;
use crate::{CUT, Folder, SAMPLES};

fn report(folder: &Folder) -> Value {
    serde_json::from_str(&folder.ok("unspool check --json --binaries bin")).unwrap()
}

#[test]
fn the_summary_counts_ends_and_calls_and_gives_a_size() {
    let folder = Folder::new();
    let report = report(&folder);
    assert_eq!(report["samples"], SAMPLES);
    assert_eq!(
        [
            &report["ends"]["root"],
            &report["ends"]["snapshot_exhausted"]
        ],
        [SAMPLES - CUT, CUT]
    );
    assert_eq!(
        report["ends"].as_object().unwrap().len(),
        unspool::End::ALL.len()
    );
    let calls = json!({"direct": 1203, "indirect": 0, "plt": 0, "tail": 46, "signal": 0, "unknown": 0, "mismatch": 0});
    assert_eq!(report["calls"], calls);
    assert_eq!(report["blame"][0]["function"], "search");
    assert_eq!(report["snapshot_size"]["p99"]["lower_bound"], false);
    assert!(
        folder
            .unspool("check")
            .contains("99% of the stacks need 2048 bytes: perf record --call-graph dwarf,2048")
    );
}

#[test]
fn no_size_is_advised_where_the_copy_stops_at_an_untouched_page() {
    let (folder, e) = (Folder::new(), Attr::dwarf());
    std::fs::write(folder.path("bin/1"), program(1, 2 * CODE)).unwrap();
    let cut = |task, stale| {
        let spec = Spec::in_program(task, 2, "/bin/1", BASE);
        e.sample(&Spec {
            stack: vec![0],
            stale,
            ..spec
        })
    };
    let mut records = vec![
        e.load(P, 1, "/bin/1"),
        e.work(P, 2, "/bin/1"),
        cut(P, vec![0; 9]),
    ];
    std::fs::write(
        folder.path("perf.data"),
        Container::new(&e, records.clone()).file(),
    )
    .unwrap();
    let (text, report) = (folder.unspool("check"), report(&folder));
    assert!(
        text.contains("50.00%  the kernel's copy stops at an untouched page")
            && !text.contains("dwarf,"),
        "{text}"
    );
    assert_eq!(report["cut_by_untouched_page"], 1);
    assert_eq!(report["snapshot_size"]["p95"]["flag"], Value::Null);

    records.push(cut((10, 11), vec![]));
    std::fs::write(folder.path("perf.data"), Container::new(&e, records).file()).unwrap();
    let text = folder.unspool("check");
    assert!(
        text.contains("1  deeper than the snapshot")
            && text.contains("of the other stacks need at least"),
        "{text}"
    );
}

#[test]
fn a_planted_frame_is_refused_by_a_walk_and_listed_in_a_recorded_chain() {
    // In each stack, `shuffle` now returns to where `run` called `sort`. A chain has the address before that.
    let folder = Folder::new();
    let planted = folder.unspool("script -F sym").matches("shuffle").count();
    let plant =
        |from: u64, to: u64| folder.replace("perf.data", &from.to_le_bytes(), &to.to_le_bytes());
    folder.unspool("inject -o chains.data");
    plant(0x40_03ed, 0x40_03fa);
    let walked = report(&folder);
    assert_eq!(walked["ends"]["bad_unwind_info"], planted);
    assert_eq!(walked["calls"]["mismatch"], 0);

    folder.ok("mv chains.data perf.data");
    plant(0x40_03ec, 0x40_03f9);
    let report = report(&folder);
    assert_eq!(report["calls"]["mismatch"], planted);
    let mismatch = &report["mismatches"][0];
    assert_eq!(
        ["site", "target", "callee"].map(|place| &mismatch[place]["function"]),
        ["run", "sort", "shuffle"]
    );
    assert!(
        folder
            .unspool("check")
            .contains("run (demo+0x3f5) calls sort")
    );
}

#[test]
fn a_missing_binary_is_listed_and_blamed() {
    let report: Value = serde_json::from_str(&Folder::new().ok("unspool check --json")).unwrap();
    assert_eq!(report["ends"]["module_missing"], SAMPLES);
    assert_eq!(report["missing_binaries"][0]["binary"], "/tmp/demo/demo");
}

#[test]
fn one_walk_shows_its_modules_rules_and_slots() {
    let folder = Folder::new();
    let walk = folder.unspool("check --sample 4660.440406");
    for part in [
        "/tmp/demo/demo, offset 0x1f4",
        "cfi: cfa=rsp+8 ra=[cfa-8]",
        "[0x7ffe0bc11e78] = 0x4003ed",
        "end: root",
    ] {
        assert!(walk.contains(part), "{part} in {walk}");
    }
    assert_eq!(folder.unspool("check --sample 4660.440406319"), walk);
    assert!(
        folder
            .fails("unspool check --binaries bin --sample 4660.44")
            .contains("nearest is at 4660.440406319")
    );
}
