use serde_json::{Value, json};

use crate::build::*;
use crate::reports::{with_namesakes, with_odd_names};
use crate::select::letters;
use crate::{CUT, Folder, SAMPLES};

/// A thread's samples, each as its frames from the root: the name, the category, the line and the depth of inlining.
fn firefox_stacks(profile: &Value, thread: &Value) -> Vec<Vec<String>> {
    let cell = |table: &str, column: &str, row: &Value| {
        &thread[table][column][row.as_u64().unwrap() as usize]
    };
    let frames = |mut stack| {
        let mut frames = Vec::new();
        while stack != &Value::Null {
            let of = |column| cell("frameTable", column, cell("stackTable", "frame", stack));
            let name = &thread["stringArray"]
                [cell("funcTable", "name", of("func")).as_u64().unwrap() as usize];
            let category =
                &profile["meta"]["categories"][of("category").as_u64().unwrap() as usize]["name"];
            let [name, category] = [name, category].map(|text| text.as_str().unwrap());
            frames.insert(
                0,
                format!("{name} {category} {} {}", of("line"), of("inlineDepth")),
            );
            stack = cell("stackTable", "prefix", stack);
        }
        frames
    };
    thread["samples"]["stack"]
        .as_array()
        .unwrap()
        .iter()
        .map(frames)
        .collect()
}

#[test]
fn the_firefox_profile_has_each_sample_with_its_inlined_calls_and_lines() {
    let folder = with_odd_names();
    folder.unspool("firefox --inline -o a.json.gz");
    let profile: Value =
        serde_json::from_reader(flate2::read::GzDecoder::new(&folder.read("a.json.gz")[..]))
            .unwrap();
    let thread = &profile["threads"][0];
    let stacks = firefox_stacks(&profile, thread);
    assert_eq!(
        (stacks.len(), &profile["meta"]["interval"]),
        (SAMPLES, &json!(2.004008))
    );
    assert_eq!(
        stacks
            .iter()
            .filter(|stack| stack[0] == "[snapshot_exhausted] Truncated null 0")
            .count(),
        CUT
    );
    let inlined = stacks
        .iter()
        .find(|stack| stack.last().unwrap() == "next_random Inlined 10 1")
        .unwrap();
    assert!(inlined[3].starts_with("<b>&\";\\n Native "), "{inlined:?}");
    for table in thread
        .as_object()
        .unwrap()
        .values()
        .filter(|table| table.is_object())
    {
        let mut columns = table
            .as_object()
            .unwrap()
            .values()
            .filter_map(Value::as_array);
        assert!(columns.all(|column| column.len() == table["length"]));
    }
}

#[test]
fn the_firefox_profile_weighs_samples_by_their_periods() {
    let (folder, e) = (Folder::new(), Attr::chains());
    let records = [250u64, 250, 1000].map(|period| {
        let mut sample = letters(&e, 2, "a");
        let at = memchr::memmem::find(&sample, &250u64.to_le_bytes()).unwrap();
        sample[at..at + 8].copy_from_slice(&period.to_le_bytes());
        sample
    });
    folder.record_letters("perf.data", Container::new(&e, records.into()));
    folder.unspool("firefox -o a.json");
    let profile: Value = serde_json::from_slice(&folder.read("a.json")).unwrap();
    assert_eq!(
        profile["threads"][0]["samples"]["weight"],
        json!([1.0, 1.0, 4.0])
    );
}

#[test]
fn the_firefox_profile_has_a_timeline_for_each_thread() {
    let (folder, e) = (Folder::new(), Attr::chains());
    let worker = |time| {
        e.sample(&Spec {
            task: (10, 11),
            time,
            ..Spec::default()
        })
    };
    let records = vec![
        letters(&e, 1_000_000, "ab"),
        worker(3_000_000),
        letters(&e, 5_000_000, "a"),
        worker(3_500_000),
    ];
    folder.record_letters("perf.data", Container::new(&e, records));
    folder.unspool("firefox -o a.json");
    let profile: Value = serde_json::from_slice(&folder.read("a.json")).unwrap();
    let threads = profile["threads"].as_array().unwrap().iter();
    let timelines = threads.map(|thread| {
        json!([
            thread["processName"],
            thread["tid"],
            thread["samples"]["timeDeltas"]
        ])
    });
    assert_eq!(
        Value::from_iter(timelines),
        json!([["app", 10, [0.0, 4.0]], ["app", 11, [2.0, 0.5]]])
    );
    assert_eq!(
        firefox_stacks(&profile, &profile["threads"][0])[0],
        ["a Generated null 0", "b Generated null 0"]
    );
}

#[test]
fn functions_of_one_name_have_rows_of_their_own() {
    let folder = with_namesakes();
    folder.unspool("firefox -o a.json");
    let profile: Value = serde_json::from_slice(&folder.read("a.json")).unwrap();
    let thread = &profile["threads"][0];
    let names = thread["funcTable"]["name"].as_array().unwrap().iter();
    let names = names.map(|name| &thread["stringArray"][name.as_u64().unwrap() as usize]);
    let count = |wanted| names.clone().filter(|name| *name == wanted).count();
    assert_eq!((count("run"), count("merge")), (2, 1));
}
