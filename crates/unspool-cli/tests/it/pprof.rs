use crate::reports::with_namesakes;
use crate::{CUT, Folder, PERIOD, SAMPLES};

#[test]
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
    let truncated = top.lines().find(|it| it.ends_with(" [snapshot_exhausted]"));
    assert!(
        truncated.is_some_and(|it| it.contains(&format!(" {}ns ", CUT * PERIOD))),
        "{top}"
    );
}

#[test]
#[ignore = "needs go"]
fn functions_of_one_name_are_not_added_up() {
    let folder = with_namesakes();
    folder.unspool("pprof -o a.pb.gz");
    let top = folder.ok("go tool pprof -top a.pb.gz");
    for name in ["run [demo+0x4001b0]", "run [demo+0x4003d0]", "merge"] {
        assert!(top.contains(&format!("  {name}\n")), "{name} in {top}");
    }
}
